// Low-latency combine. Each row goes back to the place of the slot that asked for it, and the
// token's rank adds them up in slot order.
#pragma once

#include "../sum.cuh"
#include "exchange.cuh"
#include "parts.cuh"

namespace deep_ep_fast {

// One slot's part in a sum. Written when the call is made, so a hook reads none of the inputs.
struct alignas(16) Term {
  u64 row;
  float weight;
  u32 owner_bit;  // 0 for an empty slot.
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

  static __device__ void describe(const Step& step, i32 num_routes) {
    __shared__ u32 bad_slot;
    const ExchangeShape& shape = step.shape;
    const u64 stamp = *step.in_plan<u64>(shape.plan.stamp);
    if (threadIdx.x == 0) bad_slot = kNoSlot;
    __syncthreads();
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < step.args.num_tokens * shape.topk;
         slot += kExchangeThreads) {
      const i64 id = step.id_in(slot);
      const i32 sent_id = step.in_plan<i32>(shape.plan.sent_ids)[slot];
      u32 own_row = step.in_plan<u32>(shape.plan.own_rows)[slot], asked_by = slot;
      Term term{0, at<float>(step.args.topk_weights)[slot], 0};
      if (id != sent_id && step.is_expert(id)) {
        const u32 first = slot - step.args.work.topk.remainder(slot);
        asked_by = find_slot(step.in_plan<i32>(shape.plan.sent_ids), first, shape.topk, id);
        if (asked_by != kNoSlot) own_row = step.in_plan<u32>(shape.plan.own_rows)[asked_by];
      }
      if (step.is_expert(id) && asked_by != kNoSlot) {
        const u32 owner = step.owner_of(id);
        term.owner_bit = 1u << owner;
        term.row = owner == step.node.rank && !step.args.work.stages_own_rows
                       ? step.args.x + u64{min(own_row, step.num_rows() - 1)} * shape.row_bytes
                       : step.staged_row(owner, step.node.rank, asked_by);
      } else if (id != -1) {
        atomicMin(&bad_slot, slot);
      }
      terms(step)[slot] = term;
    }
    __syncthreads();
    if (warp_id() == 0) step.publish(stamp, num_routes, bad_slot, stamp != 0);
    if (warp_id() == 1 && step.is_live(lane_id()) && num_routes > 0) {
      count_bytes_sent(step.node, u64(num_routes) * shape.row_bytes);
    }
  }

  static __device__ void send(const Step& step, i32 num_routes, Worker worker) {
    const ExchangeShape& shape = step.shape;
    u64 source = 0, target = 0;
    u32 bytes = 0;
    const auto look_up = [&](u32 rank, u32 index, u32 part) {
      const Route route =
          step.in_plan<Route>(shape.plan.routes)[u64{rank} * step.max_slots() + index];
      const u32 begin = part * step.args.work.part_bytes;
      source = step.args.x + u64{route.row} * shape.row_bytes + begin;
      target = step.staged_row(step.node.rank, rank, route.slot) + begin;
      bytes = step.is_live(rank) && route.row < step.num_rows() && route.slot < step.max_slots()
                  ? part_length(step.args, part)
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
    for_each_part(step, rows_to_send(step.node, step.args, num_routes), worker, look_up, move);
  }

  static __device__ void prepare(const Step&) {}

  static __device__ void receive(const Step& step, i32 num_routes) {
    const u32 owners = ballot(num_routes >= 0);
    if (step.shape.element == kBFloat16 && step.shape.row_bytes % 16 == 0) {
      return sum_tokens<BFloat16, uint4, kLoadsInFlight>(step, owners);
    }
    sum_other_tokens(step.node, step.args, step.turn, owners);
  }

  static __device__ void poison(const Step& step) {
    poison_sums(step.args.result, u64{step.args.num_tokens} * step.shape.row_bytes);
  }

 private:
  static __device__ Term* terms(const Step& step) {
    return at<Term>(step.inbox(step.node.rank) + step.node.rank * step.shape.counts_pitch);
  }

  static __device__ u32 rows_to_send(const Node& node, const ExchangeArgs& args, i32 num_routes) {
    if (lane_id() == node.rank && !args.work.stages_own_rows) return 0;
    return min(u32(max(num_routes, 0)), args.shape.max_tokens * args.shape.topk);
  }

  static __device__ __noinline__ void sum_other_tokens(const Node& node, const ExchangeArgs& args,
                                                       Turn turn, u32 owners) {
    const Step step(node, args, turn, nullptr);
    const bool is_aligned = args.shape.row_bytes % 16 == 0;
    if (args.shape.element == kBFloat16)
      return sum_tokens<BFloat16, BFloat16::Bits, 2>(step, owners);
    if (args.shape.element == kFloat16) {
      if (is_aligned) return sum_tokens<Float16, uint4, kLoadsInFlight>(step, owners);
      return sum_tokens<Float16, Float16::Bits, 2>(step, owners);
    }
    if (is_aligned) return sum_tokens<Float32, uint4, kLoadsInFlight>(step, owners);
    sum_tokens<Float32, Float32::Bits, 2>(step, owners);
  }

  // A warp's chunks are consecutive, so that they mostly share their terms.
  template <class Element, class Unit, int kInFlight>
  static __device__ void sum_tokens(const Step& step, u32 owners) {
    const ExchangeWork& work = step.args.work;
    const u32 row_bytes = step.shape.row_bytes, topk = step.shape.topk;
    const u32 begin = Worker(blockIdx.x, gridDim.x).index * work.run;
#pragma unroll 1
    for (u32 item = begin; item < min(begin + work.run, work.num_items); ++item) {
      const u32 token = work.items.quotient(item), chunk = work.items.remainder(item);
      // Lanes past the end repeat the last unit, since all must take part in the shuffles.
      const u32 wanted = (32 * chunk + lane_id()) * sizeof(Unit);
      const u32 offset = min(wanted, row_bytes - u32{sizeof(Unit)});
      const Term* own_terms = terms(step) + token * topk;
      const SumTarget target{step.args.result + u64{token} * row_bytes, {}};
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
