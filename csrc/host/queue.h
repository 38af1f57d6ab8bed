// What both kinds of endpoint do alike: load kernels, keep them in order, and wait on the host.
#pragma once

#include <chrono>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "../slots.h"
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

// Not thread-safe unless a method says so; the group's lock covers it. Nothing is freed before
// `release`: a destructor could run during a graph capture, or at exit.
template <class Report>
class Queue {
 public:
  // Returns the module too.
  std::pair<std::vector<Kernel>, u64> load(const std::string& cubin,
                                           const std::vector<std::string>& names) {
    const cu::ContextScope scope(context_);
    cu::Handle module;
    cu::driver().load_module(&module, cubin.data());
    modules_.push_back(module);
    int per_block;
    cu::driver().device_attribute(&per_block, cu::kMaxSharedBytesPerBlock, device_);
    std::vector<Kernel> kernels;
    for (const std::string& name : names) {
      Kernel& kernel = kernels.emplace_back();
      int already_used;
      cu::driver().find_function(&kernel.function, module, name.c_str());
      cu::driver().function_attribute(&already_used, cu::kStaticSharedBytes, kernel.function);
      kernel.max_shared_bytes = per_block - already_used;
      cu::driver().set_function_attribute(kernel.function, cu::kMaxDynamicSharedBytes,
                                          kernel.max_shared_bytes);
    }
    return {kernels, reinterpret_cast<u64>(module)};
  }

  // For modules that another library has been told of.
  void never_unload() { modules_.clear(); }

  // For a kernel that takes a Group. It runs on `stream` itself.
  void launch_local(const Kernel& kernel, Grid grid, SlotArgs& args, u64 stream) {
    check_not_released();
    const cu::ContextScope scope(context_);
    void* parameters[] = {&group_, &args};
    const auto on = reinterpret_cast<cu::Handle>(stream);
    order_.launch(kernel, grid, parameters, on, KernelOrder::capture_of(on), Replays::kOrdered);
  }

  // Makes `stream` wait for what our own holds.
  void join(u64 stream) {
    const cu::ContextScope scope(context_);
    order_.follow(reinterpret_cast<cu::Handle>(stream), stream_);
  }

  // Makes `await_idle` cover the low-latency replays that `stream` holds.
  void include_replays_on(u64 stream) {
    if (!order_.has_unordered_graphs()) return;
    const cu::ContextScope scope(context_);
    const auto other = reinterpret_cast<cu::Handle>(stream);
    if (KernelOrder::capture_of(other) != 0) return;
    order_.follow(stream_, other);
    order_.include(stream_);
  }

  // Each waits for `seconds` at most, and tells whether the thing has happened.
  bool await_answer(u64 question, double seconds) const {
    if (poll(seconds, [&] { return read_fresh(report_->answer) == question; })) return true;
    const cu::ContextScope scope(context_);
    const cu::RelaxedCaptureScope relaxed;
    order_.has_ended();  // Throws if the context is broken, in which case no answer will come.
    return false;
  }

  bool await_idle(double seconds) const {
    const cu::ContextScope scope(context_);
    const cu::RelaxedCaptureScope relaxed;
    return poll(seconds, [&] { return order_.has_ended(); });
  }

  // Since the last restart.
  bool has_failed() const {
    const u64 failure = read_fresh(report_->failure);
    return failure != 0 && generation_of(failure) == generation_;
  }

  void set_abort() { __atomic_store_n(&report_->abort, 1 + generation_, __ATOMIC_RELEASE); }
  const Report& report() const { return *report_; }
  u32 generation() const { return generation_; }
  bool has_ended() const { return read_fresh(ending_->has_ended); }  // After `release`.

  u64 take_silenced(int peer) {
    u64& cell = report_->silenced[peer];
    return read_fresh(cell) != 0 ? __atomic_exchange_n(&cell, 0, __ATOMIC_ACQ_REL) : 0;
  }

 protected:
  Queue(int device, u64 stream)
      : device_(device),
        context_(cu::primary_context(device)),
        stream_(reinterpret_cast<cu::Handle>(stream)) {
    const cu::ContextScope scope(context_);
    cu::driver().create_stream(&copy_stream_, cu::kNonBlockingStream);
    order_.create();
    cu::driver().allocate_host(reinterpret_cast<void**>(&report_), sizeof(Report),
                               cu::kPortableMappedHostMemory);
    std::memset(report_, 0, sizeof(Report));
    cu::driver().host_device_address(reinterpret_cast<cu::Address*>(&report_on_device_), report_,
                                     0);
  }

  void check_not_released() const {
    if (is_released_) throw CudaError("the fast path was released");
  }

  template <class T>
  void upload(T& on_device, const T& value) {
    cu::driver().upload(reinterpret_cast<cu::Address>(&on_device), &value, sizeof(T), stream_);
  }

  // As of now: it waits for no kernel. Safe on any thread.
  template <class T>
  T download(const T& on_device) const {
    const std::lock_guard lock(ending_->mutex);
    if (ending_->has_begun) throw CudaError("the fast path was released");
    const cu::ContextScope scope(context_);
    const cu::RelaxedCaptureScope relaxed;
    T value;
    cu::driver().download(&value, reinterpret_cast<cu::Address>(&on_device), sizeof(T),
                          copy_stream_);
    cu::driver().sync_stream(copy_stream_);
    return value;
  }

  // The marks still tell which calls have finished.
  void clear_report() {
    std::memset(report_, 0, offsetof(Report, marks));
    for (Mark& mark : report_->marks) mark.progress &= kFinishedMark | kLowLatencyMark;
  }

  // On another thread, once our last kernel has ended, which its deadline ensures. `free_memory`
  // must free some device memory, since that also waits for the replays that we know nothing of.
  void release_with(std::function<void()> free_memory) {
    is_released_ = true;
    cu::release_in_background(context_, [self = *this, free_memory] {
      while (!self.order_.has_ended()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      const std::lock_guard lock(self.ending_->mutex);
      self.ending_->has_begun = true;
      free_memory();
      for (const cu::Handle module : self.modules_) cu::driver().unload_module(module);
      cu::driver().free_host(self.report_);
      self.order_.destroy();
      cu::driver().destroy_stream(self.copy_stream_);
      __atomic_store_n(&self.ending_->has_ended, true, __ATOMIC_RELEASE);
    });
    static Report nothing_to_report{};  // For a watcher that looks one last time.
    report_ = &nothing_to_report;
  }

  const int device_;
  const cu::Handle context_;
  const cu::Handle stream_;
  cu::Handle copy_stream_ = nullptr;
  Report* report_ = nullptr;
  Report* report_on_device_ = nullptr;
  KernelOrder order_;
  Group group_{};
  u32 generation_ = 0;
  bool is_released_ = false;

 private:
  struct Ending {
    std::mutex mutex;
    bool has_begun = false, has_ended = false;
  };
  std::vector<cu::Handle> modules_;
  const std::shared_ptr<Ending> ending_ = std::make_shared<Ending>();
};

}  // namespace deep_ep_fast
