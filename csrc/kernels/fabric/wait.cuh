// The only wait for another rank in a group that spans nodes. Called by a whole warp.
#pragma once

#include "../excuse.cuh"
#include "failure.cuh"

namespace deep_ep_fast::fabric {

struct Occasion {
  Phase phase;
  u64 epoch;
  u32 order;  // Within the phase, alike on all ranks. A wait depends only on earlier ones.
};

__device__ inline FabricWait& own_wait(const Fabric& fabric) {
  return fabric.report->waits[(blockIdx.x * kWarps + warp_id()) % kMaxWaiters];
}

// Tells the host whom we await, and ends the call if it is time. Returns whether it goes on.
__device__ __noinline__ bool take_stock(const Fabric& fabric, const Call& call, Occasion occasion,
                                        int awaited, u64 waited, bool has_run_out) {
  FabricWait& wait = own_wait(fabric);
  store_relaxed(&wait.awaited[lane_id()], i16(awaited));
  if (lane_id() == 0) {
    wait.tag = call.tag, wait.epoch = occasion.epoch, wait.waited_ns = waited;
    wait.phase = occasion.phase, wait.order = occasion.order;
    store_relaxed(&wait.is_open, 1u);
    store_relaxed(&fabric.report->heartbeat, now_ns());
  }
  if (heed_alarms(fabric)) return false;
  const bool is_aborted =
      any_lane(load_relaxed(&fabric.report->abort) == 1 + generation(Net(fabric)));
  if (!has_run_out && !is_aborted) return true;
  give_up(fabric, has_run_out ? kTimedOut : kInterrupted,
          __reduce_min_sync(kAllLanes, u32(awaited)));
  return false;
}

// `poll(waited_ns)` returns a rank that the lane still awaits, or kNobody. False if the call fails.
template <class Poll>
__device__ inline bool wait_for(const Net& net, const Call& call, Occasion occasion, Poll poll) {
  constexpr u32 kPollsPerCheck = 16;
  constexpr u64 kFirstStockNs = 1'000'000, kStockNs = 10'000'000;
  const u64 limit = longest_wait_ns(call);
  u64 start = 0, waited = 0, next_stock = kFirstStockNs;
  for (u32 polls = 1;; ++polls) {
    const int awaited = poll(waited);
    if (!any_lane(awaited != kNobody)) break;
    __nanosleep(waited < kFirstStockNs ? 64 : 1024);
    if (polls % kPollsPerCheck != 0) continue;
    if (has_failed(net)) return false;
    const u64 now = from_lane(now_ns(), 0);
    if (start == 0 || now < start) start = now;  // The timer can be set back.
    waited = now - start;
    if (waited <= next_stock && waited <= limit) continue;
    next_stock = waited + kStockNs;
    if (!take_stock(net.fabric, call, occasion, awaited, waited, waited > limit)) return false;
  }
  if (next_stock != kFirstStockNs) {
    FabricWait& wait = own_wait(net.fabric);
    if (lane_id() == 0) store_relaxed(&wait.is_open, 0u);
  }
  __syncwarp();  // What one lane has acquired, all lanes may now read.
  return true;
}

// For each lane's `peer` to raise that lane's flag.
__device__ inline bool await_flags(const Net& net, const Call& call, Occasion occasion, int peer,
                                   u64* flag, u64 target) {
  return wait_for(net, call, occasion, [&](u64) {
    if (net.has_raised(peer, flag, target)) peer = kNobody;
    return peer;
  });
}

}  // namespace deep_ep_fast::fabric
