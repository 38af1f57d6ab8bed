// Every piece of inline PTX. tests/support/stub_cuda/ has the same functions for a CPU.
#pragma once

#include "warp.cuh"

namespace deep_ep_fast {

constexpr bool kHasBulkCopy = __CUDA_ARCH__ >= 900;

__device__ inline u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// ---- Flags. All at system scope, since the other side may be another GPU or the host.

__device__ inline u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline u64 load_acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void store_release(u64* flag, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ inline void add_relaxed(u32* counter, u32 amount) {
  asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline void add_relaxed(u64* counter, u64 amount) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
}

template <class T>
__device__ inline T load_relaxed(const T* word) {
  return *static_cast<const volatile T*>(word);
}

template <class T>
__device__ inline void store_relaxed(T* word, T value) {
  *static_cast<volatile T*>(word) = value;
}

__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// If two threads each store, call this, and then load, at least one sees the other's store.
__device__ inline void fence_sequential() { asm volatile("fence.sc.sys;" ::: "memory"); }
__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ inline void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }

// Not atomicAdd: the compiler would aggregate that across the warp and wait for its result at once,
// and tickets are drawn early precisely so that nobody waits for them.
__device__ inline u32 draw_ticket(u32* counter) {
  u32 ticket;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;"
               : "=r"(ticket)
               : "l"(counter)
               : "memory");
  return ticket;
}

// ---- Programmatic dependent launch: from sm_90 on, a kernel may overlap the previous one's end.

// Nothing that the earlier kernel touches may be read or written before this.
__device__ inline void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Hides how an address was computed, so that accesses near it use it with an immediate offset. The
// compiler would otherwise compute each address apart.
__device__ inline u64 opaque(u64 address) {
  asm("" : "+l"(address));
  return address;
}

// ---- Cache lines.

constexpr u32 kLineBytes = 128;

__device__ inline void prefetch_to_l2(u64 address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Conversions, none of which flushes denormals.

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u32 round_to_half_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 round_to_bfloat_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

constexpr bool kHasFp8 = __CUDA_ARCH__ >= 890;

// Saturates, and makes 0x7f of any NaN.
__device__ inline u32 round_to_e4m3_pair(float low, float high) {
  unsigned short pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// ---- Bulk copies (TMA). Before sm_90 these are empty, and no caller reaches them.

#if __CUDA_ARCH__ >= 900
#define BULK_ASM(...) asm volatile(__VA_ARGS__)
#else
#define BULK_ASM(...)
#endif

// Older compilers know only the cluster form, which on sm_120 becomes a slow system call.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

// Whether the L2 cache should keep the lines that a copy reads. Rings should stay in it.
enum class Reuse { kNever, kLikely };

__device__ inline u64 cache_policy(Reuse reuse) {
  u64 policy = 0;
  if (reuse == Reuse::kNever) {
    BULK_ASM("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    BULK_ASM("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Bulk copies use the async proxy, and loads and stores the generic one. Flags and barriers do not
// order the two, so one of these fences is needed wherever data passes between them.
__device__ inline void fence_bulk_global() { BULK_ASM("fence.proxy.async.global;" :: : "memory"); }
__device__ inline void fence_bulk_shared() {
  BULK_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

__device__ inline void barrier_init(u32 barrier) {
  BULK_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  fence_bulk_shared();
}

__device__ inline void barrier_expect(u32 barrier, u32 bytes) {
  BULK_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
           "r"(bytes) : "memory");
}

__device__ inline bool barrier_has_passed(u32 barrier, u32 parity) {
  u32 passed = 1;
  BULK_ASM(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
      "}" : "=r"(passed) : "r"(barrier),
      "r"(parity) : "memory");
  return passed;
}

__device__ inline void bulk_load(u32 buffer, u64 source, u32 bytes, u32 barrier, Reuse reuse) {
  BULK_ASM("cp.async.bulk." OWN_SHARED
           ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
           " [%0], [%1], %2, [%3], %4;" ::"r"(buffer),
           "l"(source), "r"(bytes), "r"(barrier), "l"(cache_policy(reuse)) : "memory");
}

__device__ inline void bulk_store(u64 target, u32 buffer, u32 bytes) {
  BULK_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(buffer),
           "r"(bytes) : "memory");
}

__device__ inline void bulk_commit() { BULK_ASM("cp.async.bulk.commit_group;" :: : "memory"); }

// Waits until this thread's bulk stores have read their shared-memory buffer.
__device__ inline void bulk_wait_read() {
  BULK_ASM("cp.async.bulk.wait_group.read 0;" :: : "memory");
}

// Waits until they have also written their targets.
__device__ inline void bulk_wait_written() {
  BULK_ASM("cp.async.bulk.wait_group 0;" :: : "memory");
}

#undef BULK_ASM
#undef OWN_SHARED

}  // namespace deep_ep_fast
