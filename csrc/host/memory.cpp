#include "memory.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

namespace deep_ep_fast {
namespace {

using cu::driver;

// The same on x86-64 and Arm. Headers from before Linux 5.6 lack them, and must still build this.
constexpr long kPidfdOpen = 434, kPidfdGetfd = 438;

// What a handle that is a descriptor holds.
struct Descriptor {
  int process, number;
};

// Calls its function as it goes out of scope.
template <class Function>
struct Finally {
  Function function;
  ~Finally() { function(); }
};
template <class Function>
Finally(Function) -> Finally<Function>;

cu::MemoryLocation this_device() {
  cu::MemoryLocation location{cu::kDeviceLocation, 0};
  driver().context_device(&location.id);
  return location;
}

Mapping map(cu::PhysicalMemory memory, u64 bytes) {
  const cu::MemoryAccess access{this_device(), cu::kReadAndWrite};
  Mapping mapping{0, bytes};
  driver().reserve_addresses(&mapping.address, bytes, kPageBytes, 0, 0);
  try {
    driver().map_physical(mapping.address, bytes, 0, memory, 0);
    driver().set_access(mapping.address, bytes, &access, 1);
  } catch (const CudaError&) {
    mapping.close();
    throw;
  }
  return mapping;
}

int copy_of(Descriptor theirs) {
  const int process = syscall(kPidfdOpen, theirs.process, 0);
  const int ours = process < 0 ? -1 : syscall(kPidfdGetfd, process, theirs.number, 0);
  const std::string cause = std::strerror(errno);
  close(process);
  if (ours < 0)
    throw CudaError("pidfd_getfd, which needs the right to trace that process: " + cause);
  return ours;
}

}  // namespace

Mapping Mapping::open(const MemoryHandle& handle) {
  cu::PhysicalMemory memory;
  if (handle.kind == kIpc) {
    cu::Address address;
    driver().map_memory(&address, handle.words, cu::kLazyEnablePeerAccess);
    return {address, 0};
  } else if (handle.kind == kFabric) {
    driver().import_physical(&memory, &handle.words, cu::kFabricHandle);
  } else {
    Descriptor theirs;
    std::memcpy(&theirs, &handle.words, sizeof(theirs));
    const long ours = copy_of(theirs);
    const Finally close_ours{[=] { ::close(ours); }};
    driver().import_physical(&memory, reinterpret_cast<void*>(ours), cu::kDescriptorHandle);
  }
  // The mapping alone keeps the memory alive in this process.
  const Finally release{[=] { driver().release_physical.unchecked(memory); }};
  return map(memory, handle.bytes);
}

void Mapping::close() const {
  if (virtual_bytes == 0) return driver().unmap_memory(address);
  driver().unmap_physical.unchecked(address, virtual_bytes);  // The mapping may have failed.
  driver().free_addresses(address, virtual_bytes);
}

Allocation::Allocation(cu::Handle context, u64 bytes, HandleKind kind) : context(context) {
  handle.kind = kind, handle.bytes = whole_pages(bytes);
  if (kind == kIpc) {
    driver().allocate(&address, bytes);
    const cu::Result result = driver().export_memory.unchecked(&handle.words, address);
    if (result != cu::kSuccess) driver().free(address);
    cu::check(result, driver().export_memory.symbol);
    return;
  }
  const int type = kind == kFabric ? cu::kFabricHandle : cu::kDescriptorHandle;
  const auto location =
      kind == kHostDescriptor ? cu::MemoryLocation{cu::kNumaLocation, 0} : this_device();
  const cu::MemoryProperties properties{cu::kPinned, type, location, {}};
  driver().create_physical(&memory_, handle.bytes, &properties, 0);
  Descriptor ours{getpid(), -1};
  void* const exported = kind == kFabric ? static_cast<void*>(&handle.words) : &ours.number;
  try {
    driver().export_physical(exported, memory_, type, 0);
    address = map(memory_, handle.bytes).address;
  } catch (const CudaError&) {
    close(ours.number);
    driver().release_physical.unchecked(memory_);
    throw;
  }
  if (kind != kFabric) std::memcpy(&handle.words, &ours, sizeof(ours));
}

Allocation::~Allocation() {
  cu::release_in_background(context, [address = address, handle = handle, memory = memory_] {
    if (handle.kind == kIpc) return driver().free(address);
    Descriptor ours;
    std::memcpy(&ours, &handle.words, sizeof(ours));
    if (handle.kind != kFabric) close(ours.number);
    Mapping{address, handle.bytes}.close();
    driver().release_physical(memory);
  });
}

std::shared_ptr<Allocation> Allocation::attempt(cu::Handle context, u64 bytes,
                                                HandleKind kind) try {
  return std::make_shared<Allocation>(context, bytes, kind);
} catch (const CudaError&) {
  return nullptr;
}

}  // namespace deep_ep_fast
