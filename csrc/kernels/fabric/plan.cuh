// Works out every token's row by prefix sums, and exchanges the counts. One block, in which each
// thread takes one rank's marks for a run of consecutive tokens.
#pragma once

#include "greeting.cuh"
#include "layout.cuh"

namespace deep_ep_fast::fabric {

static_assert(kFabricThreads >= kMaxRanks);

// A greeting's body: the sender's tokens for each rank, then its slots for each of our experts.
// Writes rank_prefix, and reports the counts. Returns whether some rank has too little room.
__device__ inline bool sum_counts(const Net& net, const Greeting& greeting, const PlanArgs& args) {
  const int experts_per_rank = args.num_experts / net.num_ranks;
  bool overflows = false;
  for (int column = threadIdx.x; column < net.num_ranks + experts_per_rank;
       column += kFabricThreads) {
    const bool is_rank = column < net.num_ranks;
    i64 total = 0;
#pragma unroll 8
    for (int source = 0; source < net.num_ranks; ++source) {
      total += __ldcg(at<i32>(greeting.body_of(source)) + column);
      if (is_rank) at<i32>(args.rank_prefix)[source * net.num_ranks + column] = total;
    }
    if (is_rank) {
      const i32 room = __ldcg(&greeting.header_of(column)->fixed_rows);
      overflows = room > 0 && total > room;
      net.fabric.report->arriving_rows[column] = total;
    } else if (args.call.syncs) {
      net.fabric.report->expert_counts[column - net.num_ranks] = total;
    }
  }
  if (args.most_tokens != 0 && warp_id() == kWarps - 1) {
    i32 most = 0;
    net.for_each(net.everyone(),
                 [&](int peer) { most = max(most, __ldcg(&greeting.header_of(peer)->num_rows)); });
    *at<i32>(args.most_tokens) = __reduce_max_sync(kAllLanes, most);
  }
  fence_system();
  return overflows;
}

__device__ inline void plan(const Net& net, const PlanArgs& args) {
  __shared__ i32 counts[kFabricThreads], totals[kMaxRanks];
  __shared__ u32 bad_slot;
  __shared__ Verdict verdict;
  if (threadIdx.x == 0) bad_slot = kNoSlot;
  const bool is_live = !__syncthreads_or(warp_id() == 0 && heed_alarms(net.fabric));

  if (const u32 found = find_bad_slot(args); found != kNoSlot) atomicMin(&bad_slot, found);
  const u32 num_ranks = net.num_ranks, num_runs = kFabricThreads / num_ranks;
  const u32 run = threadIdx.x / num_ranks, rank = threadIdx.x % num_ranks;
  const u32 length = (args.num_tokens + num_runs - 1) / num_runs, begin = run * length;
  const u32 end = run < num_runs ? min(begin + length, u32(args.num_tokens)) : 0;
  const auto is_sent = [&](u32 token) {
    return __ldg(at<char>(args.is_token_in_rank) + token * num_ranks + rank) != 0;
  };
  i32 count = 0;
#pragma unroll 8
  for (u32 token = begin; token < end; ++token) count += is_sent(token);
  counts[threadIdx.x] = count;
  __syncthreads();
  i32 index = 0;
  for (u32 earlier = 0; earlier < min(run, num_runs); ++earlier) {
    index += counts[earlier * num_ranks + rank];
  }
  if (run == num_runs - 1) totals[rank] = index + count;
  __syncthreads();

  Greeting greeting(net, args.call);
  const u32 experts_per_rank = args.num_experts / num_ranks;
  const Header header = plan_header(args, bad_slot);
  const auto write_counts = [&](int peer, u64 body) {
    const i32* theirs = at<i32>(args.slots_per_expert) + peer * experts_per_rank;
    for (u32 i = lane_id(); i < num_ranks + experts_per_rank; i += 32) {
      at<i32>(body)[i] = i < num_ranks ? totals[i] : theirs[i - num_ranks];
    }
  };
  if (is_live) {
    greeting.post(header, 4 * (num_ranks + experts_per_rank), warp_id(), kWarps, write_counts);
  }
  __syncthreads();
  if (warp_id() == 0) {
    const Verdict outcome = is_live ? greeting.exchange(header.stamp) : Verdict::kFailed;
    if (lane_id() == 0) verdict = outcome;
  }
  __syncthreads();
  Verdict outcome = verdict;
  if (__syncthreads_or(outcome == Verdict::kAgreed && sum_counts(net, greeting, args))) {
    outcome = Verdict::kRejected;
  }
  const bool agreed = outcome == Verdict::kAgreed;
  constexpr u64 kNeverZero = 1ull << 61;
  if (threadIdx.x == 0) {
    *at<u64>(args.stamp) = agreed ? 2 * (net.control.step + net.fabric.stamp_salt) | kNeverZero : 0;
  }
  if (warp_id() == 0) greeting.conclude(outcome, outcome == Verdict::kRejected);

  // A failed plan sends nothing anywhere, so it is safe to use after recovery.
#pragma unroll 8
  for (u32 token = begin; token < end; ++token) {
    at<i32>(args.send_index)[token * num_ranks + rank] = agreed && is_sent(token) ? index++ : -1;
  }
  for (u32 i = threadIdx.x; !agreed && i < num_ranks * num_ranks; i += kFabricThreads) {
    at<i32>(args.rank_prefix)[i] = 0;
  }
}

}  // namespace deep_ep_fast::fabric
