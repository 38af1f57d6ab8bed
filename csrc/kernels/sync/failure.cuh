// How a failure spreads between ranks. Called by a whole warp.
//
// A rank that gives up writes its failure word into each peer's, by compare-and-swap. Where atomics
// do not reach, it leaves the word in a cell of its own there, which the peer takes over. A peer
// on another rail reads that cell on the rank's gateway, which thus need not be in a kernel.
#pragma once

#include "peers.cuh"

namespace deep_ep_fast {

__device__ inline u32 generation(const Node& node) {
  return generation_of(load_relaxed(&node.region->control.failure));
}

// The ranks that this one has not masked.
__device__ inline RankSet live_ranks(const Node& node) {
  const u32* masked = node.region->control.recv_buffer.masked;
  return all_ranks(node) - RankSet::of_words([=](int word) { return load_relaxed(masked + word); });
}

// The ranks that take part in a low-latency call. This one does even if it has masked itself.
__device__ inline RankSet with_own_rank(const Node& node, const RankSet& live) {
  return live | RankSet::only(node.rank);
}

// By one lane. A rank keeps its first failure of a generation.
__device__ inline void set_failure(Control& control, u64 failure) {
  atomicCAS_system(&control.failure, healthy_word(generation_of(failure)), failure);
}

// A peer's rejection can overtake the headers that caused it. Those make us reject the call too,
// with all that it takes to say why, so only a long wait takes a rejection over.
__device__ __noinline__ void take_over_failures(const Node& node, bool takes_rejections) {
  let_network_progress(node);
  Control& control = node.region->control;
  const u32 current = generation(node);
  live_ranks(node).for_each([&](int peer) {
    u64* cell = &control.peer_failures[peer];
    if (is_off_rail(node, peer)) cell = on_peer(node, topology_of(node).gateway[peer], cell);
    const u64 failure = load_relaxed(cell);
    if (generation_of(failure) != current || kind_of(failure) == kHealthy) return;
    if (takes_rejections || kind_of(failure) != kRejected) set_failure(control, failure);
  });
  __syncwarp();
}

__device__ inline bool has_failed(const Node& node, bool takes_rejections = false) {
  if (!kPeerAtomics) take_over_failures(node, takes_rejections);
  return any_lane(kind_of(load_relaxed(&node.region->control.failure)) != kHealthy);
}

// What a failure word keeps of the ranks that were awaited.
__device__ inline u64 awaited_bits(const RankSet& ranks) {
  return u64(ranks.first_word()) << 32 | ranks.words[ranks.first_word()];
}

__device__ inline u64 failure_word(const Node& node, FailureKind kind, u64 detail) {
  return healthy_word(generation(node)) | u64{kind} << 45 | u64(node.rank) << 36 | detail;
}

// Fails this rank and all its peers, which then stop waiting too. Peers that we have masked, or
// that have masked us, are not failed.
__device__ inline void give_up(const Node& node, FailureKind kind, u64 detail) {
  const u64 failure = failure_word(node, kind, detail);
  if constexpr (kPeerAtomics) {
    with_own_rank(node, live_ranks(node)).for_each([&](int peer) {
      Control& theirs = region_of(node, peer)->control;
      atomicMax_system(&theirs.newest_failure, failure);
      // Pairs with the fence in `start_generation`. If the peer is restarting into our generation,
      // either it reads `newest_failure` after our write, or our compare-and-swap finds its new
      // healthy word.
      fence_sequential();
      const u32 masked = load_relaxed(&theirs.recv_buffer.masked[word_of(node.rank)]);
      if (peer == node.rank || !(masked >> node.rank % 32 & 1)) set_failure(theirs, failure);
    });
  } else {
    // Only the first warp to fail tells the peers, so that a grid does not flood the network.
    Control& control = node.region->control;
    const u64 healthy = healthy_word(generation_of(failure));
    if (any_lane(lane_id() == 0 && atomicCAS(&control.failure, healthy, failure) == healthy)) {
      u64* const cell = &control.peer_failures[node.rank];
      live_ranks(node).for_each([&](int peer) {
        if (!is_off_rail(node, peer)) set_flag(node, peer, cell, failure);
      });
    }
  }
  // Our tensors may be reused once this kernel ends. This fence puts the failure before any such
  // reuse, so a peer that was still reading them finds out when it closes the call.
  fence_system();
  __syncwarp();
}

}  // namespace deep_ep_fast
