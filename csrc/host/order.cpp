#include "order.h"

namespace deep_ep_fast {

using cu::driver;

void KernelOrder::create() {
  for (cu::Handle* event : {&mark_, &capture_mark_, &scratch_event_}) {
    driver().create_event(event, cu::kEventWithoutTiming);
  }
}

void KernelOrder::destroy() const {
  for (const cu::Handle event : {mark_, capture_mark_, scratch_event_})
    driver().destroy_event(event);
}

u64 KernelOrder::capture_of(cu::Handle stream) {
  int is_capturing;
  u64 id = 0;
  driver().capture_info(stream, &is_capturing, &id, nullptr, nullptr, nullptr);
  return is_capturing ? id + 1 : 0;
}

void KernelOrder::follow(cu::Handle stream, cu::Handle other) {
  if (other == stream) return;
  driver().record_event(scratch_event_, other, 0);
  driver().stream_wait(stream, scratch_event_, 0);
}

void KernelOrder::launch(const Kernel& kernel, Grid grid, void** parameters, cu::Handle stream,
                         u64 capture, Replays replays) {
  // A graph replays on whichever stream launches it, so once there are ordered ones it is the mark
  // that keeps the order, and not the last stream.
  const bool uses_mark = capture == 0 || replays == Replays::kOrdered;
  const unsigned flags = capture != 0 ? cu::kExternalEvent : 0;
  if (capture != 0) {
    (uses_mark ? has_ordered_graphs_ : has_unordered_graphs_) = true;
    if (capture == last_capture_ && stream != last_captured_stream_) {
      driver().stream_wait(stream, capture_mark_, 0);
    }
  }
  if (uses_mark && (has_ordered_graphs_ || stream != last_stream_)) {
    driver().stream_wait(stream, mark_, flags);
  }

  const cu::LaunchAttribute early{cu::kProgrammaticStreamSerialization, 1, {}};
  const cu::LaunchConfig config{
      {grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream, &early,
      grid.starts_early};
  driver().launch(&config, kernel.function, parameters, nullptr);

  if (uses_mark) driver().record_event(mark_, stream, flags);
  if (capture == 0) {
    last_stream_ = stream;
  } else {
    driver().record_event(capture_mark_, stream, 0);  // Adds no node, only an edge if awaited.
    last_capture_ = capture, last_captured_stream_ = stream;
  }
}

void KernelOrder::include(cu::Handle stream) {
  driver().stream_wait(stream, mark_, 0);
  driver().record_event(mark_, stream, 0);
  last_stream_ = stream;
}

bool KernelOrder::has_ended() const {
  const cu::Result result = driver().query_event.unchecked(mark_);
  if (result != cu::kNotReady) cu::check(result, "earlier work on this GPU");
  return result == cu::kSuccess;
}

}  // namespace deep_ep_fast
