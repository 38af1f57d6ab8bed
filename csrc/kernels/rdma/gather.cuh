// Combine between nodes. A source asks each node for a chunk. The ranks there give their rows to
// the gateway, which sums them and replies in one put. The source adds the nodes' sums.
//
//   Stage   Who        Waits for                  Does, and then signals
//   ask     source     the ring slot's `summed`   puts the request; `chunk_arrived`
//   relay   gateway    `chunk_arrived`            writes each rank's notice; its flag
//   give    each rank  its notice                 writes its rows to the gateway; `served`
//   sum     gateway    all `served` flags         sums the rows and puts the sums; `chunk_done`
//   finish  source     each node's `chunk_done`   adds the nodes' sums; its own `summed`
//
// A ring slot of the gateway holds the request, the sums, and then the rows of each NVLink peer. A
// request is the manifest and, for sums in top-k order, each row's reduction order: one byte for
// each term, which names an NVLink peer.
#pragma once

#include "move.cuh"

namespace deep_ep_fast {

template <class Element>
struct Gather {
  enum Stage { kAsk, kRelay, kGive, kSum, kFinish, kStages };
  static constexpr int kNodesAtOnce = 32;

  static __device__ u32 items(const Node& node, int stage) {
    if (stage == kAsk) return node.num_nodes;
    if (stage == kGive) return node.num_ranks;
    return stage == kFinish ? 1 : node.num_channels;
  }

  static __device__ bool run(const Chunk& chunk, int stage, int link, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    if (stage == kAsk)
      return ask(chunk, (topology_of(node).node[node.rank] + 1 + link) % node.num_nodes);
    if (stage == kRelay) return chunk.relay(link);
    if (stage == kGive) return give(chunk, (node.rank + link) % node.num_ranks, buffer);
    return stage == kSum ? sum_node(chunk, link, buffer) : finish(chunk, buffer);
  }

 private:
  // Where a node's sums arrive at the source.
  static __device__ u64 sums_from(const Chunk& chunk, int node_idx) {
    return chunk.staging() + chunk.layout.sums_offset +
           chunk.cell(node_idx) * chunk.layout.rows_bytes;
  }

  static __device__ u64 rows_offset(const Chunk& chunk, int nvl_peer) {
    return kRequestBytes + (1 + nvl_peer) * chunk.layout.rows_bytes;
  }

  static __device__ u64 own_row(const MoveArgs& args, int field, u32 row) {
    return args.rows[field] + u64{row} * args.field_bytes[field];
  }

  // Once we have summed the ring slot's previous chunk, every node has finished with that slot.
  static __device__ bool ask(const Chunk& chunk, int node_idx) {
    const Node& node = chunk.node;
    if (!chunk.exists_for(node.rank)) return true;
    if (!chunk.await_slot(node.rank, &flags_of(node).summed[chunk.slot])) return false;
    const u32 tokens = chunk.write_manifest(node_idx, chunk.message_for(node_idx));
    if (lane_id() == 0) flags_of(node).chunk_tokens[chunk.cell(node_idx)] = tokens;
    const u32 order_bytes =
        chunk.args.in_topk_order ? write_reduction_order(chunk, node_idx, tokens) : 0;
    chunk.send_to(node_idx, chunk.manifest_bytes(node_idx) + order_bytes);
    return true;
  }

  // Entry `position` in the reduction order of a token's ranks (`kind` 0) or nodes (`kind` 1).
  static __device__ u32 in_order(const MoveArgs& args, int kind, u32 token, u32 position) {
    if (position >= args.order_width) return kNobody;
    return at<u32>(
        args.orders)[(u64(kind) * args.num_tokens + token) * args.order_width + position];
  }

  // Lane t writes the reduction order of token t. Returns the bytes written by all lanes.
  static __device__ u32 write_reduction_order(const Chunk& chunk, int node_idx, u32 tokens) {
    const Node& node = chunk.node;
    const u32 size =
        topology_of(node).first_member[node_idx + 1] - topology_of(node).first_member[node_idx];
    if (tokens >> lane_id() & 1) {
      signed char* order =
          at<signed char>(chunk.message_for(node_idx) + chunk.manifest_bytes(node_idx)) +
          bits_below(tokens, lane_id()) * size;
      u32 length = 0;
      for (u32 i = 0; i < chunk.args.order_width && length < size; ++i) {
        const u32 rank = in_order(chunk.args, 0, chunk.first_token() + lane_id(), i);
        if (rank < node.num_ranks && topology_of(node).node[rank] == node_idx) {
          order[length++] = topology_of(node).local[rank];
        }
      }
      for (; length < size; ++length) order[length] = kNobody;
    }
    __syncwarp();
    return round_up(__popc(tokens) * size, 16);
  }

  static __device__ bool give(const Chunk& chunk, int source, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    const MoveArgs& args = chunk.args;
    if (!chunk.exists_for(source)) return true;
    Share share;
    u32 num_rows;
    if (!chunk.await_notice(source, share, num_rows)) return false;
    const int nvl_peer = node.local_rank;
    // The gateway reads its own rows where they lie.
    if (topology_of(node).gateway[source] != node.rank) {
      const RowRange ours(node, args.rank_prefix, source);
      const u32 count = rows_within(ours, share), first = ours.first + share.first;
      const u64 rows = chunk.recv_buffer_of(source) + rows_offset(chunk, nvl_peer);
      copy_to(buffer, own_row(args, kRows, first), Reuse::kNever, rows,
              count * args.field_bytes[kRows]);
      copy_small(own_row(args, kWeights, first),
                 rows + chunk.offset_of(kWeights, chunk.layout.tokens),
                 count * args.field_bytes[kWeights]);
    }
    chunk.signal_served(source);
    return true;
  }

