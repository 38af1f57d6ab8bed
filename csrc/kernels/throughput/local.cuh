// Helpers of the local kernels, which run before and after an ElasticBuffer's rows travel. These
// kernels touch only this rank's tensors and wait for nobody. Stream order is all that they need.
#pragma once

#include "../common/results.cuh"

namespace deep_ep_fast {

constexpr u32 kElasticWarps = kElasticThreads / 32;

__device__ inline u32 grid_thread() { return blockIdx.x * kElasticThreads + threadIdx.x; }
__device__ inline u32 grid_threads() { return gridDim.x * kElasticThreads; }
// Consecutive indices are on different SMs.
__device__ inline u32 grid_warp() { return warp_id() * gridDim.x + blockIdx.x; }
__device__ inline u32 grid_warps() { return gridDim.x * kElasticWarps; }

// The result that the scatter has left. The failure word would not do: a peer can set it at any
// moment, so blocks could disagree about a call that has succeeded, and nobody would tell the host.
__device__ inline bool have_rows_arrived(const Group& group) { return *group.outcome == kMoved; }

__device__ inline u32 rows_received(const Group& group, const ElasticArgs& args) {
  return rows_through(group, args, group.num_ranks - 1);
}

__device__ inline u32 source_of(const Group& group, const ElasticArgs& args, u32 row) {
  u32 low = 0, high = group.num_ranks - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    rows_through(group, args, middle) > row ? high = middle : low = middle + 1;
  }
  return low;
}

}  // namespace deep_ep_fast
