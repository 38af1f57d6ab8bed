#include "endpoint.h"

#include <algorithm>

#include "work.h"

namespace deep_ep_fast {

using cu::driver;

constexpr u32 kLaunchesBetweenAttempts = 256;

Endpoint::Endpoint(int device, int rank, int num_ranks, u64 stream, std::shared_ptr<Arena> arena)
    : Queue(device, stream), arena_(std::move(arena)) {
  node_.report = report_on_device_;
  node_.rank = rank;
  node_.num_ranks = num_ranks;
}

IpcHandle Endpoint::allocate_region(u64 staging_bytes_per_peer) {
  const cu::ContextScope scope(context_);
  cu::Address address;
  driver().allocate(&address, sizeof(Region) + node_.num_ranks * staging_bytes_per_peer);
  regions_[node_.rank] = node_.region = reinterpret_cast<Region*>(address);
  node_.staging_bytes_per_peer = staging_bytes_per_peer;
  group_ = {&node_.region->control.has_moved_rows, nullptr, node_.rank, node_.num_ranks};
  driver().set_bytes(address, 0, sizeof(Region), stream_);
  upload(node_.region->mappings.regions[node_.rank], address);
  IpcHandle handle;
  driver().export_memory(&handle, address);
  return handle;
}

cu::Address Endpoint::map(const IpcHandle& memory) {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  cu::Address address;
  driver().map_memory(&address, memory, cu::kLazyEnablePeerAccess);
  mappings_.push_back(address);
  return address;
}

void Endpoint::connect(int peer, const IpcHandle& region) {
  const cu::ContextScope scope(context_);
  const cu::Address address = map(region);
  regions_[peer] = reinterpret_cast<Region*>(address);
  upload(node_.region->mappings.regions[peer], address);
}

void Endpoint::reset(u64 epoch, u64 inbox_epoch) {
  const cu::ContextScope scope(context_);
  generation_ = 0;
  clear_report();
  Control& control = node_.region->control;
  driver().set_bytes(reinterpret_cast<cu::Address>(&control), 0, sizeof(Control), stream_);
  // Epochs are even, and 0 may come up before a bank has been used.
  driver().set_bytes(reinterpret_cast<cu::Address>(control.opened), 1, sizeof(control.opened),
                     stream_);
  upload(control.epoch, epoch);
  InboxControl inbox{};
  inbox.clock = inbox_epoch << kTicketBits;
  for (int slot = 0; slot < kInboxSlots; ++slot) {
    // The first epoch that falls into this slot.
    const u64 count = count_before(inbox_epoch + (slot - inbox_epoch) % kInboxSlots);
    std::fill_n(inbox.arrived[slot], kMaxPeers, count);
    std::fill_n(inbox.emptied[slot], kMaxPeers, count);
  }
  upload(control.inbox, inbox);
  order_.include(stream_);
}

std::optional<std::pair<cu::Address, IpcHandle>> Endpoint::add_inbox(u64 bytes) {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  const std::shared_ptr<Allocation> inbox = Allocation::attempt(context_, bytes);
  if (!inbox) return std::nullopt;
  const cu::Address address = inboxes_.emplace_back(inbox)->address;
  IpcHandle handle;
  driver().export_memory(&handle, address);
  return std::pair{address, handle};
}

void Endpoint::drop_last_inbox() { inboxes_.pop_back(); }

void Endpoint::launch(const Kernel& kernel, Grid grid, void* args, u64 work_stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  order_.follow(stream_, reinterpret_cast<cu::Handle>(work_stream));
  const u64 capture = KernelOrder::capture_of(stream_);
  if (capture == 0 && report_->abort != 1 + generation_) {
    // Mapping may wait for our earlier kernels. That is safe here: whatever they await, peers have
    // launched before they can get to this point themselves.
    publish_own_segments();
    for (int peer = 0; peer < node_.num_ranks; ++peer) map_peer_segments(peer);
  }
  void* parameters[] = {&node_, args};
  order_.launch(kernel, grid, parameters, stream_, capture, Replays::kOrdered);
}

bool Endpoint::launch_exchange(const Kernel& kernel, Grid grid, ExchangeArgs& args, u64 stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  const auto on = reinterpret_cast<cu::Handle>(stream);
  const u64 capture = KernelOrder::capture_of(on);
  args.is_captured = capture != 0;
  if (args.is_captured) args.call.tag %= 1 << kSiteBits;
  args.work = deal_work(args, node_.num_ranks, grid.blocks);
  void* parameters[] = {&node_, &args};
  order_.launch(kernel, grid, parameters, on, capture, Replays::kLeftToCaller);
  return args.is_captured;
}

void Endpoint::launch_mask(const Kernel& kernel, MaskArgs args, u64 stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  const auto on = reinterpret_cast<cu::Handle>(stream);
  if (args.restarts) generation_ = generation_of(healthy_word(generation_ + 1));
  args.generation = generation_;
  void* parameters[] = {&node_, &args};
  order_.launch(kernel, {1, 32, 0}, parameters, on, KernelOrder::capture_of(on),
                Replays::kLeftToCaller);
}

void Endpoint::publish_own_segments() {
  const std::vector<Segment> added = arena_->segments_from(num_published_);
  if (added.empty()) return;
  Mappings& mappings = node_.region->mappings;
  for (const Segment& segment : added) upload(mappings.directory[num_published_++], segment.handle);
  upload(mappings.num_segments, num_published_);
}

void Endpoint::map_peer_segments(int peer) {
  const u32 num_offered = read_fresh(report_->peer_segments[peer]);
  u32& num_mapped = num_mapped_[peer];
  if (peer == node_.rank || num_mapped >= num_offered) return;
  if (u32& pause = launches_until_mapping_[peer]; pause != 0 && --pause != 0) return;
  const cu::RelaxedCaptureScope relaxed;
  IpcHandle directory[kMaxSegments];
  driver().download(directory, reinterpret_cast<cu::Address>(regions_[peer]->mappings.directory),
                    sizeof(directory), copy_stream_);
  driver().sync_stream(copy_stream_);
  Mappings& mappings = node_.region->mappings;
  for (; num_mapped < num_offered; ++num_mapped) {
    cu::Address address;
    if (driver().map_memory.unchecked(&address, directory[num_mapped], cu::kLazyEnablePeerAccess)) {
      // Until it is confirmed, the peer's rows keep to the rings. The cause may pass, as when we
      // still map what an earlier group had at that address.
      launches_until_mapping_[peer] = kLaunchesBetweenAttempts;
      break;
    }
    mappings_.push_back(address);
    upload(mappings.segments[peer][num_mapped], address);
  }
  upload(mappings.num_mapped[peer], num_mapped);
}

u32 Endpoint::reachable_segments() const {
  u32 count = kMaxSegments;
  for (int peer = 0; peer < node_.num_ranks; ++peer) {
    if (peer != node_.rank) count = std::min(count, read_fresh(report_->peer_mapped[peer]));
  }
  return count;
}

bool Endpoint::is_reachable(cu::Address address, u64 bytes) const {
  return arena_->locate(address, bytes, reachable_segments()).has_value();
}

void Endpoint::locate_rows(MoveArgs& args) const {
  const u32 num_segments = reachable_segments();
  args.in_arena = true;
  for (int field = 0; field < kNumFields; ++field) {
    const u64 bytes = u64(args.num_rows) * args.field_bytes[field];
    const auto location =
        bytes ? arena_->locate(args.rows[field], bytes, num_segments) : Location{};
    args.locations[field] = location.value_or(Location{});
    if (!location) args.in_arena = false;
  }
}

void Endpoint::release() {
  if (is_released_) return;
  // The copies keep the arena and the inboxes until then.
  release_with([region = node_.region, mappings = mappings_, arena = arena_, inboxes = inboxes_] {
    if (region) driver().free(reinterpret_cast<cu::Address>(region));
    for (const cu::Address address : mappings) driver().unmap_memory(address);
  });
  arena_ = nullptr;
  inboxes_.clear();
}

int driver_version() {
  int version;
  driver().version(&version);
  return version;
}

std::string device_uuid(int device) {
  cu::Uuid uuid;
  driver().device_uuid(&uuid, device);
  std::string text;
  for (const unsigned char byte : uuid.bytes) {
    for (const int digit : {byte / 16, byte % 16}) text += "0123456789abcdef"[digit];
  }
  return text;
}

std::optional<std::pair<bool, bool>> link_to(int device, const std::string& peer_uuid) {
  int num_devices;
  driver().device_count(&num_devices);
  for (int peer = 0; peer < num_devices; ++peer) {
    if (peer == device || device_uuid(peer) != peer_uuid) continue;
    int has_access, has_atomics;
    driver().pair_attribute(&has_access, cu::kPeerAccess, device, peer);
    driver().pair_attribute(&has_atomics, cu::kPeerAtomics, device, peer);
    return std::pair{has_access != 0, has_atomics != 0};
  }
  return std::nullopt;
}

}  // namespace deep_ep_fast
