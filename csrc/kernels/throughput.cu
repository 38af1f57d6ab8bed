// Throughput mode's entry points.
#include "announce.cuh"
#include "entry.cuh"
#include "gather.cuh"
#include "layout.cuh"
#include "plan.cuh"
#include "scatter.cuh"

KERNEL(announce, 32, AnnounceArgs) { announce(node, args); }
KERNEL(layout_int32, kCountingThreads, LayoutArgs) { layout<i32>(node, args); }
KERNEL(layout_int64, kCountingThreads, LayoutArgs) { layout<i64>(node, args); }
KERNEL(plan, kCountingThreads, PlanArgs) { plan(node, args); }
KERNEL(scatter, kMaxMoveThreads, MoveArgs) { move<Scatter>(node, args); }
KERNEL(gather_bfloat16, kMaxMoveThreads, MoveArgs) { move<Gather<BFloat16>>(node, args); }
KERNEL(gather_float16, kMaxMoveThreads, MoveArgs) { move<Gather<Float16>>(node, args); }
KERNEL(gather_float32, kMaxMoveThreads, MoveArgs) { move<Gather<Float32>>(node, args); }
