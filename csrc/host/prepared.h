// Calls whose kernels and arguments are chosen once. What is left for each call is its addresses,
// its numbers of rows, and the launches.
#pragma once

#include <optional>

#include "decode.h"
#include "endpoint.h"

namespace deep_ep_fast {

// A throughput call, of either class of buffer and on any topology. Its rows move in compact form,
// as `staged` tensors, unless they can go straight to or from expanded rows. With `decode`, that
// kernel comes first, and does the call if all ranks have few tokens.
class ThroughputCall {
 public:
  // `field_bytes` are those of a staged row. Kernels that wait for no peer get up to
  // `local_blocks`, and each of their warps `buffer_bytes` of shared memory.
  ThroughputCall(Endpoint& endpoint, const Call& call, const Constants& constants,
                 const std::array<u32, kNumFields>& field_bytes, const MoveShape& shape,
                 u32 local_blocks, u32 buffer_bytes, const std::optional<DecodeCall>& decode);

  // The size of a first dispatch's `sent`, which ends with the plan's scratch memory.
  u64 sent_words(u32 num_tokens) const;
  u64 return_scratch_bytes(const Routes& routes) const { return return_scratch(0, routes).end; }

  // Exchanges the counts for a host that waits for them. A Buffer's `routing` is its
  // is_token_in_rank and its slots per expert.
  void plan(u64 stream, u64 tag, u64 request_id, const Routes& routes, const Fields& given,
            const Fields& routing);

  // A first dispatch without a host sync plans too. A result may be the staged tensor itself. A
  // late peer may write after a timeout, so peers write only what is borrowed from the arena's pool
  // for results: nothing, the four staged tensors, or those and the expanded rows.
  void dispatch(u64 stream, u64 tag, const Routes& routes, Fields given, const Fields& routing,
                bool plans, const Fields& staged, const Fields& results, const StatsVector& stats,
                int num_borrowed);

  // `staged` has 0 where the given tensor is sent as it is.
  void combine(u64 stream, u64 tag, const Routes& routes, const Fields& given, const Fields& staged,
               const Fields& results, const Fields& biases);

  // In place of `combine`, where nothing may be summed on the way: the rows go back as a dispatch
  // of their own, into `room` rows of `returned`, and the token's rank adds them up.
  void return_rows(u64 stream, u64 tag, const Routes& routes, const Fields& given,
                   const Fields& staged, const Fields& results, const Fields& biases,
                   const Fields& returned, u64 scratch, u32 room, bool is_borrowed,
                   bool sums_nodes);

  // Ends a `return_rows` that was given no results, on any stream and with up to `blocks`.
  void sum_later(u64 stream, const Routes& routes, const Fields& results, const Fields& biases,
                 const Fields& returned, u64 scratch, u32 room, u32 blocks) const;

 private:
  struct PlanScratch {
    PlanTables tables;
    u64 token_meta, end;
  };
  struct ReturnScratch {
    u64 is_token_in_rank, slots_per_expert, token_meta, send_index, rank_prefix, plan_id;
    PlanScratch plan;
    u64 outcome, terms, end;
  };

  bool is_elastic() const { return constants_.args.alignment != 0; }
  u32 plan_blocks(u32 num_tokens) const;
  PlanScratch plan_scratch(u64 start, u32 num_tokens) const;
  ReturnScratch return_scratch(u64 start, const Routes& routes) const;
  u32 num_returned(const Routes& routes) const {
    return constants_.args.returns_each_slot ? routes.num_rows : routes.num_compact;
  }
  ElasticArgs sum_args(const Routes& routes, const Fields& results, const Fields& biases,
                       const Fields& returned, u64 terms, u32 room) const;
  ElasticArgs dispatch_args(const Routes& routes, const Fields& given, const Fields& routing,
                            const Fields& results) const;
  MoveArgs move_args(u64 tag, const ElasticArgs& local, const Fields& tokens,
                     const Fields& rows) const;
  void try_decode(Batch& batch, u64 tag, const Routes& routes, const Fields& given,
                  const Fields& results, const Fields& biases, const StatsVector& stats = {}) const;
  void launch_plan(Batch& batch, u64 tag, PlanArgs args) const;
  Grid local_grid(ElasticArgs& args, u32 num_rows, bool copies_rows, u32 blocks) const;
  void launch_local(Batch& batch, const char* kernel, ElasticArgs args, u32 num_rows,
                    bool copies_rows) const;

  Endpoint& endpoint_;
  const Call call_;
  const Constants constants_;
  const std::array<u32, kNumFields> field_bytes_;
  const MoveShape shape_;
  const std::optional<DecodeCall> decode_;
  const u32 local_blocks_, buffer_bytes_;
  const u32 num_ranks_, num_experts_;
  const bool routes_by_ids_;  // An ElasticBuffer's first dispatch.
};

}  // namespace deep_ep_fast
