// The frame that scatter and gather share: handshake, work, closing barrier.
//
// No block waits for another block of its own grid. Whichever starts first speaks for the rank,
// work is claimed by ticket, and whichever ends last waits for the peers.
#pragma once

#include "stream.cuh"

namespace deep_ep_fast {

constexpr int kMaxMoveThreads = (kMaxWorkerWarps + 1) * 32;

__device__ inline Header move_header(const Node& node, const MoveArgs& args, u64 stamp) {
  const RowRange range(node, args, is_peer_lane(node) ? lane_id() : 0);
  Header header{};
  header.stamp = stamp;
  const bool is_bad = !range.fits(args) || (args.is_by_slot && stamp == 0);
  header.objection = any_lane(is_bad) ? kBadPlan : kNoObjection;
  header.ring_slots = args.ring_slots;
  header.first_row = range.first;
  header.num_rows = range.count;
  header.in_arena = args.in_arena;
  for (int field = 0; field < kNumFields; ++field) header.fields[field] = args.locations[field];
  return header;
}

__device__ inline Verdict open_move(const Handshake& handshake, const MoveArgs& args) {
  const Node& node = handshake.node;
  const u32 arrival = lane_id() == 0 ? draw_ticket(&handshake.control.blocks_started) : 0;
  const u64 stamp = *at<u64>(args.stamp);
  const Header header = move_header(node, args, stamp);
  if (has_failed(node)) return Verdict::kFailed;
  const bool is_first = from_lane(arrival, 0) == 0;
  if (is_first) handshake.publish(header);
  return handshake.await_headers(stamp, is_first);
}

// After this no peer touches our tensors, rings or counters until our next header.
__device__ inline bool close_move(const Handshake& handshake) {
  const Node& node = handshake.node;
  if (has_failed(node)) return false;
  if (is_peer_lane(node)) {
    store_release(&region_of(node, lane_id())->control.closed[node.rank], handshake.epoch);
  }
  const u64* flag = &handshake.control.closed[lane_id()];
  const auto awaited = [&] {
    return ballot(is_peer_lane(node) && load_acquire(flag) != handshake.epoch);
  };
  // A peer that gave up may have reused memory that we were reading, so look again afterwards.
  return handshake.wait(kClosing, awaited) && !has_failed(node);
}

template <Direction kDirection>
__device__ inline void count_move(const Handshake& handshake, const MoveArgs& args) {
  const Node& node = handshake.node;
  count_call(node, args.call);
  if (!is_peer_lane(node)) return;
  const u32 num_rows = kDirection == Direction::kScatter ? handshake.header_of(lane_id()).num_rows
                                                         : RowRange(node, args, lane_id()).count;
  count_bytes_sent(node, num_rows * bytes_of_all_fields(args));
}

// `Operation` has kDirection, `work` for one warp's tokens and `poison` for a failed call's
// results.
template <class Operation>
__device__ inline void move(const Node& node, const MoveArgs& args) {
  extern __shared__ __align__(128) char buffers[];
  __shared__ u64 barriers[kMaxWorkerWarps];
  __shared__ Signaller signaller;
  __shared__ Verdict verdict;
  __shared__ bool is_last_block, has_results;
  const Handshake handshake(node, args.call);
  Control& control = handshake.control;
  const int warp = warp_id(), num_workers = blockDim.x / 32 - 1;

  signaller.init(num_workers);
  if (threadIdx.x < num_workers) barrier_init(shared_address(&barriers[threadIdx.x]));
  if (warp == num_workers) {
    const Verdict outcome = open_move(handshake, args);
    if (lane_id() == 0) verdict = outcome;
  }
  __syncthreads();

  const bool agreed = verdict == Verdict::kAgreed;
  const bool uses_rings =
      agreed && any_lane(is_peer_lane(node) && !handshake.header_of(lane_id()).in_arena);
  if (agreed && warp < num_workers) {
    fence_bulk_global();
    WarpBuffer buffer{buffers + warp * args.buffer_bytes, args.buffer_bytes,
                      shared_address(&barriers[warp]), 0};
    if (args.in_arena || stream_rows<Operation::kDirection>(handshake, args, buffer, signaller)) {
      Operation::work(handshake, args, buffer, signaller);
    }
    await_stores();
    signaller.sign_off();
  } else if (uses_rings) {
    signaller.serve([&](int peer, u32 slot) {
      Control& theirs = region_of(node, peer)->control;
      if (Operation::kDirection == Direction::kScatter) {
        add_relaxed(&theirs.token_progress[node.rank][slot], args.field_bytes[kRows]);
      } else {
        add_relaxed(&theirs.stream_progress[node.rank][slot], 1);
      }
    });
  }
  __syncthreads();

  if (warp == 0) {
    if (lane_id() == 0) {
      fence_system();  // Releases this block's writes to the last block, and through it to peers.
      is_last_block = atomicAdd(&control.blocks_finished, 1) == gridDim.x - 1;
      if (is_last_block) fence_system();
    }
    __syncwarp();
    if (is_last_block) {
      const bool closed = agreed && close_move(handshake);
      if (closed) count_move<Operation::kDirection>(handshake, args);
      handshake.conclude(verdict, closed || !agreed);
      control.stream_ticket[lane_id()] = 0;
      if (lane_id() == 0) {
        control.token_ticket = control.blocks_started = control.blocks_finished = 0;
        control.has_moved_rows = has_results = closed;
      }
    }
  }
  __syncthreads();

  if (!is_last_block) return;
  if (!has_results) return Operation::poison(args);
  for (int i = threadIdx.x; uses_rings && i < node.num_ranks * kMaxRingSlots; i += blockDim.x) {
    control.token_progress[i / kMaxRingSlots][i % kMaxRingSlots] = 0;
    control.stream_progress[i / kMaxRingSlots][i % kMaxRingSlots] = 0;
  }
}

}  // namespace deep_ep_fast
