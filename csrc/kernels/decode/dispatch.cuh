// Decode dispatch. exchange.cuh has the signals and the waits around it, and send.cuh the sending.
//
// A sender writes each token once into the receive slot of each of its ranks. Once all ranks have
// sent, the receiver copies it to its compact row, or to a row for each of its experts. Unless
// `stages_own_rows` is set, a rank reads its own tokens where they lie.
#pragma once

#include "exchange.cuh"
#include "send.cuh"

namespace deep_ep_fast {

// Without kIsPadded, the layout is compact or expanded. FP4 rows are padded ones that are cast to
// NVFP4 here, or come with their scales.
template <bool kIsPadded, bool kIsFp4 = false>
class Dispatch {
 public:
  __device__ explicit Dispatch(const CallContext& context)
      : context_(context), args_(context.args), local_(context.local) {}

  static __device__ void set_up(const ExchangeArgs& args) {
    Router(args.local).clear(32);
    const u64 offset = u64{blockIdx.x * (kExchangeThreads - 32) + thread_from_back()} * kLineBytes;
    if (offset >= args.local.num_tokens * args.work.token_bytes) return;
    prefetch_to_l2(args.local.given[kRows] + offset);
  }

  __device__ u32 num_items() const { return args_.work.num_items; }
  __device__ void describe() const { send_routes<kIsPadded>(context_); }

  __device__ void send(Worker worker) const {
    const ExchangeWork& work = args_.work;
#pragma unroll 1
    for (u32 item = worker.index; item < work.num_items; item += worker.count) {
      const u32 piece = work.items.quotient(item), token = work.items.remainder(item);
#pragma unroll 1
      for (u32 batch = 0; batch < (kIsWideNode && local_.topk > 32 ? 2 : 1); ++batch) {
        if (piece == 0) {
          send_scales<kIsFp4>(args_, token, [&] { return send_slots(context_, token, batch); });
        } else {
          send_piece(token, piece - 1,
                     [&] { return targets_of(context_, token, batch, work.stages_own_rows); });
        }
      }
    }
  }

  __device__ u32 num_puts(int) const { return 1 + args_.work.puts_per_peer; }

  // The counts and the slots, which lie side by side.
  __device__ void post_routes() const {
    const Node& node = context_.node;
    for (u32 i = warp_id() - 1; i < num_remote_ranks(node); i += kExchangeWarps - 1) {
      const u32 peer = remote_rank_at(node, i),
                num_slots = Router(local_).tokens_for(peer) * local_.topk;
      if (!context_.is_live(peer)) continue;
      const u64 source = address_of(counts_from(context_, node.rank, peer));
      context_.post<transport::kWarp>(
          peer, address_of(counts_from(context_, node.rank, node.rank)), source,
          address_of(slots_from(context_, node.rank, peer) + num_slots) - source);
    }
  }

  // A share is a run of our tokens. The block numbers them itself, and so waits for no other.
  __device__ void send_remote(u32 peer, u32 share) const {
    const ExchangeWork& work = args_.work;
    const u32 run = (local_.num_tokens + work.puts_per_peer - 1) / work.puts_per_peer;
    const u32 begin = min(share * run, local_.num_tokens),
              end = min(begin + run, local_.num_tokens);
    const u32 num_pieces = work.items.quotient(work.num_items);
    const Router router(local_);
    router.clear(), __syncthreads();
    router.walk(0, begin, [](u32, u32) {});
    const u32 first_row = router.tokens_for(peer);
    router.walk(begin, end, [&](u32 first, u32 length) {
#pragma unroll 1
      for (u32 item = warp_id(); item < length * num_pieces; item += kExchangeWarps) {
        const u32 token = item / num_pieces, piece = item % num_pieces;
        const i32 index = router.index_in(peer, token);
        if (index < 0) continue;
        const auto row = [&] {
          return LaneRows{1, context_.staged_row(context_.node.rank, peer, index)};
        };
        piece == 0 ? send_scales<kIsFp4>(args_, first + token, row)
                   : send_piece(first + token, piece - 1, row);
      }
    });
    context_.post_rows(peer, first_row, router.tokens_for(peer) - first_row);
  }

