#include "exit.h"

#include <unistd.h>

#include <cstdlib>

namespace deep_ep_fast {

void remove_on_clean_exit(const std::string& path) {
  struct Removal {
    pid_t owner;  // A forked child inherits the handler.
    std::string path;
  };
  on_exit(
      [](int status, void* argument) {
        const Removal& removal = *static_cast<Removal*>(argument);
        if (status == 0 && removal.owner == getpid()) unlink(removal.path.c_str());
      },
      new Removal{getpid(), path});
}

}  // namespace deep_ep_fast
