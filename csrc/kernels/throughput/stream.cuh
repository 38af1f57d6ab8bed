// The rows' rank's end of the rings: copies ring slots to or from this rank's row tensors, when
// those are not in the arena. A scatter empties the rings in our staging, and a gather fills the
// peers'. Either waits on `token_bytes`, and then adds to the peer's `stream_laps` (see
// links.cuh).
//
// A warp holds one ticket for each peer that it serves, and runs whichever is ready. Every block
// serves all peers. So one stalled pair never holds up another, and one resident block is enough.
#pragma once

#include "links.cuh"
#include "signaller.cuh"

namespace deep_ep_fast {

// Whether this lane's peer is among those that this warp serves. In a wide node, warps take turns
// at the words of a rank set, of which there are fewer than `max_warps`.
__device__ inline bool serves_peer(bool has_rows, u32 max_warps) {
  const u32 peers = ballot(has_rows), warp = warp_id() / kRankWords;
  const u32 num_warps = (max_warps + kRankWords - 1 - warp_id() % kRankWords) / kRankWords;
  const u32 num_teams = min(num_warps, __popc(peers));
  if (!has_rows || warp >= num_warps / num_teams * num_teams) return false;
  return lanes_below(peers) % num_teams == warp % num_teams;
}

template <class Operation>
__device__ inline bool stream_rows(const Handshake& handshake, const MoveArgs& args,
                                   WarpBuffer& buffer, Signaller& signaller) {
  constexpr bool kFills = Operation::kDirection == Direction::kGather;
  const Node& node = handshake.node;
  const int lane = lane_id(), word = warp_id() % kRankWords, peer = 32 * word + lane;
  const bool exists = peer < node.num_ranks;
  const RowRange range(node, args.rank_prefix, exists ? peer : 0);
  Link ring;
  u32 ticket = 0;
  if (serves_peer(exists && peer != node.rank && range.count > 0, args.stream_warps)) {
    ring = kFills ? ring_link(handshake, args, node.rank, peer, range.count)
                  : ring_link(handshake, args, peer, node.rank, range.count);
    ticket = draw_ticket(&handshake.control.stream_ticket[peer]);
  }

  u32 pending_signal = 0;
  for (int served = 0;;) {  // A lane.
    const u32 index = ticket * args.ring_slot_rows;
    const bool has_work = index < ring.num_rows;
    if (!any_lane(has_work)) break;
    u32 position = 0, count = 0, target = 0;
    if (has_work) {
      position = ring.position(index);
      count = min(args.ring_slot_rows, ring.num_rows - index);
      // To fill a slot, all earlier laps must be read. To empty it, this lap must be written too.
      target =
          (ring.lap(index) * args.ring_slot_rows + (kFills ? 0 : count)) * args.field_bytes[kRows];
    }
    const u32 ring_slot = position / args.ring_slot_rows;
    u32 ready = 0;
    const auto awaited = [&] {
      ready = ballot(has_work &&
                     has_reached(&handshake.control.rings.token_bytes[peer][ring_slot], target));
      if (ready == 0) signaller.flush(pending_signal);
      return ready != 0 ? RankSet{} : lanes_in_word(word, has_work);
    };
    if (!await_peers(handshake, kRings, awaited)) return false;
    fence_bulk_global();

    const u32 later = ready & ~((2u << served) - 1);  // Serves the ready peers round-robin.
    served = lowest_lane(later != 0 ? later : ready);
    if (lane == served) ticket = draw_ticket(&handshake.control.stream_ticket[peer]);

    const auto in_tensor = [&](Field field) {
      return args.rows[field] + u64(range.first + index) * args.field_bytes[field];
    };
    const auto source = [&](Field field) {
      return from_lane(kFills ? in_tensor(field) : ring.address(args, field, position), served);
    };
    const auto destination = [&](Field field) -> u64 {
      return lane != served ? 0 : kFills ? ring.address(args, field, position) : in_tensor(field);
    };
    const u32 num_rows = from_lane(count, served);
    const auto copy_small_fields = [&] {
      signaller.flush(pending_signal);
#pragma unroll
      for (int i = kFills ? kWeights : kScales; i < kNumFields; ++i) {
        const u32 bytes = num_rows * args.field_bytes[i];
        if (bytes != 0) copy_plain<2>(source(Field(i)), destination(Field(i)), bytes);
      }
      return true;
    };
    Operation::stream(args, buffer, from_lane(range.first + index, served), num_rows,
                      from_lane(ring.address(args, kRows, position), served), copy_small_fields);

    __syncwarp();
    if (lane != served) continue;
    if (kFills) {
      pending_signal = Signaller::encode(peer, ring_slot);
    } else {
      // This frees the ring slot with no fence; links.cuh says why that is safe.
      add_progress(node, region_of(node, peer)->control, peer, &RingProgress::stream_laps,
                   ring_slot, 1);
    }
  }
  signaller.flush(pending_signal);
  bulk_wait_read();  // The caller reuses the shared-memory buffer.
  __syncwarp();
  return true;
}

}  // namespace deep_ep_fast
