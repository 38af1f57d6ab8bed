// The steps that scatter and gather share.
//
//   1. Handshake. The first block to start sends our header, and every block waits for all headers.
//      A peer's header shows that its tensors and rings are ready for this call.
//   2. Work. Warps claim tokens and ring slots by ticket. One warp a block sends ring signals.
//   3. Closing barrier. The last block to finish sets our `closed` flag on each peer, and waits for
//      theirs. Then all rows have arrived, and our tensors, rings and counters may be reused.
//
// No block waits for another block of its own grid, so one resident block is enough for progress.
#pragma once

#include "stream.cuh"

namespace deep_ep_fast {

constexpr int kMaxMoveThreads = (kMaxWorkerWarps + 1) * 32;

__device__ inline Status open_move(const Handshake& handshake, const MoveArgs& args) {
  const Node& node = handshake.node;
  const u32 arrival = lane_id() == 0 ? draw_ticket(&handshake.control.blocks_started) : 0;
  const auto ranges = PerRank<RowRange>::of(
      [&](int peer) { return RowRange(node, args.rank_prefix, peer < node.num_ranks ? peer : 0); });
  Header header{};
  header.plan_id = *at<u64>(args.plan_id);
  const bool is_bad =
      all_ranks(node).where([&](int peer) { return !ranges[peer].fits(args.num_rows); }).any() ||
      (args.in_topk_order && header.plan_id == 0);
  header.error_code = is_bad ? kBadPlan : kNoError;
  header.ring_slots = args.ring_slots;
  header.in_arena = args.in_arena, header.num_expanded = args.num_expanded;
  for (int field = 0; field < kNumFields; ++field) header.fields[field] = args.locations[field];
  if (has_failed(node)) return Status::kFailed;
  const bool is_first = from_lane(arrival, 0) == 0;
  const auto add_rows = [&](int peer, Header& theirs) {
    theirs.first_row = ranges[peer].first, theirs.num_rows = ranges[peer].count;
  };
  if (is_first) handshake.publish(header, 0, add_rows);
  return handshake.await_headers(header.plan_id, is_first);
}

// After this no peer touches our tensors, rings or counters until our next header.
__device__ inline bool close_move(const Handshake& handshake) {
  const Node& node = handshake.node;
  if (has_failed(node)) return false;
  u64* const closed = handshake.control.closed;
  handshake.members.for_each(
      [&](int peer) { store_release(on_peer(node, peer, closed + node.rank), handshake.epoch); });
  const auto awaited = [&] {
    return handshake.members.where(
        [&](int peer) { return load_acquire(closed + peer) != handshake.epoch; });
  };
  if (await_peers(handshake, kClosing, awaited)) return !has_failed(node);
  // A peer may still be reading our tensors, which can be reused once this kernel ends. Our failure
  // does not reach it if either has masked the other, so we take back the flag that it reads last.
  handshake.members.for_each(
      [&](int peer) { store_relaxed(on_peer(node, peer, closed + node.rank), u64{0}); });
  fence_system();
  return false;
}

template <Direction kDirection>
__device__ inline void count_move(const Handshake& handshake, const MoveArgs& args) {
  const Node& node = handshake.node;
  count_call(node, args.call);
  handshake.members.for_each([&](int peer) {
    const u32 num_rows = kDirection == Direction::kScatter
                             ? handshake.header_of(peer).num_rows
                             : RowRange(node, args.rank_prefix, peer).count;
    count_bytes_sent(node, peer, num_rows * bytes_of_all_fields(args));
  });
}

// `Operation` has kDirection, `work` for one warp's tokens, `stream` for a ring slot's rows, and
// `poison` for failed results.
template <class Operation>
__device__ inline void move(const Node& node, const MoveArgs& args) {
  __shared__ Signaller signaller;
  __shared__ Status status;
  if (args.may_be_decoded && was_decoded(node.region->control.outcome)) return;
  const Handshake handshake(node, args.call);
  Control& control = handshake.control;
  const int warp = warp_id(), num_workers = blockDim.x / 32 - 1;

  signaller.init(num_workers);
  if (warp == num_workers) {
    const Status outcome = open_move(handshake, args);
    if (lane_id() == 0) status = outcome;
  }
  WarpBuffer buffer = own_buffer(args.buffer_bytes);  // Its barrier passes the status on.

  const bool agreed = status == Status::kAgreed;
  const bool uses_rings =
      agreed &&
      handshake.members.where([&](int peer) { return !handshake.header_of(peer).in_arena; }).any();
  if (agreed && warp < num_workers) {
    fence_bulk_global();
    if (args.in_arena || stream_rows<Operation>(handshake, args, buffer, signaller)) {
      Operation::work(handshake, args, buffer, signaller);
    }
    await_stores();
    signaller.worker_done();
  } else if (uses_rings) {
    signaller.serve([&](int peer, u32 ring_slot) {
      Control& theirs = region_of(node, peer)->control;
      if (Operation::kDirection == Direction::kScatter) {
        add_progress(node, theirs, peer, &RingProgress::token_bytes, ring_slot,
                     args.field_bytes[kRows]);
      } else {
        add_progress(node, theirs, peer, &RingProgress::stream_laps, ring_slot, 1);
      }
    });
  }

  // The last block's `closed` flags pass all blocks' writes to the peers.
  if (!is_last_block<fence_system>(&control.blocks_finished)) return;
  const bool closed = warp == 0 && agreed && close_move(handshake);
  if (warp == 0) {
    if (closed) count_move<Operation::kDirection>(handshake, args);
    handshake.conclude(status, closed || !agreed);
    handshake.members.for_each([&](int peer) { control.stream_ticket[peer] = 0; });
    control.token_ticket = control.blocks_started = 0;
    control.outcome = closed ? kMoved : kNotMoved;
  }
  if (!__syncthreads_or(closed)) return Operation::poison(args);
  for (int i = threadIdx.x; uses_rings && i < node.num_ranks * kMaxRingSlots; i += blockDim.x) {
    control.rings.clear(i / kMaxRingSlots, i % kMaxRingSlots);
    if (!kPeerAtomics) control.own_rings.clear(i / kMaxRingSlots, i % kMaxRingSlots);
  }
}

}  // namespace deep_ep_fast
