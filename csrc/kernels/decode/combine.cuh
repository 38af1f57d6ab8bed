// Decode combine. exchange.cuh has the signals and the waits around it.
//
// A rank writes each row into the receive slot of the token's rank, which adds the rows up in top-k
// order once all ranks have sent. Expanded rows of one token are summed as they are sent, unless
// `returns_each_slot` is set. Without `stages_own_rows`, a rank's own rows are read where they lie.
//
// The slot's three areas hold:
//   counts  a Term for each of this rank's top-k slots, which it writes itself
//   slots   any weights that go back, each from the rank that owns its top-k slot
//   rows    a row for each top-k slot, or with `returns_by_rank` for each source and token. A row
//           that answers several slots is in the place of the last.
//
// Between nodes, a source's rows are packed so that a put has no gaps. Padded ones lie in the order
// of their routes. A remote source's others lie in the order of its compact rows, each followed by
// its weights.
//
// A captured plan holds nothing until it is replayed, so no entry is trusted to be in bounds.
#pragma once

#include "exchange.cuh"
#include "parts.cuh"
#include "terms.cuh"

namespace deep_ep_fast {

__shared__ u32 lowest_bad_slot;  // Of a padded combine.

// Without kIsPadded, the layout is compact or expanded, no weights are applied, and K is at
// most 32.
template <bool kIsPadded>
class Combine {
 public:
  __device__ explicit Combine(const CallContext& context)
      : context_(context), args_(context.args), local_(context.local) {
    for (i32& count : num_planned_.values) count = -1;
    if (!args_.sends || args_.has_too_many_tokens) return;
    all_ranks(context.node).for_each([&](int peer) {
      if (kIsPadded) {
        num_planned_[peer] = min(at<i32>(args_.plan.num_routes)[peer], most_rows());
      } else {
        const RowRange range(context.node, local_.routes.rank_prefix, peer);
        const bool fits =
            range.fits(local_.num_compact) && (!kHasNetwork || range.count <= most_rows());
        first_row_[peer] = range.first, num_planned_[peer] = fits ? range.count : -1;
      }
    });
  }

  static __device__ void set_up(const ExchangeArgs&) { lowest_bad_slot = kNoSlot; }

  __device__ u32 num_items() const {
    u32 count = 0;
    all_ranks(context_.node).for_each([&](int peer) { count += rows_to_store(peer); });
    return __reduce_add_sync(kAllLanes, count) * args_.work.pieces.value;
  }

  __device__ void describe() const {
    if (warp_id() == kExchangeWarps - 1) {
      u64 plan_id = *at<u64>(kIsPadded ? args_.plan.plan_id : local_.routes.plan_id);
      if (!kIsPadded && args_.call.masks) plan_id &= ~kPartialPlanBits;
      const bool misfits =
          !kIsPadded && !args_.has_too_many_tokens &&
          all_ranks(context_.node).where([&](int peer) { return num_planned_[peer] < 0; }).any();
      context_.publish(plan_id, num_planned_, plan_id != 0 && !misfits);
    } else if (warp_id() == kExchangeWarps - 2 && !local_.returns_each_slot) {
      // `send` counts single slots, since only it knows how many expanded rows a token has.
      context_.state.live.for_each([&](int peer) {
        count_bytes_sent(context_.node, peer,
                         u64(max(num_planned_[peer], 0)) * bytes_with_weights());
      });
    }
    const u32 first_own_row = first_row_.get(context_.node.rank);
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < local_.num_tokens * local_.topk; slot += kExchangeThreads) {
      terms()[slot] = kIsPadded ? padded_term(slot) : term_of(slot, first_own_row);
    }
    if (!kIsPadded) return;
    __syncthreads();
    if (warp_id() == kExchangeWarps - 1) context_.publish_bad_id(lowest_bad_slot);
  }

  // Parts of many rows fall to each warp, which evens out the unequal times of the sums. The next
  // part is looked up before this one is moved.
  __device__ void send(Worker worker) const {
    const RowsByRank sources([&](int peer) { return rows_to_store(peer); });
    const Divisor& parts = args_.work.pieces;
    const u32 num_items = sources.total * parts.value;
    // Each rank begins with another peer, so that they do not all write to the same one at once.
    const u32 start = sources.ends.get(context_.node.rank);
    const auto job_of = [&](u32 item) {
      if (item >= num_items) return Job{};
      u32 row = start + parts.quotient(item);
      if (row >= sources.total) row -= sources.total;
      const u32 source = sources.rank_of(row);
      return look_up(source, row - sources.first_row(source));
    };
    Job next = job_of(worker.index);
#pragma unroll 1
    for (u32 item = worker.index; item < num_items; item += worker.count) {
      const Job job = next;
      next = job_of(item + worker.count);
      if (context_.is_live(job.source)) send_part(job, parts.remainder(item));
    }
  }

