// One rank's end of the fast path: its shared region, its mappings of the peers' memory, and the
// launches and host waits of its kernels. Not thread-safe; the group's lock covers it.
#pragma once

#include <array>
#include <mutex>
#include <string>

#include "arena.h"
#include "order.h"

namespace deep_ep_fast {

// Nothing is freed before `release`: a destructor could run during a graph capture, or at exit.
class Endpoint {
 public:
  Endpoint(int device, int rank, int num_ranks, u64 stream, std::shared_ptr<Arena> arena);

  // Start-up, in this order.
  std::vector<Kernel> load(const std::string& cubin, const std::vector<std::string>& names);
  IpcHandle allocate_region(u64 staging_bytes_per_peer);
  void connect(int peer, const IpcHandle& region);
  void reset(u64 epoch, u64 inbox_epoch);  // Also for recovery. No rank may be in a call.

  // Launches on our stream, after what `work_stream` holds so far.
  void launch(const Kernel& kernel, Grid grid, void* args, u64 work_stream);

  // These launch on `stream` itself. The first tells whether the kernel was only captured.
  bool launch_exchange(const Kernel& kernel, Grid grid, ExchangeArgs args, u64 stream);
  void launch_mask(const Kernel& kernel, MaskArgs args, u64 stream);  // Sets `generation`.

  // Nothing if there is no memory. An inbox stays until `release`, unless it is dropped at once.
  std::optional<std::pair<cu::Address, IpcHandle>> add_inbox(u64 bytes);
  void drop_last_inbox();
  cu::Address map(const IpcHandle& memory);

  // Makes `await_idle` cover the low-latency replays that `stream` holds.
  void include_replays_on(u64 stream);

  // Fills in where the row tensors lie, if all peers can reach all of them.
  void locate_rows(MoveArgs& args) const;
  bool is_reachable(cu::Address address, u64 bytes) const;

  // Each waits for `seconds` at most, and tells whether the thing has happened.
  bool await_answer(u64 question, double seconds) const;
  bool await_idle(double seconds) const;

  bool has_failed() const;  // Since the last restart.
  void set_abort();
  const Report& report() const { return *report_; }
  u64 take_silenced(int peer);
  Ledger ledger() const;  // As of now: it does not wait for any kernel. Safe on any thread.
  void release();

 private:
  void check_not_released() const;
  void publish_own_segments();
  void map_peer_segments(int peer);
  u32 reachable_segments() const;

  template <class T>
  void upload(T& on_device, const T& value) {
    cu::driver().upload(reinterpret_cast<cu::Address>(&on_device), &value, sizeof(T), stream_);
  }

  const int device_;
  const cu::Handle context_;
  const cu::Handle stream_;
  std::shared_ptr<Arena> arena_;
  Node node_{};
  Report* report_ = nullptr;
  cu::Handle copy_stream_ = nullptr;
  KernelOrder order_;
  std::vector<cu::Handle> modules_;
  std::vector<std::shared_ptr<Allocation>> inboxes_;
  std::array<Region*, kMaxPeers> regions_{};
  std::array<u32, kMaxPeers> num_mapped_{};
  std::array<bool, kMaxPeers> is_unmappable_{};
  std::vector<cu::Address> mappings_;
  u32 num_published_ = 0;
  u32 generation_ = 0;

  struct RegionGuard {
    std::mutex mutex;
    bool is_freed = false;
  };
  const std::shared_ptr<RegionGuard> region_guard_ = std::make_shared<RegionGuard>();
};

// Whether `device` has access to the GPU with this UUID, and atomics. Nothing if it is not visible.
std::optional<std::pair<bool, bool>> link_to(int device, const std::string& peer_uuid);
std::string device_uuid(int device);
int driver_version();

}  // namespace deep_ep_fast
