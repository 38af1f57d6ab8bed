// Declares an entry point. All are compiled at start-up, and no shape is a compile-time value, so
// no call ever compiles or loads anything while peers wait for it.
#pragma once

#if HAS_NETWORK
#include "transport.cuh"
#endif
#include "../../protocol.h"

using namespace deep_ep_fast;

#define KERNEL(name, max_threads, Args)                        \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) \
      deep_ep_##name(const __grid_constant__ Node node, const __grid_constant__ Args args)
