// The sums of a decode combine. Lanes name their terms, which are added in lane order.
#pragma once

#include "../common/sum.cuh"
#include "../sync/peers.cuh"

namespace deep_ep_fast {

// One top-k slot's part in a sum. The send phase writes it, so a hook reads none of the inputs.
struct alignas(16) Term {
  u64 row;  // 0 for none.
  float weight;
  u32 owner;  // The expert's rank.

  // From byte `begin` on, unless its rank is not among the `owners`.
  __device__ Term from(const RankSet& owners, u32 begin) const {
    return row != 0 && owners.has(owner) ? Term{row + begin, weight, owner} : Term{};
  }
};

__device__ __noinline__ void sum_unusual_terms(const ElasticArgs& args, Term low, Term high,
                                               SumTarget target, u32 bytes) {
  const auto term_of = [&](u32 k) {
    return k < 32 ? WeightedRow{low.row, low.weight} : WeightedRow{high.row, high.weight};
  };
  with_element(args.element, [&](auto element) {
    sum_many<decltype(element), true>(args.topk, term_of, target, bytes, args.row_bytes);
  });
}

// Lane k has the terms of top-k slots k and 32 + k. Each round of loads waits for memory, so a sum
// of few rows loads several chunks of each in one round.
template <bool kIsWeighted>
__device__ inline void sum_terms(const ElasticArgs& args, Term low, Term high,
                                 const SumTarget& target, u32 bytes) {
  if (args.element != kBFloat16 || args.row_bytes % 16 != 0 || args.topk > 32) {
    sum_unusual_terms(args, low, high, target, bytes);
  } else if (const int count = __popc(ballot(low.row != 0)); !kIsWeighted && count <= 4) {
    sum_few<BFloat16, 4, 2, true>(low.row, target, bytes);
  } else if (!kIsWeighted && count <= 8) {
    sum_few<BFloat16, 8, 2, true>(low.row, target, bytes);
  } else {
    const auto term_of = [=](u32) { return WeightedRow{low.row, low.weight}; };
    sum_units<BFloat16, uint4, kIsWeighted, true>(32, term_of, target, bytes);
  }
}

// As `sum_terms`, but each node's terms are first added and rounded, as a gateway does in
// throughput mode. Their sum takes the place of the last.
__device__ __noinline__ void sum_by_node(const Node& node, const ElasticArgs& args, Term term,
                                         SumTarget target, u32 bytes) {
  const u32 same_node =
      __match_any_sync(kAllLanes, term.row != 0 ? topology_of(node).node[term.owner] : -1);
  const u32 lasts = ballot(term.row != 0 && same_node >> lane_id() == 1);
  const auto sum = [&](auto element, auto unit) {
    using Sum = Accumulator<decltype(element), decltype(unit)>;
#pragma unroll 1
    for (u32 base = 0; base < bytes; base += 32 * sizeof(unit)) {
      // Lanes past the end repeat the last unit, since all must take part in the shuffles.
      const u32 wanted = base + lane_id() * sizeof(unit),
                offset = min(wanted, bytes - u32{sizeof(unit)});
      Sum total(target, offset);
      for (u32 left = lasts; left != 0; left &= left - 1) {
        Sum of_node({}, 0);
        const LaneRows rows{from_lane(same_node, lowest_lane(left)), term.row};
        rows.for_each([&](u64 row) { of_node.add(__ldcs(at<decltype(unit)>(row + offset))); });
        total.add(of_node.rounded());
      }
      if (wanted < bytes) total.store(target, offset);
    }
  };
  with_element(args.element, [&](auto element) {
    args.row_bytes % 16 == 0 ? sum(element, uint4{})
                             : sum(element, typename decltype(element)::Bits{});
  });
}

}  // namespace deep_ep_fast
