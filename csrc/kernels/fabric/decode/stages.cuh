// The six kernels of a low-latency call between nodes. A hook launches the last three.
//
//   route    one block: waits for credit, and works out what goes where
//   pack     writes each message: to a mate in place, and to any other rank in an outbox
//   send     for each rank: one put for the header, one for the rest, and one flag
//   collect  one block: waits for all flags, and judges the headers
//   deliver  writes the results
//   release  gives the slot back
//
// Only one warp ever waits, so no blocks can differ on whom a timeout has masked.
#pragma once

#include "turn.cuh"

namespace deep_ep_fast::fabric {

// A peer that refuses this call, makes another, or needs a larger inbox waits in a handshake and
// will never send. Joining it there gives all ranks the cause, in place of a timeout.
__device__ __noinline__ void join_greeting_if_awaited(const Fabric& fabric, const DecodeArgs& args,
                                                      u64* flags, u64 target, RankSet pending) {
  const Net net(fabric);
  Greeting greeting(net, args.call);
  bool is_elsewhere = false;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = pending >> group & 1 ? 32 * group + lane_id() : kNobody, safe = max(peer, 0);
    const bool greets = net.has_raised(peer, greeting.flag_of(safe), greeting.number_with(safe));
    // Its greeting is fenced behind all that it sent before, so the flag is read after that.
    const bool has_sent = net.has_raised(peer, &flags[safe], target);
    // A replay may overlap a throughput call, which then proves nothing.
    is_elsewhere |= peer != kNobody && greets && !has_sent &&
                    (!args.is_captured || __ldcg(&greeting.header_of(safe)->is_low_latency));
  }
  if (!any_lane(is_elsewhere) || has_failed(net)) return;
  greeting.post(Header{}, 0, 0, 1, no_body);
  greeting.conclude(greeting.exchange(0), false);
}

// By one warp. `flags` are by rank.
__device__ inline bool await_members(const Turn& turn, Phase phase, u64* flags, u64 target) {
  const Net& net = turn.net;
  const Tally waited = phase == kArrivals ? turn.args.waited : Tally{};
  Muster muster(net, turn.args.call, {phase, turn.epoch, 0}, 2 * turn.epoch + (phase == kArrivals),
                waited);
  const RankSet before = turn.members();
  RankSet members = before;
  const bool is_healthy = muster.await(
      members, [&](int peer) { return &flags[peer]; }, [&](int) { return target; },
      [&](RankSet pending) {
        join_greeting_if_awaited(net.fabric, turn.args, flags, target, pending);
      });
  net.for_each(before & ~members, [&](int peer) { turn.notes.is_live[peer] = false; });
  return is_healthy;
}

__device__ inline bool open_send(const Turn& turn) {
  const Net& net = turn.net;
  FabricControl& control = net.control;
  if (lane_id() == 0) {
    control.clock = turn.epoch + 1, control.epoch = turn.epoch;
    if (turn.args.hook_cell >= 0) control.hooks[turn.args.hook_cell] = turn.epoch;
  }
  if (heed_alarms(net.fabric)) return false;
  const u64 credit = turn.epoch - kInboxSlots + 1;
  if (control.emptied[turn.slot][net.rank] < credit) {  // No later kernel of ours could give it.
    give_up(net.fabric, kOverrun, 0);
    return false;
  }
  net.for_each(net.everyone(),
               [&](int peer) { turn.notes.is_live[peer] = !control.is_masked[peer]; });
  // A peer's credit also shows that it has all that we put from this slot's outbox.
  return await_members(turn, kCredits, control.emptied[turn.slot], credit);
}

template <class Operation>
__device__ inline void route(const Net& net, const DecodeArgs& args) {
  const Turn turn(net, args, net.control.clock);
  __syncthreads();  // All have read the clock.
  if (__syncthreads_and(warp_id() != 0 || open_send(turn))) Operation::route(turn);
}

template <class Operation>
__device__ inline void pack(const Net& net, const DecodeArgs& args) {
  if (!has_failed(net)) Operation::pack(Turn(net, args, net.control.epoch));
}

