// Before a dispatch: each token's note, and the order in which its sums will be taken.
// A note holds the token's number and its ids, each plus 1, and then any weights.
#pragma once

#include "local.cuh"

namespace deep_ep_fast {

// Each value at the last of its slots, and then -1.
__device__ inline void write_by_last_slot(const i16* values, u32 topk, i32* order) {
  u32 length = 0;
  for (u32 k = 0; k < topk; ++k) {
    bool is_last = values[k] >= 0;
    for (u32 later = k + 1; later < topk; ++later) is_last &= values[later] != values[k];
    if (is_last) order[length++] = values[k];
  }
  for (; length < topk; ++length) order[length] = -1;
}

// Bad ids count as empty here. The plan kernel refuses them.
__device__ inline void describe_slots(const Group& group, const SlotArgs& args) {
  const u32 topk = args.topk, num_slots = args.num_tokens * topk;
  const auto expert_in = [&](u32 slot) -> i32 {
    const i64 id = id_at(args.given[kIds], args.index_bytes, slot);
    return u64(id) < args.experts_per_rank * group.num_ranks ? id : -1;
  };
  if (grid_thread() == 0) scratch_of(args).counted_blocks = 0;
  for (u32 slot = grid_thread(); slot < num_slots; slot += grid_threads()) {
    const i32 expert = expert_in(slot);
    const u32 weight = args.given[kWeights] != 0 ? at<u32>(args.given[kWeights])[slot] : 0;
    u32* const word = note_of(args, slot / topk) + 1 + slot % topk;
    *word = 1 + expert;
    if (args.given[kWeights] != 0) word[topk] = weight;
    at<i32>(args.routes.sent_ids)[slot] = expert;
    set_id(args.summary.topk_idx, args.index_bytes, slot, expert);
  }
  for (u32 token = grid_thread(); token < args.num_tokens; token += grid_threads()) {
    i16 places[kMaxTopk];
    for (u32 k = 0; k < topk; ++k) {
      const i32 expert = expert_in(token * topk + k);
      places[k] = expert < 0 ? -1 : expert / i32(args.experts_per_rank);
    }
    *note_of(args, token) = 1 + token;
    i32* const order = at<i32>(args.routes.orders) + token * topk;
    write_by_last_slot(places, topk, order);
    for (u32 k = 0; k < topk; ++k) {
      if (places[k] >= 0) places[k] = group.atlas != nullptr ? group.atlas->node[places[k]] : 0;
    }
    write_by_last_slot(places, topk, order + num_slots);
  }
}

}  // namespace deep_ep_fast
