"""This rank's state in one group. Any thread can take a snapshot of it, at any moment."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch.distributed as dist

from deep_ep_reference import EPError, PeerTimeout, Progress
from deep_ep_reference.validation import first_line

from . import processes
from .dumps import DumpFile
from .flight_recorder import FlightRecorder
from .records import SIGNALS_PHASE, GpuProgress, Group, Identity, RankSnapshot, Site, Wait

_LONGEST_FAILURE, _LONGEST_REPORT = 400, 6000


class KernelStatus(Protocol):
    """The kernels' waits and progress. They lie in host memory, so reading needs no CUDA call."""

    has_rebuilding_peer: bool

    def wait(self, flight_recorder: FlightRecorder) -> Wait | None: ...

    def progress(self) -> GpuProgress: ...

    def end_waits(self) -> None:
        """Kernels that wait for a peer give up, as if their time had run out."""

    def await_idle(self, seconds: float) -> bool:
        """Whether the queued kernels end within that time. Only this method calls into CUDA."""

    def take_new_masks(self, flight_recorder: FlightRecorder) -> list[tuple[str, list[int]]]:
        """Each call whose timeout has masked ranks since the last look, and those ranks."""


class RankState:
    def __init__(self, group: dist.ProcessGroup, uses_gpu: bool) -> None:
        self.group = Group(_name_of(group), group.size())
        self.file = DumpFile(self.group, group.rank())
        path = None if self.file.path is None else str(self.file.path)
        self.identity = processes.identify(group.rank(), uses_gpu)._replace(dump=path)
        self.file.write_head(self.group, self.identity)
        self.flight_recorder, self.progress = FlightRecorder(self.file), Progress(group.size())
        self.identities: dict[int, Identity] = {}
        self.kernel_status: KernelStatus | None = None
        self.failure: EPError | None = None
        self.masks: deque[str] = deque(maxlen=4)

    def name_job(self, rendezvous: str) -> None:
        self.group = self.group._replace(token=rendezvous.rpartition("/")[2])
        self.file.write_head(self.group, self.identity)

    def wait(self) -> Wait | None:
        """The current wait: a kernel's, unless that has failed and the host is in a new wait."""
        host, kernels = self.progress.wait, self.kernel_status
        has_moved_on = host is not None and self.failure is not None
        wait = None if kernels is None or has_moved_on else kernels.wait(self.flight_recorder)
        if wait is not None or host is None:
            return wait
        entries = self.flight_recorder.entries({})
        place, number = (entries[-1].site.place, entries[-1].number) if entries else ("?", 1)
        phase = SIGNALS_PHASE * host.is_for_signals
        return Wait(Site(host.operation, place), number, host.awaited, host.seconds, phase=phase)

    def snapshot(self, has_stack: bool = True) -> RankSnapshot:
        snapshot = self.status(has_stack)
        snapshot.entries = self.flight_recorder.entries(dict(snapshot.states))
        return snapshot

    def save(self, has_stack: bool) -> None:
        self.file.write_status(self.status(has_stack))

    def save_ending(self, ending: str, error: BaseException | None) -> RankSnapshot:
        snapshot = replace(self.snapshot(has_stack=False), ending=ending)
        if error is not None:
            snapshot.ending += f" after {_describe_error(error)}"
            snapshot.stack = processes.stack_at(error)
        self.file.write_status(snapshot)
        return snapshot

    def status(self, has_stack: bool) -> RankSnapshot:
        """A snapshot without the entries, which reach the dump by themselves."""
        kernels, failure = self.kernel_status, self.failure
        sent, states = GpuProgress({}, {}) if kernels is None else kernels.progress()
        snapshot = RankSnapshot(self.identity, time.time(), wait=self.wait(), sent=sent)
        snapshot.masks, snapshot.states = list(self.masks), list(states.items())
        if has_stack:
            snapshot.stack = processes.stack_of(self.flight_recorder.thread)
        if failure is not None:
            snapshot.failure = _describe_error(failure)
            # A one-line timeout has no report yet. `explain` can write a better one from the dumps.
            if not isinstance(failure, PeerTimeout) or "\n" in str(failure):
                snapshot.report = f"{type(failure).__name__}: {failure}"[:_LONGEST_REPORT]
        return snapshot


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")[:_LONGEST_FAILURE]


def _name_of(group: dist.ProcessGroup) -> str:
    """The name under which the logs of torch and NCCL show the group."""
    with suppress(RuntimeError, AttributeError):  # A group may be unknown to torch, and unnamed.
        name, purpose = group.group_name[:40], group.group_desc[:60]
        if name:
            return f"group {name}" if purpose in ("", "undefined") else f'group {name} "{purpose}"'
    return ""
