// Numbers this rank's tokens, for either protocol. A token falls into *bins*: its ranks, and if
// the ids decide its routes, its experts too. Its index in a bin is the number of earlier tokens
// there.
//
// Tokens are walked a tile at a time. Each sets its bit in its bins, and its index then follows
// from the number of bits below.
#pragma once

#include "results.cuh"

namespace deep_ep_fast {

__device__ inline bool routes_by_ids(const ElasticArgs& args) { return args.slots_per_expert == 0; }

// Shared memory has a count for each bin, the tile's bits, and a Choice for each of the tile's
// top-k slots. Within a tile, tokens and slots are numbered from 0.
class Router {
 public:
  struct Choice {
    i16 expert, rank;  // -1 if the slot is empty, or its id is bad.
  };

  __device__ explicit Router(const ElasticArgs& args, const TopologyTable* topology = nullptr)
      : args_(args), topology_(topology), num_ranks_(args.by_ranks.value) {}

  // By a block's threads from `first` on. A barrier must follow. The other steps take all threads.
  __device__ void clear(u32 first = 0) const {
#pragma unroll 1
    for (u32 i = threadIdx.x - first; i <= args_.num_bins + num_words(); i += blockDim.x - first) {
      counts()[i] = i == args_.num_bins ? kNoSlot : 0;
    }
  }

  // Calls `visit(first token, length)` for each tile, while the counts are those before the tile.
  template <class Visit>
  __device__ void walk(u32 begin, u32 end, Visit visit) const {
#pragma unroll 1
    for (u32 first = begin; first < end; first += args_.tile_tokens) {
      const u32 length = min(args_.tile_tokens, end - first);
      set_bits(first, length);
      __syncthreads();
      visit(first, length);
      __syncthreads();
#pragma unroll 1
      for (u32 bin = threadIdx.x; bin < args_.num_bins; bin += blockDim.x) {
#pragma unroll 1
        for (u32 word = bin; word < num_words(); word += args_.num_bins) {
          counts()[bin] += __popc(bits()[word]);
          bits()[word] = 0;
        }
      }
      __syncthreads();
    }
  }

  __device__ u32 tokens_for(u32 rank) const { return counts()[rank]; }
  __device__ u32 slots_for(u32 expert) const {
    return routes_by_ids(args_) ? counts()[num_ranks_ + expert]
                                : at<u32>(args_.slots_per_expert)[expert];
  }
  __device__ u32& bad_slot() const { return counts()[args_.num_bins]; }  // The lowest.
  __device__ Choice* choices() const { return reinterpret_cast<Choice*>(bits() + num_words()); }

  __device__ i32 index_in(u32 bin, u32 token) const {
    if (!(bits()[token / 32 * args_.num_bins + bin] >> token % 32 & 1)) return -1;
    return counts()[bin] + bits_before(bits() + bin, args_.num_bins, token);
  }

  // The tile's part of the handle. Unless `is_sent`, it sends nothing anywhere.
  __device__ void write_handle(u32 first, u32 length, bool is_sent) const {
    const ElasticRoutes& routes = args_.routes;
    for (u32 i = threadIdx.x; i < length * num_ranks_; i += blockDim.x) {
      const u32 token = args_.by_ranks.quotient(i), entry = first * num_ranks_ + i;
      const i32 index = is_sent ? index_in(i - token * num_ranks_, token) : -1;
      at<i32>(routes.send_index)[entry] = index;
      if (index < 0 && routes.send_rows != 0) at<i32>(routes.send_rows)[entry] = -1;
    }
    if (!routes_by_ids(args_)) return;
    for (u32 i = threadIdx.x; i < length * args_.topk; i += blockDim.x) {
      const u32 slot = first * args_.topk + i;
      at<i32>(routes.sent_ids)[slot] = choices()[i].expert;
      set_id(args_.summary.topk_idx, args_.index_bytes, slot, choices()[i].expert);
    }
    // Half of the threads write the order of a token's ranks, and half that of its nodes.
    for (u32 i = blockDim.x - 1 - threadIdx.x; i < 2 * length; i += blockDim.x) {
      write_order(first, i < length ? i : i - length, i >= length);
    }
  }

 protected:
  const ElasticArgs& args_;
  const TopologyTable* const topology_;  // Null on one node.
  const u32 num_ranks_;

  __device__ u32* counts() const { return reinterpret_cast<u32*>(shared_memory); }

 private:
  __device__ u32* bits() const { return counts() + args_.num_bins + 1; }
  __device__ u32 num_words() const { return args_.tile_tokens / 32 * args_.num_bins; }

  // Returns whether the bit was set already.
  __device__ bool set_bit(u32 bin, u32 token) const {
    return atomicOr(&bits()[token / 32 * args_.num_bins + bin], 1u << token % 32) >> token % 32 & 1;
  }

  __device__ void set_bits(u32 first, u32 length) const {
    const u32 topk = args_.topk, num_flags = routes_by_ids(args_) ? 0 : length * num_ranks_;
    const char* is_in_rank = at<char>(args_.is_token_in_rank) + first * num_ranks_;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < num_flags; i += blockDim.x) {
      if (is_in_rank[i] != 0) set_bit(args_.by_ranks.remainder(i), args_.by_ranks.quotient(i));
    }
#pragma unroll 1
    for (u32 i = threadIdx.x; i < (args_.given[kIds] != 0 ? length * topk : 0); i += blockDim.x) {
      const i64 id = id_in(args_, first * topk + i);
      const i32 rank = owner_of(args_, id), token = args_.by_topk.quotient(i);
      if (rank < 0 && id != -1) atomicMin(&bad_slot(), first * topk + i);
      if (!routes_by_ids(args_)) continue;
      choices()[i] = {i16(rank < 0 ? -1 : id), i16(rank)};
      if (rank < 0) continue;
      set_bit(rank, token);
      if (set_bit(num_ranks_ + id, token)) count_repeat(first + token, id);
    }
  }

  // A token that names an expert twice has one padded row. Compact counts are of slots, and
  // expanded rows allow no repeat.
  __device__ void count_repeat(u32 token, u32 expert) const {
    if (args_.alignment == 0) return;
    if (!args_.is_expanded) return void(atomicAdd(&counts()[num_ranks_ + expert], 1));
    u32 slot = token * args_.topk;
    for (u32 found = 0; found < 2; ++slot) found += id_in(args_, slot) == expert;
    atomicMin(&bad_slot(), slot - 1);
  }

  // The ranks or nodes that hold the token's experts, each in the place of its last slot.
  __device__ void write_order(u32 first, u32 token, bool is_by_node) const {
    const u32 topk = args_.topk;
    const auto holder = [&](u32 k) -> i32 {
      const i32 rank = choices()[token * topk + k].rank;
      if (rank < 0 || !is_by_node) return rank;
      return topology_ != nullptr ? topology_->node[rank] : 0;
    };
    i32* const order =
        at<i32>(args_.routes.orders) + (is_by_node * args_.num_tokens + first + token) * topk;
    u32 size = 0, end = topk;
    while (end != 0 && holder(end - 1) < 0) --end;  // Most of a routing map's slots are empty.
    for (u32 k = 0; k < end; ++k) {
      const i32 own = holder(k);
      bool is_last = own >= 0;
      for (u32 later = k + 1; later < end; ++later) is_last &= holder(later) != own;
      if (is_last) order[size++] = own;
    }
    for (; size < topk; ++size) order[size] = -1;
  }
};

}  // namespace deep_ep_fast
