// Writes what an ElasticBuffer's dispatch returns beside the rows, whichever way they have come.
// A captured plan holds anything until it is replayed, so no entry is trusted to be in bounds.
#pragma once

#include "../../elastic.h"
#include "copy.cuh"
#include "tensors.cuh"

namespace deep_ep_fast {

__device__ inline i64 id_in(const ElasticArgs& args, u32 slot) {
  return id_at(args.given[kIds], args.index_bytes, slot);
}

// The rank that has this expert, or -1 if the id names none.
__device__ inline i32 owner_of(const ElasticArgs& args, i64 id) {
  const bool is_expert = u64(id) < args.experts_per_rank * args.by_ranks.value;
  return is_expert ? i32(args.by_experts_per_rank.quotient(id)) : -1;
}

__device__ inline u32* token_meta_of(const ElasticArgs& args, u32 row) {
  return at<u32>(args.token_meta) + u64{row} * args.token_meta_words;
}

__device__ inline u32 aligned(u32 rows, u32 alignment) {
  return alignment == 1 ? rows : (rows + alignment - 1) / alignment * alignment;
}

// One warp: where each expert's rows would begin if they were expanded. Each lane takes a run of
// experts, so that one scan will do.
__device__ inline void find_starts(u32 num_local, u32 alignment, const u32* counts, u32* starts) {
  const u32 run = (num_local + 31) / 32, first = lane_id() * run;
  const u32 end = min(first + run, num_local);
  u32 size = 0;
#pragma unroll 1
  for (u32 expert = first; expert < end; ++expert) size += aligned(counts[expert], alignment);
  u32 start = running_sum(size) - size;
#pragma unroll 1
  for (u32 expert = first; expert < end; ++expert) {
    starts[expert] = start;
    start += aligned(counts[expert], alignment);
  }
}

// One block: each expert's part of the handle. Null arrays stand for a failed call. Expanded rows
// past the result's end are dropped, which only a row budget can cause.
__device__ inline void write_experts(const ElasticArgs& args, const u32* starts,
                                     const u32* counts) {
  const u32 limit = args.is_expanded ? args.num_rows : ~0u;
  bool overflows = false;
#pragma unroll 1
  for (u32 expert = threadIdx.x; expert < args.experts_per_rank; expert += blockDim.x) {
    const u32 wanted = counts != nullptr ? counts[expert] : 0;
    const u32 start = counts != nullptr ? min(starts[expert], limit) : 0;
    const u32 count = min(wanted, limit - start);
    overflows |= count != wanted;
    at<u32>(args.routes.ends)[expert] = start + count;
    at<u32>(args.summary.counts)[expert] = count;
    at<u32>(args.summary.expert_sums)[expert] =
        start + (args.is_expanded ? count : aligned(count, args.alignment));
    add_to(args.received, expert, count);
  }
  overflows = __syncthreads_or(overflows);
  if (threadIdx.x == 0) *at<u32>(args.summary.overflowed) = overflows;
}

// The compact rows from the ranks up to `source`.
__device__ inline u32 rows_through(const Group& group, const ElasticArgs& args, u32 source) {
  return min(at<u32>(args.routes.rank_prefix)[source * group.num_ranks + group.rank],
             args.num_compact);
}

// One warp.
__device__ inline void write_rank_sums(const Group& group, const ElasticArgs& args,
                                       bool has_arrived) {
  const bool is_by_node = args.heeds_nodes && group.topology != nullptr;
  for (u32 last = lane_id(); last < args.num_rank_sums; last += 32) {
    u32 total = is_by_node ? 0 : rows_through(group, args, last);
    for (u32 source = 0, before = 0; is_by_node && source < group.num_ranks; ++source) {
      const u32 through = rows_through(group, args, source);
      if (group.topology->local[source] <= last) total += through - before;
      before = through;
    }
    at<u32>(args.summary.rank_sums)[last] = has_arrived ? total : 0;
  }
}

__device__ inline void write_origin(const ElasticArgs& args, u32 row, u32 source, u32 token,
                                    u32 most_tokens) {
  u32* metadata = at<u32>(args.summary.metadata) + u64{row} * (2 + args.topk);
  at<u32>(args.routes.tokens)[row] = token;
  metadata[0] = source * most_tokens + token, metadata[1] = source;
}

// The compact rows from `begin` to `end` have no origin, name no expert and weigh nothing. The
// caller is one of `num_blocks`. Each tensor has two warps of a block, which keeps the code short,
// and they are its last ones, since a small call's rows fall to the first.
__device__ inline void write_padding(const ElasticArgs& args, u32 begin, u32 end, u32 num_blocks,
                                     bool has_handle = true) {
  const u32 thread = blockDim.x - 1 - threadIdx.x, which = thread / 64;
  u64 tensor = 0;
  u32 row_bytes = 4 * args.topk;
  if (has_handle && which == 0) tensor = args.routes.tokens, row_bytes = 4;
  if (has_handle && which == 1) tensor = args.routes.slots;
  if (has_handle && which == 2) tensor = args.summary.metadata, row_bytes += 8;
  if (!args.is_expanded && which == 3) tensor = args.results[kWeights];
  if (!args.is_expanded && which == 4)
    tensor = args.results[kIds], row_bytes = args.index_bytes * args.topk;
  if (tensor == 0 || blockIdx.x >= num_blocks) return;
  const u32 word = which == 3 ? 0 : ~0u, first = blockIdx.x * 64 + thread % 64;
  const u64 from = tensor + u64{begin} * row_bytes, to = tensor + u64{end} * row_bytes;
  const u64 body = min((from + 15) / 16 * 16, to), tail = max(to / 16 * 16, body);
  if (from + 4 * first < body) at<u32>(from)[first] = word;
  if (tail + 4 * first < to) at<u32>(tail)[first] = word;
  fill(body, tail - body, make_uint4(word, word, word, word), first, num_blocks * 64);
}

// A top-k slot's *place* is its local expert, or if expanded its row. Another rank's slot has -1.
// A dropped slot keeps its place, past the end, since a combine must still answer for it.
__device__ inline void write_route(const ElasticArgs& args, u32 row, u32 k, i32 place) {
  at<i32>(args.routes.slots)[u64{row} * args.topk + k] = place;
  at<i32>(args.summary.metadata)[u64{row} * (2 + args.topk) + 2 + k] =
      args.is_expanded && u32(place) < args.num_rows ? place : -1;
}

__device__ inline void write_id_and_weight(const ElasticArgs& args, u64 slot, i32 place,
                                           u32 weight) {
  u32* const weights = at<u32>(args.results[kWeights]);
  if (!args.is_expanded) {
    set_id(args.results[kIds], args.index_bytes, slot, place);
    if (weights != nullptr) weights[slot] = weight;
  } else if (weights != nullptr && u32(place) < args.num_rows) {
    weights[place] = weight;
  }
}

__device__ inline u64 scale_index(const ElasticArgs& args, u32 row, u32 column) {
  return args.scales_pitch == 0 ? u64{row} * args.num_scales + column
                                : u64{column} * args.scales_pitch + row;
}

__device__ __noinline__ void copy_unusual_scales(const ElasticArgs& args, u64 source, u32 row) {
  const auto copy = [&](auto zero, u32 per_scale) {
    using Unit = decltype(zero);
#pragma unroll 2
    for (u32 i = lane_id(); i < args.num_scales * per_scale; i += 32) {
      const u64 index = scale_index(args, row, i / per_scale) * per_scale + i % per_scale;
      at<Unit>(args.results[kScales])[index] = source != 0 ? __ldcg(at<Unit>(source) + i) : zero;
    }
  };
  args.scale_bytes == 4 ? copy(u32{}, 1) : copy(u8{}, args.scale_bytes);
}

// One warp: a token's scales, or zeros if there is no source. The usual ones are loaded once, since
// a load for each row of the result would wait for memory each time.
template <u32 kPerLane = 2>
class Scales {
 public:
  __device__ Scales(const ElasticArgs& args, u64 source) : args_(args), source_(source) {
    const bool loads = source != 0 && args.results[kScales] != 0 && is_usual();
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 column = 32 * i + lane_id();
      words_[i] = loads && column < args.num_scales ? __ldcg(at<u32>(source) + column) : 0;
    }
  }

