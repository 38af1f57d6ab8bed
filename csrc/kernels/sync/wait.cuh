// The only wait for another rank. It has a deadline, and it never traps or prints.
#pragma once

#include "failure.cuh"

namespace deep_ep_fast {

struct WaitInfo {
  Phase phase;
  u64 epoch;
  u64 limit_ns;
  // Of a chunk's wait between nodes, the same on all ranks. A wait depends only on earlier ones.
  u32 order = 0;
};

// Warps whose waits differ in their order must not overwrite each other's record.
__device__ inline Wait& record_of(const Node& node, const WaitInfo& info) {
  if (!kHasNetwork || info.phase != kRings) return node.report->waits[info.phase];
  const u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  return node.report->waits[kNumPhases + warp % (kWaitRecords - kNumPhases)];
}

// Tells the host whom we await. Returns whether it wants the wait to end.
__device__ inline bool report_wait_and_poll_abort(const Node& node, const Call& call,
                                                  const WaitInfo& info, const RankSet& missing,
                                                  u64 waited, u64 now) {
  if (lane_id() == 0) {
    Wait& wait = record_of(node, info);
    store_relaxed(&wait.tag, call.tag);
    store_relaxed(&wait.epoch, info.epoch);
    store_relaxed(&wait.waited_ns, waited);
    store_relaxed(&wait.phase, info.phase);
    store_relaxed(&wait.order, info.order);
    missing.store(wait.awaited);
    store_relaxed(&wait.is_open, 1u);
    store_relaxed(&node.report->heartbeat, now);
  }
  return any_lane(load_relaxed(&node.report->abort) == 1 + generation(node));
}

// Called by a whole warp. `awaited(waited_ns)` polls with acquire loads and returns the ranks that
// are still missing. Returns false if the call has failed.
template <class Awaited>
__device__ inline bool wait_for(const Node& node, const Call& call, const WaitInfo& info,
                                Awaited awaited) {
  constexpr u32 kPollsPerCheck = 16;
  // The host's words are across the PCIe bus. Between nodes, thousands of warps may be waiting.
  constexpr u64 kFirstCheckNs = 1'000'000, kCheckNs = kHasNetwork ? 10'000'000 : kFirstCheckNs;
  constexpr u64 kHeadersNs = 100'000'000;  // By then a rejected call's headers would have come.
  u64 start = 0, waited = 0, next_host_check = kFirstCheckNs;
  for (u32 polls = 1;; ++polls) {
    const RankSet missing = awaited(waited);
    if (!missing.any()) break;
    let_network_progress(node);
    __nanosleep(waited < kFirstCheckNs ? 32 : 1024);
    if (polls % kPollsPerCheck != 0) continue;
    // With rails, a look crosses NVLink, and the rings' many short waits would load it.
    const bool looks = !is_rail_only(node) || waited > kFirstCheckNs;
    if (looks && has_failed(node, waited > min(kHeadersNs, call.timeout_ns / 2))) return false;
    const u64 now = from_lane(now_ns(), 0);
    if (start == 0 || now < start) start = now;  // The timer can be set back.
    waited = now - start;
    const bool has_expired = waited > info.limit_ns;
    if (!has_expired && waited <= next_host_check) continue;
    next_host_check = waited + kCheckNs;
    if (report_wait_and_poll_abort(node, call, info, missing, waited, now) || has_expired) {
      give_up(node, has_expired ? kTimedOut : kInterrupted, awaited_bits(missing));
      return false;
    }
  }
  if (next_host_check != kFirstCheckNs && lane_id() == 0) {
    store_relaxed(&record_of(node, info).is_open, 0u);
  }
  __syncwarp();  // Extends each lane's acquire to the whole warp.
  return true;
}

}  // namespace deep_ep_fast
