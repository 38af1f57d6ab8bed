// Each compact row, or the sum of a token's expanded ones, goes back to the place of the token's
// last slot on this rank. Unrounded rows each go to their own slot's. Any weights follow the row.
#pragma once

#include "../../sum.cuh"
#include "call.cuh"

namespace deep_ep_fast {

__device__ inline u32 weight_bytes(const SlotArgs& args) {
  return args.results[kWeights] != 0 || args.given[kWeights] != 0 ? 4 * args.topk : 0;
}

// A row is cut into chunks of a Unit for each lane. A warp takes consecutive ones.
template <class Element, class Unit>
class SlotSums {
 public:
  static __device__ void send(const Step& step, i32 num_rows, Worker worker) {
    const Sources sources(num_rows);
    const u32 num_chunks = sources.total * step.args.work.items.value;
    const u32 run = (num_chunks + worker.count - 1) / worker.count;
    for_each_span(step, worker.index * run, min((worker.index + 1) * run, num_chunks),
                  [&](u32 row, u32 begin, u32 bytes) {
                    send_span(step, row, sources.of(row), begin, bytes);
                  });
  }

  static __device__ void receive(const Step& step) {
    const ExchangeWork& work = step.args.work;
    const u32 first = Worker(blockIdx.x, gridDim.x).index * work.run;
    for_each_span(step, first, min(first + work.run, work.num_items),
                  [&](u32 token, u32 begin, u32 bytes) { sum_span(step, token, begin, bytes); });
  }

 private:
  static constexpr u32 kChunkBytes = 32 * sizeof(Unit);

  // The chunks of one row are visited together: `visit(row, begin, bytes)`.
  template <class Visit>
  static __device__ void for_each_span(const Step& step, u32 first, u32 end, Visit visit) {
    const Divisor& per_row = step.args.work.items;
#pragma unroll 1
    while (first < end) {
      const u32 chunk = per_row.remainder(first), count = min(per_row.value - chunk, end - first);
      const u32 begin = chunk * kChunkBytes;
      visit(per_row.quotient(first), begin, min(count * kChunkBytes, step.shape.row_bytes - begin));
      first += count;
    }
  }

  // The caller's rows are read as a stream here and below, so that the inbox stays in the L2 cache.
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

  // For at most kTerms terms. Each lane has kChunks Units of each in flight.
  template <int kTerms, int kChunks>
  static __device__ void send_sum_of_few(u64 term, u64 target, u32 bytes) {
    const u32 terms = ballot(term != 0);
    const int count = __popc(terms);
#pragma unroll 1
    for (u32 base = 0; base < bytes; base += kChunks * kChunkBytes) {
      const u32 first = base + lane_id() * sizeof(Unit);
      Unit values[kTerms][kChunks] = {};  // Or the compiler keeps them alive across the loop.
      u32 left = terms;
#pragma unroll
      for (int i = 0; i < kTerms && i < count; ++i, left &= left - 1) {
        const Unit* from = at<Unit>(from_lane(term, lowest_lane(left)) + first);
#pragma unroll
        for (int j = 0; j < kChunks; ++j) {
          if (first + j * kChunkBytes < bytes) values[i][j] = __ldcs(from + 32 * j);
        }
      }
#pragma unroll
      for (int j = 0; j < kChunks && first + j * kChunkBytes < bytes; ++j) {
        Accumulator<Element, Unit> sum({}, 0);
#pragma unroll
        for (int i = 0; i < kTerms && i < count; ++i) sum.add(values[i][j]);
        __stcg(at<Unit>(target + first) + 32 * j, sum.rounded());
      }
    }
  }

  // Each round of loads waits for memory, and a token has few experts on one rank.
  static __device__ void send_sum(u64 term, u64 target, u32 bytes) {
    if constexpr (sizeof(Unit) == 16) {
      const int count = __popc(ballot(term != 0));
      if (bytes > kChunkBytes && count <= 4) return send_sum_of_few<4, 4>(term, target, bytes);
      if (bytes > kChunkBytes && count <= 8) return send_sum_of_few<8, 2>(term, target, bytes);
    }
    sum_plain<Element, Unit>(term, {target, {}}, bytes);
  }

