// What kernels.h needs of the scheduler in warps.cpp.
#pragma once

#include <cstdint>

struct Dim {
  unsigned x;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

namespace stub {

// Waits for the warp's other lanes, and returns the values that all 32 have passed.
const std::uint64_t* exchange(std::uint64_t value);

// Waits for the block's other threads, and returns whether any has passed true.
bool vote(bool value);

void yield();  // Lets the other threads run, and the other ranks.

using Kernel = void (*)(void*, void*);
void run(Kernel kernel, void** parameters, unsigned blocks, unsigned threads,
         unsigned shared_bytes);

}  // namespace stub
