// The arguments of the kernels that plan routes and lay out rows. Like protocol.h, it is compiled
// for the host and for the GPU. plan.py and interface.py in the reference describe the tensors.
#pragma once

#include "rdma.h"

namespace deep_ep_fast {

constexpr int kElasticThreads = 512;
constexpr int kMaxTopk = 64;

// The first argument of the kernels that work on this rank's own tensors, and never wait.
struct Group {
  const u32* has_moved_rows;
  const TopologyTable* topology;  // Null on one node.
  i32 rank, num_ranks;
};

// A Buffer's routes have only the first three.
struct ElasticRoutes {
  u64 send_index, rank_prefix, plan_id, sent_ids, orders, tokens, slots, ends, send_rows;
};

struct ElasticSummary {
  u64 topk_idx, counts, rank_sums, expert_sums, metadata, overflowed;
};

// What the plan kernel leaves for the later kernels of its dispatch.
struct PlanTables {
  u64 run_counts;       // [blocks, bins + 1]; throughput/router.cuh describes them.
  u64 most_tokens;      // [1]: the largest M of any rank.
  u64 counts;           // [L]: the slots that name each local expert.
  u64 first_rows;       // [R, L]: where each source's expanded rows begin on this rank.
  u64 sent_first_rows;  // [E]: where this rank's begin on each expert's rank.
};

constexpr int kTokenBits = 20;

struct ElasticArgs {
  ElasticRoutes routes;
  ElasticSummary summary;
  u64 given[kNumFields], results[kNumFields];  // What a kernel reads and writes; 0 for none.
  u64 biases[2];
  StatsVector received;

  PlanTables tables;

  // Token metadata is the words that travel beside a row; all are 0 in padding. In a dispatch they
  // are 1 + (source rank << kTokenBits | token), each slot's expert + 1, any weights, and if
  // expanded each slot's index among its source's for that expert.
  u64 token_meta, scratch;
  u32 token_meta_words;

  u32 num_tokens, max_tokens, topk, index_bytes, experts_per_rank;
  u32 alignment;  // 0 in a Buffer.
  u32 num_compact, num_rows;
  u32 row_bytes, num_scales, scale_bytes;  // `scale_bytes` is the size of one scale.
  u32 scales_pitch;  // The stride between the result's columns; 0 if row-major.
  u32 num_rank_sums;
  u32 buffer_bytes;  // As in MoveArgs.
  i32 is_expanded, heeds_nodes, zeroes_gaps;
  i32 returns_rows;       // A combine sends its rows back as a dispatch of their own.
  i32 returns_each_slot;  // It sends expanded rows back as they are, and not their sum.
  ElementType element;
};

struct PlanArgs {
  Call call;
  ElasticArgs local;
  u64 is_token_in_rank, slots_per_expert;  // 0 if the ids decide, as in an ElasticBuffer.
  u64 earlier_plan_id = 0;  // The plan whose rows now go back. It must be the same on all ranks.
  i32 fixed_rows = 0;
  u32 num_bins = 0;            // The ranks, and if the ids decide, then the experts.
  u32 tile_tokens = 0;         // A multiple of 32.
  i32 counts = 0, places = 0;  // The two passes. With several blocks, each is a launch of its own.
};

// A call that goes through the receive buffer, as low-latency calls do.
struct ElasticExchangeArgs : ExchangeArgs {
  ElasticArgs slots;
};

}  // namespace deep_ep_fast
