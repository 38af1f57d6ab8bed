// One rank's end of a group that spans nodes. Its windows belong to the transport.
#pragma once

#include "../rdma.h"
#include "queue.h"

namespace deep_ep_fast {

class RdmaEndpoint : public ReportingQueue<RdmaReport> {
 public:
  RdmaEndpoint(int device, u64 stream) : ReportingQueue(device, stream) {}

  void attach(const Rdma& rdma, const TopologyTable& topology);  // Before all else.
  void reset(u32 generation, u64 plan_id_salt);                  // No rank may be in a call.

  void launch_layout(Batch& batch, LayoutArgs args, u32 index_bytes, u64 tokens_per_node) override;
  void launch_move(Batch& batch, MoveArgs& args, const MoveShape& shape) override;
  void launch_mask(RdmaMaskArgs args, u64 stream);  // Sets `generation`.

  RdmaCounters counters() const { return peek(control().counters); }
  void release();

 private:
  RdmaControl& control() const { return *reinterpret_cast<RdmaControl*>(rdma_.window.own); }

  Rdma rdma_{};
};

}  // namespace deep_ep_fast
