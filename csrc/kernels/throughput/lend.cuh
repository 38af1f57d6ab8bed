// Plans which experts go into spare slots, and sends top-k slots to those copies. It is local, and
// waits for nobody. Each block makes the whole plan for itself, and then takes a run of the ids.
#pragma once

#include "../../balance.h"
#include "local.cuh"

namespace deep_ep_fast {

class Lender {
 public:
  __device__ Lender(const Group& group, const BalanceArgs& args, BalanceTables& tables)
      : group_(group), args_(args), tables_(tables) {}

  __device__ void run() const {
    add_up_counts();
    bool lends = false;
    if (threadIdx.x < args_.num_nodes) lends = plan_node(threadIdx.x);
    lends = __syncthreads_or(lends);
    const u32 num_slots = blockIdx.x == 0 ? group_.num_ranks * args_.num_spares : 0;
    for (u32 i = threadIdx.x; i < num_slots; i += kElasticThreads) {
      at<i32>(args_.mapping)[i] = tables_.experts[i];
    }

    const Run run(args_.num_ids);
    for (u32 i = threadIdx.x; lends && i < run.begin; i += kElasticThreads) {
      if (const i64 id = id_at(i); is_expert(id)) atomicAdd(&tables_.earlier[id], 1);
    }
    __syncthreads();
    for (u32 first = run.begin; first < run.end; first += kElasticThreads) {
      const u32 i = first + threadIdx.x;
      const i64 id = i < run.end ? id_at(i) : -1;
      const u32 row = lends ? number_row(is_expert(id) ? i32(id) : -1) : 0;
      if (i < run.end) at<i64>(args_.result)[i] = is_expert(id) ? group_for(id, row) : refused(id);
    }
  }

 private:
  __device__ i64 id_at(u32 i) const {
    return args_.index_bytes == 8 ? __ldg(at<i64>(args_.given) + i)
                                  : __ldg(at<i32>(args_.given) + i);
  }
  __device__ bool is_expert(i64 id) const { return u64(id) < args_.num_experts; }

  // An id that the dispatch will report. The reference's validation.py reads it by these numbers.
  static __device__ i64 refused(i64 id) {
    constexpr i64 kPastTheExperts = -0x60000000, kShiftedIds = 1 << 24;
    return u64(id) < kShiftedIds ? id + kPastTheExperts : id;
  }

  __device__ u32 first_expert(u32 rank) const {
    return min(rank * args_.experts_per_rank, args_.num_experts);
  }
  __device__ u32 home_of(u32 expert) const {
    return expert + expert / args_.experts_per_rank * args_.num_spares;
  }
  __device__ u32 spare_group(u32 rank, u32 slot) const {
    const u32 num_own = first_expert(rank + 1) - first_expert(rank);
    return rank * (args_.experts_per_rank + args_.num_spares) + num_own + slot;
  }

  // A node's ranks are the members from its `first_member` to the next node's.
  __device__ u32 first_member(u32 node) const {
    return group_.topology ? group_.topology->first_member[node] : node * group_.num_ranks;
  }
  __device__ u32 member(u32 index) const {
    return group_.topology ? group_.topology->members[index] : index;
  }

  __device__ void add_up_counts() const {
    const u32 num_ranks = group_.num_ranks, pitch = num_ranks * args_.experts_per_rank;
    for (u32 expert = threadIdx.x; expert < args_.num_experts; expert += kElasticThreads) {
      tables_.rows[home_of(expert)] = add_up<8>(
          num_ranks, [&](u32 rank) { return __ldg(at<u32>(args_.counts) + rank * pitch + expert); },
          [&](u32 rank, u32 before) {
            if (rank == group_.rank) tables_.earlier[expert] = before;
          });
    }
    for (u32 i = threadIdx.x; i < num_ranks * args_.num_spares; i += kElasticThreads) {
      tables_.experts[i] = -1;
    }
    __syncthreads();
    if (const u32 rank = threadIdx.x; rank < num_ranks) {
      i64 load = 0;
      for (u32 expert = first_expert(rank); expert < first_expert(rank + 1); ++expert) {
        load += tables_.rows[home_of(expert)];
      }
      tables_.loads[rank] = load, tables_.used[rank] = 0;
    }
    __syncthreads();
  }

  // By one thread. Each round takes a slot, so it ends whatever a failed call has left as counts.
  __device__ bool plan_node(u32 node) const {
    const u32 begin = first_member(node), end = first_member(node + 1);
    i64* const loads = tables_.loads;
    u64 total = 0;
    for (u32 i = begin; i < end; ++i) total += loads[member(i)];
    const i64 mean = (total + end - begin - 1) / (end - begin);
    for (bool lends = false;; lends = true) {
      i32 busy = member(begin), idle = -1;
      for (u32 i = begin; i < end; ++i) {
        const u32 rank = member(i);
        if (loads[rank] > loads[busy]) busy = rank;
        const bool has_slot = tables_.used[rank] < args_.num_spares;
        if (has_slot && loads[rank] < (idle < 0 ? mean : loads[idle])) idle = rank;
      }
      if (idle < 0 || loads[busy] <= mean + mean / 32) return lends;

      u32 hot = first_expert(busy);
      for (u32 expert = hot; expert < first_expert(busy + 1); ++expert) {
        if (tables_.rows[home_of(expert)] > tables_.rows[home_of(hot)]) hot = expert;
      }
      u32& kept = tables_.rows[home_of(hot)];
      const u32 rows = min(i64{kept}, min(loads[busy] - mean, mean - loads[idle]));
      const u32 slot = tables_.used[idle]++;
      tables_.experts[idle * args_.num_spares + slot] = hot;
      tables_.rows[spare_group(idle, slot)] = rows;
      kept -= rows, loads[busy] -= rows, loads[idle] += rows;
    }
  }

  // By the whole block: each thread's index among all rows of its expert. The warps take turns.
  __device__ u32 number_row(i32 expert) const {
    const u32 alike = __match_any_sync(kAllLanes, expert), warp = warp_id();
    u32 row = 0;
#pragma unroll 1
    for (u32 turn = 0; turn < kElasticWarps; ++turn) {
      if (turn == warp) {
        if (expert >= 0) row = tables_.earlier[expert] + lanes_below(alike);
        __syncwarp();
        if (expert >= 0 && lanes_below(alike) == 0) tables_.earlier[expert] += __popc(alike);
      }
      __syncthreads();
    }
    return row;
  }

  __device__ u32 group_for(u32 expert, u32 row) const {
    const u32 home = home_of(expert), owner = expert / args_.experts_per_rank;
    if (row < tables_.rows[home]) return home;
    row -= tables_.rows[home];
    const u32 node = group_.topology ? group_.topology->node[owner] : 0;
    for (u32 i = first_member(node); i < first_member(node + 1); ++i) {
      for (u32 rank = member(i), slot = 0; slot < tables_.used[rank]; ++slot) {
        if (tables_.experts[rank * args_.num_spares + slot] != expert) continue;
        const u32 spare = spare_group(rank, slot);
        if (row < tables_.rows[spare]) return spare;
        row -= tables_.rows[spare];
      }
    }
    return home;  // Only with the counts of a failed call.
  }

  const Group& group_;
  const BalanceArgs& args_;
  BalanceTables& tables_;
};

}  // namespace deep_ep_fast
