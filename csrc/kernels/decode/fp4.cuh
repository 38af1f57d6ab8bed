// A warp casts 512 channels to NVFP4. Each lane has 16, which share a scale. spec/fp4.py in the
// reference defines the result. No FP4 instruction is used, so all GPUs run the same code.
#pragma once

#include "fp8.cuh"

namespace deep_ep_fast {

constexpr u32 kTileRows = 128;

// In words, and without the 128 for each word of scales before the one that is wanted.
__device__ inline u32 swizzled_place(const ElasticArgs& args, u32 expert, u32 row, u32 capacity) {
  const u32 tile = expert * ((capacity + kTileRows - 1) / kTileRows) + row / kTileRows;
  return tile * kTileRows * args.num_scales + row % 32 * 4 + row % kTileRows / 32;
}

class Fp4Codec {
 public:
  __device__ explicit Fp4Codec(const ExchangeArgs& args)
      : args_(args), global_scale_(*at<float>(args.fp4.given_scales)) {}

  template <bool kInSoftware>
  __device__ void send(const Channels& channels, const LaneRows& rows, u32 chunk) const {
    u32 amax = 0;  // As integers, among which a NaN is the largest.
    for (const float value : channels.values) amax = max(amax, __float_as_uint(fabsf(value)));
    const float wanted = __fdiv_rn(__fmul_rn(global_scale_, __uint_as_float(amax)), 6);
    const u32 code = kInSoftware ? round_to_e4m3(wanted) : round_to_e4m3_pair(wanted, 0);
    // An FP8 value's bits are the upper ones of an FP16 value that is 256 times smaller.
    const float scale = __fmul_rn(half_to_float((code & 0x7f) << 7), 256);
    uint2 data{};
    if (scale != 0 && code != 0x7f) data = {pack(channels, 0, scale), pack(channels, 8, scale)};

    const u32 group = 32 * chunk + lane_id();
    const bool has_data = group * kLaneChannels < args_.hidden;
    rows.for_each([&](u64 row) {
      if (has_data) __stcg(at<uint2>(row) + group, data);
      if (group >= 4 * args_.local.num_scales) return;
      at<u8>(row + scales_offset(args_.local.row_bytes))[group] = has_data ? code : 0;
    });
  }

 private:
  const ExchangeArgs& args_;
  const float global_scale_;

  // A midpoint between two FP4 values times the scale is exact, so comparing with it gives what
  // rounding the quotient would. One less than its bits makes a tie go up.
  __device__ u32 pack(const Channels& channels, u32 first, float scale) const {
    const auto bound = [&](float midpoint, bool tie_goes_up) {
      return __float_as_uint(__fmul_rn(midpoint, scale)) - tie_goes_up;
    };
    const u32 bounds[] = {bound(0.25f, false), bound(0.75f, true), bound(1.25f, false),
                          bound(1.75f, true),  bound(2.5f, false), bound(3.5f, true),
                          bound(5.0f, false)};
    u32 word = 0;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const float value = channels.values[first + i];
      const u32 size = __float_as_uint(__fmul_rn(fabsf(value), fabsf(global_scale_)));
      const bool four = size > bounds[3], two = size > (four ? bounds[5] : bounds[1]);
      const u32 last = two ? (four ? bounds[6] : bounds[2]) : (four ? bounds[4] : bounds[0]);
      word |= (__float_as_uint(value) >> 31 << 3 | four << 2 | two << 1 | (size > last)) << 4 * i;
    }
    return word;
  }
};

}  // namespace deep_ep_fast
