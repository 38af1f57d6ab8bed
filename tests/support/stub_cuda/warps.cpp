// Runs a kernel's threads as fibers, each until it has to wait for others. Blocks run one after
// another, so a kernel that needs two resident blocks hangs. Blocks and warps take turns in
// changing orders. Memory is the CPU's, so a missing fence goes unnoticed.
#undef _FORTIFY_SOURCE  // It forbids a longjmp to another stack.

#include "warps.h"

#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace deep_ep_fast {
alignas(128) thread_local char shared_memory[228 << 10];
}

namespace stub {
namespace {

constexpr unsigned kMaxThreads = 1024, kStackBytes = 64 << 10, kStepsInTurn = 8;
constexpr char kGarbage = 0x5a;

enum State { kReady, kAtWarpBarrier, kAtBlockBarrier, kYielded, kEnded, kNumStates };

struct Warp {
  std::uint64_t passed[32], results[32];
};

jmp_buf scheduler, fibers[kMaxThreads];
State states[kMaxThreads];
Warp warps[kMaxThreads / 32];
bool has_vote, had_vote;
Kernel kernel;
void** parameters;
std::minstd_rand chance;

void pause(State state) {
  states[threadIdx.x] = state;
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    pause(kEnded);
    kernel(parameters[0], parameters[1]);
  }
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1);
}

void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, what);
  std::abort();
}

// Gives the warp a turn, and returns the state that it is then in as a whole.
State run_warp(unsigned index) {
  State* const lanes = states + 32 * index;
  for (unsigned step = 0; step < kStepsInTurn; ++step) {
    unsigned counts[kNumStates] = {};
    for (unsigned i = 0, flip = chance() % 2 * 31; i < 32; ++i) {
      const unsigned lane = i ^ flip;
      if (lanes[lane] == kReady || lanes[lane] == kYielded) resume(32 * index + lane);
      ++counts[lanes[lane]];
    }
    if (counts[kYielded] != 0) return kYielded;
    if (counts[kAtWarpBarrier] == 0) return counts[kEnded] == 32 ? kEnded : kAtBlockBarrier;
    if (counts[kAtWarpBarrier] != 32) fail("some lanes have left out a step of their warp");
    std::memcpy(warps[index].results, warps[index].passed, sizeof(Warp::passed));
    std::fill_n(lanes, 32, kReady);
  }
  return kReady;
}

void run_block() {
  const unsigned num_warps = blockDim.x / 32;
  std::fill_n(states, blockDim.x, kReady);
  State of_warp[kMaxThreads / 32] = {};
  for (;;) {
    unsigned counts[kNumStates] = {};
    for (unsigned i = 0, first = chance(); i < num_warps; ++i) {
      const unsigned warp = (first + i) % num_warps;
      if (of_warp[warp] == kReady || of_warp[warp] == kYielded) of_warp[warp] = run_warp(warp);
      ++counts[of_warp[warp]];
    }
    if (counts[kEnded] == num_warps) return;
    if (counts[kReady] != 0) continue;
    if (counts[kYielded] != 0) {
      usleep(20);
      continue;
    }
    had_vote = has_vote, has_vote = false;
    std::replace(states, states + blockDim.x, kAtBlockBarrier, kReady);
    std::replace(of_warp, of_warp + num_warps, kAtBlockBarrier, kReady);
  }
}

}  // namespace

const std::uint64_t* exchange(std::uint64_t value) {
  Warp& warp = warps[threadIdx.x / 32];
  warp.passed[threadIdx.x % 32] = value;
  pause(kAtWarpBarrier);
  return warp.results;
}

bool vote(bool value) {
  has_vote |= value;
  pause(kAtBlockBarrier);
  return had_vote;
}

void yield() { pause(kYielded); }

void run(Kernel function, void** arguments, unsigned blocks, unsigned threads,
         unsigned shared_bytes) {
  using deep_ep_fast::shared_memory;
  static std::mutex mutex;
  static unsigned num_fibers = 0;
  const std::lock_guard lock(mutex);
  if (blocks == 0 || threads % 32 != 0 || threads > kMaxThreads || shared_bytes > 227 << 10) {
    fail("no GPU could launch this grid");
  }
  for (; num_fibers < threads; ++num_fibers) threadIdx.x = num_fibers, start_fiber();
  kernel = function, parameters = arguments, gridDim.x = blocks, blockDim.x = threads;
  char* const beyond = shared_memory + shared_bytes;
  for (unsigned i = 0, first = chance(); i < blocks; ++i) {
    blockIdx.x = (first + i) % blocks;
    std::memset(shared_memory, kGarbage, shared_bytes + 1024);
    run_block();
    if (std::count(beyond, beyond + 1024, kGarbage) != 1024) fail("shared memory was overrun");
  }
}

}  // namespace stub
