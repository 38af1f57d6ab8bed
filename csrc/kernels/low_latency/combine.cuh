// Low-latency combine. exchange.cuh has the signals and the waits around it.
//
// An expert's rank writes each row into the receive slot of the token's rank, at the index of the
// top-k slot that asked for it. Once all ranks have sent, the token's rank adds the weighted rows
// in top-k order. A rank's own rows are summed where they lie, unless `stages_own_rows` is set.
#pragma once

#include "../common/sum.cuh"
#include "exchange.cuh"
#include "parts.cuh"

namespace deep_ep_fast {

// One top-k slot's part in a sum. The send phase writes it, so a hook reads none of the inputs.
struct alignas(16) Term {
  u64 row;
  float weight;
  u32 owner_bit;  // The bit of the expert's rank, or 0 for an empty top-k slot.
};

// A captured plan holds nothing until it is replayed, so no entry is trusted to be in bounds.
class Combine {
 public:
  static __device__ i32 planned_routes(const Node& node, const ExchangeArgs& args) {
    return is_peer_lane(node) ? at<i32>(args.plan)[args.shape.plan.num_routes + lane_id()] : -1;
  }

  static __device__ u32 num_shares(const Node& node, const ExchangeArgs& args, i32 num_routes) {
    const u32 num_rows = __reduce_add_sync(kAllLanes, rows_to_send(node, args, num_routes));
    return shares_for(num_rows * args.work.parts.value);
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs&) {}

  static __device__ void describe(const CallContext& context, i32 num_routes) {
    __shared__ u32 bad_slot;
    const ExchangeShape& shape = context.shape;
    const u64 plan_id = *context.in_plan<u64>(shape.plan.plan_id);
    if (threadIdx.x == 0) bad_slot = kNoSlot;
    __syncthreads();
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < context.args.num_tokens * shape.topk;
         slot += kExchangeThreads) {
      const i64 id = context.id_in(slot);
      const i32 sent_id = context.in_plan<i32>(shape.plan.sent_ids)[slot];
      u32 own_row = context.in_plan<u32>(shape.plan.own_rows)[slot], asked_by = slot;
      Term term{0, at<float>(context.args.topk_weights)[slot], 0};
      if (id != sent_id && context.is_expert(id)) {
        const u32 first = slot - context.args.work.topk.remainder(slot);
        asked_by = find_slot(context.in_plan<i32>(shape.plan.sent_ids), first, shape.topk, id);
        if (asked_by != kNoSlot) own_row = context.in_plan<u32>(shape.plan.own_rows)[asked_by];
      }
      if (context.is_expert(id) && asked_by != kNoSlot) {
        const u32 owner = context.owner_of(id);
        term.owner_bit = 1u << owner;
        term.row =
            owner == context.node.rank && !context.args.work.stages_own_rows
                ? context.args.x + u64{min(own_row, context.num_rows() - 1)} * shape.row_bytes
                : context.staged_row(owner, context.node.rank, asked_by);
      } else if (id != -1) {
        atomicMin(&bad_slot, slot);
      }
      terms(context)[slot] = term;
    }
    __syncthreads();
    if (warp_id() == 0) context.publish(plan_id, num_routes, bad_slot, plan_id != 0);
    if (warp_id() == 1 && context.is_live(lane_id()) && num_routes > 0) {
      count_bytes_sent(context.node, u64(num_routes) * shape.row_bytes);
    }
  }

  static __device__ void send(const CallContext& context, i32 num_routes, Worker worker) {
    const ExchangeShape& shape = context.shape;
    u64 source = 0, target = 0;
    u32 bytes = 0;
    const auto look_up = [&](u32 rank, u32 index, u32 part) {
      const Route route =
          context.in_plan<Route>(shape.plan.routes)[u64{rank} * context.max_slots() + index];
      const u32 begin = part * context.args.work.part_bytes;
      source = context.args.x + u64{route.row} * shape.row_bytes + begin;
      target = context.staged_row(context.node.rank, rank, route.slot) + begin;
      bytes = context.is_live(rank) && route.row < context.num_rows() &&
                      route.slot < context.max_slots()
                  ? part_length(context.args, part)
                  : 0;
    };
    const auto move = [&](int lane) {
      const u64 from = from_lane(source, lane);
      if (shape.row_bytes % 16 == 0) {
        AlignedPart(from, from_lane(bytes, lane)).store(from_lane(target, lane), Reuse::kLikely);
      } else {
        copy_unaligned(from, lane_id() == lane ? target : 0, from_lane(bytes, lane));
      }
    };
    for_each_part(context, rows_to_send(context.node, context.args, num_routes), worker, look_up,
                  move);
  }

