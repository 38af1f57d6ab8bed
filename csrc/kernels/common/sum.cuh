// A warp adds up rows, usually one named by each lane (0 for none), in their order: from zero, in
// float32, biases first, with one rounding at the end.
#pragma once

#include "copy.cuh"

namespace deep_ep_fast {

// An element type says how one 32-bit word becomes floats, and back.
struct Float32 {
  using Bits = u32;
  static constexpr int kPerWord = 1;
  static __device__ float widen(u32 word, int) { return __uint_as_float(word); }
  static __device__ u32 round(const float* sums) { return __float_as_uint(sums[0]); }
};

struct BFloat16 {
  using Bits = unsigned short;
  static constexpr int kPerWord = 2;
  static __device__ float widen(u32 word, int half) {
    return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  }
  static __device__ u32 round(const float* sums) { return round_to_bfloat_pair(sums[0], sums[1]); }
};

struct Float16 {
  using Bits = unsigned short;
  static constexpr int kPerWord = 2;
  static __device__ float widen(u32 word, int half) { return half_to_float(word >> 16 * half); }
  static __device__ u32 round(const float* sums) { return round_to_half_pair(sums[0], sums[1]); }
};

// Calls `use` with that element type.
template <class Use>
__device__ inline void with_element(ElementType type, Use use) {
  if (type == kBFloat16) return use(BFloat16{});
  type == kFloat16 ? use(Float16{}) : use(Float32{});
}

struct SumTarget {
  u64 result;
  u64 biases[2];                // 0 for none.
  Reuse reuse = Reuse::kNever;  // Of the result.

  __device__ SumTarget operator+(u64 bytes) const {
    return {result + bytes,
            {biases[0] != 0 ? biases[0] + bytes : 0, biases[1] != 0 ? biases[1] + bytes : 0},
            reuse};
  }
};

// One lane's running sum of a Unit: 16 bytes, or a single element.
template <class Element, class Unit>
class Accumulator {
 public:
  __device__ Accumulator(const SumTarget& target, u32 offset) {
    for (const u64 bias : target.biases) {
      if (bias != 0) add(__ldcs(at<Unit>(bias + offset)));
    }
  }

  __device__ void add(Unit unit) {
    add_each(unit, [](float value) { return value; });
  }

  __device__ void add(Unit unit, float weight) {
    add_each(unit, [=](float value) { return __fmul_rn(value, weight); });
  }

  __device__ Unit rounded() const {
    if constexpr (kWords == 4) {
      return make_uint4(word(0), word(1), word(2), word(3));
    } else {
      return word(0);
    }
  }

  __device__ void store(const SumTarget& target, u32 offset) const {
    Unit *const to = at<Unit>(target.result + offset), value = rounded();
    target.reuse == Reuse::kNever ? __stcs(to, value) : __stcg(to, value);
  }

 private:
  static constexpr int kWords = sizeof(Unit) == 16 ? 4 : 1;
  float sums_[kWords][Element::kPerWord] = {};

  __device__ u32 word(int index) const { return Element::round(sums_[index]); }

