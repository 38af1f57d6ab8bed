"""A second reference that takes the fast path's place, so that a link can be cut without a GPU."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from deep_ep_reference import Call, Counters, StoreGroup, Topology, validation
from deep_ep_reference.rendezvous import meet_group

from ..diagnosis.flight_recorder import FlightRecorder
from ..diagnosis.records import GpuProgress, Wait
from ..interface import Form, Request, Result, Step
from ..runtime.reference import Reference

_PROTOCOL = "throughput"


class StandIn(Reference):
    """Has what a session uses of a `FastBackend`. All ranks build it together."""

    name, device, index, arena = "fast", torch.device("cpu"), None, None

    def __init__(self, group: dist.ProcessGroup, topology: Topology) -> None:
        super().__init__(group, topology, meet_group(group, "stand-in", 30))
        self.launcher = SimpleNamespace(
            kernel_status=_Status(self),
            has_failed_in_replay=False,
            endpoint=SimpleNamespace(has_ended=lambda: True),
        )
        self.deaf_to: int | None = None  # The rank whose link to this one is cut.
        self.epoch, self.operation, self.timeout = 0, "a call", 0.0

    def prepare(self, call: Call, form: Form) -> Step:
        step = super().prepare(call, form)

        def counted(request: Request) -> Result:
            self.epoch, self.operation = self.epoch + 1, call.signature.operation
            return step(request)

        return counted

    def drain(self, timeout: float) -> None:
        """The peers have what they need, and this rank finds out that it has not."""
        if self.deaf_to is not None and self.failure() is None:
            self.timeout, rank = timeout, self._topology.rank
            self.abandon(validation.timed_out(self.operation, [self.deaf_to], timeout, rank))

    def counters(self) -> Counters:
        return Counters(self._topology.num_ranks)

    def recover(self, peers: StoreGroup, operation: str, timeout: float, resumes: bool) -> None:
        self.epoch = 0
        self.restart()

    def forget_failure(self) -> None:
        """`recover` has."""

    def release(self) -> None:
        """It holds nothing."""


class _Status:
    """A `KernelStatus`. With it, a report finds that all have sent, and blames the link."""

    has_rebuilding_peer = False

    def __init__(self, backend: StandIn) -> None:
        self._backend = backend

    def wait(self, flight_recorder: FlightRecorder) -> Wait | None:
        backend = self._backend
        if not backend.timeout or backend.deaf_to is None or backend.failure() is None:
            return None
        last, awaited = flight_recorder.entries({})[-1], [backend.deaf_to]
        return Wait(last.site, last.number, awaited, backend.timeout, _PROTOCOL, backend.epoch)

    def progress(self) -> GpuProgress:
        return GpuProgress({_PROTOCOL: self._backend.epoch}, {})

    def end_waits(self) -> None:
        """No kernel waits."""

    def await_idle(self, seconds: float) -> bool:
        return True

    def take_new_masks(self, flight_recorder: FlightRecorder) -> list[tuple[str, list[int]]]:
        return []
