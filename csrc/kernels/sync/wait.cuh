// The only wait for another rank on one node. It has a deadline, and it never traps or prints.
#pragma once

#include "../common/ptx.cuh"

namespace deep_ep_fast {

__device__ inline bool is_peer_lane(const Node& node) { return lane_id() < node.num_ranks; }

__device__ inline Region* region_of(const Node& node, int rank) {
  return at<Region>(node.region->mappings.regions[rank]);
}

__device__ inline bool has_failed(const Node& node) {
  return any_lane(kind_of(load_relaxed(&node.region->control.failure)) != kHealthy);
}

__device__ inline u32 generation(const Node& node) {
  return generation_of(load_relaxed(&node.region->control.failure));
}

__device__ inline u32 lane_bit() { return 1u << lane_id(); }

// The ranks that this one has not masked.
__device__ inline u32 live_ranks(const Node& node) {
  return kAllLanes >> (32 - node.num_ranks) &
         ~load_relaxed(&node.region->control.recv_buffer.masked);
}

__device__ inline u64 failure_word(const Node& node, FailureKind kind, u32 awaited) {
  return healthy_word(generation(node)) | u64{kind} << 40 | u64(node.rank) << 32 | awaited;
}

// Fails this rank and all its peers, which then stop waiting too. A rank keeps its first failure.
// Peers that we have masked, or that have masked us, are not failed.
__device__ inline void give_up(const Node& node, FailureKind kind, u32 awaited) {
  const u64 failure = failure_word(node, kind, awaited);
  if (const bool is_own = lane_id() == node.rank; is_own || (live_ranks(node) & lane_bit())) {
    Control& theirs = region_of(node, lane_id())->control;
    atomicMax_system(&theirs.newest_failure, failure);
    // Pairs with the fence in `start_generation`. If the peer is restarting into our generation,
    // either it reads `newest_failure` after our write, or our compare-and-swap finds its new
    // healthy word.
    fence_sequential();
    if (is_own || !(load_relaxed(&theirs.recv_buffer.masked) >> node.rank & 1)) {
      atomicCAS_system(&theirs.failure, healthy_word(generation_of(failure)), failure);
    }
  }
  // Our tensors may be reused once this kernel ends. This fence puts the failure before any such
  // reuse, so a peer that was still reading them finds out when it closes the call.
  fence_system();
  __syncwarp();
}

struct WaitInfo {
  Phase phase;
  u64 epoch;
  u64 limit_ns;
};

// Tells the host whom we await. Returns whether it wants the wait to end.
__device__ inline bool report_wait_and_poll_abort(const Node& node, const Call& call,
                                                  const WaitInfo& info, u32 missing, u64 waited,
                                                  u64 now) {
  if (lane_id() == 0) {
    Wait& wait = node.report->waits[info.phase];
    store_relaxed(&wait.tag, call.tag);
    store_relaxed(&wait.epoch, info.epoch);
    store_relaxed(&wait.waited_ns, waited);
    store_relaxed(&wait.awaited, missing);
    store_relaxed(&node.report->heartbeat, now);
  }
  return any_lane(load_relaxed(&node.report->abort) == 1 + generation(node));
}

// Called by a whole warp. `awaited(waited_ns)` polls with acquire loads and returns the mask of
// ranks that are still missing, the same in every lane. Returns false if the call has failed.
template <class Awaited>
__device__ inline bool wait_for(const Node& node, const Call& call, const WaitInfo& info,
                                Awaited awaited) {
  constexpr u32 kPollsPerCheck = 16;
  constexpr u64 kHostCheckNs = 1'000'000;  // The host's words are across the PCIe bus.
  u64 start = 0, waited = 0, next_host_check = kHostCheckNs;
  for (u32 polls = 1; const u32 missing = awaited(waited); ++polls) {
    __nanosleep(waited < kHostCheckNs ? 32 : 1024);
    if (polls % kPollsPerCheck != 0) continue;
    if (has_failed(node)) return false;
    const u64 now = from_lane(now_ns(), 0);
    if (start == 0 || now < start) start = now;  // The timer can be set back.
    waited = now - start;
    const bool has_expired = waited > info.limit_ns;
    if (!has_expired && waited <= next_host_check) continue;
    next_host_check = waited + kHostCheckNs;
    if (report_wait_and_poll_abort(node, call, info, missing, waited, now) || has_expired) {
      give_up(node, has_expired ? kTimedOut : kInterrupted, missing);
      return false;
    }
  }
  if (next_host_check != kHostCheckNs && lane_id() == 0) {
    store_relaxed(&node.report->waits[info.phase].awaited, 0u);
  }
  __syncwarp();  // Extends each lane's acquire to the whole warp.
  return true;
}

// Counters wrap, but never run half their range ahead of their reader.
__device__ inline bool has_reached(const u32* counter, u32 target) {
  return static_cast<i32>(load_acquire(counter) - target) >= 0;
}

}  // namespace deep_ep_fast
