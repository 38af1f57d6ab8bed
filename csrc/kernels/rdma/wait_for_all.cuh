// Waits for a flag from each of many ranks. Only one warp of a kernel calls it. If the call masks
// silent ranks, the wait goes on without those whose mask deadline has passed.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast::rdma {

// By one lane.
__device__ inline void mask_silent_rank(const Net& net, const Call& call, int peer) {
  net.control.is_masked[peer] = true;
  net.signal(peer, &net.control.has_masked_us[net.rank], 1 + generation(net));
  store_relaxed(&net.rdma.report->silenced[peer], call.tag);
}

class WaitForAll {
 public:
  __device__ WaitForAll(const Net& net, const Call& call, WaitInfo info, Position position,
                        StatsVector waited = {})
      : net_(net), call_(call), info_(info), position_(position), wait_stats_(waited) {}

  // Removes the ranks that it masks from `members`. During a long wait it calls
  // `on_long_wait(pending)` now and then.
  template <class FlagOf, class TargetOf, class OnLongWait>
  __device__ bool await(RankSet& members, FlagOf flag_of, TargetOf target_of,
                        OnLongWait on_long_wait) {
    constexpr u32 kPollsPerLook = 256;
    const u64 start = now_ns();
    RankSet pending = members;
    u32 polls = 0;
    if (call_.masks)
      net_.for_each(members, [&](int peer) { net_.control.extensions_ns[peer] = 0; });
    return wait_for(net_, call_, info_, [&](u64 waited) {
      for (int group = 0; group < net_.num_groups(); ++group) {
        const int peer = 32 * group + lane_id();
        const bool is_awaited = pending >> group & 1;
        if (!any_lane(is_awaited)) continue;
        const bool is_here = net_.has_signalled(is_awaited ? peer : kNobody, flag_of(peer),
                                                is_awaited ? target_of(peer) : 0);
        if (!is_awaited || !is_here) continue;
        pending &= ~(1u << group);
        if (polls != 0) count_wait(peer, now_ns() - start);
      }
      if (++polls % kPollsPerLook == 0) {
        if (call_.masks) mask_expired_ranks(members, pending, waited);
        on_long_wait(pending);
      }
      return pending == 0 ? kNobody : 32 * lowest_lane(pending) + lane_id();
    });
  }

 private:
  using Heartbeat = PeerHeartbeat<23, 32>;  // A tick is about 8 ms.
  const Net& net_;
  const Call& call_;
  const WaitInfo info_;
  const Position position_;
  const StatsVector wait_stats_;
  u64 sent_ticks_ = 0;

  __device__ void count_wait(int peer, u64 ns) const {
    if (peer == net_.rank) return;
    net_.control.counters.waited_ns[peer] += ns;
    add_to(wait_stats_, peer, ns);
  }

  __device__ void mask_expired_ranks(RankSet& members, RankSet& pending, u64 waited) {
    if (const u64 ticks = Heartbeat::ticks_in(waited); ticks != sent_ticks_) {
      sent_ticks_ = ticks;
      const u64 heartbeat = Heartbeat::word(position_, generation(net_), ticks);
      net_.for_each(members, [&](int peer) {
        net_.signal(peer, &net_.control.peer_heartbeats[net_.rank], heartbeat);
      });
    }
    net_.for_each(pending, [&](int peer) {
      if (peer == net_.rank || !has_expired(peer, waited)) return;
      mask_silent_rank(net_, call_, peer);
      count_wait(peer, waited);
      members &= ~(1u << peer / 32), pending &= ~(1u << peer / 32);
    });
  }

  __device__ bool has_expired(int peer, u64 waited) const {
    if (load_relaxed(&net_.control.has_masked_us[peer]) == 1 + generation(net_)) return true;
    const u64 heartbeat = load_relaxed(&net_.control.peer_heartbeats[peer]);
    // A peer may be held up in the handshake before ours, at the same position.
    const Position ours = position_ + (info_.phase == kHeaders);
    u64& extension = net_.control.extensions_ns[peer];
    extension = max(extension, Heartbeat::extension_ns(heartbeat, ours, generation(net_)));
    return waited > mask_deadline_ns(call_, extension);
  }
};

}  // namespace deep_ep_fast::rdma
