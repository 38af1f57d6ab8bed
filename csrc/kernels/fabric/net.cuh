// Reaches any rank: a mate through its mapped window, and all others through the transport.
#pragma once

#include "../../fabric.h"
#include "../objections.cuh"

namespace deep_ep_fast::fabric {

constexpr int kWarps = kFabricThreads / 32;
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
  const Fabric& fabric;
  FabricControl& control;
  const Atlas& atlas;
  const int rank, num_ranks;

  __device__ explicit Net(const Fabric& fabric)
      : fabric(fabric),
        control(*at<FabricControl>(fabric.window.own)),
        atlas(control.atlas),
        rank(fabric.rank),
        num_ranks(fabric.num_ranks) {}

  __device__ bool is_mate(int peer) const { return atlas.mate[peer] >= 0; }

  __device__ int mate_rank(int mate) const {
    return atlas.members[atlas.first_member[atlas.node[rank]] + mate];
  }

  __device__ u64 on_mate(const Window& window, int mate, u64 ours) const {
    return window.mates[mate] + (ours - window.own);
  }

  // Where to write what `peer` is to have at `target`: there, or in `outbox` for `post` to send.
  __device__ u64 draft(const Window& window, int peer, u64 target, u64 outbox) const {
    return is_mate(peer) ? on_mate(window, atlas.mate[peer], target) : outbox;
  }

  // By a whole warp, after its lanes or earlier kernels have written the draft.
  __device__ void post(int peer, u64 target, u64 outbox, u64 bytes) const {
    if (is_mate(peer) || bytes == 0) return;
    fence_system();  // The network card reads it.
    __syncwarp();
    transport::put(fabric, atlas.pe[peer], target, outbox, bytes);
  }

  // By a whole warp. Flags that it raises afterwards vouch for all that it has written or posted.
  __device__ void release(bool crosses_nodes) const {
    fence_system();
    __syncwarp();
    if (crosses_nodes && lane_id() == 0) transport::fence(fabric);
    __syncwarp();
  }

  // By one lane: `peer`'s copy of a flag in the main window.
  __device__ void raise(int peer, u64* flag, u64 value) const {
    if (!is_mate(peer)) return transport::set(fabric, atlas.pe[peer], flag, value);
    store_release(at<u64>(on_mate(fabric.window, atlas.mate[peer], address_of(flag))), value);
  }

  // By a whole warp: whether the lane's `peer` has raised our flag that far. True for kNobody.
  __device__ bool has_raised(int peer, u64* flag, u64 target) const {
    const bool is_remote = peer != kNobody && !is_mate(peer);
    const bool has_crossed = transport::test(fabric, is_remote ? atlas.pe[peer] : -1, flag, target);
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

}  // namespace deep_ep_fast::fabric
