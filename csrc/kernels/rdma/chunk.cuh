// A chunk is a run of one source's consecutive tokens, on its way through the staging. A warp takes
// it through one stage. The stages that scatter and gather share are here.
//
// Each link has a ring, and chunk n uses ring slot n % slots. Every flag of that slot is set to
// `flag()`, which rises with the chunk and with the *step*, so no flag is ever cleared. The ranks
// agree on each call's step in its handshake: it is above any that one of them has used.
//
// Every signal of a call is awaited in that call, so none can land after the next call's.
#pragma once

#include "../../rdma.h"
#include "../common/sum.cuh"
#include "../sync/handshake.cuh"
#include "../throughput/rows.cuh"

namespace deep_ep_fast {

constexpr int kNobody = -1;

__device__ inline u64 round_up(u64 value, u64 multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

__device__ inline ChunkFlags& flags_of(const Node& node) {
  return *at<ChunkFlags>(address_of(node.region) + node.staging_offset);
}

// The handshake has ended, and has advanced the epoch.
__device__ inline u64 epoch_of_move(const Node& node) { return node.region->control.epoch - 2; }

// How many of a share's rows lie in `range`, so that no peer's handle can lead outside it.
__device__ inline u32 rows_within(RowRange range, Share share) {
  return share.first < range.count ? min(__popc(share.rows), range.count - share.first) : 0;
}

__device__ inline u32 bits_below(u32 bits, u32 position) {
  return __popc(bits & ((1u << position) - 1));
}

struct Chunk {
  const Node& node;
  const MoveArgs& args;
  const ChunkLayout& layout;
  const u64 step;
  // `slot` is the chunk's ring slot, and `order` places its waits among the call's.
  const u32 number, slot, order;

  __device__ Chunk(const Node& node, const RdmaMoveArgs& given, u64 step, u32 number, u32 order)
      : node(node),
        args(given.move),
        layout(given.chunks),
        step(step),
        number(number),
        slot(number % layout.slots),
        order(order) {}

  __device__ bool exists_for(int source, u32 ahead = 0) const {
    return (number + ahead) * layout.tokens < flags_of(node).num_tokens[source];
  }

  __device__ u32 first_token() const { return number * layout.tokens; }
  __device__ u64 flag() const { return step << kChunkBits | (number + 1); }
  __device__ u32 cell(int link) const { return link * layout.slots + slot; }

  __device__ u64 staging() const { return address_of(&flags_of(node) + 1); }
  __device__ u64 send_buffer(int node_idx) const {
    return staging() + cell(node_idx) * layout.send_buffer_bytes;
  }

  __device__ u64 recv_buffer(int channel) const {
    return staging() + layout.recv_buffer_offset + cell(channel) * layout.recv_buffer_bytes;
  }

  // The fields of `num_rows` tokens lie one after the other, so that one put carries no gaps.
  __device__ u64 offset_of(int field, u32 num_rows, u32 row = 0) const {
    u64 offset = field < kNumFields ? u64{row} * args.field_bytes[field] : 0;
    for (int i = 0; i < field; ++i) offset += round_up(u64{num_rows} * args.field_bytes[i], 16);
    return offset;
  }

  // Until each lane's `peer`, if it names one, has set that lane's flag to at least `target`.
  __device__ bool await(int peer, u64* watched, u64 target) const {
    const bool crosses_nodes = any_lane(peer != kNobody && is_remote(node, peer));
    const WaitInfo info{kRings, epoch_of_move(node), args.call.timeout_ns, order};
    const bool is_signalled = wait_for(node, args.call, info, [&](u64) {
      if (peer != kNobody && load_acquire(watched) >= target) peer = kNobody;
      return (peer == kNobody ? RankSet{} : RankSet::only(peer)).of_any_lane();
    });
    if (is_signalled && crosses_nodes) acquire_puts(node);
    fence_bulk_global();
    return is_signalled;
  }

  // Sets that rank's flag, after all that the warp has written. A remote rank gets those bytes
  // first.
  __device__ void signal(int peer, u64* watched, u64 target = 0, u64 source = 0,
                         u64 bytes = 0) const {
    __syncwarp();
    if (is_remote(node, peer)) {
      put<transport::kWarp>(node, peer, target, source, bytes, {watched, flag()});
    } else if (lane_id() == 0) {
      store_release(on_peer(node, peer, watched), flag());
    }
  }

  __device__ bool await_one(int peer, u64* watched, u64 target) const {
    return await(lane_id() == 0 ? peer : kNobody, watched, target);
  }

  // Waits for the flag of the chunk that had this ring slot before.
  __device__ bool await_slot(int peer, u64* watched) const {
    return number < layout.slots || await_one(peer, watched, flag() - layout.slots);
  }

  // Writes which of our tokens each rank of `node` gets. Returns a bit for each that any does.
  __device__ u32 write_manifest(int node_idx, u64 message) const {
    const int first = topology_of(node).first_member[node_idx],
              size = topology_of(node).first_member[node_idx + 1] - first;
    const u32 token = first_token() + lane_id();
    const bool exists = lane_id() < layout.tokens && token < args.num_tokens;
    u32 theirs = 0, place = 0;  // Lane m keeps them for the node's m-th rank.
    for (int member = 0; member < size; ++member) {
      const i32* entry = at<i32>(args.send_index) + topology_of(node).members[first + member];
      const i32 index = exists ? __ldg(entry + token * node.num_ranks) : -1;
      const u32 senders = ballot(index >= 0), lowest = from_lane(index, lowest_lane(senders) & 31);
      if (lane_id() == member) theirs = senders, place = lowest;
    }
    const u32 tokens = __reduce_or_sync(kAllLanes, theirs);
    u32 rows = 0;
    for (u32 left = theirs; left != 0; left &= left - 1) {
      rows |= 1u << bits_below(tokens, lowest_lane(left));
    }
    if (lane_id() < size) at<Manifest>(message)->shares[lane_id()] = {rows, place};
    if (lane_id() == 0) at<Manifest>(message)->num_rows = __popc(tokens);
    __syncwarp();
    return tokens;
  }

  // Where to write the message for our gateway at `node`. On our own node, we are that gateway.
  __device__ u64 message_for(int node_idx) const {
    return node_idx == topology_of(node).node[node.rank] ? recv_buffer(0) : send_buffer(node_idx);
  }

  __device__ void send_to(int node_idx, u64 bytes) const {
    const int gateway = topology_of(node).own_gateway[node_idx],
              channel = topology_of(node).own_channel[node_idx];
    signal(gateway, &flags_of(node).chunk_arrived[cell(channel)], recv_buffer(channel),
           send_buffer(node_idx), bytes);
  }

  __device__ u32 manifest_bytes(int node_idx) const {
    const int size =
        topology_of(node).first_member[node_idx + 1] - topology_of(node).first_member[node_idx];
    return round_up(sizeof(u32) + size * sizeof(Share), 16);
  }

  // Lane m gets the share of NVLink peer m.
  __device__ Share shares_at(int channel) const {
    const Share* share = &at<Manifest>(recv_buffer(channel))->shares[lane_id()];
    if (lane_id() >= node.num_nvl_peers) return {};
    return {__ldcg(&share->rows), __ldcg(&share->first)};
  }

  __device__ u32 rows_at(int channel) const {
    return min(__ldcg(&at<Manifest>(recv_buffer(channel))->num_rows), layout.tokens);
  }

  // The gateway waits for a chunk, and tells each of its NVLink peers what the chunk holds for it.
  __device__ bool relay(int channel) const {
    const int source = topology_of(node).channel_sources[channel];
    if (!exists_for(source)) return true;
    if (!await_one(source, &flags_of(node).chunk_arrived[cell(channel)], flag())) return false;
    const Share share = shares_at(channel);
    if (lane_id() < node.num_nvl_peers) {
      Notice* notice =
          on_peer(node, nvl_peer_at(node, lane_id()), &flags_of(node).notices[cell(source)]);
      notice->share = share, notice->num_rows = rows_at(channel);
      store_release(&notice->flag, flag());
    }
    __syncwarp();
    return true;
  }

  __device__ bool await_notice(int source, Share& share, u32& num_rows) const {
    Notice* notice = &flags_of(node).notices[cell(source)];
    if (!await_one(topology_of(node).gateway[source], &notice->flag, flag())) return false;
    num_rows = __ldcg(&notice->num_rows);
    share = {__ldcg(&notice->share.rows), __ldcg(&notice->share.first)};
    share.rows &= u32((1ull << num_rows) - 1);
    return true;
  }

  // Where a source's chunk lies on its gateway to our node.
  __device__ u64 recv_buffer_of(int source) const {
    const TopologyTable& topology = topology_of(node);
    return address_of(
        on_peer(node, topology.gateway[source], at<char>(recv_buffer(topology.channel[source]))));
  }

  // Tells the gateway that this rank has read or written its rows of the chunk.
  __device__ void signal_served(int source) const {
    await_stores();
    signal(topology_of(node).gateway[source],
           &flags_of(node).served[cell(topology_of(node).channel[source])][node.local_rank]);
  }

  __device__ bool await_nvl_peers(int channel) const {
    const int nvl_peer = lane_id() < node.num_nvl_peers ? nvl_peer_at(node, lane_id()) : kNobody;
    return await(nvl_peer, &flags_of(node).served[cell(channel)][lane_id()], flag());
  }

  // The gateway sets this on the source once it has finished with the chunk.
  __device__ u64* done_flag() const {
    return &flags_of(node).chunk_done[cell(topology_of(node).node[node.rank])];
  }
};

// Lane 0 names the target.
__device__ inline void copy_to(WarpBuffer& buffer, u64 source, Reuse reuse, u64 target, u32 bytes) {
  if (bytes != 0)
    copy_rows(buffer, source, reuse, lane_id() == 0 ? target : 0, bytes, [] { return true; });
}

__device__ inline void copy_small(u64 source, u64 target, u32 bytes) {
  if (bytes != 0) copy_plain<2>(source, lane_id() == 0 ? target : 0, bytes);
}

}  // namespace deep_ep_fast
