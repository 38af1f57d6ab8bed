// Heartbeats between ranks, which keep a timeout from masking a rank that is only held up.
//
// A rank that dies in mid-call may have sent to only some peers. Those go on to the next call,
// where they wait for the peers that still wait for the dead rank. So a waiting rank tells its
// peers where it waits and for how long, and peers that are ahead of it extend their deadline by
// that long.
#pragma once

#include "../../protocol.h"

namespace deep_ep_fast {

// Orders the waits of different ranks: 2 * the low-latency epoch, plus 1 once that call is sent.
using Position = u64;

// A heartbeat is one word: the position, the generation, and in the low `kPlaceShift` bits the time
// waited, in ticks of 2^kTickBits ns.
template <int kTickBits, int kPlaceShift>
class PeerHeartbeat {
 public:
  static __device__ u64 ticks_in(u64 ns) { return ns >> kTickBits; }

  static __device__ u64 word(Position position, u32 generation, u64 ticks) {
    return (position << kGenerationBits | generation % kGenerations) << kPlaceShift | ticks;
  }

  // The extra time that a rank waiting at `position` gives the sender of `word`. It is 0 unless the
  // sender waits at an earlier position.
  static __device__ u64 extension_ns(u64 word, Position position, u32 generation) {
    const u64 place = word >> kPlaceShift;
    const u32 generations_behind = (generation - place) % kGenerations;
    const u64 lag = (position - (place >> kGenerationBits)) % kPositions;
    const bool is_earlier =
        generations_behind == 1 || (generations_behind == 0 && lag - 1 <= 2 * kRecvSlots);
    return is_earlier ? word % (1ull << kPlaceShift) << kTickBits : 0;
  }

 private:
  static constexpr int kGenerationBits = 4;
  static constexpr u64 kGenerations = 1 << kGenerationBits;
  static constexpr u64 kPositions = 1ull << (64 - kPlaceShift - kGenerationBits);
};

// The wait after which a silent rank is masked.
__device__ inline u64 mask_deadline_ns(const Call& call, u64 extension_ns) {
  return call.timeout_ns + min(extension_ns, 2 * call.timeout_ns);
}

// The wait after which the call fails. It is longer than any mask deadline.
__device__ inline u64 longest_wait_ns(const Call& call) {
  return call.timeout_ns * (call.masks ? 4 : 1);
}

}  // namespace deep_ep_fast
