// A rank that dies in mid-call may have sent to some peers only. They go on, and then wait for the
// peers that still wait for it. So waiting ranks say so, and get that much more time.
#pragma once

#include "../protocol.h"

namespace deep_ep_fast {

// Orders the waits of ranks: 2 * the inbox's epoch, plus 1 once that call is sent.
using Position = u64;

// One word that says where a rank waits, and in its low `kPlaceShift` bits for how many ticks.
template <int kTickBits, int kPlaceShift>
class Excuse {
 public:
  static __device__ u64 ticks_in(u64 ns) { return ns >> kTickBits; }

  static __device__ u64 word(Position position, u32 generation, u64 ticks) {
    return (position << kGenerationBits | generation % kGenerations) << kPlaceShift | ticks;
  }

  // The time that it earns from a rank at `position`: none, unless its wait comes before that.
  static __device__ u64 allowance_ns(u64 word, Position position, u32 generation) {
    const u64 place = word >> kPlaceShift;
    const u32 generations_behind = (generation - place) % kGenerations;
    const u64 lag = (position - (place >> kGenerationBits)) % kPositions;
    const bool is_earlier =
        generations_behind == 1 || (generations_behind == 0 && lag - 1 <= 2 * kInboxSlots);
    return is_earlier ? word % (1ull << kPlaceShift) << kTickBits : 0;
  }

 private:
  static constexpr int kGenerationBits = 4;
  static constexpr u64 kGenerations = 1 << kGenerationBits;
  static constexpr u64 kPositions = 1ull << (64 - kPlaceShift - kGenerationBits);
};

// After this a silent rank is masked.
__device__ inline u64 patience_ns(const Call& call, u64 allowance_ns) {
  return call.timeout_ns + min(allowance_ns, 2 * call.timeout_ns);
}

// After this, not even masking has ended the wait, and the call fails.
__device__ inline u64 longest_wait_ns(const Call& call) {
  return call.timeout_ns * (call.masks ? 4 : 1);
}

}  // namespace deep_ep_fast
