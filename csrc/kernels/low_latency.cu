// Low-latency mode's entry points.
#include "common/entry.cuh"
#include "low_latency/combine.cuh"
#include "low_latency/dispatch.cuh"
#include "low_latency/mask.cuh"

KERNEL(low_latency_dispatch, kExchangeThreads, ExchangeArgs) { exchange<Dispatch>(node, args); }
KERNEL(low_latency_combine, kExchangeThreads, ExchangeArgs) { exchange<Combine>(node, args); }
KERNEL(mask, 32, MaskArgs) { mask(node, args); }
