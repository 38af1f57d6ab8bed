// Python's exit handlers cannot see the status that the process ends with. The C library's can.
#pragma once

#include <string>

namespace deep_ep_fast {

void remove_on_clean_exit(const std::string& path);

}  // namespace deep_ep_fast
