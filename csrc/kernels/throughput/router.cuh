// The plan kernel's work on this rank's tokens, on one node or several. A token falls into *bins*:
// its ranks, and in an ElasticBuffer its experts too. Its index in a bin is the number of earlier
// tokens there.
//
// Each block takes a run of consecutive tokens, twice. The first pass counts each run, and the last
// block to finish adds the runs up and exchanges the totals. The second pass writes the indices.
// No block waits for another, so one resident block is enough.
//
// A run is walked a tile at a time. Each token sets its bit in its bins, and its index then follows
// from the number of bits below.
#pragma once

#include "../common/results.cuh"

namespace deep_ep_fast {

__device__ inline bool routes_by_ids(const PlanArgs& args) { return args.slots_per_expert == 0; }

// Methods are called by a whole block. Shared memory has a count for each bin, the tile's bits, and
// a Choice for each of the tile's top-k slots.
class Router {
 public:
  __device__ Router(const PlanArgs& args, const Group& group)
      : args_(args), local_(args.local), group_(group) {}

  // Returns true in the last block to finish. Only that one may ask for the totals and the header.
  __device__ bool count(u32* blocks_finished) const {
    const u32 num_bins = args_.num_bins;
    for (u32 bin = threadIdx.x; bin < num_bins; bin += blockDim.x) counts()[bin] = 0;
    if (threadIdx.x == 0) bad_slot() = kNoSlot;
    walk([](u32, u32) {});
    if (gridDim.x == 1) return true;
    for (u32 i = threadIdx.x; i <= num_bins; i += blockDim.x) of_run(blockIdx.x)[i] = counts()[i];
    if (!is_last_block(blocks_finished)) return false;
    add_up_runs();
    __syncthreads();
    return true;
  }

  __device__ u32 tokens_for(u32 rank) const { return counts()[rank]; }
  __device__ u32 slots_for(u32 expert) const {
    return routes_by_ids(args_) ? counts()[group_.num_ranks + expert]
                                : at<u32>(args_.slots_per_expert)[expert];
  }

  __device__ Header header() const {
    Header header{};
    header.fixed_rows = args_.fixed_rows;
    header.num_rows = local_.max_tokens, header.alignment = local_.alignment;
    if (args_.earlier_plan_id != 0) {
      header.plan_id = *at<u64>(args_.earlier_plan_id);
      if (header.plan_id == 0) header.error_code = kBadPlan;
    }
    if (const u32 slot = bad_slot(); slot != kNoSlot) {
      set_bad_id_error(header, slot, local_.topk, id_in(slot));
    }
    return header;
  }

  // A failed plan sends nothing anywhere, so it is safe to use after recovery.
  __device__ void place() const {
    const bool is_agreed = *at<u64>(local_.routes.plan_id) != 0;
    for (u32 bin = threadIdx.x; bin < args_.num_bins; bin += blockDim.x) {
      counts()[bin] = gridDim.x == 1 ? 0 : of_run(blockIdx.x)[bin];
    }
    if (!is_agreed && blockIdx.x == 0) {
      const u32 bytes = 4 * group_.num_ranks * group_.num_ranks;
      fill(local_.routes.rank_prefix, bytes, 0, threadIdx.x, blockDim.x);
    }
    walk([&](u32 first, u32 length) {
      write_send_index(first, length, is_agreed);
      if (!routes_by_ids(args_)) return;
      write_slots(first, length, is_agreed);
      write_tokens(first, length);
    });
  }

 private:
  struct Choice {
    i16 expert, rank;  // -1 if the slot is empty, or its id is bad.
  };

  const PlanArgs& args_;
  const ElasticArgs& local_;
  const Group& group_;

  // Like a row of `run_counts`, the counts are followed by the lowest slot that has a bad id.
  __device__ u32* counts() const { return reinterpret_cast<u32*>(shared_memory); }
  __device__ u32& bad_slot() const { return counts()[args_.num_bins]; }
  __device__ u32* bits() const { return counts() + args_.num_bins + 1; }
  __device__ u32 num_words() const { return args_.tile_tokens / 32 * args_.num_bins; }
  __device__ Choice* choices() const { return reinterpret_cast<Choice*>(bits() + num_words()); }
  __device__ u32* of_run(u32 block) const {
    return at<u32>(local_.tables.run_counts) + block * (args_.num_bins + 1);
  }

  __device__ i64 id_in(u32 slot) const {
    return id_at(local_.given[kIds], local_.index_bytes, slot);
  }

