// One rank's end of the fast path within a node: its shared region, its mappings of the peers'
// memory, and the launches of its kernels.
#pragma once

#include <array>

#include "arena.h"
#include "queue.h"

namespace deep_ep_fast {

class Endpoint : public Queue<Report> {
 public:
  Endpoint(int device, int rank, int num_ranks, u64 stream, std::shared_ptr<Arena> arena);

  // Start-up, in this order.
  IpcHandle allocate_region(u64 staging_bytes_per_peer);
  void connect(int peer, const IpcHandle& region);
  void reset(u64 epoch, u64 inbox_epoch);  // Also for recovery. No rank may be in a call.

  // Launches on our stream, after what `work_stream` holds so far.
  void launch(const Kernel& kernel, Grid grid, void* args, u64 work_stream);

  // These launch on `stream` itself. The first tells whether the kernel was only captured. Its
  // `args` may be the start of a SlotExchangeArgs.
  bool launch_exchange(const Kernel& kernel, Grid grid, ExchangeArgs& args, u64 stream);
  void launch_mask(const Kernel& kernel, MaskArgs args, u64 stream);  // Sets `generation`.

  // Nothing if there is no memory. An inbox stays until `release`, unless it is dropped at once.
  std::optional<std::pair<cu::Address, IpcHandle>> add_inbox(u64 bytes);
  void drop_last_inbox();
  cu::Address map(const IpcHandle& memory);

  // Fills in where the row tensors lie, if all peers can reach all of them.
  void locate_rows(MoveArgs& args) const;
  bool is_reachable(cu::Address address, u64 bytes) const;

  Ledger ledger() const { return download(node_.region->ledger); }
  void release();

 private:
  void publish_own_segments();
  void map_peer_segments(int peer);
  u32 reachable_segments() const;

  std::shared_ptr<Arena> arena_;
  Node node_{};
  std::vector<std::shared_ptr<Allocation>> inboxes_;
  std::array<Region*, kMaxPeers> regions_{};
  std::array<u32, kMaxPeers> num_mapped_{};
  std::array<u32, kMaxPeers> launches_until_mapping_{};
  std::vector<cu::Address> mappings_;
  u32 num_published_ = 0;
};

// Whether `device` has access to the GPU with this UUID, and atomics. Nothing if it is not visible.
std::optional<std::pair<bool, bool>> link_to(int device, const std::string& peer_uuid);
std::string device_uuid(int device);
int driver_version();

}  // namespace deep_ep_fast
