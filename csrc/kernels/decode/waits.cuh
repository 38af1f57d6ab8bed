// A decode call's waits for its peers' credits and arrivals.
//
// Every block waits on its own, yet all must agree on which ranks the call goes on without. So a
// block masks a rank by *shutting* its arrival counter: a compare-and-swap moves the counter far
// past its target, unless the rank's last signal has come first. Every block then sees the same
// result. That takes signals that are atomic with it. Where they are not, peers signal `posted`,
// and a block that finds it whole copies it to the counter by compare-and-swap.
#pragma once

#include "context.cuh"

namespace deep_ep_fast {

// How far a shut counter is past its target: more than any calls add, and less than a restart does.
constexpr u64 kShut = 1ull << 52;

struct WaitResult {
  bool is_healthy;
  RankSet silent;  // The ranks that were masked meanwhile.
};

__device__ inline bool is_short_of(u64 count, u64 target) {
  return static_cast<i64>(count - target) < 0;  // Counters wrap.
}

// Whether the counter has reached `target` through signals, and not by being shut or restarted.
__device__ inline bool has_reached_normally(u64 count, u64 target) {
  return count - target < kShut / 2;
}

__device__ inline void replace_if_short(u64* counter, u64 target, u64 replacement) {
  for (u64 count = load_relaxed(counter); is_short_of(count, target);) {
    const u64 found = atomicCAS_system(counter, count, replacement);
    count = found == count ? target : found;
  }
}

// What the peers have sent of one call. A lane asks about its own ranks.
class Arrivals {
 public:
  const u64 epoch, whole;

  __device__ Arrivals(const Node& node, const Call& call, u64 epoch)
      : epoch(epoch),
        whole(count_before(epoch) + kWholeCall),
        node_(node),
        call_(call),
        control_(node.region->control.recv_buffer) {}

  __device__ u64 count(int peer) const {
    if (!kPeerAtomics) {
      const u64 posted = load_acquire(&control_.posted[epoch % kRecvSlots][peer]);
      if (!call_.masks) return posted;
      if (!is_short_of(posted, whole) && is_short_of(load_relaxed(counter(peer)), whole)) {
        fence_gpu();  // Passes the peer's rows on to the blocks that see only the counter.
        replace_if_short(counter(peer), whole, posted);
      }
    }
    return load_acquire(counter(peer));
  }

  __device__ void shut_unless_whole(int peer) const {
    replace_if_short(counter(peer), whole, whole + kShut);
  }

  // Whether the counter is shut, or the rank has restarted without sending all of this call.
  //
  // A restart overwrites a counter that was shut in the generation before, and then only the mask
  // tells. The block that shuts a counter sets the mask microseconds later, and a restart comes
  // from the peer's host. So blocks could disagree only if that one were preempted in between.
  __device__ bool is_shut(int peer) const {
    const u64 found = count(peer);
    if (is_short_of(found, whole + kShut / 2)) return false;
    acquire_put(node_);
    return is_short_of(found, whole + 2 * kShut) || !live_ranks(node_).has(peer) ||
           load_relaxed(&control_.headers[epoch % kRecvSlots][peer].epoch) != epoch ||
           load_relaxed(&control_.partly_sent[peer]) == epoch;
  }

 private:
  const Node& node_;
  const Call& call_;
  RecvBufferControl& control_;

