// After a dispatch: reads the notes, and gives each slot its place. Each block takes a run of
// consecutive rows. One kernel counts the runs' slots by expert, and the next adds up the counts.
//
// The scratch holds the largest M of any rank, and then each block's counts.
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
  return at<u32>(args.scratch) + 1 + block * args.experts_per_rank;
}

// -1 if the slot is empty or another rank's.
__device__ inline i32 local_expert(const Group& group, const SlotArgs& args, u32 row, u32 k) {
  const u32 local = note_of(args, row)[1 + k] - 1 - group.rank * args.experts_per_rank;
  return local < args.experts_per_rank ? i32(local) : -1;
}

// Calls `visit(row, k)` in some thread of the block, for each slot of these rows.
template <class Visit>
__device__ inline void for_each_slot(const SlotArgs& args, u32 begin, u32 end, Visit visit) {
  if (args.topk == 0) return;
  const u32 rows_at_once = kSlotThreads / args.topk, k = threadIdx.x % args.topk;
  if (threadIdx.x >= rows_at_once * args.topk) return;
#pragma unroll 4
  for (u32 row = begin + threadIdx.x / args.topk; row < end; row += rows_at_once) visit(row, k);
}

__device__ inline void count_slots(const Group& group, const SlotArgs& args) {
  u32* const counts = reinterpret_cast<u32*>(slot_memory);
  for (u32 i = threadIdx.x; i < args.experts_per_rank; i += kSlotThreads) counts[i] = 0;
  __syncthreads();
  const Run run(args);
  for_each_slot(args, run.begin, run.end, [&](u32 row, u32 k) {
    if (const i32 expert = local_expert(group, args, row, k); expert >= 0) {
      atomicAdd(&counts[expert], 1);
    }
  });
  __syncthreads();
  for (u32 i = threadIdx.x; i < args.experts_per_rank; i += kSlotThreads) {
    counts_of_block(args, blockIdx.x)[i] = counts[i];
  }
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

// Rows are taken a tile at a time. Each sets its bit in its experts' words, and a slot's row then
// follows from the number of bits below.
__device__ inline void expand_run(const Group& group, const SlotArgs& args, u32* next, u32* bits) {
  const u32 num_local = args.experts_per_rank, tile_rows = 32 * args.tile_words;
  const Run run(args);
  for (u32 i = threadIdx.x; i < args.tile_words * num_local; i += kSlotThreads) bits[i] = 0;
  for (u32 first = run.begin; first < run.end; first += tile_rows) {
    const u32 end = min(first + tile_rows, run.end);
    __syncthreads();
    for_each_slot(args, first, end, [&](u32 row, u32 k) {
      if (const i32 expert = local_expert(group, args, row, k); expert >= 0) {
        atomicOr(&bits[(row - first) / 32 * num_local + expert], 1u << (row - first) % 32);
      }
    });
    __syncthreads();
    for_each_slot(args, first, end, [&](u32 row, u32 k) {
      i32 place = local_expert(group, args, row, k);
      if (place >= 0) place = next[place] + bits_before(bits + place, num_local, row - first);
      write_route(args, row, k, place);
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

// Shared memory: three words for each expert, or one and `tile_words` if that is more.
__device__ inline void number_slots(const Group& group, const SlotArgs& args) {
  const u32 num_local = args.experts_per_rank;
  u32* const next = reinterpret_cast<u32*>(slot_memory);
  u32 *const totals = next + num_local, *const starts = totals + num_local;
  const bool has_arrived = !has_failed(group);
  for (u32 expert = threadIdx.x; expert < num_local; expert += kSlotThreads) {
    u32 total = 0, before = 0;
#pragma unroll 8
    for (u32 block = 0; block < gridDim.x; ++block) {
      const u32 count = has_arrived ? counts_of_block(args, block)[expert] : 0;
      total += count, before += block < blockIdx.x ? count : 0;
    }
    totals[expert] = total, next[expert] = before;
  }
  __syncthreads();
  if (warp_id() == 0) find_starts(args, totals, starts);
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < num_local; expert += kSlotThreads) {
    if (blockIdx.x == 0) write_expert(args, expert, starts[expert], totals[expert]);
    next[expert] += starts[expert];
  }
  if (blockIdx.x == gridDim.x - 1) write_rank_sums(group, args, has_arrived);
  __syncthreads();

  const Run run(args);
  const u32 most_tokens = *at<u32>(args.scratch);
  for (u32 row = run.begin + threadIdx.x; row < run.end; row += kSlotThreads) {
    const i32 token = has_arrived ? i32(*note_of(args, row) - 1) : -1;
    write_origin(args, row, source_of(group, args, row), token, most_tokens);
  }
  if (args.is_expanded && has_arrived) return expand_run(group, args, next, totals);
  for_each_slot(args, run.begin, run.end, [&](u32 row, u32 k) {
    write_route(args, row, k, has_arrived ? local_expert(group, args, row, k) : -1);
  });
}

}  // namespace deep_ep_fast
