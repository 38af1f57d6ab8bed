// What kernels tell their host of a call, beside its results. Called by a whole warp.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast {

template <class HeaderOf>
__device__ inline void report_headers(const Node& node, const RankSet& members,
                                      HeaderOf header_of) {
  members.for_each([&](int peer) { node.report->headers[peer] = header_of(peer); });
  if (lane_id() == 0) members.store(node.report->members);
}

// Writes a progress record for diagnosis. No fence follows, so the call does not wait for the write
// to cross the PCIe bus.
__device__ inline void record_progress(const Node& node, const Call& call, u64 epoch, u64 flags) {
  if (lane_id() != 0) return;
  const u64 number = call.tag >> kSiteBits;
  ProgressRecord* record =
      &node.report->progress_records[number == 0 ? kProgressRecords : number % kProgressRecords];
  *reinterpret_cast<ulonglong2*>(record) = make_ulonglong2(call.tag, epoch << 2 | flags);
}

__device__ inline void count_call(const Node& node, const Call& call) {
  if (lane_id() == 0) atomicAdd(&node.region->counters.calls[call.operation], 1);
}

// These two are called by one lane.
__device__ inline void count_bytes_sent(const Node& node, int peer, u64 bytes) {
  if (bytes != 0) atomicAdd(&node.region->counters.bytes_sent[peer], bytes);
}

__device__ inline void count_wait(const Node& node, int peer, u64 ns) {
  if (ns != 0 && peer != node.rank) atomicAdd(&node.region->counters.waited_ns[peer], ns);
}

// How long a lane has waited for its ranks. One that has arrived by the first poll counts as no
// wait.
class Stopwatch {
 public:
  // Passes `is_missing` on.
  __device__ bool record(int peer, bool is_missing) {
    if (is_missing) last_[peer] = now_ns();
    return is_missing;
  }
  __device__ u64 waited_ns(int peer) const {
    return last_[peer] > start_ ? last_[peer] - start_ : 0;
  }

 private:
  const u64 start_ = now_ns();
  PerRank<u64> last_{};
};

// Reports this rank's failure to the host, if there is one and no other warp has done so.
__device__ inline void report_failure(const Node& node, const Call& call) {
  Control& control = node.region->control;
  const u64 failure = from_lane(load_relaxed(&control.failure), 0);
  if (kind_of(failure) == kHealthy) return;
  if (!any_lane(lane_id() == 0 && atomicExch(&control.failure_reported, 1) == 0)) return;
  // Acquires the headers that caused the failure, from the block that declared it.
  fence_system();
  if (const u32 recv_slot = static_cast<u32>(failure);
      kind_of(failure) == kRejected && recv_slot != 0) {
    report_headers(node, with_own_rank(node, live_ranks(node)), [&](int peer) -> const Header& {
      return control.recv_buffer.headers[recv_slot - 1][peer];
    });
  }
  __syncwarp();
  if (lane_id() != 0) return;
  Report& report = *node.report;
  report.operation = call.signature[0];
  report.failed_tag = call.tag;
  report.timeout_ns = call.timeout_ns;
  store_release(&report.failure, failure);
}

}  // namespace deep_ep_fast
