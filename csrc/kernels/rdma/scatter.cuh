// Dispatch between nodes. A chunk crosses once to each node, in one put, and each rank there takes
// its own rows from the gateway's receive buffer.
//
//   Stage  Who        Waits for                      Does, and then signals
//   pack   source     the ring slot's `chunk_done`   packs and puts the chunk; `chunk_arrived`
//   relay  gateway    `chunk_arrived`                writes each rank's notice; its flag
//   take   each rank  its notice                     copies its rows; `served`
//   free   gateway    all `served` flags             nothing; `chunk_done`
//
// So `chunk_done` frees both the gateway's ring slot and the source's send buffer.
#pragma once

#include "move.cuh"

namespace deep_ep_fast {

struct Scatter {
  enum Stage { kPack, kRelay, kTake, kFree, kStages };

  static __device__ u32 items(const Node& node, int stage) {
    if (stage == kPack) return node.num_nodes;
    return stage == kTake ? node.num_ranks : node.num_channels;
  }

  // Each rank begins with another peer, so that they do not all use the same one at once.
  static __device__ bool run(const Chunk& chunk, int stage, int link, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    if (stage == kPack) {
      return pack(chunk, (topology_of(node).node[node.rank] + 1 + link) % node.num_nodes, buffer);
    }
    if (stage == kTake) return take(chunk, (node.rank + link) % node.num_ranks, buffer);
    return stage == kRelay ? chunk.relay(link) : free(chunk, link);
  }

 private:
  static __device__ bool pack(const Chunk& chunk, int node_idx, WarpBuffer& buffer) {
    const Node& node = chunk.node;
    const MoveArgs& args = chunk.args;
    if (!chunk.exists_for(node.rank)) return true;
    // `chunk_done` also shows that the last put from this send buffer has read its source.
    if (!chunk.await_slot(topology_of(node).own_gateway[node_idx],
                          &flags_of(node).chunk_done[chunk.cell(node_idx)])) {
      return false;
    }
    const u64 message = chunk.message_for(node_idx), rows = message + kManifestBytes;
    const u32 tokens = chunk.write_manifest(node_idx, message), num_rows = __popc(tokens);
    // Consecutive tokens are copied together.
    for (u32 left = tokens, row = 0; left != 0;) {
      const u32 first = lowest_lane(left), length = __ffsll(~(u64{left} >> first)) - 1;
      const auto source = [&](int field) {
        return args.tokens[field] + u64{chunk.first_token() + first} * args.field_bytes[field];
      };
      copy_to(buffer, source(kRows), Reuse::kLikely, rows + chunk.offset_of(kRows, num_rows, row),
              length * args.field_bytes[kRows]);
#pragma unroll 1
      for (int field = kScales; field < kNumFields; ++field) {
        copy_small(source(field), rows + chunk.offset_of(field, num_rows, row),
                   length * args.field_bytes[field]);
      }
      row += length, left &= ~u32((1ull << (first + length)) - 1);
    }
    await_stores();
    chunk.send_to(node_idx, num_rows == 0 ? chunk.manifest_bytes(node_idx)
                                          : kManifestBytes + chunk.offset_of(kNumFields, num_rows));
    return true;
  }

  static __device__ bool take(const Chunk& chunk, int source, WarpBuffer& buffer) {
    const MoveArgs& args = chunk.args;
    if (!chunk.exists_for(source)) return true;
    Share share;
    u32 num_rows;
    if (!chunk.await_notice(source, share, num_rows)) return false;
    const RowRange ours(chunk.node, args.rank_prefix, source);
    const u32 count = rows_within(ours, share);
    const u64 rows = chunk.recv_buffer_of(source) + kManifestBytes;
    const auto from = [&](int field, u32 row) {
      return rows + chunk.offset_of(field, num_rows, row);
    };
    const auto to = [&](int field, u32 index) {
      return args.rows[field] + u64{ours.first + share.first + index} * args.field_bytes[field];
    };
    for (u32 index = 0, left = share.rows; index < count; ++index, left &= left - 1) {
      const u32 row = lowest_lane(left);
      copy_to(buffer, from(kRows, row), Reuse::kLikely, to(kRows, index), args.field_bytes[kRows]);
      copy_small(from(kScales, row), to(kScales, index), args.field_bytes[kScales]);
    }

    // This rank gets local ids and the weights for its own experts, and -1 and 0 for the others.
    const bool has_ids = args.field_bytes[kIds] != 0, has_weights = args.field_bytes[kWeights] != 0;
    const bool is_wide = args.field_bytes[kIds] == args.topk * sizeof(i64);
    for (u32 i = lane_id(); (has_ids || has_weights) && i < count * args.topk; i += 32) {
      const u32 index = i / args.topk, slot = i % args.topk, row = __fns(share.rows, 0, index + 1);
      bool is_ours = true;
      if (has_ids) {
        const i32 expert = __ldcg(at<i32>(from(kIds, row)) + (is_wide ? 2 * slot : slot));
        const i32 local = expert - chunk.node.rank * args.experts_per_rank;
        is_ours = local >= 0 && local < args.experts_per_rank;
        if (is_wide) at<i64>(to(kIds, index))[slot] = is_ours ? local : -1;
        if (!is_wide) at<i32>(to(kIds, index))[slot] = is_ours ? local : -1;
      }
      if (!has_weights) continue;
      at<u32>(to(kWeights, index))[slot] =
          is_ours ? __ldcg(at<u32>(from(kWeights, row)) + slot) : 0;
    }
    chunk.signal_served(source);
    return true;
  }

  // The flag's next value cannot overtake this one: the source sends the ring slot's next chunk
  // only after it has seen it. If there is no such chunk, the next handshake frees the slot.
  static __device__ bool free(const Chunk& chunk, int channel) {
    const int source = topology_of(chunk.node).channel_sources[channel];
    if (!chunk.exists_for(source, chunk.layout.slots)) return true;
    if (!chunk.await_nvl_peers(channel)) return false;
    chunk.signal(source, chunk.done_flag());
    return true;
  }
};

}  // namespace deep_ep_fast