  static __device__ void send_span(const Step& step, u32 row, u32 source, u32 begin, u32 bytes) {
    const SlotArgs& args = slots_of(step.args);
    const u32 k = lane_id(), token = at<u32>(args.routes.tokens)[row];
    const u32 place = k < args.topk ? at<u32>(args.routes.slots)[row * args.topk + k] : kNoSlot;
    const u32 own = ballot(place < (args.is_expanded ? args.num_rows : args.experts_per_rank));
    if (own == 0 || token >= args.max_tokens || !step.is_live(source)) return;
    const u32 given = args.is_expanded ? place : row;
    const u64 term = own & lane_bit() ? args.given[kRows] + u64{given} * args.row_bytes + begin : 0;
    const u32 num_weights = begin == 0 ? weight_bytes(args) / 4 : 0;
    u32 weight = 0;
    if (k < num_weights && (term != 0 || !args.is_expanded)) {
      weight = at<u32>(args.given[kWeights])[args.is_expanded ? place : row * args.topk + k];
    }

    const u32 returned = args.returns_each_slot ? own : 1u << (31 - __clz(own));
#pragma unroll 1
    for (u32 left = returned; left != 0; left &= left - 1) {
      const u32 slot = lowest_lane(left);
      const u64 target = step.staged_row(step.node.rank, source, token * args.topk + slot);
      if (args.is_expanded && returned != own) {
        send_sum(term, target + begin, bytes);
      } else {  // One term needs no sum of its own: the token's sum starts from zero too.
        send_copy(from_lane(term, slot), target + begin, bytes);
      }
      if (k < num_weights) {
        at<u32>(target + scales_offset(step.shape))[k] =
            args.returns_each_slot && k != slot ? 0 : weight;
      }
    }
    if (begin == 0 && k == source) {
      count_bytes_sent(step.node, __popc(returned) * (args.row_bytes + weight_bytes(args)));
    }
  }

  static __device__ void sum_span(const Step& step, u32 token, u32 begin, u32 bytes) {
    const SlotArgs& args = slots_of(step.args);
    const u32 slot = token * args.topk + lane_id();
    const i32 id = lane_id() < args.topk ? at<i32>(args.routes.sent_ids)[slot] : -1;
    const i32 owner = step.is_expert(id) ? i32(step.owner_of(id)) : -1;
    const bool is_last = __match_any_sync(kAllLanes, owner) >> lane_id() == 1;
    const bool is_term = owner >= 0 && (is_last || args.returns_each_slot);
    const u64 term = step.staged_row(0, step.node.rank, slot);
    const SumTarget whole{args.results[kRows], {args.biases[0], args.biases[1]}};
    sum_plain<Element, Unit>(is_term ? term + begin : 0,
                             whole + (u64{token} * args.row_bytes + begin), bytes);
    if (begin != 0) return;
    sum_plain<Float32, u32>(is_term ? term + scales_offset(step.shape) : 0,
                            {args.results[kWeights] + token * weight_bytes(args), {}},
                            weight_bytes(args));
  }
};

// Aligned BF16 rows have a kernel of their own, which keeps its code short.
template <bool kIsUsual>
class SlotCombine {
 public:
  static __device__ i32 planned_routes(const Node& node, const ExchangeArgs& args) {
    if (!is_peer_lane(node)) return -1;
    const u32* through =
        at<u32>(slots_of(args).routes.rank_prefix) + lane_id() * node.num_ranks + node.rank;
    return min(*through - (lane_id() == 0 ? 0 : through[-node.num_ranks]), args.shape.max_tokens);
  }

  static __device__ u32 num_shares(const Node&, const ExchangeArgs& args, i32 num_rows) {
    return shares_for(__reduce_add_sync(kAllLanes, max(num_rows, 0)) * args.work.items.value);
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs&) {}

  static __device__ void describe(const Step& step, i32 num_rows) {
    if (warp_id() != 0) return;
    const u64 stamp = *at<u64>(slots_of(step.args).routes.stamp);
    publish_to_all(step, stamp, num_rows, kNoSlot, stamp != 0);
  }

  static __device__ void send(const Step& step, i32 num_rows, Worker worker) {
    with_sums(step.shape, [&](auto sums) { sums.send(step, num_rows, worker); });
  }

  static __device__ void prepare(const Step&) {}

  static __device__ void receive(const Step& step, i32) {
    with_sums(step.shape, [&](auto sums) { sums.receive(step); });
  }

  static __device__ void poison(const Step& step) {
    const SlotArgs& args = slots_of(step.args);
    poison_sums(args.results[kRows], u64{args.num_tokens} * args.row_bytes);
    poison_sums(args.results[kWeights], u64{args.num_tokens} * weight_bytes(args));
  }

 private:
  template <class Use>
  static __device__ void with_sums(const ExchangeShape& shape, Use use) {
    const bool is_aligned = shape.row_bytes % 16 == 0;
    if constexpr (kIsUsual) {
      use(SlotSums<BFloat16, uint4>{});
    } else if (shape.element == kBFloat16) {
      use(SlotSums<BFloat16, BFloat16::Bits>{});
    } else if (shape.element == kFloat16) {
      is_aligned ? use(SlotSums<Float16, uint4>{}) : use(SlotSums<Float16, Float16::Bits>{});
    } else {
      is_aligned ? use(SlotSums<Float32, uint4>{}) : use(SlotSums<Float32, Float32::Bits>{});
    }
  }
};

}  // namespace deep_ep_fast
