// The entry points of an ElasticBuffer's small calls within a node.
#include "common/entry.cuh"
#include "elastic/combine.cuh"
#include "elastic/dispatch.cuh"

KERNEL(decode_dispatch, kExchangeThreads, ElasticExchangeArgs) {
  exchange<ElasticDispatch>(node, args);
}
KERNEL(decode_combine, kExchangeThreads, ElasticExchangeArgs) {
  exchange<ElasticCombine<true>>(node, args);
}
KERNEL(decode_any_combine, kExchangeThreads, ElasticExchangeArgs) {
  exchange<ElasticCombine<false>>(node, args);
}
