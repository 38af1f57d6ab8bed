#include "work.h"

#include <algorithm>

namespace deep_ep_fast {
namespace {

constexpr u32 kLoadBytes = 32 * 16;

u32 divide_up(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }

Divisor divisor(u32 value) {
  value = std::max(value, 1u);
  u32 shift = 31;
  while (u64{1} << (shift - 31) < value) ++shift;
  return {value, static_cast<u32>(((u64{1} << shift) + value - 1) / value), shift};
}

void deal_dispatch(const ExchangeArgs& args, u32 num_warps, ExchangeWork& work) {
  u32 num_pieces = work.parts.value;
  if (args.shape.cast != kNoCast) {
    // A few tokens are cut finer, since then nothing counts but the time of one warp.
    const u32 chunks = divide_up(args.shape.hidden, kChunkChannels);
    work.run = std::clamp(divide_up(args.num_tokens * chunks, num_warps), 1u, kChunksInFlight);
    num_pieces = divide_up(chunks, work.run);
  }
  work.num_items = args.num_tokens * num_pieces;
  work.items = divisor(args.num_tokens);
}

void deal_combine(const ExchangeArgs& args, u32 num_ranks, u32 num_warps, ExchangeWork& work) {
  const ExchangeShape& shape = args.shape;
  const u64 row_bytes = shape.row_bytes;
  const bool is_aligned = row_bytes % 16 == 0;
  work.items = divisor(divide_up(is_aligned ? row_bytes / 16 : shape.hidden, 32));
  work.num_items = args.num_tokens * work.items.value;
  work.run = divide_up(work.num_items, num_warps);

  const u64 x_bytes = row_bytes * shape.experts_per_rank * num_ranks * shape.max_tokens;
  const bool overwrites_x =
      args.result < args.x + x_bytes && args.x < args.result + args.num_tokens * row_bytes;
  work.stages_own_rows = !args.receives || overwrites_x;
}

}  // namespace

ExchangeWork deal_work(const ExchangeArgs& args, u32 num_ranks, u32 num_blocks) {
  const ExchangeShape& shape = args.shape;
  ExchangeWork work{};
  work.topk = divisor(shape.topk);
  work.experts_per_rank = divisor(shape.experts_per_rank);
  work.max_tokens = divisor(shape.max_tokens);
  work.num_ranks = divisor(num_ranks);
  const u32 loads = divide_up(shape.row_bytes, kLoadBytes);
  work.parts = divisor(divide_up(loads, kLoadsInFlight));
  work.part_bytes = divide_up(loads, work.parts.value) * kLoadBytes;

  constexpr u32 block_warps = kExchangeThreads / 32;
  if (args.counts != 0) {
    deal_dispatch(args, std::max(num_blocks - 1, 1u) * block_warps, work);  // One block routes.
  } else {
    deal_combine(args, num_ranks, num_blocks * block_warps, work);
  }
  return work;
}

}  // namespace deep_ep_fast
