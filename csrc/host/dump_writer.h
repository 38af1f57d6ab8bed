// Copies a rank's dump from memory to its file. A thread does all the I/O, so whatever happens to
// the file or to its file system, the job neither waits nor gets a signal.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace deep_ep_fast {

// No method waits for the file system. In a forked child, none touches the file.
class DumpWriter {
 public:
  // `image` is the file's first content. Calls change the part from `calls_offset` on.
  // With `checks_owner`, a folder that is a link or another user's is refused.
  DumpWriter(const std::string& path, const std::string& image, size_t calls_offset,
             bool checks_owner);
  DumpWriter(const DumpWriter&) = delete;
  ~DumpWriter();  // The thread writes what is left, and ends.

  // The image, and one more byte. Whoever changes the image calls `wake` if that byte is set.
  // It is clear while calls keep coming, so that they make no system call.
  char* memory();
  size_t memory_bytes() const;

  uint64_t wake();                             // Returns a ticket.
  uint64_t set_tail(const std::string& tail);  // What follows the image in the file.
  uint64_t remove();
  bool has_served(uint64_t ticket) const;  // Also true once the thread has ended.
  std::string error() const;               // Why the file could not be created.

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;  // The thread may outlive this object.
};

}  // namespace deep_ep_fast
