// A token is sent once to each of its ranks, which copy it from their inbox to its compact row, or
// to a row for each of its experts.
#pragma once

#include "../../low_latency/targets.cuh"
#include "routes.cuh"

namespace deep_ep_fast {

// The router's. Once all is sent, by local expert: the rows of the sources before each source, the
// rows of all, and where they start.
extern __shared__ u32 slot_words[];

class SlotDispatch {
 public:
  static __device__ i32 planned_routes(const Node&, const ExchangeArgs&) { return 0; }

  static __device__ u32 num_shares(const Node&, const ExchangeArgs& args, i32) {
    return shares_for(num_items(args));
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs& args) {
    prefetch_tokens(args, args.shape.row_bytes);
  }

  static __device__ void describe(const Step& step, i32) { SlotRouter(step, slot_words).send(); }

  static __device__ void send(const Step& step, i32, Worker worker) {
    const ExchangeWork& work = step.args.work;
#pragma unroll 1
    for (u32 item = worker.index; item < num_items(step.args); item += worker.count) {
      const u32 piece = work.items.quotient(item), token = work.items.remainder(item);
      piece < work.parts.value ? send_part(step, token, piece) : send_scales(step, token);
    }
  }

  // The counts may be nonsense until the headers are judged, so no address depends on them.
  static __device__ void prepare(const Step& step) {
    const SlotArgs& args = slots_of(step.args);
    if (!args.is_expanded && !writes_summary()) return;
    add_up_counts(step, step.node.num_ranks, slot_words);
    __syncthreads();
    if (warp_id() == kExchangeWarps - 1) find_starts(args, totals(step), starts(step));
  }

  // A row's last piece is all that comes beside it.
  static __device__ void receive(const Step& step, i32 num_rows) {
    const SlotArgs& args = slots_of(step.args);
    const Sources sources(num_rows);
    const Worker worker(blockIdx.x, gridDim.x);
    const u32 num_pieces = step.args.work.parts.value + 1;
#pragma unroll 1
    for (u32 item = worker.index; item < sources.total * num_pieces; item += worker.count) {
      const u32 row = item / num_pieces, source = sources.of(row);
      deliver(step, row, source, row - sources.first_row(source), item % num_pieces);
    }
    write_padding(step, sources.total);
    if (args.is_expanded && args.zeroes_gaps) zero_gaps(args, starts(step), totals(step));
    if (!writes_summary()) return;
#pragma unroll 1
    for (u32 i = thread_from_back(); i < args.experts_per_rank; i += kExchangeThreads) {
      write_expert(args, i, starts(step)[i], totals(step)[i]);
    }
    if (warp_id() != kExchangeWarps / 2 || !is_peer_lane(step.node)) return;
    at<u32>(args.summary.rank_sums)[lane_id()] = sources.end;
    if (lane_id() == 0) *at<u64>(args.routes.stamp) = stamp_of(step);
#pragma unroll 4
    for (u32 source = 0, through = 0; source < step.node.num_ranks; ++source) {
      through += __ldcg(counts_from(step, source, step.node.rank) + lane_id());
      at<u32>(args.routes.rank_prefix)[source * step.node.num_ranks + lane_id()] = through;
    }
  }

  // A failed plan sends nothing anywhere, whatever its send_index holds.
  static __device__ void poison(const Step& step) {
    const SlotArgs& args = slots_of(step.args);
    const u32 num_ranks = step.node.num_ranks;
    write_padding(step, 0);
    if (!writes_summary()) return;
    for (u32 i = threadIdx.x; i < args.experts_per_rank; i += kExchangeThreads) {
      write_expert(args, i, 0, 0);
    }
    fill(args.routes.rank_prefix, 4 * num_ranks * num_ranks, 0, threadIdx.x, kExchangeThreads);
    fill(args.summary.rank_sums, 4 * num_ranks, 0, threadIdx.x, kExchangeThreads);
    if (threadIdx.x == 0) *at<u64>(args.routes.stamp) = 0;
  }

