// The sender's part in placing rows. One block numbers the tokens of each expert and of each rank,
// by setting a bit for each token and counting the bits below it.
//
// A source writes two arrays into each target's receive slot. The counts are its number of tokens
// for each rank, its number of top-k slots for each of the target's experts, and then the list of
// tokens that it sends there. The routes are a TopkSlot for each top-k slot of those tokens.
#pragma once

#include "../low_latency/routes.cuh"
#include "call.cuh"

namespace deep_ep_fast {

struct alignas(8) TopkSlot {
  u32 place;  // expert * M + the token's place among the source's for that expert; or kNoSlot.
  u32 weight;
};

__device__ inline u32* tokens_from(const CallContext& context, u32 source, u32 target) {
  return counts_from(context, source, target) + context.node.num_ranks +
         context.shape.experts_per_rank;
}

__device__ inline TopkSlot* slots_from(const CallContext& context, u32 source, u32 target) {
  return reinterpret_cast<TopkSlot*>(routes_from(context, source, target));
}

// Shared memory: a count for each expert, and for each 32 tokens a word for each expert and rank.
class ElasticRouter {
 public:
  __device__ ElasticRouter(const CallContext& context, u32* shared)
      : context_(context),
        args_(elastic_args_of(context.args)),
        num_experts_(context.num_experts()),
        num_bins_(num_experts_ + context.node.num_ranks),
        counts_(shared),
        bits_(shared + num_experts_) {}

  __device__ void send() const {
    __shared__ u32 bad_slot;
    const u32 num_words = num_experts_ + (args_.num_tokens + 31) / 32 * num_bins_;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < num_words; i += kExchangeThreads) counts_[i] = 0;
    if (threadIdx.x == 0) bad_slot = kNoSlot;
    __syncthreads();
    set_token_bits(bad_slot);
    __syncthreads();
    const bool may_write = !masks_any(context_);  // A masked rank has given us no credit.
    if (may_write) send_slots(), send_counts();
    if (warp_id() != kExchangeWarps / 2) return;
    const u32 rank = context_.node.rank, lane = lane_id();
    const u32 total =
        is_peer_lane(context_.node) ? before(num_experts_ + lane, args_.num_tokens) : 0;
#pragma unroll 1
    for (int peer = 0; may_write && is_peer_lane(context_.node) && peer < context_.node.num_ranks;
         ++peer) {
      counts_from(context_, rank, peer)[lane] = total;
    }
    publish_to_all(context_, 0, total, bad_slot, true);
  }

 private:
  const CallContext& context_;
  const ElasticArgs& args_;
  const u32 num_experts_, num_bins_;
  u32 *const counts_, *const bits_;

  __device__ u32& word(u32 bin, u32 token) const { return bits_[token / 32 * num_bins_ + bin]; }
  __device__ bool has(u32 bin, u32 token) const { return word(bin, token) >> token % 32 & 1; }
  __device__ u32 before(u32 bin, u32 token) const {
    return bits_before(bits_ + bin, num_bins_, token);
  }

  // A token gets a power of two of lanes, so that its slots can be compared within a warp.
  __device__ void set_token_bits(u32& bad_slot) const {
    const u32 topk = args_.topk, shift = 32 - __clz(topk - 1), k = lane_id() % (1u << shift);
    const u32 token_lanes = kAllLanes >> (32 - (1u << shift)) << (lane_id() - k);
#pragma unroll 1
    for (u32 i = threadIdx.x; i - lane_id() < args_.num_tokens << shift; i += kExchangeThreads) {
      const u32 token = i >> shift, slot = token * topk + k;
      const bool exists = token < args_.num_tokens && k < topk;
      const i64 id = exists ? context_.id_in(slot) : -1;
      const bool is_expert = context_.is_expert(id);
      const i32 expert = is_expert ? id : -1, owner = is_expert ? i32(context_.owner_of(id)) : -1;
      const u32 with_owner = __match_any_sync(kAllLanes, owner) & token_lanes;
      const bool is_last = is_expert && with_owner >> lane_id() == 1;
      const u32 lasts = ballot(is_last) & token_lanes;
      const bool is_repeat =
          args_.is_expanded && lanes_below(__match_any_sync(kAllLanes, expert) & token_lanes) != 0;
      if (!exists) continue;
      if (is_expert ? is_repeat : id != -1) atomicMin(&bad_slot, slot);
      if (is_expert) {
        atomicAdd(&counts_[expert], 1);
        atomicOr(&word(expert, token), 1u << token % 32);
      }
      i32* const order = at<i32>(args_.routes.orders) + token * topk;
      if (is_last) {
        atomicOr(&word(num_experts_ + owner, token), 1u << token % 32);
        order[lanes_below(lasts)] = owner;
      }
      if (k >= __popc(lasts)) order[k] = -1;
      order[args_.num_tokens * topk + k] = k == 0 && lasts != 0 ? 0 : -1;
      at<i32>(args_.routes.sent_ids)[slot] = expert;
      set_id(args_.summary.topk_idx, args_.index_bytes, slot, expert);
    }
  }

  __device__ void send_slots() const {
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < args_.num_tokens * args_.topk; slot += kExchangeThreads) {
      const u32 token = context_.args.work.topk.quotient(slot);
      TopkSlot sent{kNoSlot, args_.given[kWeights] != 0 ? at<u32>(args_.given[kWeights])[slot] : 0};
      if (const i64 id = context_.id_in(slot); context_.is_expert(id)) {
        sent.place = u32(id) * args_.max_tokens + before(id, token);
      }
#pragma unroll 1
      for (int peer = 0; peer < context_.node.num_ranks; ++peer) {
        if (has(num_experts_ + peer, token))
          slots_from(context_, context_.node.rank, peer)[slot] = sent;
      }
    }
  }

  __device__ void send_counts() const {
    const u32 rank = context_.node.rank, num_ranks = context_.node.num_ranks;
#pragma unroll 1
    for (u32 i = thread_from_back(); i < args_.num_tokens * num_ranks; i += kExchangeThreads) {
      const u32 token = context_.args.work.num_ranks.quotient(i), peer = i - token * num_ranks;
      const bool is_sent = has(num_experts_ + peer, token);
      const u32 index = before(num_experts_ + peer, token);
      at<i32>(args_.routes.send_index)[i] = is_sent ? i32(index) : -1;
      if (is_sent) tokens_from(context_, rank, peer)[index] = token;
    }
#pragma unroll 1
    for (u32 expert = thread_from_back(); expert < num_experts_; expert += kExchangeThreads) {
      const u32 owner = context_.owner_of(expert), local = expert - owner * args_.experts_per_rank;
      counts_from(context_, rank, owner)[num_ranks + local] = counts_[expert];
    }
  }
};

}  // namespace deep_ep_fast
