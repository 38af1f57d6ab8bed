// Decides when a call that masks silent ranks stops waiting for one.
//
// A rank that dies in mid-call may have sent to only some peers. Those go on to the next call,
// where they wait for the peers that still wait for the dead rank. So a waiting rank sends its
// peers *heartbeats*, which say where it waits and for how long. Peers that are ahead of it extend
// their deadline by that long.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast {

// Orders the waits of different ranks: 2 * the low-latency epoch, plus 1 once that call is sent.
using Position = u64;

// The wait after which the call fails. It is longer than any mask deadline.
__device__ inline u64 longest_wait_ns(const Call& call) {
  return call.timeout_ns * (call.masks ? 4 : 1);
}

class MaskDeadline {
 public:
  __device__ MaskDeadline(const Node& node, const Call& call)
      : node_(node), call_(call), control_(node.region->control.recv_buffer) {}

  // By a whole warp.
  __device__ void send_heartbeat(Position position, u64 waited_ns, const RankSet& awaited) {
    const u64 ticks = waited_ns >> kTickBits;
    if (ticks == sent_ticks_) return;
    sent_ticks_ = ticks;
    RankSet peers = live_ranks(node_);
    if (kHasNetwork) {
      // Of all blocks, one sends every 8 ms. An awaited rank is not ahead of us, and may be dead,
      // in which case the messages would fill the card's queue.
      const u32 period = now_ns() >> (kTickBits + 3);
      if (!any_lane(lane_id() == 0 && atomicExch(&control_.last_heartbeat, period) != period))
        return;
      peers = peers - awaited;
    }
    const u64 place = position << kGenerationBits | generation(node_) % kGenerations;
    peers.for_each([&](int peer) {
      set_flag(node_, peer, &control_.peer_heartbeats[node_.rank], place << kPlaceShift | ticks);
    });
  }

  // Whether a timeout of that rank has masked us.
  __device__ bool has_masked_us(int peer) const {
    return load_relaxed(&control_.has_masked_us[peer]) == 1 + generation(node_);
  }

  // Whether to stop waiting for one of the lane's ranks.
  __device__ bool has_expired(int peer, Position position, u64 waited_ns) {
    if (peer == node_.rank) return false;
    if (has_masked_us(peer)) return true;
    u64& extension = extensions_ns_[peer];
    extension =
        max(extension, extension_ns(load_relaxed(&control_.peer_heartbeats[peer]), position));
    return waited_ns > call_.timeout_ns + min(extension, 2 * call_.timeout_ns);
  }

 private:
  // A heartbeat is one word: the position, the generation, and the time waited in ticks of 1 ms.
  static constexpr int kTickBits = 20, kPlaceShift = 36, kGenerationBits = 4;
  static constexpr u64 kGenerations = 1 << kGenerationBits;
  static constexpr u64 kPositions = 1ull << (64 - kPlaceShift - kGenerationBits);

  const Node& node_;
  const Call& call_;
  RecvBufferControl& control_;
  u64 sent_ticks_ = 0;
  PerRank<u64> extensions_ns_{};

  // It is 0 unless the heartbeat's sender waits at an earlier position.
  __device__ u64 extension_ns(u64 heartbeat, Position position) const {
    const u64 place = heartbeat >> kPlaceShift;
    const u32 generations_behind = (generation(node_) - place) % kGenerations;
    const u64 lag = (position - (place >> kGenerationBits)) % kPositions;
    const bool is_earlier =
        generations_behind == 1 || (generations_behind == 0 && lag - 1 <= 2 * kRecvSlots);
    return is_earlier ? heartbeat % (1ull << kPlaceShift) << kTickBits : 0;
  }
};

// By a whole warp.
__device__ inline void mask_silent_ranks(const Node& node, const Call& call, const RankSet& ranks) {
  // A block that sees the new mask must also see that these ranks' arrival counters are shut.
  fence_system();
  __syncwarp();
  RecvBufferControl& control = node.region->control.recv_buffer;
  const RankSet before = RankSet::of_words([&](int word) {
    return from_lane(lane_id() == 0 ? atomicOr_system(&control.masked[word], ranks.words[word]) : 0,
                     0);
  });
  (ranks - before).for_each([&](int peer) {
    set_flag(node, peer, &control.has_masked_us[node.rank], 1 + generation(node));
    store_relaxed(&node.report->silenced[peer], call.tag);
  });
  __syncwarp();
}

}  // namespace deep_ep_fast
