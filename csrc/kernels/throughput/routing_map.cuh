// The plan kernel's first pass, for a routing that comes as [T, E] maps: it makes top-k slots of
// them. It touches only this rank's tensors and waits for nobody. `Backend.slots` in interface.py
// defines the results.
#pragma once

#include "../common/results.cuh"

namespace deep_ep_fast {

// A warp takes a token. `given[kRows]` is the bool map, and `given[kWeights]` the probabilities.
__device__ inline void read_routing_maps(const ElasticArgs& args) {
  const u32 topk = args.topk, num_experts = args.experts_per_rank * args.by_ranks.value;
  const u32 num_warps = gridDim.x * (blockDim.x / 32);
  for (u32 token = warp_id() * gridDim.x + blockIdx.x; token < args.num_tokens;
       token += num_warps) {
    const u64 row = u64{token} * num_experts;
    const auto write_slot = [&](u32 k, i64 id) {
      if (args.results[kIds] != 0) at<i64>(args.results[kIds])[token * topk + k] = id;
      if (args.results[kWeights] == 0) return;
      at<u32>(args.results[kWeights])[token * topk + k] =
          u64(id) < num_experts ? __ldg(at<u32>(args.given[kWeights]) + row + id) : 0;
    };
    constexpr u32 kBatch = 8;
    u32 count = 0;
    for (u32 first = lane_id(); args.given[kRows] != 0 && first - lane_id() < num_experts;
         first += 32 * kBatch) {
      bool is_routed[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 expert = first + 32 * i;
        is_routed[i] = expert < num_experts && __ldg(at<u8>(args.given[kRows]) + row + expert) != 0;
      }
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 lanes = ballot(is_routed[i]), k = count + lanes_below(lanes);
        if (is_routed[i] && k < topk) write_slot(k, first + 32 * i);
        count += __popc(lanes);
      }
    }
    __syncwarp();  // Another lane may now replace a slot.
    for (u32 k = lane_id(); k < topk; k += 32) {
      const i64 id = args.given[kIds] != 0 ? id_in(args, token * topk + k) : -1;
      if (args.given[kRows] == 0 || id < -1 || id >= num_experts) {
        write_slot(k, id);
      } else if (k >= count || (k + 1 == topk && count > topk)) {
        write_slot(k, k >= count ? -1 : kTooManyExperts);
      }
    }
  }
}

}  // namespace deep_ep_fast
