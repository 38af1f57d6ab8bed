// Rows are moved in parts, each by one warp with one round of loads.
#pragma once

#include "../common/copy.cuh"
#include "context.cuh"

namespace deep_ep_fast {

__device__ inline u32 part_length(const ExchangeArgs& args, u32 part) {
  return min(args.work.part_bytes, args.shape.row_bytes - part * args.work.part_bytes);
}

// A part in registers: as many of `bytes` as fit. Its addresses and its length are multiples of 16.
class AlignedPart {
 public:
  __device__ AlignedPart(u64 source, u32 bytes) : left_(bytes - 16 * lane_id()) {
    const uint4* from = at<uint4>(source) + lane_id();
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (has(i)) units_[i] = __ldcs(from + 32 * i);
    }
  }

  // Results are stored with Reuse::kNever, so that they do not evict the receive buffer from L2.
  __device__ void store(u64 target, Reuse reuse) const {
    uint4* to = at<uint4>(target) + lane_id();
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (has(i))
        reuse == Reuse::kNever ? __stcs(to + 32 * i, units_[i]) : __stcg(to + 32 * i, units_[i]);
    }
  }

 private:
  const i32 left_;  // The bytes from this lane's first one to the end of the part.
  uint4 units_[kLoadsInFlight] = {};

  __device__ bool has(int i) const { return 32 * 16 * i < left_; }
};

// Each lane names a target, or 0.
__device__ __noinline__ void copy_unaligned(u64 source, u64 target, u32 bytes) {
  copy_plain<kLoadsInFlight>(source, target, bytes);
}

// Visits this worker's share of the row parts of all routes. Lane p passes rank p's `num_routes`.
// `look_up(rank, index, part)` runs in up to 32 lanes at once, so that its loads overlap.
// `move(lane)` then runs in the whole warp, once for each of those lanes.
template <class LookUp, class Move>
__device__ inline void for_each_part(const CallContext& context, u32 num_routes, Worker worker,
                                     LookUp look_up, Move move) {
  const Node& node = context.node;
  const Divisor& parts = context.args.work.parts;
  const u32 total = __reduce_add_sync(kAllLanes, num_routes) * parts.value;
#pragma unroll 1
  for (u32 base = worker.index; base < total; base += 32 * worker.count) {
    const u32 item = base + lane_id() * worker.count;
    u32 index = parts.quotient(item);
    int found = -1;
    // Each rank begins with another peer, so that they do not all write to the same one at once.
#pragma unroll 1
    for (int i = 0, rank = node.rank; i < node.num_ranks; ++i) {
      rank = rank + 1 == node.num_ranks ? 0 : rank + 1;
      const u32 count = from_lane(num_routes, rank);
      if (found < 0 && index < count) found = rank;
      if (found < 0) index -= count;
    }
    if (item < total) look_up(found, index, parts.remainder(item));
    const int num_items = __popc(ballot(item < total));
#pragma unroll 1
    for (int lane = 0; lane < num_items; ++lane) move(lane);
  }
}

}  // namespace deep_ep_fast
