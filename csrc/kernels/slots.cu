// The entry points of an ElasticBuffer's local steps, which serve one node and several alike.
#include "slots/arrange.cuh"
#include "slots/describe.cuh"
#include "slots/number.cuh"
#include "slots/sums.cuh"

using namespace deep_ep_fast;

#define KERNEL(name, function)                                                                     \
  extern "C" __global__ void __launch_bounds__(kSlotThreads, 1)                                    \
      deep_ep_##name(const __grid_constant__ Group group, const __grid_constant__ SlotArgs args) { \
    function(group, args);                                                                         \
  }

KERNEL(describe_slots, describe_slots)
KERNEL(count_slots, count_slots)
KERNEL(number_slots, number_slots)
KERNEL(arrange_slots, arrange_slots)
KERNEL(sum_expanded, sum_expanded)
KERNEL(address_returns, address_returns)
KERNEL(index_returns, index_returns)
KERNEL(sum_returns, sum_returns)
