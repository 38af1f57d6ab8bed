// What a plan kernel checks before it tells its peers, on one node or several.
#pragma once

#include "tensors.cuh"

namespace deep_ep_fast {

template <class Index>
__device__ inline u32 find_bad_slot_of(const PlanArgs& args) {
  const Index* ids = at<Index>(args.topk_idx);
  const u32 num_slots = args.num_tokens * args.topk;
  u32 lowest = kNoSlot;
#pragma unroll 16
  for (u32 slot = threadIdx.x; slot < num_slots; slot += blockDim.x) {
    const Index expert = __ldg(ids + slot);
    if (expert < -1 || expert >= args.num_experts) lowest = min(lowest, slot);
  }
  for (u32 slot = threadIdx.x; args.refuses_repeats && slot < num_slots; slot += blockDim.x) {
    const Index expert = __ldg(ids + slot);
    for (u32 earlier = slot - slot % args.topk; earlier < slot; ++earlier) {
      if (__ldg(ids + earlier) == expert && expert != -1) lowest = min(lowest, slot);
    }
  }
  return lowest;
}

// The lowest position in topk_idx at which this thread finds a bad id.
__device__ inline u32 find_bad_slot(const PlanArgs& args) {
  if (args.topk_idx == 0) return kNoSlot;
  return args.index_bytes == 8 ? find_bad_slot_of<i64>(args) : find_bad_slot_of<i32>(args);
}

__device__ inline void object_to_id(Header& header, u32 slot, u32 topk, i64 id) {
  header.objection = kBadExpertId;
  header.details[0] = slot / topk, header.details[1] = slot % topk, header.details[2] = id;
}

__device__ inline Header plan_header(const PlanArgs& args, u32 bad_slot) {
  Header header{};
  header.fixed_rows = args.fixed_rows;
  header.num_rows = args.max_tokens;
  if (args.earlier_stamp != 0) {
    header.stamp = *at<u64>(args.earlier_stamp);
    if (header.stamp == 0) header.objection = kBadPlan;
  }
  if (bad_slot != kNoSlot) {
    object_to_id(header, bad_slot, args.topk, id_at(args.topk_idx, args.index_bytes, bad_slot));
  }
  return header;
}

}  // namespace deep_ep_fast
