// Low-latency dispatch. exchange.cuh has the signals and the waits around it.
//
// A sender casts each token once, and writes it once into the receive slot of each of its ranks.
// One block also writes the counts and the routes there. Once all ranks have sent, the receiver
// copies each token from its receive slot to a result row for each of its experts.
#pragma once

#include "exchange.cuh"
#include "fp8.cuh"
#include "routes.cuh"
#include "targets.cuh"

namespace deep_ep_fast {

// While sending: 1 + tile_words words for each expert, for `send_routes`. While receiving: each
// source's first row for each local expert.
__device__ inline u32* expert_words() { return reinterpret_cast<u32*>(shared_memory); }

class Dispatch {
 public:
  static __device__ i32 planned_routes(const Node&, const ExchangeArgs&) { return 0; }

  static __device__ u32 num_shares(const Node&, const ExchangeArgs& args, i32) {
    return shares_for(args.work.num_items);
  }

  static __device__ void prefetch(const Node&, const ExchangeArgs& args) {
    prefetch_tokens(args, token_bytes(args.shape));
  }

  static __device__ void describe(const CallContext& context, i32) {
    send_routes(context, expert_words());
  }

  static __device__ void send(const CallContext& context, i32, Worker worker) {
    const ExchangeShape& shape = context.shape;
    const ExchangeWork& work = context.args.work;
#pragma unroll 1
    for (u32 item = worker.index; item < work.num_items; item += worker.count) {
      const u32 piece = work.items.quotient(item), token = work.items.remainder(item);
      if (shape.cast == kNoCast) {
        send_part(context, token, piece);
      } else if (shape.element != kFloat32 && shape.hidden % 8 == 0) {
        send_cast(context, token, piece * work.run);
      } else {
        send_cast_unaligned(context.node, context.args, context.state, token, piece * work.run);
      }
    }
  }

  // The counts may be garbage until the headers are validated, so no address depends on them here.
  static __device__ void prepare(const CallContext& context) {
    add_up_counts(context, 0, expert_words());
  }

  static __device__ void receive(const CallContext& context, i32 num_routes) {
    const ExchangeShape& shape = context.shape;
    const ExchangeWork& work = context.args.work;
    const u32 rank = context.node.rank;
    u64 staged = 0;
    u32 expert = 0, place = 0, part = 0;
    const auto look_up = [&](u32 source, u32 index, u32 which) {
      const Route route = routes_from(context, source, rank)[index];
      const u32 token = work.topk.quotient(route.slot);
      staged = context.staged_row(source, rank, token), part = which;
      expert = work.max_tokens.quotient(route.row);
      place = expert_words()[source * shape.experts_per_rank + expert] +
              work.max_tokens.remainder(route.row);
      if (part != 0) return;
      const u32 row = expert * context.rows_per_expert() + place;
      context.in_plan<Route>(shape.plan.routes)[u64{source} * context.max_slots() + index] = {
          route.slot, row};
      context.in_plan<u32>(shape.plan.source_tokens)[row] = token;
      if (source == rank) context.in_plan<u32>(shape.plan.own_rows)[route.slot] = row;
    };
    const auto move = [&](int lane) {
      deliver(context, from_lane(staged, lane), from_lane(expert, lane), from_lane(place, lane),
              from_lane(part, lane));
    };
    for_each_part(context, max(num_routes, 0), Worker(blockIdx.x, gridDim.x), look_up, move);
    if (blockIdx.x == gridDim.x - 1) write_counts(context, num_routes, true);
  }

  static __device__ void poison(const CallContext& context) {
    if (blockIdx.x == gridDim.x - 1) write_counts(context, 0, false);
  }

 private:
  static __device__ u64 token_bytes(const ExchangeShape& shape) {
    return shape.hidden * (shape.element == kFloat32 ? 4 : 2);
  }

  static __device__ u32 end_channel(const ExchangeArgs& args, u32 first_chunk) {
    return min((first_chunk + args.work.run) * kChunkChannels, args.shape.hidden);
  }

