// A handshake with no data, by one warp. A rank sends it in place of a call that has a local error,
// or to share a new receive buffer.
//
// It writes its `reason` to each peer, and then its header, whose flag covers both. It waits for
// all peers' headers. See handshake.cuh for when that memory is reused.
#pragma once

#include "handshake.cuh"

namespace deep_ep_fast {

__device__ inline void exchange_headers(const Node& node, const HeaderArgs& args) {
  auto handshake = Handshake::without_masked_ranks(node, args.call, args.call.masks);
  if (args.error_code == kLeaving) give_up(node, kInterrupted, 0);
  if (has_failed(node)) return handshake.conclude(Status::kFailed, false);
  handshake.members.for_each([&](int peer) {
    char* const reason = handshake.body_for<char>(peer);
#pragma unroll 1
    for (int i = 0; i < kReasonBytes; ++i) reason[i] = args.reason[i];
  });
  Header header{};
  header.plan_id = args.plan_id;
  header.error_code = args.error_code;
  header.details[0] = args.error_class;
  handshake.publish(header, kReasonBytes);
  if (args.call.masks) handshake.await_or_mask_members();
  const Status status = handshake.await_headers(args.plan_id);
  if (status == Status::kAgreed && args.plan_id != 0) handshake.report_headers_and_reasons();
  handshake.conclude(status, args.ends_call);
}

}  // namespace deep_ep_fast