  __device__ u64* counter(int peer) const { return &control_.arrived[epoch % kRecvSlots][peer]; }
};

__device__ inline void count_wait(const Node& node, const ExchangeArgs& args, int peer, u64 ns) {
  count_wait(node, peer, ns);
  if (ns != 0 && peer != node.rank) add_to(args.waited, peer, ns);
}

// A peer that has a local error, makes another call, or needs a larger receive buffer waits in a
// handshake, and will never send. Joining that handshake gives all ranks the cause, in place of a
// timeout.
template <class IsShort>
__device__ inline void join_handshake_if_awaited(const Node& node, const ExchangeArgs& args,
                                                 u64 epoch, const RankSet& peers, bool is_partial,
                                                 IsShort is_short) {
  const auto handshake = Handshake::without_masked_ranks(node, args.call, is_partial);
  const auto is_elsewhere = [&](int peer) {
    if (!handshake.has_opened(peer)) return false;
    acquire_put(node);
    // For a graph replay, a throughput handshake proves nothing, since the two may run side by
    // side.
    const Header& header = handshake.header_of(peer);
    if (args.is_captured && !header.is_low_latency &&
        (args.call.is_low_latency || header.error_code != kHostError))
      return false;
    // A peer opens a handshake only after its earlier kernels have ended. So if the counter is
    // short when read after that flag, the peer has not made this call. In a network the flag can
    // overtake the call, so there the header must say so too.
    const bool has_sent =
        kHasNetwork && is_short_of(epoch << kTicketBits, header.epoch << kTicketBits);
    return !has_sent && is_short(peer);
  };
  if (!peers.where(is_elsewhere).any()) return;
  u32* has_joined = &handshake.control.recv_buffer.has_joined_handshake;
  if (!any_lane(lane_id() == 0 && atomicExch(has_joined, 1) == 0)) return;
  Header header{};
  header.plan_id = ~0ull;  // Nobody's, so that the peer rejects even a call with our signature.
  handshake.publish(header);
  handshake.conclude(handshake.await_headers(0, false), false);
}

// Called by a whole warp: waits for the credit or the arrival of each rank in `ranks`.
__device__ __noinline__ WaitResult await_counters(const Node& node, const ExchangeArgs& args,
                                                  Phase phase, u64 epoch, RankSet ranks) {
  constexpr u32 kPollsPerLook = 256;
  const Call& call = args.call;
  RecvBufferControl& control = node.region->control.recv_buffer;
  const Arrivals arrivals(node, call, epoch);
  MaskDeadline deadline(node, call);
  Stopwatch stopwatch;
  RankSet missing = ranks, silent{};
  u32 polls = 0;
  const auto is_short = [&](int peer) {
    if (phase == kArrivals) return is_short_of(arrivals.count(peer), arrivals.whole);
    return is_short_of(load_acquire(&control.emptied[epoch % kRecvSlots][peer]),
                       count_before(epoch));
  };
  const auto mask_shut_ranks = [&] {
    const RankSet shut = (ranks - silent).where([&](int peer) { return arrivals.is_shut(peer); });
    if (!shut.any()) return;
    // Our other blocks may have sent it their shares, so tell it that this call is incomplete.
    if (phase == kCredits)
      shut.for_each(
          [&](int peer) { set_flag(node, peer, &control.partly_sent[node.rank], epoch); });
    silent = silent | shut, missing = missing - shut;
    mask_silent_ranks(node, call, silent);
  };
  const auto awaited = [&](u64 waited) {
    missing = missing.where([&](int peer) { return stopwatch.record(peer, is_short(peer)); });
    if (!missing.any() || ++polls % kPollsPerLook != 0) return missing;
    if (call.masks) {
      // A block with nothing to send awaits arrivals while others still await credits.
      const Position position = 2 * epoch + (phase == kArrivals);
      deadline.send_heartbeat(missing.has(node.rank) ? 2 * epoch : position, waited, missing);
      missing.for_each([&](int peer) {
        if (deadline.has_expired(peer, position, waited)) arrivals.shut_unless_whole(peer);
      });
      mask_shut_ranks();
    }
    const bool is_partial = call.masks && polls / kPollsPerLook % 2;
    join_handshake_if_awaited(node, args, epoch, missing, is_partial, is_short);
    return missing;
  };
  const bool is_healthy = wait_for(node, call, {phase, epoch, longest_wait_ns(call)}, awaited);
  if (blockIdx.x == 0)
    ranks.for_each([&](int peer) { count_wait(node, args, peer, stopwatch.waited_ns(peer)); });
  if (is_healthy && call.masks) mask_shut_ranks();
  return {is_healthy, silent};
}

// `waited_ns` has room for each rank.
__device__ inline WaitResult await_arrivals(const CallContext& context, u32* waited_ns) {
  // Most waits end here, without fetching the code of `await_counters`.
  constexpr int kQuickPolls = 128;
  const Node& node = context.node;
  const Arrivals arrivals(node, context.args.call, context.state.epoch);
  Stopwatch stopwatch;
  RankSet missing = context.members();
#pragma unroll 1
  for (int left = kQuickPolls; left != 0 && missing.any(); --left) {
    let_network_progress(node);
    missing = missing.where([&](int peer) {
      return stopwatch.record(peer, !has_reached_normally(arrivals.count(peer), arrivals.whole));
    });
  }
  all_ranks(node).for_each([&](int peer) { waited_ns[peer] = stopwatch.waited_ns(peer); });
  WaitResult outcome{true, {}};
  if (missing.any())
    outcome = await_counters(node, context.args, kArrivals, arrivals.epoch, missing);
  if (outcome.is_healthy) acquire_puts(node);
  return outcome;
}

// A receive buffer lacks the ranks that were masked when it was made. Between nodes it has all.
__device__ inline bool is_unmapped(const ExchangeArgs& args, int peer) {
  return !kHasNetwork && args.recv_buffers[peer] == 0;
}

// Those of `ranks` that have not freed the receive slot of that call. `open_send` says why a
// relaxed load suffices.
__device__ inline RankSet without_credit(const Node& node, u64 epoch, const RankSet& ranks) {
  const u64* credits = node.region->control.recv_buffer.emptied[epoch % kRecvSlots];
  return ranks.where([&](int peer) {
    return !has_reached_normally(load_relaxed(credits + peer), count_before(epoch));
  });
}

// Waits for the members' credit, or fails at once if it cannot come.
__device__ __noinline__ WaitResult await_credits(const Node& node, const ExchangeArgs& args,
                                                 CallState state) {
  const RankSet members = with_own_rank(node, state.live);
  const RankSet full = without_credit(node, state.epoch, members);
  const RankSet unmapped = members.where([&](int peer) { return is_unmapped(args, peer); });
  if (has_failed(node)) return {false, {}};
  // Our own credit would have to come from a later kernel, which cannot run before this one ends.
  if (unmapped.any() || full.has(node.rank)) {
    give_up(node, unmapped.any() ? kUnmapped : kOverrun, awaited_bits(unmapped));
    return {false, {}};
  }
  const WaitResult outcome = await_counters(node, args, kCredits, state.epoch, full);
  if (!outcome.is_healthy || args.call.masks) return outcome;
  // A rank that has restarted may be using this receive slot with other peers. Without masking, all
  // sources share a slot's memory, so our writes could corrupt that call.
  const RankSet restarted = without_credit(node, state.epoch, full);
  if (restarted.any()) give_up(node, kTimedOut, awaited_bits(restarted));
  return {!restarted.any(), {}};
}

}  // namespace deep_ep_fast