  // These take a token by its place in the tile. The first returns whether the bit was set already.
  __device__ bool set_bit(u32 bin, u32 token) const {
    return atomicOr(&bits()[token / 32 * args_.num_bins + bin], 1u << token % 32) >> token % 32 & 1;
  }
  __device__ i32 index_in(u32 bin, u32 token) const {
    if (!(bits()[token / 32 * args_.num_bins + bin] >> token % 32 & 1)) return -1;
    return counts()[bin] + bits_before(bits() + bin, args_.num_bins, token);
  }

  // Calls `visit(first token, length)` for each tile, while the counts are those before the tile.
  template <class Visit>
  __device__ void walk(Visit visit) const {
    const u32 run = (local_.num_tokens + gridDim.x - 1) / gridDim.x;
    const u32 end = min((blockIdx.x + 1) * run, local_.num_tokens);
    for (u32 i = threadIdx.x; i < num_words(); i += blockDim.x) bits()[i] = 0;
    __syncthreads();
    for (u32 first = blockIdx.x * run; first < end; first += args_.tile_tokens) {
      const u32 length = min(args_.tile_tokens, end - first);
      set_bits(first, length);
      __syncthreads();
      visit(first, length);
      __syncthreads();
      for (u32 bin = threadIdx.x; bin < args_.num_bins; bin += blockDim.x) {
        for (u32 word = bin; word < num_words(); word += args_.num_bins) {
          counts()[bin] += __popc(bits()[word]);
          bits()[word] = 0;
        }
      }
      __syncthreads();
    }
  }

  __device__ void set_bits(u32 first, u32 length) const {
    const u32 num_ranks = group_.num_ranks, topk = local_.topk;
    const char* is_in_rank = at<char>(args_.is_token_in_rank) + first * num_ranks;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < (routes_by_ids(args_) ? 0 : length * num_ranks);
         i += blockDim.x) {
      if (__ldg(is_in_rank + i) != 0) set_bit(i % num_ranks, i / num_ranks);
    }
#pragma unroll 4
    for (u32 i = threadIdx.x; i < (local_.given[kIds] != 0 ? length * topk : 0); i += blockDim.x) {
      const i64 id = id_in(first * topk + i);
      const bool is_expert = u64(id) < local_.experts_per_rank * num_ranks;
      if (!is_expert && id != -1) atomicMin(&bad_slot(), first * topk + i);
      if (!routes_by_ids(args_)) continue;
      const u32 rank = u32(id) / local_.experts_per_rank, token = i / topk;
      choices()[i] = is_expert ? Choice{i16(id), i16(rank)} : Choice{-1, -1};
      if (!is_expert) continue;
      set_bit(rank, token);
      if (set_bit(num_ranks + id, token)) count_repeat(first + token, id);
    }
  }

  // Compact counts are of slots, and not of tokens. Expanded rows allow no repeat.
  __device__ void count_repeat(u32 token, u32 expert) const {
    if (!local_.is_expanded) return void(atomicAdd(&counts()[group_.num_ranks + expert], 1));
    u32 slot = token * local_.topk;
    for (u32 found = 0; found < 2; ++slot) found += id_in(slot) == expert;
    atomicMin(&bad_slot(), slot - 1);
  }

