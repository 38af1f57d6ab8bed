// Combine between nodes. A source asks each node for a chunk. The ranks there give their rows to
// the gateway, which sums them and answers in one put. The source adds the nodes' sums.
//
// A landing slot holds the request, the sums, and then the rows of each mate. A request is the
// manifest and, for sums in the order of slots, a byte for each row and turn that names a mate.
#pragma once

#include "move.cuh"

namespace deep_ep_fast::fabric {

template <class Element>
struct Gather {
  enum Stage { kAsk, kRelay, kGive, kSum, kFinish, kStages };
  static constexpr int kNodesAtOnce = 32;

  static __device__ u32 items(const Net& net, int stage) {
    if (stage == kAsk) return net.fabric.num_nodes;
    if (stage == kGive) return net.num_ranks;
    return stage == kFinish ? 1 : net.fabric.num_berths;
  }

  static __device__ bool run(const Chunk& chunk, int stage, int link, WarpBuffer& buffer) {
    const Net& net = chunk.net;
    if (stage == kAsk)
      return ask(chunk, (net.atlas.node[net.rank] + 1 + link) % net.fabric.num_nodes);
    if (stage == kRelay) return chunk.relay(link);
    if (stage == kGive) return give(chunk, (net.rank + link) % net.num_ranks, buffer);
    return stage == kSum ? sum_node(chunk, link, buffer) : finish(chunk, buffer);
  }

 private:
  // Where a node's sums arrive at the source.
  static __device__ u64 sums_from(const Chunk& chunk, int node) {
    return chunk.staging() + chunk.layout.sums_offset + chunk.cell(node) * chunk.layout.rows_bytes;
  }

  static __device__ u64 rows_offset(const Chunk& chunk, int mate) {
    return kRequestBytes + (1 + mate) * chunk.layout.rows_bytes;
  }

  static __device__ u64 own_row(const MoveArgs& args, int field, u32 row) {
    return args.rows[field] + u64{row} * args.field_bytes[field];
  }

  // Once we have added up the slot's last chunk, every node has finished with it.
  static __device__ bool ask(const Chunk& chunk, int node) {
    const Net& net = chunk.net;
    if (!chunk.exists_for(net.rank)) return true;
    if (!chunk.await_slot(net.rank, &net.control.summed[chunk.slot])) return false;
    const u32 tokens = chunk.write_manifest(node, chunk.draft_for(node));
    if (lane_id() == 0) net.control.chunk_tokens[chunk.cell(node)] = tokens;
    const u32 turn_bytes = chunk.args.is_by_slot ? write_turns(chunk, node, tokens) : 0;
    chunk.send_to(node, chunk.manifest_bytes(node) + turn_bytes);
    return true;
  }

  // Entry `turn` of a token's ranks (0) or nodes (1), in the order of their slots.
  static __device__ u32 in_order(const MoveArgs& args, int kind, u32 token, u32 turn) {
    if (turn >= args.order_width) return kNobody;
    return at<u32>(args.orders)[(u64(kind) * args.num_tokens + token) * args.order_width + turn];
  }

  // Lane t writes those of token t. Returns their bytes.
  static __device__ u32 write_turns(const Chunk& chunk, int node, u32 tokens) {
    const Net& net = chunk.net;
    const u32 size = net.atlas.first_member[node + 1] - net.atlas.first_member[node];
    if (tokens >> lane_id() & 1) {
      signed char* turns = at<signed char>(chunk.draft_for(node) + chunk.manifest_bytes(node)) +
                           bits_below(tokens, lane_id()) * size;
      u32 length = 0;
      for (u32 i = 0; i < chunk.args.order_width && length < size; ++i) {
        const u32 rank = in_order(chunk.args, 0, chunk.first_token() + lane_id(), i);
        if (rank < net.num_ranks && net.atlas.node[rank] == node) {
          turns[length++] = net.atlas.local[rank];
        }
      }
      for (; length < size; ++length) turns[length] = kNobody;
    }
    __syncwarp();
    return round_up(__popc(tokens) * size, 16);
  }

