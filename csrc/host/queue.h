// Loads a rank's kernels, launches them in order, and waits for them on the host.
#pragma once

#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "../elastic.h"
#include "order.h"

namespace deep_ep_fast {

template <class T>
T read_fresh(const T& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}

// Spins at first, because a dispatch leaves the GPU idle until its host has seen the counts.
template <class IsDone>
bool poll(double seconds, IsDone is_done) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  while (!is_done()) {
    const duration<double> waited = steady_clock::now() - start;
    if (waited.count() > seconds) return false;
    if (waited > milliseconds(20)) {
      std::this_thread::sleep_for(microseconds(50));
    } else if (waited > milliseconds(2)) {
      std::this_thread::yield();
    }
  }
  return true;
}

class Queue;

// One call's kernels. They run on `stream`, after all earlier kernels of the queue on any stream.
class Batch {
 public:
  Batch(Queue& queue, u64 stream, Replays replays);
  Batch(const Batch&) = delete;
  ~Batch();

  // For a kernel that works with peers, and for one that takes a Group and never waits.
  void launch(std::string_view kernel, Grid grid, void* args);
  void launch_local(std::string_view kernel, Grid grid, void* args);

  bool is_captured() const { return capture_ != 0; }
  cu::Handle stream() const { return stream_; }

  // Programmatic dependent launch: from now on, each kernel itself waits for the one before it.
  bool launches_early = false;

 private:
  Queue& queue_;
  const cu::ContextScope scope_;
  const cu::Handle stream_;
  const u64 capture_;
  const Replays replays_;
};

// Not thread-safe unless a method says so; the group's lock covers it. Nothing is freed before
// `release`: a destructor could run during a graph capture, or at exit.
class Queue {
 public:
  using Kernels = std::map<std::string, Kernel, std::less<>>;

  virtual ~Queue() = default;

  // Returns the module too.
  std::pair<std::vector<Kernel>, u64> load(const std::string& cubin,
                                           const std::vector<std::string>& names);
  void never_unload() { modules_.clear(); }  // For modules that another library has been told of.
  void set_kernels(const Kernels& kernels) { kernels_ = kernels; }

  virtual void update_mappings(Batch&) = 0;  // It opens each ordered batch.

  // For a local kernel that reads `outcome`, an earlier call's copy, in place of the Control's. So
  // it need not wait for the calls made since.
  void launch_apart(u64 stream, std::string_view kernel, Grid grid, u64 outcome, void* args);

  // The same, for a launch that takes a Node and reads nothing of it.
  void launch_apart(u64 stream, std::string_view kernel, Grid grid, void* args);

  // Makes `stream` wait for all our kernels, and our later kernels for what it holds so far.
  void include(u64 stream);

  // Makes `await_idle` cover the low-latency replays that `stream` holds.
  void include_replays_on(u64 stream);

  // Waits for `seconds` at most, and tells whether all our kernels have ended.
  bool await_idle(double seconds) const;

  const Report& report() const { return *report_; }

  // Waits for `seconds` at most, and tells whether a kernel has completed that request.
  bool await_request(u64 request_id, double seconds) const {
    if (poll(seconds, [&] { return read_fresh(report_->completed_id) == request_id; })) return true;
    await_idle(0);  // Throws if the context is broken, in which case none will.
    return false;
  }

  // Since the last restart.
  bool has_failed() const {
    const u64 failure = read_fresh(report_->failure);
    return failure != 0 && generation_of(failure) == generation_;
  }

  void set_abort() { __atomic_store_n(&report_->abort, 1 + generation_, __ATOMIC_RELEASE); }

  u64 take_new_masks(int peer) {
    u64& cell = report_->silenced[peer];
    return read_fresh(cell) != 0 ? __atomic_exchange_n(&cell, 0, __ATOMIC_ACQ_REL) : 0;
  }

  const Node& node() const { return node_; }
  u64 outcome() const { return reinterpret_cast<u64>(group_.outcome); }
  bool has_ended() const { return read_fresh(ending_->has_ended); }  // After `release`.

 protected:
  Queue(int device, u64 stream);

  void clear_report();

  template <class T>
  static void upload(T& on_device, const T& value, cu::Handle stream) {
    cu::driver().upload(reinterpret_cast<cu::Address>(&on_device), &value, sizeof(T), stream);
  }

  template <class T>
  static void download(T& value, const T& on_device, cu::Handle stream) {
    cu::driver().download(&value, reinterpret_cast<cu::Address>(&on_device), sizeof(T), stream);
    cu::driver().sync_stream(stream);
  }

  // The value as of now: it waits for no kernel. Safe on any thread.
  template <class T>
  T peek(const T& on_device) const {
    const std::lock_guard lock(ending_->mutex);
    if (ending_->has_begun) throw CudaError("the fast path was released");
    const cu::ContextScope scope(context_);
    const cu::RelaxedCaptureScope relaxed;
    T value;
    download(value, on_device, copy_stream_);
    return value;
  }

  // On another thread, once our last kernel has ended, which its deadline ensures. `free_memory`
  // may use the copy stream.
  void release_with(std::function<void()> free_memory);

  const int device_;
  const cu::Handle context_;
  const cu::Handle stream_;  // For start-up and recovery.
  cu::Handle copy_stream_ = nullptr;
  Report* report_ = nullptr;
  KernelOrder order_;
  // The first argument of the kernels that work with peers, and of those that do not.
  Node node_{};
  Group group_{};
  u32 generation_ = 0;
  bool is_released_ = false;

 private:
  friend class Batch;
  void launch(cu::Handle stream, std::string_view kernel, Grid grid, void* first_argument,
              void* args, bool is_early) const;

  struct Ending {
    std::mutex mutex;
    bool has_begun = false, has_ended = false;
  };
  Kernels kernels_;
  std::vector<cu::Handle> modules_;
  const std::shared_ptr<Ending> ending_ = std::make_shared<Ending>();
};

}  // namespace deep_ep_fast
