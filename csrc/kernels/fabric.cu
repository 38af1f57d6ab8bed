// The entry points for groups that span nodes. The compiler is told where to find transport.cuh.
#include "transport.cuh"
//
#include "fabric/announce.cuh"
#include "fabric/decode/combine.cuh"
#include "fabric/decode/dispatch.cuh"
#include "fabric/gather.cuh"
#include "fabric/layout.cuh"
#include "fabric/mask.cuh"
#include "fabric/plan.cuh"
#include "fabric/scatter.cuh"

using namespace deep_ep_fast;
using namespace deep_ep_fast::fabric;

#define KERNEL(name, Args, function)                                                           \
  extern "C" __global__ void __launch_bounds__(kFabricThreads, 1)                              \
      deep_ep_##name(const __grid_constant__ Fabric ours, const __grid_constant__ Args args) { \
    function(Net(ours), args);                                                                 \
  }

KERNEL(announce, AnnounceArgs, announce)
KERNEL(layout, FabricLayoutArgs, layout)
KERNEL(plan, PlanArgs, plan)
KERNEL(mask, FabricMaskArgs, mask)

KERNEL(open_move, FabricMoveArgs, open_move)
KERNEL(scatter, FabricMoveArgs, move<Scatter>)
KERNEL(gather_bfloat16, FabricMoveArgs, move<Gather<BFloat16>>)
KERNEL(gather_float16, FabricMoveArgs, move<Gather<Float16>>)
KERNEL(gather_float32, FabricMoveArgs, move<Gather<Float32>>)
KERNEL(close_move, FabricMoveArgs, close_move)

KERNEL(route_dispatch, DecodeArgs, route<Dispatch>)
KERNEL(route_combine, DecodeArgs, route<Combine>)
KERNEL(pack_dispatch, DecodeArgs, pack<Dispatch>)
KERNEL(pack_combine, DecodeArgs, pack<Combine>)
KERNEL(send, DecodeArgs, send)
KERNEL(collect_dispatch, DecodeArgs, collect<Dispatch>)
KERNEL(collect_combine, DecodeArgs, collect<Combine>)
KERNEL(deliver_dispatch, DecodeArgs, deliver<Dispatch>)
KERNEL(deliver_combine, DecodeArgs, deliver<Combine>)
KERNEL(release, DecodeArgs, release)
