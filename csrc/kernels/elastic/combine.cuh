// An ElasticBuffer's small combine. low_latency/exchange.cuh has its signals and waits.
//
// A rank writes each compact row, or the sum of a token's expanded rows, into the receive slot of
// the token's rank, at the index of the token's last top-k slot on the sending rank. With
// `returns_each_slot`, each expanded row travels on its own, to the index of its top-k slot. Any
// weights follow the row. Once all ranks have sent, the token's rank adds the rows up.
#pragma once

#include "../common/sum.cuh"
#include "call.cuh"

namespace deep_ep_fast {

__device__ inline u32 weight_bytes(const ElasticArgs& args) {
  return args.results[kWeights] != 0 || args.given[kWeights] != 0 ? 4 * args.topk : 0;
}

// A row is cut into chunks of a Unit for each lane. A warp takes consecutive ones.
template <class Element, class Unit>
class ElasticSums {
 public:
  static __device__ void send(const CallContext& context, i32 num_rows, Worker worker) {
    const Sources sources(num_rows);
    const u32 num_chunks = sources.total * context.args.work.items.value;
    const u32 run = (num_chunks + worker.count - 1) / worker.count;
    for_each_span(context, worker.index * run, min((worker.index + 1) * run, num_chunks),
                  [&](u32 row, u32 begin, u32 bytes) {
                    send_span(context, row, sources.of(row), begin, bytes);
                  });
  }

  static __device__ void receive(const CallContext& context) {
    const ExchangeWork& work = context.args.work;
    const u32 first = Worker(blockIdx.x, gridDim.x).index * work.run;
    for_each_span(context, first, min(first + work.run, work.num_items),
                  [&](u32 token, u32 begin, u32 bytes) { sum_span(context, token, begin, bytes); });
  }

 private:
  static constexpr u32 kChunkBytes = 32 * sizeof(Unit);

  // The chunks of one row are visited together: `visit(row, begin, bytes)`.
  template <class Visit>
  static __device__ void for_each_span(const CallContext& context, u32 first, u32 end,
                                       Visit visit) {
    const Divisor& per_row = context.args.work.items;
#pragma unroll 1
    while (first < end) {
      const u32 chunk = per_row.remainder(first), count = min(per_row.value - chunk, end - first);
      const u32 begin = chunk * kChunkBytes;
      visit(per_row.quotient(first), begin,
            min(count * kChunkBytes, context.shape.row_bytes - begin));
      first += count;
    }
  }

  // The caller's rows are read with streaming loads, so that the receive buffer stays in L2.
  static __device__ void send_copy(u64 source, u64 target, u32 bytes) {
    if constexpr (sizeof(Unit) == 16) {
#pragma unroll 1
      for (u32 done = 0; done < bytes; done += kLoadsInFlight * kChunkBytes) {
        AlignedPart(source + done, bytes - done).store(target + done, Reuse::kLikely);
      }
    } else {
      copy_units<Unit, kLoadsInFlight>(source, lane_id() == 0 ? target : 0, bytes);
    }
  }

  // Each round of loads waits for memory. A token has few experts on one rank, so the usual cases
  // load several chunks of each row in one round.
  static __device__ void send_sum(u64 term, u64 target, u32 bytes) {
    if constexpr (sizeof(Unit) == 16) {
      const int count = __popc(ballot(term != 0));
      if (bytes > kChunkBytes && count <= 4) {
        return sum_few<Element, 4, 4, true>(term, {target, {}, Reuse::kLikely}, bytes);
      }
      if (bytes > kChunkBytes && count <= 8) {
        return sum_few<Element, 8, 2, true>(term, {target, {}, Reuse::kLikely}, bytes);
      }
    }
    sum_plain<Element, Unit>(term, {target, {}}, bytes);
  }

  static __device__ void send_span(const CallContext& context, u32 row, u32 source, u32 begin,
                                   u32 bytes) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 k = lane_id(), token = at<u32>(args.routes.tokens)[row];
    const u32 place = k < args.topk ? at<u32>(args.routes.slots)[row * args.topk + k] : kNoSlot;
    // A slot that a row budget has dropped is still ours, and returns zeros.
    const u32 own = ballot(place != kNoSlot);
    if (own == 0 || token >= args.max_tokens || !context.is_live(source)) return;
    const u32 given = args.is_expanded ? place : row;
    const bool has_row = place < (args.is_expanded ? args.num_rows : args.experts_per_rank);
    const u64 term = has_row ? args.given[kRows] + u64{given} * args.row_bytes + begin : 0;
    const u32 num_weights = begin == 0 ? weight_bytes(args) / 4 : 0;
    u32 weight = 0;
    if (k < num_weights && term != 0) {  // Only the rank that owns a slot returns its weight.
      weight = at<u32>(args.given[kWeights])[args.is_expanded ? place : row * args.topk + k];
    }