// A block of one warp for each rank.
__device__ inline void send(const Net& net, const DecodeArgs& args) {
  const Turn turn(net, args, net.control.epoch);
  const int peer = (net.rank + 1 + blockIdx.x) % net.num_ranks;
  if (has_failed(net)) {
    if (peer == net.rank) report_failure(net.fabric, args.call);
    return;
  }
  if (peer == net.rank) leave_mark(net.fabric.report, args.call, turn.epoch, kLowLatencyMark);
  if (!turn.is_member(peer)) return;
  const u32 num_rows = turn.notes.num_rows[peer];
  net.post(peer, address_of(turn.header_of(net.rank)),
           address_of(&net.control.drafts[turn.slot][peer]), sizeof(Header));
  net.post(peer, turn.part_from(net.rank), turn.outbox_for(peer),
           num_rows == 0 ? 0 : turn.row_offset(turn.notes.num_entries[peer], num_rows));
  net.release(!net.is_mate(peer));
  if (lane_id() == 0) net.raise(peer, &net.control.arrived[turn.slot][net.rank], turn.epoch + 1);
}

// Every rank reads the same headers, and so draws the same verdict.
__device__ inline bool judge_headers(const Turn& turn) {
  const Net& net = turn.net;
  const Call& call = turn.args.call;
  const u64 stamp = __ldcg(&turn.header_of(net.rank)->stamp);
  u32 stale = kNoSlot;
  bool objects = false;
  net.for_each(turn.members(), [&](int peer) {
    const Header header = read_header(turn.header_of(peer));
    if (header.epoch == turn.epoch) {
      objects |= objects_to(header, call, stamp);
    } else if (call.masks) {  // It had masked us, and never sent this call.
      mask_silent_rank(net, call, peer);
      turn.notes.is_live[peer] = false;
    } else {
      stale = min(stale, u32(peer));
    }
  });
  stale = __reduce_min_sync(kAllLanes, stale);
  if (stale == kNoSlot && !any_lane(objects)) return true;
  give_up(net.fabric, stale != kNoSlot ? kTimedOut : kRejected,
          stale != kNoSlot ? stale : turn.slot + 1);
  return false;
}

__device__ inline bool open_receive(const Turn& turn) {
  const Net& net = turn.net;
  FabricControl& control = net.control;
  if (lane_id() == 0) control.epoch = turn.epoch;
  if (has_failed(net)) return false;
  // A replayed hook may have no call, or one that was received before.
  if (control.arrived[turn.slot][net.rank] != turn.epoch + 1 ||
      control.emptied[turn.slot][net.rank] > turn.epoch) {
    give_up(net.fabric, kOverrun, 0);
    return false;
  }
  net.for_each(net.everyone(),
               [&](int peer) { turn.notes.is_live[peer] &= !control.is_masked[peer]; });
  return await_members(turn, kArrivals, control.arrived[turn.slot], turn.epoch + 1) &&
         judge_headers(turn);
}

template <class Operation>
__device__ inline void collect(const Net& net, const DecodeArgs& args) {
  const Turn turn(net, args,
                  args.hook_cell < 0 ? net.control.epoch : net.control.hooks[args.hook_cell]);
  if (__syncthreads_and(warp_id() != 0 || open_receive(turn))) Operation::collect(turn);
}

template <class Operation>
__device__ inline void deliver(const Net& net, const DecodeArgs& args) {
  const Turn turn(net, args, net.control.epoch);
  has_failed(net) ? Operation::poison(turn) : Operation::deliver(turn);
}

// One warp. No fence: a credit vouches for no data, and the slot's next one has to wait for it.
__device__ inline void release(const Net& net, const DecodeArgs& args) {
  const Turn turn(net, args, net.control.epoch);
  if (has_failed(net)) return report_failure(net.fabric, args.call);
  net.for_each(net.unmasked(), [&](int peer) {
    net.raise(peer, &net.control.emptied[turn.slot][net.rank], turn.epoch + 1);
    net.control.ledger.bytes_sent[peer] += turn.is_live(peer) ? turn.notes.bytes_sent[peer] : 0;
  });
  if (lane_id() == 0) ++net.control.ledger.calls[args.call.operation];
  leave_mark(net.fabric.report, args.call, turn.epoch, kLowLatencyMark | kFinishedMark);
}

}  // namespace deep_ep_fast::fabric
