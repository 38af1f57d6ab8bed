"""Reads what kernels have told the host of their waits and their progress."""

import threading
from contextlib import suppress

from ..diagnosis.flight_recorder import SITE_BITS, FlightRecorder
from ..diagnosis.records import SIGNALS_PHASE, GpuProgress, State, Wait, name_call
from . import _native
from ._native import Phase

assert SITE_BITS == _native.SITE_BITS and Phase.SIGNALS.value << 32 == SIGNALS_PHASE

_LOW_LATENCY, _THROUGHPUT = "low latency", "throughput"
_LANES = {
    Phase.CREDITS: _LOW_LATENCY,
    Phase.ARRIVALS: _LOW_LATENCY,
    Phase.SIGNALS: _LOW_LATENCY,
    Phase.HEADERS: _THROUGHPUT,
    Phase.RINGS: _THROUGHPUT,
    Phase.CLOSING: _THROUGHPUT,
}
_BEFORE_SENDING = Phase.CREDITS, Phase.SIGNALS
_EPOCHS = 1 << 62  # What a progress record has room for.


class ReportStatus:
    """A `KernelStatus`. The report's memory goes with the endpoint, so `lock` guards it."""

    def __init__(self, endpoint: _native.Endpoint, num_ranks: int) -> None:
        self._endpoint, self._ranks = endpoint, range(num_ranks)
        self.lock = threading.RLock()
        self.report: _native.Report | None = endpoint.report
        self.has_rebuilding_peer = False

    def wait(self, flight_recorder: FlightRecorder) -> Wait | None:
        if (raw := self._earliest_wait()) is None:
            return None
        site, number = flight_recorder.look_up(raw.tag)
        awaited, phase = raw.awaited, raw.phase.value << 32 | raw.order
        seconds, epoch = raw.waited_ns / 1e9, raw.epoch % _EPOCHS
        return Wait(site, number, awaited, seconds, _LANES[raw.phase], epoch, phase)

    def progress(self) -> GpuProgress:
        with self.lock:
            records = [] if self.report is None else self.report.progress_records()
        sent, states = dict.fromkeys(_LANES.values(), 0), {}
        for tag, epoch, is_low_latency, is_finished in records:
            lane = _LOW_LATENCY if is_low_latency else _THROUGHPUT
            sent[lane] = max(sent[lane], epoch)
            if is_finished or is_low_latency:
                states[tag >> SITE_BITS] = State.FINISHED if is_finished else State.SENT
        if (raw := self._earliest_wait()) is not None and raw.phase not in _BEFORE_SENDING:
            sent[_LANES[raw.phase]] = max(sent[_LANES[raw.phase]], raw.epoch % _EPOCHS)
        return GpuProgress(sent, states)

    def end_waits(self) -> None:
        with self.lock:
            if self.report is not None:
                self._endpoint.set_abort()

    def await_idle(self, seconds: float) -> bool:
        with self.lock, suppress(_native.CudaError):  # A broken context runs nothing.
            return self.report is None or self._endpoint.await_idle(seconds)
        return True

    def take_new_masks(self, flight_recorder: FlightRecorder) -> list[tuple[str, list[int]]]:
        by_call: dict[int, list[int]] = {}
        with self.lock:
            for rank in self._ranks if self.report is not None else ():
                if tag := self._endpoint.take_new_masks(rank):
                    by_call.setdefault(tag, []).append(rank)
        return [(name_call(*flight_recorder.look_up(tag)), ranks) for tag, ranks in by_call.items()]

    def _earliest_wait(self) -> _native.Wait | None:
        with self.lock:
            return None if self.report is None else self.report.earliest_wait()
