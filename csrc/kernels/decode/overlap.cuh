// Gives a padded combine a head start, on a few SMs beside the GEMM that writes its rows.
//
// The GEMM gives a block of rows its *signal* once it has written them, with release semantics. A
// warp takes some routes, and acquires each one's signal, in whichever order they come. While the
// GEMM runs, it copies the row to where the combine would, and strikes the route out of a copy of
// the plan's. The ordinary combine is launched behind this kernel, and follows that copy. So what
// is left when the GEMM ends is sent by all SMs.
//
// This kernel signals no peer and waits for none: the combine's fence and signal cover its writes.
// Until the receive slot is free, rows are left to the combine. A wait in vain fails the call.
#pragma once

#include "combine.cuh"

namespace deep_ep_fast {

class HeadStart : Combine<true> {
 public:
  // `num_waiting` is shared by the block. Each warp adds 1 until its first rows are all signalled.
  __device__ HeadStart(const CallContext& context, u32* num_waiting)
      : Combine(context), num_waiting_(num_waiting) {}

  __device__ void run() {
    const RowsByRank sources([&](int peer) { return num_planned_[peer]; });
    const Worker worker(blockIdx.x, gridDim.x);
    u32 next = worker.index;
    do {
      Watched routes[kRoutesPerLane] = {};
#pragma unroll
      for (Watched& own : routes) {
        u32 source = kNoSlot, index = 0;
#pragma unroll 4
        for (int lane = 0; lane < 32 && next < sources.total; ++lane, next += worker.count) {
          const u32 rank = sources.rank_of(next), first = sources.first_row(rank);
          if (lane == lane_id()) source = rank, index = next - first;
        }
        if (source != kNoSlot) own = watch(source, index);
      }
      if (!send_while_gemm_runs(routes)) return;
    } while (next < sources.total);
  }

 private:
  static constexpr u32 kRoutesPerLane = 2;

  struct Watched {
    Job job;
    Route* copy;        // Its entry among the routes that are left.
    const u32* signal;  // Null once it has come.
  };

  u32* const num_waiting_;
  bool is_counted_ = true, is_slot_free_ = false;

  __device__ Watched watch(u32 source, u32 index) const {
    const u64 place = u64{source} * context_.max_slots() + index;
    Route* const copy = at<Route>(args_.signals.routes_left) + place;
    *copy = at<Route>(args_.plan.routes)[place];
    const Job job = look_up(source, index);
    const u32 capacity = context_.rows_per_expert(), size = args_.signals.block_rows;
    const u32 row = min(job.row, local_.num_rows - 1);
    const u32 block = row / capacity * ((capacity + size - 1) / size) + row % capacity / size;
    return {job, copy, at<u32>(args_.signals.address) + block};
  }

  // By a whole warp. One rank's credit is not enough: the slot's last call may have had another
  // layout, and a put to another rank may still be reading there.
  __device__ bool has_all_credits() const {
    return !without_credit(context_.node, context_.state.epoch, context_.members()).any();
  }

  __device__ bool sends_to(u32 peer) const {
    return (peer != context_.node.rank || args_.work.stages_own_rows) && context_.is_live(peer) &&
           !is_unmapped(args_, peer);
  }

  // The block's rows are a sample of all. Once each has its signal, the GEMM is about to end.
  __device__ bool is_gemm_ending() const {
    return any_lane(lane_id() == 0 && atomicAdd(num_waiting_, 0) == 0);
  }

  // By a whole warp: a bit for each route whose signal is new.
  __device__ u64 poll(Watched (&routes)[kRoutesPerLane]) const {
    const u32 wanted = args_.signals.value;
    u64 news = 0;
#pragma unroll
    for (u32 i = 0; i < kRoutesPerLane; ++i) {
      const u32*& signal = routes[i].signal;
      // An acquire empties the L1 cache, so it follows only once the signal is there.
      const bool has_come =
          signal != nullptr && load_relaxed(signal) == wanted && load_acquire(signal) == wanted;
      if (has_come) signal = nullptr;
      news |= u64{ballot(has_come)} << 32 * i;
    }
    return news;
  }

  // By a whole warp. Returns once all the signals have come, or with false if the call has failed.
  __device__ bool send_while_gemm_runs(Watched (&routes)[kRoutesPerLane]) {
    static_assert(kRoutesPerLane == 2);
    // `wait_for` reads the failure word, which may lie across PCIe, and all warps wait at once.
    constexpr int kQuickPolls = 64;
    const Node& node = context_.node;
    const WaitInfo info{kSignals, context_.state.epoch, longest_wait_ns(args_.call)};
    const auto awaits_more = [&] {
      return any_lane(routes[0].signal != nullptr || routes[1].signal != nullptr);
    };
    u64 ready = 0;  // A bit for each route that has its signal, and has not had its turn.
    const auto awaited = [&](u64) {
#pragma unroll 1
      for (int left = kQuickPolls; left != 0; --left) {
        if ((ready |= poll(routes)) != 0 || !awaits_more()) return RankSet{};
      }
      return RankSet::only(node.rank);
    };
    do {
      if (!wait_for(node, args_.call, info, awaited)) return false;
      if (is_counted_ && !awaits_more()) {
        if (lane_id() == 0) atomicSub(num_waiting_, 1);
        is_counted_ = false;
      }
      is_slot_free_ = is_slot_free_ || has_all_credits();
      if (!is_slot_free_ || is_gemm_ending()) ready = 0;
      if (ready == 0) continue;
      const u32 bit = __ffsll(ready) - 1;
      ready &= ready - 1;
      send(bit < 32 ? routes[0] : routes[1], bit % 32);
    } while (ready != 0 || awaits_more());
    return true;
  }

  // By a whole warp, for that lane's route. The combine sends a row anew that is left unfinished.
  __device__ void send(Watched own, u32 lane) const {
    const Job job{from_lane(own.job.source, lane), from_lane(own.job.token, lane),
                  from_lane(own.job.row, lane)};
    if (!sends_to(job.source)) return;
#pragma unroll 1
    for (u32 part = 0; part < args_.work.pieces.value; ++part) {
      if (is_gemm_ending()) return;
      send_part(job, part);
    }
    if (lane == lane_id()) own.copy->slot = kNoSlot;
  }
};

// It lets the combine start only by ending, or that one's blocks would take the GEMM's SMs.
__device__ inline void head_start(const Node& node, const ExchangeArgs& args) {
  __shared__ u32 num_waiting;
  num_waiting = kExchangeWarps;
  await_earlier_kernel();
  __syncthreads();
  const u64 epoch = load_relaxed(&node.region->control.recv_buffer.clock) >> kTicketBits;
  const CallContext context(node, args, {epoch, live_ranks(node)});
  if (!has_failed(node)) HeadStart(context, &num_waiting).run();
}

}  // namespace deep_ep_fast
