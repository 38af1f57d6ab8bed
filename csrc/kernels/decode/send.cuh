// The sending half of a decode dispatch.
//
// A token's place in a receive slot follows from its source and its number alone, so warps send
// the rows while one block numbers the tokens. The slot's three areas hold, for each source:
//   counts  its tokens for each rank; its top-k slots for each of the target's experts; its routes
//           there, and its return start; and then the list of the tokens that it sends there
//   slots   a SentSlot for each top-k slot of those tokens
//   rows    their rows, each followed by its scales
//
// For a remote rank, slots and rows are packed in the order of that list, so that a put has no
// gaps. A padded combine packs its rows too, by route. expert_plan.py in the reference says where
// they go.
#pragma once

#include "../common/router.cuh"
#include "fp4.cuh"
#include "parts.cuh"

namespace deep_ep_fast {

struct alignas(16) SentSlot {
  u32 expert, weight;  // These go with the row.
  // These go only to the expert's rank: the token's index among its source's for that expert, and
  // the slot's index among its source's for that rank, in no fixed order.
  u32 index, route;
};

__device__ inline u32* counts_from(const CallContext& context, u32 source, u32 target) {
  return at<u32>(context.part_of(context.args.layout.counts, source, target));
}
__device__ inline u32* slot_counts_from(const CallContext& context, u32 source, u32 target) {
  return counts_from(context, source, target) + context.node.num_ranks;
}
__device__ inline u32* tokens_from(const CallContext& context, u32 source, u32 target) {
  return slot_counts_from(context, source, target) + context.local.experts_per_rank + 2;
}
__device__ inline SentSlot* slots_from(const CallContext& context, u32 source, u32 target) {
  return at<SentSlot>(context.part_of(context.args.layout.slots, source, target));
}

// One thread: a token's ids and weights, for a remote rank.
__device__ inline void pack_slots(const ElasticArgs& local, u32 token, SentSlot* slots) {
  const u32* const weights = at<u32>(local.given[kWeights]);
  for (u32 k = 0, slot = token * local.topk; k < local.topk; ++k, ++slot) {
    slots[k].expert = id_in(local, slot), slots[k].weight = weights != nullptr ? weights[slot] : 0;
  }
}

// Between nodes, a token that names an expert twice has one route, which bounds the send buffers.
__device__ inline bool repeats_expert(const Router::Choice* choice, u32 k) {
  bool repeats = false;
  for (u32 back = 1; back <= k; ++back) repeats |= (choice - back)->expert == choice->expert;
  return repeats;
}

// By one warp: where each rank's rows will begin when they come back, for it and for us.
__device__ inline void place_returns(const CallContext& context, const u32* num_routes) {
  const RowsByRank returns([&](int peer) { return num_routes[peer]; });
  context.state.live.for_each([&](int peer) {
    slot_counts_from(context, context.node.rank, peer)[context.local.experts_per_rank + 1] =
        at<u32>(context.args.plan.sent_starts)[peer] = returns.own_first_row(peer);
  });
}

// By a whole block, whose router is cleared. Compact rows need no numbers by expert.
template <bool kIsPadded>
__device__ inline void send_routes(const CallContext& context) {
  __shared__ u32 num_routes[32 * kRankWords];
  const Node& node = context.node;
  const ElasticArgs& local = context.local;
  const u32 rank = node.rank, num_ranks = node.num_ranks;
  const bool is_by_expert = kIsPadded || local.is_expanded;
  constexpr bool kPacksReturns = kHasNetwork && kIsPadded;
  __builtin_assume(local.slots_per_expert == 0);  // The ids decide, which shortens the router.
  const bool has_header = warp_id() == kExchangeWarps - 1,
             has_totals = warp_id() == kExchangeWarps - 2;
  if (has_header) context.publish(0, {}, true);
  for (int word = 0; has_totals && word < kRankWords; ++word) num_routes[32 * word + lane_id()] = 0;
  const Router router(local);
  router.walk(0, local.num_tokens, [&](u32 first, u32 length) {
#pragma unroll 1
    for (u32 i = thread_from_back(); i < length * num_ranks; i += kExchangeThreads) {
      const u32 token = local.by_ranks.quotient(i), peer = i - token * num_ranks;
      const i32 index = router.index_in(peer, token);
      if (index < 0 || !context.is_live(peer)) continue;
      tokens_from(context, rank, peer)[index] = first + token;
      if (is_remote(node, peer))
        pack_slots(local, first + token, slots_from(context, rank, peer) + index * local.topk);
    }
#pragma unroll 1
    for (u32 i = threadIdx.x; is_by_expert && i < length * local.topk; i += kExchangeThreads) {
      const auto [expert, owner] = router.choices()[i];
      if (owner < 0 || !context.is_live(owner)) continue;
      const u32 token = local.by_topk.quotient(i), k = i - token * local.topk;
      const u32 entry = is_remote(node, owner) ? router.index_in(owner, token) * local.topk + k
                                               : first * local.topk + i;
      SentSlot& slot = slots_from(context, rank, owner)[entry];
      slot.index = router.index_in(num_ranks + expert, token);
      const bool has_route = !kPacksReturns || !repeats_expert(router.choices() + i, k);
      const u32 route = slot.route = has_route ? atomicAdd(&num_routes[owner], 1) : kNoSlot;
      if (kPacksReturns) at<u32>(context.args.plan.sent_routes)[first * local.topk + i] = route;
    }
  });
  const u32 num_local = local.experts_per_rank;
#pragma unroll 1
  for (u32 expert = threadIdx.x; expert < num_local * num_ranks; expert += kExchangeThreads) {
    if (const u32 owner = local.by_experts_per_rank.quotient(expert); context.is_live(owner)) {
      slot_counts_from(context, rank, owner)[expert - owner * num_local] = router.slots_for(expert);
    }
  }
  if (has_header) context.publish_bad_id(router.bad_slot());
  context.state.live.for_each([&](int peer) {
    if (has_header) context.sent_header(peer).num_rows = router.tokens_for(peer);
    if (!has_totals) return;
    slot_counts_from(context, rank, peer)[num_local] = num_routes[peer];
    u32* const counts = counts_from(context, rank, peer);
#pragma unroll 1
    for (u32 i = 0; !kIsPadded && i < num_ranks; ++i) counts[i] = router.tokens_for(i);
    const u64 token_bytes = local.row_bytes + local.num_scales * local.scale_bytes;
    count_bytes_sent(node, peer, router.tokens_for(peer) * token_bytes);
  });
  if (kPacksReturns && has_totals) place_returns(context, num_routes);
}

// A token's row on each NVLink peer that gets it. Lane p has the p-th peer's. In a wide node the
// lanes go to the token's ranks alone, in up to two batches.
struct Targets : LaneRows {
  RankSet ranks;  // Only in a wide node.
  u32 batch;

