// What a low-latency call's plan and rows look like.
#pragma once

#include "../common/copy.cuh"
#include "../common/tensors.cuh"

namespace deep_ep_fast {

// A top-k slot, numbered token * K + k, and the row that it has at its expert.
struct alignas(8) Route {
  u32 slot, row;
};

// An ElasticBuffer's dispatch that has left a rank out has 1 + its own rank in these bits of the
// plan id. The ranks may then differ on the routes, so only a call that heeds masks ignores them.
constexpr int kPartialPlanBit = 51;
constexpr u64 kPartialPlanBits = u64{2 * kMaxRanks - 1} << kPartialPlanBit;

// In the receive buffer, a row is followed by its scales.
__device__ inline u32 scales_offset(u32 row_bytes) { return (row_bytes + 15) / 16 * 16; }

// The top-k slot that sent a token to expert `id`. The token's slots begin at `first`.
__device__ inline u32 find_slot(const i32* sent_ids, u32 first, u32 topk, i32 id) {
#pragma unroll 1
  for (u32 slot = first; slot < first + topk; ++slot) {
    if (sent_ids[slot] == id) return slot;
  }
  return kNoSlot;
}

}  // namespace deep_ep_fast
