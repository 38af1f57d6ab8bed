// Reaches any rank: an NVLink peer through its mapped region, and a remote one through the
// transport. All regions have one layout, so an address in ours names the same place in theirs.
#pragma once

#include "../common/ranks.cuh"

namespace deep_ep_fast {

// What the kernels ask of a network. transport/transport.cuh is NVSHMEM's, and the compiler is told
// where to find it, or another. None need promise more than this:
//
// - A put's signal lands after its data. All else lands in any order, except across a `drain`.
// - A put sends what its scope's threads have written before their last barrier. It may read that
//   source at any time until its signal has landed.
// - Data may be read only after its signal has been seen, and `acquire` has been called.
namespace transport {

enum Scope { kThread, kWarp, kBlock };  // The threads that make a call together.

struct Signal {
  u64* flag;
  u64 value;
  bool adds = false;  // Otherwise it sets the flag.
};

// The addresses are in memory that the transport has allocated, and aligned to 16 bytes. In a put
// by one thread, source and target must each lie within one page of kNetworkPageBytes. NVSHMEM
// registers its heap in runs of such pages. With IBGDA, a thread's put that spans two runs picks
// one queue for its data and another for its signal, which with several cards may then land first.
template <Scope kScope>
__device__ void put(const Node& node, int pe, u64 target, u64 source, u64 bytes, Signal signal);
__device__ void signal(const Node& node, int pe, Signal signal);  // By one thread.
__device__ void acquire(const Node& node);                        // By one thread.

// By a whole warp: returns once all that this rank has sent has landed. It has no deadline, so no
// dispatch or combine calls it.
__device__ void drain(const Node& node);
__device__ void progress(const Node& node);  // By a whole warp, each time that it polls.

}  // namespace transport

template <class T>
__device__ inline u64 address_of(const T* thing) {
  return reinterpret_cast<u64>(thing);
}

__device__ inline RankSet all_ranks(const Node& node) { return RankSet::below(node.num_ranks); }
__device__ inline const TopologyTable& topology_of(const Node& node) {
  return node.region->topology;
}

__device__ inline bool is_remote(const Node& node, u32 rank) {
  return kHasNetwork && topology_of(node).place[rank] >= node.num_nvl_peers;
}

// A *rail* is the ranks with one local index. Where only rails are linked, all nodes have one size,
// and a rank's gateways are its rail.
__device__ inline bool is_rail_only(const Node& node) { return kMayRelay && node.is_rail_only; }

// Whether we and that rank reach each other only through gateways.
__device__ inline bool is_off_rail(const Node& node, u32 rank) {
  return is_rail_only(node) && is_remote(node, rank) &&
         topology_of(node).local[rank] != node.local_rank;
}

// A rank's index among our NVLink peers, and back.
__device__ inline u32 local_index(const Node& node, u32 nvl_peer) {
  return kHasNetwork ? topology_of(node).place[nvl_peer] : nvl_peer;
}
__device__ inline u32 nvl_peer_at(const Node& node, u32 index) {
  return kHasNetwork ? topology_of(node).neighbours[index] : index;
}
__device__ inline u32 num_nvl_peers(const Node& node) {
  return kHasNetwork ? node.num_nvl_peers : node.num_ranks;
}
__device__ inline u32 num_remote_ranks(const Node& node) {
  return node.num_ranks - num_nvl_peers(node);
}

// Each rank begins with another, so that they do not all send to the same one at once.
__device__ inline u32 remote_rank_at(const Node& node, u32 index) {
  return nvl_peer_at(node, node.num_nvl_peers + (index + node.rank) % num_remote_ranks(node));
}

__device__ inline Region* region_of(const Node& node, int nvl_peer) {
  return at<Region>(node.region->mappings.regions[nvl_peer]);
}

// An NVLink peer's copy of something in or behind our region.
template <class T>
__device__ inline T* on_peer(const Node& node, int nvl_peer, T* ours) {
  return at<T>(address_of(region_of(node, nvl_peer)) +
               (address_of(ours) - address_of(node.region)));
}

// By one thread: sets a peer's copy of a flag. It is ordered after nothing.
__device__ inline void set_flag(const Node& node, int peer, u64* flag, u64 value) {
  if constexpr (kHasNetwork) {
    if (is_remote(node, peer))
      return transport::signal(node, topology_of(node).pe[peer], {flag, value});
  }
  store_relaxed(on_peer(node, peer, flag), value);
}

// Sends bytes to a remote rank, and then a signal.
template <transport::Scope kScope>
__device__ inline void put(const Node& node, int peer, u64 target, u64 source, u64 bytes,
                           transport::Signal signal) {
  if constexpr (kHasNetwork) {
    const int pe = topology_of(node).pe[peer];
    const bool leads =
        kScope == transport::kThread || (kScope == transport::kWarp ? lane_id() : threadIdx.x) == 0;
    if (bytes == 0) return leads ? transport::signal(node, pe, signal) : void();
    transport::put<kScope>(node, pe, target, source, (bytes + 15) / 16 * 16, signal);
  }
}

// By a thread that has seen the signal of a remote rank's put.
__device__ inline void acquire_put(const Node& node) {
  if constexpr (kHasNetwork) transport::acquire(node);
}

// The same, for all lanes of a warp.
__device__ inline void acquire_puts(const Node& node) {
  if (!kHasNetwork) return;
  __syncwarp();
  if (lane_id() == 0) acquire_put(node);
  __syncwarp();
}

__device__ inline void let_network_progress(const Node& node) {
  if constexpr (kHasNetwork) transport::progress(node);
}

}  // namespace deep_ep_fast
