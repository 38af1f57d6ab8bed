// What the kernels share that run before and after an ElasticBuffer's rows travel.
#pragma once

#include "results.cuh"

namespace deep_ep_fast {

constexpr u32 kSlotWarps = kSlotThreads / 32;

extern __shared__ __align__(128) char slot_memory[];

__device__ inline u32 grid_thread() { return blockIdx.x * kSlotThreads + threadIdx.x; }
__device__ inline u32 grid_threads() { return gridDim.x * kSlotThreads; }
// Neighbours are on different SMs.
__device__ inline u32 grid_warp() { return warp_id() * gridDim.x + blockIdx.x; }
__device__ inline u32 grid_warps() { return gridDim.x * kSlotWarps; }

// Not the failure word: a peer can set that at any moment, so blocks could differ on a call that
// has succeeded, and nobody would tell the host.
__device__ inline bool have_rows_arrived(const Group& group) { return *group.has_moved_rows; }

// The rows that ranks 0..source have sent us.
__device__ inline u32 rows_through(const Group& group, const SlotArgs& args, u32 source) {
  return min(at<u32>(args.routes.rank_prefix)[source * group.num_ranks + group.rank],
             args.num_compact);
}

__device__ inline u32 rows_received(const Group& group, const SlotArgs& args) {
  return rows_through(group, args, group.num_ranks - 1);
}

__device__ inline u32 source_of(const Group& group, const SlotArgs& args, u32 row) {
  u32 low = 0, high = group.num_ranks - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    rows_through(group, args, middle) > row ? high = middle : low = middle + 1;
  }
  return low;
}

__device__ inline u32* note_of(const SlotArgs& args, u32 row) {
  return at<u32>(args.notes) + u64{row} * args.note_words;
}

__device__ inline DispatchScratch& scratch_of(const SlotArgs& args) {
  return *at<DispatchScratch>(args.scratch);
}

// By a whole block.
__device__ inline WarpBuffer own_buffer(const SlotArgs& args) {
  __shared__ u64 barriers[kSlotWarps];
  if (threadIdx.x < kSlotWarps) barrier_init(shared_address(&barriers[threadIdx.x]));
  __syncthreads();
  const u32 warp = warp_id();
  return {slot_memory + warp * args.buffer_bytes, args.buffer_bytes,
          shared_address(&barriers[warp]), 0};
}

}  // namespace deep_ep_fast
