// The only wait for another rank in a group that spans nodes. Called by a whole warp.
#pragma once

#include "../sync/heartbeat.cuh"
#include "failure.cuh"

namespace deep_ep_fast::rdma {

struct WaitInfo {
  Phase phase;
  u64 epoch;
  // The order within the phase, the same on all ranks. A wait depends only on earlier ones.
  u32 order;
};

__device__ inline RdmaWait& own_wait(const Rdma& rdma) {
  return rdma.report->waits[(blockIdx.x * kWarps + warp_id()) % kMaxWaiters];
}

// Tells the host whom we await, and fails the call on a peer's error, an abort or a timeout.
// Returns whether the wait goes on.
__device__ __noinline__ bool check_wait(const Rdma& rdma, const Call& call, WaitInfo info,
                                        int awaited, u64 waited, bool has_expired) {
  RdmaWait& wait = own_wait(rdma);
  store_relaxed(&wait.awaited[lane_id()], i16(awaited));
  if (lane_id() == 0) {
    wait.tag = call.tag, wait.epoch = info.epoch, wait.waited_ns = waited;
    wait.phase = info.phase, wait.order = info.order;
    store_relaxed(&wait.is_open, 1u);
    store_relaxed(&rdma.report->heartbeat, now_ns());
  }
  if (poll_errors(rdma)) return false;
  const bool is_aborted = any_lane(load_relaxed(&rdma.report->abort) == 1 + generation(Net(rdma)));
  if (!has_expired && !is_aborted) return true;
  give_up(rdma, has_expired ? kTimedOut : kInterrupted, __reduce_min_sync(kAllLanes, u32(awaited)));
  return false;
}

// `poll(waited_ns)` returns a rank that the lane still awaits, or kNobody. False if the call fails.
template <class Poll>
__device__ inline bool wait_for(const Net& net, const Call& call, WaitInfo info, Poll poll) {
  constexpr u32 kPollsPerCheck = 16;
  constexpr u64 kFirstCheckNs = 1'000'000, kCheckNs = 10'000'000;
  const u64 limit = longest_wait_ns(call);
  u64 start = 0, waited = 0, next_check = kFirstCheckNs;
  for (u32 polls = 1;; ++polls) {
    const int awaited = poll(waited);
    if (!any_lane(awaited != kNobody)) break;
    __nanosleep(waited < kFirstCheckNs ? 64 : 1024);
    if (polls % kPollsPerCheck != 0) continue;
    if (has_failed(net)) return false;
    const u64 now = from_lane(now_ns(), 0);
    if (start == 0 || now < start) start = now;  // The timer can be set back.
    waited = now - start;
    if (waited <= next_check && waited <= limit) continue;
    next_check = waited + kCheckNs;
    if (!check_wait(net.rdma, call, info, awaited, waited, waited > limit)) return false;
  }
  if (next_check != kFirstCheckNs) {
    RdmaWait& wait = own_wait(net.rdma);
    if (lane_id() == 0) store_relaxed(&wait.is_open, 0u);
  }
  __syncwarp();  // Extends each lane's acquire to the whole warp.
  return true;
}

// Waits until each lane's `peer` has set that lane's flag to at least `target`.
__device__ inline bool await_flags(const Net& net, const Call& call, WaitInfo info, int peer,
                                   u64* flag, u64 target) {
  return wait_for(net, call, info, [&](u64) {
    if (net.has_signalled(peer, flag, target)) peer = kNobody;
    return peer;
  });
}

}  // namespace deep_ep_fast::rdma
