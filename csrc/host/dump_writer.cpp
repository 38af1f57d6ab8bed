#include "dump_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <limits>
#include <mutex>
#include <system_error>

#include "thread.h"

namespace deep_ep_fast {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// After a call the thread polls, with naps that double, until calls have paused for kQuiet.
constexpr Clock::duration kShortestNap = 250us, kLongestNap = 4ms, kQuiet = 50ms;
constexpr Clock::duration kRepairPeriod = 1s;
constexpr size_t kBlockBytes = 256;  // One call's entry.

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

[[noreturn]] void fail(int error, const std::string& path) {
  throw std::system_error(error, std::generic_category(), path);
}

void make_folder(const std::string& folder, mode_t mode) {
  if (folder.empty() || mkdir(folder.c_str(), mode) == 0 || errno != ENOENT) return;
  make_folder(parent_of(folder), 0777);
  mkdir(folder.c_str(), mode);
}

// Gives this thread descriptors of its own (Linux 5.9). Otherwise each child process inherits the
// file, and closing it there waits for a file system that hangs.
void unshare_descriptors() {
#ifdef SYS_close_range
  constexpr unsigned kUnshare = 1 << 1;  // CLOSE_RANGE_UNSHARE, which older headers lack.
  syscall(SYS_close_range, 0, ~0u, kUnshare);
#endif
}

class File {
 public:
  File(const std::string& path, bool checks_owner) {
    const std::string folder = parent_of(path);
    make_folder(folder, 0700);
    struct stat found;
    if (checks_owner && lstat(folder.c_str(), &found) == 0 &&
        (!S_ISDIR(found.st_mode) || found.st_uid != getuid())) {
      throw std::runtime_error(folder + " is not a folder of this user's");
    }
    descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor_ < 0) fail(errno, folder);
  }
  File(const File&) = delete;
  ~File() { close(descriptor_); }

  // Writes what differs from the known content. Returns errno, and then tries again next time.
  int update(const std::string& wanted) {
    size_t begin = 0, end = wanted.size();
    if (known_.size() == end) {
      const auto is_same = [&](size_t at, size_t bytes) {
        return known_.compare(at, bytes, wanted, at, bytes) == 0;
      };
      while (begin < end && is_same(begin, kBlockBytes)) begin += kBlockBytes;
      while (begin + kBlockBytes < end && is_same(end - kBlockBytes, kBlockBytes)) {
        end -= kBlockBytes;
      }
    }
    known_.resize(wanted.size());
    while (begin < end) {
      const ssize_t done = pwrite(descriptor_, &wanted[begin], end - begin, begin);
      if (done <= 0) {
        known_.clear();
        return done < 0 ? errno : EIO;
      }
      std::memcpy(&known_[begin], &wanted[begin], done);
      begin += done;
    }
    return 0;
  }

  // Another process may have truncated or overwritten the file.
  void reread() {
    known_.resize(std::max<ssize_t>(pread(descriptor_, known_.data(), known_.size(), 0), 0));
  }

 private:
  int descriptor_;
  std::string known_;
};

}  // namespace

struct DumpWriter::Shared {
  Shared(const std::string& path, const std::string& image, size_t calls_offset)
      : path(path), image_bytes(image.size()), calls_offset(calls_offset), memory(image + '\0') {}

  const pid_t owner = getpid();
  const std::string path;
  const size_t image_bytes, calls_offset;
  std::string memory;

  std::mutex mutex;  // Guards the next four fields. It is never held during I/O.
  uint64_t last_ticket = 0;
  std::string new_tail;
  bool stops = false, removes = false;
  std::condition_variable has_request;

  std::string error;  // Written before `served` is released for the last time.
  std::atomic<uint64_t> served{0};
  static constexpr uint64_t kEnded = std::numeric_limits<uint64_t>::max();

  // Returns what the flag was.
  bool set_asleep(bool value) {
    return __atomic_exchange_n(&memory[image_bytes], char(value), __ATOMIC_SEQ_CST);
  }