  __device__ u32 num_puts(int peer) const { return puts_for(num_planned_[peer]); }
  __device__ void post_routes() const {}

  // A remote rank's share is a run of its rows.
  __device__ void send_remote(u32 peer, u32 share) const {
    const u32 count = max(num_planned_.get(peer), 0), num_shares = puts_for(count);
    if (share >= num_shares) return;
    const u32 begin = u64{count} * share / num_shares, end = u64{count} * (share + 1) / num_shares;
    const Divisor& parts = args_.work.pieces;
#pragma unroll 1
    for (u32 item = begin * parts.value + warp_id(); item < end * parts.value;
         item += kExchangeWarps) {
      send_part(look_up(peer, parts.quotient(item)), parts.remainder(item));
    }
    context_.post_rows(
        peer, begin, end - begin,
        kIsPadded ? min(start_in(args_.plan.return_starts, peer), padded_room() - count) : 0);
  }

  __device__ void after_sending() const {}

  // A warp's chunks are consecutive, so that they mostly share their terms.
  __device__ void prepare() {
    item_ = Worker(blockIdx.x, gridDim.x).index * args_.work.run;
    if (item_ < args_.work.num_items) term_ = load_term(args_.work.items.quotient(item_), 0);
  }

  __device__ void receive(const PerRank<i32>& num_routes) {
    const ExchangeWork& work = args_.work;
    // A rank that is masked, or had masked us in the dispatch, returns no rows.
    const RankSet owners =
        context_.state.live.where([&](int peer) { return num_routes[peer] > 0; });
    const u32 end = min(item_ + work.run, work.num_items);
    SumTarget whole{local_.results[kRows], {}};
    if (!kIsPadded) whole.biases[0] = local_.biases[0], whole.biases[1] = local_.biases[1];
#pragma unroll 1
    while (item_ < end) {
      const u32 token = work.items.quotient(item_), chunk = work.items.remainder(item_);
      const u32 count = min(work.items.value - chunk, end - item_), begin = chunk * kChunkBytes;
      const Term low = term_.from(owners, begin);
      const Term high =
          kIsPadded && local_.topk > 32 ? load_term(token, 32).from(owners, begin) : Term{};
      if ((item_ += count) < end) term_ = load_term(token + 1, 0);
      const SumTarget target = whole + (u64{token} * local_.row_bytes + begin);
      const u32 bytes = min(count * kChunkBytes, local_.row_bytes - begin);
      kHasNetwork && !kIsPadded && args_.sums_by_node
          ? sum_by_node(context_.node, local_, low, target, bytes)
          : sum_terms<kIsPadded>(local_, low, high, target, bytes);
    }
    // As in a sum from zero, -0 becomes 0.
#pragma unroll 1
    for (u32 slot = blockIdx.x * kExchangeThreads + thread_from_back(); slot < num_weights();
         slot += gridDim.x * kExchangeThreads) {
      const i32 owner = owner_of(local_, at<i32>(local_.routes.sent_ids)[slot]);
      at<float>(local_.results[kWeights])[slot] =
          owner >= 0 && owners.has(owner) ? __fadd_rn(0, *returned_weight(slot, owner)) : 0;
    }
  }

  __device__ void poison() const {
    poison_sums(local_.results[kRows], u64{local_.num_tokens} * local_.row_bytes);
    poison_sums(local_.results[kWeights], 4 * num_weights());
  }

 protected:
  // What goes back for one route or compact row.
  struct Job {
    u32 source;
    u32 token;  // If padded, the top-k slot. For packed rows, the index among them.
    u32 row;    // The padded or compact one.
    u32 place;  // Of the lane's top-k slot, as in the handle's `slots`.
  };

  const CallContext& context_;
  const ExchangeArgs& args_;
  const ElasticArgs& local_;
  PerRank<i32> num_planned_;  // The routes or compact rows from each rank; -1 if it was masked.
  PerRank<u32> first_row_{};  // The first of those compact rows.
  u32 item_;
  Term term_{};

