// The entry points of an ElasticBuffer's local steps, which serve one node and several alike.
#include "throughput/expand.cuh"
#include "throughput/lend.cuh"
#include "throughput/place.cuh"
#include "throughput/returns.cuh"

using namespace deep_ep_fast;

#define KERNEL(name, function)                                                         \
  extern "C" __global__ void __launch_bounds__(kElasticThreads, 1) deep_ep_##name(     \
      const __grid_constant__ Group group, const __grid_constant__ ElasticArgs args) { \
    if (!args.may_be_decoded || !was_decoded(*group.outcome)) function(group, args);   \
  }

KERNEL(expand, expand)
KERNEL(reduce, reduce)
KERNEL(address_returns, address_returns)
KERNEL(index_returns, index_returns)
KERNEL(sum_nodes, sum_nodes)
KERNEL(sum_returns, sum_returns)

extern "C" __global__ void __launch_bounds__(kElasticThreads, 1)
    deep_ep_balance(const __grid_constant__ Group group, const __grid_constant__ BalanceArgs args) {
  BalanceTables& tables = *reinterpret_cast<BalanceTables*>(shared_memory);
  args.pass == kLend ? Lender(group, args, tables).run() : place(group, args, tables);
}
