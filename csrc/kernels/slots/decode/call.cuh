// An ElasticBuffer's call without a host sync, when it is small: one kernel on the low-latency
// frame. K is at most 32, so that lane k can look after slot k.
#pragma once

#include "../../low_latency/exchange.cuh"
#include "../../low_latency/parts.cuh"
#include "../results.cuh"

namespace deep_ep_fast {

__device__ inline const SlotArgs& slots_of(const ExchangeArgs& args) {
  return static_cast<const SlotExchangeArgs&>(args).slots;
}

__device__ inline bool masks_any(const Step& step) {
  return __popc(step.turn.live) != step.node.num_ranks;
}

// As `Step::publish`. The frame leaves masked ranks out, which these calls must not do.
__device__ inline void publish_to_all(const Step& step, u64 stamp, i32 num_rows, u32 bad_slot,
                                      bool has_plan) {
  step.publish(stamp, num_rows, bad_slot, has_plan);
  if (masks_any(step) && step.is_member_lane()) {
    step.peer_region->control.inbox.headers[step.slot()][step.node.rank].objection = kMasksRanks;
  }
}

// The compact rows. Lane p knows which are rank p's.
struct Sources {
  const u32 count, end, total;

  __device__ explicit Sources(i32 lanes_count)
      : count(max(lanes_count, 0)), end(running_sum(count)), total(from_lane(end, 31)) {}

  __device__ u32 of(u32 row) const { return __popc(ballot(end <= row)); }
  __device__ u32 first_row(u32 source) const { return from_lane(end - count, source); }
};

}  // namespace deep_ep_fast