  __device__ u32 num_weights() const {
    return !kIsPadded && local_.results[kWeights] != 0 ? local_.num_tokens * local_.topk : 0;
  }
  __device__ u32 bytes_with_weights() const {
    return local_.row_bytes + (kIsPadded || local_.given[kWeights] == 0 ? 0 : 4 * local_.topk);
  }
  __device__ u64 given_row(u32 row) const {
    return local_.given[kRows] + u64{min(row, local_.num_rows - 1)} * local_.row_bytes;
  }
  __device__ u64 staged_row(u32 source, u32 target, u32 token, u32 k) const {
    return context_.staged_row(source, target,
                               args_.layout.returns_by_rank ? token : token * local_.topk + k);
  }
  __device__ float* weights_from(u32 source, u32 target) const {
    return at<float>(context_.part_of(args_.layout.slots, source, target));
  }
  __device__ Term* terms() const {
    return at<Term>(context_.part_of(args_.layout.counts, context_.node.rank, context_.node.rank));
  }
  __device__ Term load_term(u32 token, u32 first_k) const {
    const u32 k = first_k + lane_id();
    return k < local_.topk ? terms()[token * local_.topk + k] : Term{};
  }

  // The most that can go back to one rank.
  __device__ i32 most_rows() const {
    if (!kIsPadded) return args_.layout.max_tokens;
    return local_.max_tokens *
           (kHasNetwork ? min(local_.topk, local_.experts_per_rank) : local_.topk);
  }

  __device__ u32 rows_to_store(int peer) const {
    const bool stays = peer == context_.node.rank && !args_.work.stages_own_rows;
    return stays || is_remote(context_.node, peer) ? 0 : max(num_planned_[peer], 0);
  }

  __device__ u32 puts_for(i32 count) const {
    if (count <= 0) return 0;
    const u64 wanted = 1 + u64(count - 1) * local_.row_bytes / kSmallestPutBytes;
    return min(wanted, u64{min(u32(count), args_.work.puts_per_peer)});
  }

  // Between nodes, sources that share the area have their padded rows one after the other.
  __device__ bool has_own_part() const { return kHasNetwork && args_.layout.rows.pitch != 0; }
  __device__ u32 padded_room() const { return has_own_part() ? most_rows() : context_.max_slots(); }
  __device__ u32 start_in(u64 starts, u32 rank) const {
    return has_own_part() ? 0 : at<u32>(starts)[rank];
  }

  // Where the row for one of our tokens lies among a remote rank's.
  __device__ u32 packed_index(u32 token, u32 owner) const {
    return min(at<u32>(local_.routes.send_index)[token * context_.node.num_ranks + owner],
               u32(most_rows() - 1));
  }

  __device__ float* weights_behind(u64 row) const {
    return at<float>(row + scales_offset(local_.row_bytes));
  }

  __device__ const float* returned_weight(u32 slot, u32 owner) const {
    const u32 rank = context_.node.rank, token = local_.by_topk.quotient(slot);
    if (!is_remote(context_.node, owner)) return weights_from(owner, rank) + slot;
    return weights_behind(staged_row(owner, rank, packed_index(token, owner), 0)) +
           (slot - token * local_.topk);
  }

  // The caller may pass the dispatched ids in another order.
  __device__ Term padded_term(u32 slot) const {
    const i32* const sent_ids = at<i32>(args_.plan.sent_ids);
    const i64 id = id_in(local_, slot);
    const float weight = at<float>(local_.given[kWeights])[slot];
    const i32 sent_id = sent_ids[slot], owner = owner_of(local_, id), rank = context_.node.rank;
    u32 own_row = at<u32>(args_.plan.own_rows)[slot], asked_by = slot;
    // Between nodes, only the first of a token's slots for an expert has a route.
    if ((kHasNetwork || id != sent_id) && owner >= 0) {
      asked_by = find_slot(sent_ids, slot - local_.by_topk.remainder(slot), local_.topk, id);
      if (asked_by != kNoSlot) own_row = at<u32>(args_.plan.own_rows)[asked_by];
    }
    if (owner < 0 || asked_by == kNoSlot) {
      if (id != -1) atomicMin(&lowest_bad_slot, slot);
      return {};
    }
    const bool is_staged = owner != rank || args_.work.stages_own_rows;
    if (kHasNetwork) {
      const u32 route = at<u32>(args_.plan.sent_routes)[asked_by];
      asked_by = min(start_in(args_.plan.sent_starts, owner) + route, padded_room() - 1);
    }
    return {is_staged ? context_.staged_row(owner, rank, asked_by) : given_row(own_row), weight,
            u32(owner)};
  }

