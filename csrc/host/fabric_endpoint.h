// One rank's end of a group that spans nodes. Its windows belong to the transport.
#pragma once

#include <array>

#include "../fabric.h"
#include "queue.h"

namespace deep_ep_fast {

// A low-latency call's kernels, in their order. The first half sends.
using DecodeKernels = std::array<std::pair<Kernel, Grid>, 6>;

class FabricEndpoint : public Queue<FabricReport> {
 public:
  FabricEndpoint(int device, u64 stream) : Queue(device, stream) {}

  void attach(const Fabric& fabric, const Atlas& atlas);  // Before all else.
  void reset(u32 generation, u64 stamp_salt);             // No rank may be in a call.

  // Launches on our stream, after what `work_stream` holds so far.
  void launch(const Kernel& kernel, Grid grid, void* args, u64 work_stream);

  // These launch on `stream` itself. The first tells whether the kernels were only captured.
  bool launch_decode(const DecodeKernels& kernels, bool sends, bool receives, DecodeArgs args,
                     u64 stream);
  void launch_mask(const Kernel& kernel, FabricMaskArgs args, u64 stream);  // Sets `generation`.

  FabricLedger ledger() const { return download(control().ledger); }
  void release();

 private:
  FabricControl& control() const { return *reinterpret_cast<FabricControl*>(fabric_.window.own); }

  Fabric fabric_{};
};

}  // namespace deep_ep_fast
