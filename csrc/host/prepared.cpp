#include "prepared.h"

#include <algorithm>
#include <utility>

namespace deep_ep_fast {
namespace {

constexpr u32 kMaxPlanBlocks = 32;  // One block adds up their counts.
constexpr u32 kLocalWarps = kElasticThreads / 32;

// Hands out consecutive parts of some memory, each aligned for 16-byte loads.
struct Carver {
  u64 next;
  u64 operator()(u64 bytes) { return std::exchange(next, next + (bytes + 15) / 16 * 16); }
};

}  // namespace

ThroughputCall::ThroughputCall(Endpoint& endpoint, const Call& call, const Constants& constants,
                               const std::array<u32, kNumFields>& field_bytes,
                               const MoveShape& shape, u32 local_blocks, u32 buffer_bytes,
                               const std::optional<DecodeCall>& decode)
    : endpoint_(endpoint),
      call_(call),
      constants_(constants),
      field_bytes_(field_bytes),
      shape_(shape),
      decode_(decode),
      local_blocks_(local_blocks),
      buffer_bytes_(buffer_bytes),
      num_ranks_(endpoint.node().num_ranks),
      num_experts_(constants.args.experts_per_rank * num_ranks_),
      routes_by_ids_(constants.args.num_bins != num_ranks_) {}

u64 ThroughputCall::sent_words(u32 num_tokens) const {
  const u64 start = constants_.end_of_sent({num_tokens, 0, 0, 0, 0, 0});
  return plan_scratch(start, num_tokens).end / 4;
}

void ThroughputCall::plan(u64 stream, u64 tag, u64 request_id, const Routes& routes,
                          const Fields& given, const Fields& routing) {
  Batch batch(endpoint_, stream, Replays::kOrdered);
  PlanArgs args{call_, dispatch_args(routes, given, routing, {})};
  args.call.request_id = request_id, args.call.syncs = true;
  launch_plan(batch, tag, args);
}

void ThroughputCall::dispatch(u64 stream, u64 tag, const Routes& routes, Fields given,
                              const Fields& routing, bool plans, const Fields& staged,
                              const Fields& results, const StatsVector& stats, int num_borrowed) {
  Batch batch(endpoint_, stream, Replays::kOrdered);
  try_decode(batch, tag, routes, given, results, {}, stats);
  ElasticArgs local = dispatch_args(routes, given, routing, results);
  if (plans) {  // Room for 0 rows would mean that they are counted.
    const i32 room = std::max(routes.num_compact, 1u);
    launch_plan(batch, tag, {call_, local, 0, room});
  }
  // The ids and the weights then travel inside the token metadata.
  if (routes_by_ids_) given[kIds] = 0, given[kWeights] = local.token_meta;

  MoveArgs args = move_args(tag, local, given, staged);
  args.send_rows = local.routes.send_rows;
  if (num_borrowed > kNumFields) {
    args.rows[kRows] = results[kRows], args.num_expanded = routes.num_rows;
  }
  const bool is_direct = args.num_expanded != 0 && endpoint_.locate_rows(args);
  if (!is_direct) args.rows[kRows] = staged[kRows], args.num_expanded = 0;
  args.in_arena = is_direct || (num_borrowed != 0 && endpoint_.locate_rows(args));
  endpoint_.launch_move(batch, args, shape_);
  if (!is_elastic()) return;

  assign(local.given, staged);
  for (int field = 0; field < kNumFields; ++field) {
    if (results[field] == staged[field]) local.results[field] = 0;
  }
  if (is_direct) local.given[kRows] = 0;
  if (routes_by_ids_) local.token_meta = std::exchange(local.given[kWeights], 0);
  local.received = stats;
  launch_local(batch, "expand", local, routes.num_compact, local.is_expanded);
}

void ThroughputCall::combine(u64 stream, u64 tag, const Routes& routes, const Fields& given,
                             const Fields& staged, const Fields& results, const Fields& biases) {
  Batch batch(endpoint_, stream, Replays::kOrdered);
  try_decode(batch, tag, routes, given, results, biases);
  const ElasticArgs local = constants_.for_call(routes, given, staged);
  if (is_elastic() && (staged[kRows] | staged[kWeights]) != 0) {
    launch_local(batch, "reduce", local, routes.num_compact, staged[kRows] != 0);
  } else if (staged[kWeights] != 0) {
    cu::driver().copy(staged[kWeights], given[kWeights],
                      u64{routes.num_compact} * field_bytes_[kWeights], batch.stream());
  }
  Fields sent = given;
  for (const Field field : {kRows, kWeights}) {
    if (staged[field] != 0) sent[field] = staged[field];
  }
  MoveArgs args = move_args(tag, local, results, sent);
  assign(args.biases, biases);
  if (is_elastic()) {
    args.in_topk_order = true, args.orders = local.routes.orders, args.order_width = local.topk;
  }
  if (local.is_expanded && staged[kRows] == 0 && routes.num_compact != 0) {
    args.slots = local.routes.slots, args.num_expanded = routes.num_rows;
  } else {
    args.in_arena = shape_.pulls && endpoint_.locate_rows(args);
  }
  endpoint_.launch_move(batch, args, shape_);
}

void ThroughputCall::return_rows(u64 stream, u64 tag, const Routes& routes, const Fields& given,
                                 const Fields& staged, const Fields& results, const Fields& biases,
                                 const Fields& returned, u64 scratch, u32 room, bool is_borrowed,
                                 bool sums_nodes) {
  Batch batch(endpoint_, stream, Replays::kOrdered);
  try_decode(batch, tag, routes, given, results, biases);
  ElasticArgs local = constants_.for_call(routes, given, staged);
  if (local.is_expanded && !local.returns_each_slot) {
    launch_local(batch, "reduce", local, routes.num_compact, true);
    assign(local.given, staged);
  }
  const ReturnScratch parts = return_scratch(scratch, routes);
  cu::driver().set_bytes(scratch, 0, parts.token_meta - scratch, batch.stream());
  cu::driver().set_bytes(parts.terms, 0xff, parts.end - parts.terms, batch.stream());
  local.token_meta = parts.token_meta, local.scratch = parts.is_token_in_rank;
  launch_local(batch, "address_returns", local, routes.num_compact, false);

  ElasticArgs back = constants_.args;
  back.routes.send_index = parts.send_index, back.routes.rank_prefix = parts.rank_prefix;
  back.routes.plan_id = parts.plan_id, back.tables = parts.plan.tables;
  back.num_tokens = num_returned(routes), back.num_compact = room;
  back.is_token_in_rank = parts.is_token_in_rank, back.slots_per_expert = parts.slots_per_expert;
  launch_plan(batch, tag, {call_, back, local.routes.plan_id, i32(room)});
  MoveArgs args = move_args(tag, back, {local.given[kRows], 0, 0, parts.token_meta}, returned);
  args.in_arena = is_borrowed && endpoint_.locate_rows(args);
  endpoint_.launch_move(batch, args, shape_);

  local = sum_args(routes, results, biases, returned, parts.terms, room);
  launch_local(batch, "index_returns", local, room, false);
  if (sums_nodes) launch_local(batch, "sum_nodes", local, routes.num_tokens, false);
  if (results[kRows] != 0)
    return launch_local(batch, "sum_returns", local, routes.num_tokens, true);
  cu::driver().copy(parts.outcome, endpoint_.outcome(), sizeof(Outcome), batch.stream());
}

void ThroughputCall::sum_later(u64 stream, const Routes& routes, const Fields& results,
                               const Fields& biases, const Fields& returned, u64 scratch, u32 room,
                               u32 blocks) const {
  const ReturnScratch parts = return_scratch(scratch, routes);
  ElasticArgs args = sum_args(routes, results, biases, returned, parts.terms, room);
  const Grid grid = local_grid(args, routes.num_tokens, true, blocks);
  endpoint_.launch_apart(stream, "sum_returns", grid, parts.outcome, &args);
}

ElasticArgs ThroughputCall::sum_args(const Routes& routes, const Fields& results,
                                     const Fields& biases, const Fields& returned, u64 terms,
                                     u32 room) const {
  ElasticArgs args = constants_.for_call(routes, returned, results);
  assign(args.biases, biases);
  args.token_meta = returned[kWeights], args.scratch = terms, args.num_rows = room;
  return args;
}

u32 ThroughputCall::plan_blocks(u32 num_tokens) const {
  const u32 num_tiles = divide_up(num_tokens, constants_.args.tile_tokens);
  return std::clamp(num_tiles, 1u, std::min(local_blocks_, kMaxPlanBlocks));
}

ThroughputCall::PlanScratch ThroughputCall::plan_scratch(u64 start, u32 num_tokens) const {
  Carver carve{start};
  const u64 experts = routes_by_ids_ ? sizeof(u32) * num_experts_ : 0;
  return {{carve(sizeof(u32) * plan_blocks(num_tokens) * (constants_.args.num_bins + 1)),
           carve(sizeof(u32)), carve(experts / num_ranks_), carve(experts), carve(experts)},
          carve(routes_by_ids_ ? u64{num_tokens} * field_bytes_[kWeights] : 0),
          carve.next};
}

ThroughputCall::ReturnScratch ThroughputCall::return_scratch(u64 start,
                                                             const Routes& routes) const {
  Carver carve{start};
  const u64 rows = num_returned(routes);
  return {carve(rows * num_ranks_),
          carve(sizeof(i32) * num_experts_),
          carve(rows * field_bytes_[kWeights]),
          carve(sizeof(i32) * rows * num_ranks_),
          carve(sizeof(i32) * num_ranks_ * num_ranks_),
          carve(sizeof(u64)),
          plan_scratch(carve(plan_scratch(0, rows).end), rows),
          carve(sizeof(Outcome)),
          carve(sizeof(i32) * std::max(routes.num_tokens * constants_.args.topk, 1u)),
          carve.next};
}

ElasticArgs ThroughputCall::dispatch_args(const Routes& routes, const Fields& given,
                                          const Fields& routing, const Fields& results) const {
  ElasticArgs args = constants_.for_call(routes, given, results);
  const PlanScratch scratch = plan_scratch(constants_.end_of_sent(routes), routes.num_tokens);
  args.tables = scratch.tables, args.token_meta = scratch.token_meta;
  args.is_token_in_rank = routing[0], args.slots_per_expert = routing[1];
  return args;
}

MoveArgs ThroughputCall::move_args(u64 tag, const ElasticArgs& local, const Fields& tokens,
                                   const Fields& rows) const {
  MoveArgs args{};
  args.call = call_, args.call.tag = tag;
  args.send_index = local.routes.send_index, args.rank_prefix = local.routes.rank_prefix;
  args.plan_id = local.routes.plan_id;
  args.num_tokens = local.num_tokens, args.num_rows = local.num_compact;
  assign(args.tokens, tokens);
  assign(args.rows, rows);
  assign(args.field_bytes, field_bytes_);
  args.topk = field_bytes_[kIds] != 0 ? local.topk : field_bytes_[kWeights] / sizeof(float);
  args.experts_per_rank = local.experts_per_rank, args.may_be_decoded = local.may_be_decoded;
  return args;
}

void ThroughputCall::try_decode(Batch& batch, u64 tag, const Routes& routes, const Fields& given,
                                const Fields& results, const Fields& biases,
                                const StatsVector& stats) const {
  if (decode_) decode_->launch(batch, tag, routes, given, results, biases, stats);
}

void ThroughputCall::launch_plan(Batch& batch, u64 tag, PlanArgs args) const {
  args.call.tag = tag;
  const Grid grid{plan_blocks(args.local.num_tokens), kElasticThreads, fit_router(args.local)};
  args.counts = true, args.places = grid.blocks == 1;
  batch.launch("plan", grid, &args);
  if (args.places) return;
  args.counts = false, args.places = true;
  batch.launch("plan", grid, &args);
}

// A warp that copies rows gets a buffer for bulk copies.
Grid ThroughputCall::local_grid(ElasticArgs& args, u32 num_rows, bool copies_rows,
                                u32 blocks) const {
  args.buffer_bytes = copies_rows ? buffer_bytes_ : 0;
  return {std::min(num_rows / kLocalWarps + 1, blocks), kElasticThreads,
          kLocalWarps * args.buffer_bytes};
}

void ThroughputCall::launch_local(Batch& batch, const char* kernel, ElasticArgs args, u32 num_rows,
                                  bool copies_rows) const {
  const Grid grid = local_grid(args, num_rows, copies_rows, local_blocks_);
  batch.launch_local(kernel, grid, &args);
}

}  // namespace deep_ep_fast
