// A warp casts 512 channels to FP8: 16 in each lane, so 8 lanes share a scale. spec/fp8.py in the
// reference defines the result.
#pragma once

#include "../../elastic.h"
#include "../common/sum.cuh"
#include "formats.cuh"

namespace deep_ep_fast {

constexpr u32 kLaneChannels = 16, kGroupLanes = 8;
static_assert(kChunkChannels == 32 * kLaneChannels);
constexpr float kLargestFp8 = 448.0f;

struct Channels {
  float values[kLaneChannels];

  // From 32 bytes of BF16 or FP16.
  __device__ Channels(const uint4 (&loaded)[2], ElementType element) {
    const u32 words[] = {loaded[0].x, loaded[0].y, loaded[0].z, loaded[0].w,
                         loaded[1].x, loaded[1].y, loaded[1].z, loaded[1].w};
    if (element == kBFloat16) {
      for (u32 i = 0; i < kLaneChannels; ++i) values[i] = BFloat16::widen(words[i / 2], i % 2);
    } else {
      for (u32 i = 0; i < kLaneChannels; ++i) values[i] = Float16::widen(words[i / 2], i % 2);
    }
  }

  // From a row of any type and alignment. Channels past its end are zero.
  __device__ Channels(u64 row, u32 first, u32 hidden, ElementType element) {
#pragma unroll
    for (u32 i = 0; i < kLaneChannels; ++i) {
      values[i] = 0;
      if (first + i >= hidden) continue;
      if (element == kFloat32) {
        values[i] = at<float>(row)[first + i];
      } else {
        const u32 bits = at<unsigned short>(row)[first + i];
        values[i] = element == kBFloat16 ? BFloat16::widen(bits, 0) : Float16::widen(bits, 0);
      }
    }
  }
};

// What round_to_e4m3_pair does to one value, for GPUs without that instruction.
__device__ inline u32 round_to_e4m3(float value) {
  if (value != value) return 0x7f;
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  const float size = fminf(fabsf(value), kLargestFp8);
  if (size < 0x1p-6f) return sign | __float2uint_rn(size * 0x1p9f);  // Denormal.
  const u32 bits = __float_as_uint(size);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}

struct CastChannels {
  uint4 data;
  float scale;

  template <bool kInSoftware>
  static __device__ CastChannels of(const Channels& channels, Cast cast) {
    float amax = 1e-4f;  // fmaxf ignores NaN.
    for (const float value : channels.values) amax = fmaxf(amax, fabsf(value));
    for (u32 distance = 1; distance < kGroupLanes; distance *= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    float scale = __fmul_rn(amax, 1 / kLargestFp8);
    if (cast != kFp8) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    // Multiplying by the reciprocal of a power of two is the same as dividing by it.
    const float factor = __fdiv_rn(cast == kFp8 ? kLargestFp8 : 1, cast == kFp8 ? amax : scale);
    const auto pair = [&](int first) {
      const float low = __fmul_rn(channels.values[first], factor);
      const float high = __fmul_rn(channels.values[first + 1], factor);
      return kInSoftware ? round_to_e4m3(low) | round_to_e4m3(high) << 8
                         : round_to_e4m3_pair(low, high);
    };
    const auto word = [&](int index) { return pair(4 * index) | pair(4 * index + 2) << 16; };
    return {make_uint4(word(0), word(1), word(2), word(3)), scale};
  }

  __device__ void store(u32 hidden, Cast cast, const LaneRows& rows, u32 chunk) const {
    const u32 channel = chunk * kChunkChannels + lane_id() * kLaneChannels;
    const u32 group = lane_id() / kGroupLanes;
    bool has_scale = channel < hidden && lane_id() % kGroupLanes == 0;
    u32 word = __float_as_uint(scale), index = chunk * (32 / kGroupLanes) + group;
    if (cast == kFp8Ue8m0) {  // A chunk's four exponents make one word.
      word = __reduce_or_sync(kAllLanes, has_scale ? word >> 23 << 8 * group : 0);
      index = chunk, has_scale = lane_id() == 0;
    }
    const u32 scale_offset = scales_offset(hidden) + 4 * index;
    rows.for_each([&](u64 row) {
      if (channel < hidden) __stcg(at<uint4>(row + channel), data);
      if (has_scale) __stcg(at<u32>(row + scale_offset), word);
    });
  }
};

struct Fp8Codec {
  const ExchangeArgs& args;

  template <bool kInSoftware>
  __device__ void send(const Channels& channels, const LaneRows& rows, u32 chunk) const {
    CastChannels::of<kInSoftware>(channels, args.cast).store(args.hidden, args.cast, rows, chunk);
  }
};

}  // namespace deep_ep_fast
