// Every throughput step opens by exchanging headers with all peers. Each rank validates the same
// headers and so reaches the same status, which makes one rank's mistake an error on all ranks.
//
// A message is a header, perhaps with a body of counts or of text. A rank writes it into each
// NVLink peer's region, and then stores the epoch to `opened` there with release semantics. To a
// remote rank both go in one put. It polls its own `opened` flags with acquire loads. Messages
// alternate between two banks. A bank is safe to reuse two calls later, since a peer sends the
// header of the call between only after it has received ours, and has finished with this one.
//
// A message for a rank on another rail is put to the source's gateway on that node, which relays it
// over NVLink. The gateway's handshake ends only once it has, so its next header frees that memory.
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

// Methods that send, wait or report are called by a whole warp.
struct Handshake {
  const Node& node;
  const Call& call;
  Control& control;
  RankSet members;
  // Whether ranks may be left out. Such handshakes have an epoch for each pair of ranks, since one
  // shared count would leave the absent ranks behind.
  const bool is_partial;
  const u64 epoch;  // The one that all ranks share, or 0 if it is partial.

  __device__ Handshake(const Node& node, const Call& call)
      : Handshake(node, call, all_ranks(node), false) {}

  // Leaves masked ranks out if the call is a low-latency one. Where timeouts mask, ranks may differ
  // in whom they leave out, so the caller asks for a partial handshake even if nobody is masked
  // here.
  static __device__ Handshake without_masked_ranks(const Node& node, const Call& call,
                                                   bool is_partial) {
    const RankSet live = with_own_rank(node, live_ranks(node));
    const RankSet left_out =
        all_ranks(node).where([&](int peer) { return call.is_low_latency && !live.has(peer); });
    return Handshake(node, call, all_ranks(node) - left_out, left_out.any() || is_partial);
  }

  __device__ const Header& header_of(int peer) const { return *message(peer, peer); }
  template <class T>
  __device__ const T* body_of(int peer) const {
    return reinterpret_cast<const T*>(message(peer, peer) + 1);
  }
  template <class T>
  __device__ T* body_for(int peer) const {
    return reinterpret_cast<T*>(message_for(peer) + 1);
  }

  // Sends our header to each member, with the body that `body_for` holds. The flag's release also
  // covers what earlier kernels wrote, and what this block wrote before its last barrier.
  template <class Adapt>
  __device__ void publish(Header header, u32 body_bytes, Adapt adapt_to) const {
    write_signature(header, call);
    if (kHasNetwork) header.epoch = load_relaxed(&control.recv_buffer.clock) >> kTicketBits;
    if (kMayRelay) header.body_bytes = body_bytes;
    members.for_each([&](int peer) {
      if (!kHasNetwork) {
        header.num_segments = node.region->mappings.num_segments;
        header.num_mapped = node.region->mappings.num_mapped[peer];
      }
      adapt_to(peer, header);
      Header* const sent = message_for(peer);
      *sent = header;
      u64* flag = &control.opened[bank(peer)][node.rank];
      if (!is_remote(node, peer)) return store_release(on_peer(node, peer, flag), epoch_with(peer));
      Header* target = message(peer, node.rank);
      if (is_off_rail(node, peer)) {
        const int cell = nvl_peer_at(node, topology_of(node).local[peer]);
        flag = relay_flag(cell), target = relay_message(cell), peer = own_gateway_to(peer);
      }
      put<transport::kThread>(node, peer, address_of(target), address_of(sent),
                              sizeof(Header) + body_bytes, {flag, epoch_with(peer)});
    });
  }

  __device__ void publish(const Header& header, u32 body_bytes = 0) const {
    publish(header, body_bytes, [](int, Header&) {});
  }

  __device__ bool has_opened(int peer) const {
    return load_acquire(&control.opened[bank(peer)][peer]) == epoch_with(peer);
  }

  // Only one warp of the grid passes `is_timed`, so that the wait is counted once.
  __device__ Status await_headers(u64 plan_id, bool is_timed = true) const {
    Stopwatch stopwatch;
    RankSet unrelayed{};
    if (is_rail_only(node))
      unrelayed = members.where([&](int cell) { return is_off_rail(node, cell); });
    const bool has_all = wait_for(node, call, {kHeaders, epoch, call.timeout_ns}, [&](u64) {
      const RankSet awaited = is_rail_only(node) ? relay_and_poll(unrelayed) : RankSet{};
      return members.where([&](int peer) {
        return stopwatch.record(peer, is_rail_only(node) ? awaited.has(peer) : !has_opened(peer));
      });
    });
    if (is_timed)
      members.for_each([&](int peer) { count_wait(node, peer, stopwatch.waited_ns(peer)); });
    if (!has_all) return Status::kFailed;
    acquire_puts(node);
    const auto is_bad = [&](int peer) { return is_invalid_header(header_of(peer), call, plan_id); };
    return members.where(is_bad).any() ? Status::kRejected : Status::kAgreed;
  }

  // Masks the members whose headers are overdue. A one-warp kernel calls it before `await_headers`.
  __device__ void await_or_mask_members() {
    const Position position = 2 * (control.recv_buffer.clock >> kTicketBits);
    MaskDeadline deadline(node, call);
    RankSet silent{};
    wait_for(node, call, {kHeaders, 0, longest_wait_ns(call)}, [&](u64 waited) {
      const RankSet awaited = (members - silent).where([&](int peer) { return !has_opened(peer); });
      deadline.send_heartbeat(position, waited, awaited | silent);
      // One past our position, since a peer may be held up in the handshake before this one.
      const auto is_late = [&](int peer) {
        return deadline.has_expired(peer, position + 1, waited);
      };
      silent = silent | awaited.where(is_late);
      return awaited;
    });
    // A peer that has masked us may have sent its header, but has gone on without us.
    silent = silent | members.where([&](int peer) { return deadline.has_masked_us(peer); });
    if (silent.any()) mask_silent_ranks(node, call, silent);
    members = members - silent;
  }

