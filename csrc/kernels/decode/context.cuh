// The context of one decode call: where its data lies, and how its work is divided.
#pragma once

#include "../common/results.cuh"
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

// The first warp has the serial work, so other work is assigned from the last thread backwards.
__device__ inline u32 thread_from_back() { return kExchangeThreads - 1 - threadIdx.x; }

struct CallState {
  u64 epoch;     // Counts calls, in 48 bits. The call's receive slot is epoch % kRecvSlots.
  RankSet live;  // The ranks that are not masked.
};

struct CallContext {
  const Node& node;
  const ExchangeArgs& args;
  const ElasticArgs& local;
  CallState state;
  // The region of the lane's first rank. It is loaded early, so that no signal waits for the load.
  Region* const first_region;

  __device__ CallContext(const Node& node, const ExchangeArgs& args, CallState state,
                         Region* first_region = nullptr)
      : node(node), args(args), local(args.local), state(state), first_region(first_region) {}

  __device__ int recv_slot() const { return state.epoch % kRecvSlots; }
  __device__ RankSet members() const { return with_own_rank(node, state.live); }
  __device__ bool is_live(u32 rank) const { return state.live.has(rank); }
  __device__ RecvBufferControl& control() const { return node.region->control.recv_buffer; }

  // Of an NVLink peer that is one of the lane's ranks.
  __device__ RecvBufferControl& control_on(int peer) const {
    return (word_of(peer) == 0 ? first_region : region_of(node, peer))->control.recv_buffer;
  }

  // A source's part of one of the three areas in the target's receive slot. For a remote target,
  // that area of our send buffer.
  __device__ u64 part_of(const RecvLayout::Area& area, u32 source, u32 target) const {
    const u64 offset = recv_slot() * args.layout.slot_bytes + area.offset;
    if (!is_remote(node, target))
      return args.recv_buffers[local_index(node, target)] + offset + source * area.pitch;
    const u32 index = topology_of(node).place[target] - node.num_nvl_peers;
    return args.recv_buffers[node.local_rank] + offset + args.layout.sends.offset +
           index * args.layout.sends.pitch;
  }
  __device__ u64 staged_row(u32 source, u32 target, u32 index) const {
    return part_of(args.layout.rows, source, target) + u64{index} * args.layout.row_stride;
  }

  __device__ u32 max_slots() const { return local.max_tokens * local.topk; }
  __device__ u32 rows_per_expert() const { return local.max_tokens * node.num_ranks; }  // Padded.

  // Our header for one of the lane's ranks.
  __device__ Header& sent_header(int peer) const {
    return is_remote(node, peer) ? control().send_headers[recv_slot()][peer]
                                 : control_on(peer).headers[recv_slot()][node.rank];
  }

  // One warp writes our header to each member; the block's next signal releases it. A `num_rows` of
  // -1 says that we have no routes from that rank.
  __device__ void publish(u64 plan_id, const PerRank<i32>& num_rows, bool has_plan) const {
    members().for_each([&](int peer) {
      Header header{};
      write_signature(header, args.call);
      header.plan_id = plan_id, header.epoch = state.epoch;
      header.num_rows = num_rows[peer], header.has_too_many_tokens = args.has_too_many_tokens;
      const bool masks_ranks = !args.call.is_low_latency && (all_ranks(node) - state.live).any();
      header.error_code = masks_ranks ? kMasksRanks : has_plan ? kNoError : kBadPlan;
      sent_header(peer) = header;
    });
  }

  // By the same warp. It comes apart, so that the header is written while the ids are read.
  __device__ void publish_bad_id(u32 slot) const {
    if (slot == kNoSlot) return;
    members().for_each([&](int peer) {
      if (sent_header(peer).error_code != kNoError) return;
      set_bad_id_error(sent_header(peer), slot, local.topk, id_in(local, slot));
    });
  }

  // A put that counts as this much of our call on a remote rank.
  template <transport::Scope kScope>
  __device__ void post(int peer, u64 target, u64 source, u64 bytes, u64 amount = 1) const {
    put<kScope>(node, peer, target, source, bytes,
                {&control().posted[recv_slot()][node.rank], amount, true});
  }

  // By a whole block, which has written these rows of the send buffer. They land `shift` rows on.
  __device__ void post_rows(int peer, u32 first, u32 count, u32 shift = 0) const {
    __syncthreads();
    post<transport::kBlock>(peer, staged_row(node.rank, node.rank, shift + first),
                            staged_row(node.rank, peer, first), count * args.layout.row_stride);
  }
};

}  // namespace deep_ep_fast
