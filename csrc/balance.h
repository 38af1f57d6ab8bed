// The arguments of the local kernel that serves spare experts. It is compiled for the host and for
// the GPU. `Backend.lend` and `Backend.place` in interface.py define the results.
#pragma once

#include "elastic.h"

namespace deep_ep_fast {

enum BalancePass : i32 { kLend, kFillSlots, kAddSlots };

struct BalanceArgs {
  BalancePass pass;
  u64 mapping;  // [R, B]: the expert in each spare slot, or -1.
  u32 num_spares, experts_per_rank;
  u64 given, result;  // The ids, or the experts' rows.

  u64 counts;  // [R, R * L]: the top-k slots of each rank that name each expert.
  u32 num_experts, num_ids, index_bytes, num_nodes;

  u64 row_bytes;
  ElementType element;
};

// A block's shared memory. A *group* is the rows of one of a rank's experts or spare slots.
struct BalanceTables {
  i64 loads[kMaxRanks];      // By rank.
  u32 rows[kMaxExperts];     // By group.
  u32 earlier[kMaxExperts];  // By expert: its rows before those that are being numbered.
  i16 experts[kMaxExperts];  // By spare slot, or by arrived row.
  i16 used[kMaxRanks];       // By rank: its spare slots that are taken.
  u32 num_arrived;
};

}  // namespace deep_ep_fast
