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
  // Programmatic dependent launch: the kernel itself waits for the one before it.
  bool programmatic_launch = false;
};

// How a graph's replays are ordered against this rank's other kernels.
enum class Replays {
  kOrdered,      // By two event nodes for each call.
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

  // These enclose a call's launches on `stream`. The second never throws.
  void begin(cu::Handle stream, u64 capture, Replays replays);
  void end(cu::Handle stream, u64 capture, Replays replays);

  // Counts what `stream` holds so far among our kernels.
  void include(cu::Handle stream);

  // Throws if the context is broken.
  bool has_ended() const;

  bool has_unordered_graphs() const { return has_unordered_graphs_; }

 private:
  // This event follows our last kernel, be it launched or an ordered replay.
  cu::Handle last_call_ = nullptr;
  cu::Handle last_captured_call_ = nullptr, scratch_event_ = nullptr;
  cu::Handle last_stream_ = nullptr, last_captured_stream_ = nullptr;
  u64 last_capture_ = 0;
  bool has_ordered_graphs_ = false, has_unordered_graphs_ = false;
};

}  // namespace deep_ep_fast
