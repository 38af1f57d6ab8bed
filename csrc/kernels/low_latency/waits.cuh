// A low-latency call's waits for the counters of its peers.
//
// Every block waits for itself, and all must agree on which ranks the call goes on without. So a
// rank is masked by *shutting* its arrival counter, with a compare-and-swap that fails if the last
// of its data has come meanwhile.
#pragma once

#include "step.cuh"

namespace deep_ep_fast {

// How far a shut counter is ahead: more than any calls would put it, and less than a restart does.
constexpr u64 kShut = 1ull << 52;

struct Outcome {
  bool is_healthy;
  u32 silent;  // The ranks that were masked meanwhile.
};

__device__ inline bool is_short_of(u64 count, u64 target) {
  return static_cast<i64>(count - target) < 0;  // Counters wrap.
}

// It has got there, and has been neither shut nor restarted.
__device__ inline bool is_plainly_at(u64 count, u64 target) { return count - target < kShut / 2; }

__device__ inline void replace_if_short(u64* counter, u64 target, u64 replacement) {
  for (u64 count = load_relaxed(counter); is_short_of(count, target);) {
    const u64 found = atomicCAS_system(counter, count, replacement);
    count = found == count ? target : found;
  }
}

// What the lane's rank has sent of one call.
struct Arrival {
  const Node& node;
  const u64 epoch, whole;
  u64* const counter;

  __device__ Arrival(const Node& node, u64 epoch)
      : node(node),
        epoch(epoch),
        whole(count_before(epoch) + kWholeCall),
        counter(&node.region->control.inbox.arrived[epoch % kInboxSlots][lane_id()]) {}

  __device__ bool is_plainly_whole() const { return is_plainly_at(load_acquire(counter), whole); }

  __device__ void shut_unless_whole() const { replace_if_short(counter, whole, whole + kShut); }

