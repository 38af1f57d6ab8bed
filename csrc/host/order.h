// Keeps a rank's kernels from overlapping, on whichever streams they run. They share one Control.
#pragma once

#include "driver.h"

namespace deep_ep_fast {

struct Kernel {
  cu::Handle function;
  int max_shared_bytes;  // Of dynamic shared memory.
};

struct Grid {
  unsigned blocks, threads, shared_bytes;
  bool starts_early = false;  // The kernel itself waits for the one before it.
};

// How a graph's replays are ordered against this rank's other kernels.
enum class Replays {
  kOrdered,      // By two event nodes for each kernel.
  kLeftToCaller  // Those nodes would cost a low-latency call more than its kernel does.
};

// All methods need the context to be current.
class KernelOrder {
 public:
  void create();
  void destroy() const;

  // The number of the graph capture that `stream` is part of, or 0.
  static u64 capture_of(cu::Handle stream);

  // Makes `stream` wait for what `other` holds so far.
  void follow(cu::Handle stream, cu::Handle other);

  void launch(const Kernel& kernel, Grid grid, void** parameters, cu::Handle stream, u64 capture,
              Replays replays);

  // Counts what `stream` holds so far among our kernels.
  void include(cu::Handle stream);

  // Throws if the context is broken.
  bool has_ended() const;

  bool has_unordered_graphs() const { return has_unordered_graphs_; }

 private:
  cu::Handle mark_ = nullptr;  // Follows our last kernel, be it launched or an ordered replay.
  cu::Handle capture_mark_ = nullptr, scratch_event_ = nullptr;
  cu::Handle last_stream_ = nullptr, last_captured_stream_ = nullptr;
  u64 last_capture_ = 0;
  bool has_ordered_graphs_ = false, has_unordered_graphs_ = false;
};

}  // namespace deep_ep_fast
