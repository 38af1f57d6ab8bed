// The transport between nodes, on NVSHMEM. Any other has the same four functions, and need promise
// no more than these:
//
// - A put may read its source at any time until the target has seen a later fenced `set`.
// - Puts and sets land in any order, except across a fence.
// - Data may be read only after `test` has seen the flag that follows it.
#pragma once

#include <cuda/std/type_traits>
namespace std {  // NVSHMEM's headers expect it, and NVRTC has none.
using namespace cuda::std;
}
#include <nvshmem.h>
#include <nvshmemx.h>

#include "../../../rdma.h"

namespace deep_ep_fast::transport {

// By a whole warp. Both addresses are in our own windows.
__device__ __noinline__ void put(const Rdma&, int pe, u64 target, u64 source, u64 bytes) {
  nvshmemx_putmem_nbi_warp(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes,
                           pe);
}

// By one thread. It orders all that this rank has issued before, to each peer.
__device__ __noinline__ void fence(const Rdma&) { nvshmem_fence(); }

// By one thread.
__device__ __noinline__ void set(const Rdma&, int pe, u64* flag, u64 value) {
  nvshmem_ulonglong_p(flag, value, pe);
}

// By a whole warp: whether the lane's `pe` has set our flag to `target` or more. False for pe -1.
__device__ inline bool test(const Rdma&, int pe, u64* flag, u64 target) {
  return pe >= 0 && nvshmem_ulonglong_test(flag, NVSHMEM_CMP_GE, target);
}

}  // namespace deep_ep_fast::transport
