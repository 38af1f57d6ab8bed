// The steps that decode dispatch and combine share. There is no handshake. Call n uses receive slot
// n % kRecvSlots on every rank.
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
// A remote rank's data is written to a send buffer, and leaves in puts that add to our counter
// there: one for the header, and one for each share of its rows. The block that has written a share
// puts it, so no block waits for another. All credits together free the send buffers.
//
// If M is more than the slot has room for, the throughput kernels are launched behind this one.
// They do the call if some header says that its rank has too many tokens, and otherwise nothing.
//
// A call runs each instruction about once, from a cold cache, so its time grows with its code. Rare
// paths are therefore kept out of line.
#pragma once

#include "waits.cuh"

namespace deep_ep_fast {

// All `count` parts make up kWholeCall.
__device__ inline u64 amount_of(u32 part, u32 count) {
  return part == 0 ? kWholeCall - (count - 1) : 1;
}

// By a whole warp: adds to our own counter. True for the part that completes the call.
__device__ inline bool completes_call(const CallContext& context, u64* counter, u64 amount) {
  const u64 whole = count_before(context.state.epoch) + kWholeCall;
  return any_lane(lane_id() == 0 && atomicAdd(counter, amount) + amount == whole);
}

// By a whole warp, after a barrier: tells the NVLink peers of a share that the block has written.
// Without atomics on them, we count the shares ourselves, and the last block stores the sum.
__device__ inline void signal_arrival(const CallContext& context, u64 amount) {
  const int recv_slot = context.recv_slot(), rank = context.node.rank;
  // Either fence releases the whole block's writes, which the barrier has ordered before it.
  if (kPeerAtomics) {
    fence_system();
    return context.members().for_each(
        [&](int peer) { add_relaxed(&context.control_on(peer).arrived[recv_slot][rank], amount); });
  }
  fence_gpu();
  if (!completes_call(context, &context.control().arrived[recv_slot][rank], amount)) return;
  fence_gpu();  // The lane that has counted acquires all blocks' writes, and then its warp does.
  __syncwarp();
  fence_system();  // Fences are cumulative, so this one passes them on to the peers.
  // A block that has masked a rank since this one began has sent it nothing.
  with_own_rank(context.node, context.state.live & live_ranks(context.node))
      .for_each([&](int peer) {
        if (is_remote(context.node, peer)) return;
        store_relaxed(&context.control_on(peer).posted[recv_slot][rank],
                      count_before(context.state.epoch) + kWholeCall);
      });
}

// By a whole warp, after a barrier. A credit needs no fence. Our loads from the receive slot have
// returned their values, so a peer's next write cannot change what we read.
__device__ inline void signal_credit(const CallContext& context, const RankSet& ranks) {
  const int recv_slot = context.recv_slot(), rank = context.node.rank;
  const u64 amount = amount_of(blockIdx.x, gridDim.x);
  u64* const emptied = &context.control().emptied[recv_slot][rank];
  if (kPeerAtomics) {
    ranks.for_each(
        [&](int peer) { add_relaxed(&context.control_on(peer).emptied[recv_slot][rank], amount); });
  } else if (completes_call(context, emptied, amount)) {
    const u64 whole = count_before(context.state.epoch) + kWholeCall;
    ranks.for_each([&](int peer) { set_flag(context.node, peer, emptied, whole); });
  }
}

// The first ticket is for the header. Shares of the remote ranks' rows come next, since they have
// the longest way, and then shares of the NVLink peers' rows.
__device__ inline u32 num_remote_shares(const Node& node, const ExchangeArgs& args) {
  return kHasNetwork ? num_remote_ranks(node) * args.work.puts_per_peer : 0;
}
__device__ inline u32 num_tickets(const Node& node, const ExchangeArgs& args) {
  return args.work.local_tickets + num_remote_shares(node, args);
}

// One increment of the clock gives a thread both the epoch and a ticket. Each block draws until it
// gets none, so a call's number of draws is known, and the last one advances the epoch.
__device__ inline u32 ticket_of(u64 drawn, const Node& node, const ExchangeArgs& args) {
  constexpr u64 kTick = 1 << kTicketBits;
  const u32 ticket = drawn % kTick, num_draws = num_tickets(node, args) + gridDim.x;
  if (ticket != num_draws - 1) return ticket;
  // The same ticket. Using the result waits for the addition, and the next kernel needs that.
  return atomicAdd(&node.region->control.recv_buffer.clock, kTick - num_draws) % kTick - 1;
}

__device__ __noinline__ void fail_call(const Node& node, FailureKind kind, u64 detail) {
  fence_system();  // The block that reports the failure must see the headers that caused it.
  __syncwarp();
  give_up(node, kind, detail);
}

// What a block's first warp tells the others.
struct BlockState {
  CallState state;
  RankSet credit_ranks;  // The ranks that get our credit: those that are not masked now.
  RankSet silent;        // The ranks that the wait for arrivals has masked.
  u32 ticket;
  bool is_healthy, hands_over;
  i32 num_rows[32 * kRankWords];   // Of each rank's header; -1 if it is left out.
  u32 waited_ns[32 * kRankWords];  // Only the quick polls; a long wait counts its own time.
};

// Draws the block's first ticket, and waits for credit. Most of this runs while the kernel before
// ends: one of ours has drawn its last ticket and masked its last rank before it lets another
// start.
__device__ inline void open_send(const Node& node, const ExchangeArgs& args, BlockState& block) {
  RecvBufferControl& control = node.region->control.recv_buffer;
  // Relaxed loads suffice. A credit only permits stores, and the GPU issues no store before the
  // branch that guards it is decided.
  u64 credits[kRecvSlots];
  for (int recv_slot = 0; recv_slot < kRecvSlots; ++recv_slot) {
    credits[recv_slot] = load_relaxed(&control.emptied[recv_slot][lane_id()]);
  }
  const RankSet live = live_ranks(node);
  const u64 failure = load_relaxed(&node.region->control.failure);
  const u64 drawn = lane_id() == 0 ? atomicAdd(&control.clock, 1) : 0;
  const u32 ticket = from_lane(lane_id() == 0 ? ticket_of(drawn, node, args) : 0, 0);
  CallContext context(node, args, {from_lane(drawn, 0) >> kTicketBits, live});
  u64 credit = credits[0];
  for (int recv_slot = 1; recv_slot < kRecvSlots; ++recv_slot) {
    credit = recv_slot == context.recv_slot() ? credits[recv_slot] : credit;
  }
  const auto cannot_send_to = [&](int peer) {
    if (word_of(peer) != 0) credit = load_relaxed(&control.emptied[context.recv_slot()][peer]);
    return !has_reached_normally(credit, count_before(context.state.epoch)) |
           is_unmapped(args, peer);
  };
  const bool must_wait = context.members().where(cannot_send_to).any();
  bool is_healthy = !any_lane(kind_of(failure) != kHealthy);

  const u64 looked_at = now_ns();
  await_earlier_kernel();
  // Meanwhile the peers may have failed us and restarted, which voids their credit. That takes
  // their hosts far longer than this, and looking again each time would delay every call.
  constexpr u64 kStaleNs = 20'000;
  const bool is_stale = any_lane(now_ns() - looked_at > kStaleNs);
  if (is_healthy && (must_wait || is_stale) && ticket < num_tickets(node, args)) {
    const WaitResult outcome = await_credits(node, args, context.state);
    is_healthy = outcome.is_healthy, context.state.live = live - outcome.silent;
  }
  if (lane_id() != 0) return;
  block.state = context.state, block.credit_ranks = with_own_rank(node, live);
  block.is_healthy = is_healthy, block.ticket = ticket;
  if (ticket != 0 || args.receives) return;
  control.hooks[args.hook_cell].epoch = context.state.epoch;
  live.store(control.hooks[args.hook_cell].live);
}

__device__ inline void open_hook(const Node& node, const ExchangeArgs& args, BlockState& block) {
  const RecvBufferControl& control = node.region->control.recv_buffer;
  await_earlier_kernel();
  const HookCell& sent = control.hooks[args.hook_cell];
  const RankSet live = live_ranks(node);
  const CallState state{sent.epoch,
                        live & RankSet::of_words([&](int word) { return sent.live[word]; })};
  bool is_healthy = !has_failed(node);
  // Our own credit for this call should lack this block's part. If not, the hook has run before.
  const u64 emptied = load_relaxed(&control.emptied[state.epoch % kRecvSlots][node.rank]);
  if (is_healthy && any_lane(emptied - count_before(state.epoch) >= kWholeCall)) {
    fail_call(node, kOverrun, 0);
    is_healthy = false;
  }
  if (lane_id() != 0) return;
  block.state = state, block.credit_ranks = with_own_rank(node, live);
  block.is_healthy = is_healthy;
}

// Every block of every rank validates the same headers, and so all reach the same result.
__device__ inline bool validate_headers(const CallContext& context, BlockState& block) {
  const Header* headers = context.control().headers[context.recv_slot()];
  bool is_invalid = false, has_too_many = false;
  for (int word = 0; word < kRankWords; ++word) block.num_rows[32 * word + lane_id()] = -1;
  const RankSet stale = context.members().where([&](int peer) {
    const Header& header = headers[peer];
    is_invalid |= is_invalid_header(header, context.args.call, headers[context.node.rank].plan_id);
    has_too_many |= header.has_too_many_tokens;
    if (context.is_live(peer)) block.num_rows[peer] = header.num_rows;
    return header.epoch != context.state.epoch;  // It had masked us, and never sent this call.
  });
  block.hands_over = any_lane(has_too_many);
  if (!stale.any() && !any_lane(is_invalid)) return true;
  fail_call(context.node, stale.any() ? kTimedOut : kRejected,
            stale.any() ? awaited_bits(stale) : context.recv_slot() + 1);
  return false;
}

// Called by one warp once the headers are valid. The rest of the call cannot fail or wait.
__device__ inline void record_finished_call(const CallContext& context, const BlockState& block) {
  count_call(context.node, context.args.call);
  all_ranks(context.node).for_each([&](int peer) {
    count_wait(context.node, context.args, peer, block.waited_ns[peer]);
  });
  record_progress(context.node, context.args.call, context.state.epoch,
                  kLowLatencyFlag | kFinishedFlag);
}

template <class Operation>
__device__ __noinline__ void end_in_failure(const Node& node, const ExchangeArgs& args) {
  if (warp_id() == 0) report_failure(node, args.call);
  if (args.receives) Operation(CallContext(node, args, {})).poison();
}

// By a whole block, after `describe`. A header has a place that no shape moves, so that it is found
// even if the ranks disagree on the call.
template <class Operation>
__device__ inline void post_headers(const CallContext& context, const Operation& operation) {
  const Node& node = context.node;
  __syncthreads();
  if (warp_id() != 0) return operation.post_routes();
  context.state.live.for_each([&](int peer) {
    if (!is_remote(node, peer)) return;
    context.post<transport::kThread>(
        peer, address_of(&context.control().headers[context.recv_slot()][node.rank]),
        address_of(&context.sent_header(peer)), sizeof(Header),
        kWholeCall - operation.num_puts(peer));
  });
}

// Each share costs a fence and a signal to every rank, so a share has several items.
template <class Operation>
__device__ inline void send_shares(const CallContext& context, const Operation& operation,
                                   BlockState& block) {
  constexpr u32 kFewestItems = 8;
  const Node& node = context.node;
  const u32 tickets = num_tickets(node, context.args);
  const u32 first_local = 1 + num_remote_shares(node, context.args);
  // The number ignores the mask, since a timeout can make two blocks see different masks.
  const u32 num_shares =
      min(first_local + (operation.num_items() + kFewestItems - 1) / kFewestItems, tickets);
  while (block.ticket < tickets) {
    const u32 share = block.ticket;
    if (share == 0) {
      operation.describe();
      if constexpr (kHasNetwork) post_headers(context, operation);
    } else if (kHasNetwork && share < first_local) {
      const u32 peer = remote_rank_at(node, share - 1);
      if (context.is_live(peer)) operation.send_remote(peer, (share - 1) / num_remote_ranks(node));
    } else if (share < num_shares) {
      operation.send(Worker(share - first_local, num_shares - first_local));
    }
    __syncthreads();
    if (warp_id() == 0 && share < num_shares) {
      signal_arrival(context, amount_of(share, num_shares));
    } else if (threadIdx.x == 32) {
      block.ticket = ticket_of(atomicAdd(&context.control().clock, 1), node, context.args);
    }
    __syncthreads();
  }
}

// A whole block calls the methods of `Operation`:
// `set_up` runs before the earlier kernel has ended, and without the first warp, which draws a
// ticket. `describe` sends the header and whatever else is no row, and `send` a share of the
// `num_items`. A remote rank gets `num_puts` beside the header, from `send_remote`, and from
// `post_routes`, which lacks the first warp. `after_sending` runs before the wait for the peers.
// `prepare` runs while the headers are validated, so it may write only what its own block's
// `poison` would replace. `receive` writes the results, or `poison` marks those of a failed call.
template <class Operation>
__device__ inline void exchange(const Node& node, const ExchangeArgs& args) {
  __shared__ BlockState block;
  const int warp = warp_id();
  const bool receives = args.receives;
  Region* const first_region = region_of(node, lane_id());
  if (warp == 0) {
    args.sends ? open_send(node, args, block) : open_hook(node, args, block);
  } else {
    if (args.sends) Operation::set_up(args);
    if (!kPeerAtomics && warp == kExchangeWarps - 1) take_over_failures(node, false);
    await_earlier_kernel();
  }
  CallContext context(node, args, {}, first_region);
  Operation operation(context);
  // The earlier kernel may have failed after `open_send` has looked.
  const bool looks_again = threadIdx.x == kExchangeThreads - 1;
  const u64 failure = looks_again ? load_relaxed(&node.region->control.failure) : 0;
  __syncthreads();

  context.state = block.state;
  bool is_healthy = block.is_healthy;
  const bool describes = args.sends && block.ticket == 0;
  if (is_healthy && args.sends) {
    send_shares(context, operation, block);
    operation.after_sending();
  }
  if (is_healthy && receives) {
    WaitResult outcome{true, {}};
    if (warp == 0) outcome = await_arrivals(context, block.waited_ns);
    if (threadIdx.x == 0) block.silent = outcome.silent;
    is_healthy = __syncthreads_and(outcome.is_healthy && kind_of(failure) == kHealthy);
    context.state.live = context.state.live - block.silent;
  }
  // Not before the waits: the next kernel's blocks would hold SMs that a peer on this GPU may need.
  const bool tells_outcome = args.local.may_be_decoded && blockIdx.x == 0;
  if (!tells_outcome) let_next_kernel_start();
  if (is_healthy && receives) {
    const bool is_agreed = warp != 0 || validate_headers(context, block);
    operation.prepare();
    is_healthy = __syncthreads_and(is_agreed);
  }
  const bool is_idlest_warp = warp == kExchangeWarps - 1;
  const bool does_call = is_healthy && receives && !block.hands_over;
  if (tells_outcome && is_idlest_warp) {
    node.region->control.outcome = does_call ? kDecoded : kNotMoved;
    fence_gpu();  // The next kernel reads it as soon as it starts.
    let_next_kernel_start();
  }
  if (!is_healthy) return end_in_failure<Operation>(node, args);
  if (does_call) {
    if (blockIdx.x == 0 && is_idlest_warp) record_finished_call(context, block);
    operation.receive(PerRank<i32>::of([&](int peer) { return block.num_rows[peer]; }));
  } else if (describes && is_idlest_warp) {
    record_progress(node, args.call, context.state.epoch, kLowLatencyFlag);
  }
  if (!receives) return;
  __syncthreads();
  if (warp == 0) signal_credit(context, block.credit_ranks);
}

}  // namespace deep_ep_fast
