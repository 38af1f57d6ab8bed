// Sends a token's row to each of its ranks, at the place in their inbox that its number gives it.
#pragma once

#include "parts.cuh"

namespace deep_ep_fast {

// A token's place on each rank that gets it. Lane p has rank p's.
struct Targets : LaneRows {
  __device__ Targets(const Step& step, u32 token, bool is_first_piece) {
#pragma unroll 1
    for (u32 k = lane_id(); k < step.shape.topk; k += 32) {
      const i64 id = step.id_in(token * step.shape.topk + k);
      if (step.is_expert(id)) lanes |= 1u << step.owner_of(id);
    }
    lanes = __reduce_or_sync(kAllLanes, lanes) & step.turn.live;
    address = is_peer_lane(step.node) ? step.staged_row(step.node.rank, lane_id(), token) : 0;
    if (is_first_piece && (lanes & lane_bit())) {
      count_bytes_sent(step.node, step.shape.row_bytes + 4 * step.shape.scale_words);
    }
  }
};

__device__ inline void prefetch_tokens(const ExchangeArgs& args, u64 token_bytes) {
  const u64 offset = u64{blockIdx.x * (kExchangeThreads - 32) + thread_from_back()} * kLineBytes;
  if (offset < args.num_tokens * token_bytes) prefetch_to_l2(args.x + offset);
}

__device__ inline void send_part(const Step& step, u32 token, u32 part) {
  const u32 begin = part * step.args.work.part_bytes, bytes = part_length(step.args, part);
  const u64 source = step.args.x + u64{token} * step.shape.row_bytes + begin;
  const bool is_aligned = step.shape.row_bytes % 16 == 0;
  const AlignedPart loaded(source, is_aligned ? bytes : 0);
  const Targets targets(step, token, part == 0);
  if (is_aligned)
    return targets.for_each([&](u64 target) { loaded.store(target + begin, Reuse::kLikely); });
  copy_unaligned(source, targets.lanes & lane_bit() ? targets.address + begin : 0, bytes);
}

}  // namespace deep_ep_fast
