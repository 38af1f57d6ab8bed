// The local kernels of a combine in which ranks or nodes may not form partial sums, or whose biases
// come later. The rows then go back as a dispatch of their own, each to its token's rank, where
// `sum_returns` adds them up. The token metadata of such a row is 1 + its top-k slot, and then K
// weights if there are any.
#pragma once

#include "reduce.cuh"

namespace deep_ep_fast {

// The scratch is is_token_in_rank for the rows that go back, and starts as zeros.
__device__ inline void address_returns(const Group& group, const ElasticArgs& args) {
  const u32 num_received = rows_received(group, args), topk = args.topk;
  const u32* const weights = at<u32>(args.given[kWeights]);
  for (u32 row = grid_thread(); row < num_received; row += grid_threads()) {
    const u32 source = source_of(group, args, row), token = at<u32>(args.routes.tokens)[row];
    const i32* places = at<i32>(args.routes.slots) + u64{row} * topk;
    const auto address = [&](u32 returned, u32 k) {
      at<bool>(args.scratch)[u64{returned} * group.num_ranks + source] = true;
      u32* const meta = token_meta_of(args, returned);
      meta[0] = 1 + token * topk + k;
      for (u32 i = 0; weights != nullptr && i < topk; ++i) {
        const bool is_returned = args.returns_each_slot ? i == k : places[i] >= 0;
        const u64 index = args.returns_each_slot ? returned : u64{row} * topk + i;
        meta[1 + i] = is_returned ? weights[index] : 0;
      }
    };
    i32 last = -1;
    for (u32 k = 0; k < topk; ++k) {
      if (places[k] >= 0) last = k;
      if (args.returns_each_slot && u32(places[k]) < args.num_rows) address(places[k], k);
    }
    if (!args.returns_each_slot && last >= 0) address(row, last);
  }
}

// The scratch gets the returned row of each slot, and starts as -1. There are `num_rows`.
__device__ inline void index_returns(const Group&, const ElasticArgs& args) {
  for (u32 row = grid_thread(); row < args.num_rows; row += grid_threads()) {
    const u32 slot = *token_meta_of(args, row) - 1;
    if (slot < args.num_tokens * args.topk) at<u32>(args.scratch)[slot] = row;
  }
}

// Replaces a token's rows from each node by their sum, in the place of the last, as if that node
// had added them up before it sent them.
__device__ inline void sum_nodes(const Group& group, const ElasticArgs& args) {
  if (!have_rows_arrived(group)) return;
  for (u32 token = grid_warp(); token < args.num_tokens; token += grid_warps()) {
    u32* const rows = at<u32>(args.scratch) + token * args.topk;
    const u32* const experts = at<u32>(args.routes.sent_ids) + token * args.topk;
    const auto node_of = [&](u32 k) -> i32 {
      if (k >= args.topk || rows[k] >= args.num_rows) return -1;
      return group.topology->node[args.by_experts_per_rank.quotient(experts[k])];
    };
    for (u32 last = args.topk; last-- > 0;) {
      const i32 node = node_of(last);
      if (node < 0) continue;
      const auto term = [&](u32 k) { return node_of(k) == node ? term_of(args, rows, k) : 0; };
      const auto weights = [&](u32 k) {
        return node_of(k) == node ? reinterpret_cast<u64>(token_meta_of(args, rows[k]) + 1) : 0;
      };
      sum_units<Float32, u32>(last + 1, weights, {weights(last), {}, Reuse::kLikely},
                              4 * (args.token_meta_words - 1));
      with_element(args.element, [&](auto element) {
        sum_many<decltype(element)>(last + 1, term, {term(last), {}, Reuse::kLikely},
                                    args.row_bytes);
      });
      __syncwarp();  // Lanes read entries of `rows` that other lanes clear.
      for (u32 k = lane_id(); k < last; k += 32) {
        if (node_of(k) == node) rows[k] = kNoSlot;
      }
      __syncwarp();
    }
  }
}

__device__ inline void sum_returns(const Group& group, const ElasticArgs& args) {
  const u32 weight_bytes = args.results[kWeights] != 0 ? 4 * args.topk : 0;
  if (!have_rows_arrived(group)) {
    poison_sums(args.results[kRows], u64{args.num_tokens} * args.row_bytes);
    return poison_sums(args.results[kWeights], u64{args.num_tokens} * weight_bytes);
  }
  WarpBuffer buffer = own_buffer(args.buffer_bytes);
  for (u32 token = grid_warp(); token < args.num_tokens; token += grid_warps()) {
    const u32* rows = at<u32>(args.scratch) + token * args.topk;
    const auto weights = [&](u32 k) -> u64 {
      if (k >= args.topk || rows[k] >= args.num_rows) return 0;
      return reinterpret_cast<u64>(token_meta_of(args, rows[k]) + 1);
    };
    sum_units<Float32, u32>(args.topk, weights,
                            {args.results[kWeights] + u64{token} * weight_bytes, {}}, weight_bytes);
    const SumTarget whole{args.results[kRows], {args.biases[0], args.biases[1]}};
    const SumTarget target = whole + u64{token} * args.row_bytes;
    const auto term = [&](u32 k) { return term_of(args, rows, k); };
    with_element(args.element, [&](auto element) {
      using Element = decltype(element);
      if (args.topk > 32) return sum_many<Element>(args.topk, term, target, args.row_bytes);
      sum_rows<Element>(buffer, term(lane_id()), Reuse::kNever, target, args.row_bytes);
    });
  }
}

}  // namespace deep_ep_fast
