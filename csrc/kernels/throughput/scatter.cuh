// Dispatch's data movement. A warp reads a token once and stores it on each of the token's ranks.
// move.cuh has the steps around this.
//
// A row for a peer's arena goes straight to its final place, and the closing barrier tells the peer
// that it is there. If the peer's rows are expanded, that is the token's first place there, and the
// peer copies the repeats. Any other row goes into a ring on the peer: the warp waits until the
// peer has emptied that ring slot, stores the row, and queues a signal that adds to the peer's
// `token_bytes`.
#pragma once

#include "move.cuh"

namespace deep_ep_fast {

struct Scatter {
  static constexpr Direction kDirection = Direction::kScatter;

  static __device__ void work(const Handshake& handshake, const MoveArgs& args, WarpBuffer& buffer,
                              Signaller& signaller) {
    const Node& node = handshake.node;
    const RowRange last(node, args.rank_prefix, node.num_ranks - 1);
    const u32 num_workers = blockDim.x - 32;
    fill_empty_rows(args, last.first + last.count, blockIdx.x * num_workers + threadIdx.x,
                    gridDim.x * num_workers);

    const auto links =
        PerRank<Link>::of([&](int peer) { return token_link<kDirection>(handshake, args, peer); });
    u32 pending_signal = 0;
    for (TokenQueue queue(node, args, links, 1); queue.advance();) {
#pragma unroll 1
      for (int word = 0; word < kRankWords; ++word) {
        if (!send(handshake, args, buffer, signaller, queue, links.values[word], word,
                  pending_signal))
          return;
      }
    }
    signaller.flush(pending_signal);
  }

  template <class SmallFields>
  static __device__ void stream(const MoveArgs& args, WarpBuffer& buffer, u32 row, u32 num_rows,
                                u64 ring_slot, SmallFields copy_small_fields) {
    const u32 bytes = args.field_bytes[kRows];
    const u64 target = lane_id() == 0 ? args.rows[kRows] + u64{row} * bytes : 0;
    copy_rows(buffer, ring_slot, Reuse::kLikely, target, num_rows * bytes, copy_small_fields);
  }

  static __device__ void poison(const MoveArgs& args) {
    fill_empty_rows(args, 0, threadIdx.x, blockDim.x);
  }

 private:
  // Sends the queue's token to the ranks of one word. Returns false if the call has failed.
  static __device__ bool send(const Handshake& handshake, const MoveArgs& args, WarpBuffer& buffer,
                              Signaller& signaller, const TokenQueue& queue, const Link& link,
                              int word, u32& pending_signal) {
    const u32 peer = 32 * word + lane_id(), index = queue.index[peer];
    const bool is_sent = index != TokenQueue::kNotSent;
    if (!any_lane(is_sent)) return true;
    const bool is_staged = is_sent && link.is_ring();
    const u32 position = link.position(index), ring_slot = position / args.ring_slot_rows;
    const auto source = [&](Field field) {
      return args.tokens[field] + u64{queue.token} * args.field_bytes[field];
    };
    const auto target = [&](Field field) -> u64 {
      return is_sent ? link.address(args, field, position) : 0;
    };
    const auto await_room_and_send_small_fields = [&] {
      signaller.flush(pending_signal);
      if (any_lane(is_staged)) {
        const u32* emptied = &handshake.control.rings.stream_laps[peer][ring_slot];
        const u32 lap = is_staged ? link.lap(index) : 0;
        const auto awaited = [&] {
          return lanes_in_word(word, lap != 0 && !has_reached(emptied, lap));
        };
        if (!await_peers(handshake, kRings, awaited)) return false;
        fence_bulk_global();
      }
      if (const u32 bytes = args.field_bytes[kScales]) {
        copy_plain<2>(source(kScales), target(kScales), bytes);
      }
      const u64 weights = args.field_bytes[kWeights] != 0 ? source(kWeights) : 0;
      if (args.field_bytes[kIds] == 0) {
        if (weights != 0) copy_plain<2>(weights, target(kWeights), args.field_bytes[kWeights]);
      } else {
        send_slots(args, word, source(kIds), weights, target(kIds), target(kWeights));
      }
      return true;
    };
    u64 row_target = target(kRows);
    if (link.num_expanded != 0) {  // A row past the end is one that a row budget drops.
      const bool fits = is_sent && queue.first_row[peer] < link.num_expanded;
      row_target = fits ? link.address(args, kRows, queue.first_row[peer]) : 0;
    }
    if (!copy_rows(buffer, source(kRows), kIsWideNode ? Reuse::kLikely : Reuse::kNever, row_target,
                   args.field_bytes[kRows], await_room_and_send_small_fields)) {
      return false;
    }
    if (is_staged) pending_signal = Signaller::encode(peer, ring_slot);
    return true;
  }

  // Each rank gets local ids and the weights for its own experts, and -1 and 0 for the others.
  static __device__ void send_slots(const MoveArgs& args, int word, u64 ids, u64 weights,
                                    u64 id_target, u64 weight_target) {
    const u32 targets = ballot(id_target != 0),
              index_bytes = args.field_bytes[kIds] == 8 * args.topk ? 8 : 4;
#pragma unroll 1
    for (int base = 0; base < args.topk; base += 32) {
      const int slot = base + lane_id();
      const bool exists = slot < args.topk;
      const i32 expert = exists ? id_at(ids, index_bytes, slot) : -1;
      const u32 weight = exists && weights != 0 ? __ldg(at<u32>(weights) + slot) : 0;
#pragma unroll 1
      for (u32 left = targets; left != 0; left &= left - 1) {
        const int lane = lowest_lane(left), rank = 32 * word + lane;
        const i32 local = expert - rank * args.experts_per_rank;
        const bool is_theirs = local >= 0 && local < args.experts_per_rank;
        const u64 their_ids = from_lane(id_target, lane);
        u32* their_weights = at<u32>(from_lane(weight_target, lane));
        if (exists) set_id(their_ids, index_bytes, slot, is_theirs ? local : -1);
        if (exists && weights != 0) __stcg(their_weights + slot, is_theirs ? weight : 0);
      }
    }
  }
};

}  // namespace deep_ep_fast
