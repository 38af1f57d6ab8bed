// One rank's end of the fast path: its shared region, and its mappings of the peers' memory.
#pragma once

#include <array>

#include "../rdma.h"
#include "arena.h"
#include "queue.h"

namespace deep_ep_fast {

// The grid and the rings of a scatter or gather. geometry.py chooses them.
struct MoveGrid {
  u32 blocks, threads, shared_bytes;
  u32 buffer_bytes, stream_warps, ring_slots, ring_slot_rows, part_bytes;
};

// All of a scatter or gather that is the same from call to call.
struct MoveShape {
  std::string kernel;
  bool is_gather;
  bool pulls;  // Whether peers read a combine's rows in place when they can.
  // By whether peers can reach this rank's rows; and for a gather that sums them as it sends.
  MoveGrid staged, in_place, expanded;
  ChunkLayout chunks;  // Only between nodes.
};

// Where a region's staging begins, behind the handshakes' messages.
u64 staging_offset(int num_ranks, bool spans_nodes);

class Endpoint : public Queue {
 public:
  Endpoint(int device, int rank, int num_ranks, u64 stream, std::shared_ptr<Arena> arena);
  ~Endpoint() override;

  // Start-up on one node, in this order. The last takes each rank's process id, or 0 where it is
  // unknown.
  MemoryHandle allocate_region(u64 staging_bytes_per_peer);
  void connect(int peer, const MemoryHandle& region);
  void reset(u64 epoch, u64 recv_buffer_epoch);  // Also for recovery. No rank may be in a call.
  void set_peers(const std::vector<int>& processes) { processes_ = processes; }

  // Between nodes this replaces the first two. The regions belong to the transport, and a remote
  // rank's is 0.
  void adopt_regions(const std::vector<u64>& regions, const TopologyTable& topology, u64 transport,
                     bool is_rail_only);

  void update_mappings(Batch& batch) override;
  bool locate_rows(MoveArgs& args) const;  // Whether peers reach them all.
  void launch_move(Batch& batch, MoveArgs& args, const MoveShape& shape);
  void launch_mask(MaskArgs args, u64 stream);  // Sets `generation`.

  // Nothing if there is no memory. The buffer stays until `release`, unless it is dropped at once.
  std::optional<std::pair<cu::Address, MemoryHandle>> add_recv_buffer(u64 bytes);
  void unmap_last();  // Undoes a `map`.
  void drop_last_recv_buffer() { recv_buffers_.pop_back(); }
  cu::Address map(const MemoryHandle& memory);

  std::vector<cu::Address> staging() const;  // Of each rank.

  // Whether all peers have mapped that part of the arena.
  bool is_reachable(cu::Address address, u64 bytes) const;

  // The three steps that give the arena's idle segments back. All ranks finish each before any
  // begins the next, and none has a kernel running. Segments go by their serials. Those that an
  // attempt has left over after a timeout are named again.
  std::vector<u32> withdraw_idle_segments();
  void unmap_segments(int peer, const std::vector<u32>& serials);
  void free_withdrawn_segments() { withdrawn_.clear(); }

  Counters counters() const { return peek(node_.region->counters); }
  u64 region_bytes() const {
    return node_.staging_offset + node_.num_ranks * node_.staging_bytes_per_peer;
  }
  u64 calls_in_place() const { return calls_in_place_; }
  void release();

 private:
  bool spans_nodes() const { return node_.num_nodes > 1; }
  void set_region(cu::Address region);
  void publish_directory(cu::Handle stream);
  void map_peer_segments(int peer, cu::Handle stream);
  u32 last_reachable_serial() const;

  std::shared_ptr<Arena> arena_;
  std::shared_ptr<Allocation> region_;  // Null between nodes.
  std::vector<int> processes_;
  std::vector<std::shared_ptr<Allocation>> recv_buffers_;
  std::map<u32, std::shared_ptr<Allocation>> withdrawn_;  // By serial.
  u32 last_published_ = 0;
  u64 calls_in_place_ = 0;

  // What this rank has mapped of its peers.
  std::array<Region*, kMaxPeers> regions_{};
  std::vector<Mapping> mapped_regions_, mapped_recv_buffers_;
  std::map<std::pair<int, u32>, Mapping> mapped_segments_;  // By peer and serial.
  std::array<u32, kMaxPeers> last_mapped_{};                // A serial.
  std::array<u32, kMaxPeers> calls_until_mapping_{};
};

// Whether `device` has access to the GPU with this UUID, and atomics. Nothing if it is not visible.
std::optional<std::pair<bool, bool>> link_to(int device, const std::string& peer_uuid);
std::string device_uuid(int device);
int driver_version();

}  // namespace deep_ep_fast
