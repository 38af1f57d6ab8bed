// Tells peers that ring slots are filled. Each signal must follow a system-scope fence, which takes
// longer than copying a row. So worker warps queue their signals in shared memory and go on, and
// one warp of the block fences once for many of them.
//
// A worker completes its stores, fences at block scope, and writes its signal to a cell. The
// signalling warp reads the cell, fences at system scope, and adds to the peer's counter. Fences
// are cumulative, so a peer that acquires that counter sees the worker's rows.
#pragma once

#include "../common/copy.cuh"
#include "../sync/wait.cuh"

namespace deep_ep_fast {

// Lives in shared memory. Signals only add to counters, so they may be sent in any order.
struct Signaller {
  static constexpr u32 kCellsPerLane = 4, kCells = 32 * kCellsPerLane;
  u32 cells[kCells];  // 0, or a signal from `encode`.
  u32 next_cell;
  u32 busy_workers;

  __device__ void init(u32 num_workers) {
    for (u32 cell = threadIdx.x; cell < kCells; cell += blockDim.x) cells[cell] = 0;
    if (threadIdx.x == 0) next_cell = 0, busy_workers = num_workers;
  }

  static __device__ u32 encode(int peer, u32 ring_slot) {
    return 1 + peer * kMaxRingSlots + ring_slot;
  }

  // Called by a whole worker warp: completes its copies, and then queues each lane's pending
  // signal. A worker must call this before it waits for a peer, which may be waiting for these very
  // rows.
  __device__ void flush(u32& pending_signal) {
    if (!any_lane(pending_signal != 0)) return;
    await_stores();
    if (pending_signal != 0) {
      fence_block();
      // This needs no deadline, because `serve` empties cells without waiting for anything.
      while (atomicCAS(&cells[atomicAdd(&next_cell, 1) % kCells], 0, pending_signal) != 0) {
      }
    }
    pending_signal = 0;
    __syncwarp();
  }

  __device__ void worker_done() {
    __syncwarp();
    fence_block();
    if (lane_id() == 0) atomicSub(&busy_workers, 1);
  }

  // The signalling warp runs this until all workers are done. `send(peer, ring_slot)` signals once.
  template <class Send>
  __device__ void serve(Send send) {
    for (bool is_last_look = false; !is_last_look;) {
      is_last_look = !any_lane(load_relaxed(&busy_workers) != 0);
      // Pairs with the fence in `worker_done`, so that the last pass sees every signal.
      if (is_last_look) fence_block();
      u32 signals[kCellsPerLane], found = 0;
      for (u32 i = 0; i < kCellsPerLane; ++i) {
        u32* cell = &cells[32 * i + lane_id()];
        found |= signals[i] = load_relaxed(cell);
        if (signals[i] != 0) store_relaxed(cell, 0u);
      }
      if (!any_lane(found != 0)) {
        __nanosleep(64);
        continue;
      }
      // Acquires the rows behind these signals from the workers, and releases them to the peers.
      fence_system();
      for (const u32 signal : signals) {
        if (signal != 0) send((signal - 1) / kMaxRingSlots, (signal - 1) % kMaxRingSlots);
      }
    }
  }
};

}  // namespace deep_ep_fast
