"""Orders an operation's work and memory between the caller's and the communication stream."""

from collections.abc import Iterable

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError

from .events import EventHandle, EventOverlap


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def cuda_event_of(previous_event: object) -> torch.cuda.Event | None:
    event = previous_event.event if isinstance(previous_event, EventOverlap) else previous_event
    if isinstance(event, EventHandle):
        return event.cuda_event
    if event is None or isinstance(event, torch.cuda.Event):
        return event
    raise ArgumentError(
        f"previous_event must be an EventOverlap or EventHandle, not {type(event).__name__}."
    )


class StreamOrder:
    """Throughput kernels run on `comm`, each behind the stream that is current at its launch.

    A plain synchronous call leaves the caller's stream current, so its tensors are the caller's.
    Any other call makes `comm` current. If it allocated on the caller's stream, it could be handed
    memory that work after `previous_event` still uses, or that deterministic mode is yet to fill.
    """

    def __init__(
        self, comm: torch.cuda.Stream, previous_event: torch.cuda.Event | None, on_comm: bool
    ) -> None:
        self._comm = comm
        self._caller = torch.cuda.current_stream(comm.device)
        self._scope = None
        if on_comm or previous_event is not None:
            comm.wait_event(previous_event or self._caller.record_event())
            self._scope = torch.cuda.stream(comm)
            self._scope.__enter__()

    def finish(
        self, inputs: Iterable[Tensor], results: Iterable[Tensor | None], leaves_wait: bool
    ) -> EventHandle | None:
        if self._scope is not None:
            for tensor in inputs:
                tensor.record_stream(self._comm)
            for result in results:
                if result is not None:
                    result.record_stream(self._caller)
            self._scope.__exit__(None, None, None)
        if leaves_wait:
            return EventHandle(self._comm)
        if not self._is_comm_outside_capture():
            self._caller.wait_stream(self._comm)
        return None

    def _is_comm_outside_capture(self) -> bool:
        """Then nothing was launched on it, and a capture cannot wait for an outsider."""
        if not is_capturing():
            return False
        with torch.cuda.stream(self._comm):
            return not is_capturing()
