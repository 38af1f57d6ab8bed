// Every throughput kernel opens by exchanging headers with all peers. Each rank sees the same
// headers and draws the same verdict, which is how one rank's mistake becomes everyone's error.
#pragma once

#include "patience.cuh"
#include "report.cuh"

namespace deep_ep_fast {

enum class Verdict { kAgreed, kRejected, kFailed };

__device__ inline void sign(Header& header, const Call& call) {
  for (int i = 0; i < kSignatureWords; ++i) header.signature[i] = call.signature[i];
  header.syncs = call.syncs;
  header.is_low_latency = call.is_low_latency;
}

__device__ inline bool objects_to(const Header& header, const Call& call, u64 stamp) {
  bool objects = (header.objection != kNoObjection) | (header.stamp != stamp);
  for (int i = 0; i < kSignatureWords; ++i) objects |= header.signature[i] != call.signature[i];
  return objects;
}

// Methods are called by a whole warp, in which lane p speaks to rank p.
struct Handshake {
  const Node& node;
  const Call& call;
  Control& control;
  bool is_member;         // Whether the lane's rank takes part.
  const bool is_partial;  // Then it is counted by pairs, or the ranks left out would fall behind.
  const u64 epoch;

  __device__ Handshake(const Node& node, const Call& call)
      : Handshake(node, call, is_peer_lane(node), false) {}

  // For a call that may be of low-latency mode. Ranks that mask on their own may differ in whom
  // they leave out, so their handshakes are all partial.
  static __device__ Handshake heeding_masks(const Node& node, const Call& call, bool is_partial) {
    const bool is_left_out = call.is_low_latency && is_peer_lane(node) &&
                             !(with_own_rank(node, live_ranks(node)) & lane_bit());
    return Handshake(node, call, is_peer_lane(node) && !is_left_out,
                     any_lane(is_left_out) || is_partial);
  }

  __device__ int parity() const { return epoch / 2 % 2; }
  __device__ int bank() const {
    return parity() + 2 * is_partial + 4 * (epoch >> kGenerationBit & 1);
  }
  __device__ const Header& header_of(int rank) const { return control.headers[bank()][rank]; }

  template <class Awaited>
  __device__ bool wait(Phase phase, Awaited awaited) const {
    return wait_for(node, call, {phase, shared_epoch(), call.timeout_ns},
                    [&](u64) { return awaited(); });
  }

  // Releases everything that the block wrote before its last barrier, and earlier kernels too.
  __device__ void publish(Header header) const {
    if (!is_member) return;
    const int peer = lane_id();
    sign(header, call);
    header.num_segments = node.region->mappings.num_segments;
    header.num_mapped = node.region->mappings.num_mapped[peer];
    Control& theirs = region_of(node, peer)->control;
    theirs.headers[bank()][node.rank] = header;
    store_release(&theirs.opened[bank()][node.rank], epoch);
  }

  __device__ bool has_opened() const {
    return load_acquire(&control.opened[bank()][lane_id()]) == epoch;
  }

  // One warp of the grid has `is_timed`.
  __device__ Verdict await_headers(u64 stamp, bool is_timed = true) const {
    Stopwatch stopwatch;
    const bool has_all = wait(kHeaders, [&] {
      const bool is_awaited = is_member && !has_opened();
      if (is_awaited) stopwatch.note_absence();
      return ballot(is_awaited);
    });
    if (is_timed) count_wait(node, stopwatch.waited_ns());
    if (!has_all) return Verdict::kFailed;
    const bool objects = is_member && objects_to(header_of(lane_id()), call, stamp);
    return any_lane(objects) ? Verdict::kRejected : Verdict::kAgreed;
  }

  // Before `await_headers`, in a kernel of one warp.
  __device__ void await_or_mask_members() {
    const Position position = 2 * (control.inbox.clock >> kTicketBits);
    Patience patience(node, call);
    bool is_silent = false;
    wait_for(node, call, {kHeaders, 0, longest_wait_ns(call)}, [&](u64 waited) {
      patience.excuse_us(position, waited);
      const bool is_awaited = is_member && !is_silent && !has_opened();
      // One past our position, since a peer may be held up in the handshake before this one.
      if (is_awaited) is_silent = patience.has_run_out(position + 1, waited);
      return ballot(is_awaited);
    });
    is_silent |= is_member && patience.has_left();  // Its header is there, but it has gone on.
    if (any_lane(is_silent)) mask_silent_ranks(node, call, ballot(is_silent));
    is_member &= !is_silent;
  }

  // Ends the call and tells the host what it must know. One warp of the grid calls this, last.
  __device__ void conclude(Verdict verdict, bool finishes_call) const {
    Report& report = *node.report;
    if (verdict != Verdict::kFailed) {
      relay_arena_news();
      leave_mark(node.report, call, shared_epoch(), finishes_call ? kFinishedMark : 0);
    }
    u64 rejection = 0;
    if (verdict == Verdict::kRejected) {
      report_headers_and_reasons();
      rejection = failure_word(node, kRejected, 0);
      // A rank whose host has gone on cannot take the call back. Peers reach this verdict too.
      if (any_lane(is_member && !header_of(lane_id()).syncs)) {
        fence_system();  // Another block may be the one to report the failure.
        __syncwarp();
        const u64 healthy = healthy_word(generation_of(rejection));
        if (lane_id() == 0) atomicCAS_system(&control.failure, healthy, rejection);
      }
    }
    __syncwarp();
    report_failure(node, call);
    if (is_partial && is_member) control.partial_epochs[lane_id()] = epoch;
    if (lane_id() != 0) return;
    if (!is_partial) control.epoch = epoch + 2;
    if (call.question != 0) {
      report.rejection = rejection;
      store_release(&report.answer, call.question);
    }
  }

  __device__ void report_headers_and_reasons() const {
    report_headers(node, control.headers[bank()], ballot(is_member));
#pragma unroll 1
    for (int i = 0; is_member && i < kReasonBytes; ++i) {
      node.report->reasons[lane_id()][i] = control.reasons[bank()][lane_id()][i];
    }
  }

 private:
  __device__ Handshake(const Node& node, const Call& call, bool is_member, bool is_partial)
      : node(node),
        call(call),
        control(node.region->control),
        is_member(is_member),
        is_partial(is_partial),
        epoch(is_partial ? control.partial_epochs[lane_id()] + 2 : control.epoch) {}

  // The same in all lanes and on all ranks, or 0.
  __device__ u64 shared_epoch() const { return is_partial ? 0 : epoch; }

  // Arenas grow without a collective step: hosts learn of new segments and mappings this way.
  __device__ void relay_arena_news() const {
    if (!is_member) return;
    const int peer = lane_id();
    const Header& header = header_of(peer);
    if (control.relayed_segments[peer] != header.num_segments) {
      node.report->peer_segments[peer] = control.relayed_segments[peer] = header.num_segments;
    }
    if (control.relayed_mapped[peer] != header.num_mapped) {
      node.report->peer_mapped[peer] = control.relayed_mapped[peer] = header.num_mapped;
    }
  }
};

}  // namespace deep_ep_fast