  __device__ Term term_of(u32 slot, u32 first_own_row) const {
    const u32 token = local_.by_topk.quotient(slot), k = slot - token * local_.topk;
    const i32 *const ids = at<i32>(local_.routes.sent_ids) + slot, rank = context_.node.rank;
    const u32 index = at<u32>(local_.routes.send_index)[token * context_.node.num_ranks + rank];
    const i32 owner = owner_of(local_, *ids);
    bool is_term = owner >= 0;
#pragma unroll 4
    for (u32 later = 1; !local_.returns_each_slot && k + later < local_.topk; ++later) {
      is_term &= owner_of(local_, ids[later]) != owner;
    }
    if (!is_term) return {};
    const bool is_staged = owner != rank || args_.work.stages_own_rows;
    const u32 entry = is_remote(context_.node, owner) ? packed_index(token, owner) : token;
    return {is_staged ? staged_row(owner, rank, entry, k) : given_row(first_own_row + index), 1,
            u32(owner)};
  }

  __device__ Job look_up(u32 source, u32 index) const {
    const bool is_packed = is_remote(context_.node, source);
    if (kIsPadded) {
      const Route route = at<Route>(args_.plan.routes)[u64{source} * context_.max_slots() + index];
      // A head start strikes out the routes that it has served. `send_part` skips them.
      if (!kHasNetwork || route.slot == kNoSlot) return {source, route.slot, route.row};
      return {source, index + (is_packed ? 0 : start_in(args_.plan.return_starts, source)),
              route.row};
    }
    const u32 row = first_row_.get(source) + index, k = lane_id();
    return {source, is_packed ? index : at<u32>(local_.routes.tokens)[row], row,
            k < local_.topk ? at<u32>(local_.routes.slots)[row * local_.topk + k] : kNoSlot};
  }

  __device__ void send_part(const Job& job, u32 part) const {
    const u32 rank = context_.node.rank, k = lane_id();
    if (kIsPadded) {
      if (job.token >= padded_room()) return;
      return RowPart(args_, given_row(job.row), part)
          .store({1, context_.staged_row(rank, job.source, job.token)}, Reuse::kLikely);
    }
    // A slot that a row budget has dropped is still ours, and returns zeros.
    const u32 own = ballot(job.place != kNoSlot);
    if (own == 0 || job.token >= args_.layout.max_tokens) return;
    const bool has_row =
        job.place < (local_.is_expanded ? local_.num_rows : local_.experts_per_rank);
    const u32 row = local_.is_expanded ? job.place : job.row, begin = part * args_.work.part_bytes;
    const u32 returned = local_.returns_each_slot ? own : 1u << (31 - __clz(own));
#pragma unroll 1
    for (u32 left = returned; left != 0; left &= left - 1) {
      const u32 slot = lowest_lane(left),
                lanes = returned == own || !local_.is_expanded ? 1u << slot : own;
      const u64 target = staged_row(rank, job.source, job.token, slot);
      const u32 summed = ballot(has_row) & lanes;
      if (__popc(summed) == 1) {  // It needs no sum of its own: the token's starts from zero too.
        RowPart(args_, given_row(from_lane(row, lowest_lane(summed))), part)
            .store({1, target}, Reuse::kLikely);
      } else {
        sum_terms<false>(local_, {summed & lane_bit() ? given_row(row) + begin : 0, 1}, {},
                         {target + begin, {}, Reuse::kLikely},
                         min(args_.work.part_bytes, local_.row_bytes - begin));
      }
    }
    if (part != 0) return;
    if (local_.given[kWeights] != 0 && job.place != kNoSlot) {
      const u32 index = local_.is_expanded ? row : row * local_.topk + k;
      float* const weights = is_remote(context_.node, job.source)
                                 ? weights_behind(staged_row(rank, job.source, job.token, 0))
                                 : weights_from(rank, job.source) + job.token * local_.topk;
      weights[k] = has_row ? at<float>(local_.given[kWeights])[index] : 0;
    }
    if (local_.returns_each_slot && k == 0) {
      count_bytes_sent(context_.node, job.source, __popc(own) * bytes_with_weights());
    }
  }
};

}  // namespace deep_ep_fast
