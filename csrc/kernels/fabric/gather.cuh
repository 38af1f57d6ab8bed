// Combine between nodes. A source asks each node for a chunk. The ranks there give their rows to
// the gateway, which sums them and answers in one put. The source adds the nodes' sums.
//
// A landing slot holds the manifest, the sums, and then the rows of each mate.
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
    return kManifestBytes + (1 + mate) * chunk.layout.rows_bytes;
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
    chunk.send_to(node, chunk.manifest_bytes(node));
    return true;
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
      const SourceRows ours(net, args, source);
      const u32 count = ours.limit(share), first = ours.first + share.first;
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
    const SourceRows ours(net, args, source);
    const bool is_ours = lane_id() == net.atlas.mate[net.rank];
    const u32 num_rows = chunk.rows_at(berth),
              count = is_ours ? ours.limit(share) : kMaxChunkTokens;
    const u64 given = chunk.landing(berth) + rows_offset(chunk, lane_id());
    const u64 outbox = chunk.landing(berth) + kManifestBytes, target = sums_from(chunk, node);
    const u64 sums = source == net.rank ? target : outbox;
    for (u32 row = 0; row < num_rows; ++row) {
      const u32 index = bits_below(share.rows, row);
      const auto term = [&](int field) -> u64 {
        if (!(share.rows >> row & 1) || index >= count) return 0;
        return is_ours ? own_row(args, field, ours.first + share.first + index)
                       : given + chunk.offset_of(field, chunk.layout.tokens, index);
      };
      add_up(args, buffer, term(kRows), term(kWeights),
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
      const auto term = [&](int field, int node) -> u64 {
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
        add_many<Element>(num_nodes, kRows, term, sum, args.field_bytes[kRows]);
        add_many<Float32>(num_nodes, kWeights, term, {weights, {}}, args.field_bytes[kWeights]);
      }
    }
    net.release(false);
    if (lane_id() == 0) store_release(&net.control.summed[chunk.slot], chunk.flag());
    return true;
  }

  // For more nodes than a warp has lanes.
  template <class Type, class Term>
  static __device__ void add_many(int num_nodes, int field, Term term, const SumTarget& target,
                                  u32 bytes) {
    if (bytes % 16 == 0) return add_units<Type, uint4>(num_nodes, field, term, target, bytes);
    add_units<Type, typename Type::Bits>(num_nodes, field, term, target, bytes);
  }

  template <class Type, class Unit, class Term>
  static __device__ void add_units(int num_nodes, int field, Term term, const SumTarget& target,
                                   u32 bytes) {
#pragma unroll 1
    for (u32 base = 0; base < bytes; base += 32 * sizeof(Unit)) {
      // Lanes past the end repeat the last unit, since all must take part in the shuffles.
      const u32 wanted = base + lane_id() * sizeof(Unit),
                offset = min(wanted, bytes - u32{sizeof(Unit)});
      Accumulator<Type, Unit> sum(target, offset);
      for (int first = 0; first < num_nodes; first += 32) {
        const u64 row = term(field, first + lane_id());
        for (u32 left = ballot(row != 0); left != 0; left &= left - 1) {
          sum.add(__ldcg(at<Unit>(from_lane(row, lowest_lane(left)) + offset)));
        }
      }
      if (wanted < bytes) sum.store(target, offset);
    }
  }
};

}  // namespace deep_ep_fast::fabric
