// The steps that low-latency dispatch and combine share. There is no handshake. Call n uses receive
// slot n % kRecvSlots on every rank.
//
//   1. Credit. A sender waits until each peer's `emptied` counter shows that the peer has finished
//      reading that slot, kRecvSlots calls ago. Only then may the slot be overwritten.
//   2. Send. Blocks claim shares of the sending by ticket. After writing a share into the peers'
//      slots, a block fences and adds to their `arrived` counters. Share 0 includes the header.
//   3. Wait. Every block waits until all `arrived` counters are whole, and validates the headers.
//   4. Receive. Every block reads its part of the slot, and adds to the peers' `emptied` counters.
//
// A call with a hook runs steps 3 and 4 in a second launch. No block waits for arrivals before all
// shares are claimed, so one resident block is enough.
//
// A call runs each instruction about once, from a cold cache, so its time grows with its code. Rare
// paths are therefore kept out of line.
#pragma once

#include "waits.cuh"

namespace deep_ep_fast {

// Lane p adds to rank p's copy of one of our counters. All `count` parts make up kWholeCall.
template <class Counters>
__device__ inline void signal(const CallContext& context, Counters RecvBufferControl::* counters,
                              u32 ranks, u32 part, u32 count) {
  if (!(ranks & lane_bit())) return;
  add_relaxed(
      &(context.peer_region->control.recv_buffer.*counters)[context.recv_slot()][context.node.rank],
      part == 0 ? kWholeCall - (count - 1) : 1);
}

// One increment of the clock gives a block both the epoch and a share of the sending. Each block
// draws until it gets no share, so a call's number of draws is known, and the last one advances the
// epoch.
__device__ inline u32 share_of(u64 drawn, RecvBufferControl& control, u32 num_shares) {
  constexpr u64 kTick = 1 << kTicketBits;
  const u32 share = drawn % kTick, num_draws = num_shares + gridDim.x;
  if (share == num_draws - 1) add_relaxed(&control.clock, kTick - num_draws);
  return share;
}

__device__ __noinline__ void fail_call(const Node& node, FailureKind kind, u32 detail) {
  fence_system();  // The block that reports the failure must see the headers that caused it.
  __syncwarp();
  give_up(node, kind, detail);
}

// What a block's first warp tells the others.
struct BlockState {
  CallState state;
  u32 credit_ranks;  // The ranks that get our credit: those that are not masked now.
  u32 silent;        // The ranks that the wait for arrivals has masked.
  u32 share, num_shares;
  bool is_healthy;
  // The routes to each rank, and later those in its header. -1 if it is left out.
  i32 num_routes[kMaxPeers];
  u32 waited_ns[kMaxPeers];  // Only the quick polls; a long wait counts its own time.
};

// Claims the block's first share, and waits for credit. All sending waits for this, so its first
// loads are independent and overlap.
template <class Operation>
__device__ inline void open_send(const Node& node, const ExchangeArgs& args, BlockState& block) {
  RecvBufferControl& control = node.region->control.recv_buffer;
  // Relaxed loads suffice. A credit only permits stores, and the GPU issues no store before the
  // branch that guards it is decided.
  u64 credits[kRecvSlots];
  for (int recv_slot = 0; recv_slot < kRecvSlots; ++recv_slot) {
    credits[recv_slot] = load_relaxed(&control.emptied[recv_slot][lane_id()]);
  }
  const i32 planned = Operation::planned_routes(node, args);
  u32 live = live_ranks(node);
  const u64 failure = load_relaxed(&node.region->control.failure);
  const u64 drawn = lane_id() == 0 ? atomicAdd(&control.clock, 1) : 0;
  bool is_healthy = !any_lane(kind_of(failure) != kHealthy);

  // The number of shares ignores the mask, since a timeout can make two blocks see different masks.
  block.num_routes[lane_id()] = planned;
  const u32 num_shares = 1 + min(Operation::num_shares(node, args, planned), max(gridDim.x - 1, 1));
  const u32 share = from_lane(lane_id() == 0 ? share_of(drawn, control, num_shares) : 0, 0);
  const CallContext context(node, args, {from_lane(drawn, 0) >> kTicketBits, live}, nullptr);

  if (is_healthy && share < num_shares) {
    const u64 target = count_before(context.state.epoch);
    u64 credit = credits[0];
    for (int recv_slot = 1; recv_slot < kRecvSlots; ++recv_slot)
      credit = recv_slot == context.recv_slot() ? credits[recv_slot] : credit;
    const u32 full = ballot(context.is_member_lane() && !has_reached_normally(credit, target));
    const u32 unmapped =
        ballot(context.is_member_lane() && args.shape.recv_buffers[lane_id()] == 0);
    if ((full | unmapped) != 0) {
      const WaitResult outcome = await_credits(node, args, context.state.epoch, full, unmapped);
      is_healthy = outcome.is_healthy, live &= ~outcome.silent;
    }
  }
  if (lane_id() != 0) return;
  block.state = {context.state.epoch, live}, block.credit_ranks = context.members(),
  block.is_healthy = is_healthy;
  block.share = share, block.num_shares = num_shares;
  if (share == 0 && !args.receives) control.hooks[args.hook_cell] = context.state;
}

__device__ inline void open_hook(const Node& node, const ExchangeArgs& args, BlockState& block) {
  const RecvBufferControl& control = node.region->control.recv_buffer;
  const CallState sent = control.hooks[args.hook_cell];
  const u32 live = live_ranks(node);
  const CallState state{sent.epoch, sent.live & live};
  bool is_healthy = !has_failed(node);
  // Our own credit for this call should lack this block's part. If not, the hook has run before.
  const u64 emptied = load_relaxed(&control.emptied[state.epoch % kRecvSlots][node.rank]);
  if (is_healthy && any_lane(emptied - count_before(state.epoch) >= kWholeCall)) {
    fail_call(node, kOverrun, 0);
    is_healthy = false;
  }
  if (lane_id() != 0) return;
  block.state = state, block.credit_ranks = with_own_rank(node, live),
  block.is_healthy = is_healthy;
}

// Every block of every rank validates the same headers, and so all reach the same result.
__device__ inline bool validate_headers(const CallContext& context, BlockState& block) {
  const Header* headers = context.control().headers[context.recv_slot()];
  bool is_stale = false, is_invalid = false;
  block.num_routes[lane_id()] = -1;
  if (context.is_member_lane()) {
    const Header& header = headers[lane_id()];
    is_stale = header.epoch != context.state.epoch;  // It had masked us, and never sent this call.
    is_invalid = is_invalid_header(header, context.args.call, headers[context.node.rank].plan_id);
    if (context.is_live(lane_id())) block.num_routes[lane_id()] = header.num_rows;
  }
  const u32 stale = ballot(is_stale);
  if (!any_lane(is_stale || is_invalid)) return true;
  fail_call(context.node, stale != 0 ? kTimedOut : kRejected,
            stale != 0 ? stale : context.recv_slot() + 1);
  return false;
}

// Called by one warp once the headers are valid. The rest of the call cannot fail or wait.
__device__ inline void record_finished_call(const CallContext& context, const BlockState& block) {
  count_call(context.node, context.args.call);
  count_wait(context.node, context.args, block.waited_ns[lane_id()]);
  record_progress(context.node.report, context.args.call, context.state.epoch,
                  kLowLatencyFlag | kFinishedFlag);
}

template <class Operation>
__device__ __noinline__ void end_in_failure(const Node& node, const ExchangeArgs& args) {
  if (warp_id() == 0) report_failure(node, args.call);
  if (args.receives) Operation::poison(CallContext(node, args, {}, nullptr));
}

// `Operation` has these static members. The first two are called by a warp, the rest by a block.
//   planned_routes   how many rows go to the lane's rank, if that is known beforehand
//   num_shares       how many blocks can share the sending of the rows
//   prefetch         runs while the first warp claims the block's share
//   describe         sends the header, and the counts and routes that go with it
//   send             sends one share of the rows
//   prepare          runs while the headers are validated, so it may write only shared memory
//   receive          writes the results
//   poison           marks the results of a failed call
template <class Operation>
__device__ inline void exchange(const Node& node, const ExchangeArgs& args) {
  __shared__ BlockState block;
  const int warp = warp_id();
  await_earlier_kernel();
  Region* const peer_region = is_peer_lane(node) ? region_of(node, lane_id()) : nullptr;
  if (warp == 0) {
    args.sends ? open_send<Operation>(node, args, block) : open_hook(node, args, block);
  } else if (args.sends) {
    Operation::prefetch(node, args);
  }
  __syncthreads();

  CallContext context(node, args, block.state, peer_region);
  bool is_healthy = block.is_healthy;
  const bool describes = args.sends && block.share == 0;
  while (is_healthy && args.sends && block.share < block.num_shares) {
    const u32 share = block.share, num_shares = block.num_shares;
    const i32 num_routes = block.num_routes[lane_id()];
    if (share == 0) {
      Operation::describe(context, num_routes);
    } else {
      Operation::send(context, num_routes, Worker(share - 1, num_shares - 1));
    }
    __syncthreads();
    if (warp == 0) {
      // Releases the whole block's writes, which the barrier above has ordered before this fence.
      fence_system();
      signal(context, &RecvBufferControl::arrived, context.members(), share, num_shares);
    } else if (threadIdx.x == 32) {
      block.share = share_of(atomicAdd(&context.control().clock, 1), context.control(), num_shares);
    }
    __syncthreads();
  }

  if (is_healthy && args.receives) {
    WaitResult outcome{true, 0};
    if (warp == 0) outcome = await_arrivals(context, block.waited_ns[lane_id()]);
    if (threadIdx.x == 0) block.silent = outcome.silent;
    is_healthy = __syncthreads_and(outcome.is_healthy);
    context.state.live &= ~block.silent;
  }
  // Not before the waits: the next kernel's blocks would hold SMs that a peer on this GPU may need.
  let_next_kernel_start();
  if (is_healthy && args.receives) {
    const bool is_agreed = warp != 0 || validate_headers(context, block);
    Operation::prepare(context);
    is_healthy = __syncthreads_and(is_agreed);
  }
  const bool is_idlest_warp = warp == kExchangeWarps - 1;
  if (!is_healthy) {
    end_in_failure<Operation>(node, args);
  } else if (!args.receives) {
    if (describes && is_idlest_warp)
      record_progress(node.report, args.call, context.state.epoch, kLowLatencyFlag);
  } else {
    if (blockIdx.x == 0 && is_idlest_warp) record_finished_call(context, block);
    Operation::receive(context, block.num_routes[lane_id()]);
    __syncthreads();
    // This credit needs no fence. Our loads from the receive slot have returned their values, so a
    // peer's next write cannot change what we read.
    if (warp == 0)
      signal(context, &RecvBufferControl::emptied, block.credit_ranks, blockIdx.x, gridDim.x);
  }
}

}  // namespace deep_ep_fast
