// Changes or reads the mask, or starts a new generation, in stream order. It is one warp, and waits
// for nobody. A masked rank gets no credits from us, so unmasking it or restarting sends them anew.
#pragma once

#include "failure.cuh"

namespace deep_ep_fast::rdma {

// The first fence keeps our older credits from landing after these, and the second keeps these from
// landing after newer ones.
__device__ inline void renew_credits(const Net& net, RankSet peers) {
  net.release(true);
  net.for_each(peers, [&](int peer) {
    for (int recv_slot = 0; peer != net.rank && recv_slot < kRecvSlots; ++recv_slot) {
      u64* emptied = &net.control.emptied[recv_slot][net.rank];
      net.signal(peer, emptied, *emptied);
    }
  });
  net.release(true);
}

// Abandons all calls so far, failed or not, without waiting for any peer.
__device__ inline void start_generation(const Net& net, u32 generation) {
  RdmaControl& control = net.control;
  const u64 first = u64{generation} << kEpochBits;
  net.for_each(net.everyone(), [&](int peer) {
    control.is_masked[peer] = false, control.handshakes[peer] = first;
  });
  for (int i = lane_id(); i < kMaxWaiters; i += 32) net.rdma.report->waits[i].is_open = 0;
  if (lane_id() < kRecvSlots) control.emptied[lane_id()][net.rank] = first + lane_id() + 1;
  if (lane_id() == 0) {
    control.failure = healthy_word(generation);
    control.step = u64{generation} << kStepBits;
    control.clock = first + kRecvSlots;
  }
  renew_credits(net, net.everyone());
}

__device__ inline void mask(const Net& net, const RdmaMaskArgs& args) {
  RdmaControl& control = net.control;
  if (args.restarts) return start_generation(net, args.generation);
  if (args.status != 0) {
    return net.for_each(net.everyone(),
                        [&](int peer) { at<i32>(args.status)[peer] = control.is_masked[peer]; });
  }
  const bool was_masked = control.is_masked[args.rank];
  __syncwarp();
  if (lane_id() == 0) control.is_masked[args.rank] = args.is_masked;
  if (args.is_masked || !was_masked) return;
  // The rank's copies of our credits are out of date.
  renew_credits(net, net.ranks_where([&](int peer) { return peer == args.rank; }));
  if (lane_id() == 0) net.signal(args.rank, &control.has_masked_us[net.rank], 0);
}

}  // namespace deep_ep_fast::rdma
