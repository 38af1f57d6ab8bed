// An ElasticBuffer's small call without a host sync is one kernel, with the protocol of
// low_latency/exchange.cuh. K is at most 32, so that lane k can handle top-k slot k.
#pragma once

#include "../common/results.cuh"
#include "../low_latency/exchange.cuh"
#include "../low_latency/parts.cuh"

namespace deep_ep_fast {

__device__ inline const ElasticArgs& elastic_args_of(const ExchangeArgs& args) {
  return static_cast<const ElasticExchangeArgs&>(args).slots;
}

__device__ inline bool masks_any(const CallContext& context) {
  return __popc(context.state.live) != context.node.num_ranks;
}

// As `CallContext::publish`, but a masked rank is an error: these calls need all ranks.
__device__ inline void publish_to_all(const CallContext& context, u64 plan_id, i32 num_rows,
                                      u32 bad_slot, bool has_plan) {
  context.publish(plan_id, num_rows, bad_slot, has_plan);
  if (masks_any(context) && context.is_member_lane()) {
    context.peer_region->control.recv_buffer.headers[context.recv_slot()][context.node.rank]
        .error_code = kMasksRanks;
  }
}

// Which compact rows came from which source. Lane p has rank p's range.
struct Sources {
  const u32 count, end, total;

  __device__ explicit Sources(i32 lanes_count)
      : count(max(lanes_count, 0)), end(running_sum(count)), total(from_lane(end, 31)) {}

  __device__ u32 of(u32 row) const { return __popc(ballot(end <= row)); }
  __device__ u32 first_row(u32 source) const { return from_lane(end - count, source); }
};

}  // namespace deep_ep_fast
