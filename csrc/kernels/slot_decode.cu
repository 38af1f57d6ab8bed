// The entry points of an ElasticBuffer's small calls within a node.
#include "entry.cuh"
#include "slots/decode/combine.cuh"
#include "slots/decode/dispatch.cuh"

KERNEL(decode_dispatch, kExchangeThreads, SlotExchangeArgs) { exchange<SlotDispatch>(node, args); }
KERNEL(decode_combine, kExchangeThreads, SlotExchangeArgs) {
  exchange<SlotCombine<true>>(node, args);
}
KERNEL(decode_any_combine, kExchangeThreads, SlotExchangeArgs) {
  exchange<SlotCombine<false>>(node, args);
}
