// The smallest helpers of a warp.
#pragma once

#include "../../protocol.h"

namespace deep_ep_fast {

constexpr u32 kAllLanes = 0xffffffffu;

// A block's dynamic shared memory. Each kernel says what it keeps there.
extern __shared__ __align__(128) char shared_memory[];

__device__ inline int lane_id() { return threadIdx.x % 32; }
__device__ inline u32 lane_bit() { return 1u << lane_id(); }
// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
__device__ inline u32 ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
__device__ inline bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }
__device__ inline int lowest_lane(u32 mask) { return __ffs(mask) - 1; }
__device__ inline int lanes_below(u32 mask) { return __popc(mask & ((1u << lane_id()) - 1)); }

template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// The inclusive prefix sum across the warp.
__device__ inline u32 running_sum(u32 value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// One thread adds up `count` values, and calls `visit(i, sum of those before i)` for each. The
// loads of a batch are in flight together, though `visit` may store.
template <u32 kBatch, class ValueOf, class Visit>
__device__ inline u32 add_up(u32 count, ValueOf value_of, Visit visit) {
  u32 total = 0;
#pragma unroll 1
  for (u32 first = 0; first < count; first += kBatch) {
    u32 values[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) values[i] = value_of(min(first + i, count - 1));
#pragma unroll
    for (u32 i = 0; i < kBatch && first + i < count; ++i)
      visit(first + i, total), total += values[i];
  }
  return total;
}

// The set bits below `position`, in words that lie `stride` apart.
__device__ inline u32 bits_before(const u32* words, u32 stride, u32 position) {
  u32 count = 0;
#pragma unroll 1
  for (; position >= 32; position -= 32, words += stride) count += __popc(*words);
  return position == 0 ? count : count + __popc(*words << (32 - position));
}

// The block's share of some rows or tokens.
struct Run {
  u32 begin, end;

  __device__ explicit Run(u32 num_rows) {
    const u32 length = (num_rows + gridDim.x - 1) / gridDim.x;
    begin = min(blockIdx.x * length, num_rows), end = min(begin + length, num_rows);
  }
};

template <class T>
__device__ inline T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace deep_ep_fast
