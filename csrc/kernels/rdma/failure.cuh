// How a failure spreads between ranks and reaches the host. Called by a whole warp.
//
// A rank that fails writes its failure word to `peer_errors` on all unmasked ranks. They poll those
// words at the start of a call and during long waits.
#pragma once

#include "../sync/report.cuh"
#include "net.cuh"

namespace deep_ep_fast::rdma {

__device__ inline u32 generation(const Net& net) {
  return generation_of(load_relaxed(&net.control.failure));
}

__device__ inline bool has_failed(const Net& net) {
  return any_lane(kind_of(load_relaxed(&net.control.failure)) != kHealthy);
}

__device__ inline u64 failure_word(const Net& net, FailureKind kind, u32 detail) {
  return healthy_word(generation(net)) | u64{kind} << 40 | u64(net.rank) << 16 | detail;
}

// Called by one lane. A rank keeps its first failure. Returns whether this one was the first.
__device__ inline bool set_failure(const Net& net, u64 failure) {
  const u64 healthy = healthy_word(generation_of(failure));
  return atomicCAS(&net.control.failure, healthy, failure) == healthy;
}

// Fails this rank and tells its peers. It does not fence, which on a broken link might never end.
__device__ __noinline__ void give_up(const Rdma& rdma, FailureKind kind, u32 detail) {
  const Net net(rdma);
  const u64 failure = failure_word(net, kind, detail);
  if (!any_lane(lane_id() == 0 && set_failure(net, failure))) return;
  net.for_each(net.unmasked(),
               [&](int peer) { net.signal(peer, &net.control.peer_errors[net.rank], failure); });
}

// Takes over a peer's failure, unless that peer is masked or in another generation. Returns whether
// this rank has failed.
__device__ __noinline__ bool poll_errors(const Rdma& rdma) {
  const Net net(rdma);
  const u64 lowest = healthy_word(generation(net)) + 1;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = 32 * group + lane_id();
    const bool is_unmasked = peer < net.num_ranks && !net.control.is_masked[peer];
    u64* peer_error = &net.control.peer_errors[peer];
    if (net.has_signalled(is_unmasked ? peer : kNobody, peer_error, lowest) && is_unmasked) {
      const u64 failure = load_relaxed(peer_error);
      if (generation_of(failure) == generation_of(lowest)) set_failure(net, failure);
    }
  }
  __syncwarp();
  return has_failed(net);
}

// The loads bypass the L1 cache, since peers write the header.
__device__ inline Header read_header(const Header* header) {
  Header copy;
  for (u32 i = 0; i < sizeof(Header) / sizeof(uint4); ++i) {
    reinterpret_cast<uint4*>(&copy)[i] = __ldcg(reinterpret_cast<const uint4*>(header) + i);
  }
  return copy;
}

template <class HeaderOf>
__device__ inline void report_headers(const Net& net, RankSet members, HeaderOf header_of) {
  RdmaReport& report = *net.rdma.report;
  net.for_each(net.everyone(), [&](int peer) {
    report.is_member[peer] = members >> peer / 32 & 1;
    if (members >> peer / 32 & 1) report.headers[peer] = read_header(header_of(peer));
  });
}

// Reports the headers of a rejected low-latency call. The rank that rejected it had all headers, so
// those for us are on their way, and a short wait will do.
__device__ inline void report_rejected_call(const Net& net, int recv_slot) {
  constexpr u64 kHeaderWaitNs = 200'000'000;
  RdmaControl& control = net.control;
  const u64 whole = load_relaxed(&control.headers[recv_slot][net.rank].epoch) + 1, start = now_ns();
  RankSet members = 0;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = 32 * group + lane_id();
    const bool is_member = net.unmasked() >> group & 1;
    bool is_here = false;
    do {
      is_here =
          net.has_signalled(is_member ? peer : kNobody, &control.arrived[recv_slot][peer], whole);
    } while (any_lane(!is_here) && from_lane(now_ns(), 0) - from_lane(start, 0) < kHeaderWaitNs);
    members |= RankSet{is_member && is_here} << group;
  }
  report_headers(net, members, [&](int peer) { return &control.headers[recv_slot][peer]; });
}

// One warp of the grid calls this, at its end.
__device__ __noinline__ void report_failure(const Rdma& rdma, const Call& call) {
  const Net net(rdma);
  RdmaReport& report = *rdma.report;
  const u64 failure = from_lane(load_relaxed(&net.control.failure), 0);
  if (kind_of(failure) == kHealthy || any_lane(load_relaxed(&report.failure) == failure)) return;
  if (const u32 recv_slot = failure & 0xffff; kind_of(failure) == kRejected && recv_slot != 0) {
    report_rejected_call(net, recv_slot - 1);
  }
  fence_system();
  write_failure(&report, call, failure);
}

}  // namespace deep_ep_fast::rdma
