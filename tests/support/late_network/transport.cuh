// A transport that delays and reorders as much as csrc/kernels/sync/peers.cuh allows.
//
// A put or a signal only joins its link's queue. It lands later, while the target polls: in any
// order, and with its data just before its signal. A put reads its source only then.
#pragma once

#include "sync/peers.cuh"

namespace deep_ep_fast::transport {

constexpr u32 kQueueLength = 8192, kMaxWindows = 64, kMaxPes = 80;
constexpr u32 kPayloadWord = 0x3f5a3f5a;  // Bytes that repeat this word are counted as payload.
constexpr u64 kLanded = 1ull << 63;
constexpr u64 kOldNs = 20'000'000;  // A message of this age lands on the next poll.

struct Message {
  u64 number;  // 1 + its place in the queue once it is written, and kLanded once it has landed.
  u64 sent_ns;
  u64 target, source, bytes, flag;  // Addresses are window << 48 | offset.
  u64 value, adds;
};

// Lies in the sender's memory. __init__.py reads the first eight words.
struct Link {
  u64 is_cut, puts, signals, bytes, payload_bytes, refused, tail, head;
  u64 lock, draws, unused[6];
  Message queue[kQueueLength];
};

// Private to a rank. Remote ranks' memory is mapped here, and nowhere else.
struct TransportState {
  u64 num_windows;
  u64 links[kMaxPes];  // The address of each rank's array of Links.
  struct {
    u64 bytes, bases[kMaxPes];
  } windows[kMaxWindows];
};

__device__ inline TransportState& state_of(const Node& node) {
  return *at<TransportState>(node.transport);
}

__device__ inline Link& link(const Node& node, int from, int to) {
  return at<Link>(state_of(node).links[from])[to];
}

// False for bytes outside all windows.
__device__ inline bool locate(const Node& node, u64 address, u64 bytes, u64& place) {
  for (u64 window = 0; window < state_of(node).num_windows; ++window) {
    const u64 offset = address - state_of(node).windows[window].bases[node.rank];
    const u64 size = state_of(node).windows[window].bytes;
    if (offset < size && offset + bytes <= size) return place = window << 48 | offset, true;
  }
  return false;
}

__device__ inline u64 address_on(const Node& node, int rank, u64 place) {
  return state_of(node).windows[place >> 48].bases[rank] + place % (1ull << 48);
}

__device__ __noinline__ void enqueue(const Node& node, int pe, u64 target, u64 source, u64 bytes,
                                     Signal signal) {
  Link& ours = link(node, node.rank, pe);
  atomicAdd(bytes != 0 ? &ours.puts : &ours.signals, 1);
  atomicAdd(&ours.bytes, bytes + 8);
  if (load_relaxed(&ours.is_cut)) return;
  Message filled{0, now_ns(), 0, 0, bytes, 0, signal.value, signal.adds};
  if (load_relaxed(&ours.tail) - load_relaxed(&ours.head) > kQueueLength - 2048 ||
      (target | source | bytes) % 16 != 0 ||
      !locate(node, address_of(signal.flag), 8, filled.flag) ||
      (bytes != 0 && !(locate(node, target, bytes, filled.target) &&
                       locate(node, source, bytes, filled.source)))) {
    atomicAdd(&ours.refused, 1);  // It is lost, which fails the test.
    return;
  }
  const u64 place = atomicAdd_system(&ours.tail, 1);
  Message& message = ours.queue[place % kQueueLength] = filled;
  store_release(&message.number, place + 1);
}

template <Scope kScope>
__device__ inline void put(const Node& node, int pe, u64 target, u64 source, u64 bytes,
                           Signal signal) {
  if (kScope == kThread || (kScope == kWarp ? lane_id() : threadIdx.x) == 0)
    enqueue(node, pe, target, source, bytes, signal);
  if (kScope == kWarp) __syncwarp();
  if (kScope == kBlock) __syncthreads();
}

__device__ inline void signal(const Node& node, int pe, Signal signal) {
  enqueue(node, pe, 0, 0, 0, signal);
}

__device__ inline void acquire(const Node&) {}

// By a whole warp. Data lands back to front.
__device__ inline void land(const Node& node, int from, int to, u64 place) {
  Link& queue = link(node, from, to);
  volatile Message& message = queue.queue[place % kQueueLength];
  const u64 units = message.bytes / 16, source = address_on(node, from, message.source),
            target = address_on(node, to, message.target);
  u32 payload = 0;
#pragma unroll 8
  for (u64 i = lane_id(); i < units; i += 32) {
    const uint4 unit = __ldcg(at<uint4>(source) + units - 1 - i);
    __stcg(at<uint4>(target) + units - 1 - i, unit);
    payload += unit.x == kPayloadWord && unit.w == kPayloadWord;
  }
  if (payload != 0) atomicAdd_system(&queue.payload_bytes, 16 * u64{payload});
  fence_system();
  __syncwarp();
  if (lane_id() == 0) {
    // As on a card, an addition is not atomic with the GPU's own atomics.
    u64* const flag = at<u64>(address_on(node, to, message.flag));
    store_release(flag, message.value + (message.adds ? load_relaxed(flag) : 0));
    message.number = kLanded | (place + 1);
  }
  fence_system();
  __syncwarp();
}

// By a whole warp: lands the old messages of a link and some of the others, newest first.
__device__ __noinline__ void drive(const Node& node, int from, int to, bool lands_all) {
  Link& queue = link(node, from, to);
  if (!any_lane(lane_id() == 0 && atomicCAS_system(&queue.lock, 0, 1) == 0)) return;
  fence_system();
  __syncwarp();
  const u64 head = from_lane(load_relaxed(&queue.head), 0);
  const u64 tail = from_lane(load_acquire(&queue.tail), 0), now = now_ns();
  const u32 draw = from_lane(lane_id() == 0 ? u32(atomicAdd_system(&queue.draws, 1)) : 0, 0);
  for (u64 done = 0; done < tail - head; done += 32) {
    const u64 place = tail - 1 - done - lane_id();
    Message& message = queue.queue[place % kQueueLength];
    const bool is_lucky = (draw * 2654435761u ^ u32(place)) * 2246822519u >> 30 == 0;
    const bool is_due = done + lane_id() < tail - head &&
                        load_acquire(&message.number) == place + 1 &&
                        (lands_all || is_lucky || now > load_relaxed(&message.sent_ns) + kOldNs);
    for (u32 left = ballot(is_due); left != 0; left &= left - 1)
      land(node, from, to, from_lane(place, lowest_lane(left)));
  }
  if (lane_id() == 0) {
    u64 next = head;
    while (next < tail &&
           load_relaxed(&queue.queue[next % kQueueLength].number) == (kLanded | (next + 1))) {
      ++next;
    }
    store_relaxed(&queue.head, next);
    store_release(&queue.lock, 0);
  }
  __syncwarp();
}

// Drives each link to or from this rank that has messages. Returns whether any had.
__device__ __noinline__ bool drive_links(const Node& node, bool are_outgoing) {
  bool had_messages = false;
  for (int first = 0; first < node.num_ranks; first += 32) {
    const int peer = min(first + lane_id(), node.num_ranks - 1);
    const Link& queue = are_outgoing ? link(node, node.rank, peer) : link(node, peer, node.rank);
    const bool has_messages =
        peer == first + lane_id() && load_relaxed(&queue.head) != load_relaxed(&queue.tail);
    for (u32 left = ballot(has_messages); left != 0; left &= left - 1, had_messages = true) {
      const int other = first + lowest_lane(left);
      are_outgoing ? drive(node, node.rank, other, true) : drive(node, other, node.rank, false);
    }
  }
  return had_messages;
}

__device__ inline void drain(const Node& node) {
  while (drive_links(node, true)) {
  }
}

__device__ inline void progress(const Node& node) { drive_links(node, false); }

}  // namespace deep_ep_fast::transport
