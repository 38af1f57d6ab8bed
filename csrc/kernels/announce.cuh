// A handshake and nothing else: what a rank sends in place of a call that it refuses, or to share a
// new inbox. One warp.
#pragma once

#include "handshake.cuh"

namespace deep_ep_fast {

__device__ inline void announce(const Node& node, const AnnounceArgs& args) {
  auto handshake = Handshake::heeding_masks(node, args.call, args.call.masks);
  if (args.objection == kLeaving) give_up(node, kInterrupted, 0);
  if (has_failed(node)) return handshake.conclude(Verdict::kFailed, false);
  if (handshake.is_member) {
    char* reason = region_of(node, lane_id())->control.reasons[handshake.bank()][node.rank];
#pragma unroll 1
    for (int i = 0; i < kReasonBytes; ++i) reason[i] = args.reason[i];
  }
  Header header{};
  header.stamp = args.stamp;
  header.objection = args.objection;
  header.details[0] = args.error_class;
  handshake.publish(header);
  if (args.call.masks) handshake.await_or_mask_members();
  const Verdict verdict = handshake.await_headers(args.stamp);
  if (verdict == Verdict::kAgreed && args.stamp != 0) handshake.report_headers_and_reasons();
  handshake.conclude(verdict, args.ends_call);
}

}  // namespace deep_ep_fast
