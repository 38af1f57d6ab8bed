// A chunk is a run of one source's consecutive tokens, on its way through the staging. A warp takes
// it through one stage. The stages that scatter and gather share are here.
//
// Each link has a ring, and chunk n uses ring slot n % slots. Every flag of that slot is set to
// `flag()`, which rises with the step and the chunk, so no flag is ever cleared.
#pragma once

#include "../common/sum.cuh"
#include "../throughput/rows.cuh"
#include "wait.cuh"

namespace deep_ep_fast::rdma {

// How many of a share's rows lie in `range`, so that no peer's handle can lead outside it.
__device__ inline u32 rows_within(RowRange range, Share share) {
  return share.first < range.count ? min(__popc(share.rows), range.count - share.first) : 0;
}

__device__ inline u32 bits_below(u32 bits, u32 position) {
  return __popc(bits & ((1u << position) - 1));
}

struct Chunk {
  const Net& net;
  const MoveArgs& args;
  const ChunkLayout& layout;
  const u64 step;
  // `slot` is the chunk's ring slot, and `order` places its waits among the call's.
  const u32 number, slot, order;

  __device__ Chunk(const Net& net, const RdmaMoveArgs& given, u64 step, u32 number, u32 order)
      : net(net),
        args(given.move),
        layout(given.chunks),
        step(step),
        number(number),
        slot(number % layout.slots),
        order(order) {}

  __device__ bool exists_for(int source) const {
    return number * layout.tokens < net.control.num_tokens[source];
  }

  __device__ u32 first_token() const { return number * layout.tokens; }
  __device__ u64 flag() const { return step << kChunkBits | (number + 1); }
  __device__ u32 cell(int link) const { return link * layout.slots + slot; }

  __device__ u64 staging() const { return net.rdma.window.own + net.rdma.staging_offset; }
  __device__ u64 send_buffer(int node) const {
    return staging() + cell(node) * layout.send_buffer_bytes;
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

  __device__ bool await(int peer, u64* watched, u64 target) const {
    const bool is_signalled =
        await_flags(net, args.call, {kRings, step, order}, peer, watched, target);
    fence_bulk_global();
    return is_signalled;
  }

  __device__ bool await_one(int peer, u64* watched, u64 target) const {
    return await(lane_id() == 0 ? peer : kNobody, watched, target);
  }

  // Waits for the flag of the chunk that had this ring slot before.
  __device__ bool await_slot(int peer, u64* watched) const {
    return number < layout.slots || await_one(peer, watched, flag() - layout.slots);
  }

  // Writes which of our tokens each rank of `node` gets. Returns a bit for each that any does.
  __device__ u32 write_manifest(int node, u64 message) const {
    const int first = net.topology.first_member[node],
              size = net.topology.first_member[node + 1] - first;
    const u32 token = first_token() + lane_id();
    const bool exists = lane_id() < layout.tokens && token < args.num_tokens;
    u32 theirs = 0, place = 0;  // Lane m keeps them for the node's m-th rank.
    for (int member = 0; member < size; ++member) {
      const i32* entry = at<i32>(args.send_index) + net.topology.members[first + member];
      const i32 index = exists ? __ldg(entry + token * net.num_ranks) : -1;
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
  __device__ u64 message_for(int node) const {
    return node == net.topology.node[net.rank] ? recv_buffer(0) : send_buffer(node);
  }

  __device__ void send_to(int node, u64 bytes) const {
    const int gateway = net.topology.own_gateway[node], channel = net.topology.own_channel[node];
    net.post(gateway, recv_buffer(channel), send_buffer(node), bytes);
    net.release(gateway != net.rank);
    if (lane_id() == 0) net.signal(gateway, &net.control.chunk_arrived[cell(channel)], flag());
  }

  __device__ u32 manifest_bytes(int node) const {
    const int size = net.topology.first_member[node + 1] - net.topology.first_member[node];
    return round_up(sizeof(u32) + size * sizeof(Share), 16);
  }

  // Lane m gets the share of NVLink peer m.
  __device__ Share shares_at(int channel) const {
    const Share* share = &at<Manifest>(recv_buffer(channel))->shares[lane_id()];
    if (lane_id() >= net.rdma.num_nvl_peers) return {};
    return {__ldcg(&share->rows), __ldcg(&share->first)};
  }

  __device__ u32 rows_at(int channel) const {
    return min(__ldcg(&at<Manifest>(recv_buffer(channel))->num_rows), layout.tokens);
  }

  // The gateway waits for a chunk, and tells each of its NVLink peers what the chunk holds for it.
  __device__ bool relay(int channel) const {
    const int source = net.topology.channel_sources[channel];
    if (!exists_for(source)) return true;
    if (!await_one(source, &net.control.chunk_arrived[cell(channel)], flag())) return false;
    const Share share = shares_at(channel);
    if (lane_id() < net.rdma.num_nvl_peers) {
      const u64 ours = address_of(&net.control.notices[cell(source)]);
      Notice* notice = at<Notice>(net.on_nvl_peer(net.rdma.window, lane_id(), ours));
      notice->share = share, notice->num_rows = rows_at(channel);
      store_release(&notice->flag, flag());
    }
    __syncwarp();
    return true;
  }

  __device__ bool await_notice(int source, Share& share, u32& num_rows) const {
    Notice* notice = &net.control.notices[cell(source)];
    if (!await_one(net.nvl_peer_rank(net.topology.gateway[source]), &notice->flag, flag()))
      return false;
    num_rows = __ldcg(&notice->num_rows);
    share = {__ldcg(&notice->share.rows), __ldcg(&notice->share.first)};
    share.rows &= u32((1ull << num_rows) - 1);
    return true;
  }

  // Where a source's chunk lies on its gateway to our node.
  __device__ u64 recv_buffer_of(int source) const {
    return net.on_nvl_peer(net.rdma.window, net.topology.gateway[source],
                           recv_buffer(net.topology.channel[source]));
  }

  // Tells the gateway that this rank has read or written its rows of the chunk.
  __device__ void signal_served(int source) const {
    await_stores();
    net.release(false);
    u64* served =
        &net.control.served[cell(net.topology.channel[source])][net.topology.nvl_peer[net.rank]];
    if (lane_id() == 0) net.signal(net.nvl_peer_rank(net.topology.gateway[source]), served, flag());
  }

  __device__ bool await_nvl_peers(int channel) const {
    const int nvl_peer =
        lane_id() < net.rdma.num_nvl_peers ? net.nvl_peer_rank(lane_id()) : kNobody;
    return await(nvl_peer, &net.control.served[cell(channel)][lane_id()], flag());
  }

  // Tells the source that the gateway has finished with the chunk.
  __device__ void signal_done(int channel) const {
    u64* chunk_done = &net.control.chunk_done[cell(net.topology.node[net.rank])];
    if (lane_id() == 0) net.signal(net.topology.channel_sources[channel], chunk_done, flag());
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

}  // namespace deep_ep_fast::rdma