    const u32 returned = args.returns_each_slot ? own : 1u << (31 - __clz(own));
#pragma unroll 1
    for (u32 left = returned; left != 0; left &= left - 1) {
      const u32 slot = lowest_lane(left);
      const u64 target = context.staged_row(context.node.rank, source, token * args.topk + slot);
      const u64 sole_term = returned == own || !args.is_expanded ? from_lane(term, slot) : 0;
      if (sole_term != 0) {  // It needs no sum of its own: the token's sum starts from zero too.
        send_copy(sole_term, target + begin, bytes);
      } else {
        send_sum(returned == own ? 0 : term, target + begin, bytes);
      }
      if (k < num_weights) {
        at<u32>(target + scales_offset(context.shape))[k] =
            args.returns_each_slot && k != slot ? 0 : weight;
      }
    }
    if (begin == 0 && k == source) {
      count_bytes_sent(context.node, __popc(returned) * (args.row_bytes + weight_bytes(args)));
    }
  }

  static __device__ void sum_span(const CallContext& context, u32 token, u32 begin, u32 bytes) {
    const ElasticArgs& args = elastic_args_of(context.args);
    const u32 slot = token * args.topk + lane_id();
    const i32 id = lane_id() < args.topk ? at<i32>(args.routes.sent_ids)[slot] : -1;
    const i32 owner = context.is_expert(id) ? i32(context.owner_of(id)) : -1;
    const bool is_last = __match_any_sync(kAllLanes, owner) >> lane_id() == 1;
    const bool is_term = owner >= 0 && (is_last || args.returns_each_slot);
    const u64 term = context.staged_row(0, context.node.rank, slot);
    const SumTarget whole{args.results[kRows], {args.biases[0], args.biases[1]}};
    sum_plain<Element, Unit>(is_term ? term + begin : 0,
                             whole + (u64{token} * args.row_bytes + begin), bytes);
    if (begin != 0) return;
    sum_plain<Float32, u32>(is_term ? term + scales_offset(context.shape) : 0,
                            {args.results[kWeights] + token * weight_bytes(args), {}},
                            weight_bytes(args));
  }
};

// Aligned BF16 rows have a kernel of their own, which keeps its code short.
template <bool kIsAlignedBFloat16>
class ElasticCombine {
 public:
  static __device__ i32 planned_routes(const Node& node, const ExchangeArgs& args) {
    if (!is_peer_lane(node)) return -1;
    const u32* through =
        at<u32>(elastic_args_of(args).routes.rank_prefix) + lane_id() * node.num_ranks + node.rank;
    return min(*through - (lane_id() == 0 ? 0 : through[-node.num_ranks]), args.shape.max_tokens);
  }

  static __device__ u32 num_shares(const Node&, const ExchangeArgs& args, i32 num_rows) {
    return shares_for(__reduce_add_sync(kAllLanes, max(num_rows, 0)) * args.work.items.value);
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs&) {}

  static __device__ void describe(const CallContext& context, i32 num_rows) {
    if (warp_id() != 0) return;
    const u64 plan_id = *at<u64>(elastic_args_of(context.args).routes.plan_id);
    publish_to_all(context, plan_id, num_rows, kNoSlot, plan_id != 0);
  }

  static __device__ void send(const CallContext& context, i32 num_rows, Worker worker) {
    with_sums(context.shape, [&](auto sums) { sums.send(context, num_rows, worker); });
  }

  static __device__ void prepare(const CallContext&) {}

  static __device__ void receive(const CallContext& context, i32) {
    with_sums(context.shape, [&](auto sums) { sums.receive(context); });
  }

  static __device__ void poison(const CallContext& context) {
    const ElasticArgs& args = elastic_args_of(context.args);
    poison_sums(args.results[kRows], u64{args.num_tokens} * args.row_bytes);
    poison_sums(args.results[kWeights], u64{args.num_tokens} * weight_bytes(args));
  }

 private:
  template <class Use>
  static __device__ void with_sums(const ExchangeShape& shape, Use use) {
    const bool is_aligned = shape.row_bytes % 16 == 0;
    if constexpr (kIsAlignedBFloat16) {
      use(ElasticSums<BFloat16, uint4>{});
    } else if (shape.element == kBFloat16) {
      use(ElasticSums<BFloat16, BFloat16::Bits>{});
    } else if (shape.element == kFloat16) {
      is_aligned ? use(ElasticSums<Float16, uint4>{}) : use(ElasticSums<Float16, Float16::Bits>{});
    } else {
      is_aligned ? use(ElasticSums<Float32, uint4>{}) : use(ElasticSums<Float32, Float32::Bits>{});
    }
  }
};

}  // namespace deep_ep_fast
