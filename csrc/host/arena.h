// Device memory that peers can map, handed out through torch's caching allocator.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory.h"

namespace deep_ep_fast {

struct Segment {
  std::shared_ptr<Allocation> memory;  // Null if its place in the directory is free.
  DirectoryEntry entry;
  u64 bytes;
  u64 claimed_bytes;

  bool is_idle() const { return memory.use_count() == 1; }  // Each of torch's claims holds it too.
};

// What happens when torch has nothing cached that fits, and asks for more.
enum class OnMiss {
  kRefuse,
  kClaimOrRefuse,
  kClaimOrSpill,  // Falls back to memory that peers cannot reach.
};

// Torch claims parts of a segment and caches them. The segment is idle once all have come back.
class Arena {
 public:
  Arena(int device, u64 max_bytes, HandleKind kind);

  const HandleKind kind;  // Of all memory that the group shares.

  u64 bytes() const;
  u64 room() const;  // The largest claim that could succeed.
  u32 last_serial() const { return last_serial_; }
  std::array<DirectoryEntry, kMaxSegments> directory() const;
  std::optional<Location> locate(cu::Address address, u64 bytes, u32 last_serial) const;

  // Takes the idle segments out, and returns them by their serials.
  std::map<u32, std::shared_ptr<Allocation>> take_idle_segments();

  // Whether a claim has not fitted, and has got other memory, since this was last asked.
  bool take_spill() { return has_spilled_.exchange(false); }

  // Directs this thread's calls of `allocate` to `arena`, or to none.
  static void serve_this_thread(std::shared_ptr<Arena> arena, OnMiss on_miss);

  // The pair for torch.cuda.memory.CUDAPluggableAllocator. A refusal is an exception and not a null
  // pointer, which torch would count and report as running out of memory.
  static void* allocate(size_t bytes);
  static void deallocate(void* address);

 private:
  Segment* find_or_add_segment(u64 bytes);

  const cu::Handle context_;
  const u64 max_bytes_;
  mutable std::mutex mutex_;
  std::vector<Segment> segments_;
  u64 bytes_ = 0;
  std::atomic<u32> last_serial_ = 0;
  std::atomic<bool> has_spilled_ = false;
};

}  // namespace deep_ep_fast
