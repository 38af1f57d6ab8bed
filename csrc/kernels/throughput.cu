// Throughput mode's entry points. Between nodes, rows move by another algorithm.
#define MAY_RELAY HAS_NETWORK

#include "common/entry.cuh"
#include "sync/exchange_headers.cuh"
#include "throughput/layout.cuh"
#include "throughput/plan.cuh"

KERNEL(exchange_headers, 32, HeaderArgs) { exchange_headers(node, args); }
KERNEL(layout_int32, kCountingThreads, LayoutArgs) { layout<i32>(node, args); }
KERNEL(layout_int64, kCountingThreads, LayoutArgs) { layout<i64>(node, args); }
KERNEL(plan, kElasticThreads, PlanArgs) { plan(node, args); }

#if HAS_NETWORK
#include "rdma/gather.cuh"
#include "rdma/scatter.cuh"

KERNEL(open_move, 32, RdmaMoveArgs) { open_move(node, args); }
KERNEL(scatter, kRdmaThreads, RdmaMoveArgs) { move<Scatter>(node, args); }
KERNEL(gather_bfloat16, kRdmaThreads, RdmaMoveArgs) { move<Gather<BFloat16>>(node, args); }
KERNEL(gather_float16, kRdmaThreads, RdmaMoveArgs) { move<Gather<Float16>>(node, args); }
KERNEL(gather_float32, kRdmaThreads, RdmaMoveArgs) { move<Gather<Float32>>(node, args); }
KERNEL(close_move, kRdmaThreads, RdmaMoveArgs) { close_move(node, args); }
#else
#include "throughput/gather.cuh"
#include "throughput/scatter.cuh"

KERNEL(scatter, kMaxMoveThreads, MoveArgs) { move<Scatter>(node, args); }
KERNEL(gather_bfloat16, kMaxMoveThreads, MoveArgs) { move<Gather<BFloat16>>(node, args); }
KERNEL(gather_expanded, kMaxMoveThreads, MoveArgs) { move<Gather<BFloat16, true>>(node, args); }
KERNEL(gather_float16, kMaxMoveThreads, MoveArgs) { move<Gather<Float16>>(node, args); }
KERNEL(gather_float32, kMaxMoveThreads, MoveArgs) { move<Gather<Float32>>(node, args); }
#endif
