// The last step of moving experts: puts the weights that have arrived into spare slots, or adds the
// slots' gradients to their experts'. It is local, waits for nobody, and touches no other row.
#pragma once

#include "../../balance.h"
#include "../common/sum.cuh"
#include "local.cuh"

namespace deep_ep_fast {

// Calls `make(i)` for each Unit of that row of the result. After a failed dispatch, it stores NaN.
template <class Unit, class Make>
__device__ inline void write_row(const Group& group, const BalanceArgs& args, u32 row, Make make) {
  const u64 start = args.result + row * args.row_bytes;
  if (!have_rows_arrived(group)) {
    for (u64 i = grid_thread(); i < args.row_bytes; i += grid_threads()) at<u8>(start)[i] = 0xff;
    return;
  }
  for (u64 i = grid_thread(); i < args.row_bytes / sizeof(Unit); i += grid_threads()) {
    at<Unit>(start)[i] = make(i);
  }
}

// Each expert has arrived once, and in ascending order.
template <class Unit>
__device__ inline void fill_slots(const Group& group, const BalanceArgs& args) {
  const i32* const experts = at<i32>(args.mapping) + group.rank * args.num_spares;
#pragma unroll 1
  for (u32 slot = 0; slot < args.num_spares; ++slot) {
    if (experts[slot] < 0) continue;
    u32 arrived = 0;
#pragma unroll 1
    for (u32 other = 0; other < args.num_spares; ++other) {
      u32 first = 0;
      while (experts[first] != experts[other]) ++first;
      arrived += first == other && experts[other] >= 0 && experts[other] < experts[slot];
    }
    const Unit* const source = at<Unit>(args.given + arrived * args.row_bytes);
    write_row<Unit>(group, args, slot, [&](u64 i) { return __ldcs(source + i); });
  }
}

// Rows have arrived in the order of the mapping. This lists their local experts.
__device__ inline void list_arrivals(const Group& group, const BalanceArgs& args,
                                     BalanceTables& tables) {
  if (warp_id() == 0) {
    const u32 num_slots = group.num_ranks * args.num_spares;
    u32 count = 0;
    for (u32 first = 0; first < num_slots; first += 32) {
      const u32 slot = first + lane_id();
      const i32 expert = slot < num_slots ? at<i32>(args.mapping)[slot] : -1;
      const u32 local = expert - group.rank * args.experts_per_rank;
      const u32 ours = ballot(local < args.experts_per_rank);
      if (local < args.experts_per_rank) tables.experts[count + lanes_below(ours)] = local;
      count += __popc(ours);
    }
    if (lane_id() == 0) tables.num_arrived = count;
  }
  __syncthreads();
}

template <class Element, class Unit>
__device__ inline void add_slots(const Group& group, const BalanceArgs& args,
                                 const BalanceTables& tables) {
#pragma unroll 1
  for (u32 first = 0; first < tables.num_arrived; ++first) {
    const u32 expert = tables.experts[first];
    u32 earliest = 0;
    while (tables.experts[earliest] != expert) ++earliest;
    if (earliest != first) continue;
    write_row<Unit>(group, args, expert, [&](u64 i) {
      Accumulator<Element, Unit> sum(SumTarget{}, 0);
      sum.add(at<Unit>(args.result + expert * args.row_bytes)[i]);
#pragma unroll 1
      for (u32 row = first; row < tables.num_arrived; ++row) {
        if (tables.experts[row] != expert) continue;
        sum.add(__ldcs(at<Unit>(args.given + row * args.row_bytes) + i));
      }
      return sum.rounded();
    });
  }
}

__device__ inline void place(const Group& group, const BalanceArgs& args, BalanceTables& tables) {
  const bool is_wide = args.row_bytes % sizeof(uint4) == 0;
  if (args.pass == kFillSlots) {
    return is_wide ? fill_slots<uint4>(group, args) : fill_slots<u8>(group, args);
  }
  list_arrivals(group, args, tables);
  with_element(args.element, [&](auto element) {
    using Element = decltype(element);
    is_wide ? add_slots<Element, uint4>(group, args, tables)
            : add_slots<Element, typename Element::Bits>(group, args, tables);
  });
}

}  // namespace deep_ep_fast