  // What needs nothing of the peers is written while their rows are on the way.
  __device__ void after_sending() const {
    if (kIsPadded) {
#pragma unroll 1
      for (u32 slot = thread_from_back(); keeps_books() && slot < local_.num_tokens * local_.topk;
           slot += kExchangeThreads) {
        at<i32>(args_.plan.sent_ids)[slot] = id_in(local_, slot);
      }
    } else if (!args_.has_too_many_tokens) {
      if (most_rows() != local_.num_compact)
        write_padding(local_, most_rows(), local_.num_compact, num_movers());
      if (blockIdx.x != min(num_movers(), gridDim.x - 1)) return;
      const Router router(local_, group().topology);
      router.clear(), __syncthreads();
      router.walk(0, local_.num_tokens,
                  [&](u32 first, u32 length) { router.write_handle(first, length, true); });
    }
  }

  // The counts may be garbage until the headers are validated, so no address depends on them here.
  __device__ void prepare() const {
    if (!is_by_expert() && !keeps_books()) return;
#pragma unroll 1
    for (u32 i = thread_from_back(); i < local_.experts_per_rank; i += kExchangeThreads) {
      const auto count_of = [&](u32 source) {
        const u32* counts = slot_counts_from(context_, source, context_.node.rank);
        return context_.is_live(source) ? __ldcg(counts + i) : 0;
      };
      totals()[i] = add_up<4>(context_.node.num_ranks, count_of,
                              [&](u32 source, u32 before) { rows_before(source)[i] = before; });
    }
    if (kIsPadded) return;
    if (keeps_books() && warp_id() == 1) write_rank_prefix();
    __syncthreads();
    if (warp_id() == kExchangeWarps - 1) {
      find_starts(local_.experts_per_rank, local_.alignment, totals(), starts());
    }
  }

  // A row has one piece more than it has parts, for its scales, ids, weights and routes.
  __device__ void receive(const PerRank<i32>& num_rows) const {
    if (keeps_books()) {
      kIsPadded ? write_padded_summary(num_rows, true) : write_experts(local_, starts(), totals());
    }
    if (!kIsPadded && local_.is_expanded && local_.zeroes_gaps)
      zero_gaps(local_, starts(), totals());
    const Worker worker(blockIdx.x, num_movers());
    if (blockIdx.x >= num_movers()) return;
    const RowsByRank sources([&](int peer) { return num_rows[peer]; });
    const Divisor& pieces = args_.work.pieces;
#pragma unroll 1
    for (u32 item = worker.index; item < sources.total * pieces.value; item += worker.count) {
      const u32 row = pieces.quotient(item), source = sources.rank_of(row);
      deliver(row, source, row - sources.first_row(source), pieces.remainder(item));
    }
    if (!kIsPadded) write_padding(local_, sources.total, most_rows(), num_movers());
  }

  // A failed plan sends nothing anywhere, whatever its send_index holds.
  __device__ void poison() const {
    const u32 num_ranks = context_.node.num_ranks;
    if (!kIsPadded) write_padding(local_, 0, local_.num_compact, gridDim.x);
    if (!keeps_books()) return;
    if (kIsPadded) return write_padded_summary({}, false);
    write_experts(local_, nullptr, nullptr);
    fill(local_.routes.rank_prefix, 4 * num_ranks * num_ranks, 0, threadIdx.x, kExchangeThreads);
    fill(local_.summary.rank_sums, 4 * local_.num_rank_sums, 0, threadIdx.x, kExchangeThreads);
    *at<u64>(local_.routes.plan_id) = 0;
  }

 private:
  const CallContext& context_;
  const ExchangeArgs& args_;
  const ElasticArgs& local_;

