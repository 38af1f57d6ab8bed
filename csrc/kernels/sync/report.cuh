// What kernels tell their host of a call, beside its results. Called by a whole warp.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast {

// The ranks that take part in a low-latency call. This one does even if it has masked itself.
__device__ inline u32 with_own_rank(const Node& node, u32 live) { return live | 1u << node.rank; }

// `headers` may differ between lanes.
__device__ inline void report_headers(const Node& node, const Header* headers, u32 members) {
  if (members & lane_bit()) node.report->headers[lane_id()] = headers[lane_id()];
  if (lane_id() == 0) node.report->members = members;
}

// Writes a progress record for diagnosis. No fence follows, so the call does not wait for the write
// to cross the PCIe bus.
template <class AnyReport>
__device__ inline void record_progress(AnyReport* report, const Call& call, u64 epoch, u64 flags) {
  if (lane_id() != 0) return;
  const u64 number = call.tag >> kSiteBits;
  ProgressRecord* record =
      &report->progress_records[number == 0 ? kProgressRecords : number % kProgressRecords];
  *reinterpret_cast<ulonglong2*>(record) = make_ulonglong2(call.tag, epoch << 2 | flags);
}

__device__ inline void count_call(const Node& node, const Call& call) {
  if (lane_id() == 0) atomicAdd(&node.region->counters.calls[call.operation], 1);
}

// These two add to the counters of the lane's rank.
__device__ inline void count_bytes_sent(const Node& node, u64 bytes) {
  if (bytes != 0) atomicAdd(&node.region->counters.bytes_sent[lane_id()], bytes);
}

__device__ inline void count_wait(const Node& node, u64 ns) {
  if (ns != 0 && lane_id() != node.rank) atomicAdd(&node.region->counters.waited_ns[lane_id()], ns);
}

// How long a lane has waited. A rank that has arrived by the first poll counts as no wait.
class Stopwatch {
 public:
  __device__ void record_miss() { last_ = now_ns(); }
  __device__ u64 waited_ns() const { return last_ > start_ ? last_ - start_ : 0; }

 private:
  const u64 start_ = now_ns();
  u64 last_ = 0;
};

template <class AnyReport>
__device__ inline void write_failure(AnyReport* report, const Call& call, u64 failure) {
  __syncwarp();
  if (lane_id() != 0) return;
  report->operation = call.signature[0];
  report->failed_tag = call.tag;
  report->timeout_ns = call.timeout_ns;
  store_release(&report->failure, failure);
}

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
    report_headers(node, control.recv_buffer.headers[recv_slot - 1],
                   with_own_rank(node, live_ranks(node)));
  }
  write_failure(node.report, call, failure);
}

}  // namespace deep_ep_fast
