// The sending half of a padded combine that runs beside the GEMM which writes its rows.
//
// The GEMM gives a block of rows its *signal* once it has written them, with release semantics. A
// warp takes some rows, and sends each once it has acquired that signal, in whichever order they
// become ready. So a warp waits only for the GEMM, which waits for nobody. After a wait in vain the
// block's share is never signalled to the peers, so none of them takes its rows for sent.
#pragma once

#include "combine.cuh"

namespace deep_ep_fast {

__shared__ bool has_missed_signal;

class OverlappedCombine : public Combine<true> {
 public:
  static constexpr bool kAwaitsRows = true;
  using Combine::Combine;

  static __device__ void set_up(const ExchangeArgs& args) {
    Combine::set_up(args);
    has_missed_signal = false;
  }

  // By a whole block, after a barrier.
  __device__ bool has_given_up() const { return has_missed_signal; }

  __device__ void send(Worker worker) const {
    // The numbers ignore the mask, since a timeout can make two blocks see different masks.
    const RowsByRank sources([&](int peer) { return rows_to_store(peer); });
    send_when_ready(worker.index, worker.count, sources.total, [&](u32 row) {
      const u32 source = sources.rank_of(row);
      return look_up(source, row - sources.first_row(source));
    });
  }

  __device__ void send_remote(u32 peer, u32 share) const {
    send_run(peer, share, [&](u32 begin, u32 end) {
      send_when_ready(begin + warp_id(), kExchangeWarps, end,
                      [&](u32 index) { return look_up(peer, index); });
      __syncthreads();
      return !has_missed_signal;
    });
  }

 private:
  static constexpr u32 kJobsPerLane = 2;

  __device__ const u32* signal_of(u32 row) const {
    const u32 capacity = context_.rows_per_expert(), size = args_.signals.block_rows;
    row = min(row, local_.num_rows - 1);
    return at<u32>(args_.signals.address) + row / capacity * ((capacity + size - 1) / size) +
           row % capacity / size;
  }

  // By a whole warp, for the rows `first`, `first + step` and so on, below `end`.
  template <class JobOf>
  __device__ void send_when_ready(u32 first, u32 step, u32 end, JobOf job_of) const {
#pragma unroll 1
    while (first < end) {
      Job jobs[kJobsPerLane] = {};
      const u32* signals[kJobsPerLane] = {};  // Null once the row is sent.
#pragma unroll
      for (u32 i = 0; i < kJobsPerLane; ++i) {
        bool is_sent = false;
#pragma unroll 4
        for (int lane = 0; lane < 32 && first < end; ++lane, first += step) {
          const Job job = job_of(first);
          if (lane == lane_id()) jobs[i] = job, is_sent = context_.is_live(job.source);
        }
        if (is_sent) signals[i] = signal_of(jobs[i].row);
      }
      if (!send_jobs(jobs, signals)) return void(has_missed_signal = true);
    }
  }

  __device__ bool send_jobs(const Job (&jobs)[kJobsPerLane],
                            const u32* (&signals)[kJobsPerLane]) const {
    static_assert(kJobsPerLane == 2);
    const Node& node = context_.node;
    const WaitInfo info{kSignals, context_.state.epoch, longest_wait_ns(args_.call)};
    const u32 wanted = args_.signals.value;
    while (any_lane(signals[0] != nullptr || signals[1] != nullptr)) {
      u64 ready = 0;
      const auto awaited = [&](u64) {
#pragma unroll
        for (u32 i = 0; i < kJobsPerLane; ++i) {
          // An acquire empties the L1 cache, so it follows only once the signal is there.
          const bool is_ready = signals[i] != nullptr && load_relaxed(signals[i]) == wanted &&
                                load_acquire(signals[i]) == wanted;
          if (is_ready) signals[i] = nullptr;
          ready |= u64{ballot(is_ready)} << 32 * i;
        }
        return ready != 0 ? RankSet{} : RankSet::only(node.rank);
      };
      if (!wait_for(node, args_.call, info, awaited)) return false;
#pragma unroll 1
      for (; ready != 0; ready &= ready - 1) {
        const u32 bit = __ffsll(ready) - 1, lane = bit % 32;
        const Job own = bit < 32 ? jobs[0] : jobs[1];
        const Job job{from_lane(own.source, lane), from_lane(own.token, lane),
                      from_lane(own.row, lane)};
#pragma unroll 1
        for (u32 part = 0; part < args_.work.pieces.value; ++part) send_part(job, part);
      }
    }
    return true;
  }
};

}  // namespace deep_ep_fast
