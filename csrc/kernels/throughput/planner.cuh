// The plan kernel's work on this rank's tokens.
//
// Each block takes a run of consecutive tokens, twice. The first pass counts each run, and the last
// block to finish adds the runs up and exchanges the totals. The second pass writes the indices.
// No block waits for another, so one resident block is enough.
#pragma once

#include "../common/router.cuh"

namespace deep_ep_fast {

// Methods are called by a whole block.
class Planner : public Router {
 public:
  __device__ Planner(const PlanArgs& plan, const Group& group)
      : Router(plan.local, group.topology), plan_(plan), rank_(group.rank) {
    clear();
  }

  // Returns true in the last block to finish. Only that one may ask for the totals and the header.
  __device__ bool count(u32* blocks_finished) const {
    walk_run([](u32, u32) {});
    if (gridDim.x == 1) return true;
    // Like the counts, a run's entry ends with its bad slot.
    for (u32 i = threadIdx.x; i <= args_.num_bins; i += blockDim.x) {
      of_run(blockIdx.x)[i] = counts()[i];
    }
    if (!is_last_block<fence_gpu>(blocks_finished)) return false;
    add_up_runs();
    __syncthreads();
    return true;
  }

  __device__ Header header() const {
    Header header{};
    header.fixed_rows = plan_.fixed_rows;
    header.num_rows = args_.max_tokens, header.alignment = args_.alignment;
    if (plan_.earlier_plan_id != 0) {
      header.plan_id = *at<u64>(plan_.earlier_plan_id);
      if (header.plan_id == 0) header.error_code = kBadPlan;
    }
    if (const u32 slot = bad_slot(); slot != kNoSlot) {
      set_bad_id_error(header, slot, args_.topk, id_in(args_, slot));
    }
    return header;
  }

  // A failed plan sends nothing anywhere, so it is safe to use after recovery.
  __device__ void place() const {
    const bool is_agreed = *at<u64>(args_.routes.plan_id) != 0;
    for (u32 bin = threadIdx.x; gridDim.x > 1 && bin < args_.num_bins; bin += blockDim.x) {
      counts()[bin] = of_run(blockIdx.x)[bin];
    }
    if (!is_agreed && blockIdx.x == 0) {
      fill(args_.routes.rank_prefix, 4 * num_ranks_ * num_ranks_, 0, threadIdx.x, blockDim.x);
    }
    walk_run([&](u32 first, u32 length) {
      write_handle(first, length, is_agreed);
      if (routes_by_ids(args_)) write_token_meta(first, length, is_agreed);
    });
  }

 private:
  const PlanArgs& plan_;
  const u32 rank_;

  __device__ u32* of_run(u32 block) const {
    return at<u32>(args_.tables.run_counts) + block * (args_.num_bins + 1);
  }

  template <class Visit>
  __device__ void walk_run(Visit visit) const {
    const Run run(args_.num_tokens);
    __syncthreads();
    walk(run.begin, run.end, visit);
  }

  // Leaves the totals in the counts, and in each run's entry the sum of the runs before it.
  __device__ void add_up_runs() const {
    for (u32 bin = threadIdx.x; bin <= args_.num_bins; bin += blockDim.x) {
      u32 lowest = kNoSlot;
      const auto count_of = [&](u32 block) {
        const u32 count = __ldcg(of_run(block) + bin);
        return lowest = min(lowest, count), count;
      };
      const u32 total = add_up<16>(gridDim.x, count_of,
                                   [&](u32 block, u32 before) { of_run(block)[bin] = before; });
      counts()[bin] = bin < args_.num_bins ? total : lowest;
    }
  }

  __device__ void write_token_meta(u32 first, u32 length, bool is_agreed) const {
    const u32 topk = args_.topk, *const weights = at<u32>(args_.given[kWeights]);
    for (u32 i = threadIdx.x; i < length; i += blockDim.x) {
      *token_meta_of(args_, first + i) = 1 + (rank_ << kTokenBits | (first + i));
    }
    for (u32 i = threadIdx.x; i < length * topk; i += blockDim.x) {
      const u32 token = args_.by_topk.quotient(i);
      const auto [expert, rank] = choices()[i];
      u32* const meta = token_meta_of(args_, first + token) + 1 + (i - token * topk);
      meta[0] = 1 + expert;
      if (weights != nullptr) meta[topk] = __ldg(weights + first * topk + i);
      if (!args_.is_expanded || expert < 0 || !is_agreed) continue;
      const u32 index = index_in(num_ranks_ + expert, token);
      meta[weights != nullptr ? 2 * topk : topk] = index;

      // A token's lowest expert on a rank has its first row there.
      bool is_first = args_.routes.send_rows != 0;
      for (const Choice* other = choices() + token * topk; other < choices() + (token + 1) * topk;
           ++other) {
        is_first &= other->rank != rank || other->expert >= expert;
      }
      if (!is_first) continue;
      at<u32>(args_.routes.send_rows)[(first + token) * num_ranks_ + rank] =
          at<u32>(args_.tables.sent_first_rows)[expert] + index;
    }
  }
};

// By a whole block, once all counts have come: the tables of this rank's own experts.
// `slots_from(source, local expert)` reads a count. It overwrites the planner's totals.
template <class SlotsFrom>
__device__ inline void write_own_tables(const ElasticArgs& args, u32 num_ranks,
                                        SlotsFrom slots_from) {
  const u32 num_local = args.experts_per_rank;
  u32 *const totals = reinterpret_cast<u32*>(shared_memory), *const starts = totals + num_local;
  u32* const first_rows = at<u32>(args.tables.first_rows);
  for (u32 expert = threadIdx.x; expert < num_local; expert += blockDim.x) {
    at<u32>(args.tables.counts)[expert] = totals[expert] = add_up<8>(
        num_ranks, [&](u32 source) { return slots_from(source, expert); },
        [&](u32 source, u32 before) { first_rows[source * num_local + expert] = before; });
  }
  __syncthreads();
  if (warp_id() == 0) find_starts(num_local, args.alignment, totals, starts);
  __syncthreads();
  for (u32 i = threadIdx.x; i < num_ranks * num_local; i += blockDim.x) {
    first_rows[i] += starts[args.by_experts_per_rank.remainder(i)];
  }
  __syncthreads();
}

}  // namespace deep_ep_fast