  static __device__ bool keeps_books() { return blockIdx.x == gridDim.x - 1; }
  // Unless blocks are few, one does nothing but keep the books, and one but write the handle.
  static __device__ u32 num_movers() { return gridDim.x - (gridDim.x > 8) * (kIsPadded ? 1 : 2); }
  __device__ bool is_by_expert() const { return kIsPadded || local_.is_expanded; }
  __device__ u32 most_rows() const { return args_.layout.max_tokens * context_.node.num_ranks; }

  __device__ Group group() const {
    const Node& node = context_.node;
    return {nullptr, kHasNetwork ? &topology_of(node) : nullptr, node.rank, node.num_ranks};
  }

  template <class FindTargets>
  __device__ void send_piece(u32 token, u32 piece, FindTargets find_targets) const {
    if (!kIsPadded || args_.cast == kNoCast) {
      send_part(context_, token, piece, find_targets);
    } else if constexpr (kIsFp4) {
      cast_piece<Fp4Codec>(token, piece * args_.work.run, find_targets);
    } else {
      cast_piece<Fp8Codec>(token, piece * args_.work.run, find_targets);
    }
  }

  template <class Codec, class FindTargets>
  __device__ void cast_piece(u32 token, u32 first_chunk, FindTargets find_targets) const {
    if (local_.element != kFloat32 && args_.hidden % 8 == 0) {
      send_cast<Codec>(context_, token, first_chunk, find_targets);
    } else {
      send_cast_unaligned<Codec>(args_, token, first_chunk, find_targets());
    }
  }

  // It is even, which tells it from the reference's, and never 0, which means a failed plan.
  __device__ u64 plan_id() const { return 2 * (context_.state.epoch + 1); }

  // In shared memory, by local expert: the rows from all ranks below a source; the totals; and the
  // first expanded rows.
  __device__ u32* rows_before(u32 source) const {
    return reinterpret_cast<u32*>(shared_memory) + source * local_.experts_per_rank;
  }
  __device__ u32* totals() const { return rows_before(context_.node.num_ranks); }
  __device__ u32* starts() const { return totals() + local_.experts_per_rank; }

  __device__ void write_rank_prefix() const {
    const u32 rank = context_.node.rank, num_ranks = context_.node.num_ranks;
    const u64 partial = context_.state.live.size() == num_ranks ? 0 : 1 + rank;
    *at<u64>(local_.routes.plan_id) = plan_id() | partial << kPartialPlanBit;
    all_ranks(context_.node).for_each([&](int peer) {
#pragma unroll 4
      for (u32 source = 0, through = 0; source < num_ranks; ++source) {
        through +=
            context_.is_live(source) ? __ldcg(counts_from(context_, source, rank) + peer) : 0;
        at<u32>(local_.routes.rank_prefix)[source * num_ranks + peer] = through;
        if (!kHasNetwork && peer == rank) at<u32>(local_.summary.rank_sums)[source] = through;
      }
    });
    if (kHasNetwork) __syncwarp(), write_rank_sums(group(), local_, true);
  }

