// The arguments of the kernels that plan routes and lay out rows. Like protocol.h, it is compiled
// for the host and for the GPU. plan.py and interface.py in the reference describe the tensors.
#pragma once

#include "protocol.h"

namespace deep_ep_fast {

constexpr int kElasticThreads = 512;
constexpr int kMaxTopk = 64;
constexpr i32 kTooManyExperts = -0x70000001;  // As in the reference's validation.py.
constexpr u32 kSmallestPutBytes = 32 << 10;  // Fewer rows than that go to a remote rank in one put.

// The first argument of the kernels that work on this rank's own tensors, and never wait.
struct Group {
  const Outcome* outcome;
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
  u64 run_counts;       // [blocks, bins + 1]; throughput/planner.cuh describes them.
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
  u64 is_token_in_rank, slots_per_expert;  // A Buffer's routing; 0 if the ids decide.
  u32 num_bins;                            // The ranks, and if the ids decide, then the experts.
  u32 tile_tokens;                         // A multiple of 32.
  Divisor by_topk, by_experts_per_rank, by_ranks;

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
  i32 returns_each_slot;  // A combine sends expanded rows back as they are, and not their sum.
  i32 may_be_decoded;     // A decode kernel comes first, and may leave the others nothing to do.
  ElementType element;
};

struct PlanArgs {
  Call call;
  ElasticArgs local;
  u64 earlier_plan_id = 0;  // The plan whose rows now go back. It must be the same on all ranks.
  i32 fixed_rows = 0;
  i32 counts = 0, places = 0;  // The two passes. With several blocks, each is a launch of its own.
  i32 reads_maps = 0;          // A launch before those: throughput/routing_map.cuh.
};

// Where a decode call's data lies in a receive slot. decode/send.cuh and combine.cuh describe it.
struct RecvLayout {
  struct Area {
    u64 offset;
    u64 pitch;  // Between the parts of two sources; 0 if they share one.
  };
  Area counts, slots, rows;
  Area sends;  // Between nodes: a send buffer for each remote rank, with the same three areas.
  u64 row_stride;
  u64 max_tokens;  // Of each rank. It may be less than M.
  u64 returns_by_rank;
  u64 slot_bytes;
};

// A dispatch's items are the pieces in which warps send tokens: piece * T + token. A combine's are
// the chunks in which they sum them: token * chunks + chunk.
struct ExchangeWork {
  Divisor items;   // T, or the chunks of a token.
  Divisor pieces;  // Of a row that a dispatch delivers, or that a combine sends.
  u32 num_items, part_bytes;
  u32 run;              // The chunks that a warp casts in a piece, or sums in all.
  i32 stages_own_rows;  // Otherwise they are read where they lie.
  u64 token_bytes;      // Of a dispatch's input, before any cast.
  u32 local_tickets;    // For the header, and for the shares of the NVLink peers' rows.
  u32 puts_per_peer;    // The most in which the rows go to a remote rank. A block makes each.
};

// Of a padded dispatch of FP4 rows. Their scales are swizzled, unless `scales_pitch` is 0.
struct Fp4Scales {
  u64 given_scales;  // Floats: the global scale of a cast. Otherwise one for each token, or none.
  u64 row_scales;    // Where those of the tokens arrive.
};

// Of a padded combine that overlaps a GEMM: a word for each block of an expert's rows.
struct RowSignals {
  u64 address, value, block_rows;
  u64 num_sms;
  u64 routes_left;  // Scratch memory, as large as the plan's routes.
};

// Decode dispatch and combine. A call with a hook is launched twice: to send, and to receive.
struct ExchangeArgs {
  Call call;
  i32 sends, receives;
  i32 hook_cell;  // Where in `hooks` the first launch leaves its state for the second.
  i32 is_captured;
  i32 has_too_many_tokens;  // For the receive slot. This rank then sends only its header.
  i32 sums_by_node;         // Whether a combine rounds the sum of each node's rows.
  u32 hidden;
  Cast cast;
  ExchangeWork work;
  RecvLayout layout;
  ElasticArgs local;
  PlanLayout plan;  // Of padded rows, as addresses.
  StatsVector waited;
  i32 is_fp4;
  Fp4Scales fp4;
  RowSignals signals;
  u64 recv_buffers[kMaxPeers];  // Of each rank of this node.
};

}  // namespace deep_ep_fast
