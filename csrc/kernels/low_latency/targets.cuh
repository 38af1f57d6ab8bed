// Sends a token's row to each of its ranks. Its place in their receive slot follows from the source
// rank and the token's number alone, so it can be sent before any counts are known.
#pragma once

#include "parts.cuh"

namespace deep_ep_fast {

// A token's place on each rank that gets it. Lane p has rank p's.
struct Targets : LaneRows {
  __device__ Targets(const CallContext& context, u32 token, bool is_first_piece) {
#pragma unroll 1
    for (u32 k = lane_id(); k < context.shape.topk; k += 32) {
      const i64 id = context.id_in(token * context.shape.topk + k);
      if (context.is_expert(id)) lanes |= 1u << context.owner_of(id);
    }
    lanes = __reduce_or_sync(kAllLanes, lanes) & context.state.live;
    address =
        is_peer_lane(context.node) ? context.staged_row(context.node.rank, lane_id(), token) : 0;
    if (is_first_piece && (lanes & lane_bit())) {
      count_bytes_sent(context.node, context.shape.row_bytes + 4 * context.shape.scale_words);
    }
  }
};

__device__ inline void prefetch_tokens(const ExchangeArgs& args, u64 token_bytes) {
  const u64 offset = u64{blockIdx.x * (kExchangeThreads - 32) + thread_from_back()} * kLineBytes;
  if (offset < args.num_tokens * token_bytes) prefetch_to_l2(args.x + offset);
}

__device__ inline void send_part(const CallContext& context, u32 token, u32 part) {
  const u32 begin = part * context.args.work.part_bytes, bytes = part_length(context.args, part);
  const u64 source = context.args.x + u64{token} * context.shape.row_bytes + begin;
  const bool is_aligned = context.shape.row_bytes % 16 == 0;
  const AlignedPart loaded(source, is_aligned ? bytes : 0);
  const Targets targets(context, token, part == 0);
  if (is_aligned)
    return targets.for_each([&](u64 target) { loaded.store(target + begin, Reuse::kLikely); });
  copy_unaligned(source, targets.lanes & lane_bit() ? targets.address + begin : 0, bytes);
}

}  // namespace deep_ep_fast