  // Each lane names a row and its weights, or 0.
  static __device__ void add_up(const MoveArgs& args, WarpBuffer& buffer, u64 row, u64 weights,
                                const SumTarget& sum, u64 summed_weights) {
    if (const u32 bytes = args.field_bytes[kWeights]) {
      sum_plain<Float32, u32>(row != 0 ? weights : 0, {summed_weights, {}}, bytes);
    }
    bulk_wait_read();  // An earlier copy may still be reading the buffer.
    __syncwarp();
    sum_rows<Element>(buffer, row, Reuse::kNever, sum, args.field_bytes[kRows]);
    fence_bulk_shared();  // Our reads of the buffer come before the next copy's load.
  }

  static __device__ bool sum_node(const Chunk& chunk, int channel, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    const MoveArgs& args = chunk.args;
    const int source = topology_of(node).channel_sources[channel],
              node_idx = topology_of(node).node[node.rank];
    if (!chunk.exists_for(source)) return true;
    if (!chunk.await_nvl_peers(channel)) return false;
    const Share share = chunk.shares_at(channel);
    const RowRange ours(node, args.rank_prefix, source);
    const bool is_ours = lane_id() == node.local_rank;
    const u32 num_rows = chunk.rows_at(channel),
              count = is_ours ? rows_within(ours, share) : kMaxChunkTokens;
    const u64 given = chunk.recv_buffer(channel) + rows_offset(chunk, lane_id());
    const u64 send_buffer = chunk.recv_buffer(channel) + kRequestBytes,
              target = sums_from(chunk, node_idx);
    const u64 sums = source == node.rank ? target : send_buffer;
    const u32 num_nvl_peers = node.num_nvl_peers;
    const auto* order =
        at<signed char>(chunk.recv_buffer(channel) + chunk.manifest_bytes(node_idx));
    for (u32 row = 0; row < num_rows; ++row) {
      const u32 index = bits_below(share.rows, row);
      const auto term = [&](int field) -> u64 {
        if (!(share.rows >> row & 1) || index >= count) return 0;
        return is_ours ? own_row(args, field, ours.first + share.first + index)
                       : given + chunk.offset_of(field, chunk.layout.tokens, index);
      };
      i32 term_lane = lane_id() < num_nvl_peers ? lane_id() : kNobody;
      if (args.in_topk_order && term_lane != kNobody)
        term_lane = __ldcg(order + row * num_nvl_peers + term_lane);
      add_up(args, buffer, in_reduction_order(term(kRows), term_lane),
             in_reduction_order(term(kWeights), term_lane),
             {sums + chunk.offset_of(kRows, num_rows, row), {}},
             sums + chunk.offset_of(kWeights, num_rows, row));
    }
    chunk.signal(source, chunk.done_flag(), target, send_buffer,
                 chunk.offset_of(kNumFields, num_rows));
    return true;
  }

  static __device__ bool finish(const Chunk& chunk, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    const MoveArgs& args = chunk.args;
    const int num_nodes = node.num_nodes;
    if (!chunk.exists_for(node.rank)) return true;
    for (int node_idx = lane_id(); node_idx - lane_id() < num_nodes; node_idx += 32) {
      const int gateway = node_idx < num_nodes ? topology_of(node).own_gateway[node_idx] : kNobody;
      u64* chunk_done = &flags_of(node).chunk_done[chunk.cell(min(node_idx, num_nodes - 1))];
      if (!chunk.await(gateway, chunk_done, chunk.flag())) return false;
    }
    const u32 num_tokens = min(chunk.layout.tokens, args.num_tokens - chunk.first_token());
    for (u32 token = 0; token < num_tokens; ++token) {
      const auto term = [&](int field, u32 position) -> u64 {
        const u32 node_idx = args.in_topk_order
                                 ? in_order(args, 1, chunk.first_token() + token, position)
                                 : position;
        const u32 tokens =
            node_idx < num_nodes ? __ldcg(&flags_of(node).chunk_tokens[chunk.cell(node_idx)]) : 0;
        if (!(tokens >> token & 1)) return 0;
        return sums_from(chunk, node_idx) +
               chunk.offset_of(field, __popc(tokens), bits_below(tokens, token));
      };
      const auto part_of = [&](u64 tensor, int field) -> u64 {
        return tensor != 0 ? tensor + u64{chunk.first_token() + token} * args.field_bytes[field]
                           : 0;
      };
      const SumTarget sum{part_of(args.tokens[kRows], kRows),
                          {part_of(args.biases[0], kRows), part_of(args.biases[1], kRows)}};
      const u64 weights = part_of(args.tokens[kWeights], kWeights);
      if (num_nodes <= kNodesAtOnce) {
        add_up(args, buffer, term(kRows, lane_id()), term(kWeights, lane_id()), sum, weights);
      } else {
        sum_many<Element>(
            num_nodes, [&](u32 position) { return term(kRows, position); }, sum,
            args.field_bytes[kRows]);
        sum_many<Float32>(
            num_nodes, [&](u32 position) { return term(kWeights, position); }, {weights, {}},
            args.field_bytes[kWeights]);
      }
    }
    chunk.signal(node.rank, &flags_of(node).summed[chunk.slot]);
    return true;
  }
};

}  // namespace deep_ep_fast
