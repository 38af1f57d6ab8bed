// A wait for a flag from each of many ranks, by the one warp of its kernel that waits. If the call
// masks, it goes on without those that stay silent.
#pragma once

#include "wait.cuh"

namespace deep_ep_fast::fabric {

// By one lane.
__device__ inline void mask_silent_rank(const Net& net, const Call& call, int peer) {
  net.control.is_masked[peer] = true;
  net.raise(peer, &net.control.has_left[net.rank], 1 + generation(net));
  store_relaxed(&net.fabric.report->silenced[peer], call.tag);
}

class Muster {
 public:
  __device__ Muster(const Net& net, const Call& call, Occasion occasion, Position position,
                    Tally waited = {})
      : net_(net), call_(call), occasion_(occasion), position_(position), tally_(waited) {}

  // Takes the ranks that it masks out of `members`. Now and then it calls `meanwhile(pending)`.
  template <class FlagOf, class TargetOf, class Meanwhile>
  __device__ bool await(RankSet& members, FlagOf flag_of, TargetOf target_of, Meanwhile meanwhile) {
    constexpr u32 kPollsPerLook = 256;
    const u64 start = now_ns();
    RankSet pending = members;
    u32 polls = 0;
    if (call_.masks) net_.for_each(members, [&](int peer) { net_.control.allowances[peer] = 0; });
    return wait_for(net_, call_, occasion_, [&](u64 waited) {
      for (int group = 0; group < net_.num_groups(); ++group) {
        const int peer = 32 * group + lane_id();
        const bool is_awaited = pending >> group & 1;
        if (!any_lane(is_awaited)) continue;
        const bool is_here = net_.has_raised(is_awaited ? peer : kNobody, flag_of(peer),
                                             is_awaited ? target_of(peer) : 0);
        if (!is_awaited || !is_here) continue;
        pending &= ~(1u << group);
        if (polls != 0) count_wait(peer, now_ns() - start);
      }
      if (++polls % kPollsPerLook == 0) {
        if (call_.masks) mask_the_silent(members, pending, waited);
        meanwhile(pending);
      }
      return pending == 0 ? kNobody : 32 * lowest_lane(pending) + lane_id();
    });
  }

 private:
  using Excuses = Excuse<23, 32>;  // A tick is about 8 ms.
  const Net& net_;
  const Call& call_;
  const Occasion occasion_;
  const Position position_;
  const Tally tally_;
  u64 told_ticks_ = 0;

  __device__ void count_wait(int peer, u64 ns) const {
    if (peer == net_.rank) return;
    net_.control.ledger.waited_ns[peer] += ns;
    add_to(tally_, peer, ns);
  }

  __device__ void mask_the_silent(RankSet& members, RankSet& pending, u64 waited) {
    if (const u64 ticks = Excuses::ticks_in(waited); ticks != told_ticks_) {
      told_ticks_ = ticks;
      const u64 excuse = Excuses::word(position_, generation(net_), ticks);
      net_.for_each(members,
                    [&](int peer) { net_.raise(peer, &net_.control.excuses[net_.rank], excuse); });
    }
    net_.for_each(pending, [&](int peer) {
      if (peer == net_.rank || !has_had_its_time(peer, waited)) return;
      mask_silent_rank(net_, call_, peer);
      count_wait(peer, waited);
      members &= ~(1u << peer / 32), pending &= ~(1u << peer / 32);
    });
  }

  __device__ bool has_had_its_time(int peer, u64 waited) const {
    if (load_relaxed(&net_.control.has_left[peer]) == 1 + generation(net_)) return true;
    const u64 excuse = load_relaxed(&net_.control.excuses[peer]);
    // A peer may be held up in the handshake before ours, at the same position.
    const Position ours = position_ + (occasion_.phase == kHeaders);
    u64& allowance = net_.control.allowances[peer];
    allowance = max(allowance, Excuses::allowance_ns(excuse, ours, generation(net_)));
    return waited > patience_ns(call_, allowance);
  }
};

}  // namespace deep_ep_fast::fabric
