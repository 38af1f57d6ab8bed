// A libcuda.so.1 for machines without a GPU. Memory is real, and shared between processes. A module
// is a shared library of kernels, and a launch returns once warps.cpp has run it.
#include "host/driver.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "warps.h"

using namespace deep_ep_fast;

namespace {

constexpr int kNotPermitted = 800;

struct Memory {
  int process, descriptor;
  u64 bytes;
};

std::mutex mutex;
std::map<u64, Memory> memories;  // Own and mapped.
std::map<void*, void (*)(void*)> user_objects;
std::string events;  // A line of JSON for each.

u64 map_file(Memory memory, int descriptor) {
  const u64 address = u64(mmap(0, memory.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
  const std::lock_guard lock(mutex);
  memories[address] = memory;
  return address;
}

int unmap(u64 address) {
  const std::lock_guard lock(mutex);
  const Memory memory = memories.at(address);
  memories.erase(address);
  if (memory.process == getpid()) close(memory.descriptor);
  return munmap(reinterpret_cast<void*>(address), memory.bytes);
}

int reopen(Memory memory) {
  const std::string path =
      "/proc/" + std::to_string(memory.process) + "/fd/" + std::to_string(memory.descriptor);
  return open(path.c_str(), O_RDWR);
}

struct Function {
  std::string name;
  stub::Kernel kernel;
};

int log(const std::string& name, void* stream, unsigned blocks = 0) {
  const std::lock_guard lock(mutex);
  events += "{\"name\":\"" + name + "\",\"stream\":" + std::to_string(u64(stream)) +
            ",\"blocks\":" + std::to_string(blocks) + "}\n";
  return 0;
}

}  // namespace

extern "C" {

// ---- For the tests

int capture = 0;  // The number of the capture that all streams are part of, or 0.

int has_imex = 1, spans_hosts = 0;  // The second makes CUDA IPC fail.
int refuses_imports = 0;

std::atomic<int> num_reserved = 0;  // Ranges of virtual addresses.

const char* take_events() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken.swap(events), events.clear();
  return taken.c_str();
}

void destroy_graphs() {
  for (const auto [object, destroy] : std::exchange(user_objects, {})) destroy(object);
}

u64 bytes_held(int are_own) {
  const std::lock_guard lock(mutex);
  u64 total = 0;
  for (const auto& [_, memory] : memories)
    total += memory.bytes * ((memory.process == getpid()) == are_own);
  return total;
}

// The arena refuses by throwing, which Python cannot catch.
void* claim(void* (*allocate)(size_t, int, void*), size_t bytes) try {
  return allocate(bytes, 0, nullptr);
} catch (const std::exception&) {
  return nullptr;
}

// ---- The driver

int cuGetErrorName(int error, const char** name) {
  if (error == kNotPermitted) *name = "CUDA_ERROR_NOT_PERMITTED";
  return 0;
}
int cuDeviceGetCount() { return 0; }
int cuDeviceGetP2PAttribute() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
int cuCtxSynchronize() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuMemFreeHost() { return 0; }
int cuModuleUnload() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuStreamDestroy_v2() { return 0; }
int cuStreamSynchronize() { return 0; }
int cuEventCreate() { return 0; }
int cuEventDestroy_v2() { return 0; }
int cuEventRecordWithFlags() { return 0; }
int cuEventQuery() { return 0; }
int cuGraphAddEventRecordNode() { return 0; }
int cuGraphRetainUserObject() { return 0; }

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetUuid_v2(cu::Uuid* uuid, int) { return *uuid = {}, 0; }
int cuDeviceGetAttribute(int* shared_bytes, int, int) { return *shared_bytes = 227 << 10, 0; }
int cuFuncGetAttribute(int* shared_bytes, int, void*) { return *shared_bytes = 1024, 0; }
int cuStreamCreate(u64* stream, unsigned) { return *stream = 1024, 0; }
int cuModuleLoadData(void** module, const char* path) {
  return !(*module = dlopen(path, RTLD_NOW));
}
int cuModuleGetFunction(Function** function, void* module, const char* symbol) {
  *function = new Function{symbol + strlen("deep_ep_"), stub::Kernel(dlsym(module, symbol))};
  return (*function)->kernel == nullptr;
}
int cuStreamGetCaptureInfo_v2(void*, int* status, u64* id, void*, void*, void*) {
  if (id != nullptr) *id = capture;
  return *status = capture != 0, 0;
}
int cuUserObjectCreate(void*, void* object, void (*destroy)(void*)) {
  return user_objects.emplace(object, destroy), 0;
}
int cuStreamWaitEvent(void* stream, void*, unsigned) {
  return log("wait for our last call", stream);
}

int cuMemAlloc_v2(u64* address, size_t bytes) {
  const int descriptor = memfd_create("gpu", 0);
  if (ftruncate(descriptor, bytes) != 0) return 2;
  return *address = map_file({getpid(), descriptor, bytes}, descriptor), 0;
}
int cuMemFree_v2(u64 address) { return unmap(address); }
int cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return posix_memalign(address, 4096, bytes);
}
int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) { return *device = host, 0; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void*) {
  return std::memset(to, value, bytes), 0;
}
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, void*) {
  return std::memcpy(to, from, bytes), 0;
}
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, void*) {
  return std::memcpy(to, from, bytes), 0;
}
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) {
  return std::memcpy(to, from, bytes), log("copy", stream);
}

