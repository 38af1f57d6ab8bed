// Counts this rank's tokens for each rank and node, and its top-k slots for each expert. It is one
// block, touches only this rank's tensors, and waits for nobody.
#pragma once

#include "net.cuh"

namespace deep_ep_fast::rdma {

__device__ inline void layout(const Net& net, const RdmaLayoutArgs& given) {
  __shared__ i32 per_expert[kMaxExperts], per_rank[kMaxRanks], per_node[kMaxRanks];
  const LayoutArgs& args = given.layout;
  for (int i = threadIdx.x; i < kMaxExperts; i += kRdmaThreads) {
    per_expert[i] = 0;
    if (i < kMaxRanks) per_rank[i] = per_node[i] = 0;
  }
  bool* const is_in_rank = at<bool>(args.is_token_in_rank);
  for (u32 i = threadIdx.x; i < u32(args.num_tokens) * net.num_ranks; i += kRdmaThreads) {
    is_in_rank[i] = false;
  }
  __syncthreads();

  const u32 experts_per_rank = args.num_experts / net.num_ranks;
  for (u32 token = threadIdx.x; token < args.num_tokens; token += kRdmaThreads) {
    u32 nodes[kMaxRanks / 32] = {};
    for (int slot = 0; slot < args.topk; ++slot) {
      const i64 expert = id_at(args.topk_idx, given.index_bytes, u64{token} * args.topk + slot);
      if (expert < 0 || expert >= args.num_experts) continue;
      atomicAdd(&per_expert[expert], 1);
      const u32 rank = u32(expert) / experts_per_rank, node = net.topology.node[rank];
      if (!is_in_rank[token * net.num_ranks + rank]) atomicAdd(&per_rank[rank], 1);
      if (!(nodes[node / 32] >> node % 32 & 1)) atomicAdd(&per_node[node], 1);
      is_in_rank[token * net.num_ranks + rank] = true, nodes[node / 32] |= 1u << node % 32;
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < args.num_experts; i += kRdmaThreads) {
    at<i32>(args.slots_per_expert)[i] = per_expert[i];
    if (i < net.num_ranks) at<i32>(args.tokens_per_rank)[i] = per_rank[i];
    if (i < net.rdma.num_nodes) at<i32>(given.tokens_per_node)[i] = per_node[i];
  }
}

}  // namespace deep_ep_fast::rdma
