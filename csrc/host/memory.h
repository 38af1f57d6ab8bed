// Device memory that other processes can map.
#pragma once

#include <memory>

#include "driver.h"

namespace deep_ep_fast {

constexpr u64 kPageBytes = 2 << 20;  // Smaller allocations would share a page with strangers.

inline u64 whole_pages(u64 bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

// Some memory in this process's address space. All functions here need the context to be current.
struct Mapping {
  cu::Address address;
  u64 virtual_bytes;  // 0 for CUDA IPC.

  static Mapping open(const MemoryHandle& handle);
  void close() const;
};

// Freed when its last holder lets go of it.
class Allocation {
 public:
  // Throws if there is no memory, or if it cannot be shared in that way.
  Allocation(cu::Handle context, u64 bytes, HandleKind kind);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  // Null where the constructor throws.
  static std::shared_ptr<Allocation> attempt(cu::Handle context, u64 bytes, HandleKind kind);

  const cu::Handle context;
  cu::Address address;
  MemoryHandle handle{};

 private:
  // Held to the end, since peers import late, and a fabric handle is no reference of its own.
  cu::PhysicalMemory memory_{};
};

}  // namespace deep_ep_fast
