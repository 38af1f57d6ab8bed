// The three kernels of a scatter or a gather between nodes. `open_move` is the handshake, after
// which the staging is free for this call. `move` moves the rows. `close_move` pads the results, or
// marks them as bad after a failure, and updates the counters.
//
// The work is cut into rounds. In each, every stage handles one chunk for each of its links, and
// later stages lag behind. Warps claim these items by ticket, in an order that is the same on all
// ranks, and an item waits only for earlier ones. So one resident block is enough.
#pragma once

#include "chunk.cuh"

namespace deep_ep_fast {

// By one warp. A peer's header shows that its earlier kernels have ended, and so that it has
// received all that we have put from our send buffers.
__device__ inline void open_move(const Node& node, const RdmaMoveArgs& given) {
  const MoveArgs& args = given.move;
  ChunkFlags& flags = flags_of(node);
  const Handshake handshake(node, args.call);
  const auto misfits = [&](int peer) {
    return !RowRange(node, args.rank_prefix, peer).fits(args.num_rows);
  };
  Header header{};
  header.plan_id = *at<u64>(args.plan_id);
  const bool is_bad =
      all_ranks(node).where(misfits).any() || (args.in_topk_order && header.plan_id == 0);
  header.error_code = is_bad ? kBadPlan : kNoError;
  header.num_rows = args.num_tokens, header.step = flags.step + 1;
  Status status = Status::kFailed;
  if (!has_failed(node)) {
    handshake.publish(header);
    status = handshake.await_headers(header.plan_id);
  }
  if (status == Status::kAgreed) {
    u32 most_tokens = 0;
    u64 step = 0;
    handshake.members.for_each([&](int peer) {
      most_tokens = max(most_tokens, flags.num_tokens[peer] = handshake.header_of(peer).num_rows);
      step = max(step, handshake.header_of(peer).step);
    });
    flags.most_tokens = __reduce_max_sync(kAllLanes, most_tokens);
    atomicMax(&flags.step, step);
  }
  flags.is_agreed = status == Status::kAgreed, flags.ticket = 0;
  handshake.conclude(status, status == Status::kRejected);
}

// `Operation` has kStages, `items(node, stage)`, and `run(chunk, stage, link, buffer)`.
template <class Operation>
__device__ inline void move(const Node& node, const RdmaMoveArgs& given) {
  WarpBuffer buffer = own_buffer(given.move.buffer_bytes);
  if (!flags_of(node).is_agreed) return;

  const u32* lags = given.chunks.lags;
  const u32 num_chunks =
      (flags_of(node).most_tokens + given.chunks.tokens - 1) / given.chunks.tokens;
  const u32 num_rounds = num_chunks == 0 ? 0 : num_chunks + lags[Operation::kStages - 1];
  u32 per_round = 0;
  for (int stage = 0; stage < Operation::kStages; ++stage)
    per_round += Operation::items(node, stage);
  const u64 step = flags_of(node).step;
  for (;;) {
    const u32 ticket = from_lane(lane_id() == 0 ? draw_ticket(&flags_of(node).ticket) : 0, 0);
    const u32 round = ticket / per_round;
    if (round >= num_rounds) break;
    u32 link = ticket % per_round, stage = 0;
    for (; link >= Operation::items(node, stage); ++stage) link -= Operation::items(node, stage);
    const u32 number = round - lags[stage];
    if (number >= num_chunks) continue;
    const Chunk chunk(node, given, step, number, round * Operation::kStages + stage);
    if (!Operation::run(chunk, stage, link, buffer)) break;
  }
  await_stores();
}

__device__ inline void close_move(const Node& node, const RdmaMoveArgs& given) {
  const MoveArgs& args = given.move;
  // Only this rank's kernels set its failure word, so all blocks find the same.
  const bool has_results =
      flags_of(node).is_agreed && kind_of(node.region->control.failure) == kHealthy;
  if (!given.is_gather) {
    const RowRange last(node, args.rank_prefix, node.num_ranks - 1);
    fill_empty_rows(args, has_results ? last.first + last.count : 0,
                    blockIdx.x * kRdmaThreads + threadIdx.x, gridDim.x * kRdmaThreads);
  } else if (!has_results) {
    poison_sums(args.tokens[kRows], u64(args.num_tokens) * args.field_bytes[kRows]);
    poison_sums(args.tokens[kWeights], u64(args.num_tokens) * args.field_bytes[kWeights]);
  }
  if (blockIdx.x != 0 || warp_id() != 0) return;
  if (lane_id() == 0) node.region->control.outcome = has_results ? kMoved : kNotMoved;
  if (!has_results) return report_failure(node, args.call);

  const u64 token_bytes = bytes_of_all_fields(args);
  all_ranks(node).for_each([&](int peer) {
    const i32* ours = at<i32>(args.rank_prefix) + node.rank * node.num_ranks + peer;
    const u32 sent = *ours - (node.rank == 0 ? 0 : ours[-node.num_ranks]);
    count_bytes_sent(
        node, peer,
        token_bytes * (given.is_gather ? RowRange(node, args.rank_prefix, peer).count : sent));
  });
  count_call(node, args.call);
  record_progress(node, args.call, epoch_of_move(node), kFinishedFlag);
}

}  // namespace deep_ep_fast
