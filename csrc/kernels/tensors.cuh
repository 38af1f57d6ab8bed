// The caller's integer tensors, which may be int32 or int64.
#pragma once

#include "ptx.cuh"

namespace deep_ep_fast {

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

__device__ inline void add_to(const Tally& tally, u32 index, u64 amount) {
  if (tally.address == 0) return;
  if (tally.element_bytes == 8) {
    at<u64>(tally.address)[index * tally.stride] += amount;
  } else {
    at<u32>(tally.address)[index * tally.stride] += amount;
  }
}

}  // namespace deep_ep_fast