  static __device__ bool give(const Chunk& chunk, int source, WarpBuffer& buffer) {
    const Net& net = chunk.net;
    const MoveArgs& args = chunk.args;
    if (!chunk.exists_for(source)) return true;
    Share share;
    u32 num_rows;
    if (!chunk.await_notice(source, share, num_rows)) return false;
    const int mate = net.atlas.mate[net.rank];
    if (net.atlas.gateway[source] != mate) {  // The gateway reads its own rows where they lie.
      const RowRange ours(net, args, source);
      const u32 count = rows_within(ours, share), first = ours.first + share.first;
      const u64 rows = chunk.landing_of(source) + rows_offset(chunk, mate);
      copy_to(buffer, own_row(args, kRows, first), Reuse::kNever, rows,
              count * args.field_bytes[kRows]);
      copy_small(own_row(args, kWeights, first),
                 rows + chunk.offset_of(kWeights, chunk.layout.tokens),
                 count * args.field_bytes[kWeights]);
    }
    chunk.tell_served(source);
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

  static __device__ bool sum_node(const Chunk& chunk, int berth, WarpBuffer& buffer) {
    const Net& net = chunk.net;
    const MoveArgs& args = chunk.args;
    const int source = net.atlas.guests[berth], node = net.atlas.node[net.rank];
    if (!chunk.exists_for(source)) return true;
    if (!chunk.await_mates(berth)) return false;
    const Share share = chunk.shares_at(berth);
    const RowRange ours(net, args, source);
    const bool is_ours = lane_id() == net.atlas.mate[net.rank];
    const u32 num_rows = chunk.rows_at(berth),
              count = is_ours ? rows_within(ours, share) : kMaxChunkTokens;
    const u64 given = chunk.landing(berth) + rows_offset(chunk, lane_id());
    const u64 outbox = chunk.landing(berth) + kRequestBytes, target = sums_from(chunk, node);
    const u64 sums = source == net.rank ? target : outbox;
    const u32 num_mates = net.fabric.num_mates;
    const auto* turns = at<signed char>(chunk.landing(berth) + chunk.manifest_bytes(node));
    for (u32 row = 0; row < num_rows; ++row) {
      const u32 index = bits_below(share.rows, row);
      const auto term = [&](int field) -> u64 {
        if (!(share.rows >> row & 1) || index >= count) return 0;
        return is_ours ? own_row(args, field, ours.first + share.first + index)
                       : given + chunk.offset_of(field, chunk.layout.tokens, index);
      };
      i32 turn = lane_id() < num_mates ? lane_id() : kNobody;
      if (args.is_by_slot && turn != kNobody) turn = __ldcg(turns + row * num_mates + turn);
      add_up(args, buffer, in_turn(term(kRows), turn), in_turn(term(kWeights), turn),
             {sums + chunk.offset_of(kRows, num_rows, row), {}},
             sums + chunk.offset_of(kWeights, num_rows, row));
    }
    net.post(source, target, outbox, chunk.offset_of(kNumFields, num_rows));
    net.release(source != net.rank && num_rows != 0);
    chunk.answer(berth);
    return true;
  }

  static __device__ bool finish(const Chunk& chunk, WarpBuffer& buffer) {
    const Net& net = chunk.net;
    const MoveArgs& args = chunk.args;
    const int num_nodes = net.fabric.num_nodes;
    if (!chunk.exists_for(net.rank)) return true;
    for (int node = lane_id(); node - lane_id() < num_nodes; node += 32) {
      const int gateway = node < num_nodes ? net.atlas.own_gateway[node] : kNobody;
      u64* answered = &net.control.answered[chunk.cell(min(node, num_nodes - 1))];
      if (!chunk.await(gateway, answered, chunk.flag())) return false;
    }
    const u32 num_tokens = min(chunk.layout.tokens, args.num_tokens - chunk.first_token());
    for (u32 token = 0; token < num_tokens; ++token) {
      const auto term = [&](int field, u32 turn) -> u64 {
        const u32 node =
            args.is_by_slot ? in_order(args, 1, chunk.first_token() + token, turn) : turn;
        const u32 tokens =
            node < num_nodes ? __ldcg(&net.control.chunk_tokens[chunk.cell(node)]) : 0;
        if (!(tokens >> token & 1)) return 0;
        return sums_from(chunk, node) +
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
            num_nodes, [&](u32 turn) { return term(kRows, turn); }, sum, args.field_bytes[kRows]);
        sum_many<Float32>(
            num_nodes, [&](u32 turn) { return term(kWeights, turn); }, {weights, {}},
            args.field_bytes[kWeights]);
      }
    }
    net.release(false);
    if (lane_id() == 0) store_release(&net.control.summed[chunk.slot], chunk.flag());
    return true;
  }
};

}  // namespace deep_ep_fast::fabric
