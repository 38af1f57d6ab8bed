// Where the rows between two ranks lie.
//
// In each pair, the *tokens' rank* holds the [T, ...] token tensors and the *rows' rank* holds the
// [N, ...] row tensors. If the row tensors are in the arena, the tokens' rank accesses them
// directly. If not, it uses a ring, and the rows' rank streams between that ring and its tensors.
//
// A ring lies in the staging of the rank that reads it, and is divided into ring slots. For each
// slot, the tokens' rank adds the row bytes that it has written or read to the other's
// `token_bytes`. The rows' rank adds 1 to the other's `stream_laps` each time it has emptied
// or filled the slot.
//
// A signal that frees a slot is relaxed, and PTX's memory model does not order it after our reads.
// The hardware does: the warp has stored the values that it read, or has waited for its bulk load,
// before it signals, and a load that has returned cannot see the peer's next write. A fence would
// also wait for the warp's stores, which takes longer than the copy.
#pragma once

#include "../sync/handshake.cuh"
#include "rows.cuh"

namespace deep_ep_fast {

enum class Direction { kScatter, kGather };

// By a whole warp. `awaited()` returns the ranks that are still missing.
template <class Awaited>
__device__ inline bool await_peers(const Handshake& handshake, Phase phase, Awaited awaited) {
  return wait_for(handshake.node, handshake.call,
                  {phase, handshake.epoch, handshake.call.timeout_ns},
                  [&](u64) { return awaited(); });
}

// The lanes for which it holds, as the ranks of that word.
__device__ inline RankSet lanes_in_word(int word, bool holds) {
  const u32 lanes = ballot(holds);
  return RankSet::of_words([=](int other) { return kRankWords == 1 || other == word ? lanes : 0; });
}

// Counters wrap, but never run half their range ahead of their reader.
__device__ inline bool has_reached(const u32* counter, u32 target) {
  return static_cast<i32>(load_acquire(counter) - target) >= 0;
}

// By one lane: adds to our counter of a ring slot in `theirs`, which is that peer's.
template <class Counters>
__device__ inline void add_progress(const Node& node, Control& theirs, int peer,
                                    Counters RingProgress::* counters, u32 ring_slot, u32 amount) {
  u32* const counter = &(theirs.rings.*counters)[node.rank][ring_slot];
  if (kPeerAtomics) return add_relaxed(counter, amount);
  // Another warp's older sum may land after ours. That warp then finds ours, and stores it again:
  // its second fence and our first are sequential, so it cannot miss our addition too.
  u32* const sum = &(node.region->control.own_rings.*counters)[peer][ring_slot];
  for (u32 seen = atomicAdd(sum, amount) + amount, stored = seen - 1; stored != seen;) {
    fence_sequential();  // Passes on the rows that the other warps have counted.
    store_relaxed(counter, stored = seen);
    fence_sequential();
    seen = load_relaxed(sum);
  }
}

// The rows that this rank shares with one peer, either in place or in a ring.
struct Link {
  u64 fields[kNumFields] = {};
  u32 num_rows = 0;
  u32 ring_rows = 0;     // 0 if the rows are reached in place.
  u32 num_expanded = 0;  // If not 0, `fields[kRows]` is the start of that many expanded rows.

  __device__ bool is_ring() const { return ring_rows != 0; }
  __device__ u32 position(u32 index) const { return is_ring() ? index % ring_rows : index; }
  __device__ u32 lap(u32 index) const { return index / ring_rows; }