  template <class Term>
  __device__ void add_each(Unit unit, Term term) {
    const auto add_word = [&](int index, u32 bits) {
      for (int i = 0; i < Element::kPerWord; ++i) {
        sums_[index][i] = __fadd_rn(sums_[index][i], term(Element::widen(bits, i)));
      }
    };
    if constexpr (kWords == 4) {
      add_word(0, unit.x), add_word(1, unit.y), add_word(2, unit.z), add_word(3, unit.w);
    } else {
      add_word(0, unit);
    }
  }
};

// Rows that a peer may write again during this kernel bypass the L1 cache, and others are streamed.
template <bool kStreams, class Unit>
__device__ inline Unit load_row(const Unit* unit) {
  return kStreams ? __ldcs(unit) : __ldcg(unit);
}

struct WeightedRow {
  u64 row;
  float weight = 1;
};

// Any number of rows, with ordinary loads. `term_of(i)` gives row i, and 0 for none or past
// `count`. With kIsWeighted it gives a WeightedRow.
template <class Element, class Unit, bool kIsWeighted = false, bool kStreams = false, class TermOf>
__device__ inline void sum_units(u32 count, TermOf term_of, const SumTarget& target, u32 bytes) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (u32 base = 0; base < bytes; base += 32 * sizeof(Unit)) {
    // Lanes past the end repeat the last unit, since all must take part in the shuffles.
    const u32 wanted = base + lane_id() * sizeof(Unit);
    const u32 offset = min(wanted, bytes - u32{sizeof(Unit)});
    Accumulator<Element, Unit> sum(target, offset);
#pragma unroll 1
    for (u32 first = 0; first < count; first += 32) {
      const WeightedRow term{term_of(first + lane_id())};
#pragma unroll 1
      for (u32 left = ballot(term.row != 0); left != 0;) {
        // A missing term adds 0 * 0 in place of a branch. That changes no sum, since none is -0.
        Unit values[kInFlight] = {};
        float weights[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i, left &= left - 1) {
          const u64 row = from_lane(term.row, lowest_lane(left) & 31);
          if (kIsWeighted)
            weights[i] = from_lane(left != 0 ? term.weight : 0, lowest_lane(left) & 31);
          if (left != 0) values[i] = load_row<kStreams>(at<Unit>(row + offset));
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          kIsWeighted ? sum.add(values[i], weights[i]) : sum.add(values[i]);
        }
      }
    }
    if (wanted < bytes) sum.store(target, offset);
  }
}

template <class Element, class Unit>
__device__ inline void sum_plain(u64 source, const SumTarget& target, u32 bytes) {
  sum_units<Element, Unit>(32, [=](u32) { return source; }, target, bytes);
}

// The rows must be aligned if their size is: `row_bytes` if only a part is summed, or else `bytes`.
template <class Element, bool kIsWeighted = false, class TermOf>
__device__ inline void sum_many(u32 count, TermOf term_of, const SumTarget& target, u32 bytes,
                                u32 row_bytes = 0) {
  (bytes | row_bytes) % 16 == 0
      ? sum_units<Element, uint4, kIsWeighted>(count, term_of, target, bytes)
      : sum_units<Element, typename Element::Bits, kIsWeighted>(count, term_of, target, bytes);
}

// For at most kTerms aligned rows, of each of which a lane has kChunks loads in flight.
template <class Element, int kTerms, int kChunks, bool kStreams>
__device__ inline void sum_few(u64 source, const SumTarget& target, u32 bytes) {
  const u32 sources = ballot(source != 0);
  const int count = __popc(sources);
#pragma unroll 1
  for (u32 base = 0; base < bytes; base += kChunks * kChunkBytes) {
    const u32 first = base + lane_id() * sizeof(uint4);
    uint4 values[kTerms][kChunks] = {};  // Uninitialized, they would stay live across the loop.
    u32 left = sources;
#pragma unroll
    for (int i = 0; i < kTerms && i < count; ++i, left &= left - 1) {
      const uint4* from = at<uint4>(from_lane(source, lowest_lane(left)) + first);
#pragma unroll
      for (int j = 0; j < kChunks; ++j) {
        if (first + j * kChunkBytes >= bytes) continue;
        values[i][j] = load_row<kStreams>(from + 32 * j);
      }
    }
#pragma unroll
    for (int j = 0; j < kChunks && first + j * kChunkBytes < bytes; ++j) {
      Accumulator<Element, uint4> sum(target, first + j * kChunkBytes);
#pragma unroll
      for (int i = 0; i < kTerms && i < count; ++i) sum.add(values[i][j]);
      sum.store(target, first + j * kChunkBytes);
    }
  }
}