  __device__ u32 rank_of(const Node& node, u32 lane) const {
    return kIsWideNode ? ranks.at(32 * batch + lane) : nvl_peer_at(node, lane);
  }
};

__device__ inline Targets targets_of(const CallContext& context, u32 token, u32 batch,
                                     bool has_own = true) {
  const Node& node = context.node;
  RankSet peers{};
#pragma unroll 1
  for (u32 k = lane_id(); k < context.local.topk; k += 32) {
    const i32 owner = owner_of(context.local, id_in(context.local, token * context.local.topk + k));
    if (owner >= 0 && !is_remote(node, owner) && (!kHasNetwork || context.is_live(owner)))
      peers.add(local_index(node, owner));
  }
  peers = peers.of_any_lane();
  if (!kHasNetwork) peers = peers & context.state.live;
  if (!has_own) peers = peers - RankSet::only(local_index(node, node.rank));
  Targets targets{{}, peers, batch};
  const bool has_peer =
      kIsWideNode ? 32 * batch + lane_id() < peers.size() : lane_id() < num_nvl_peers(node);
  targets.lanes = kIsWideNode ? ballot(has_peer) : peers.words[0];
  targets.address =
      has_peer ? context.staged_row(node.rank, targets.rank_of(node, lane_id()), token) : 0;
  return targets;
}

// In these, `find_targets()` gives the rows to write. It is called once the loads are under way.
template <class FindTargets>
__device__ inline void send_part(const CallContext& context, u32 token, u32 part,
                                 FindTargets find_targets) {
  const ElasticArgs& local = context.local;
  const RowPart loaded(context.args, local.given[kRows] + u64{token} * local.row_bytes, part);
  loaded.store(find_targets(), Reuse::kLikely);
}

// FP4 rows have twice the words of scales that FP8 rows have.
template <bool kIsFp4>
using ScalesOf = Scales<kIsFp4 ? 4 : 2>;

// In the receive buffer it follows the scales of the token's groups.
__device__ inline u32* token_scale_in(const ElasticArgs& local, u64 row) {
  return at<u32>(row + scales_offset(local.row_bytes)) + local.num_scales;
}

// Any scales that the caller has given.
template <bool kIsFp4, class FindTargets>
__device__ inline void send_scales(const ExchangeArgs& args, u32 token, FindTargets find_targets) {
  const ElasticArgs& local = args.local;
  const u64 source = local.given[kScales] + u64{token} * (local.num_scales * local.scale_bytes);
  const bool has_scales = local.given[kScales] != 0;
  const ScalesOf<kIsFp4> scales(local, has_scales ? source : 0);
  const bool has_token_scale = kIsFp4 && args.fp4.row_scales != 0;
  const u32 token_scale = has_token_scale ? at<u32>(args.fp4.given_scales)[token] : 0;
  const LaneRows targets = find_targets();
  if (has_token_scale && targets.lanes & lane_bit())
    *token_scale_in(local, targets.address) = token_scale;
  if (has_scales)
    targets.for_each([&](u64 row) { scales.store_at(row + scales_offset(local.row_bytes)); });
}

// A token's ids and weights, for NVLink peers. Returns its `targets_of`.
__device__ inline LaneRows send_slots(const CallContext& context, u32 token, u32 batch) {
  const ElasticArgs& local = context.local;
  const u32* const weights = at<u32>(local.given[kWeights]);
  const u32 first = token * local.topk;
  // Only an ElasticBuffer has weights here, and its K is at most 32.
  const u32 weight = weights != nullptr && lane_id() < local.topk ? weights[first + lane_id()] : 0;
  const Targets targets = targets_of(context, token, batch);
#pragma unroll 1
  for (u32 slot = first + lane_id(); slot < first + local.topk; slot += 32) {
    const u32 expert = id_in(local, slot);
#pragma unroll 1
    for (u32 left = targets.lanes; left != 0; left &= left - 1) {
      const u32 peer = targets.rank_of(context.node, lowest_lane(left));
      SentSlot& sent = slots_from(context, context.node.rank, peer)[slot];
      sent.expert = expert, sent.weight = weight;
    }
  }
  return targets;
}

__device__ inline u32 end_channel(const ExchangeArgs& args, u32 first_chunk) {
  return min((first_chunk + args.work.run) * kChunkChannels, args.hidden);
}

template <class Codec, class FindTargets>
__device__ inline void send_cast(const CallContext& context, u32 token, u32 first_chunk,
                                 FindTargets find_targets) {
  const ExchangeArgs& args = context.args;
  const u32 end = end_channel(args, first_chunk);
  const u32 first = first_chunk * kChunkChannels + lane_id() * kLaneChannels;
  const u64 source = args.local.given[kRows] + 2 * (u64{token} * args.hidden + first);
  uint4 loaded[kChunksInFlight][2] = {};
#pragma unroll
  for (u32 i = 0; i < 2 * kChunksInFlight; ++i) {
    const u32 ahead = i / 2 * kChunkChannels + i % 2 * 8;
    if (first + ahead < end) loaded[i / 2][i % 2] = __ldcs(at<uint4>(source + 2 * ahead));
  }
  const Codec codec{args};
  const LaneRows targets = find_targets();
  // Shifting the registers, in place of unrolling, keeps the code short.
#pragma unroll 1
  for (u32 chunk = first_chunk; chunk * kChunkChannels < end; ++chunk) {
    codec.template send<!kHasFp8>(Channels(loaded[0], args.local.element), targets, chunk);
#pragma unroll
    for (u32 i = 0; i + 1 < kChunksInFlight; ++i) {
      loaded[i][0] = loaded[i + 1][0], loaded[i][1] = loaded[i + 1][1];
    }
  }
}

// It casts in software on any GPU, so that tests on any GPU cover what sm_80 runs.
template <class Codec>
__device__ __noinline__ void send_cast_unaligned(const ExchangeArgs& args, u32 token,
                                                 u32 first_chunk, LaneRows targets) {
  const ElementType element = args.local.element;
  const u64 row = args.local.given[kRows] + token * args.work.token_bytes;
#pragma unroll 1
  for (u32 chunk = first_chunk; chunk * kChunkChannels < end_channel(args, first_chunk); ++chunk) {
    const Channels channels(row, chunk * kChunkChannels + lane_id() * kLaneChannels, args.hidden,
                            element);
    Codec{args}.template send<true>(channels, targets, chunk);
  }
}

}  // namespace deep_ep_fast
