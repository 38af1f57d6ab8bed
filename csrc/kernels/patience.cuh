// When a call that masks silent ranks stops waiting for one. Called by a whole warp.
#pragma once

#include "excuse.cuh"
#include "wait.cuh"

namespace deep_ep_fast {

class Patience {
 public:
  __device__ Patience(const Node& node, const Call& call) : node_(node), call_(call) {}

  __device__ void excuse_us(Position position, u64 waited_ns) {
    const u64 ticks = Excuses::ticks_in(waited_ns);
    if (ticks == told_ticks_) return;
    told_ticks_ = ticks;
    if (!(live_ranks(node_) & lane_bit())) return;
    InboxControl& theirs = region_of(node_, lane_id())->control.inbox;
    store_relaxed(&theirs.excuses[node_.rank], Excuses::word(position, generation(node_), ticks));
  }

  // Whether a timeout of the lane's rank has masked us.
  __device__ bool has_left() const {
    return load_relaxed(&node_.region->control.inbox.has_left[lane_id()]) == 1 + generation(node_);
  }

  // With the lane's rank.
  __device__ bool has_run_out(Position position, u64 waited_ns) {
    if (lane_id() == node_.rank) return false;
    if (has_left()) return true;
    const u64 excuse = load_relaxed(&node_.region->control.inbox.excuses[lane_id()]);
    allowance_ns_ = max(allowance_ns_, Excuses::allowance_ns(excuse, position, generation(node_)));
    return waited_ns > patience_ns(call_, allowance_ns_);
  }

 private:
  using Excuses = Excuse<20, 36>;  // A tick is about 1 ms.
  const Node& node_;
  const Call& call_;
  u64 told_ticks_ = 0, allowance_ns_ = 0;
};

__device__ inline void mask_silent_ranks(const Node& node, const Call& call, u32 ranks) {
  fence_system();  // A block that sees the mask must see the counters that were shut for it.
  __syncwarp();
  u32* masked = &node.region->control.inbox.masked;
  const u32 before = from_lane(lane_id() == 0 ? atomicOr_system(masked, ranks) : 0, 0);
  if (!(ranks & ~before & lane_bit())) return;
  InboxControl& theirs = region_of(node, lane_id())->control.inbox;
  store_relaxed(&theirs.has_left[node.rank], 1 + generation(node));
  store_relaxed(&node.report->silenced[lane_id()], call.tag);
}

}  // namespace deep_ep_fast
