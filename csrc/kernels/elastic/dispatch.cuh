// An ElasticBuffer's small dispatch. low_latency/exchange.cuh has its signals and waits.
//
// A sender writes each token once into the receive slot of each of its ranks. Once all ranks have
// sent, the receiver copies it to its compact row, or to a row for each of its experts.
#pragma once

#include "../low_latency/targets.cuh"
#include "routes.cuh"

namespace deep_ep_fast {

// While sending, ElasticRouter uses this. While receiving, it holds by local expert: the rows from
// all lower sources, for each source; the totals; and the first rows.
__device__ inline u32* shared_words() { return reinterpret_cast<u32*>(shared_memory); }

class ElasticDispatch {
 public:
  static __device__ i32 planned_routes(const Node&, const ExchangeArgs&) { return 0; }

  static __device__ u32 num_shares(const Node&, const ExchangeArgs& args, i32) {
    return shares_for(num_items(args));
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs& args) {
    prefetch_tokens(args, args.shape.row_bytes);
  }

  static __device__ void describe(const CallContext& context, i32) {
    ElasticRouter(context, shared_words()).send();
  }

  static __device__ void send(const CallContext& context, i32, Worker worker) {
    const ExchangeWork& work = context.args.work;
#pragma unroll 1
    for (u32 item = worker.index; item < num_items(context.args); item += worker.count) {
      const u32 piece = work.items.quotient(item), token = work.items.remainder(item);
      piece < work.parts.value ? send_part(context, token, piece) : send_scales(context, token);
    }
  }

  // The counts may be garbage until the headers are validated, so no address depends on them here.
  static __device__ void prepare(const CallContext& context) {
    const ElasticArgs& args = elastic_args_of(context.args);
    if (!args.is_expanded && !writes_summary()) return;
    add_up_counts(context, context.node.num_ranks, shared_words());
    __syncthreads();
    if (warp_id() == kExchangeWarps - 1)
      find_starts(args.experts_per_rank, args.alignment, totals(context), starts(context));
  }

  // A row has one piece more than it has parts, for its scales, ids, weights and metadata.
  static __device__ void receive(const CallContext& context, i32 num_rows) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const Sources sources(num_rows);
    const Worker worker(blockIdx.x, gridDim.x);
    const u32 num_pieces = context.args.work.parts.value + 1;
#pragma unroll 1
    for (u32 item = worker.index; item < sources.total * num_pieces; item += worker.count) {
      const u32 row = item / num_pieces, source = sources.of(row);
      deliver(context, row, source, row - sources.first_row(source), item % num_pieces);
    }
    write_padding(context, sources.total);
    if (args.is_expanded && args.zeroes_gaps) zero_gaps(args, starts(context), totals(context));
    if (!writes_summary()) return;
    if (warp_id() == kExchangeWarps - 1) write_experts(args, starts(context), totals(context));
    if (warp_id() != kExchangeWarps / 2 || !is_peer_lane(context.node)) return;
    at<u32>(args.summary.rank_sums)[lane_id()] = sources.end;
    if (lane_id() == 0) *at<u64>(args.routes.plan_id) = plan_id_of(context);
#pragma unroll 4
    for (u32 source = 0, through = 0; source < context.node.num_ranks; ++source) {
      through += __ldcg(counts_from(context, source, context.node.rank) + lane_id());
      at<u32>(args.routes.rank_prefix)[source * context.node.num_ranks + lane_id()] = through;
    }
  }

  // A failed plan sends nothing anywhere, whatever its send_index holds.
  static __device__ void poison(const CallContext& context) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 num_ranks = context.node.num_ranks;
    write_padding(context, 0);
    if (!writes_summary()) return;
    if (warp_id() == 0) write_experts(args, nullptr, nullptr);
    fill(args.routes.rank_prefix, 4 * num_ranks * num_ranks, 0, threadIdx.x, kExchangeThreads);
    fill(args.summary.rank_sums, 4 * num_ranks, 0, threadIdx.x, kExchangeThreads);
    if (threadIdx.x == 0) *at<u64>(args.routes.plan_id) = 0;
  }

 private:
  static __device__ bool writes_summary() { return blockIdx.x == gridDim.x - 1; }
  static __device__ u32* totals(const CallContext& context) {
    return shared_words() + context.num_experts();
  }
  static __device__ u32* starts(const CallContext& context) {
    return totals(context) + context.shape.experts_per_rank;
  }

  static __device__ u32 num_items(const ExchangeArgs& args) {
    return args.work.num_items + (elastic_args_of(args).num_scales != 0 ? args.num_tokens : 0);
  }

  static __device__ void send_scales(const CallContext& context, u32 token) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 bytes = args.num_scales * args.scale_bytes;
    const Targets targets(context, token, false);
    const bool is_target = targets.lanes & lane_bit();
    if (is_target) count_bytes_sent(context.node, bytes);
    copy_plain<2>(args.given[kScales] + u64{token} * bytes,
                  is_target ? targets.address + scales_offset(context.shape) : 0, bytes);
  }

  static __device__ void deliver(const CallContext& context, u32 row, u32 source, u32 index,
                                 u32 piece) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 rank = context.node.rank, k = lane_id(), row_bytes = context.shape.row_bytes;
    const u32 token = __ldcg(tokens_from(context, source, rank) + index);
    const u64 staged = context.staged_row(source, rank, token);
    const bool is_part = piece < context.args.work.parts.value, is_aligned = row_bytes % 16 == 0;
    const u32 begin = piece * context.args.work.part_bytes;
    const u32 bytes = is_part ? part_length(context.args, piece) : 0;
    u64 word = kNoSlot;
    if (k < args.topk) {
      word =
          __ldcg(reinterpret_cast<u64*>(slots_from(context, source, rank) + token * args.topk + k));
    }
    const AlignedPart loaded(staged + begin, is_aligned ? bytes : 0);
    const Scales scales(args, is_part ? 0 : staged + scales_offset(context.shape));
    const TopkSlot slot{u32(word), u32(word >> 32)};

    const Divisor& max_tokens = context.args.work.max_tokens;
    const u32 expert = max_tokens.quotient(slot.place) - rank * args.experts_per_rank;
    i32 place = slot.place != kNoSlot && expert < args.experts_per_rank ? i32(expert) : -1;
    if (args.is_expanded && place >= 0) {
      place = starts(context)[expert] + shared_words()[source * args.experts_per_rank + expert] +
              max_tokens.remainder(slot.place);
    }
    i32 target = args.is_expanded ? place : k == 0 ? i32(row) : -1;
    if (u32(target) >= args.num_rows) target = -1;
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

  static __device__ void write_padding(const CallContext& context, u32 first_row) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 thread = blockIdx.x * kExchangeThreads + thread_from_back();
#pragma unroll 1
    for (u32 slot = first_row * args.topk + thread; slot < args.num_compact * args.topk;
         slot += gridDim.x * kExchangeThreads) {
      const u32 row = context.args.work.topk.quotient(slot), k = slot - row * args.topk;
      if (k == 0) write_origin(args, row, 0, -1, 0);
      write_route(args, row, k, -1);
      write_id_and_weight(args, slot, -1, 0);
    }
  }
};

}  // namespace deep_ep_fast
