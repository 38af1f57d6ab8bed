// Low-latency combine between nodes. Each rank gets its rows in one message, each row once, with
// entries that say which slots asked for it.
#pragma once

#include "../move.cuh"
#include "stages.cuh"

namespace deep_ep_fast::fabric {

// A captured plan holds nothing until it is replayed, so no entry is trusted to be in bounds.
class Combine {
 public:
  static __device__ void route(const Turn& turn) {
    __shared__ u32 bad_slot, num_jobs;
    const DecodeShape& shape = turn.shape;
    const Scratch scratch(turn);
    if (threadIdx.x == 0) bad_slot = kNoSlot, num_jobs = 0;
    __syncthreads();
    // The terms are written now, so that a hook reads none of the inputs.
    for (u32 slot = threadIdx.x; slot < turn.args.num_tokens * shape.topk; slot += kFabricThreads) {
      const i64 id = turn.id_in(slot);
      const u32 asked_by = turn.is_expert(id) ? slot_that_asked(turn, slot, id) : kNoSlot;
      if (asked_by == kNoSlot && id != -1) atomicMin(&bad_slot, slot);
      scratch.terms[slot] = {asked_by, at<float>(turn.args.topk_weights)[slot]};
      scratch.arrivals[slot] = 0;
    }
    __syncthreads();
    const u64 stamp = *turn.in_plan<u64>(shape.plan.stamp);
    for (int peer = warp_id(); peer < turn.net.num_ranks; peer += kWarps) {
      if (!turn.is_member(peer)) continue;
      const i32 planned = turn.in_plan<i32>(shape.plan.num_routes)[peer];
      const u32 num_entries =
          turn.is_live(peer) && stamp != 0 ? min(u32(max(planned, 0)), turn.max_slots()) : 0;
      const u32 num_rows = list_rows(turn, peer, num_entries, num_jobs);
      if (lane_id() != 0) continue;
      turn.notes.num_entries[peer] = num_entries, turn.notes.num_rows[peer] = num_rows;
      turn.notes.bytes_sent[peer] = u64{num_entries} * shape.row_bytes;
      turn.draft_header(peer, stamp, num_rows == 0 ? 0 : num_entries, bad_slot, stamp != 0);
    }
    __syncthreads();
    if (threadIdx.x == 0) turn.notes.num_jobs = num_jobs;
  }

  static __device__ void pack(const Turn& turn) {
    const u32 num_pieces = turn.num_pieces();
    for (u32 item = warp_in_grid(); item < turn.notes.num_jobs * num_pieces;
         item += warps_in_grid()) {
      const Job job = Scratch(turn).jobs[item / num_pieces];
      const u32 begin = item % num_pieces * kPieceBytes;
      copy_plain<8>(job.source + begin, lane_id() == 0 ? job.target + begin : 0,
                    min(kPieceBytes, turn.shape.row_bytes - begin));
    }
  }

  static __device__ void collect(const Turn& turn) {
    for (int peer = warp_id(); peer < turn.net.num_ranks; peer += kWarps) {
      const i32 num_entries = turn.entries_from(peer);
      for (i32 index = lane_id(); index < num_entries; index += 32) {
        const Entry entry = turn.entry_from(peer, index);
        if (entry.slot >= turn.max_slots() || entry.row >= turn.shape.max_rows) continue;
        Scratch(turn).arrivals[entry.slot] =
            turn.part_from(peer) + turn.row_offset(num_entries, entry.row);
      }
    }
  }

  static __device__ void deliver(const Turn& turn) {
    if (turn.shape.element == kBFloat16) return sum_tokens<BFloat16>(turn);
    turn.shape.element == kFloat16 ? sum_tokens<Float16>(turn) : sum_tokens<Float32>(turn);
  }

  static __device__ void poison(const Turn& turn) {
    poison_sums(turn.args.result, u64{turn.args.num_tokens} * turn.shape.row_bytes);
  }

 private:
  struct alignas(8) Term {
    u32 asked_by;  // The slot in which the token was dispatched to this expert, or kNoSlot.
    float weight;
  };

  struct alignas(16) Job {
    u64 source, target;
  };

  // deep_ep_fast/fabric/geometry.py sizes it.
  struct Scratch {
    Job* jobs;      // [R * max_rows]
    Term* terms;    // By slot.
    u64* arrivals;  // By slot: where its row lies, or 0.
    u32* claims;    // By row of x: one of the routes that name it, and then its row in the message.

