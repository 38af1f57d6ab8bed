#include "driver.h"

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <string>
#include <thread>

namespace deep_ep_fast::cu {
namespace {

std::atomic<int> pending_releases = 0;
std::atomic<bool> exit_has_begun = false;

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw CudaError(std::string("no CUDA driver: ") + dlerror());
  const auto find = [&](const char* symbol) {
    void* address = dlsym(library, symbol);
    if (address == nullptr) throw CudaError(std::string("the CUDA driver lacks ") + symbol);
    return address;
  };
  Driver api;
#define X(name, symbol, ...) \
  api.name = {reinterpret_cast<decltype(api.name.unchecked)>(find(#symbol)), #symbol};
  DEEP_EP_FAST_DRIVER_API(X)
#undef X
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load_driver();
  return api;
}

void check(Result result, const char* symbol) {
  if (result == kSuccess) return;
  const char* name = nullptr;
  driver().error_name.unchecked(result, &name);
  throw CudaError(std::string(symbol) + " failed with " + (name ? name : std::to_string(result)));
}

Handle primary_context(int device) {
  Handle context;
  driver().retain_primary_context(&context, device);
  return context;
}

void release_in_background(Handle context, std::function<void()> release) {
  if (exit_has_begun) return;
  ++pending_releases;
  std::thread([context, release = std::move(release)]() mutable {
    try {
      const ContextScope scope(context);
      const RelaxedCaptureScope relaxed;
      release();
    } catch (const CudaError&) {
      // The context is broken or the process is ending. Either frees everything.
    }
    release = nullptr;  // First, since what it owns may begin further releases.
    --pending_releases;
  }).detach();
}

void await_background_releases(double seconds) {
  using namespace std::chrono;
  const auto deadline = steady_clock::now() + duration<double>(seconds);
  while (pending_releases > 0 && steady_clock::now() < deadline) {
    std::this_thread::sleep_for(milliseconds(1));
  }
}

void prepare_for_exit() {
  exit_has_begun = true;
  await_background_releases(2);
}

bool is_exiting() { return exit_has_begun; }

}  // namespace deep_ep_fast::cu
