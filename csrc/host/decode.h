// Prepared calls of the decode protocol.
#pragma once

#include "constants.h"

namespace deep_ep_fast {

// What changes from one low-latency call to the next. With a hook it is launched twice.
struct PaddedLaunch {
  u64 tag;
  bool sends, receives;
  i32 hook_cell;
  Fields given, results;  // The results are rows, scales, counts and the plan.
  StatsVector received, waited;
  u32 num_tokens, index_bytes;
  u64 row_scales;      // As in Fp4Scales. The given ones are in the place of the weights.
  RowSignals signals;  // With those, a head start is launched first.
};

class DecodeCall {
 public:
  // `fixed` has the call, the receive buffers and the layout in them; for padded rows also the
  // cast, and the plan's parts in words.
  DecodeCall(Queue& queue, const Constants& constants, const ExchangeArgs& fixed, bool is_dispatch,
             u32 blocks, bool launches_early)
      : queue(queue),
        constants_(constants),
        fixed_(fixed),
        is_dispatch_(is_dispatch),
        launches_early_(launches_early),
        blocks_(blocks) {}

  void launch_padded(Batch& batch, const PaddedLaunch& launch) const;

  // For compact or expanded rows.
  void launch(Batch& batch, u64 tag, const Routes& routes, const Fields& given,
              const Fields& results, const Fields& biases, const StatsVector& stats) const;

  Queue& queue;

 private:
  void launch_kernel(Batch& batch, const char* kernel, ExchangeArgs& args) const;

  const Constants constants_;
  const ExchangeArgs fixed_;
  const bool is_dispatch_, launches_early_;
  const u32 blocks_;
};

}  // namespace deep_ep_fast
