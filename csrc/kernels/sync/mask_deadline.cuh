// Decides when a call that masks silent ranks stops waiting for one. Called by a whole warp, in
// which lane p handles rank p. heartbeat.cuh explains why deadlines are extended.
#pragma once

#include "heartbeat.cuh"
#include "wait.cuh"

namespace deep_ep_fast {

class MaskDeadline {
 public:
  __device__ MaskDeadline(const Node& node, const Call& call) : node_(node), call_(call) {}

  __device__ void send_heartbeat(Position position, u64 waited_ns) {
    const u64 ticks = Heartbeat::ticks_in(waited_ns);
    if (ticks == sent_ticks_) return;
    sent_ticks_ = ticks;
    if (!(live_ranks(node_) & lane_bit())) return;
    RecvBufferControl& theirs = region_of(node_, lane_id())->control.recv_buffer;
    store_relaxed(&theirs.peer_heartbeats[node_.rank],
                  Heartbeat::word(position, generation(node_), ticks));
  }

  // Whether a timeout of the lane's rank has masked us.
  __device__ bool has_masked_us() const {
    return load_relaxed(&node_.region->control.recv_buffer.has_masked_us[lane_id()]) ==
           1 + generation(node_);
  }

  // Whether to stop waiting for the lane's rank.
  __device__ bool has_expired(Position position, u64 waited_ns) {
    if (lane_id() == node_.rank) return false;
    if (has_masked_us()) return true;
    const u64 heartbeat =
        load_relaxed(&node_.region->control.recv_buffer.peer_heartbeats[lane_id()]);
    extension_ns_ =
        max(extension_ns_, Heartbeat::extension_ns(heartbeat, position, generation(node_)));
    return waited_ns > mask_deadline_ns(call_, extension_ns_);
  }

 private:
  using Heartbeat = PeerHeartbeat<20, 36>;  // A tick is about 1 ms.
  const Node& node_;
  const Call& call_;
  u64 sent_ticks_ = 0, extension_ns_ = 0;
};

__device__ inline void mask_silent_ranks(const Node& node, const Call& call, u32 ranks) {
  // A block that sees the new mask must also see that these ranks' arrival counters are shut.
  fence_system();
  __syncwarp();
  u32* masked = &node.region->control.recv_buffer.masked;
  const u32 before = from_lane(lane_id() == 0 ? atomicOr_system(masked, ranks) : 0, 0);
  if (!(ranks & ~before & lane_bit())) return;
  RecvBufferControl& theirs = region_of(node, lane_id())->control.recv_buffer;
  store_relaxed(&theirs.has_masked_us[node.rank], 1 + generation(node));
  store_relaxed(&node.report->silenced[lane_id()], call.tag);
}

}  // namespace deep_ep_fast
