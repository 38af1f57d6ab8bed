// Combine's data movement. A warp reads part of a token's row from each of the token's ranks, and
// sums the parts in rank order or in top-k order. move.cuh has the steps around this.
//
// A row in a peer's arena is read in place, once that peer's header has arrived. Any other row
// comes through a ring in our staging: the warp waits for the peer to fill the ring slot, and then
// adds the bytes that it has read to the peer's `token_bytes`, which frees the slot.
//
// With kExpanded, this rank's rows are expanded. It sums each token's into the ring, so peers see
// the same compact rows either way. K is then at most 32, so that lane k can handle top-k slot k.
#pragma once

#include "../common/sum.cuh"
#include "move.cuh"

namespace deep_ep_fast {

template <class Element, bool kExpanded = false>
struct Gather {
  static constexpr Direction kDirection = Direction::kGather;

  static __device__ void work(const Handshake& handshake, const MoveArgs& args, WarpBuffer& buffer,
                              Signaller&) {
    const Node& node = handshake.node;
    const auto links =
        PerRank<Link>::of([&](int peer) { return token_link<kDirection>(handshake, args, peer); });
    const RankSet in_rings =
        handshake.members.where([&](int peer) { return links[peer].is_ring(); });
    const auto controls = PerRank<Control*>::of([&](int peer) {
      return links[peer].is_ring() ? &region_of(node, peer)->control : nullptr;
    });
    const u32 row_bytes = args.field_bytes[kRows];
    const u32 num_parts = (row_bytes + args.part_bytes - 1) / args.part_bytes;
    const u32 first_own_row = handshake.header_of(node.rank).first_row;

    for (TokenQueue queue(node, args, links, num_parts); queue.advance();) {
      const RankSet senders = handshake.members.where(
          [&](int peer) { return queue.index[peer] != TokenQueue::kNotSent; });
      const RankSet staged = senders & in_rings;
      const auto positions =
          PerRank<u32>::of([&](int peer) { return links[peer].position(queue.index[peer]); });
      const auto ring_slot = [&](int peer) { return positions[peer] / args.ring_slot_rows; };
      const auto rows_of = [&](Field field, u32 offset) {
        return PerRank<u64>::of([&](int peer) {
          return senders.has(peer) ? links[peer].address(args, field, positions[peer]) + offset : 0;
        });
      };
      u64 own_term = 0;
      if (kExpanded && senders.has(node.rank))
        own_term = term_of(args, first_own_row + positions.get(node.rank));
      if (staged.any()) {
        const auto laps = PerRank<u32>::of([&](int peer) {
          return staged.has(peer) ? links[peer].lap(queue.index[peer]) + 1 : 0;
        });
        const auto is_empty = [&](int peer) {
          return !has_reached(&handshake.control.rings.stream_laps[peer][ring_slot(peer)],
                              laps[peer]);
        };
        if (!await_peers(handshake, kRings, [&] { return staged.where(is_empty); })) return;
        fence_bulk_global();
      }

      // Whose row is that term of the token's sum, or -1. Only a wide node has more terms than
      // lanes.
      const auto rank_at = [&](u32 term) -> int {
        if (!kIsWideNode || (args.in_topk_order && term < 32)) return queue.term_rank;
        if (!args.in_topk_order) return senders.at(term);
        return term < args.order_width ? at<i32>(args.orders)[queue.token * args.order_width + term]
                                       : -1;
      };
      const u32 num_terms = kIsWideNode ? senders.size() : 32;
      if (const u32 bytes = args.field_bytes[kWeights]; bytes != 0 && queue.part == 0) {
        const PerRank<u64> weights = rows_of(kWeights, 0);
        sum_units<Float32, u32>(
            max(num_terms, 32), [&](u32 term) { return weights.get(rank_at(term)); },
            {args.tokens[kWeights] + u64{queue.token} * bytes, {}}, bytes);
      }

      const u32 begin = queue.part * args.part_bytes;
      const u32 bytes = min(args.part_bytes, row_bytes - begin);
      const SumTarget whole{args.tokens[kRows], {args.biases[0], args.biases[1]}};
      const SumTarget target = whole + (u64{queue.token} * row_bytes + begin);
      PerRank<u64> sources = rows_of(kRows, begin);
      if constexpr (kExpanded) {
        const u64 own = own_sum(buffer, own_term != 0 ? own_term + begin : 0, target.result, bytes);
        if (lane_id() == node.rank % 32) sources[node.rank] = own;
        const bool is_whole = own == target.result && senders.size() == 1;
        if (is_whole && (args.biases[0] | args.biases[1]) == 0) continue;
      }
      if (num_terms > 32) {
        sum_many<Element>(
            num_terms, [&](u32 term) { return sources.get(rank_at(term)); }, target, bytes,
            row_bytes);
      } else {
        const int rank = rank_at(lane_id());
        sum_rows<Element, true>(buffer, sources.get(rank),
                                staged.has(max(rank, 0)) ? Reuse::kLikely : Reuse::kNever, target,
                                bytes);
      }

      // This frees the ring slot with no fence; links.cuh says why that is safe.
      __syncwarp();
      staged.for_each([&](int peer) {
        add_progress(node, *controls[peer], peer, &RingProgress::token_bytes, ring_slot(peer),
                     bytes);
      });
    }
  }

  template <class SmallFields>
  static __device__ void stream(const MoveArgs& args, WarpBuffer& buffer, u32 row, u32 num_rows,
                                u64 ring_slot, SmallFields copy_small_fields) {
    const u32 bytes = args.field_bytes[kRows];
    if constexpr (kExpanded) {
      u64 term = term_of(args, row);
#pragma unroll 1
      for (u32 i = 0; i < num_rows; ++i) {
        const u64 next = i + 1 < num_rows ? term_of(args, row + i + 1) : 0;
        sum_or_copy<Element>(buffer, term, ring_slot + i * bytes, bytes,
                             [&] { return i != 0 || copy_small_fields(); });
        term = next;
      }
    } else {
      copy_rows(buffer, args.rows[kRows] + u64{row} * bytes, Reuse::kNever,
                lane_id() == 0 ? ring_slot : 0, num_rows * bytes, copy_small_fields);
    }
  }

  static __device__ void poison(const MoveArgs& args) {
    poison_sums(args.tokens[kRows], u64(args.num_tokens) * args.field_bytes[kRows], 0, 1);
    poison_sums(args.tokens[kWeights], u64(args.num_tokens) * args.field_bytes[kWeights], 0, 1);
  }

 private:
  // The expanded row of the lane's top-k slot in that compact row, or 0.
  static __device__ u64 term_of(const MoveArgs& args, u32 row) {
    if (lane_id() >= args.order_width) return 0;
    const u32 place = __ldg(at<u32>(args.slots) + u64{row} * args.order_width + lane_id());
    return place < args.num_expanded ? args.rows[kRows] + u64{place} * args.field_bytes[kRows] : 0;
  }

  // Where this rank's term of one of its own tokens lies, or 0. Several rows are first summed into
  // the result, since that sum is rounded as a peer's would be.
  static __device__ u64 own_sum(WarpBuffer& buffer, u64 term, u64 result, u32 bytes) {
    const u32 terms = ballot(term != 0);
    if (__popc(terms) <= 1) return terms == 0 ? 0 : from_lane(term, lowest_lane(terms));
    sum_rows<Element>(buffer, term, Reuse::kNever, {result, {}}, bytes);
    fence_bulk_global();  // A bulk load may read what these ordinary stores have written.
    __syncwarp();
    return result;
  }
};

}  // namespace deep_ep_fast
