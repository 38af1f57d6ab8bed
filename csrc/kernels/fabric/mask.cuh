// Changes or reads the masks, or starts a new generation, in stream order. One warp.
#pragma once

#include "failure.cuh"

namespace deep_ep_fast::fabric {

// A fence comes first, or one of our older flags could land after these.
__device__ inline void renew_credits(const Net& net, RankSet peers) {
  net.release(true);
  net.for_each(peers, [&](int peer) {
    for (int slot = 0; peer != net.rank && slot < kInboxSlots; ++slot) {
      u64* emptied = &net.control.emptied[slot][net.rank];
      net.raise(peer, emptied, *emptied);
    }
  });
  net.release(true);
}

// Leaves behind all calls so far, failed or not, without waiting for any peer.
__device__ inline void start_generation(const Net& net, u32 generation) {
  FabricControl& control = net.control;
  const u64 first = u64{generation} << kEpochBits;
  net.for_each(net.everyone(),
               [&](int peer) { control.is_masked[peer] = false, control.greetings[peer] = first; });
  for (int i = lane_id(); i < kMaxWaiters; i += 32) net.fabric.report->waits[i].is_open = 0;
  if (lane_id() < kInboxSlots) control.emptied[lane_id()][net.rank] = first + lane_id() + 1;
  if (lane_id() == 0) {
    control.failure = healthy_word(generation);
    control.step = u64{generation} << kStepBits;
    control.clock = first + kInboxSlots;
  }
  renew_credits(net, net.everyone());
}

__device__ inline void mask(const Net& net, const FabricMaskArgs& args) {
  FabricControl& control = net.control;
  if (args.restarts) return start_generation(net, args.generation);
  if (args.status != 0) {
    return net.for_each(net.everyone(),
                        [&](int peer) { at<i32>(args.status)[peer] = control.is_masked[peer]; });
  }
  const bool was_masked = control.is_masked[args.rank];
  __syncwarp();
  if (lane_id() == 0) control.is_masked[args.rank] = args.is_masked;
  if (args.is_masked || !was_masked) return;
  // Its copies of our credits have stood still.
  renew_credits(net, net.ranks_where([&](int peer) { return peer == args.rank; }));
  if (lane_id() == 0) net.raise(args.rank, &control.has_left[net.rank], 0);
}

}  // namespace deep_ep_fast::fabric