// Sums `count` pieces that lie `stride` apart in shared memory. A count known when compiling lets
// all loads be issued before the first add.
template <class Element, int kCount = 1>
__device__ inline void sum_pieces(const char* pieces, u32 stride, int count, u32 bytes,
                                  const SumTarget& target, u32 done) {
  constexpr int kLargestUnrolled = 8;
  if constexpr (kCount <= kLargestUnrolled) {
    if (count != kCount) {
      return sum_pieces<Element, kCount + 1>(pieces, stride, count, bytes, target, done);
    }
  }
#pragma unroll 1
  for (u32 offset = lane_id() * 16; offset < bytes; offset += 32 * 16) {
    Accumulator<Element, uint4> sum(target, done + offset);
    for (int i = 0; i < (kCount <= kLargestUnrolled ? kCount : count); ++i) {
      sum.add(*reinterpret_cast<const uint4*>(pieces + i * stride + offset));
    }
    sum.store(target, done + offset);
  }
}

// The caller is one of `num_blocks` that share the work. All ones is a NaN in every element type.
__device__ inline void poison_sums(u64 address, u64 bytes, u32 block = blockIdx.x,
                                   u32 num_blocks = gridDim.x) {
  fill<unsigned short>(address, bytes, 0xffff, block * blockDim.x + threadIdx.x,
                       num_blocks * blockDim.x);
}

// Puts rows in reduction order: each lane gets the row of `lane`, or 0 if that is negative.
__device__ inline u64 in_reduction_order(u64 row, i32 lane) {
  const u64 theirs = from_lane(row, lane & 31);
  return lane < 0 ? 0 : theirs;
}

// On return the sources have been read. kPulls says that they may lie across a link, whose latency
// only many loads in flight can hide.
template <class Element, bool kPulls = false>
__device__ inline void sum_rows(WarpBuffer& buffer, u64 source, Reuse reuse,
                                const SumTarget& target, u32 bytes) {
  const u64 bits = source | target.result | target.biases[0] | target.biases[1] | bytes;
  const u32 sources = ballot(source != 0);
  if (sources == 0 || !buffer.can_take(bits)) {
    if (common_alignment(bits) != 16) {
      return sum_plain<Element, typename Element::Bits>(source, target, bytes);
    }
    if (kPulls && __popc(sources) <= 2) return sum_few<Element, 2, 4, false>(source, target, bytes);
    if (kPulls && __popc(sources) <= 4) return sum_few<Element, 4, 2, false>(source, target, bytes);
    return sum_plain<Element, uint4>(source, target, bytes);
  }
  const int count = __popc(sources);
  const u32 share = buffer.bytes / count;
  const u32 stride = share >= 512 ? share / 512 * 512 : share / 16 * 16;  // Whole warp-wide loads.
  const u32 own_piece = shared_address(buffer.memory) + lanes_below(sources) * stride;
#pragma unroll 1
  for (u32 done = 0; done < bytes; done += stride) {
    const u32 piece = min(bytes - done, stride);
    fence_bulk_shared();  // Our reads of the last pieces come before the loads that replace them.
    if (lane_id() == 0) barrier_expect(buffer.barrier, piece * count);
    __syncwarp();
    if (source != 0) bulk_load(own_piece, source + done, piece, buffer.barrier, reuse);
    __syncwarp();
    buffer.await_loads();
    sum_pieces<Element>(buffer.memory, stride, count, piece, target, done);
    __syncwarp();
  }
}

// For a sum that a later one takes as a term. That one starts from zero too, so a sole row is only
// copied. `before_stores` and the pending stores are as in `copy_rows`.
template <class Element, class BeforeStores>
__device__ inline void sum_or_copy(WarpBuffer& buffer, u64 source, u64 target, u32 bytes,
                                   BeforeStores before_stores) {
  if (const u32 sources = ballot(source != 0); __popc(sources) == 1) {
    fence_bulk_shared();  // An earlier sum has read the buffer with ordinary loads.
    copy_rows(buffer, from_lane(source, lowest_lane(sources)), Reuse::kNever,
              lane_id() == 0 ? target : 0, bytes, before_stores);
    return;
  }
  before_stores();
  bulk_wait_read();  // An earlier copy may still be reading the buffer.
  __syncwarp();
  sum_rows<Element>(buffer, source, Reuse::kNever, {target, {}, Reuse::kLikely}, bytes);
}

}  // namespace deep_ep_fast
