// The sender's part in placing rows. One block numbers each expert's tokens in rising order, and
// tells each rank its counts and routes. The receiver only adds what lower ranks have sent.
#pragma once

#include "context.cuh"

namespace deep_ep_fast {

// The plan id is even, which tells it from the reference's, and never 0, which means a failed plan.
__device__ inline u64 plan_id_of(const CallContext& context) {
  return 2 * (context.state.epoch + 1);
}

__device__ inline u32* counts_from(const CallContext& context, u32 source, u32 target) {
  return at<u32>(context.recv_buffer(target) + source * context.shape.counts_pitch);
}

// Here a route's row is local expert * M + the token's place among the source's for that expert.
__device__ inline Route* routes_from(const CallContext& context, u32 source, u32 target) {
  return at<Route>(context.recv_buffer(target) + context.shape.routes_offset +
                   source * context.shape.routes_pitch);
}

// Called by a block. Each source's counts for our experts begin at word `offset`. `sums[source * L
// + expert]` gets the expert's rows from all lower sources, and with source R its total.
__device__ inline void add_up_counts(const CallContext& context, u32 offset, u32* sums) {
  constexpr int kBatch = 4;  // Their loads are in flight together.
  const u32 num_local = context.shape.experts_per_rank, num_ranks = context.node.num_ranks;
#pragma unroll 1
  for (u32 i = thread_from_back(); i < num_local; i += kExchangeThreads) {
    u32 total = 0;
#pragma unroll 1
    for (u32 first = 0; first < num_ranks; first += kBatch) {
      u32 batch[kBatch];
      for (u32 j = 0; j < kBatch; ++j) {
        const u32* counts = counts_from(context, first + j, context.node.rank);
        batch[j] = context.is_live(first + j) ? __ldcg(counts + offset + i) : 0;
      }
      for (u32 j = 0; j < kBatch; ++j) {
        if (first + j < num_ranks) sums[(first + j) * num_local + i] = total;
        total += batch[j];
      }
    }
    sums[context.num_experts() + i] = total;
  }
}

// Tokens are taken a tile at a time. Each sets its bit in its experts' words, and its place is then
// the number of bits below. So a token that names an expert twice counts once.
__device__ inline void send_routes(const CallContext& context, u32* shared) {
  __shared__ u32 num_routes[kMaxPeers], bad_slot;
  const ExchangeShape& shape = context.shape;
  const u32 num_experts = context.num_experts(), num_tokens = context.args.num_tokens;
  const u32 num_words = min(shape.tile_words, (num_tokens + 31) / 32), rank = context.node.rank;
  u32* const counts = shared;
  u32* const bits = shared + num_experts;
  if (threadIdx.x < kMaxPeers) num_routes[threadIdx.x] = 0, bad_slot = kNoSlot;
#pragma unroll 1
  for (u32 expert = threadIdx.x; expert < num_experts; expert += kExchangeThreads) {
    counts[expert] = 0;
#pragma unroll 1
    for (u32 word = 0; word < num_words; ++word) bits[word * num_experts + expert] = 0;
  }
  __syncthreads();

#pragma unroll 1
  for (u32 first = 0; first < num_tokens; first += 32 * num_words) {
    const u32 begin = first * shape.topk + threadIdx.x;
    const u32 end = min(first + 32 * num_words, num_tokens) * shape.topk;
#pragma unroll 1
    for (u32 slot = begin; slot < end; slot += kExchangeThreads) {
      const i64 id = context.id_in(slot);
      const u32 place = context.args.work.topk.quotient(slot) - first;
      if (context.is_expert(id)) {
        atomicOr(&bits[place / 32 * num_experts + id], 1u << place % 32);
      } else if (id != -1) {
        atomicMin(&bad_slot, slot);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (u32 slot = begin; slot < end; slot += kExchangeThreads) {
      const i64 id = context.id_in(slot);
      context.in_plan<i32>(shape.plan.sent_ids)[slot] = id;
      if (!context.is_expert(id)) continue;
      const u32 expert = id, owner = context.owner_of(expert);
      if (!context.is_live(owner)) continue;
      const u32 place = context.args.work.topk.quotient(slot) - first;
      const u32 row = (expert - owner * shape.experts_per_rank) * shape.max_tokens +
                      counts[expert] + bits_before(bits + expert, num_experts, place);
      routes_from(context, rank, owner)[atomicAdd(&num_routes[owner], 1)] = {slot, row};
    }
    __syncthreads();
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < num_experts; expert += kExchangeThreads) {
#pragma unroll 1
      for (u32 word = 0; word < num_words; ++word) {
        counts[expert] += __popc(bits[word * num_experts + expert]);
        bits[word * num_experts + expert] = 0;
      }
    }
    if (first + 32 * num_words < num_tokens) __syncthreads();
  }

#pragma unroll 1
  for (u32 expert = threadIdx.x; expert < num_experts; expert += kExchangeThreads) {
    const u32 owner = context.owner_of(expert);
    if (!context.is_live(owner)) continue;
    counts_from(context, rank, owner)[expert - owner * shape.experts_per_rank] = counts[expert];
  }
  if (warp_id() == kExchangeWarps - 1) context.publish(0, num_routes[lane_id()], bad_slot, true);
}

}  // namespace deep_ep_fast
