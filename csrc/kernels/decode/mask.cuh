// Changes or reads the mask, or starts a new generation. It is one warp, and runs in stream order,
// so that graph replays follow it.
//
// A masked rank gets no signals from us. So to unmask it, or to restart, this kernel rewrites the
// counters that we keep on that rank. A peer that sees them may reuse all memory that we have
// written to, so what we have sent through the network must have landed before. That is the only
// wait here. It takes a peer's network card, but none of its kernels.
#pragma once

#include "waits.cuh"

namespace deep_ep_fast {

// Puts the warp's writes and all earlier ones before its later ones, on every kind of link.
__device__ inline void fence_all_links(const Node& node) {
  fence_system();
  __syncwarp();
  if constexpr (kHasNetwork) transport::drain(node);
}

// A failure can end a call between two shares. A peer would take the header of such a call for
// proof of its rows, once a restart has moved our counter past it.
__device__ inline void void_unfinished_sends(const Node& node) {
  RecvBufferControl& control = node.region->control.recv_buffer;
  for (int recv_slot = 0; recv_slot < kRecvSlots; ++recv_slot) {
    if (control.arrived[recv_slot][node.rank] % kWholeCall == 0) continue;
    u64* const epoch = &control.headers[recv_slot][node.rank].epoch;
    all_ranks(node).for_each([&](int peer) { set_flag(node, peer, epoch, ~0ull); });
  }
}

// Abandons all calls so far, failed or not.
__device__ inline void start_generation(const Node& node, const MaskArgs& args) {
  Control& control = node.region->control;
  void_unfinished_sends(node);
  // Each rank clears the ring counters that it writes on its peers, since its own late kernel may
  // have added to them. The flag of our next header releases these stores.
  for (int peer = 0; !kHasNetwork && peer < node.num_ranks; ++peer) {
    for (int ring_slot = lane_id(); ring_slot < kMaxRingSlots; ring_slot += 32) {
      region_of(node, peer)->control.rings.clear(node.rank, ring_slot);
      control.own_rings.clear(peer, ring_slot);
    }
  }
  all_ranks(node).for_each([&](int peer) { control.partial_epochs[peer] = args.epoch; });
  for (int i = lane_id(); i < (kHasNetwork ? kWaitRecords : kNumPhases); i += 32) {
    node.report->waits[i].is_open = 0;
  }
  if (lane_id() == 0) {
    control.epoch = args.epoch;
    control.recv_buffer.clock = args.recv_buffer_epoch << kTicketBits;
    control.failure_reported = control.recv_buffer.has_joined_handshake = 0;
    atomicExch_system(&control.failure, healthy_word(args.generation));
    // Pairs with the fence in `give_up`, so that no failure of the new generation is lost.
    fence_sequential();
    const u64 newest = load_relaxed(&control.newest_failure);
    if (generation_of(newest) == args.generation) set_failure(control, newest);
  }
  fence_all_links(node);
}

// By one lane: brings our counters on that peer up to date.
__device__ inline void renew_counters(const Node& node, const MaskArgs& args, int peer) {
  RecvBufferControl& control = node.region->control.recv_buffer;
  const u64 fresh = count_before(args.recv_buffer_epoch);
  for (int recv_slot = 0; recv_slot < kRecvSlots; ++recv_slot) {
    u64 *const sent = &control.arrived[recv_slot][node.rank],
               *const emptied = &control.emptied[recv_slot][node.rank];
    const u64 count = args.restarts ? fresh : *sent;
    if (!kPeerAtomics) {
      set_flag(node, peer, &control.posted[recv_slot][node.rank], count);
      // Our copy of the peer's counter may be shut. An open one catches up with `posted`.
      if (peer != node.rank || args.restarts)
        control.arrived[recv_slot][peer] = args.restarts ? fresh : count - kWholeCall;
    } else if (args.restarts) {
      // The peer may have restarted first and shut this counter since. It must stay shut.
      replace_if_short(on_peer(node, peer, sent), fresh, fresh);
    } else {
      store_relaxed(on_peer(node, peer, sent), count);
    }
    fence_system();
    set_flag(node, peer, emptied, args.restarts ? fresh : *emptied);
  }
}

__device__ inline void mask(const Node& node, const MaskArgs& args) {
  RecvBufferControl& control = node.region->control.recv_buffer;
  const RankSet was_masked = all_ranks(node) - live_ranks(node), named = RankSet::only(args.rank);
  if (args.status != 0) {
    return all_ranks(node).for_each(
        [&](int peer) { at<i32>(args.status)[peer] = was_masked.has(peer); });
  }
  if (args.drains) return fence_all_links(node);
  const RankSet masked = args.restarts    ? RankSet{}
                         : args.is_masked ? was_masked | named
                                          : was_masked - named;
  __syncwarp();
  if (lane_id() == 0) masked.store(control.masked);
  fence_gpu();  // A decode kernel reads the mask without waiting for this one's writes.
  const RankSet renewed = args.restarts ? all_ranks(node) : was_masked - masked;
  if (!renewed.any()) return;
  fence_all_links(node);
  if (args.restarts) start_generation(node, args);
  renewed.for_each([&](int peer) {
    if (!args.restarts) set_flag(node, peer, &control.has_masked_us[node.rank], 0);
    renew_counters(node, args, peer);
  });
  fence_all_links(node);  // Our next call adds to those counters.
}

}  // namespace deep_ep_fast
