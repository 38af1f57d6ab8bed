// Deals out a low-latency call's work. On the GPU, each division would delay the first store.
#pragma once

#include "../protocol.h"

namespace deep_ep_fast {

// Reads all of `args` but `work`.
ExchangeWork deal_work(const ExchangeArgs& args, u32 num_ranks, u32 num_blocks);

}  // namespace deep_ep_fast
