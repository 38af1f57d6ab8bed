// A transport that delays and reorders as much as csrc/kernels/rdma/transport/transport.cuh allows.
//
// A put or a set only joins its link's queue. It lands when the target polls that link: a flag as
// early as the fences allow, and data as late. A put reads its source only then.
#pragma once

#include "../rdma.h"
#include "common/ptx.cuh"

namespace deep_ep_fast::transport {

constexpr u32 kQueueLength = 8192, kMaxWindows = 64, kMaxPes = 64;
constexpr u32 kPayloadWord = 0x3f5a3f5a;  // Bytes that repeat this word are counted as payload.

struct Message {
  u64 number;  // 1 + its place in the queue once it is written, and kLanded once it has landed.
  u64 fences;  // The number of fences that its sender had made before it.
  u64 window, target;
  u64 source_window, source, bytes;  // `bytes` is 0 for a set.
  u64 value;                         // What a set stores.
};

// Lies in the sender's memory. __init__.py reads the first eight words.
struct Link {
  u64 is_cut, puts, sets, bytes, payload_bytes, refused, tail, head;
  u64 lock, draws, unused[6];
  Message queue[kQueueLength];
};

// Private to a rank. Other ranks' memory is mapped here, and nowhere else.
struct TransportState {
  u64 fences, num_windows;
  u64 links[kMaxPes];  // The address of each rank's array of Links.
  struct {
    u64 bytes, bases[kMaxPes];
  } windows[kMaxWindows];
};

__device__ inline TransportState& state_of(const Rdma& rdma) {
  return *at<TransportState>(rdma.transport);
}

__device__ inline Link& link(const Rdma& rdma, int from, int to) {
  return at<Link>(state_of(rdma).links[from])[to];
}

// False for an address outside all windows.
__device__ inline bool locate(const Rdma& rdma, u64 address, u64 bytes, u64& window, u64& offset) {
  for (window = 0; window < state_of(rdma).num_windows; ++window) {
    offset = address - state_of(rdma).windows[window].bases[rdma.rank];
    if (offset < state_of(rdma).windows[window].bytes &&
        offset + bytes <= state_of(rdma).windows[window].bytes) {
      return true;
    }
  }
  return false;
}

__device__ __noinline__ void enqueue(const Rdma& rdma, int pe, u64 target, u64 source, u64 bytes,
                                     u64 value) {
  Link& ours = link(rdma, rdma.rank, pe);
  atomicAdd(bytes != 0 ? &ours.puts : &ours.sets, 1);
  atomicAdd(&ours.bytes, bytes != 0 ? bytes : 8);
  if (load_relaxed(&ours.is_cut)) return;
  Message filled{0, load_relaxed(&state_of(rdma).fences), 0, 0, 0, 0, bytes, value};
  if (load_relaxed(&ours.tail) - load_relaxed(&ours.head) > kQueueLength - 2048 ||
      bytes % 16 != 0 || !locate(rdma, target, bytes, filled.window, filled.target) ||
      (bytes != 0 && !locate(rdma, source, bytes, filled.source_window, filled.source))) {
    atomicAdd(&ours.refused, 1);  // It is lost, which fails the test.
    return;
  }
  const u64 place = atomicAdd_system(&ours.tail, 1);
  Message& message = ours.queue[place % kQueueLength] = filled;
  store_release(&message.number, place + 1);
}

__device__ inline void put(const Rdma& rdma, int pe, u64 target, u64 source, u64 bytes) {
  if (lane_id() == 0) enqueue(rdma, pe, target, source, bytes, 0);
  __syncwarp();
}

__device__ inline void set(const Rdma& rdma, int pe, u64* flag, u64 value) {
  enqueue(rdma, pe, reinterpret_cast<u64>(flag), 0, 0, value);
}

__device__ inline void fence(const Rdma& rdma) {
  atomicAdd(&state_of(rdma).fences, 1);
  __threadfence();
}

constexpr u64 kLanded = 1ull << 63;

// By a whole warp. Data lands back to front.
__device__ inline void land(const Rdma& rdma, int from, u64 place) {
  Link& theirs = link(rdma, from, rdma.rank);
  volatile Message& message = theirs.queue[place % kQueueLength];
  const u64 target = state_of(rdma).windows[message.window].bases[rdma.rank] + message.target;
  if (const u64 units = message.bytes / 16) {
    const u64 source = state_of(rdma).windows[message.source_window].bases[from] + message.source;
    u32 payload = 0;
#pragma unroll 8
    for (u64 i = lane_id(); i < units; i += 32) {
      const uint4 unit = __ldcg(at<uint4>(source) + units - 1 - i);
      __stcg(at<uint4>(target) + units - 1 - i, unit);
      payload += unit.x == kPayloadWord && unit.w == kPayloadWord;
    }
    if (payload != 0) atomicAdd_system(&theirs.payload_bytes, 16 * u64{payload});
  }
  fence_system();
  __syncwarp();
  if (lane_id() == 0) {
    if (message.bytes == 0) store_release(at<u64>(target), message.value);
    message.number = kLanded | (place + 1);
  }
  fence_system();
  __syncwarp();
}

// Lands one set, of those with the fewest fences before them, and the puts that it must follow.
__device__ __noinline__ void drive(const Rdma& rdma, int from) {
  Link& theirs = link(rdma, from, rdma.rank);
  if (!any_lane(lane_id() == 0 && atomicCAS_system(&theirs.lock, 0, 1) == 0)) return;
  fence_system();
  __syncwarp();
  const u64 head = from_lane(load_relaxed(&theirs.head), 0);
  const u64 tail = from_lane(load_acquire(&theirs.tail), 0);
  const u32 draw =
      from_lane(lane_id() == 0 ? u32(atomicAdd_system(&theirs.draws, 1)) : 0, 0) * 2654435761u >>
      16;
  const auto visit = [&](auto is_wanted, auto act) {
    for (u64 place = head + lane_id(); place - lane_id() < tail; place += 32) {
      volatile Message& message = theirs.queue[place % kQueueLength];
      const bool is_due = place < tail &&
                          load_acquire(const_cast<u64*>(&message.number)) == place + 1 &&
                          is_wanted(message);
      for (u32 left = ballot(is_due); left != 0; left &= left - 1)
        act(from_lane(place, lowest_lane(left)));
    }
  };
  u64 chosen = ~0ull, fences = ~0ull;
  // The second pass sees every set that was queued before the one that the first pass found.
  for (int pass = 0; pass < 2; ++pass) {
    const u64 most = fences;
    if (pass == 1 && most == ~0ull) break;
    visit([&](auto& message) { return message.bytes == 0 && message.fences <= most; },
          [&](u64 place) {
            const u64 theirs_before = load_relaxed(&theirs.queue[place % kQueueLength].fences);
            if (theirs_before < fences || (theirs_before == fences && draw >> place % 8 & 1)) {
              chosen = place, fences = theirs_before;
            }
          });
  }
  if (chosen != ~0ull && draw % 4 != 0) {
    visit([&](auto& message) { return message.bytes != 0 && message.fences < fences; },
          [&](u64 place) { land(rdma, from, place); });
    land(rdma, from, chosen);
    // Now and then, some puts land with no flag after them.
  } else if (draw % 8 == 0) {
    visit([&](auto& message) { return message.bytes != 0; },
          [&](u64 place) {
            if ((place ^ draw >> 4) % 3 == 0) land(rdma, from, place);
          });
  }
  if (lane_id() == 0) {
    u64 next = head;
    while (next < tail &&
           load_relaxed(&theirs.queue[next % kQueueLength].number) == (kLanded | (next + 1))) {
      ++next;
    }
    store_relaxed(&theirs.head, next);
    store_release(&theirs.lock, 0);
  }
  __syncwarp();
}

__device__ __noinline__ bool test(const Rdma& rdma, int pe, u64* flag, u64 target) {
  bool has_messages = false;
  if (pe >= 0 && load_acquire(flag) < target) {
    const Link& theirs = link(rdma, pe, rdma.rank);
    has_messages = load_relaxed(&theirs.head) != load_relaxed(&theirs.tail);
  }
  for (u32 left = ballot(has_messages); left != 0; left &= left - 1) {
    drive(rdma, from_lane(pe, lowest_lane(left)));
  }
  return pe >= 0 && load_acquire(flag) >= target;
}

}  // namespace deep_ep_fast::transport
