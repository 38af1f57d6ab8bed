// After a dispatch: reads the notes, and gives each slot its place. Each block takes a run of
// consecutive rows. One kernel counts the runs' slots by expert, which is all that compact rows
// need. The next numbers expanded ones.
#pragma once

#include "local.cuh"

namespace deep_ep_fast {

struct Run {
  u32 begin, end;

  __device__ explicit Run(const SlotArgs& args) {
    const u32 length = (args.num_compact + gridDim.x - 1) / gridDim.x;
    begin = min(blockIdx.x * length, args.num_compact), end = min(begin + length, args.num_compact);
  }
};

__device__ inline u32* counts_of_block(const SlotArgs& args, u32 block) {
  return at<u32>(args.scratch + sizeof(DispatchScratch)) + block * args.experts_per_rank;
}

struct NotedSlot {
  u32 row, k;
  i32 expert;  // A local one; -1 if the slot is empty or another rank's.
  u32 weight;
};

// Calls `visit(slot)` in some thread of the block, for each slot of these rows.
template <class Visit>
__device__ inline void for_each_slot(const Group& group, const SlotArgs& args, u32 begin, u32 end,
                                     Visit visit) {
  constexpr u32 kBatch = 8;  // Their loads are in flight together.
  if (args.topk == 0) return;
  const u32 rows_at_once = kSlotThreads / args.topk, k = threadIdx.x % args.topk;
  if (threadIdx.x >= rows_at_once * args.topk) return;
  const bool has_weights = args.results[kWeights] != 0;
#pragma unroll 1
  for (u32 first = begin + threadIdx.x / args.topk; first < end; first += kBatch * rows_at_once) {
    u32 ids[kBatch], weights[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32* word = note_of(args, min(first + i * rows_at_once, end - 1)) + 1 + k;
      ids[i] = *word, weights[i] = has_weights ? word[args.topk] : 0;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 row = first + i * rows_at_once;
      const u32 local = ids[i] - 1 - group.rank * args.experts_per_rank;
      if (row >= end) break;
      visit(NotedSlot{row, k, local < args.experts_per_rank ? i32(local) : -1, weights[i]});
    }
  }
}

__device__ inline void write_slot(const SlotArgs& args, const NotedSlot& slot, i32 place) {
  write_route(args, slot.row, slot.k, place);
  write_id_and_weight(args, u64{slot.row} * args.topk + slot.k, place, slot.weight);
}

__device__ inline void write_rank_sums(const Group& group, const SlotArgs& args, bool has_arrived) {
  const bool is_by_node = args.heeds_nodes && group.atlas != nullptr;
  for (u32 last = threadIdx.x; last < args.num_rank_sums; last += kSlotThreads) {
    u32 total = is_by_node ? 0 : rows_through(group, args, last);
    for (u32 source = 0, before = 0; is_by_node && source < group.num_ranks; ++source) {
      const u32 through = rows_through(group, args, source);
      if (group.atlas->local[source] <= last) total += through - before;
      before = through;
    }
    at<u32>(args.summary.rank_sums)[last] = has_arrived ? total : 0;
  }
}

// By a whole block. Whether it is the last to get here, and so sees what all have written.
// The fences must be sequentially consistent, since none stands between the barrier and the ticket.
__device__ inline bool is_last_block(const SlotArgs& args) {
  __threadfence();
  __syncthreads();
  const bool is_last = __syncthreads_or(
      threadIdx.x == 0 && atomicAdd(&scratch_of(args).counted_blocks, 1) == gridDim.x - 1);
  __threadfence();
  return is_last;
}

__device__ inline u32 count_in_blocks(const SlotArgs& args, u32 expert, u32 num_blocks) {
  u32 total = 0;
#pragma unroll 8
  for (u32 block = 0; block < num_blocks; ++block) {
    total += __ldcg(counts_of_block(args, block) + expert);
  }
  return total;
}

// Shared memory: two words for each expert.
__device__ inline void count_slots(const Group& group, const SlotArgs& args) {
  const u32 num_local = args.experts_per_rank, most_tokens = scratch_of(args).most_tokens;
  u32 *const counts = reinterpret_cast<u32*>(slot_memory), *const starts = counts + num_local;
  for (u32 i = threadIdx.x; i < num_local; i += kSlotThreads) counts[i] = 0;
  __syncthreads();
  const bool has_arrived = have_rows_arrived(group);
  const Run run(args);
  for (u32 row = run.begin + threadIdx.x; row < run.end; row += kSlotThreads) {
    const i32 token = has_arrived ? i32(*note_of(args, row) - 1) : -1;
    write_origin(args, row, source_of(group, args, row), token, most_tokens);
  }
  for_each_slot(group, args, run.begin, run.end, [&](const NotedSlot& slot) {
    const i32 expert = has_arrived ? slot.expert : -1;
    if (expert >= 0) atomicAdd(&counts[expert], 1);
    if (!args.is_expanded) write_slot(args, slot, expert);
  });
  __syncthreads();
  for (u32 i = threadIdx.x; i < num_local; i += kSlotThreads) {
    counts_of_block(args, blockIdx.x)[i] = counts[i];
  }
  if (!is_last_block(args)) return;

  for (u32 i = threadIdx.x; i < num_local; i += kSlotThreads) {
    counts[i] = count_in_blocks(args, i, gridDim.x);
  }
  __syncthreads();
  if (warp_id() == 0) find_starts(args, counts, starts);
  __syncthreads();
  for (u32 i = threadIdx.x; i < num_local; i += kSlotThreads) {
    write_expert(args, i, starts[i], counts[i]);
  }
  write_rank_sums(group, args, has_arrived);
}

// Rows are taken a tile at a time. Each sets its bit in its experts' words, and a slot's row then
// follows from the number of bits below.
__device__ inline void expand_run(const Group& group, const SlotArgs& args, u32* next, u32* bits) {
  const u32 num_local = args.experts_per_rank, tile_rows = 32 * args.tile_words;
  const Run run(args);
  for (u32 i = threadIdx.x; i < args.tile_words * num_local; i += kSlotThreads) bits[i] = 0;
  for (u32 first = run.begin; first < run.end; first += tile_rows) {
    const u32 end = min(first + tile_rows, run.end);
    __syncthreads();
    for_each_slot(group, args, first, end, [&](const NotedSlot& slot) {
      const u32 bit = slot.row - first;
      if (slot.expert >= 0) atomicOr(&bits[bit / 32 * num_local + slot.expert], 1u << bit % 32);
    });
    __syncthreads();
    for_each_slot(group, args, first, end, [&](const NotedSlot& slot) {
      i32 place = slot.expert;
      if (place >= 0) place = next[place] + bits_before(bits + place, num_local, slot.row - first);
      write_slot(args, slot, place);
    });
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < num_local; expert += kSlotThreads) {
      for (u32 word = 0; word < args.tile_words; ++word) {
        next[expert] += __popc(bits[word * num_local + expert]);
        bits[word * num_local + expert] = 0;
      }
    }
  }
}

// Shared memory: one word and `tile_words` for each expert.
__device__ inline void number_slots(const Group& group, const SlotArgs& args) {
  if (!have_rows_arrived(group)) {
    const Run run(args);
    return for_each_slot(group, args, run.begin, run.end,
                         [&](const NotedSlot& slot) { write_slot(args, slot, -1); });
  }
  u32* const next = reinterpret_cast<u32*>(slot_memory);
  for (u32 i = threadIdx.x; i < args.experts_per_rank; i += kSlotThreads) {
    const u32 start = at<u32>(args.routes.ends)[i] - at<u32>(args.summary.counts)[i];
    next[i] = start + count_in_blocks(args, i, blockIdx.x);
  }
  expand_run(group, args, next, next + args.experts_per_rank);
}

}  // namespace deep_ep_fast
