// A handshake and nothing else: a refusal, a barrier, or the agreement to add an inbox. One warp.
#pragma once

#include "greeting.cuh"

namespace deep_ep_fast::fabric {

__device__ inline void announce(const Net& net, const AnnounceArgs& args) {
  Greeting greeting(net, args.call);
  if (args.objection == kLeaving) give_up(net.fabric, kInterrupted, 0);
  if (heed_alarms(net.fabric)) return greeting.conclude(Verdict::kFailed, false);
  Header header{};
  header.stamp = args.stamp;
  header.objection = args.objection;
  header.details[0] = args.error_class;
  greeting.post(header, kReasonBytes, 0, 1, [&](int, u64 body) {
    for (int i = lane_id(); i < kReasonBytes; i += 32) at<char>(body)[i] = args.reason[i];
  });
  const Verdict verdict = greeting.exchange(args.stamp);
  if (verdict == Verdict::kAgreed && args.stamp != 0) {
    const RankSet members = net.unmasked();
    net.for_each(net.everyone(),
                 [&](int peer) { net.fabric.report->is_member[peer] = members >> peer / 32 & 1; });
  }
  greeting.conclude(verdict, args.ends_call);
}

}  // namespace deep_ep_fast::fabric
