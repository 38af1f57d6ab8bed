// A handshake with no data, by one warp. It reports a local error, serves as a barrier, or agrees
// on a new receive buffer. handshake.cuh has the protocol.
#pragma once

#include "handshake.cuh"

namespace deep_ep_fast::rdma {

__device__ inline void exchange_headers(const Net& net, const HeaderArgs& args) {
  Handshake handshake(net, args.call);
  if (args.error_code == kLeaving) give_up(net.rdma, kInterrupted, 0);
  if (poll_errors(net.rdma)) return handshake.conclude(Status::kFailed, false);
  Header header{};
  header.plan_id = args.plan_id;
  header.error_code = args.error_code;
  header.details[0] = args.error_class;
  handshake.post(header, kReasonBytes, 0, 1, [&](int, u64 body) {
    for (int i = lane_id(); i < kReasonBytes; i += 32) at<char>(body)[i] = args.reason[i];
  });
  const Status status = handshake.exchange(args.plan_id);
  if (status == Status::kAgreed && args.plan_id != 0) {
    const RankSet members = net.unmasked();
    net.for_each(net.everyone(),
                 [&](int peer) { net.rdma.report->is_member[peer] = members >> peer / 32 & 1; });
  }
  handshake.conclude(status, args.ends_call);
}

}  // namespace deep_ep_fast::rdma
