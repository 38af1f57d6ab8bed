// Counts this rank's tokens for each rank, and its top-k slots for each expert. It is one block,
// touches only this rank's tensors, and waits for nobody.
#pragma once

#include "../common/ptx.cuh"

namespace deep_ep_fast {

template <class Index>
__device__ inline void layout(const Node& node, const LayoutArgs& args) {
  __shared__ i32 per_expert[kMaxExperts];
  __shared__ i32 per_rank[kMaxPeers];
  for (int expert = threadIdx.x; expert < args.num_experts; expert += blockDim.x) {
    per_expert[expert] = 0;
  }
  if (threadIdx.x < kMaxPeers) per_rank[threadIdx.x] = 0;
  __syncthreads();

  const u32 experts_per_rank = args.num_experts / node.num_ranks;
  i32 count = 0;  // Lane p counts for rank p.
  for (int first = warp_id() * 32; first < args.num_tokens; first += blockDim.x) {
    const i64 token = first + lane_id();
    const bool exists = token < args.num_tokens;
    u32 ranks = 0;
#pragma unroll 8
    for (int slot = 0; slot < (exists ? args.topk : 0); ++slot) {
      const Index expert = __ldg(at<Index>(args.topk_idx) + token * args.topk + slot);
      if (expert < 0 || expert >= args.num_experts) continue;
      atomicAdd(&per_expert[expert], 1);
      ranks |= 1u << static_cast<u32>(expert) / experts_per_rank;
    }
    for (int rank = 0; rank < node.num_ranks; ++rank) {
      const bool is_sent = ranks >> rank & 1;
      if (exists) at<bool>(args.is_token_in_rank)[token * node.num_ranks + rank] = is_sent;
      const u32 senders = ballot(is_sent);
      if (lane_id() == rank) count += __popc(senders);
    }
  }
  atomicAdd(&per_rank[lane_id()], count);
  __syncthreads();

  for (int expert = threadIdx.x; expert < args.num_experts; expert += blockDim.x) {
    at<i32>(args.slots_per_expert)[expert] = per_expert[expert];
  }
  if (threadIdx.x < node.num_ranks)
    at<i32>(args.tokens_per_rank)[threadIdx.x] = per_rank[threadIdx.x];
}

}  // namespace deep_ep_fast