  // It is shut, or the rank has restarted without sending all of this call. A restart overwrites a
  // counter that was shut in the generation before, but the mask is set by then.
  __device__ bool is_off() const {
    const u64 count = load_acquire(counter);
    if (is_short_of(count, whole + kShut / 2)) return false;
    const InboxControl& control = node.region->control.inbox;
    return is_short_of(count, whole + 2 * kShut) || !(live_ranks(node) & lane_bit()) ||
           load_relaxed(&control.headers[epoch % kInboxSlots][lane_id()].epoch) != epoch ||
           load_relaxed(&control.torn[lane_id()]) == epoch;
  }
};

__device__ inline void count_wait(const Node& node, const ExchangeArgs& args, u64 ns) {
  count_wait(node, ns);
  if (ns != 0 && lane_id() != node.rank) add_to(args.waited, lane_id(), ns);
}

// A peer that refuses this call, makes another, or needs a larger inbox waits in a handshake and
// will never send. Joining it there gives all ranks the cause, in place of a timeout.
__device__ inline void join_handshake_if_awaited(const Node& node, const ExchangeArgs& args,
                                                 const u64* counter, u64 target, u32 peers,
                                                 bool is_partial) {
  const auto handshake = Handshake::heeding_masks(node, args.call, is_partial);
  // Its earlier kernels had ended when it opened, so the counter must be read after that flag.
  // A replay may overlap a throughput call, which then proves nothing.
  const Header& header = handshake.header_of(lane_id());
  const bool is_elsewhere = (peers & lane_bit()) && handshake.has_opened() &&
                            (!args.is_captured || header.is_low_latency ||
                             (!args.call.is_low_latency && header.objection == kRefused)) &&
                            is_short_of(load_acquire(counter), target);
  if (!any_lane(is_elsewhere)) return;
  u32* has_joined = &handshake.control.inbox.has_joined_handshake;
  if (!any_lane(lane_id() == 0 && atomicExch(has_joined, 1) == 0)) return;
  handshake.publish(Header{});
  handshake.conclude(handshake.await_headers(0, false), false);
}

// Called by a whole warp: until the counter of each rank in `ranks` has reached `target`.
__device__ __noinline__ Outcome await_counters(const Node& node, const ExchangeArgs& args,
                                               Phase phase, u64 epoch, const u64* counter,
                                               u64 target, u32 ranks) {
  constexpr u32 kPollsPerLook = 256;
  const Call& call = args.call;
  const Arrival arrival(node, epoch);
  Patience patience(node, call);
  Stopwatch stopwatch;
  bool is_awaited = ranks & lane_bit();
  u32 polls = 0, silent = 0;
  const auto drop_ranks_that_are_off = [&] {
    const bool is_off = (ranks & ~silent & lane_bit()) && arrival.is_off();
    if (!any_lane(is_off)) return;
    if (is_off && phase == kCredits) {  // Other blocks may have sent it their shares.
      store_relaxed(&region_of(node, lane_id())->control.inbox.torn[node.rank], epoch);
    }
    silent |= ballot(is_off), is_awaited &= !is_off;
    mask_silent_ranks(node, call, silent);
  };
  const auto awaited = [&](u64 waited) {
    if (is_awaited) is_awaited = is_short_of(load_acquire(counter), target);
    if (is_awaited) stopwatch.note_absence();
    const u32 missing = ballot(is_awaited);
    if (missing == 0 || ++polls % kPollsPerLook != 0) return missing;
    if (call.masks) {
      // A block with nothing to send awaits arrivals while others still await credits.
      const Position position = 2 * epoch + (phase == kArrivals);
      patience.excuse_us(missing >> node.rank & 1 ? 2 * epoch : position, waited);
      if (is_awaited && patience.has_run_out(position, waited)) arrival.shut_unless_whole();
      drop_ranks_that_are_off();
    }
    const bool is_partial = call.masks && polls / kPollsPerLook % 2;
    join_handshake_if_awaited(node, args, counter, target, missing & ~silent, is_partial);
    return missing & ~silent;
  };
  const bool is_healthy = wait_for(node, call, {phase, epoch, longest_wait_ns(call)}, awaited);
  if (blockIdx.x == 0) count_wait(node, args, stopwatch.waited_ns());
  if (is_healthy && call.masks) drop_ranks_that_are_off();
  return {is_healthy, silent};
}

__device__ inline Outcome await_arrivals(const Step& step, u32& waited_ns) {
  constexpr int kQuickPolls = 128;  // Most waits end here, without fetching the code above.
  const Arrival arrival(step.node, step.turn.epoch);
  Stopwatch stopwatch;
  bool is_awaited = step.is_member_lane();
  u32 missing = 0;
#pragma unroll 1
  for (int left = kQuickPolls; left != 0; --left) {
    if (is_awaited) is_awaited = !arrival.is_plainly_whole();
    missing = ballot(is_awaited);
    if (missing == 0) break;
    if (is_awaited) stopwatch.note_absence();
  }
  waited_ns = stopwatch.waited_ns();
  if (missing == 0) return {true, 0};
  return await_counters(step.node, step.args, kArrivals, arrival.epoch, arrival.counter,
                        arrival.whole, missing);
}

// For the ranks in `full` to give their slot back, if that can still happen.
__device__ __noinline__ Outcome await_credits(const Node& node, const ExchangeArgs& args, u64 epoch,
                                              u32 full, u32 unmapped) {
  if (unmapped != 0 || full >> node.rank & 1) {  // No later kernel of ours could empty it.
    give_up(node, unmapped != 0 ? kUnmapped : kOverrun, unmapped);
    return {false, 0};
  }
  const u64* counter = &node.region->control.inbox.emptied[epoch % kInboxSlots][lane_id()];
  const u64 target = count_before(epoch);
  const Outcome outcome = await_counters(node, args, kCredits, epoch, counter, target, full);
  if (!outcome.is_healthy || args.call.masks) return outcome;
  // A rank that has restarted may be using the slot with others, and here all sources share it.
  const u32 restarted =
      ballot((full & lane_bit()) && !is_plainly_at(load_relaxed(counter), target));
  if (restarted != 0) give_up(node, kTimedOut, restarted);
  return {restarted == 0, 0};
}

}  // namespace deep_ep_fast