  static __device__ void send_cast(const CallContext& context, u32 token, u32 first_chunk) {
    const ExchangeShape& shape = context.shape;
    const u32 end = end_channel(context.args, first_chunk);
    const u32 first = first_chunk * kChunkChannels + lane_id() * kLaneChannels;
    const u64 source = context.args.x + 2 * (u64{token} * shape.hidden + first);
    uint4 loaded[kChunksInFlight][2] = {};
#pragma unroll
    for (u32 i = 0; i < 2 * kChunksInFlight; ++i) {
      const u32 ahead = i / 2 * kChunkChannels + i % 2 * 8;
      if (first + ahead < end) loaded[i / 2][i % 2] = __ldcs(at<uint4>(source + 2 * ahead));
    }
    const Targets targets(context, token, first_chunk == 0);
    // Shifting the registers, in place of unrolling, keeps the code short.
#pragma unroll 1
    for (u32 chunk = first_chunk; chunk * kChunkChannels < end; ++chunk) {
      const Channels channels(loaded[0], shape.element);
      CastChannels::of<!kHasFp8>(channels, shape.cast).store(shape, targets, chunk);
#pragma unroll
      for (u32 i = 0; i + 1 < kChunksInFlight; ++i) {
        loaded[i][0] = loaded[i + 1][0], loaded[i][1] = loaded[i + 1][1];
      }
    }
  }

  // It casts in software on any GPU, so that tests on any GPU cover what sm_80 runs.
  static __device__ __noinline__ void send_cast_unaligned(const Node& node,
                                                          const ExchangeArgs& args, CallState state,
                                                          u32 token, u32 first_chunk) {
    const ExchangeShape& shape = args.shape;
    const Targets targets(CallContext(node, args, state, nullptr), token, first_chunk == 0);
    const u64 row = args.x + token * token_bytes(shape);
#pragma unroll 1
    for (u32 chunk = first_chunk; chunk * kChunkChannels < end_channel(args, first_chunk);
         ++chunk) {
      const u32 first = chunk * kChunkChannels + lane_id() * kLaneChannels;
      const Channels channels(row, first, shape.hidden, shape.element);
      CastChannels::of<true>(channels, shape.cast).store(shape, targets, chunk);
    }
  }

  // One part of a row, with its scales, of which there are at most 32.
  static __device__ void deliver(const CallContext& context, u64 staged, u32 expert, u32 place,
                                 u32 part) {
    const ExchangeShape& shape = context.shape;
    const u32 begin = part * context.args.work.part_bytes, bytes = part_length(context.args, part);
    const u32 log2_word_channels = shape.cast == kFp8Ue8m0 ? 9 : 7;
    const u32 index = (begin >> log2_word_channels) + lane_id();
    const bool has_scale = shape.cast != kNoCast && u32(lane_id()) << log2_word_channels < bytes;
    const u32 word = has_scale ? __ldcg(at<u32>(staged + scales_offset(shape)) + index) : 0;
    const u64 target = context.args.result +
                       u64{expert * context.rows_per_expert() + place} * shape.row_bytes + begin;
    if (shape.row_bytes % 16 == 0) {
      AlignedPart(staged + begin, bytes).store(target, Reuse::kNever);
    } else {
      copy_unaligned(staged + begin, lane_id() == 0 ? target : 0, bytes);
    }
    if (!has_scale) return;
    const u64 column = u64{expert} * shape.scale_words + index;
    at<u32>(context.args.scales)[column * context.rows_per_expert() + place] = word;
  }

  static __device__ void write_counts(const CallContext& context, i32 num_routes,
                                      bool has_arrived) {
    const ExchangeShape& shape = context.shape;
    const u32 num_local = shape.experts_per_rank, num_ranks = context.node.num_ranks;
    const auto first_row = [&](u32 source, u32 expert) -> u64 {
      return has_arrived ? expert_words()[source * num_local + expert] : 0;
    };
    const u32 thread = thread_from_back();
#pragma unroll 1
    for (u32 i = thread; i < context.num_experts(); i += kExchangeThreads) {
      const u32 expert = context.args.work.num_ranks.quotient(i), source = i - expert * num_ranks;
      const u64 first = first_row(source, expert), end = first_row(source + 1, expert);
      context.in_plan<u64>(shape.plan.ranges)[i] = first << 32 | (end - first);
      if (source + 1 != num_ranks) continue;
      at<u32>(context.args.counts)[expert] = end;
      add_to(context.args.received, expert, end);
    }
    if (thread < 32 && is_peer_lane(context.node))
      context.in_plan<i32>(shape.plan.num_routes)[lane_id()] = num_routes;
    if (thread == 0)
      *context.in_plan<u64>(shape.plan.plan_id) = has_arrived ? plan_id_of(context) : 0;
  }
};

}  // namespace deep_ep_fast