  // Each of `rows` is a row number.
  __device__ void store(const LaneRows& rows) const {
    if (args_.results[kScales] == 0) return;
    if (!is_usual())
      return rows.for_each([&](u32 row) { copy_unusual_scales(args_, source_, row); });
    u32* const first = at<u32>(args_.results[kScales]) + scale_index(args_, 0, lane_id());
    const u64 row_step = scale_index(args_, 1, 0), lanes_step = scale_index(args_, 0, 32);
    rows.for_each([&](u32 row) {
#pragma unroll
      for (u32 i = 0; i < kPerLane; ++i) {
        if (32 * i + lane_id() < args_.num_scales)
          first[row * row_step + i * lanes_step] = words_[i];
      }
    });
  }

  // Side by side, as they were.
  __device__ void store_at(u64 target) const {
    if (!is_usual()) {
      return copy_plain<1>(source_, lane_id() == 0 ? target : 0,
                           args_.num_scales * args_.scale_bytes);
    }
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      if (32 * i + lane_id() < args_.num_scales) at<u32>(target)[32 * i + lane_id()] = words_[i];
    }
  }

 private:
  const ElasticArgs& args_;
  const u64 source_;
  u32 words_[kPerLane];

  __device__ bool is_usual() const {
    return args_.scale_bytes == 4 && args_.num_scales <= 32 * kPerLane;
  }
};

// Called by the whole grid. An expert's gap runs from its end to the next aligned row.
__device__ __noinline__ void zero_gaps(const ElasticArgs& args, const u32* starts,
                                       const u32* counts) {
  for (u32 expert = blockIdx.x; expert < args.experts_per_rank; expert += gridDim.x) {
    const u32 end = starts[expert] + (counts != nullptr ? counts[expert] : 0);
    for (u32 row = end + warp_id(); row < min(aligned(end, args.alignment), args.num_rows);
         row += blockDim.x / 32) {
      const u64 target = args.results[kRows] + u64{row} * args.row_bytes;
      args.row_bytes % 16 == 0 ? fill(target, args.row_bytes, uint4{}, lane_id(), 32)
                               : fill(target, args.row_bytes, u8{}, lane_id(), 32);
      Scales(args, 0).store({1, row});
      if (lane_id() == 0) write_id_and_weight(args, 0, row, 0);
    }
  }
}

}  // namespace deep_ep_fast