 private:
  static __device__ bool writes_summary() { return blockIdx.x == gridDim.x - 1; }
  static __device__ u32* totals(const Step& step) { return slot_words + step.num_experts(); }
  static __device__ u32* starts(const Step& step) {
    return totals(step) + step.shape.experts_per_rank;
  }

  static __device__ u32 num_items(const ExchangeArgs& args) {
    return args.work.num_items + (slots_of(args).num_scales != 0 ? args.num_tokens : 0);
  }

  static __device__ void send_scales(const Step& step, u32 token) {
    const SlotArgs& args = slots_of(step.args);
    const u32 bytes = args.num_scales * args.scale_bytes;
    const Targets targets(step, token, false);
    const bool is_target = targets.lanes & lane_bit();
    if (is_target) count_bytes_sent(step.node, bytes);
    copy_plain<2>(args.given[kScales] + u64{token} * bytes,
                  is_target ? targets.address + scales_offset(step.shape) : 0, bytes);
  }

  static __device__ void deliver(const Step& step, u32 row, u32 source, u32 index, u32 piece) {
    const SlotArgs& args = slots_of(step.args);
    const u32 rank = step.node.rank, k = lane_id(), row_bytes = step.shape.row_bytes;
    const u32 token = __ldcg(tokens_from(step, source, rank) + index);
    const u64 staged = step.staged_row(source, rank, token);
    const bool is_part = piece < step.args.work.parts.value, is_aligned = row_bytes % 16 == 0;
    const u32 begin = piece * step.args.work.part_bytes;
    const u32 bytes = is_part ? part_length(step.args, piece) : 0;
    u64 word = kNoSlot;
    if (k < args.topk) {
      word = __ldcg(reinterpret_cast<u64*>(slots_from(step, source, rank) + token * args.topk + k));
    }
    const AlignedPart loaded(staged + begin, is_aligned ? bytes : 0);
    const Scales scales(args, is_part ? 0 : staged + scales_offset(step.shape));
    const Slot slot{u32(word), u32(word >> 32)};

    const Divisor& max_tokens = step.args.work.max_tokens;
    const u32 expert = max_tokens.quotient(slot.place) - rank * args.experts_per_rank;
    i32 place = slot.place != kNoSlot && expert < args.experts_per_rank ? i32(expert) : -1;
    if (args.is_expanded && place >= 0) {
      place = starts(step)[expert] + slot_words[source * args.experts_per_rank + expert] +
              max_tokens.remainder(slot.place);
    }
    const i32 target = args.is_expanded ? place : k == 0 ? i32(row) : -1;
    const u64 address = target < 0 ? 0 : args.results[kRows] + u64(target) * row_bytes + begin;
    if (is_part && !is_aligned) return copy_unaligned(staged + begin, address, bytes);
#pragma unroll 1
    for (u32 left = ballot(target >= 0); left != 0; left &= left - 1) {
      if (is_part) {
        loaded.store(from_lane(address, lowest_lane(left)), Reuse::kNever);
      } else {
        scales.store(from_lane(target, lowest_lane(left)));
      }
    }
    if (is_part || k >= args.topk) return;
    if (k == 0) write_origin(args, row, source, token, args.max_tokens);
    write_route(args, row, k, place);
    write_id_and_weight(args, u64{row} * args.topk + k, place, slot.weight);
  }

  static __device__ void write_padding(const Step& step, u32 first_row) {
    const SlotArgs& args = slots_of(step.args);
    const u32 thread = blockIdx.x * kExchangeThreads + thread_from_back();
#pragma unroll 1
    for (u32 slot = first_row * args.topk + thread; slot < args.num_compact * args.topk;
         slot += gridDim.x * kExchangeThreads) {
      const u32 row = step.args.work.topk.quotient(slot), k = slot - row * args.topk;
      if (k == 0) write_origin(args, row, 0, -1, 0);
      write_route(args, row, k, -1);
      write_id_and_weight(args, slot, -1, 0);
    }
  }
};

}  // namespace deep_ep_fast
