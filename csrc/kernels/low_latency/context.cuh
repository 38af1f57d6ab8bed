// The context of one low-latency call: where its data lies, and how its work is divided.
#pragma once

#include "../sync/handshake.cuh"
#include "formats.cuh"

namespace deep_ep_fast {

constexpr u32 kExchangeWarps = kExchangeThreads / 32;

// A warp's index among all that share some work. Consecutive indices are on different SMs.
struct Worker {
  u32 index, count;

  __device__ Worker(u32 block, u32 num_blocks)
      : index(warp_id() * num_blocks + block), count(kExchangeWarps * num_blocks) {}
};

// Each share costs a fence and a signal to every rank, so a share has several items.
__device__ inline u32 shares_for(u32 num_items) {
  constexpr u32 kFewestItems = 4;
  return (num_items + kFewestItems - 1) / kFewestItems;
}

struct CallContext {
  const Node& node;
  const ExchangeArgs& args;
  const ExchangeShape& shape;
  CallState state;
  // The region of the lane's rank. It is loaded early, so that no signal waits for the load.
  Region* const peer_region;

  __device__ CallContext(const Node& node, const ExchangeArgs& args, CallState state,
                         Region* peer_region)
      : node(node), args(args), shape(args.shape), state(state), peer_region(peer_region) {}

  __device__ int recv_slot() const { return state.epoch % kRecvSlots; }
  __device__ u32 members() const { return with_own_rank(node, state.live); }
  __device__ bool is_member_lane() const { return members() & lane_bit(); }
  __device__ bool is_live(u32 rank) const { return state.live >> rank & 1; }
  __device__ RecvBufferControl& control() const { return node.region->control.recv_buffer; }
  __device__ u64 recv_buffer(u32 rank) const {
    return shape.recv_buffers[rank] + recv_slot() * shape.slot_bytes;
  }

  __device__ u64 staged_row(u32 source, u32 target, u32 index) const {
    return recv_buffer(target) + shape.rows_offset + source * shape.rows_pitch +
           u64{index} * shape.row_stride;
  }

  template <class T>
  __device__ T* in_plan(u64 word) const {
    return at<T>(args.plan + 4 * word);
  }

  __device__ u32 num_experts() const { return shape.experts_per_rank * node.num_ranks; }
  __device__ u32 max_slots() const { return shape.max_tokens * shape.topk; }
  __device__ u32 rows_per_expert() const { return shape.max_tokens * node.num_ranks; }
  __device__ u32 num_rows() const { return rows_per_expert() * shape.experts_per_rank; }

  __device__ i64 id_in(u32 slot) const { return id_at(args.topk_idx, args.index_bytes, slot); }

  __device__ bool is_expert(i64 id) const { return static_cast<u64>(id) < num_experts(); }

  __device__ u32 owner_of(u32 expert) const { return args.work.experts_per_rank.quotient(expert); }

  // One warp writes our header to each member; the block's next signal releases it. Lane p's
  // `num_rows` is for rank p, and -1 says that we have no routes from that rank.
  __device__ void publish(u64 plan_id, i32 num_rows, u32 bad_slot, bool has_plan) const {
    if (!is_member_lane()) return;
    Header header{};
    write_signature(header, args.call);
    header.plan_id = plan_id;
    header.epoch = state.epoch;
    header.num_rows = num_rows;
    if (!has_plan) {
      header.error_code = kBadPlan;
    } else if (bad_slot != kNoSlot) {
      header.error_code = kBadExpertId;
      header.details[0] = args.work.topk.quotient(bad_slot);
      header.details[1] = args.work.topk.remainder(bad_slot);
      header.details[2] = id_in(bad_slot);
    }
    peer_region->control.recv_buffer.headers[recv_slot()][node.rank] = header;
  }
};

// The first warp has the serial work, so other work is assigned from the last thread backwards.
__device__ inline u32 thread_from_back() { return kExchangeThreads - 1 - threadIdx.x; }

}  // namespace deep_ep_fast