    __device__ explicit Scratch(const Turn& turn)
        : jobs(at<Job>(turn.scratch())),
          terms(reinterpret_cast<Term*>(jobs + turn.net.num_ranks * turn.shape.max_rows)),
          arrivals(reinterpret_cast<u64*>(terms + turn.max_slots())),
          claims(reinterpret_cast<u32*>(arrivals + turn.max_slots())) {}
  };

  static __device__ u32 slot_that_asked(const Turn& turn, u32 slot, i32 id) {
    const i32* sent_ids = turn.in_plan<i32>(turn.shape.plan.sent_ids);
    if (sent_ids[slot] == id) return slot;
    return find_slot(sent_ids, slot - slot % turn.shape.topk, turn.shape.topk, id);
  }

  // By a whole warp. Returns the number of rows: a token that named an expert twice has one.
  static __device__ u32 list_rows(const Turn& turn, int peer, u32 num_entries, u32& num_jobs) {
    constexpr u32 kIsPlaced = 1u << 31;
    const DecodeShape& shape = turn.shape;
    const Scratch scratch(turn);
    const Route* routes = turn.in_plan<Route>(shape.plan.routes) + u64(peer) * turn.max_slots();
    const auto claim_of = [&](u32 index) {
      return &scratch.claims[min(routes[index].row, turn.num_rows() - 1)];
    };
    for (u32 index = lane_id(); index < num_entries; index += 32)
      store_relaxed(claim_of(index), index);
    __syncwarp();
    const u64 draft = turn.draft_for(peer);
    u32 num_rows = 0;
    for (u32 index = lane_id(); index - lane_id() < num_entries; index += 32) {
      const bool is_chosen = index < num_entries && load_relaxed(claim_of(index)) == index;
      const u32 chosen = ballot(is_chosen), row = num_rows + lanes_below(chosen);
      num_rows += __popc(chosen);
      if (!is_chosen) continue;
      store_relaxed(claim_of(index), row | kIsPlaced);
      if (row >= shape.max_rows) continue;
      scratch.jobs[atomicAdd(&num_jobs, 1)] = {
          turn.args.x + u64(claim_of(index) - scratch.claims) * shape.row_bytes,
          draft + turn.row_offset(num_entries, row)};
    }
    __syncwarp();
    for (u32 index = lane_id(); index < num_entries; index += 32) {
      at<Entry>(draft)[index] = {routes[index].slot, load_relaxed(claim_of(index)) & ~kIsPlaced, 0,
                                 0};
    }
    __syncwarp();
    return min(num_rows, shape.max_rows);
  }

  template <class Element>
  static __device__ void sum_tokens(const Turn& turn) {
    if (turn.shape.row_bytes % 16 == 0) return sum_units<Element, uint4>(turn);
    sum_units<Element, typename Element::Bits>(turn);
  }

  template <class Element, class Unit>
  static __device__ void sum_units(const Turn& turn) {
    constexpr u32 kInFlight = 8, kBytes = 32 * sizeof(Unit);
    const Scratch scratch(turn);
    const u32 row_bytes = turn.shape.row_bytes, topk = turn.shape.topk;
    const u32 num_pieces = (row_bytes + kBytes - 1) / kBytes;
    for (u64 item = warp_in_grid(); item < u64{turn.args.num_tokens} * num_pieces;
         item += warps_in_grid()) {
      const u32 token = item / num_pieces;
      // Lanes past the end repeat the last unit, since all must take part in the shuffles.
      const u32 wanted = item % num_pieces * kBytes + lane_id() * sizeof(Unit);
      const u32 offset = min(wanted, row_bytes - u32{sizeof(Unit)});
      const SumTarget target{turn.args.result + u64{token} * row_bytes, {}};
      Accumulator<Element, Unit> sum(target, offset);
      for (u32 first = 0; first < topk; first += kInFlight) {
        const bool exists = lane_id() < kInFlight && first + lane_id() < topk;
        const Term term =
            exists ? scratch.terms[token * topk + first + lane_id()] : Term{kNoSlot, 0};
        const u64 row = term.asked_by != kNoSlot ? scratch.arrivals[term.asked_by] : 0;
        const auto load = [=](u64 theirs) { return __ldcg(at<Unit>(theirs + offset)); };
        sum.template add_weighted<kInFlight>(row, row != 0 ? term.weight : 0, load);
      }
      if (wanted < row_bytes) sum.store(target, offset);
    }
  }
};

}  // namespace deep_ep_fast::fabric
