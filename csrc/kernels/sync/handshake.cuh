// Every throughput kernel opens by exchanging headers with all peers. Each rank validates the same
// headers and so reaches the same status, which makes one rank's mistake an error on all ranks.
//
// A rank writes its header into each peer's Control, and then stores the epoch to `opened` there
// with release semantics. It polls its own `opened` flags with acquire loads. Headers alternate
// between two banks. A bank is safe to reuse two calls later, since a peer sends the header of the
// call between only after it has finished with this one.
#pragma once

#include "mask_deadline.cuh"
#include "report.cuh"

namespace deep_ep_fast {

enum class Status { kAgreed, kRejected, kFailed };

__device__ inline void write_signature(Header& header, const Call& call) {
  for (int i = 0; i < kSignatureWords; ++i) header.signature[i] = call.signature[i];
  header.syncs = call.syncs;
  header.is_low_latency = call.is_low_latency;
}

__device__ inline bool is_invalid_header(const Header& header, const Call& call, u64 plan_id) {
  bool is_invalid = (header.error_code != kNoError) | (header.plan_id != plan_id);
  for (int i = 0; i < kSignatureWords; ++i) is_invalid |= header.signature[i] != call.signature[i];
  return is_invalid;
}

// Methods are called by a whole warp, in which lane p handles rank p.
struct Handshake {
  const Node& node;
  const Call& call;
  Control& control;
  bool is_member;  // Whether the lane's rank takes part.
  // Whether ranks may be left out. Such handshakes have an epoch for each pair of ranks, since one
  // shared count would leave the absent ranks behind.
  const bool is_partial;
  const u64 epoch;

  __device__ Handshake(const Node& node, const Call& call)
      : Handshake(node, call, is_peer_lane(node), false) {}

  // Leaves masked ranks out if the call is a low-latency one. Where timeouts mask, ranks may differ
  // in whom they leave out, so the caller asks for a partial handshake even if nobody is masked
  // here.
  static __device__ Handshake without_masked_ranks(const Node& node, const Call& call,
                                                   bool is_partial) {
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

  // Sends our header to each member. The flag's release also covers what earlier kernels wrote, and
  // what this block wrote before its last barrier.
  __device__ void publish(Header header) const {
    if (!is_member) return;
    const int peer = lane_id();
    write_signature(header, call);
    header.num_segments = node.region->mappings.num_segments;
    header.num_mapped = node.region->mappings.num_mapped[peer];
    Control& theirs = region_of(node, peer)->control;
    theirs.headers[bank()][node.rank] = header;
    store_release(&theirs.opened[bank()][node.rank], epoch);
  }

  __device__ bool has_opened() const {
    return load_acquire(&control.opened[bank()][lane_id()]) == epoch;
  }

  // Only one warp of the grid passes `is_timed`, so that the wait is counted once.
  __device__ Status await_headers(u64 plan_id, bool is_timed = true) const {
    Stopwatch stopwatch;
    const bool has_all = wait(kHeaders, [&] {
      const bool is_awaited = is_member && !has_opened();
      if (is_awaited) stopwatch.record_miss();
      return ballot(is_awaited);
    });
    if (is_timed) count_wait(node, stopwatch.waited_ns());
    if (!has_all) return Status::kFailed;
    const bool is_invalid = is_member && is_invalid_header(header_of(lane_id()), call, plan_id);
    return any_lane(is_invalid) ? Status::kRejected : Status::kAgreed;
  }

  // Masks the members whose headers are overdue. A one-warp kernel calls it before `await_headers`.
  __device__ void await_or_mask_members() {
    const Position position = 2 * (control.recv_buffer.clock >> kTicketBits);
    MaskDeadline deadline(node, call);
    bool is_silent = false;
    wait_for(node, call, {kHeaders, 0, longest_wait_ns(call)}, [&](u64 waited) {
      deadline.send_heartbeat(position, waited);
      const bool is_awaited = is_member && !is_silent && !has_opened();
      // One past our position, since a peer may be held up in the handshake before this one.
      if (is_awaited) is_silent = deadline.has_expired(position + 1, waited);
      return ballot(is_awaited);
    });
    // A peer that has masked us may have sent its header, but has gone on without us.
    is_silent |= is_member && deadline.has_masked_us();
    if (any_lane(is_silent)) mask_silent_ranks(node, call, ballot(is_silent));
    is_member &= !is_silent;
  }

  // Ends the call and tells the host what it must know. One warp of the grid calls this, last.
  __device__ void conclude(Status status, bool finishes_call) const {
    Report& report = *node.report;
    if (status != Status::kFailed) {
      report_arena_changes();
      record_progress(node.report, call, shared_epoch(), finishes_call ? kFinishedFlag : 0);
    }
    u64 rejection = 0;
    if (status == Status::kRejected) {
      report_headers_and_reasons();
      rejection = failure_word(node, kRejected, 0);
      // A host that does not wait for this call has already returned from it, so the rejection must
      // become a lasting failure. Every peer decides the same from the same headers.
      if (any_lane(is_member && !header_of(lane_id()).syncs)) {
        // Another block may report this failure, and must then see the headers copied above.
        fence_system();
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
    if (call.request_id != 0) {
      report.rejection = rejection;
      store_release(&report.completed_id, call.request_id);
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

  // The epoch that all ranks share, or 0 for a partial handshake, which has none.
  __device__ u64 shared_epoch() const { return is_partial ? 0 : epoch; }

  // Arenas grow without a collective step: hosts learn of new segments and mappings this way.
  __device__ void report_arena_changes() const {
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
