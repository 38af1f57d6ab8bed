// The entry points of the decode protocol. Padded rows are those of low-latency mode.
#include "common/entry.cuh"
#include "decode/dispatch.cuh"
#include "decode/mask.cuh"
#include "decode/overlap.cuh"

KERNEL(decode_dispatch, kExchangeThreads, ExchangeArgs) { exchange<Dispatch<false>>(node, args); }
KERNEL(decode_combine, kExchangeThreads, ExchangeArgs) { exchange<Combine<false>>(node, args); }
KERNEL(padded_dispatch, kExchangeThreads, ExchangeArgs) { exchange<Dispatch<true>>(node, args); }
KERNEL(padded_combine, kExchangeThreads, ExchangeArgs) { exchange<Combine<true>>(node, args); }
KERNEL(fp4_dispatch, kExchangeThreads, ExchangeArgs) { exchange<Dispatch<true, true>>(node, args); }
KERNEL(head_start, kExchangeThreads, ExchangeArgs) { head_start(node, args); }
KERNEL(mask, 32, MaskArgs) { mask(node, args); }
