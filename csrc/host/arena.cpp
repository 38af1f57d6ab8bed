#include "arena.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace deep_ep_fast {
namespace {

constexpr u64 kSmallestSegmentBytes = 32 << 20;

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

Arena::Arena(int device, u64 max_bytes, HandleKind kind)
    : kind(kind),
      context_(cu::primary_context(device)),
      max_bytes_(max_bytes / kPageBytes * kPageBytes) {}

u64 Arena::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

u64 Arena::room() const {
  const std::lock_guard lock(mutex_);
  u64 room = max_bytes_ - bytes_;
  for (const Segment& segment : segments_) {
    room = std::max(room, segment.bytes - (segment.is_idle() ? 0 : segment.claimed_bytes));
  }
  return room;
}

std::array<DirectoryEntry, kMaxSegments> Arena::directory() const {
  const std::lock_guard lock(mutex_);
  std::array<DirectoryEntry, kMaxSegments> entries{};
  for (size_t index = 0; index < segments_.size(); ++index) entries[index] = segments_[index].entry;
  return entries;
}

std::optional<Location> Arena::locate(cu::Address address, u64 bytes, u32 last_serial) const {
  const std::lock_guard lock(mutex_);
  for (u32 index = 0; index < segments_.size(); ++index) {
    const Segment& segment = segments_[index];
    if (!segment.memory || segment.entry.serial > last_serial) continue;
    const cu::Address base = segment.memory->address;
    if (address >= base && address + bytes <= base + segment.bytes) {
      return Location{index, address - base};
    }
  }
  return std::nullopt;
}

std::map<u32, std::shared_ptr<Allocation>> Arena::take_idle_segments() {
  const std::lock_guard lock(mutex_);
  std::map<u32, std::shared_ptr<Allocation>> idle;
  for (Segment& segment : segments_) {
    if (!segment.is_idle()) continue;
    bytes_ -= segment.bytes;
    idle[segment.entry.serial] = segment.memory;
    segment = {};
  }
  return idle;
}

Segment* Arena::find_or_add_segment(u64 bytes) {
  size_t place = segments_.size();
  for (Segment& segment : segments_) {
    if (!segment.memory) place = &segment - segments_.data();
    if (segment.is_idle()) segment.claimed_bytes = 0;
    if (segment.bytes - segment.claimed_bytes >= bytes) return &segment;
  }
  if (place == kMaxSegments || bytes > max_bytes_ - bytes_) return nullptr;
  // Segments grow with the arena, so that the directory lasts. The first only tries the pools out.
  const u64 smallest = last_serial_ == 0 ? 0 : kSmallestSegmentBytes;
  const u64 wanted = std::max({bytes, smallest, whole_pages(bytes_ / 8)});
  Segment segment{};
  segment.bytes = std::min(wanted, max_bytes_ - bytes_);
  segment.memory = Allocation::attempt(context_, segment.bytes, kind);
  if (!segment.memory) return nullptr;
  segment.entry = {segment.memory->handle, ++last_serial_};
  bytes_ += segment.bytes;
  segments_.resize(std::max(segments_.size(), place + 1));
  return &(segments_[place] = std::move(segment));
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
    owner = Allocation::attempt(arena.context_, bytes, kIpc);
    arena.has_spilled_ = true;
    if (!owner) return nullptr;
  } else {
    throw std::runtime_error("deep_ep_fast: the arena is full");
  }
  void* address = reinterpret_cast<void*>(owner->address + offset);
  claims().owners[address] = std::move(owner);
  return address;
}

void Arena::deallocate(void* address) {
  std::unique_lock lock(claims().mutex);
  const auto claim = claims().owners.extract(address);
  lock.unlock();
  // Torch counts on this to wait for the kernels that still use the memory, as cudaFree does.
  cu::Handle popped;
  if (claim.empty() || cu::driver().push_context.unchecked(claim.mapped()->context)) return;
  cu::driver().sync_context.unchecked();
  cu::driver().pop_context.unchecked(&popped);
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
