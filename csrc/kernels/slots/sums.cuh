// The local steps of an ElasticBuffer's combine.
//
// Expanded rows are first summed into compact ones. Where no node may sum, the rows then go back
// as a dispatch of their own, each to one rank. Its note holds the slot that it stands at, plus 1,
// and then K weights if there are any.
#pragma once

#include "../sum.cuh"
#include "local.cuh"

namespace deep_ep_fast {

template <class Element, class Term>
__device__ inline void sum_terms(const SlotArgs& args, WarpBuffer& buffer, Term term,
                                 const SumTarget& target) {
  if (args.topk > 32) return sum_many<Element>(args.topk, term, target, args.row_bytes);
  sum_rows<Element>(buffer, term(lane_id()), Reuse::kNever, target, args.row_bytes);
}

// `rows` names a given row for each slot. `limit` bounds them.
__device__ inline void sum_by_slot(const SlotArgs& args, WarpBuffer& buffer, const u32* rows,
                                   u32 limit, const SumTarget& target) {
  const auto term = [&](u32 k) -> u64 {
    const u32 row = k < args.topk ? rows[k] : limit;
    return row < limit ? args.given[kRows] + u64{row} * args.row_bytes : 0;
  };
  if (args.element == kBFloat16) return sum_terms<BFloat16>(args, buffer, term, target);
  if (args.element == kFloat16) return sum_terms<Float16>(args, buffer, term, target);
  sum_terms<Float32>(args, buffer, term, target);
}

__device__ inline void sum_expanded(const Group& group, const SlotArgs& args) {
  WarpBuffer buffer = own_buffer(args);
  const u32 num_received = rows_received(group, args);
  for (u32 row = grid_warp(); row < num_received; row += grid_warps()) {
    const u32* places = at<u32>(args.routes.slots) + u64{row} * args.topk;
    for (u32 k = lane_id(); args.results[kWeights] != 0 && k < args.topk; k += 32) {
      at<u32>(args.results[kWeights])[u64{row} * args.topk + k] =
          places[k] < args.num_rows ? at<u32>(args.given[kWeights])[places[k]] : 0;
    }
    sum_by_slot(args, buffer, places, args.num_rows,
                {args.results[kRows] + u64{row} * args.row_bytes, {}});
  }
}

// The scratch is is_token_in_rank for the rows that go back, and starts as zeros.
__device__ inline void address_returns(const Group& group, const SlotArgs& args) {
  const u32 num_received = rows_received(group, args), topk = args.topk;
  const u32* const weights = at<u32>(args.given[kWeights]);
  for (u32 row = grid_thread(); row < num_received; row += grid_threads()) {
    const u32 source = source_of(group, args, row), token = at<u32>(args.routes.tokens)[row];
    const i32* places = at<i32>(args.routes.slots) + u64{row} * topk;
    const auto address = [&](u32 returned, u32 k) {
      at<bool>(args.scratch)[u64{returned} * group.num_ranks + source] = true;
      u32* const note = note_of(args, returned);
      note[0] = 1 + token * topk + k;
      for (u32 i = 0; weights != nullptr && i < topk; ++i) {
        note[1 + i] = !args.returns_each_slot ? weights[u64{row} * topk + i]
                      : i == k                ? weights[returned]
                                              : 0;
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
__device__ inline void index_returns(const Group&, const SlotArgs& args) {
  for (u32 row = grid_thread(); row < args.num_rows; row += grid_threads()) {
    const u32 slot = *note_of(args, row) - 1;
    if (slot < args.num_tokens * args.topk) at<u32>(args.scratch)[slot] = row;
  }
}

__device__ inline void sum_returns(const Group& group, const SlotArgs& args) {
  const u32 weight_bytes = args.results[kWeights] != 0 ? 4 * args.topk : 0;
  if (!have_rows_arrived(group)) {
    poison_sums(args.results[kRows], u64{args.num_tokens} * args.row_bytes);
    return poison_sums(args.results[kWeights], u64{args.num_tokens} * weight_bytes);
  }
  WarpBuffer buffer = own_buffer(args);
  for (u32 token = grid_warp(); token < args.num_tokens; token += grid_warps()) {
    const u32* rows = at<u32>(args.scratch) + token * args.topk;
    const auto weights = [&](u32 k) -> u64 {
      if (k >= args.topk || rows[k] >= args.num_rows) return 0;
      return reinterpret_cast<u64>(note_of(args, rows[k]) + 1);
    };
    sum_units<Float32, u32>(args.topk, weights,
                            {args.results[kWeights] + u64{token} * weight_bytes, {}}, weight_bytes);
    const SumTarget whole{args.results[kRows], {args.biases[0], args.biases[1]}};
    sum_by_slot(args, buffer, rows, args.num_rows, whole + u64{token} * args.row_bytes);
  }
}

}  // namespace deep_ep_fast
