// The frame that low-latency dispatch and combine share: send, wait, receive.
//
// There is no handshake. Data and headers go straight into the peers' inbox slot, which they gave
// back four calls ago, and the headers are judged on arrival. Sending is claimed by ticket, and no
// block receives before all is claimed, so one resident block is enough.
//
// A call runs each instruction about once, from a cold cache, so its time grows with its code. What
// is rare is kept out of line.
#pragma once

#include "waits.cuh"

namespace deep_ep_fast {

// Lane p adds to rank p's copy of one of our counters. All `count` parts make up kWholeCall.
template <class Counters>
__device__ inline void signal(const Step& step, Counters InboxControl::* counters, u32 ranks,
                              u32 part, u32 count) {
  if (!(ranks & lane_bit())) return;
  add_relaxed(&(step.peer_region->control.inbox.*counters)[step.slot()][step.node.rank],
              part == 0 ? kWholeCall - (count - 1) : 1);
}

// One draw from the clock gives a block both the epoch and a share of the sending. Each block draws
// until it gets none, so the last draw of a call is known, and that one moves the clock on.
__device__ inline u32 share_of(u64 drawn, InboxControl& control, u32 num_shares) {
  constexpr u64 kTick = 1 << kTicketBits;
  const u32 share = drawn % kTick, num_draws = num_shares + gridDim.x;
  if (share == num_draws - 1) add_relaxed(&control.clock, kTick - num_draws);
  return share;
}

__device__ __noinline__ void fail_call(const Node& node, FailureKind kind, u32 detail) {
  fence_system();  // Whoever reports the failure must see the headers on which it was declared.
  __syncwarp();
  give_up(node, kind, detail);
}

// What a block's first warp tells the others.
struct Briefing {
  Turn turn;
  u32 creditors;  // The ranks that are not masked now, and so keep count of our slots.
  u32 silent;     // Those that the wait for arrivals has masked.
  u32 share, num_shares;
  bool is_healthy;
  // The routes to each rank, and later those in its header. -1 if it is left out.
  i32 num_routes[kMaxPeers];
  u32 waited_ns[kMaxPeers];  // Before any long wait.
};

// No load here waits for another, since all sending waits for the last of them.
template <class Operation>
__device__ inline void open_send(const Node& node, const ExchangeArgs& args, Briefing& briefing) {
  InboxControl& control = node.region->control.inbox;
  // Relaxed will do: a credit permits stores, which are never made on speculation.
  u64 credits[kInboxSlots];
  for (int slot = 0; slot < kInboxSlots; ++slot) {
    credits[slot] = load_relaxed(&control.emptied[slot][lane_id()]);
  }
  const i32 planned = Operation::planned_routes(node, args);
  u32 live = live_ranks(node);
  const u64 failure = load_relaxed(&node.region->control.failure);
  const u64 drawn = lane_id() == 0 ? atomicAdd(&control.clock, 1) : 0;
  bool is_healthy = !any_lane(kind_of(failure) != kHealthy);

  // Work is dealt out whatever the mask, since a timeout can change that between two blocks.
  briefing.num_routes[lane_id()] = planned;
  const u32 num_shares = 1 + min(Operation::num_shares(node, args, planned), max(gridDim.x - 1, 1));
  const u32 share = from_lane(lane_id() == 0 ? share_of(drawn, control, num_shares) : 0, 0);
  const Step step(node, args, {from_lane(drawn, 0) >> kTicketBits, live}, nullptr);

  if (is_healthy && share < num_shares) {
    const u64 target = count_before(step.turn.epoch);
    u64 credit = credits[0];
    for (int slot = 1; slot < kInboxSlots; ++slot)
      credit = slot == step.slot() ? credits[slot] : credit;
    const u32 full = ballot(step.is_member_lane() && !is_plainly_at(credit, target));
    const u32 unmapped = ballot(step.is_member_lane() && args.shape.inboxes[lane_id()] == 0);
    if ((full | unmapped) != 0) {
      const Outcome outcome = await_credits(node, args, step.turn.epoch, full, unmapped);
      is_healthy = outcome.is_healthy, live &= ~outcome.silent;
    }
  }
  if (lane_id() != 0) return;
  briefing.turn = {step.turn.epoch, live}, briefing.creditors = step.members(),
  briefing.is_healthy = is_healthy;
  briefing.share = share, briefing.num_shares = num_shares;
  if (share == 0 && !args.receives) control.hooks[args.hook_cell] = step.turn;
}

__device__ inline void open_hook(const Node& node, const ExchangeArgs& args, Briefing& briefing) {
  const InboxControl& control = node.region->control.inbox;
  const Turn sent = control.hooks[args.hook_cell];
  const u32 live = live_ranks(node);
  const Turn turn{sent.epoch, sent.live & live};
  bool is_healthy = !has_failed(node);
  // This block's own part is still missing from the counter, unless the call was received before.
  const u64 emptied = load_relaxed(&control.emptied[turn.epoch % kInboxSlots][node.rank]);
  if (is_healthy && any_lane(emptied - count_before(turn.epoch) >= kWholeCall)) {
    fail_call(node, kOverrun, 0);
    is_healthy = false;
  }
  if (lane_id() != 0) return;
  briefing.turn = turn, briefing.creditors = with_own_rank(node, live),
  briefing.is_healthy = is_healthy;
}

// Every rank reads the same headers, and so every block of every rank draws the same verdict.
__device__ inline bool judge_headers(const Step& step, Briefing& briefing) {
  const Header* headers = step.control().headers[step.slot()];
  bool is_stale = false, objects = false;
  briefing.num_routes[lane_id()] = -1;
  if (step.is_member_lane()) {
    const Header& header = headers[lane_id()];
    is_stale = header.epoch != step.turn.epoch;  // It had masked us, and never sent this call.
    objects = objects_to(header, step.args.call, headers[step.node.rank].stamp);
    if (step.is_live(lane_id())) briefing.num_routes[lane_id()] = header.num_rows;
  }
  const u32 stale = ballot(is_stale);
  if (!any_lane(is_stale || objects)) return true;
  fail_call(step.node, stale != 0 ? kTimedOut : kRejected, stale != 0 ? stale : step.slot() + 1);
  return false;
}

// One warp, once all has arrived and been accepted. What is left of the call cannot fail or wait.
__device__ inline void keep_books(const Step& step, const Briefing& briefing) {
  count_call(step.node, step.args.call);
  count_wait(step.node, step.args, briefing.waited_ns[lane_id()]);
  leave_mark(step.node.report, step.args.call, step.turn.epoch, kLowLatencyMark | kFinishedMark);
}

template <class Operation>
__device__ __noinline__ void end_in_failure(const Node& node, const ExchangeArgs& args) {
  if (warp_id() == 0) report_failure(node, args.call);
  if (args.receives) Operation::poison(Step(node, args, {}, nullptr));
}

// `Operation` has these static members. The first two are called by a warp, the rest by a block.
//   planned_routes      how many rows go to the lane's rank, if that is known beforehand
//   num_shares          how many blocks can share the sending of the rows
//   prefetch            while the first warp draws the block's share
//   describe, send      the header and what goes with it; one share of the rows
//   prepare, receive    what can be done beside the verdict, in shared memory; the rest
//   poison              the results of a failed call
template <class Operation>
__device__ inline void exchange(const Node& node, const ExchangeArgs& args) {
  __shared__ Briefing briefing;
  const int warp = warp_id();
  await_earlier_kernel();
  Region* const peer_region = is_peer_lane(node) ? region_of(node, lane_id()) : nullptr;
  if (warp == 0) {
    args.sends ? open_send<Operation>(node, args, briefing) : open_hook(node, args, briefing);
  } else if (args.sends) {
    Operation::prefetch(node, args);
  }
  __syncthreads();

  Step step(node, args, briefing.turn, peer_region);
  bool is_healthy = briefing.is_healthy;
  const bool describes = args.sends && briefing.share == 0;
  while (is_healthy && args.sends && briefing.share < briefing.num_shares) {
    const u32 share = briefing.share, num_shares = briefing.num_shares;
    const i32 num_routes = briefing.num_routes[lane_id()];
    if (share == 0) {
      Operation::describe(step, num_routes);
    } else {
      Operation::send(step, num_routes, Worker(share - 1, num_shares - 1));
    }
    __syncthreads();
    if (warp == 0) {
      fence_system();  // Releases the whole block's writes, through the barrier.
      signal(step, &InboxControl::arrived, step.members(), share, num_shares);
    } else if (threadIdx.x == 32) {
      briefing.share = share_of(atomicAdd(&step.control().clock, 1), step.control(), num_shares);
    }
    __syncthreads();
  }

  if (is_healthy && args.receives) {
    Outcome outcome{true, 0};
    if (warp == 0) outcome = await_arrivals(step, briefing.waited_ns[lane_id()]);
    if (threadIdx.x == 0) briefing.silent = outcome.silent;
    is_healthy = __syncthreads_and(outcome.is_healthy);
    step.turn.live &= ~briefing.silent;
  }
  let_next_kernel_start();  // Only now: its blocks would hold SMs that a peer on this GPU may need.
  if (is_healthy && args.receives) {
    const bool is_agreed = warp != 0 || judge_headers(step, briefing);
    Operation::prepare(step);
    is_healthy = __syncthreads_and(is_agreed);
  }
  const bool is_idlest_warp = warp == kExchangeWarps - 1;
  if (!is_healthy) {
    end_in_failure<Operation>(node, args);
  } else if (!args.receives) {
    if (describes && is_idlest_warp)
      leave_mark(node.report, args.call, step.turn.epoch, kLowLatencyMark);
  } else {
    if (blockIdx.x == 0 && is_idlest_warp) keep_books(step, briefing);
    Operation::receive(step, briefing.num_routes[lane_id()]);
    __syncthreads();
    // No fence: the slot's bytes have arrived here, so no later write can change what was read.
    if (warp == 0) signal(step, &InboxControl::emptied, briefing.creditors, blockIdx.x, gridDim.x);
  }
}

}  // namespace deep_ep_fast