  // One piece of compact row `row`, which is token `index` of those from `source`.
  __device__ void deliver(u32 row, u32 source, u32 index, u32 piece) const {
    const u32 rank = context_.node.rank,
              token = __ldcg(tokens_from(context_, source, rank) + index);
    const u32 entry = is_remote(context_.node, source) ? index : token;
    const u64 staged = context_.staged_row(source, rank, entry);
    const bool is_part = piece + 1 < args_.work.pieces.value;
    const bool is_staged = source != rank || args_.work.stages_own_rows;
    const RowPart part(args_, is_staged ? staged : row_in(local_.given[kRows], token), piece);
    if (is_part && !is_by_expert()) {
      return part.store({1, row_in(local_.results[kRows], row)}, Reuse::kNever);
    }
    const ScalesOf<kIsFp4> scales(local_, is_part ? 0 : staged + scales_offset(local_.row_bytes));
    const bool has_token_scale = kIsFp4 && !is_part && args_.fp4.row_scales != 0;
    const u32 token_scale = has_token_scale ? __ldcg(token_scale_in(local_, staged)) : 0;
#pragma unroll 1
    for (u32 k = lane_id(); k - lane_id() < local_.topk; k += 32) {
      const u32 slot = token * local_.topk + k;
      const SentSlot sent = k < local_.topk
                                ? slots_from(context_, source, rank)[entry * local_.topk + k]
                                : SentSlot{~0u};
      const u32 expert = sent.expert - rank * local_.experts_per_rank;
      i32 place = expert < local_.experts_per_rank ? i32(expert) : -1;
      if (is_by_expert() && place >= 0) {
        place = kIsPadded ? expert * context_.rows_per_expert() : starts()[expert];
        place += rows_before(source)[expert] + sent.index;
      }
      const u32 target = is_by_expert() ? place : k == 0 ? row : kNoSlot;
      const u32 lanes = ballot(target < local_.num_rows);
      if (is_part) {
        part.store({lanes, row_in(local_.results[kRows], target)}, Reuse::kNever);
        continue;
      }
      scales.store({lanes, scales_row(expert, target)});
      if (has_token_scale && place >= 0) at<u32>(args_.fp4.row_scales)[place] = token_scale;
      if (kIsPadded && place >= 0) {
        Route* const routes = at<Route>(args_.plan.routes) + u64{source} * context_.max_slots();
        if (!kHasNetwork || sent.route != kNoSlot) routes[sent.route] = {slot, target};
        at<u32>(args_.plan.source_tokens)[place] = token;
        if (source == rank) at<u32>(args_.plan.own_rows)[slot] = place;
      } else if (!kIsPadded && k < local_.topk) {
        if (k == 0) write_origin(local_, row, source, token, local_.max_tokens);
        write_route(local_, row, k, place);
        write_id_and_weight(local_, u64{row} * local_.topk + k, place, sent.weight);
      }
    }
  }

  // A result's row, as `scale_index` takes it. Padded FP8 scales are column-major in each expert.
  __device__ u64 scales_row(u32 expert, u32 row) const {
    if (kIsFp4 && local_.scales_pitch != 0) {
      const u32 capacity = context_.rows_per_expert();
      return swizzled_place(local_, expert, row - expert * capacity, capacity);
    }
    return row + kIsPadded * u64{expert} * local_.scales_pitch * (local_.num_scales - 1);
  }

  __device__ u64 row_in(u64 tensor, u32 row) const { return tensor + u64{row} * local_.row_bytes; }

  __device__ void write_padded_summary(const PerRank<i32>& num_rows, bool has_arrived) const {
    const u32 num_local = local_.experts_per_rank, num_ranks = context_.node.num_ranks;
    if (warp_id() == 0) {
      all_ranks(context_.node).for_each([&](int peer) {
        const u32* const totals = slot_counts_from(context_, peer, context_.node.rank) + num_local;
        at<i32>(args_.plan.num_routes)[peer] = num_rows[peer] > 0 ? __ldcg(totals) : num_rows[peer];
        if (kHasNetwork) at<u32>(args_.plan.return_starts)[peer] = __ldcg(totals + 1);
      });
      *at<u64>(args_.plan.plan_id) = has_arrived ? plan_id() : 0;
    }
#pragma unroll 1
    for (u32 i = thread_from_back(); i < num_local * num_ranks; i += kExchangeThreads) {
      const u32 expert = local_.by_ranks.quotient(i), source = i - expert * num_ranks;
      const u64 first = has_arrived ? rows_before(source)[expert] : 0;
      const u64 end = has_arrived ? rows_before(source + 1)[expert] : 0;
      at<u64>(args_.plan.ranges)[i] = first << 32 | (end - first);
      if (source + 1 != num_ranks) continue;
      at<u32>(local_.summary.counts)[expert] = end;
      add_to(local_.received, expert, end);
    }
  }
};

}  // namespace deep_ep_fast
