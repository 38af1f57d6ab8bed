// The only wait for another rank. It has a deadline, and it never traps or prints.
#pragma once

#include "ptx.cuh"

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
  return kAllLanes >> (32 - node.num_ranks) & ~load_relaxed(&node.region->control.inbox.masked);
}

__device__ inline u64 failure_word(const Node& node, FailureKind kind, u32 awaited) {
  return healthy_word(generation(node)) | u64{kind} << 40 | u64(node.rank) << 32 | awaited;
}

// Fails this rank and all its peers, which then stop waiting too. The first failure stays.
// It does not cross a mask, in either direction.
__device__ inline void give_up(const Node& node, FailureKind kind, u32 awaited) {
  const u64 failure = failure_word(node, kind, awaited);
  if (const bool is_own = lane_id() == node.rank; is_own || (live_ranks(node) & lane_bit())) {
    Control& theirs = region_of(node, lane_id())->control;
    atomicMax_system(&theirs.newest_failure, failure);
    fence_sequential();  // A peer that restarts meanwhile reads that word, or we reach its new one.
    if (is_own || !(load_relaxed(&theirs.inbox.masked) >> node.rank & 1)) {
      atomicCAS_system(&theirs.failure, healthy_word(generation_of(failure)), failure);
    }
  }
  // Our tensors may be reused once this kernel ends. A peer that still reads them must see this.
  fence_system();
  __syncwarp();
}

struct Occasion {
  Phase phase;
  u64 epoch;
  u64 limit_ns;
};

// Tells the host whom we await. Returns whether it wants the wait to end.
__device__ inline bool consult_host(const Node& node, const Call& call, const Occasion& occasion,
                                    u32 missing, u64 waited, u64 now) {
  if (lane_id() == 0) {
    Wait& wait = node.report->waits[occasion.phase];
    store_relaxed(&wait.tag, call.tag);
    store_relaxed(&wait.epoch, occasion.epoch);
    store_relaxed(&wait.waited_ns, waited);
    store_relaxed(&wait.awaited, missing);
    store_relaxed(&node.report->heartbeat, now);
  }
  return any_lane(load_relaxed(&node.report->abort) == 1 + generation(node));
}

// Called by a whole warp. `awaited(waited_ns)` polls with acquire loads and returns the mask of
// ranks that are still missing, the same in every lane. Returns false if the call has failed.
template <class Awaited>
__device__ inline bool wait_for(const Node& node, const Call& call, const Occasion& occasion,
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
    const bool has_run_out = waited > occasion.limit_ns;
    if (!has_run_out && waited <= next_host_check) continue;
    next_host_check = waited + kHostCheckNs;
    if (consult_host(node, call, occasion, missing, waited, now) || has_run_out) {
      give_up(node, has_run_out ? kTimedOut : kInterrupted, missing);
      return false;
    }
  }
  if (next_host_check != kHostCheckNs && lane_id() == 0) {
    store_relaxed(&node.report->waits[occasion.phase].awaited, 0u);
  }
  __syncwarp();  // What one lane has acquired, all lanes may now read.
  return true;
}

// Counters wrap, but never run half their range ahead of their reader.
__device__ inline bool has_reached(const u32* counter, u32 target) {
  return static_cast<i32>(load_acquire(counter) - target) >= 0;
}

}  // namespace deep_ep_fast
