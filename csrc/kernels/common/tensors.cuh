// The caller's integer tensors, which may be int32 or int64.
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

__device__ inline void add_to(const StatsVector& stats, u32 index, u64 amount) {
  if (stats.address == 0) return;
  if (stats.element_bytes == 8) {
    at<u64>(stats.address)[index * stats.stride] += amount;
  } else {
    at<u32>(stats.address)[index * stats.stride] += amount;
  }
}

}  // namespace deep_ep_fast
