// The last step of a dispatch: from the compact rows to what the caller gets. A warp reads a row
// once, and stores it for each of its experts.
#pragma once

#include "local.cuh"

namespace deep_ep_fast {

__device__ inline void spread_row(const SlotArgs& args, WarpBuffer& buffer, u32 row) {
  const Scales scales(args, args.given[kScales] + u64{row} * args.num_scales * args.scale_bytes);
  if (!args.is_expanded) return scales.store(row);
  for (u32 k = lane_id(); k - lane_id() < args.topk; k += 32) {
    const u32 place =
        k < args.topk ? at<u32>(args.routes.slots)[u64{row} * args.topk + k] : kNoSlot;
    const u32 places = ballot(place < args.num_rows);
    if (places == 0) continue;
    const u64 target =
        place < args.num_rows ? args.results[kRows] + u64{place} * args.row_bytes : 0;
    const auto copy_scales = [&] {
      for (u32 left = args.results[kScales] != 0 ? places : 0; left != 0; left &= left - 1) {
        scales.store(from_lane(place, lowest_lane(left)));
      }
      return true;
    };
    copy_rows(buffer, args.given[kRows] + u64{row} * args.row_bytes, Reuse::kNever, target,
              args.row_bytes, copy_scales);
  }
}

// A cached dispatch has no notes, and takes these from its plan.
__device__ inline void repeat_ids_and_weights(const Group& group, const SlotArgs& args) {
  const bool has_arrived = have_rows_arrived(group);
  const u32* const weights = at<u32>(args.given[kWeights]);
#pragma unroll 4
  for (u64 slot = grid_thread(); slot < u64{args.num_compact} * args.topk; slot += grid_threads()) {
    const u32 weight = weights != nullptr ? __ldg(weights + slot) : 0;
    const i32 place = has_arrived ? __ldg(at<i32>(args.routes.slots) + slot) : -1;
    write_id_and_weight(args, slot, place, weight);
  }
}

__device__ inline void arrange_slots(const Group& group, const SlotArgs& args) {
  WarpBuffer buffer = own_buffer(args);
  if (args.note_words == 0) repeat_ids_and_weights(group, args);
  if (!args.is_expanded && args.results[kScales] == 0) return;
  const u32 num_received = rows_received(group, args);
  for (u32 row = grid_warp(); row < num_received; row += grid_warps())
    spread_row(args, buffer, row);
  if (args.is_expanded && args.zeroes_gaps) zero_gaps(args, at<u32>(args.routes.ends), nullptr);
  await_stores();
}

}  // namespace deep_ep_fast