int cuMemGetAddressRange_v2(u64* base, size_t* bytes, u64 address) {
  const std::lock_guard lock(mutex);
  for (const auto& [start, memory] : memories) {
    if (address - start < memory.bytes) return *base = start, *bytes = memory.bytes, 0;
  }
  return 1;
}
int cuIpcGetMemHandle(Memory* handle, u64 address) {
  const std::lock_guard lock(mutex);
  return *handle = memories.at(address), 0;
}
int cuIpcOpenMemHandle_v2(u64* address, MemoryHandle::Words handle, unsigned) {
  if (spans_hosts) return 1;
  Memory memory;
  std::memcpy(&memory, &handle, sizeof(memory));
  const int descriptor = reopen(memory);
  if (descriptor < 0) return 1;
  *address = map_file(memory, descriptor);
  return close(descriptor);
}
int cuIpcCloseMemHandle(u64 address) { return unmap(address); }

// A handle to physical memory is a Memory. Addresses are of no use until their access is set.
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuMemCreate(Memory** memory, size_t bytes, const cu::MemoryProperties* properties, u64) {
  if (properties->handle_kinds == cu::kFabricHandle && !has_imex) return kNotPermitted;
  *memory = new Memory{getpid(), memfd_create("gpu", 0), bytes};
  return bytes % (2 << 20) != 0 || ftruncate((*memory)->descriptor, bytes) != 0;
}
int cuMemRelease(Memory* memory) {
  close(memory->descriptor);  // A fabric handle is then of no more use.
  return delete memory, 0;
}
int cuMemExportToShareableHandle(void* handle, Memory* memory, int kind, u64) {
  if (kind == cu::kFabricHandle) return *static_cast<Memory*>(handle) = *memory, 0;
  return *static_cast<int*>(handle) = dup(memory->descriptor), 0;
}
int cuMemImportFromShareableHandle(Memory** memory, void* handle, int kind) {
  if (refuses_imports) return kNotPermitted;
  const int descriptor =
      kind == cu::kFabricHandle ? reopen(*static_cast<Memory*>(handle)) : dup(long(handle));
  *memory = new Memory{0, descriptor, u64(lseek(descriptor, 0, SEEK_END))};
  return descriptor < 0 || (spans_hosts && kind != cu::kFabricHandle);
}
int cuMemAddressReserve(void** address, size_t bytes, size_t, u64, u64) {
  ++num_reserved;
  return *address = mmap(0, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0;
}
int cuMemMap(void* address, size_t bytes, size_t, Memory* memory, u64) {
  const std::lock_guard lock(mutex);
  memories[u64(address)] = {memory->process, -1, memory->bytes};
  return bytes != memory->bytes ||
         mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->descriptor, 0) != address;
}
int cuMemSetAccess(void* address, size_t bytes, const cu::MemoryAccess*, size_t) {
  return mprotect(address, bytes, PROT_READ | PROT_WRITE);
}
int cuMemUnmap(void* address, size_t bytes) { return mprotect(address, bytes, PROT_NONE); }
int cuMemAddressFree(u64 address, size_t) { return --num_reserved, unmap(address); }

int cuLaunchKernelEx(const cu::LaunchConfig* config, Function* function, void** arguments, void**) {
  stub::run(function->kernel, arguments, config->grid[0], config->block[0], config->shared_bytes);
  return log(function->name, config->stream, config->grid[0]);
}
}
