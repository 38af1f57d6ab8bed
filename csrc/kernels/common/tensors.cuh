// What both protocols read and write: the caller's integers, of either width, and the handle.
#pragma once

#include "ptx.cuh"

namespace deep_ep_fast {

// A top-k slot is an entry of topk_idx, numbered token * K + k.
constexpr u32 kNoSlot = 0xffffffffu;

__device__ inline i64 id_at(u64 topk_idx, u32 index_bytes, u64 slot) {
  return index_bytes == 8 ? at<i64>(topk_idx)[slot] : at<i32>(topk_idx)[slot];
}

__device__ inline void set_id(u64 topk_idx, u32 index_bytes, u64 slot, i64 id) {
  if (index_bytes == 8) {
    at<i64>(topk_idx)[slot] = id;
  } else {
    at<i32>(topk_idx)[slot] = id;
  }
}

__device__ inline void set_bad_id_error(Header& header, u32 slot, u32 topk, i64 id) {
  header.error_code = kBadExpertId;
  header.details[0] = slot / topk, header.details[1] = slot % topk, header.details[2] = id;
}

// The compact rows that came from one source.
struct RowRange {
  i32 first, count;

  RowRange() = default;
  __device__ RowRange(const Node& node, u64 rank_prefix, int source) {
    const i32* column = at<i32>(rank_prefix) + node.rank;
    first = source == 0 ? 0 : column[(source - 1) * node.num_ranks];
    count = column[source * node.num_ranks] - first;
  }

  __device__ bool fits(u32 num_rows) const {
    return first >= 0 && count >= 0 && i64{first} + count <= num_rows;
  }
};

// By each whole block, as it finishes. The first fence releases the block's writes, which the
// barrier has ordered before it. The second acquires all blocks' writes for the last one.
template <void (*kFence)()>
__device__ inline bool is_last_block(u32* blocks_finished) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    kFence();
    is_last = atomicAdd(blocks_finished, 1) == gridDim.x - 1;
    if (is_last) kFence(), *blocks_finished = 0;
  }
  return __syncthreads_or(is_last);
}

// For a throughput kernel behind a decode kernel: whether that has done the call. If so, the idle
// kernels start side by side. Each still ends after the one before it, as later work assumes.
__device__ inline bool was_decoded(const Outcome& outcome) {
  const bool is_done = load_relaxed(&outcome) == kDecoded;
  if (is_done) let_next_kernel_start();
  await_earlier_kernel();
  return is_done;
}

__device__ inline void add_to(const StatsVector& stats, u32 index, u64 amount) {
  if (stats.address == 0) return;
  if (stats.element_bytes == 8) {
    at<u64>(stats.address)[index * stats.stride] += amount;
  } else {
    at<u32>(stats.address)[index * stats.stride] += amount;
  }
}

}  // namespace deep_ep_fast
