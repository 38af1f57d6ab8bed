#include "endpoint.h"

#include <algorithm>
#include <fstream>

namespace deep_ep_fast {

using cu::driver;

constexpr u32 kCallsBetweenAttempts = 256;

// A process that has died has none, whether or not its parent has collected it.
static bool has_memory(int process) {
  u64 pages = 0;
  std::ifstream("/proc/" + std::to_string(process) + "/statm") >> pages;
  return pages != 0;
}

// A message's body is text or counts. Only on one node does a rank get those of all experts.
static u32 message_bytes(int num_ranks, bool spans_nodes) {
  const int counts = 4 * (num_ranks + kMaxExperts / (spans_nodes ? num_ranks : 1));
  const u32 bytes = (sizeof(Header) + std::max(counts, kReasonBytes) + 127) / 128 * 128;
  return spans_nodes ? 1u << (32 - __builtin_clz(bytes - 1)) : bytes;  // The next power of two.
}

u64 staging_offset(int num_ranks, bool spans_nodes) {
  const u64 num_messages = kBanks * (1 + spans_nodes) * num_ranks;
  return messages_offset(spans_nodes) + num_messages * message_bytes(num_ranks, spans_nodes);
}

Endpoint::Endpoint(int device, int rank, int num_ranks, u64 stream, std::shared_ptr<Arena> arena)
    : Queue(device, stream), arena_(std::move(arena)) {
  node_.rank = rank, node_.num_ranks = num_ranks;
}

// Only `release` knows when the peers have finished with the region. Without it, that stays.
Endpoint::~Endpoint() {
  if (region_) new std::shared_ptr(region_);
}

void Endpoint::set_region(cu::Address address) {
  Region* const region = node_.region = reinterpret_cast<Region*>(address);
  node_.message_bytes = message_bytes(node_.num_ranks, spans_nodes());
  group_ = {&region->control.outcome, spans_nodes() ? &region->topology : nullptr, node_.rank,
            node_.num_ranks};
  driver().set_bytes(address, 0, sizeof(Region), stream_);
}

MemoryHandle Endpoint::allocate_region(u64 staging_bytes_per_peer) {
  const cu::ContextScope scope(context_);
  node_.staging_offset = staging_offset(node_.num_ranks, false);
  node_.staging_bytes_per_peer = staging_bytes_per_peer;
  region_ = std::make_shared<Allocation>(context_, region_bytes(), arena_->kind);
  set_region(region_->address);
  regions_[node_.rank] = node_.region;
  upload(node_.region->mappings.regions[node_.rank], region_->address, stream_);
  return region_->handle;
}

void Endpoint::adopt_regions(const std::vector<u64>& regions, const TopologyTable& topology,
                             u64 transport, bool is_rail_only) {
  const cu::ContextScope scope(context_);
  const int rank = node_.rank, num_ranks = node_.num_ranks;
  node_.local_rank = topology.local[rank], node_.transport = transport;
  node_.is_rail_only = is_rail_only;
  node_.num_nvl_peers = std::count(topology.node, topology.node + num_ranks, topology.node[rank]);
  node_.num_nodes = 1 + *std::max_element(topology.node, topology.node + num_ranks);
  node_.num_channels = std::count(topology.gateway, topology.gateway + num_ranks, rank);
  node_.staging_offset = staging_offset(num_ranks, true);
  set_region(regions.at(rank));
  driver().upload(reinterpret_cast<cu::Address>(node_.region->mappings.regions), regions.data(),
                  sizeof(u64) * regions.size(), stream_);
  upload(node_.region->topology, topology, stream_);
}

cu::Address Endpoint::map(const MemoryHandle& memory) {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  return mapped_recv_buffers_.emplace_back(Mapping::open(memory)).address;
}

void Endpoint::unmap_last() {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  mapped_recv_buffers_.back().close();
  mapped_recv_buffers_.pop_back();
}

void Endpoint::connect(int peer, const MemoryHandle& region) {
  const cu::ContextScope scope(context_);
  const cu::Address address = mapped_regions_.emplace_back(Mapping::open(region)).address;
  regions_[peer] = reinterpret_cast<Region*>(address);
  upload(node_.region->mappings.regions[peer], address, stream_);
  order_.include(stream_);
}

void Endpoint::reset(u64 epoch, u64 recv_buffer_epoch) {
  const cu::ContextScope scope(context_);
  generation_ = 0;
  clear_report();
  Control& control = node_.region->control;
  driver().set_bytes(reinterpret_cast<cu::Address>(&control), 0, sizeof(Control), stream_);
  // Epochs are even, and 0 may come up before a bank has been used.
  driver().set_bytes(reinterpret_cast<cu::Address>(control.opened), 1, sizeof(control.opened),
                     stream_);
  if (spans_nodes()) {
    driver().set_bytes(reinterpret_cast<cu::Address>(&control) + node_.staging_offset, 0,
                       sizeof(ChunkFlags), stream_);
  }
  upload(control.epoch, epoch, stream_);
  RecvBufferControl& recv_buffer = control.recv_buffer;
  upload(recv_buffer.clock, recv_buffer_epoch << kTicketBits, stream_);
  u64 counts[kRecvSlots][kMaxRanks];
  for (int slot = 0; slot < kRecvSlots; ++slot) {
    // The first epoch that falls into this slot.
    std::fill_n(counts[slot], kMaxRanks,
                count_before(recv_buffer_epoch + (slot - recv_buffer_epoch) % kRecvSlots));
  }
  for (auto* counters : {&recv_buffer.arrived, &recv_buffer.posted, &recv_buffer.emptied})
    upload(*counters, counts, stream_);
  order_.include(stream_);
}

std::optional<std::pair<cu::Address, MemoryHandle>> Endpoint::add_recv_buffer(u64 bytes) {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  const std::shared_ptr<Allocation> recv_buffer =
      Allocation::attempt(context_, bytes, arena_->kind);
  if (!recv_buffer) return std::nullopt;
  recv_buffers_.push_back(recv_buffer);
  return std::pair{recv_buffer->address, recv_buffer->handle};
}

std::vector<cu::Address> Endpoint::staging() const {
  std::vector<cu::Address> addresses;
  for (Region* region : regions_)
    addresses.push_back(reinterpret_cast<cu::Address>(region) + node_.staging_offset);
  return addresses;
}

void Endpoint::update_mappings(Batch& batch) {
  if (spans_nodes() || batch.is_captured() || report_->abort == 1 + generation_) return;
  if (arena_->last_serial() != last_published_) publish_directory(batch.stream());
  // Mapping may wait for our earlier kernels. That is safe here: whatever they await, peers have
  // launched before they can get to this point themselves.
  for (int peer = 0; peer < node_.num_ranks; ++peer) map_peer_segments(peer, batch.stream());
}

bool Endpoint::locate_rows(MoveArgs& args) const {
  if (spans_nodes()) return false;
  const u32 last_serial = last_reachable_serial();
  for (int field = 0; field < kNumFields; ++field) {
    const u64 rows = field == kRows && args.num_expanded != 0 ? args.num_expanded : args.num_rows;
    const u64 bytes = rows * args.field_bytes[field];
    const auto location = bytes ? arena_->locate(args.rows[field], bytes, last_serial) : Location{};
    if (!location) return false;
    args.locations[field] = *location;
  }
  return true;
}

void Endpoint::launch_move(Batch& batch, MoveArgs& args, const MoveShape& shape) {
  calls_in_place_ += args.in_arena && !batch.is_captured();
  const bool sums = args.slots != 0;
  const MoveGrid& grid = sums ? shape.expanded : args.in_arena ? shape.in_place : shape.staged;
  args.buffer_bytes = grid.buffer_bytes, args.stream_warps = grid.stream_warps;
  args.ring_slots = grid.ring_slots, args.ring_slot_rows = grid.ring_slot_rows;
  args.part_bytes = grid.part_bytes;
  if (spans_nodes()) {
    RdmaMoveArgs between_nodes{args, shape.chunks, shape.is_gather};
    batch.launch("open_move", {1, 32, 0}, &between_nodes);
    batch.launch(shape.kernel, {grid.blocks, grid.threads, grid.shared_bytes}, &between_nodes);
    return batch.launch("close_move", {grid.blocks, kRdmaThreads, 0}, &between_nodes);
  }
  batch.launch(sums ? "gather_expanded" : shape.kernel.c_str(),
               {grid.blocks, grid.threads, grid.shared_bytes}, &args);
}

void Endpoint::launch_mask(MaskArgs args, u64 stream) {
  Batch batch(*this, stream, Replays::kLeftToCaller);
  if (args.restarts) generation_ = generation_of(healthy_word(generation_ + 1));
  args.generation = generation_;
  batch.launch("mask", {1, 32, 0}, &args);
}

// The count comes last, since kernels pass it on to peers, which then read the directory.
void Endpoint::publish_directory(cu::Handle stream) {
  Mappings& mappings = node_.region->mappings;
  last_published_ = arena_->last_serial();
  driver().upload(reinterpret_cast<cu::Address>(mappings.directory), arena_->directory().data(),
                  sizeof(mappings.directory), stream);
  upload(mappings.num_segments, last_published_, stream);
}

void Endpoint::map_peer_segments(int peer, cu::Handle stream) {
  const u32 last_offered = read_fresh(report_->peer_segments[peer]);
  u32& last_mapped = last_mapped_[peer];
  if (peer == node_.rank || last_mapped >= last_offered) return;
  if (u32& pause = calls_until_mapping_[peer]; pause != 0 && --pause != 0) return;
  const cu::RelaxedCaptureScope relaxed;
  // A missing entry counts as given back, and is confirmed without a mapping. That is safe only in
  // a directory that is as new as the offer.
  u32 last_listed;
  download(last_listed, regions_[peer]->mappings.num_segments, copy_stream_);
  if (last_listed < last_offered) return;
  // The peer may be uploading it again, which changes no entry up to `last_offered`.
  DirectoryEntry directory[kMaxSegments];
  download(directory, regions_[peer]->mappings.directory, copy_stream_);
  Mappings& mappings = node_.region->mappings;
  for (; last_mapped < last_offered; ++last_mapped) {
    const auto is_next = [&](const DirectoryEntry& one) { return one.serial == last_mapped + 1; };
    const u32 place = std::find_if(directory, std::end(directory), is_next) - directory;
    if (place == kMaxSegments) continue;  // It has been given back since.
    try {
      mapped_segments_[{peer, last_mapped + 1}] = Mapping::open(directory[place].handle);
    } catch (const CudaError&) {
      // Until it is confirmed, the peer's rows keep to the rings. The cause may pass, as when we
      // still map what an earlier group had at that address.
      calls_until_mapping_[peer] = kCallsBetweenAttempts;
      break;
    }
    upload(mappings.segments[peer][place], mapped_segments_[{peer, last_mapped + 1}].address,
           stream);
  }
  upload(mappings.num_mapped[peer], last_mapped, stream);
}

u32 Endpoint::last_reachable_serial() const {
  u32 serial = ~0u;
  for (int peer = 0; peer < node_.num_ranks; ++peer) {
    if (peer != node_.rank) serial = std::min(serial, read_fresh(report_->peer_mapped[peer]));
  }
  return serial;
}

bool Endpoint::is_reachable(cu::Address address, u64 bytes) const {
  return arena_->locate(address, bytes, last_reachable_serial()).has_value();
}

std::vector<u32> Endpoint::withdraw_idle_segments() {
  withdrawn_.merge(arena_->take_idle_segments());
  std::vector<u32> serials;
  for (const auto& [serial, _] : withdrawn_) serials.push_back(serial);
  const cu::ContextScope scope(context_);
  publish_directory(copy_stream_);
  driver().sync_stream(copy_stream_);
  return serials;
}

void Endpoint::unmap_segments(int peer, const std::vector<u32>& serials) {
  const cu::ContextScope scope(context_);
  for (const u32 serial : serials) {
    if (const auto found = mapped_segments_.extract({peer, serial})) {
      found.mapped().close();
    }
  }
}

// With CUDA IPC, memory must outlive its mappings, and a slower peer's kernels still write to ours.
// So each rank unmaps, tells its peers, and frees only once all of them have done the same or have
// died. With the other handles, the driver keeps memory for as long as anyone maps it.
void Endpoint::release() {
  if (is_released_) return;
  if (arena_->kind != kIpc) processes_.clear();
  std::vector<Mapping> mapped = mapped_recv_buffers_;
  for (const auto& [_, mapping] : mapped_segments_) mapped.push_back(mapping);
  // The closure owns our memory from here on, so the memory goes when the closure does.
  release_with([mapped, regions = mapped_regions_, node = node_, processes = processes_,
                stream = copy_stream_, region = std::move(region_), arena = std::move(arena_),
                recv_buffers = std::move(recv_buffers_), withdrawn = std::move(withdrawn_)] {
    for (const Mapping& mapping : mapped) mapping.close();
    for (const Mapping& theirs : regions) {
      if (theirs.virtual_bytes == 0) {
        upload(reinterpret_cast<Region*>(theirs.address)->mappings.has_unmapped[node.rank], 1u,
               stream);
        driver().sync_stream(stream);
      }
      theirs.close();
    }
    std::chrono::milliseconds nap{1};
    for (int peer = 0; peer < int(processes.size()) && !cu::is_exiting();) {
      u32 has_unmapped = peer == node.rank;
      if (!has_unmapped) download(has_unmapped, node.region->mappings.has_unmapped[peer], stream);
      if (has_unmapped || (processes[peer] != 0 && !has_memory(processes[peer]))) {
        ++peer;
      } else {
        std::this_thread::sleep_for(nap);
        nap = std::min(2 * nap, std::chrono::milliseconds(100));
      }
    }
  });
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
