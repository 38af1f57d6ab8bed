// Exchanges a dispatch's counts. planner.cuh has the passes before and after this.
//
// One block sends the counts as the body of a handshake: its tokens for each rank, and then its
// top-k slots for each expert. It waits for all headers, and sums the counts that came with them.
// The host gets the sums before any index is written, so that it can allocate the results
// meanwhile.
#pragma once

#include "../sync/handshake.cuh"
#include "planner.cuh"
#include "routing_map.cuh"

namespace deep_ep_fast {

static_assert(kElasticThreads >= kMaxRanks);

// A rank gets the counts of its own experts. To place its rows on other ranks, it needs them all.
__device__ inline bool sends_all_counts(const ElasticArgs& args) {
  return !kHasNetwork && args.is_expanded;
}

// Returns the bytes of a body.
__device__ inline u32 write_counts(const Handshake& handshake, const ElasticArgs& args,
                                   const Planner& planner) {
  const u32 num_ranks = handshake.node.num_ranks, num_local = args.experts_per_rank;
  const u32 size = num_ranks + num_local * (sends_all_counts(args) ? num_ranks : 1);
  for (u32 peer = warp_id(); peer < num_ranks; peer += blockDim.x / 32) {
    i32* const body = handshake.body_for<i32>(peer);
    const u32 first = sends_all_counts(args) ? 0 : peer * num_local;
    for (u32 i = lane_id(); i < size; i += 32) {
      body[i] = i < num_ranks ? planner.tokens_for(i) : planner.slots_for(first + i - num_ranks);
    }
  }
  return 4 * size;
}

// `expert` is an index into the counts that were sent.
__device__ inline i32 slots_from(const Handshake& handshake, u32 source, u32 expert) {
  return __ldcg(handshake.body_of<i32>(source) + handshake.node.num_ranks + expert);
}

__device__ inline u32 first_own_count(const Node& node, const ElasticArgs& args) {
  return sends_all_counts(args) ? node.rank * args.experts_per_rank : 0;
}

// By a whole block: writes rank_prefix, and reports the counts. Returns whether the thread's rank
// has too little room.
__device__ inline bool sum_counts(const Handshake& handshake, const ElasticArgs& args) {
  const Node& node = handshake.node;
  bool overflows = false;
  if (const u32 rank = threadIdx.x; rank < node.num_ranks) {
    i32 arriving = 0;
#pragma unroll 8
    for (int source = 0; source < node.num_ranks; ++source) {
      arriving += __ldcg(handshake.body_of<i32>(source) + rank);
      at<i32>(args.routes.rank_prefix)[source * node.num_ranks + rank] = arriving;
    }
    const i32 room = handshake.header_of(rank).fixed_rows;
    overflows = room > 0 && arriving > room;
    node.report->arriving_rows[rank] = arriving;
  }
  if (warp_id() == 1) {
    i32 most = 0;
    handshake.members.for_each(
        [&](int peer) { most = max(most, handshake.header_of(peer).num_rows); });
    *at<i32>(args.tables.most_tokens) = __reduce_max_sync(kAllLanes, most);
  }
  const u32 num_reported = handshake.call.syncs ? args.experts_per_rank : 0;
  for (u32 i = blockDim.x - 1 - threadIdx.x; i < num_reported; i += blockDim.x) {
    i64 slots = 0;
#pragma unroll 8
    for (int source = 0; source < node.num_ranks; ++source) {
      slots += slots_from(handshake, source, first_own_count(node, args) + i);
    }
    node.report->expert_counts[i] = slots;
  }
  return overflows;
}

// Where this rank's rows begin in each expert's group, as that expert's rank works it out too.
__device__ inline void write_sent_first_rows(const Handshake& handshake, const ElasticArgs& args) {
  const Node& node = handshake.node;
  const u32 num_local = args.experts_per_rank, num_experts = num_local * node.num_ranks;
  u32 *const totals = reinterpret_cast<u32*>(shared_memory), *const starts = totals + num_experts;
  u32* const first_rows = at<u32>(args.tables.sent_first_rows);
  for (u32 expert = threadIdx.x; expert < num_experts; expert += blockDim.x) {
    const auto slots = [&](u32 source) { return slots_from(handshake, source, expert); };
    totals[expert] = add_up<8>(node.num_ranks, slots, [&](u32 source, u32 before) {
      if (source == node.rank) first_rows[expert] = before;
    });
  }
  __syncthreads();
  for (u32 rank = warp_id(); rank < node.num_ranks; rank += blockDim.x / 32) {
    find_starts(num_local, handshake.header_of(rank).alignment, totals + rank * num_local,
                starts + rank * num_local);
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < num_experts; i += blockDim.x) first_rows[i] += starts[i];
}

__device__ inline void exchange_counts(const Node& node, const PlanArgs& args,
                                       const Planner& planner) {
  const ElasticArgs& local = args.local;
  const Handshake handshake(node, args.call);
  const bool is_live = !__syncthreads_or(warp_id() == 0 && has_failed(node));
  const u32 body_bytes = is_live ? write_counts(handshake, local, planner) : 0;
  __syncthreads();

  Status status = Status::kFailed;
  if (warp_id() == 0 && is_live) {
    const Header header = planner.header();
    handshake.publish(header, body_bytes);
    status = handshake.await_headers(header.plan_id);
  }
  // The first barrier extends the first warp's acquire of the counts to the block. No peer
  // overwrites them before our next kernel has sent its header. The second puts the block's writes
  // to the report before the release that tells the host to read it.
  bool is_agreed = __syncthreads_or(status == Status::kAgreed);
  if (is_agreed && __syncthreads_or(sum_counts(handshake, local))) {
    is_agreed = false, status = Status::kRejected;
  }
  if (warp_id() == 0) {
    handshake.conclude(status, status == Status::kRejected);
    constexpr u64 kNeverZero = 1ull << 62;
    *at<u64>(local.routes.plan_id) = is_agreed ? handshake.epoch | kNeverZero : 0;
  }
  if (!is_agreed || !routes_by_ids(args.local)) return;
  write_own_tables(local, node.num_ranks, [&](u32 source, u32 expert) {
    return slots_from(handshake, source, first_own_count(node, local) + expert);
  });
  if (!kHasNetwork && local.routes.send_rows != 0) write_sent_first_rows(handshake, local);
}

__device__ inline void plan(const Node& node, const PlanArgs& args) {
  if (args.reads_maps) return read_routing_maps(args.local);
  if (args.local.may_be_decoded && was_decoded(node.region->control.outcome)) return;
  const Group group{nullptr, kHasNetwork ? &topology_of(node) : nullptr, node.rank, node.num_ranks};
  if (args.counts) {
    const Planner planner(args, group);
    if (planner.count(&node.region->control.blocks_finished)) exchange_counts(node, args, planner);
  }
  __syncthreads();
  if (args.places) Planner(args, group).place();
}

}  // namespace deep_ep_fast
