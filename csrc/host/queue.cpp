#include "queue.h"

#include <utility>

namespace deep_ep_fast {

using cu::driver;

Batch::Batch(Queue& queue, u64 stream, Replays replays)
    : queue_(queue),
      scope_(queue.context_),
      stream_(reinterpret_cast<cu::Handle>(stream)),
      capture_(KernelOrder::capture_of(stream_)),
      replays_(replays) {
  if (queue.is_released_) throw CudaError("the fast path was released");
  queue.order_.begin(stream_, capture_, replays);
  if (replays == Replays::kOrdered) queue.update_mappings(*this);
}

Batch::~Batch() { queue_.order_.end(stream_, capture_, replays_); }

void Batch::launch(std::string_view kernel, Grid grid, void* args) {
  queue_.launch(stream_, kernel, grid, &queue_.node_, args, launches_early);
}

void Batch::launch_local(std::string_view kernel, Grid grid, void* args) {
  queue_.launch(stream_, kernel, grid, &queue_.group_, args, launches_early);
}

void Queue::launch_apart(u64 stream, std::string_view kernel, Grid grid, u64 outcome, void* args) {
  if (is_released_) throw CudaError("the fast path was released");
  const cu::ContextScope scope(context_);
  Group group = group_;
  group.outcome = reinterpret_cast<const Outcome*>(outcome);
  launch(reinterpret_cast<cu::Handle>(stream), kernel, grid, &group, args, false);
}

void Queue::launch_apart(u64 stream, std::string_view kernel, Grid grid, void* args) {
  if (is_released_) throw CudaError("the fast path was released");
  const cu::ContextScope scope(context_);
  launch(reinterpret_cast<cu::Handle>(stream), kernel, grid, &node_, args, false);
}

void Queue::launch(cu::Handle stream, std::string_view kernel, Grid grid, void* first_argument,
                   void* args, bool is_early) const {
  const auto found = kernels_.find(kernel);
  if (found == kernels_.end()) throw CudaError("there is no kernel " + std::string(kernel));
  const cu::LaunchAttribute early{cu::kProgrammaticStreamSerialization, 1, {}};
  const cu::LaunchConfig config{
      {grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream, &early, is_early};
  void* parameters[] = {first_argument, args};
  driver().launch(&config, found->second.function, parameters, nullptr);
}

Queue::Queue(int device, u64 stream)
    : device_(device),
      context_(cu::primary_context(device)),
      stream_(reinterpret_cast<cu::Handle>(stream)) {
  const cu::ContextScope scope(context_);
  driver().create_stream(&copy_stream_, cu::kNonBlockingStream);
  order_.create();
  driver().allocate_host(reinterpret_cast<void**>(&report_), sizeof(Report),
                         cu::kPortableMappedHostMemory);
  std::memset(report_, 0, sizeof(Report));
  driver().host_device_address(reinterpret_cast<cu::Address*>(&node_.report), report_, 0);
}

// The progress records still tell which calls have finished.
void Queue::clear_report() {
  std::memset(report_, 0, offsetof(Report, progress_records));
  for (ProgressRecord& record : report_->progress_records) {
    record.progress &= kFinishedFlag | kLowLatencyFlag;
  }
}

std::pair<std::vector<Kernel>, u64> Queue::load(const std::string& cubin,
                                                const std::vector<std::string>& names) {
  const cu::ContextScope scope(context_);
  cu::Handle module;
  driver().load_module(&module, cubin.data());
  modules_.push_back(module);
  int per_block;
  driver().device_attribute(&per_block, cu::kMaxSharedBytesPerBlock, device_);
  std::vector<Kernel> kernels;
  for (const std::string& name : names) {
    Kernel& kernel = kernels.emplace_back();
    int already_used;
    driver().find_function(&kernel.function, module, name.c_str());
    driver().function_attribute(&already_used, cu::kStaticSharedBytes, kernel.function);
    kernel.max_shared_bytes = per_block - already_used;
    driver().set_function_attribute(kernel.function, cu::kMaxDynamicSharedBytes,
                                    kernel.max_shared_bytes);
  }
  return {kernels, reinterpret_cast<u64>(module)};
}

void Queue::include(u64 stream) {
  const cu::ContextScope scope(context_);
  order_.include(reinterpret_cast<cu::Handle>(stream));
}

void Queue::include_replays_on(u64 stream) {
  if (!order_.has_unordered_graphs()) return;
  const cu::ContextScope scope(context_);
  const auto other = reinterpret_cast<cu::Handle>(stream);
  if (KernelOrder::capture_of(other) != 0) return;
  order_.follow(stream_, other);
  order_.include(stream_);
}

bool Queue::await_idle(double seconds) const {
  const cu::ContextScope scope(context_);
  const cu::RelaxedCaptureScope relaxed;
  return poll(seconds, [&] { return order_.has_ended(); });
}

void Queue::release_with(std::function<void()> free_memory) {
  static Report nothing_to_report{};  // For a watcher that looks one last time.
  Report* const report = std::exchange(report_, &nothing_to_report);
  is_released_ = true;
  cu::release_in_background(context_, [order = order_, ending = ending_, modules = modules_, report,
                                       stream = copy_stream_, free_memory] {
    while (!order.has_ended()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    {
      const std::lock_guard lock(ending->mutex);
      ending->has_begun = true;
    }
    // Freeing waits for the whole GPU, and so for the replays that we know nothing of. Unlike
    // cuCtxSynchronize, it does not break a graph capture in another thread.
    if (cu::Address byte; driver().allocate.unchecked(&byte, 1) == cu::kSuccess)
      driver().free(byte);
    driver().free_host(report);
    for (const cu::Handle module : modules) driver().unload_module(module);
    order.destroy();
    __atomic_store_n(&ending->has_ended, true, __ATOMIC_RELEASE);
    free_memory();
    driver().destroy_stream(stream);
  });
}

}  // namespace deep_ep_fast