  // The first fence releases the block's writes, which the barrier has ordered before it. The
  // second acquires all blocks' writes for the last one.
  static __device__ bool is_last_block(u32* blocks_finished) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      fence_gpu();
      is_last = atomicAdd(blocks_finished, 1) == gridDim.x - 1;
      fence_gpu();
      if (is_last) *blocks_finished = 0;
    }
    return __syncthreads_or(is_last);
  }

  // Leaves the totals in the counts, and in each run's entry the sum of the runs before it.
  __device__ void add_up_runs() const {
    constexpr u32 kBatch = 16;  // Their loads are in flight together.
    for (u32 bin = threadIdx.x; bin <= args_.num_bins; bin += blockDim.x) {
      u32 total = 0, lowest = kNoSlot;
      for (u32 first = 0; first < gridDim.x; first += kBatch) {
        u32 values[kBatch];
#pragma unroll
        for (u32 i = 0; i < kBatch; ++i) {
          values[i] = __ldcg(of_run(min(first + i, gridDim.x - 1)) + bin);
        }
#pragma unroll
        for (u32 i = 0; i < kBatch && first + i < gridDim.x; ++i) {
          of_run(first + i)[bin] = total;
          total += values[i], lowest = min(lowest, values[i]);
        }
      }
      counts()[bin] = bin < args_.num_bins ? total : lowest;
    }
  }

  __device__ void write_send_index(u32 first, u32 length, bool is_agreed) const {
    const u32 num_ranks = group_.num_ranks;
    for (u32 i = threadIdx.x; i < length * num_ranks; i += blockDim.x) {
      const i32 index = is_agreed ? index_in(i % num_ranks, i / num_ranks) : -1;
      at<i32>(local_.routes.send_index)[first * num_ranks + i] = index;
      if (index < 0 && local_.routes.send_rows != 0) {
        at<i32>(local_.routes.send_rows)[first * num_ranks + i] = -1;
      }
    }
  }

  __device__ void write_slots(u32 first, u32 length, bool is_agreed) const {
    const u32 topk = local_.topk, *const weights = at<u32>(local_.given[kWeights]);
    for (u32 i = threadIdx.x; i < length * topk; i += blockDim.x) {
      const u32 slot = first * topk + i, token = i / topk;
      const auto [expert, rank] = choices()[i];
      at<i32>(local_.routes.sent_ids)[slot] = expert;
      set_id(local_.summary.topk_idx, local_.index_bytes, slot, expert);
      u32* const meta = token_meta_of(local_, first + token) + 1 + i % topk;
      meta[0] = 1 + expert;
      if (weights != nullptr) meta[topk] = __ldg(weights + slot);
      if (!local_.is_expanded || expert < 0 || !is_agreed) continue;
      const u32 index = index_in(group_.num_ranks + expert, token);
      meta[weights != nullptr ? 2 * topk : topk] = index;

      // A token's lowest expert on a rank has its first row there.
      bool is_first = local_.routes.send_rows != 0;
      for (const Choice* other = choices() + token * topk; other < choices() + (token + 1) * topk;
           ++other) {
        is_first &= other->rank != rank || other->expert >= expert;
      }
      if (!is_first) continue;
      at<u32>(local_.routes.send_rows)[(first + token) * group_.num_ranks + rank] =
          at<u32>(local_.tables.sent_first_rows)[expert] + index;
    }
  }

  // Half of the threads write the order of a token's ranks, and half that of its nodes.
  __device__ void write_tokens(u32 first, u32 length) const {
    const u32 topk = local_.topk;
    for (u32 i = threadIdx.x; i < 2 * length; i += blockDim.x) {
      const u32 token = first + i % length, is_by_node = i / length;
      const auto holder = [&](u32 k) -> i32 {
        const i32 rank = choices()[i % length * topk + k].rank;
        if (rank < 0 || !is_by_node) return rank;
        return group_.topology != nullptr ? group_.topology->node[rank] : 0;
      };
      i32* const order =
          at<i32>(local_.routes.orders) + (is_by_node * local_.num_tokens + token) * topk;
      u32 size = 0;
      for (u32 k = 0; k < topk; ++k) {
        const i32 own = holder(k);
        bool is_last = own >= 0;
        for (u32 later = k + 1; later < topk; ++later) is_last &= holder(later) != own;
        if (is_last) order[size++] = own;
      }
      for (; size < topk; ++size) order[size] = -1;
      if (!is_by_node) *token_meta_of(local_, token) = 1 + (group_.rank << kTokenBits | token);
    }
  }
};

// By a whole block, once all counts have come: the tables of this rank's own experts.
// `slots_from(source, local expert)` reads a count. It overwrites the router's totals.
template <class SlotsFrom>
__device__ inline void write_own_tables(const ElasticArgs& args, u32 num_ranks,
                                        SlotsFrom slots_from) {
  const u32 num_local = args.experts_per_rank;
  u32 *const totals = reinterpret_cast<u32*>(shared_memory), *const starts = totals + num_local;
  for (u32 expert = threadIdx.x; expert < num_local; expert += blockDim.x) {
    u32 total = 0;
#pragma unroll 8
    for (u32 source = 0; source < num_ranks; ++source) total += slots_from(source, expert);
    at<u32>(args.tables.counts)[expert] = totals[expert] = total;
  }
  __syncthreads();
  if (warp_id() == 0) find_starts(num_local, args.alignment, totals, starts);
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < num_local; expert += blockDim.x) {
    constexpr u32 kBatch = 8;  // Their loads are in flight together.
    for (u32 first = 0, row = starts[expert]; first < num_ranks; first += kBatch) {
      u32 slots[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) slots[i] = slots_from(min(first + i, num_ranks - 1), expert);
#pragma unroll
      for (u32 i = 0; i < kBatch && first + i < num_ranks; ++i) {
        at<u32>(args.tables.first_rows)[(first + i) * num_local + expert] = row;
        row += slots[i];
      }
    }
  }
  __syncthreads();
}

// `exchange(router)` is called by one block. It leaves the plan id, which is 0 after a failure.
template <class Exchange>
__device__ inline void plan_routes(const PlanArgs& args, const Group& group, u32* blocks_finished,
                                   Exchange exchange) {
  const Router router(args, group);
  if (args.counts && router.count(blocks_finished)) exchange(router);
  __syncthreads();
  if (args.places) router.place();
}

}  // namespace deep_ep_fast
