// Sets of ranks, and values for each rank. In a warp, lane l handles ranks l, l + 32 and so on,
// which are *its* ranks.
//
// Kernels are compiled for the kind of group that they serve, since decode's time grows with its
// code. Up to 32 ranks a set is one word, and every loop in this file is one step.
#pragma once

#include "ptx.cuh"

#ifndef RANK_WORDS
#define RANK_WORDS 1
#define HAS_NETWORK 0
#define PEER_ATOMICS 1
#endif
#ifndef MAY_RELAY
#define MAY_RELAY 0
#endif

namespace deep_ep_fast {

constexpr int kRankWords = RANK_WORDS;
constexpr bool kHasNetwork = HAS_NETWORK;
// Whether atomics reach every peer's memory. They cross neither PCIe nor the network.
constexpr bool kPeerAtomics = PEER_ATOMICS && !HAS_NETWORK;
// Whether the kernels can run on rail-only links. Decode's never do, and so lack that code.
constexpr bool kMayRelay = MAY_RELAY;
constexpr bool kIsWideNode = kRankWords > 1 && !kHasNetwork;  // It has more ranks than lanes.

__device__ inline u32 word_of(u32 rank) { return kRankWords == 1 ? 0 : rank / 32; }

// It has no constructor, so that it can lie in shared memory. A warp's lanes share one set.
struct RankSet {
  u32 words[kRankWords];

  template <class WordAt>
  static __device__ RankSet of_words(WordAt word_at) {
    RankSet set;
#pragma unroll 1
    for (int word = 0; word < kRankWords; ++word) set.words[word] = word_at(word);
    return set;
  }
  static __device__ RankSet below(int count) {
    return of_words([=](int word) {
      const int bits = kRankWords == 1 ? count : min(count - 32 * word, 32);
      return kRankWords > 1 && bits <= 0 ? 0 : kAllLanes >> (32 - bits);
    });
  }
  static __device__ RankSet only(u32 rank) {
    return of_words([=](int word) { return word == word_of(rank) ? 1u << rank % 32 : 0; });
  }

  // By a whole warp, whose lanes ask about their own ranks. `is_in` must not synchronize it.
  template <class IsIn>
  __device__ RankSet where(IsIn is_in) const {
    return of_words([&](int word) {
      return ballot((words[word] >> lane_id() & 1) && is_in(32 * word + lane_id()));
    });
  }

  // Each lane visits its own ranks, so `visit` must not synchronize the warp.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int word = 0; word < kRankWords; ++word) {
      if (words[word] >> lane_id() & 1) visit(32 * word + lane_id());
    }
  }

  __device__ bool has(u32 rank) const { return words[word_of(rank)] >> rank % 32 & 1; }
  __device__ void add(u32 rank) { words[word_of(rank)] |= 1u << rank % 32; }
  __device__ int first_word() const {  // That is not 0, or else the last.
    int word = 0;
    while (word + 1 < kRankWords && words[word] == 0) ++word;
    return word;
  }
  __device__ bool any() const { return words[first_word()] != 0; }
  __device__ u32 size() const {
    u32 total = 0;
    for (const u32 word : words) total += __popc(word);
    return total;
  }
  // The rank that has `index` others below it, or -1.
  __device__ int at(u32 index) const {
    for (int word = 0; word < kRankWords; index -= __popc(words[word++])) {
      if (index < __popc(words[word])) return 32 * word + __fns(words[word], 0, index + 1);
    }
    return -1;
  }
  // By a whole warp, whose lanes differ in their sets.
  __device__ RankSet of_any_lane() const {
    return of_words([&](int word) { return __reduce_or_sync(kAllLanes, words[word]); });
  }

  __device__ RankSet operator|(const RankSet& other) const {
    return of_words([&](int word) { return words[word] | other.words[word]; });
  }
  __device__ RankSet operator&(const RankSet& other) const {
    return of_words([&](int word) { return words[word] & other.words[word]; });
  }
  __device__ RankSet operator-(const RankSet& other) const {
    return of_words([&](int word) { return words[word] & ~other.words[word]; });
  }

  __device__ void store(u32* target) const {
#pragma unroll 1
    for (int word = 0; word < kRankWords; ++word) store_relaxed(target + word, words[word]);
  }
};

// A lane keeps the values of its own ranks.
template <class T>
struct PerRank {
  T values[kRankWords];

  template <class ValueOf>
  static __device__ PerRank of(ValueOf value_of) {
    PerRank all;
#pragma unroll 1
    for (int word = 0; word < kRankWords; ++word)
      all.values[word] = value_of(32 * word + lane_id());
    return all;
  }

  __device__ T& operator[](u32 own_rank) { return values[word_of(own_rank)]; }
  __device__ const T& operator[](u32 own_rank) const { return values[word_of(own_rank)]; }
  // By a whole warp, whose lanes may ask about any ranks. A negative one gets 0.
  __device__ T get(int rank) const {
    T found{};
    for (int word = 0; word < kRankWords; ++word) {
      const T value = from_lane(values[word], rank & 31);
      if (rank >= 0 && word_of(rank) == word) found = value;
    }
    return found;
  }
};

// Rows that lie rank after rank. Methods are called by a whole warp.
class RowsByRank {
 public:
  u32 total = 0;

  // A negative count stands for none.
  template <class CountOf>
  __device__ explicit RowsByRank(CountOf count_of)
      : counts_(PerRank<u32>::of([&](int rank) { return max(i32(count_of(rank)), 0); })) {
    ends = PerRank<u32>::of([&](int rank) {
      const u32 end = total + running_sum(counts_[rank]);
      return total = from_lane(end, 31), end;
    });
  }

  __device__ u32 rank_of(u32 row) const {
    u32 rank = 0;
    for (const u32 end : ends.values) rank += __popc(ballot(end <= row));
    return rank;
  }
  __device__ u32 own_first_row(u32 own_rank) const { return ends[own_rank] - counts_[own_rank]; }
  __device__ u32 first_row(u32 rank) const { return from_lane(own_first_row(rank), rank % 32); }

  PerRank<u32> ends;

 private:
  const PerRank<u32> counts_;
};

}  // namespace deep_ep_fast