  // Ends the call and tells the host what it must know. One warp of the grid calls this, last.
  __device__ void conclude(Status status, bool finishes_call) const {
    Report& report = *node.report;
    if (status != Status::kFailed) {
      if (!kHasNetwork) members.for_each([&](int peer) { report_arena_changes(peer); });
      record_progress(node, call, epoch, finishes_call ? kFinishedFlag : 0);
    }
    u64 rejection = 0;
    if (status == Status::kRejected) {
      report_headers_and_reasons();
      rejection = failure_word(node, kRejected, 0);
      // A host that does not wait for this call has already returned from it, so the rejection must
      // become a lasting failure. Every peer decides the same from the same headers.
      if (members.where([&](int peer) { return !header_of(peer).syncs; }).any()) {
        // Another block may report this failure, and must then see the headers copied above.
        fence_system();
        __syncwarp();
        if (lane_id() == 0) set_failure(control, rejection);
      }
    }
    __syncwarp();
    report_failure(node, call);
    if (is_partial) members.for_each([&](int peer) { control.partial_epochs[peer] += 2; });
    if (lane_id() != 0) return;
    if (!is_partial) control.epoch = epoch + 2;
    if (call.request_id != 0) {
      report.rejection = rejection;
      store_release(&report.completed_id, call.request_id);
    }
  }

  __device__ void report_headers_and_reasons() const {
    report_headers(node, members, [&](int peer) -> const Header& { return header_of(peer); });
    members.for_each([&](int peer) {
      const char* const reason = body_of<char>(peer);
#pragma unroll 1
      for (int i = 0; i < kReasonBytes; ++i) node.report->reasons[peer][i] = reason[i];
    });
  }

 private:
  static constexpr int kRelayUnits = 4;  // Of 16 bytes. They divide a message.

  __device__ Handshake(const Node& node, const Call& call, RankSet members, bool is_partial)
      : node(node),
        call(call),
        control(node.region->control),
        members(members),
        is_partial(is_partial),
        epoch(is_partial ? 0 : control.epoch) {}

  __device__ u64 epoch_with(int peer) const {
    return is_partial ? control.partial_epochs[peer] + 2 : epoch;
  }

  __device__ u32 bank(int peer) const {
    return epoch_with(peer) / 2 % 2 + 2 * is_partial + 4 * (epoch_with(peer) >> kGenerationBit & 1);
  }

  // A bank has a message from each rank, and between nodes then a send buffer for each.
  __device__ Header* message(int peer, u32 index, u32 banks_on = 0) const {
    const u32 cell = (bank(peer) + banks_on) * (1 + kHasNetwork) * node.num_ranks + index;
    constexpr u32 kPadding = messages_offset(kHasNetwork) - sizeof(Region);
    return at<Header>(address_of(node.region + 1) + (kPadding + cell * node.message_bytes));
  }

  __device__ Header* message_for(int peer) const {
    return is_remote(node, peer) ? message(peer, node.num_ranks + peer)
                                 : on_peer(node, peer, message(peer, node.rank));
  }

  __device__ int own_gateway_to(int peer) const {
    return topology_of(node).own_gateway[topology_of(node).node[peer]];
  }

  // A gateway keeps a message to relay in the *cell* of the rank that has the source's node and the
  // target's local index. Cells lie in the partial banks, which are idle since rails have no masks.
  __device__ Header* relay_message(int cell) const { return message(cell, cell, 2); }
  __device__ u64* relay_flag(int cell) const { return &control.opened[bank(cell) + 2][cell]; }

  // By one lane. False if the cell's message has yet to come.
  __device__ bool relay(int cell) const {
    if (load_acquire(relay_flag(cell)) != epoch) return false;
    acquire_put(node);
    const int source = own_gateway_to(cell),
              target = nvl_peer_at(node, topology_of(node).local[cell]);
    const Header* const given = relay_message(cell);
    const u32 bytes = min(u32(sizeof(Header)) + __ldcg(&given->body_bytes), node.message_bytes);
    const auto* const from = reinterpret_cast<const uint4*>(given);
    auto* const to = reinterpret_cast<uint4*>(on_peer(node, target, message(source, source)));
    // Loads first, since each would otherwise wait for the store before it.
    for (u32 first = 0; 16 * first < bytes; first += kRelayUnits) {
      uint4 units[kRelayUnits];
      for (int i = 0; i < kRelayUnits; ++i) units[i] = __ldcg(from + first + i);
      for (int i = 0; i < kRelayUnits; ++i) to[first + i] = units[i];
    }
    store_release(on_peer(node, target, &control.opened[bank(source)][source]), epoch);
    return true;
  }

  // Relays what has come, and returns the ranks that hold us up. A source behind a gateway whose
  // own header is missing may well have sent, so only the gateway is named.
  __device__ RankSet relay_and_poll(RankSet& unrelayed) const {
    unrelayed = unrelayed.where([&](int cell) { return !relay(cell); });
    RankSet sources{};
    unrelayed.for_each([&](int cell) { sources = sources | RankSet::only(own_gateway_to(cell)); });
    const RankSet missing = members.where([&](int peer) { return !has_opened(peer); });
    const RankSet named = missing.where([&](int peer) {
      return !is_off_rail(node, peer) || !missing.has(topology_of(node).gateway[peer]);
    });
    return named | sources.of_any_lane();
  }

  // Arenas grow without a collective step: hosts learn of new segments and mappings this way.
  __device__ void report_arena_changes(int peer) const {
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
