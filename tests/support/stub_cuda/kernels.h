// CUDA's keywords and intrinsics, so that a C++ compiler takes the kernels. warps.cpp runs them.
#pragma once

#include <math.h>
#include <string.h>
#include <time.h>

#include <type_traits>
#include <vector>

#include "warps.h"

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __noinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define __shared__ thread_local  // A block's fibers are all on one thread.

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};
#define make_uint4(...) (uint4{__VA_ARGS__})
#define make_ulonglong2(...) (ulonglong2{__VA_ARGS__})

namespace stub {

template <class To, class From>
To bits_as(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T, class Fold>
auto fold_lanes(T value, Fold fold) {
  const std::uint64_t* values = exchange(bits_as<std::uint64_t>(value));
  auto result = fold(decltype(fold({}, T{}, 0)){}, bits_as<T>(values[0]), 0);
  for (int lane = 1; lane < 32; ++lane) result = fold(result, bits_as<T>(values[lane]), lane);
  return result;
}

template <class T, class Change>
T update(T* word, Change change) {
  T old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(word, &old, T(change(old)), false, __ATOMIC_SEQ_CST,
                                      __ATOMIC_RELAXED)) {
  }
  return old;
}

}  // namespace stub

// As CUDA's overloads do, these make a mixed pair unsigned.
template <class A, class B, class T = decltype(A{} + B{})>
T min(A a, B b) {
  return T(a) < T(b) ? a : b;
}
template <class A, class B, class T = decltype(A{} + B{})>
T max(A a, B b) {
  return T(a) < T(b) ? b : a;
}

#define __builtin_assume(fact)
#define __popc(bits) __builtin_popcount(bits)
#define __ffs(bits) __builtin_ffs(bits)
#define __ffsll(bits) __builtin_ffsll(bits)
#define __float_as_uint(value) stub::bits_as<unsigned, float>(value)
#define __uint_as_float(bits) stub::bits_as<float, unsigned>(bits)
#define __float2uint_rn(value) unsigned(rintf(value))
#define __fadd_rn(a, b) (float(a) + float(b))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __fmaf_rn fmaf
#define __fdiv_rn(a, b) (float(a) / float(b))
#define __ldg(...) (*(__VA_ARGS__))
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs __stcg
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __nanosleep(ns) stub::yield()
#define __syncwarp() void(stub::exchange(0))
#define __syncthreads() void(stub::vote(false))
#define __syncthreads_or(value) stub::vote(value)
#define __syncthreads_and(value) (!stub::vote(!(value)))

template <class T, class Value>
void __stcg(T* address, Value value) {
  *address = value;
}

inline int __clz(unsigned bits) { return bits == 0 ? 32 : __builtin_clz(bits); }

inline unsigned __fns(unsigned bits, unsigned, int nth) {
  while (--nth > 0) bits &= bits - 1;
  return __ffs(bits) - 1;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return stub::bits_as<T>(stub::exchange(stub::bits_as<std::uint64_t>(value))[lane & 31]);
}
template <class T>
T __shfl_up_sync(unsigned, T value, unsigned distance) {
  return __shfl_sync(0, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}
template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned bits) {
  return __shfl_sync(0, value, threadIdx.x ^ bits);
}

#define ACROSS_LANES(name, Result, folded)                                                       \
  template <class T>                                                                             \
  Result name(unsigned, T own) {                                                                 \
    return stub::fold_lanes(own, [=](Result all, T one, int lane) -> Result { return folded; }); \
  }
ACROSS_LANES(__ballot_sync, unsigned, all | unsigned(one) << lane)
ACROSS_LANES(__any_sync, bool, all || one)
ACROSS_LANES(__match_any_sync, unsigned, all | unsigned(one == own) << lane)
ACROSS_LANES(__reduce_or_sync, T, all | one)
ACROSS_LANES(__reduce_add_sync, T, all + one)
ACROSS_LANES(__reduce_min_sync, T, lane == 0 ? one : min(all, one))
ACROSS_LANES(__reduce_max_sync, T, lane == 0 ? one : max(all, one))

#define ATOMIC(name, changed)                                  \
  template <class T>                                           \
  T name(T* word, std::common_type_t<T> value) {               \
    return stub::update(word, [=](T old) { return changed; }); \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicExch, value)

template <class T>
T atomicCAS(T* word, std::common_type_t<T> expected, std::common_type_t<T> value) {
  const T found = stub::update(word, [=](T old) { return old == expected ? value : old; });
  if (found != expected) stub::yield();  // The caller may be spinning on it.
  return found;
}

#define atomicAdd_system atomicAdd
#define atomicOr_system atomicOr
#define atomicMax_system atomicMax
#define atomicExch_system atomicExch
#define atomicCAS_system atomicCAS
