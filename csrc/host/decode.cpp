#include "decode.h"

#include <algorithm>
#include <utility>

namespace deep_ep_fast {
namespace {

constexpr u32 kBlockWarps = kExchangeThreads / 32;
constexpr u32 kSummedChunks = 4;  // Of each of up to four rows, these are loaded in one round.

// Parts of equal size, and of at most `most_chunks`. Returns their number.
u32 cut_rows(ExchangeArgs& args, u32 most_chunks) {
  const u32 chunks = divide_up(args.local.row_bytes, kChunkBytes);
  const u32 parts = divide_up(chunks, most_chunks);
  args.work.part_bytes = divide_up(chunks, parts) * kChunkBytes;
  return parts;
}

// A token is sent in one piece for its slots, and others for its row.
void deal_dispatch(ExchangeArgs& args, u32 num_warps) {
  ExchangeWork& work = args.work;
  const u32 num_tokens = args.local.num_tokens;
  u32 parts = cut_rows(args, kLoadsInFlight);
  work.pieces = divisor(parts + 1), work.token_bytes = args.local.row_bytes;
  if (args.cast != kNoCast) {
    // A few tokens are cut finer, since then nothing counts but the time of one warp.
    const u32 chunks = divide_up(args.hidden, kChunkChannels);
    work.run = std::clamp(divide_up(num_tokens * chunks, num_warps), 1u, kChunksInFlight);
    work.token_bytes = args.hidden * (args.local.element == kFloat32 ? 4 : 2);
    work.stages_own_rows = true, parts = divide_up(chunks, work.run);
  }
  work.items = divisor(num_tokens), work.num_items = num_tokens * (parts + 1);
}

void deal_combine(ExchangeArgs& args, u32 num_warps) {
  ExchangeWork& work = args.work;
  const ElasticArgs& local = args.local;
  const bool sums = local.is_expanded && !local.returns_each_slot;
  work.pieces = divisor(cut_rows(args, sums ? kSummedChunks : kLoadsInFlight));
  work.items = divisor(divide_up(local.row_bytes, kChunkBytes));
  work.num_items = local.num_tokens * work.items.value;
  work.run = divide_up(work.num_items, num_warps);

  const u64 x = local.given[kRows], result = local.results[kRows], row_bytes = local.row_bytes;
  const bool overwrites_x =
      result < x + local.num_rows * row_bytes && x < result + local.num_tokens * row_bytes;
  work.stages_own_rows |= overwrites_x || local.is_expanded || local.results[kWeights] != 0;
}

// Each block makes about one put. Only a combine's kernel knows its rows, and may then make fewer.
void deal_puts(ExchangeArgs& args, const Node& node, bool is_dispatch, u32 blocks) {
  const u64 most = std::max((blocks - 1) / (node.num_ranks - node.num_nvl_peers), 1u);
  const u64 tokens = args.local.num_tokens,
            wanted = 1 + tokens * args.local.row_bytes / kSmallestPutBytes;
  args.work.puts_per_peer = is_dispatch ? std::min({most, tokens, wanted}) : most;
}

}  // namespace

void DecodeCall::launch_padded(Batch& batch, const PaddedLaunch& launch) const {
  ExchangeArgs args = fixed_;
  ElasticArgs& local = args.local = constants_.args;
  args.call.tag = launch.tag, args.hook_cell = launch.hook_cell;
  args.sends = launch.sends, args.receives = launch.receives;
  args.waited = launch.waited, local.received = launch.received;
  local.num_tokens = launch.num_tokens, local.index_bytes = launch.index_bytes;
  assign(local.given, launch.given);
  std::copy_n(launch.results.begin(), 2, local.results);
  local.summary.counts = launch.results[2];
  PlanLayout& plan = args.plan;
  for (u64* part : {&plan.plan_id, &plan.ranges, &plan.routes, &plan.num_routes,
                    &plan.source_tokens, &plan.sent_ids, &plan.own_rows, &plan.sent_routes,
                    &plan.sent_starts, &plan.return_starts}) {
    *part = launch.results[3] + 4 * *part;
  }
  if (args.is_fp4) args.fp4 = {std::exchange(local.given[kWeights], 0), launch.row_scales};
  args.signals = launch.signals;
  const char* const dispatch = args.is_fp4 ? "fp4_dispatch" : "padded_dispatch";
  launch_kernel(batch, is_dispatch_ ? dispatch : "padded_combine", args);
}

void DecodeCall::launch(Batch& batch, u64 tag, const Routes& routes, const Fields& given,
                        const Fields& results, const Fields& biases,
                        const StatsVector& stats) const {
  ExchangeArgs args = fixed_;
  args.local = constants_.for_call(routes, given, results);
  args.call.tag = tag, args.local.received = stats, args.sends = args.receives = true;
  assign(args.local.biases, biases);
  args.has_too_many_tokens = routes.num_tokens > args.layout.max_tokens;
  if (args.has_too_many_tokens) args.local.num_tokens = 0;
  launch_kernel(batch, is_dispatch_ ? "decode_dispatch" : "decode_combine", args);
}

void DecodeCall::launch_kernel(Batch& batch, const char* kernel, ExchangeArgs& args) const {
  Grid grid{args.has_too_many_tokens ? 1 : blocks_, kExchangeThreads, 0};
  args.work.local_tickets = std::max(grid.blocks, 2u);
  batch.launches_early = launches_early_;
  args.is_captured = batch.is_captured();
  args.work.stages_own_rows = !(args.sends && args.receives);  // A hook reads none of the inputs.
  if (is_dispatch_) {
    deal_dispatch(args, std::max(grid.blocks - 1, 1u) * kBlockWarps);  // One block routes.
    const u32 table_bytes = 4 * (queue.node().num_ranks + 2) * args.local.experts_per_rank;
    grid.shared_bytes = std::max(fit_router(args.local), table_bytes);
  } else {
    deal_combine(args, grid.blocks * kBlockWarps);
  }
  if (queue.node().num_nodes > 1) deal_puts(args, queue.node(), is_dispatch_, grid.blocks);
  if (args.signals.address != 0) {
    const u32 blocks = std::min<u64>(grid.blocks, args.signals.num_sms);
    batch.launch("head_start", {blocks, kExchangeThreads, 0}, &args);
    args.plan.routes = args.signals.routes_left;
    // The combine looks for a failure as it starts, and must not miss the head start's.
    batch.launches_early = false;
  }
  batch.launch(kernel, grid, &args);
}

}  // namespace deep_ep_fast
