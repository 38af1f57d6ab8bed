// Reaches any rank: an NVLink peer through its mapped window, and all others through the transport.
//
// A sender writes a message at `write_address`, and then calls `post`, `release` and `signal`. The
// receiver may read the message once `has_signalled` is true.
#pragma once

#include "../../rdma.h"
#include "../common/tensors.cuh"

namespace deep_ep_fast::rdma {

constexpr int kWarps = kRdmaThreads / 32;
constexpr int kNobody = -1;

// Some ranks, spread over a warp: lane l holds bit g for rank 32 * g + l.
using RankSet = u32;

__device__ inline u64 round_up(u64 value, u64 multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

template <class T>
__device__ inline u64 address_of(const T* thing) {
  return reinterpret_cast<u64>(thing);
}

struct Net {
  const Rdma& rdma;
  RdmaControl& control;
  const TopologyTable& topology;
  const int rank, num_ranks;

  __device__ explicit Net(const Rdma& rdma)
      : rdma(rdma),
        control(*at<RdmaControl>(rdma.window.own)),
        topology(control.topology),
        rank(rdma.rank),
        num_ranks(rdma.num_ranks) {}

  __device__ bool is_nvl_peer(int peer) const { return topology.nvl_peer[peer] >= 0; }

  __device__ int nvl_peer_rank(int nvl_peer) const {
    return topology.members[topology.first_member[topology.node[rank]] + nvl_peer];
  }

  __device__ u64 on_nvl_peer(const Window& window, int nvl_peer, u64 ours) const {
    return window.nvl_peers[nvl_peer] + (ours - window.own);
  }

  // Where to write data that `peer` is to have at `target`: in place for an NVLink peer, and
  // otherwise in `send_buffer`, from which `post` sends it.
  __device__ u64 write_address(const Window& window, int peer, u64 target, u64 send_buffer) const {
    return is_nvl_peer(peer) ? on_nvl_peer(window, topology.nvl_peer[peer], target) : send_buffer;
  }

  // Called by a whole warp, once its lanes or earlier kernels have written the message.
  __device__ void post(int peer, u64 target, u64 send_buffer, u64 bytes) const {
    if (is_nvl_peer(peer) || bytes == 0) return;
    fence_system();  // The network card must see each lane's writes to the send buffer.
    __syncwarp();
    transport::put(rdma, topology.pe[peer], target, send_buffer, bytes);
  }

  // Called by a whole warp. A peer that sees a later signal of this warp also sees all that the
  // warp has written or posted before. Posts need `crosses_nodes`.
  __device__ void release(bool crosses_nodes) const {
    fence_system();
    __syncwarp();
    if (crosses_nodes && lane_id() == 0) transport::fence(rdma);
    __syncwarp();
  }

  // Called by one lane: sets `peer`'s copy of a flag in the main window.
  __device__ void signal(int peer, u64* flag, u64 value) const {
    if (!is_nvl_peer(peer)) return transport::set(rdma, topology.pe[peer], flag, value);
    store_release(at<u64>(on_nvl_peer(rdma.window, topology.nvl_peer[peer], address_of(flag))),
                  value);
  }

  // Called by a whole warp: whether the lane's `peer` has set our flag to at least `target`. It is
  // true for kNobody.
  __device__ bool has_signalled(int peer, u64* flag, u64 target) const {
    const bool is_remote = peer != kNobody && !is_nvl_peer(peer);
    const bool has_crossed =
        transport::test(rdma, is_remote ? topology.pe[peer] : -1, flag, target);
    return is_remote ? has_crossed : peer == kNobody || load_acquire(flag) >= target;
  }

  __device__ int num_groups() const { return (num_ranks + 31) / 32; }

  template <class Predicate>
  __device__ RankSet ranks_where(Predicate predicate) const {
    RankSet ranks = 0;
    for (int peer = lane_id(); peer < num_ranks; peer += 32) {
      ranks |= RankSet{predicate(peer)} << peer / 32;
    }
    return ranks;
  }

  // Each lane visits its own, so `visit` must not synchronize the warp.
  template <class Visit>
  static __device__ void for_each(RankSet ranks, Visit visit) {
    for (; ranks != 0; ranks &= ranks - 1) visit(32 * lowest_lane(ranks) + lane_id());
    __syncwarp();
  }

  __device__ RankSet everyone() const {
    return ranks_where([](int) { return true; });
  }

  // This rank takes part even if it has masked itself.
  __device__ RankSet unmasked() const {
    return ranks_where([&](int peer) { return peer == rank || !control.is_masked[peer]; });
  }
};

}  // namespace deep_ep_fast::rdma