  __device__ u64 address(const MoveArgs& args, Field field, u32 position) const {
    return fields[field] + u64{position} * args.field_bytes[field];
  }
};

// The ring from `writer` in `reader`'s staging holds one array for each field.
__device__ inline Link ring_link(const Handshake& handshake, const MoveArgs& args, int writer,
                                 int reader, u32 num_rows) {
  const Node& node = handshake.node;
  Link link;
  link.num_rows = num_rows;
  link.ring_rows = handshake.header_of(reader).ring_slots * args.ring_slot_rows;
  u64 address = address_of(region_of(node, reader)) + node.staging_offset;
  address += writer * node.staging_bytes_per_peer;
  for (int field = 0; field < kNumFields; ++field) {
    link.fields[field] = address;
    address += (link.ring_rows * args.field_bytes[field] + 127) / 128 * 128;
  }
  return link;
}

// Where this rank's tokens lie on a peer.
template <Direction kDirection>
__device__ inline Link token_link(const Handshake& handshake, const MoveArgs& args, int peer) {
  const Node& node = handshake.node;
  if (peer >= node.num_ranks) return {};
  const Header& header = handshake.header_of(peer);
  if (peer != node.rank && !header.in_arena) {
    return kDirection == Direction::kScatter
               ? ring_link(handshake, args, node.rank, peer, header.num_rows)
               : ring_link(handshake, args, peer, node.rank, header.num_rows);
  }
  Link link;
  link.num_rows = header.num_rows, link.num_expanded = header.num_expanded;
  for (int field = 0; field < kNumFields; ++field) {
    const Location location = header.fields[field];
    const u64 tensor = peer == node.rank ? args.rows[field]
                                         : node.region->mappings.segments[peer][location.segment] +
                                               location.offset;
    const bool is_expanded = field == kRows && link.num_expanded != 0;
    link.fields[field] =
        tensor + (is_expanded ? 0 : u64(header.first_row) * args.field_bytes[field]);
  }
  return link;
}

// Hands a warp its share of this rank's tokens, in rising order. A token may be cut into parts.
// Tickets and indices are fetched ahead, so that their latency hides behind the work.
class TokenQueue {
 public:
  static constexpr u32 kNotSent = 0xffffffffu;
  u32 token, part;
  PerRank<u32> index;      // The token's index among those that the peer gets, or kNotSent.
  PerRank<u32> first_row;  // In a scatter to expanded rows: the token's first on the peer.
  i32 term_rank;           // Of a sum in top-k order: whose row is the lane's term, or -1.

  __device__ TokenQueue(const Node& node, const MoveArgs& args, const PerRank<Link>& links,
                        u32 num_parts)
      : node_(node), args_(args), links_(links), num_parts_(num_parts) {
    draw();
    look_ahead();
  }

  __device__ bool advance() {
    token = next_ticket_ / num_parts_;
    part = next_ticket_ % num_parts_;
    if (token >= args_.num_tokens) return false;
    // The peer's own count bounds the index, so no handle can lead outside its tensors.
    index = PerRank<u32>::of([&](int peer) {
      return next_index_[peer] < links_[peer].num_rows ? next_index_[peer] : kNotSent;
    });
    term_rank = next_term_rank_, first_row = next_first_row_;
    look_ahead();
    return true;
  }

 private:
  const Node& node_;
  const MoveArgs& args_;
  const PerRank<Link>& links_;
  const u32 num_parts_;
  u32 drawn_ = 0, next_ticket_;
  PerRank<u32> next_index_, next_first_row_;
  i32 next_term_rank_;

  __device__ void draw() {
    if (lane_id() == 0) drawn_ = draw_ticket(&node_.region->control.token_ticket);
  }

  __device__ void look_ahead() {
    next_ticket_ = from_lane(drawn_, 0);
    const u32 next_token = next_ticket_ / num_parts_;
    for (int word = 0; word < kRankWords; ++word) {
      const int peer = 32 * word + lane_id();
      next_index_[peer] = next_first_row_[peer] = kNotSent;
      if (next_token >= args_.num_tokens || peer >= node_.num_ranks) continue;
      const u32 entry = next_token * node_.num_ranks + peer;
      next_index_[peer] = __ldg(at<u32>(args_.send_index) + entry);
      if (args_.send_rows != 0) next_first_row_[peer] = __ldg(at<u32>(args_.send_rows) + entry);
    }
    next_term_rank_ = args_.in_topk_order ? -1 : lane_id();
    if (args_.in_topk_order && next_token < args_.num_tokens && lane_id() < args_.order_width) {
      next_term_rank_ = __ldg(at<i32>(args_.orders) + next_token * args_.order_width + lane_id());
    }
    draw();
  }
};

}  // namespace deep_ep_fast
