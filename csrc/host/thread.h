// Threads for work that may block for ever, which nobody therefore joins.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <system_error>
#include <thread>

namespace deep_ep_fast {

// Returns false if the process is out of threads. The thread takes no signals: the program's must
// interrupt the program's own threads, and SIGXFSZ from a write must not end the process.
template <class Function>
bool start_detached(const char* name, Function function) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // The thread inherits the mask.
  bool has_started = true;
  try {
    std::thread([name, function] {
      pthread_setname_np(pthread_self(), name);
      function();
    }).detach();
  } catch (const std::system_error&) {
    has_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return has_started;
}

}  // namespace deep_ep_fast