  static __device__ void prepare(const CallContext&) {}

  static __device__ void receive(const CallContext& context, i32 num_routes) {
    const u32 owners = ballot(num_routes >= 0);
    if (context.shape.element == kBFloat16 && context.shape.row_bytes % 16 == 0) {
      return sum_tokens<BFloat16, uint4, kLoadsInFlight>(context, owners);
    }
    sum_other_tokens(context.node, context.args, context.state, owners);
  }

  static __device__ void poison(const CallContext& context) {
    poison_sums(context.args.result, u64{context.args.num_tokens} * context.shape.row_bytes);
  }

 private:
  static __device__ Term* terms(const CallContext& context) {
    return at<Term>(context.recv_buffer(context.node.rank) +
                    context.node.rank * context.shape.counts_pitch);
  }

  static __device__ u32 rows_to_send(const Node& node, const ExchangeArgs& args, i32 num_routes) {
    if (lane_id() == node.rank && !args.work.stages_own_rows) return 0;
    return min(u32(max(num_routes, 0)), args.shape.max_tokens * args.shape.topk);
  }

  static __device__ __noinline__ void sum_other_tokens(const Node& node, const ExchangeArgs& args,
                                                       CallState state, u32 owners) {
    const CallContext context(node, args, state, nullptr);
    const bool is_aligned = args.shape.row_bytes % 16 == 0;
    if (args.shape.element == kBFloat16)
      return sum_tokens<BFloat16, BFloat16::Bits, 2>(context, owners);
    if (args.shape.element == kFloat16) {
      if (is_aligned) return sum_tokens<Float16, uint4, kLoadsInFlight>(context, owners);
      return sum_tokens<Float16, Float16::Bits, 2>(context, owners);
    }
    if (is_aligned) return sum_tokens<Float32, uint4, kLoadsInFlight>(context, owners);
    sum_tokens<Float32, Float32::Bits, 2>(context, owners);
  }

  // A warp's chunks are consecutive, so that they mostly share their terms.
  template <class Element, class Unit, int kInFlight>
  static __device__ void sum_tokens(const CallContext& context, u32 owners) {
    const ExchangeWork& work = context.args.work;
    const u32 row_bytes = context.shape.row_bytes, topk = context.shape.topk;
    const u32 begin = Worker(blockIdx.x, gridDim.x).index * work.run;
#pragma unroll 1
    for (u32 item = begin; item < min(begin + work.run, work.num_items); ++item) {
      const u32 token = work.items.quotient(item), chunk = work.items.remainder(item);
      // Lanes past the end repeat the last unit, since all must take part in the shuffles.
      const u32 wanted = (32 * chunk + lane_id()) * sizeof(Unit);
      const u32 offset = min(wanted, row_bytes - u32{sizeof(Unit)});
      const Term* own_terms = terms(context) + token * topk;
      const SumTarget target{context.args.result + u64{token} * row_bytes, {}};
      Accumulator<Element, Unit> sum(target, offset);
#pragma unroll 1
      for (u32 first = 0; first < topk; first += kInFlight) {
        Term term{};
        if (first + lane_id() < topk) term = own_terms[first + lane_id()];
        if (!(term.owner_bit & owners)) term = {};
        sum.template add_weighted<kInFlight>(
            term.row, term.weight, [=](u64 row) { return __ldcs(at<Unit>(row + offset)); });
      }
      if (wanted < row_bytes) sum.store(target, offset);
    }
  }
};

}  // namespace deep_ep_fast
