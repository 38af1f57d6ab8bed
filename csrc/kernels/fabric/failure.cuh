// How a failure spreads between ranks and reaches the host. Called by a whole warp.
#pragma once

#include "../report.cuh"
#include "net.cuh"

namespace deep_ep_fast::fabric {

__device__ inline u32 generation(const Net& net) {
  return generation_of(load_relaxed(&net.control.failure));
}

__device__ inline bool has_failed(const Net& net) {
  return any_lane(kind_of(load_relaxed(&net.control.failure)) != kHealthy);
}

__device__ inline u64 failure_word(const Net& net, FailureKind kind, u32 detail) {
  return healthy_word(generation(net)) | u64{kind} << 40 | u64(net.rank) << 16 | detail;
}

// By one lane. The first failure stays.
__device__ inline bool adopt(const Net& net, u64 failure) {
  const u64 healthy = healthy_word(generation_of(failure));
  return atomicCAS(&net.control.failure, healthy, failure) == healthy;
}

// No fence comes first: on a broken link it might never end.
__device__ __noinline__ void give_up(const Fabric& fabric, FailureKind kind, u32 detail) {
  const Net net(fabric);
  const u64 failure = failure_word(net, kind, detail);
  if (!any_lane(lane_id() == 0 && adopt(net, failure))) return;
  net.for_each(net.unmasked(),
               [&](int peer) { net.raise(peer, &net.control.alarms[net.rank], failure); });
}

// A failure does not cross a mask, or a restart. Returns whether this rank has failed.
__device__ __noinline__ bool heed_alarms(const Fabric& fabric) {
  const Net net(fabric);
  const u64 lowest = healthy_word(generation(net)) + 1;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = 32 * group + lane_id();
    const bool is_heard = peer < net.num_ranks && !net.control.is_masked[peer];
    u64* alarm = &net.control.alarms[peer];
    if (net.has_raised(is_heard ? peer : kNobody, alarm, lowest) && is_heard) {
      const u64 failure = load_relaxed(alarm);
      if (generation_of(failure) == generation_of(lowest)) adopt(net, failure);
    }
  }
  __syncwarp();
  return has_failed(net);
}

// Past the L1 cache, since peers write it.
__device__ inline Header read_header(const Header* header) {
  Header copy;
  for (u32 i = 0; i < sizeof(Header) / sizeof(uint4); ++i) {
    reinterpret_cast<uint4*>(&copy)[i] = __ldcg(reinterpret_cast<const uint4*>(header) + i);
  }
  return copy;
}

template <class HeaderOf>
__device__ inline void report_headers(const Net& net, RankSet members, HeaderOf header_of) {
  FabricReport& report = *net.fabric.report;
  net.for_each(net.everyone(), [&](int peer) {
    report.is_member[peer] = members >> peer / 32 & 1;
    if (members >> peer / 32 & 1) report.headers[peer] = read_header(header_of(peer));
  });
}

// A peer has rejected a low-latency call. It saw all headers, so ours are on their way.
__device__ inline void report_rejected_call(const Net& net, int slot) {
  constexpr u64 kPatienceNs = 200'000'000;
  FabricControl& control = net.control;
  const u64 whole = load_relaxed(&control.headers[slot][net.rank].epoch) + 1, start = now_ns();
  RankSet members = 0;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = 32 * group + lane_id();
    const bool is_member = net.unmasked() >> group & 1;
    bool is_here = false;
    do {
      is_here = net.has_raised(is_member ? peer : kNobody, &control.arrived[slot][peer], whole);
    } while (any_lane(!is_here) && from_lane(now_ns(), 0) - from_lane(start, 0) < kPatienceNs);
    members |= RankSet{is_member && is_here} << group;
  }
  report_headers(net, members, [&](int peer) { return &control.headers[slot][peer]; });
}

// One warp of the grid calls this, at its end.
__device__ __noinline__ void report_failure(const Fabric& fabric, const Call& call) {
  const Net net(fabric);
  FabricReport& report = *fabric.report;
  const u64 failure = from_lane(load_relaxed(&net.control.failure), 0);
  if (kind_of(failure) == kHealthy || any_lane(load_relaxed(&report.failure) == failure)) return;
  if (const u32 slot = failure & 0xffff; kind_of(failure) == kRejected && slot != 0) {
    report_rejected_call(net, slot - 1);
  }
  fence_system();
  write_failure(&report, call, failure);
}

}  // namespace deep_ep_fast::fabric
