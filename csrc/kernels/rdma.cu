// The entry points for groups that span nodes. The compiler is told where to find transport.cuh.
#include "transport.cuh"
//
#include "rdma/decode/combine.cuh"
#include "rdma/decode/dispatch.cuh"
#include "rdma/exchange_headers.cuh"
#include "rdma/gather.cuh"
#include "rdma/layout.cuh"
#include "rdma/mask.cuh"
#include "rdma/plan.cuh"
#include "rdma/scatter.cuh"

using namespace deep_ep_fast;
using namespace deep_ep_fast::rdma;

#define KERNEL(name, Args, function)                                                         \
  extern "C" __global__ void __launch_bounds__(kRdmaThreads, 1)                              \
      deep_ep_##name(const __grid_constant__ Rdma ours, const __grid_constant__ Args args) { \
    function(Net(ours), args);                                                               \
  }

KERNEL(exchange_headers, HeaderArgs, exchange_headers)
KERNEL(layout, RdmaLayoutArgs, layout)
KERNEL(plan, PlanArgs, plan)
KERNEL(mask, RdmaMaskArgs, mask)

KERNEL(open_move, RdmaMoveArgs, open_move)
KERNEL(scatter, RdmaMoveArgs, move<Scatter>)
KERNEL(gather_bfloat16, RdmaMoveArgs, move<Gather<BFloat16>>)
KERNEL(gather_float16, RdmaMoveArgs, move<Gather<Float16>>)
KERNEL(gather_float32, RdmaMoveArgs, move<Gather<Float32>>)
KERNEL(close_move, RdmaMoveArgs, close_move)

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
