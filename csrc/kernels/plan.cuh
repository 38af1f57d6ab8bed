// Works out every token's row by prefix sums, and exchanges the counts. One block, in which each
// warp takes a run of consecutive tokens. The host gets its answer before the indices are written,
// so that it allocates the results meanwhile.
#pragma once

#include "handshake.cuh"
#include "objections.cuh"

namespace deep_ep_fast {

constexpr int kPlanWarps = kCountingThreads / 32;

// Walks this warp's tokens. `count` starts and ends as lane p's running count for rank p, and
// `visit(position, index)` gets each entry of send_index.
template <class Visit>
__device__ inline i32 walk_tokens(const Node& node, const PlanArgs& args, i32 count, Visit visit) {
  const int run = (args.num_tokens + kCountingThreads - 1) / kCountingThreads * 32;
  const int begin = warp_id() * run, end = min(begin + run, args.num_tokens);
  for (int first = begin; first < end; first += 32) {
    const int token = first + lane_id();
    u32 ranks = 0;
#pragma unroll 8
    for (int rank = 0; rank < (token < end ? node.num_ranks : 0); ++rank) {
      const char* marks = at<char>(args.is_token_in_rank) + token * node.num_ranks;
      ranks |= u32{__ldg(marks + rank) != 0} << rank;
    }
    for (int rank = 0; rank < node.num_ranks; ++rank) {
      const bool is_sent = ranks >> rank & 1;
      const u32 senders = ballot(is_sent);
      const i32 index = from_lane(count, rank) + lanes_below(senders);
      if (token < end) visit(token * node.num_ranks + rank, is_sent ? index : -1);
      if (lane_id() == rank) count += __popc(senders);
    }
  }
  return count;
}

// Writes rank_prefix, checks that every rank has room, and reports the counts. One warp.
__device__ inline Verdict sum_counts(const Handshake& handshake, const PlanArgs& args) {
  const Node& node = handshake.node;
  const Control& control = handshake.control;
  bool overflows = false;
  if (is_peer_lane(node)) {
    i32 arriving = 0;
#pragma unroll 8
    for (int source = 0; source < node.num_ranks; ++source) {
      arriving += control.rank_counts[handshake.parity()][source][lane_id()];
      at<i32>(args.rank_prefix)[source * node.num_ranks + lane_id()] = arriving;
    }
    const i32 room = handshake.header_of(lane_id()).fixed_rows;
    overflows = room > 0 && arriving > room;
    node.report->arriving_rows[lane_id()] = arriving;
  }
  if (args.most_tokens != 0) {
    const i32 theirs = is_peer_lane(node) ? handshake.header_of(lane_id()).num_rows : 0;
    *at<i32>(args.most_tokens) = __reduce_max_sync(kAllLanes, theirs);
  }
  const int experts_per_rank = args.num_experts / node.num_ranks;
  for (int expert = lane_id(); args.call.syncs && expert < experts_per_rank; expert += 32) {
    i64 slots = 0;
#pragma unroll 8
    for (int source = 0; source < node.num_ranks; ++source) {
      slots += control.expert_counts[handshake.parity()][source * experts_per_rank + expert];
    }
    node.report->expert_counts[expert] = slots;
  }
  return any_lane(overflows) ? Verdict::kRejected : Verdict::kAgreed;
}

__device__ inline void plan(const Node& node, const PlanArgs& args) {
  __shared__ i32 warp_counts[kPlanWarps][kMaxPeers];
  __shared__ u32 bad_slot;
  __shared__ Verdict verdict;
  const Handshake handshake(node, args.call);
  const int warp = warp_id(), lane = lane_id();
  if (threadIdx.x == 0) bad_slot = kNoSlot;
  const bool is_live = !__syncthreads_or(has_failed(node));

  const int experts_per_rank = args.num_experts / node.num_ranks;
  for (int expert = threadIdx.x; is_live && expert < args.num_experts; expert += blockDim.x) {
    Control& owner = region_of(node, expert / experts_per_rank)->control;
    const int position = node.rank * experts_per_rank + expert % experts_per_rank;
    owner.expert_counts[handshake.parity()][position] = at<i32>(args.slots_per_expert)[expert];
  }
  if (const u32 found = find_bad_slot(args); found != kNoSlot) atomicMin(&bad_slot, found);
  warp_counts[warp][lane] = walk_tokens(node, args, 0, [](int, i32) {});
  __syncthreads();

  i32 before = 0, total = 0;
  for (int other = 0; other < kPlanWarps; ++other) {
    if (other == warp) before = total;
    total += warp_counts[other][lane];
  }
  if (is_live && warp < node.num_ranks) {
    region_of(node, warp)->control.rank_counts[handshake.parity()][node.rank][lane] = total;
  }
  __syncthreads();

  if (warp == 0) {
    Verdict outcome = Verdict::kFailed;
    if (is_live) {
      const Header header = plan_header(args, bad_slot);
      handshake.publish(header);
      outcome = handshake.await_headers(header.stamp);
    }
    if (outcome == Verdict::kAgreed) outcome = sum_counts(handshake, args);
    handshake.conclude(outcome, outcome == Verdict::kRejected);
    if (lane == 0) verdict = outcome;
  }
  __syncthreads();

  // A failed plan sends nothing anywhere, so it is safe to use after recovery.
  const bool agreed = verdict == Verdict::kAgreed;
  walk_tokens(node, args, before, [&](int position, i32 index) {
    at<i32>(args.send_index)[position] = agreed ? index : -1;
  });
  if (!agreed && threadIdx.x < node.num_ranks * node.num_ranks) {
    at<i32>(args.rank_prefix)[threadIdx.x] = 0;
  }
  constexpr u64 kNeverZero = 1ull << 62;  // Not even when the epoch wraps.
  if (threadIdx.x == 0) *at<u64>(args.stamp) = agreed ? handshake.epoch | kNeverZero : 0;
}

}  // namespace deep_ep_fast
