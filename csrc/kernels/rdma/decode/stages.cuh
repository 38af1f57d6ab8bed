// The six kernels of a low-latency call between nodes. A hook launches the last three. Call n uses
// receive slot n % kRecvSlots on every rank.
//
//   route    one block: waits for each peer's credit in `emptied`, and works out what goes where
//   pack     writes each message: in place for an NVLink peer, and otherwise in a send buffer
//   send     for each rank: one put for the header, one for the rest, and the `arrived` flag
//   collect  one block: waits for all `arrived` flags, and validates the headers
//   deliver  writes the results
//   release  sends credits, after which peers may overwrite this receive slot
//
// Only one warp ever waits, so blocks cannot disagree about whom a timeout has masked.
#pragma once

#include "context.cuh"

namespace deep_ep_fast::rdma {

// A peer that has a local error, makes another call, or needs a larger receive buffer waits in a
// handshake, and will never send. Joining that handshake gives all ranks the cause, in place of a
// timeout.
__device__ __noinline__ void join_handshake_if_awaited(const Rdma& rdma, const DecodeArgs& args,
                                                       u64* flags, u64 target, RankSet pending) {
  const Net net(rdma);
  Handshake handshake(net, args.call);
  bool is_elsewhere = false;
  for (int group = 0; group < net.num_groups(); ++group) {
    const int peer = pending >> group & 1 ? 32 * group + lane_id() : kNobody, safe = max(peer, 0);
    const bool has_opened =
        net.has_signalled(peer, handshake.flag_of(safe), handshake.number_with(safe));
    // A fence puts the peer's handshake flag after all that it sent before. So if this flag is
    // short when read after that one, the peer has not made this call.
    const bool has_sent = net.has_signalled(peer, &flags[safe], target);
    // A graph replay may run beside a throughput call, whose handshake then proves nothing.
    is_elsewhere |= peer != kNobody && has_opened && !has_sent &&
                    (!args.is_captured || __ldcg(&handshake.header_of(safe)->is_low_latency));
  }
  if (!any_lane(is_elsewhere) || has_failed(net)) return;
  handshake.post(Header{}, 0, 0, 1, no_body);
  handshake.conclude(handshake.exchange(0), false);
}

// By one warp. `flags` are by rank.
__device__ inline bool await_members(const DecodeContext& context, Phase phase, u64* flags,
                                     u64 target) {
  const Net& net = context.net;
  const StatsVector waited = phase == kArrivals ? context.args.waited : StatsVector{};
  WaitForAll wait_for_all(net, context.args.call, {phase, context.epoch, 0},
                          2 * context.epoch + (phase == kArrivals), waited);
  const RankSet before = context.members();
  RankSet members = before;
  const bool is_healthy = wait_for_all.await(
      members, [&](int peer) { return &flags[peer]; }, [&](int) { return target; },
      [&](RankSet pending) {
        join_handshake_if_awaited(net.rdma, context.args, flags, target, pending);
      });
  net.for_each(before & ~members, [&](int peer) { context.state.is_live[peer] = false; });
  return is_healthy;
}

__device__ inline bool open_send(const DecodeContext& context) {
  const Net& net = context.net;
  RdmaControl& control = net.control;
  if (lane_id() == 0) {
    control.clock = context.epoch + 1, control.epoch = context.epoch;
    if (context.args.hook_cell >= 0) control.hooks[context.args.hook_cell] = context.epoch;
  }
  if (poll_errors(net.rdma)) return false;
  const u64 credit = context.epoch - kRecvSlots + 1;
  // Our own credit would have to come from a later kernel, which cannot run before this one ends.
  if (control.emptied[context.recv_slot][net.rank] < credit) {
    give_up(net.rdma, kOverrun, 0);
    return false;
  }
  net.for_each(net.everyone(),
               [&](int peer) { context.state.is_live[peer] = !control.is_masked[peer]; });
  // A peer's credit also shows that our puts to it have left this receive slot's send buffer.
  return await_members(context, kCredits, control.emptied[context.recv_slot], credit);
}

template <class Operation>
__device__ inline void route(const Net& net, const DecodeArgs& args) {
  const DecodeContext context(net, args, net.control.clock);
  __syncthreads();  // All threads read the clock before `open_send` advances it.
  if (__syncthreads_and(warp_id() != 0 || open_send(context))) Operation::route(context);
}

template <class Operation>
__device__ inline void pack(const Net& net, const DecodeArgs& args) {
  if (!has_failed(net)) Operation::pack(DecodeContext(net, args, net.control.epoch));
}

// A block of one warp for each rank.
__device__ inline void send(const Net& net, const DecodeArgs& args) {
  const DecodeContext context(net, args, net.control.epoch);
  const int peer = (net.rank + 1 + blockIdx.x) % net.num_ranks;
  if (has_failed(net)) {
    if (peer == net.rank) report_failure(net.rdma, args.call);
    return;
  }
  if (peer == net.rank) record_progress(net.rdma.report, args.call, context.epoch, kLowLatencyFlag);
  if (!context.is_member(peer)) return;
  const u32 num_rows = context.state.num_rows[peer];
  net.post(peer, address_of(context.header_of(net.rank)),
           address_of(&net.control.send_headers[context.recv_slot][peer]), sizeof(Header));
  net.post(peer, context.part_from(net.rank), context.send_buffer_for(peer),
           num_rows == 0 ? 0 : context.row_offset(context.state.num_entries[peer], num_rows));
  net.release(!net.is_nvl_peer(peer));
  if (lane_id() == 0)
    net.signal(peer, &net.control.arrived[context.recv_slot][net.rank], context.epoch + 1);
}

// Every rank validates the same headers, and so all reach the same result.
__device__ inline bool validate_headers(const DecodeContext& context) {
  const Net& net = context.net;
  const Call& call = context.args.call;
  const u64 plan_id = __ldcg(&context.header_of(net.rank)->plan_id);
  u32 stale = kNoSlot;
  bool is_invalid = false;
  net.for_each(context.members(), [&](int peer) {
    const Header header = read_header(context.header_of(peer));
    if (header.epoch == context.epoch) {
      is_invalid |= is_invalid_header(header, call, plan_id);
    } else if (call.masks) {  // It had masked us, and never sent this call.
      mask_silent_rank(net, call, peer);
      context.state.is_live[peer] = false;
    } else {
      stale = min(stale, u32(peer));
    }
  });
  stale = __reduce_min_sync(kAllLanes, stale);
  if (stale == kNoSlot && !any_lane(is_invalid)) return true;
  give_up(net.rdma, stale != kNoSlot ? kTimedOut : kRejected,
          stale != kNoSlot ? stale : context.recv_slot + 1);
  return false;
}

__device__ inline bool open_receive(const DecodeContext& context) {
  const Net& net = context.net;
  RdmaControl& control = net.control;
  if (lane_id() == 0) control.epoch = context.epoch;
  if (has_failed(net)) return false;
  // A replayed hook may have no call, or one that was received before.
  if (control.arrived[context.recv_slot][net.rank] != context.epoch + 1 ||
      control.emptied[context.recv_slot][net.rank] > context.epoch) {
    give_up(net.rdma, kOverrun, 0);
    return false;
  }
  net.for_each(net.everyone(),
               [&](int peer) { context.state.is_live[peer] &= !control.is_masked[peer]; });
  return await_members(context, kArrivals, control.arrived[context.recv_slot], context.epoch + 1) &&
         validate_headers(context);
}

template <class Operation>
__device__ inline void collect(const Net& net, const DecodeArgs& args) {
  const DecodeContext context(
      net, args, args.hook_cell < 0 ? net.control.epoch : net.control.hooks[args.hook_cell]);
  if (__syncthreads_and(warp_id() != 0 || open_receive(context))) Operation::collect(context);
}

template <class Operation>
__device__ inline void deliver(const Net& net, const DecodeArgs& args) {
  const DecodeContext context(net, args, net.control.epoch);
  has_failed(net) ? Operation::poison(context) : Operation::deliver(context);
}

// One warp. A credit needs no fence, since it announces no data. Nor can the flag's next value
// overtake it: we send that only after the peer's next message for this receive slot, which waits
// for this credit.
__device__ inline void release(const Net& net, const DecodeArgs& args) {
  const DecodeContext context(net, args, net.control.epoch);
  if (has_failed(net)) return report_failure(net.rdma, args.call);
  net.for_each(net.unmasked(), [&](int peer) {
    net.signal(peer, &net.control.emptied[context.recv_slot][net.rank], context.epoch + 1);
    net.control.counters.bytes_sent[peer] +=
        context.is_live(peer) ? context.state.bytes_sent[peer] : 0;
  });
  if (lane_id() == 0) ++net.control.counters.calls[args.call.operation];
  record_progress(net.rdma.report, args.call, context.epoch, kLowLatencyFlag | kFinishedFlag);
}

}  // namespace deep_ep_fast::rdma
