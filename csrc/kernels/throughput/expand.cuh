// The last step of an ElasticBuffer's dispatch. It is local, and waits for nobody.
//
// Each block takes a run of the compact rows. It first gives each top-k slot its place, from the
// token metadata and the plan's tables, or in a cached dispatch from the handle. Then a warp reads
// each row once, and stores it in its places. If the scatter has put a token's first row into the
// result, only the repeats are left to copy.
#pragma once

#include "local.cuh"

namespace deep_ep_fast {

// Calls `visit(row, k)` in some thread of the block, for each top-k slot of these rows.
template <class Visit>
__device__ inline void for_each_slot(const ElasticArgs& args, u32 begin, u32 end, Visit visit) {
  const u32 rows_at_once = args.topk == 0 ? 0 : kElasticThreads / args.topk;
  if (threadIdx.x >= rows_at_once * args.topk) return;
#pragma unroll 4
  for (u32 row = begin + threadIdx.x / args.topk; row < end; row += rows_at_once) {
    visit(row, threadIdx.x % args.topk);
  }
}

__device__ inline void read_token_meta(const Group& group, const ElasticArgs& args, Run run) {
  const u32 num_local = args.experts_per_rank, most_tokens = *at<u32>(args.tables.most_tokens);
  const u32 weights = args.results[kWeights] != 0 ? args.topk : 0;
  for (u32 row = run.begin + threadIdx.x; row < run.end; row += kElasticThreads) {
    const u32 origin = *token_meta_of(args, row) - 1;
    write_origin(args, row, origin >> kTokenBits, origin % (1 << kTokenBits), most_tokens);
  }
  for_each_slot(args, run.begin, run.end, [&](u32 row, u32 k) {
    const u32* meta = token_meta_of(args, row);
    const u32 source = (__ldg(meta) - 1) >> kTokenBits, weight = __ldg(meta + 1 + weights + k);
    const u32 expert = __ldg(meta + 1 + k) - 1 - group.rank * num_local;
    i32 place = expert < num_local ? i32(expert) : -1;
    if (args.is_expanded && place >= 0) {
      place = __ldg(at<u32>(args.tables.first_rows) + source * num_local + expert) +
              __ldg(meta + 1 + weights + args.topk + k);
    }
    write_route(args, row, k, place);
    write_id_and_weight(args, u64{row} * args.topk + k, place, weight);
  });
}

__device__ inline void repeat_ids_and_weights(const ElasticArgs& args, Run run) {
  const u32* const weights = at<u32>(args.given[kWeights]);
  for_each_slot(args, run.begin, run.end, [&](u32 row, u32 k) {
    const u64 slot = u64{row} * args.topk + k;
    write_id_and_weight(args, slot, __ldg(at<i32>(args.routes.slots) + slot),
                        weights != nullptr ? __ldg(weights + slot) : 0);
  });
}

// Without staged rows, the row lies in its first place already.
__device__ inline void spread_row(const ElasticArgs& args, WarpBuffer& buffer, u32 row) {
  const Scales scales(args, args.given[kScales] + u64{row} * args.num_scales * args.scale_bytes);
  if (!args.is_expanded) return scales.store({1, row});
  const auto place_of = [&](u32 k) {
    return k < args.topk ? at<u32>(args.routes.slots)[u64{row} * args.topk + k] : kNoSlot;
  };
  static_assert(kMaxTopk == 64);
  const bool is_staged = args.given[kRows] != 0;
  const u32 first =
      __reduce_min_sync(kAllLanes, min(place_of(lane_id()), place_of(lane_id() + 32)));
  const u64 source = is_staged ? args.given[kRows] + u64{row} * args.row_bytes
                               : args.results[kRows] + u64{first} * args.row_bytes;
  for (u32 base = 0; base < args.topk; base += 32) {
    const u32 place = place_of(base + lane_id());
    const auto copy_scales = [&] {
      return scales.store({ballot(place < args.num_rows), place}), true;
    };
    const bool is_target = place < args.num_rows && (is_staged || place != first);
    const u64 target = is_target ? args.results[kRows] + u64{place} * args.row_bytes : 0;
    any_lane(is_target)
        ? copy_rows(buffer, source, Reuse::kNever, target, args.row_bytes, copy_scales)
        : copy_scales();
  }
}

__device__ inline void expand(const Group& group, const ElasticArgs& args) {
  __shared__ u32 next_row;
  const bool has_arrived = have_rows_arrived(group), is_cached = args.token_meta_words == 0;
  const u32 num_received = has_arrived ? rows_received(group, args) : 0;
  const Run run(num_received);
  write_padding(args, num_received, args.num_compact, gridDim.x, !is_cached);
  const u32 *const starts = at<u32>(args.tables.first_rows), *counts = at<u32>(args.tables.counts);
  if (is_cached) {
    repeat_ids_and_weights(args, run);
  } else {
    if (blockIdx.x == 0) write_experts(args, starts, has_arrived ? counts : nullptr);
    if (grid_warp() == grid_warps() - 1) write_rank_sums(group, args, has_arrived);
    read_token_meta(group, args, run);
  }
  if (!has_arrived || (!args.is_expanded && args.results[kScales] == 0)) return;

  // Only some rows have repeats, so warps claim them one by one.
  if (threadIdx.x == 0) next_row = run.begin;
  WarpBuffer buffer =
      own_buffer(args.buffer_bytes);  // Its barrier puts the places before their use.
  for (;;) {
    const u32 row = from_lane(lane_id() == 0 ? atomicAdd(&next_row, 1) : 0, 0);
    if (row >= run.end) break;
    spread_row(args, buffer, row);
  }
  if (args.is_expanded && args.zeroes_gaps) {
    zero_gaps(args, is_cached ? at<u32>(args.routes.ends) : starts, is_cached ? nullptr : counts);
  }
  await_stores();
}

}  // namespace deep_ep_fast
