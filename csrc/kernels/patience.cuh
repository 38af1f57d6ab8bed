// When a call that masks silent ranks stops waiting for one. Called by a whole warp.
//
// A rank that dies in mid-call may have sent to some peers only. They go on, and then wait for the
// peers that still wait for it. So waiting ranks say so, and get that much more time.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast {

// Orders the waits of ranks: 2 * the inbox's epoch, plus 1 once that call is sent.
using Position = u64;

class Patience {
 public:
  __device__ Patience(const Node& node, const Call& call) : node_(node), call_(call) {}

  // After this, not even masking has ended the wait, and the call fails.
  static __device__ u64 limit_ns(const Call& call) {
    return call.timeout_ns * (call.masks ? 4 : 1);
  }

  __device__ void excuse_us(Position position, u64 waited_ns) {
    const u64 ticks = waited_ns >> kTickBits;
    if (ticks == told_ticks_) return;
    told_ticks_ = ticks;
    if (!(live_ranks(node_) & lane_bit())) return;
    InboxControl& theirs = region_of(node_, lane_id())->control.inbox;
    const u64 place = position << kGenerationBits | generation(node_) % kGenerations;
    store_relaxed(&theirs.excuses[node_.rank], place << kPlaceShift | ticks);
  }

  // Whether a timeout of the lane's rank has masked us.
  __device__ bool has_left() const {
    return load_relaxed(&node_.region->control.inbox.has_left[lane_id()]) == 1 + generation(node_);
  }

  // With the lane's rank. It is excused only for waits that come before ours.
  __device__ bool has_run_out(Position position, u64 waited_ns) {
    if (lane_id() == node_.rank) return false;
    if (has_left()) return true;
    const u64 excuse = load_relaxed(&node_.region->control.inbox.excuses[lane_id()]);
    const u64 place = excuse >> kPlaceShift;
    const u32 generations_behind = (generation(node_) - place) % kGenerations;
    const u64 lag = (position - (place >> kGenerationBits)) % kPositions;
    if (generations_behind == 1 || (generations_behind == 0 && lag - 1 <= 2 * kInboxSlots)) {
      allowance_ns_ = max(allowance_ns_, excuse % (1ull << kPlaceShift) << kTickBits);
    }
    return waited_ns > call_.timeout_ns + min(allowance_ns_, 2 * call_.timeout_ns);
  }

 private:
  static constexpr int kTickBits = 20, kPlaceShift = 36, kGenerationBits = 4;
  static constexpr u64 kGenerations = 1 << kGenerationBits;
  static constexpr u64 kPositions = 1ull << (64 - kPlaceShift - kGenerationBits);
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
