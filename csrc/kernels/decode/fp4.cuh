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
    float amax = 0;
    for (const float value : channels.values) amax = max_or_nan(amax, fabsf(value));
    const float wanted = __fdiv_rn(__fmul_rn(global_scale_, amax), 6);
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

  // Mostly by multiply-adds, which have twice the rate of comparisons and selections.
  __device__ u32 pack(const Channels& channels, u32 first, float scale) const {
    // With a reciprocal of two terms, a quotient lies on a tie just if a division's would.
    const float high = __fdiv_rn(1, scale), low = __fmul_rn(__fmaf_rn(-high, scale, 1), high);
    constexpr float kWhole = 0x1p23f;  // Adding it rounds to a whole number, in the lowest bits.
    u32 word = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const float value = channels.values[first + i];
      const float size = __fmul_rn(fabsf(value), fabsf(global_scale_));
      const float quotient = __fmaf_rn(size, high, __fmul_rn(size, low));
      // The codes of 0 to 2, 2 to 4 and 4 to 6 lie on three lines, and the lowest one holds.
      const auto line = [&](float slope, float start) {
        return __float_as_uint(__fmaf_rn(quotient, slope, kWhole + start));
      };
      const u32 zero = __float_as_uint(kWhole);
      const u32 code = min(min(line(2, 0), line(1, 2)), min(line(0.5f, 4), zero + 7)) - zero;
      word = (word << 1 | __float_as_uint(value) >> 31) * 8 + code;
    }
    return word;
  }
};

}  // namespace deep_ep_fast
