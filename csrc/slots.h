// The kernel arguments of an ElasticBuffer's calls. Like protocol.h, it is compiled for the host
// and for the GPU. plan.py and interface.py in the reference describe the tensors.
#pragma once

#include "fabric.h"

namespace deep_ep_fast {

constexpr int kSlotThreads = 512;
constexpr int kMaxTopk = 64;

// The first argument of the kernels that work on this rank's own tensors, and never wait.
struct Group {
  const u32* has_moved_rows;
  const Atlas* atlas;  // Null on one node.
  i32 rank, num_ranks;
};

struct SlotRoutes {
  u64 send_index, rank_prefix, stamp, sent_ids, orders, tokens, slots, ends;
};

struct SlotSummary {
  u64 topk_idx, counts, rank_sums, expert_sums, metadata;
};

// How a dispatch's scratch begins. Each block's counts follow.
struct DispatchScratch {
  u32 most_tokens;  // The largest M of any rank.
  u32 counted_blocks;
};

struct SlotArgs {
  SlotRoutes routes;
  SlotSummary summary;
  u64 given[kNumFields], results[kNumFields];  // What a kernel reads and writes; 0 for none.
  u64 biases[2];
  Tally received;

  // A *note* is the words that travel beside a row. The first is 1 + a number, and 0 in padding.
  u64 notes, scratch;
  u32 note_words;

  u32 num_tokens, max_tokens, topk, index_bytes, experts_per_rank, alignment;
  u32 num_compact, num_rows;
  u32 row_bytes, num_scales, scale_bytes;  // The last is of one scale.
  u32 scales_pitch;                        // Between the columns of the result; 0 if row-major.
  u32 num_rank_sums;
  u32 tile_words;    // Of shared memory for each expert, with a bit for each row.
  u32 buffer_bytes;  // As in MoveArgs.
  i32 is_expanded, heeds_nodes, zeroes_gaps;
  i32 returns_each_slot;  // A combine sends expanded rows back as they are, and not their sum.
  ElementType element;
};

// A call that goes through the inbox, as low-latency calls do.
struct SlotExchangeArgs : ExchangeArgs {
  SlotArgs slots;
};

}  // namespace deep_ep_fast