  template <class Change>
  uint64_t request(Change change) {
    set_asleep(false);
    if (getpid() != owner) return 0;  // A child has no thread, and may have inherited a held lock.
    const std::lock_guard lock(mutex);
    change();
    has_request.notify_one();
    return ++last_ticket;
  }

  // Returns whether a call has changed the image. Python writes it without a lock, so a block is
  // copied until it holds still. One that is torn all the same is mended by the next pass.
  bool take_snapshot(std::string& snapshot) const {
    bool has_calls = false;
    for (size_t at = 0; at < image_bytes; at += kBlockBytes) {
      const size_t bytes = std::min(kBlockBytes, image_bytes - at);
      while (std::memcmp(&snapshot[at], &memory[at], bytes) != 0) {
        std::memcpy(&snapshot[at], &memory[at], bytes);
        std::atomic_thread_fence(std::memory_order_seq_cst);  // The comparison must read anew.
        has_calls |= at >= calls_offset;
      }
    }
    return has_calls;
  }

  void serve(File& file, std::string& snapshot) {
    Clock::time_point polls_until, next_repair = Clock::now() + kRepairPeriod;
    Clock::duration nap = kShortestNap;
    std::unique_lock lock(mutex);
    while (!removes) {
      const uint64_t ticket = last_ticket;
      const bool is_last = stops;
      if (!new_tail.empty()) snapshot.replace(image_bytes, snapshot.npos, new_tail);
      new_tail.clear();
      lock.unlock();

      if (Clock::now() >= next_repair) {
        file.reread();
        next_repair = Clock::now() + kRepairPeriod;
      }
      if (take_snapshot(snapshot)) polls_until = Clock::now() + kQuiet;
      file.update(snapshot);
      served.store(ticket, std::memory_order_release);
      if (is_last) return;

      Clock::duration pause = nap;
      if (Clock::now() < polls_until) {
        set_asleep(false);
        nap = std::min(2 * nap, kLongestNap);
      } else {
        // Python has no fence between its write and its look at the flag. A call that just missed
        // the flag is found by one more pass, a nap later, when its write has long been visible.
        nap = kShortestNap;
        pause = set_asleep(true) ? kRepairPeriod : nap;
      }
      lock.lock();
      has_request.wait_for(lock, pause, [&] { return last_ticket != ticket; });
    }
  }

  void run(std::string snapshot, bool checks_owner) {
    unshare_descriptors();
    try {
      int failure = 0;
      {
        File file(path, checks_owner);
        failure = file.update(snapshot);
        if (failure == 0) serve(file, snapshot);
      }  // Closed first: NFS would keep an open file under another name.
      std::unique_lock lock(mutex);
      const bool unlinks = removes || failure != 0;
      lock.unlock();
      if (unlinks) unlink(path.c_str());
      if (failure != 0) fail(failure, parent_of(path));
    } catch (const std::exception& problem) {
      error = problem.what();
    }
    served.store(kEnded, std::memory_order_release);
  }
};

DumpWriter::DumpWriter(const std::string& path, const std::string& image, size_t calls_offset,
                       bool checks_owner)
    : shared_(std::make_shared<Shared>(path, image, calls_offset)) {
  const auto run = [shared = shared_, image, checks_owner] { shared->run(image, checks_owner); };
  if (!start_detached("deep-ep dump", run)) {
    shared_->error = "no thread can be started";
    shared_->served = Shared::kEnded;
  }
}

DumpWriter::~DumpWriter() {
  shared_->request([&] { shared_->stops = true; });
}

char* DumpWriter::memory() { return shared_->memory.data(); }

size_t DumpWriter::memory_bytes() const { return shared_->memory.size(); }

uint64_t DumpWriter::wake() {
  return shared_->request([] {});
}

uint64_t DumpWriter::set_tail(const std::string& tail) {
  return shared_->request([&] { shared_->new_tail = tail; });
}

uint64_t DumpWriter::remove() {
  return shared_->request([&] { shared_->removes = true; });
}

bool DumpWriter::has_served(uint64_t ticket) const {
  return shared_->served.load(std::memory_order_acquire) >= ticket;
}

std::string DumpWriter::error() const { return has_served(Shared::kEnded) ? shared_->error : ""; }

}  // namespace deep_ep_fast
