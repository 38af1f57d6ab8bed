// Takes the place of csrc/kernels/common/ptx.cuh on a CPU. Bulk copies happen as late as they may.
#pragma once

#include "warp.cuh"

namespace deep_ep_fast {

constexpr bool kHasBulkCopy = true, kHasFp8 = false;
constexpr u32 kLineBytes = 128;
enum class Reuse { kNever, kLikely };

inline u64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

template <class T>
T load_acquire(const T* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
template <class T>
T load_relaxed(const T* word) {
  return *static_cast<const volatile T*>(word);
}
template <class T>
void store_relaxed(T* word, T value) {
  *static_cast<volatile T*>(word) = value;
}
inline void store_release(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }
inline void add_relaxed(u32* counter, u32 amount) { atomicAdd(counter, amount); }
inline void add_relaxed(u64* counter, u64 amount) { atomicAdd(counter, amount); }
inline u32 draw_ticket(u32* counter) { return atomicAdd(counter, 1); }
inline void fence_system() { __threadfence(); }
inline void fence_sequential() { __threadfence(); }
inline void fence_gpu() {}
inline void fence_block() {}
inline void fence_bulk_global() {}
inline void fence_bulk_shared() {}
inline u64 opaque(u64 address) { return address; }
inline void await_earlier_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_to_l2(u64) {}

// ---- Conversions. As on a GPU, every NaN becomes 0x7fff.

inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

inline float half_to_float(unsigned short bits) {
  const u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction != 0 ? NAN : INFINITY)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(1024 + fraction, int(exponent) - 25);
  return bits >> 15 ? -size : size;
}

inline u32 round_to_half(float value) {
  if (value != value) return 0x7fff;
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000, bits = __float_as_uint(fabsf(value));
  if (fabsf(value) < 0x1p-14f) return sign | __float2uint_rn(fabsf(value) * 0x1p24f);
  return sign | min(((bits + 0xfff + (bits >> 13 & 1)) >> 13) - ((127 - 15) << 10), 0x7c00u);
}

inline u32 round_to_bfloat(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 round_to_half_pair(float low, float high) {
  return round_to_half(low) | round_to_half(high) << 16;
}
inline u32 round_to_bfloat_pair(float low, float high) {
  return round_to_bfloat(low) | round_to_bfloat(high) << 16;
}
inline u32 round_to_e4m3_pair(float, float) { __builtin_trap(); }

// ---- Bulk copies

struct BulkCopy {
  void *target, *source;
  u32 bytes;
};
struct BulkCopies : std::vector<BulkCopy> {
  void add(void* target, void* source, u32 bytes) {
    if ((u64(target) | u64(source) | bytes) % 16 != 0 || bytes == 0) __builtin_trap();
    push_back({target, source, bytes});
  }
  void finish() {
    for (const BulkCopy& copy : *this) memcpy(copy.target, copy.source, copy.bytes);
    clear();
  }
};
inline BulkCopies bulk_loads[32], bulk_stores[1024];  // By warp, and by thread.
inline i64 expected_bytes[32];

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory;
}
inline void barrier_init(u32) {}
inline void barrier_expect(u32, u32 bytes) { expected_bytes[threadIdx.x / 32] += bytes; }
inline bool barrier_has_passed(u32, u32) {
  __syncwarp();  // The lanes that have issued the loads may come later.
  if (expected_bytes[threadIdx.x / 32] != 0) __builtin_trap();
  bulk_loads[threadIdx.x / 32].finish();
  __syncwarp();
  return true;
}
inline void bulk_load(u32 buffer, u64 source, u32 bytes, u32, Reuse) {
  memset(shared_memory + buffer, 0x5a, bytes);
  expected_bytes[threadIdx.x / 32] -= bytes;
  bulk_loads[threadIdx.x / 32].add(shared_memory + buffer, at<void>(source), bytes);
}
inline void bulk_store(u64 target, u32 buffer, u32 bytes) {
  bulk_stores[threadIdx.x].add(at<void>(target), shared_memory + buffer, bytes);
}
inline void bulk_commit() {}
inline void bulk_wait_read() { bulk_stores[threadIdx.x].finish(); }
inline void bulk_wait_written() { bulk_wait_read(); }

}  // namespace deep_ep_fast
