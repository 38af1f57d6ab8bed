#include "fabric_endpoint.h"

#include <algorithm>

namespace deep_ep_fast {

using cu::driver;

void FabricEndpoint::attach(const Fabric& fabric, const Atlas& atlas) {
  const cu::ContextScope scope(context_);
  fabric_ = fabric;
  fabric_.report = report_on_device_;
  group_ = {&control().has_moved_rows, &control().atlas, fabric.rank, fabric.num_ranks};
  driver().set_bytes(fabric_.window.own, 0, sizeof(FabricControl), stream_);
  upload(control().atlas, atlas);
}

void FabricEndpoint::reset(u32 generation, u64 stamp_salt) {
  const cu::ContextScope scope(context_);
  generation_ = generation % kMaxGenerations;
  fabric_.stamp_salt = stamp_salt;
  clear_report();
  FabricControl& ours = control();
  driver().set_bytes(fabric_.window.own, 0, offsetof(FabricControl, atlas), stream_);
  // As if all ranks had run the mask kernel's restart.
  const u64 first = u64{generation_} << kEpochBits;
  u64 words[kMaxRanks];
  std::fill_n(words, kMaxRanks, first);
  upload(ours.greetings, words);
  for (int slot = 0; slot < kInboxSlots; ++slot) {
    std::fill_n(words, kMaxRanks, first + slot + 1);
    upload(ours.emptied[slot], words);
  }
  upload(ours.failure, healthy_word(generation_));
  upload(ours.step, u64{generation_} << kStepBits);
  upload(ours.clock, first + kInboxSlots);
  order_.include(stream_);
}

void FabricEndpoint::launch(const Kernel& kernel, Grid grid, void* args, u64 work_stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  order_.follow(stream_, reinterpret_cast<cu::Handle>(work_stream));
  void* parameters[] = {&fabric_, args};
  order_.launch(kernel, grid, parameters, stream_, KernelOrder::capture_of(stream_),
                Replays::kOrdered);
}

bool FabricEndpoint::launch_decode(const DecodeKernels& kernels, bool sends, bool receives,
                                   DecodeArgs args, u64 stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  const auto on = reinterpret_cast<cu::Handle>(stream);
  const u64 capture = KernelOrder::capture_of(on);
  args.is_captured = capture != 0;
  if (args.is_captured) args.call.tag %= 1 << kSiteBits;
  void* parameters[] = {&fabric_, &args};
  const size_t half = kernels.size() / 2;
  for (size_t i = sends ? 0 : half; i < (receives ? kernels.size() : half); ++i) {
    order_.launch(kernels[i].first, kernels[i].second, parameters, on, capture,
                  Replays::kLeftToCaller);
  }
  return args.is_captured;
}

void FabricEndpoint::launch_mask(const Kernel& kernel, FabricMaskArgs args, u64 stream) {
  check_not_released();
  const cu::ContextScope scope(context_);
  const auto on = reinterpret_cast<cu::Handle>(stream);
  if (args.restarts) ++generation_;
  args.generation = generation_;
  void* parameters[] = {&fabric_, &args};
  order_.launch(kernel, {1, 32, 0}, parameters, on, KernelOrder::capture_of(on),
                Replays::kLeftToCaller);
}

void FabricEndpoint::release() {
  if (is_released_) return;
  release_with([] {
    cu::Address address;
    driver().allocate(&address, 1);
    driver().free(address);
  });
}

}  // namespace deep_ep_fast
