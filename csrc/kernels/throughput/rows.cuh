// A rank's [N, ...] row tensors in throughput mode, on one node or several.
#pragma once

#include "../common/copy.cuh"

namespace deep_ep_fast {

// The rows that belong to one source. `Ranks` is a Node or a Net.
struct RowRange {
  i32 first, count;

  template <class Ranks>
  __device__ RowRange(const Ranks& ranks, const MoveArgs& args, int source) {
    const i32* column = at<i32>(args.rank_prefix) + ranks.rank;
    first = source == 0 ? 0 : column[(source - 1) * ranks.num_ranks];
    count = column[source * ranks.num_ranks] - first;
  }

  __device__ bool fits(const MoveArgs& args) const {
    return first >= 0 && count >= 0 && i64{first} + count <= args.num_rows;
  }
};

__device__ inline u64 bytes_of_all_fields(const MoveArgs& args) {
  u64 total = 0;
  for (const u32 bytes : args.field_bytes) total += bytes;
  return total;
}

// Rows from `first_row` on name no expert and weigh nothing.
__device__ inline void fill_empty_rows(const MoveArgs& args, i32 first_row, u32 thread,
                                       u32 stride) {
  const auto set = [&](Field field, i32 word) {
    const u64 bytes = args.field_bytes[field];
    fill(args.rows[field] + first_row * bytes, (args.num_rows - first_row) * bytes, word, thread,
         stride);
  };
  set(kIds, -1);
  set(kWeights, 0);
}

}  // namespace deep_ep_fast
