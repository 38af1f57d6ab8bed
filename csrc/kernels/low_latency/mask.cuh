// Changes or reads the mask, in stream order so that graph replays follow it. One warp.
#pragma once

#include "waits.cuh"

namespace deep_ep_fast {

// Leaves behind all calls so far, failed or not, without waiting for any peer.
__device__ inline void start_generation(const Node& node, const MaskArgs& args) {
  Control& control = node.region->control;
  // Each rank clears the ring counters that it writes, since its own late kernel may have raised
  // them. Our next header releases this.
  for (int peer = 0; peer < node.num_ranks; ++peer) {
    Control& theirs = region_of(node, peer)->control;
    for (int slot = lane_id(); slot < kMaxRingSlots; slot += 32) {
      theirs.token_progress[node.rank][slot] = theirs.stream_progress[node.rank][slot] = 0;
    }
  }
  control.partial_epochs[lane_id()] = args.epoch;
  if (lane_id() < kNumPhases) node.report->waits[lane_id()].awaited = 0;
  if (lane_id() == 0) {
    control.epoch = args.epoch;
    control.inbox.clock = args.inbox_epoch << kTicketBits;
    control.failure_reported = control.inbox.has_joined_handshake = 0;
    const u64 healthy = healthy_word(args.generation);
    atomicExch_system(&control.failure, healthy);
    fence_sequential();  // Pairs with the one in `give_up`.
    const u64 newest = load_relaxed(&control.newest_failure);
    if (generation_of(newest) == args.generation)
      atomicCAS_system(&control.failure, healthy, newest);
  }
  fence_system();
  __syncwarp();
}

__device__ inline void mask(const Node& node, const MaskArgs& args) {
  InboxControl& control = node.region->control.inbox;
  const u32 was_masked = control.masked;
  const bool restarts = args.restarts;
  __syncwarp();
  if (restarts) start_generation(node, args);
  if (!is_peer_lane(node)) return;
  if (args.status != 0) {
    at<i32>(args.status)[lane_id()] = was_masked >> lane_id() & 1;
    return;
  }
  if (lane_id() == 0) control.masked = was_masked & ~args.to_unmask | args.to_mask;
  // A masked rank's copies of our counters have stood still.
  if (!restarts && !(was_masked & args.to_unmask & lane_bit())) return;
  InboxControl& theirs = region_of(node, lane_id())->control.inbox;
  if (!restarts) store_relaxed(&theirs.has_left[node.rank], 0u);
  const u64 fresh = count_before(args.inbox_epoch);
  for (int slot = 0; slot < kInboxSlots; ++slot) {
    if (restarts) {
      // The peer may have restarted before us, and shut the counter since. That must stand.
      replace_if_short(&theirs.arrived[slot][node.rank], fresh, fresh);
    } else {
      store_release(&theirs.arrived[slot][node.rank], control.arrived[slot][node.rank]);
    }
    store_release(&theirs.emptied[slot][node.rank],
                  restarts ? fresh : control.emptied[slot][node.rank]);
  }
}

}  // namespace deep_ep_fast
