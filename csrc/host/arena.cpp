#include "arena.h"

#include <algorithm>
#include <unordered_map>

namespace deep_ep_fast {
namespace {

constexpr u64 kPageBytes = 2 << 20;  // Smaller allocations would share a page with strangers.
constexpr u64 kSmallestSegmentBytes = 32 << 20;

u64 whole_pages(u64 bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

thread_local std::shared_ptr<Arena> serving_arena;
thread_local OnMiss serving_on_miss = OnMiss::kRefuse;

// What torch holds keeps its memory alive, also after the arena is gone.
struct Claims {
  std::mutex mutex;
  std::unordered_map<void*, std::shared_ptr<Allocation>> owners;
};

Claims& claims() {
  static auto* all = new Claims;  // Never destroyed: exit must not call into CUDA.
  return *all;
}

}  // namespace

Allocation::~Allocation() {
  cu::release_in_background(context, [address = address] { cu::driver().free(address); });
}

Arena::Arena(int device, u64 max_bytes)
    : context_(cu::primary_context(device)), max_bytes_(max_bytes / kPageBytes * kPageBytes) {}

u64 Arena::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

u64 Arena::room() const {
  const std::lock_guard lock(mutex_);
  u64 room = segments_.size() < kMaxSegments ? max_bytes_ - bytes_ : 0;
  for (const Segment& segment : segments_) {
    room = std::max(room, segment.bytes - segment.claimed_bytes);
  }
  return room;
}

std::vector<Segment> Arena::segments_from(u32 first) const {
  const std::lock_guard lock(mutex_);
  return {segments_.begin() + first, segments_.end()};
}

std::optional<Location> Arena::locate(cu::Address address, u64 bytes, u32 num_segments) const {
  const std::lock_guard lock(mutex_);
  for (u32 index = 0; index < std::min<size_t>(num_segments, segments_.size()); ++index) {
    const cu::Address base = segments_[index].memory->address;
    if (address >= base && address + bytes <= base + segments_[index].bytes) {
      return Location{index, address - base};
    }
  }
  return std::nullopt;
}

std::shared_ptr<Allocation> Allocation::attempt(cu::Handle context, u64 bytes) {
  cu::Address address;
  if (cu::driver().allocate.unchecked(&address, bytes) != cu::kSuccess) return nullptr;
  return std::make_shared<Allocation>(context, address);
}

Segment* Arena::find_or_add_segment(u64 bytes) {
  for (Segment& segment : segments_) {
    if (segment.bytes - segment.claimed_bytes >= bytes) return &segment;
  }
  if (segments_.size() == kMaxSegments || bytes > max_bytes_ - bytes_) return nullptr;
  // Segments grow with the arena, so that the directory lasts. The first only tries the pools out.
  const u64 smallest = segments_.empty() ? 0 : kSmallestSegmentBytes;
  const u64 wanted = std::max({bytes, smallest, whole_pages(bytes_ / 8)});
  Segment segment{};
  segment.bytes = std::min(wanted, max_bytes_ - bytes_);
  segment.memory = Allocation::attempt(context_, segment.bytes);
  if (!segment.memory) return nullptr;
  if (cu::driver().export_memory.unchecked(&segment.handle, segment.memory->address) !=
      cu::kSuccess) {
    return nullptr;
  }
  bytes_ += segment.bytes;
  return &segments_.emplace_back(std::move(segment));
}

void Arena::serve_this_thread(std::shared_ptr<Arena> arena, OnMiss on_miss) {
  serving_arena = std::move(arena);
  serving_on_miss = on_miss;
}

void* Arena::allocate(size_t bytes) {
  if (serving_arena == nullptr || serving_on_miss == OnMiss::kRefuse) {
    throw std::runtime_error("deep_ep_fast: nothing cached in the arena fits");
  }
  Arena& arena = *serving_arena;
  const cu::ContextScope scope(arena.context_);
  const cu::RelaxedCaptureScope relaxed;
  const std::scoped_lock lock(arena.mutex_, claims().mutex);
  std::shared_ptr<Allocation> owner;
  u64 offset = 0;
  if (Segment* segment = arena.find_or_add_segment(whole_pages(bytes))) {
    owner = segment->memory;
    offset = segment->claimed_bytes;
    segment->claimed_bytes += whole_pages(bytes);
  } else if (serving_on_miss == OnMiss::kClaimOrSpill) {
    owner = Allocation::attempt(arena.context_, bytes);
    if (!owner) return nullptr;
  } else {
    throw std::runtime_error("deep_ep_fast: the arena is full");
  }
  void* address = reinterpret_cast<void*>(owner->address + offset);
  claims().owners[address] = std::move(owner);
  return address;
}

void Arena::deallocate(void* address) {
  const std::lock_guard lock(claims().mutex);
  claims().owners.erase(address);
}

}  // namespace deep_ep_fast

extern "C" {

__attribute__((visibility("default"))) void* deep_ep_fast_allocate(size_t bytes, int, void*) {
  return deep_ep_fast::Arena::allocate(bytes);
}

__attribute__((visibility("default"))) void deep_ep_fast_free(void* address, size_t, int, void*) {
  deep_ep_fast::Arena::deallocate(address);
}
}
