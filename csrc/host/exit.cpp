#include "exit.h"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <future>
#include <memory>
#include <vector>

#include "thread.h"

namespace deep_ep_fast {
namespace {

constexpr std::chrono::milliseconds kLongestWait{500};

struct Removals {
  pid_t owner;  // A forked child inherits the handler.
  std::vector<std::string> paths;
};

// On a thread, because the file system may hang.
void remove_all(int status, void* argument) {
  const auto* removals = static_cast<Removals*>(argument);
  if (status != 0 || removals->owner != getpid()) return;
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> future = done->get_future();
  const auto remove = [removals, done] {
    for (const std::string& path : removals->paths) unlink(path.c_str());
    done->set_value();
  };
  if (start_detached("deep-ep exit", remove)) future.wait_for(kLongestWait);
}

}  // namespace

void remove_on_clean_exit(const std::string& path) {
  static Removals* removals = nullptr;  // Guarded by the GIL, and never freed.
  if (removals == nullptr || removals->owner != getpid()) {
    removals = new Removals{getpid(), {}};
    on_exit(remove_all, removals);
  }
  removals->paths.push_back(path);
}

}  // namespace deep_ep_fast
