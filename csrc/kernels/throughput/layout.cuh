// Counts this rank's tokens for each rank and node, and its top-k slots for each expert. It is one
// block, touches only this rank's tensors, and waits for nobody.
#pragma once

#include "../sync/peers.cuh"

namespace deep_ep_fast {

// By a whole warp, whose lanes each have a set of their own: counts the sets that hold `member`.
__device__ inline void count_holders(PerRank<i32>& counts, const RankSet& own_set, int member) {
  const u32 holders = ballot(own_set.has(member));
  if (lane_id() == member % 32) counts[member] += __popc(holders);
}

template <class Index>
__device__ inline void layout(const Node& node, const LayoutArgs& args) {
  __shared__ i32 per_expert[kMaxExperts];
  __shared__ i32 per_rank[32 * kRankWords], per_node[32 * kRankWords];
  for (int expert = threadIdx.x; expert < args.num_experts; expert += blockDim.x) {
    per_expert[expert] = 0;
  }
  if (threadIdx.x < node.num_ranks) per_rank[threadIdx.x] = per_node[threadIdx.x] = 0;
  __syncthreads();

  const u32 experts_per_rank = args.num_experts / node.num_ranks;
  const int num_nodes = kHasNetwork ? node.num_nodes : 0;
  PerRank<i32> rank_counts{}, node_counts{};
  for (int first = warp_id() * 32; first < args.num_tokens; first += blockDim.x) {
    const i64 token = first + lane_id();
    const bool exists = token < args.num_tokens;
    RankSet ranks{}, nodes{};
#pragma unroll 8
    for (int slot = 0; slot < (exists ? args.topk : 0); ++slot) {
      const Index expert = __ldg(at<Index>(args.topk_idx) + token * args.topk + slot);
      if (expert < 0 || expert >= args.num_experts) continue;
      atomicAdd(&per_expert[expert], 1);
      const u32 rank = static_cast<u32>(expert) / experts_per_rank;
      ranks.add(rank);
      if (kHasNetwork) nodes.add(topology_of(node).node[rank]);
    }
    for (int rank = 0; rank < node.num_ranks; ++rank) {
      if (exists) at<bool>(args.is_token_in_rank)[token * node.num_ranks + rank] = ranks.has(rank);
      count_holders(rank_counts, ranks, rank);
    }
    for (int index = 0; index < num_nodes; ++index) count_holders(node_counts, nodes, index);
  }
  all_ranks(node).for_each([&](int rank) {
    atomicAdd(&per_rank[rank], rank_counts[rank]);
    if (rank < num_nodes) atomicAdd(&per_node[rank], node_counts[rank]);
  });
  __syncthreads();

  for (int i = threadIdx.x; i < args.num_experts; i += blockDim.x) {
    at<i32>(args.slots_per_expert)[i] = per_expert[i];
    if (i < node.num_ranks) at<i32>(args.tokens_per_rank)[i] = per_rank[i];
    if (i < num_nodes) at<i32>(args.tokens_per_node)[i] = per_node[i];
  }
}

}  // namespace deep_ep_fast
