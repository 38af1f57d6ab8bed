#include "order.h"

namespace deep_ep_fast {

using cu::driver;

void KernelOrder::create() {
  for (cu::Handle* event : {&last_call_, &last_captured_call_, &scratch_event_}) {
    driver().create_event(event, cu::kEventWithoutTiming);
  }
}

void KernelOrder::destroy() const {
  for (const cu::Handle event : {last_call_, last_captured_call_, scratch_event_})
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

void KernelOrder::begin(cu::Handle stream, u64 capture, Replays replays) {
  const bool uses_event = capture == 0 || replays == Replays::kOrdered;
  if (capture != 0) {
    (uses_event ? has_ordered_graphs_ : has_unordered_graphs_) = true;
    if (capture == last_capture_ && stream != last_captured_stream_) {
      driver().stream_wait(stream, last_captured_call_, 0);
    }
  }
  // A graph replays on whichever stream launches it. So once there are ordered graphs, being on the
  // stream of the last call no longer proves the order.
  if (uses_event && (has_ordered_graphs_ || stream != last_stream_)) {
    driver().stream_wait(stream, last_call_, capture != 0 ? cu::kExternalEvent : 0);
  }
}

void KernelOrder::end(cu::Handle stream, u64 capture, Replays replays) {
  const auto record = driver().record_event.unchecked;  // It fails only if the launches have.
  if (capture == 0) {
    record(last_call_, stream, 0);
    last_stream_ = stream;
    return;
  }
  if (replays == Replays::kOrdered) record(last_call_, stream, cu::kExternalEvent);
  record(last_captured_call_, stream, 0);  // Adds no node, only an edge if awaited.
  last_capture_ = capture, last_captured_stream_ = stream;
}

void KernelOrder::include(cu::Handle stream) {
  driver().stream_wait(stream, last_call_, 0);
  driver().record_event(last_call_, stream, 0);
  last_stream_ = stream;
}

bool KernelOrder::has_ended() const {
  const cu::Result result = driver().query_event.unchecked(last_call_);
  if (result != cu::kNotReady) cu::check(result, "earlier work on this GPU");
  return result == cu::kSuccess;
}

}  // namespace deep_ep_fast
