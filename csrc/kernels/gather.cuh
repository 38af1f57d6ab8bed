// Combine's data movement. A warp reads part of a token's row from each of its ranks, in their
// arenas or in our rings, and sums them in rank order or in that of their slots.
#pragma once

#include "move.cuh"
#include "sum.cuh"

namespace deep_ep_fast {

template <class Element>
struct Gather {
  static constexpr Direction kDirection = Direction::kGather;

  static __device__ void work(const Handshake& handshake, const MoveArgs& args, WarpBuffer& buffer,
                              Signaller&) {
    const Node& node = handshake.node;
    const Link link = token_link<kDirection>(handshake, args);
    Control* const theirs = link.is_ring() ? &region_of(node, lane_id())->control : nullptr;
    const u32 row_bytes = args.field_bytes[kRows];
    const u32 num_parts = (row_bytes + args.part_bytes - 1) / args.part_bytes;

    for (TokenQueue queue(node, args, link, num_parts); queue.advance();) {
      const bool was_sent = queue.index != TokenQueue::kNotSent;
      const bool is_staged = was_sent && link.is_ring();
      const u32 position = link.position(queue.index), slot = position / args.slot_rows;
      if (any_lane(is_staged)) {
        const u32* filled = &handshake.control.stream_progress[lane_id()][slot];
        const u32 fills = is_staged ? link.lap(queue.index) + 1 : 0;
        const auto awaited = [&] { return ballot(is_staged && !has_reached(filled, fills)); };
        if (!handshake.wait(kRings, awaited)) return;
        fence_bulk_global();
      }

      if (const u32 bytes = args.field_bytes[kWeights]; bytes != 0 && queue.part == 0) {
        const SumTarget target{args.tokens[kWeights] + u64{queue.token} * bytes, {}};
        const u64 weights = was_sent ? link.address(args, kWeights, position) : 0;
        sum_plain<Float32, u32>(in_turn(weights, queue.turn), target, bytes);
      }

      const u32 begin = queue.part * args.part_bytes;
      const u32 bytes = min(args.part_bytes, row_bytes - begin);
      const SumTarget whole{args.tokens[kRows], {args.biases[0], args.biases[1]}};
      const u64 offset = u64{queue.token} * row_bytes + begin;
      const u64 source = was_sent ? link.address(args, kRows, position) + begin : 0;
      const bool reads_ring = from_lane(is_staged, queue.turn & 31);
      sum_rows<Element>(buffer, in_turn(source, queue.turn),
                        reads_ring ? Reuse::kLikely : Reuse::kNever, whole + offset, bytes);

      // No fence: the rows' bytes have arrived here, so no later write can change what was read.
      __syncwarp();
      if (is_staged) add_relaxed(&theirs->token_progress[node.rank][slot], bytes);
    }
  }

  // All ones is a NaN in every element type.
  static __device__ void poison(const MoveArgs& args) {
    const auto set = [&](Field field) {
      fill<unsigned short>(args.tokens[field], u64(args.num_tokens) * args.field_bytes[field],
                           0xffff, threadIdx.x, blockDim.x);
    };
    set(kRows);
    set(kWeights);
  }
};

}  // namespace deep_ep_fast
