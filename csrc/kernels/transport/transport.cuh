// The transport between nodes, on NVSHMEM. sync/peers.cuh says what it must promise.
#pragma once

// What NVSHMEM's headers include must come before the macro below.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/cstdint>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
namespace std {  // NVSHMEM's headers expect it, and NVRTC has none.
using namespace cuda::std;
}
// In NVRTC this type is `unsigned long long`, and the library's symbols name `unsigned long`.
#define uint64_t unsigned long
#include <nvshmem.h>
#include <nvshmemx.h>
#undef uint64_t

#include "sync/peers.cuh"

namespace deep_ep_fast::transport {

__device__ inline unsigned long* flag_of(Signal signal) {
  return reinterpret_cast<unsigned long*>(signal.flag);
}

__device__ inline int operation_of(Signal signal) {
  return signal.adds ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET;
}

template <Scope kScope>
__device__ __noinline__ void put(const Node&, int pe, u64 target, u64 source, u64 bytes,
                                 Signal signal) {
  constexpr auto put_with_signal = kScope == kThread ? nvshmem_putmem_signal_nbi
                                   : kScope == kWarp ? nvshmemx_putmem_signal_nbi_warp
                                                     : nvshmemx_putmem_signal_nbi_block;
  put_with_signal(at<void>(target), at<void>(source), bytes, flag_of(signal), signal.value,
                  operation_of(signal), pe);
}

// Not nvshmem_p. With IBGDA before 3.6.5, that sends a full warp's writes to its first lane's PE.
__device__ __noinline__ void signal(const Node&, int pe, Signal signal) {
  nvshmemx_signal_op(flag_of(signal), signal.value, operation_of(signal), pe);
}

// A test that succeeds makes the card's writes visible, on hardware that needs it.
__device__ __noinline__ void acquire(const Node& node) {
  nvshmem_ulonglong_test(&node.region->control.epoch, NVSHMEM_CMP_GE, 0);
}

__device__ __noinline__ void drain(const Node&) {
  __syncwarp();
  if (lane_id() == 0) nvshmem_quiet();
  __syncwarp();
}

__device__ inline void progress(const Node&) {}

}  // namespace deep_ep_fast::transport
