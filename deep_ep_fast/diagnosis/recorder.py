"""What this rank can say of itself in one group, at any moment and from any thread."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch.distributed as dist

from deep_ep_reference import EPError, PeerTimeout, Progress
from deep_ep_reference.verdict import first_line

from . import processes
from .dumps import DumpFile
from .journal import Journal
from .records import GpuProgress, Group, Identity, Site, State, Testimony, Wait

_LONGEST_FAILURE, _LONGEST_REPORT = 400, 6000


class Gauges(Protocol):
    """What kernels have told the host. Reading it makes no call into CUDA."""

    def wait(self, journal: Journal) -> Wait | None: ...

    def progress(self) -> GpuProgress: ...

    def take_silenced(self, journal: Journal) -> list[tuple[str, list[int]]]:
        """Each call whose timeout has masked ranks since the last look, and those ranks."""


class Recorder:
    def __init__(self, group: dist.ProcessGroup, uses_gpu: bool) -> None:
        self.group = Group(_name_of(group), group.size())
        self.file = DumpFile(self.group, group.rank())
        path = None if self.file.path is None else str(self.file.path)
        self.identity = processes.identify(group.rank(), uses_gpu)._replace(dump=path)
        self.file.write_head(self.group, self.identity)
        self.journal, self.progress = Journal(self.file), Progress(group.size())
        self.roster: dict[int, Identity] = {}
        self.gauges: Gauges | None = None
        self.failure: EPError | None = None
        self.masks: deque[str] = deque(maxlen=4)

    def name_job(self, token: str) -> None:
        self.group = self.group._replace(token=token)
        self.file.write_head(self.group, self.identity)

    def enrol(self, members: list[Identity]) -> None:
        self.roster = dict(enumerate(members))
        self.file.write_roster(members)

    def wait(self) -> Wait | None:
        """The kernel's comes first, unless it is that of a failure which the host is past."""
        host = self.progress.wait
        gauges = None if host is not None and self.failure is not None else self.gauges
        if gauges is not None and (wait := gauges.wait(self.journal)) is not None:
            return wait
        if host is None:
            return None
        entries = self.journal.entries({})
        place, number = (entries[-1].site.place, entries[-1].number) if entries else ("?", 1)
        return Wait(Site(host.operation, place), number, host.awaited, host.seconds)

    def gpu_progress(self) -> GpuProgress:
        gauges = self.gauges
        return GpuProgress({}, {}) if gauges is None else gauges.progress()

    def testify(self) -> Testimony:
        testimony, states = self._status(has_stack=True)
        testimony.entries = self.journal.entries(states)
        return testimony

    def save(self, has_stack: bool) -> None:
        self._save(*self._status(has_stack))

    def save_ending(self, ending: str, error: BaseException | None) -> Testimony:
        testimony, states = self._status(has_stack=False)
        testimony.ending = ending
        if error is not None:
            testimony.ending += f" after {describe_error(error)}"
            testimony.stack = processes.stack_at(error)
        self._save(replace(testimony), states)
        testimony.entries = self.journal.entries(states)
        return testimony

    def _save(self, testimony: Testimony, states: dict[int, State]) -> None:
        failure = self.failure
        # A timeout that no inquiry has explained says less than the dumps do.
        if failure is not None and (not isinstance(failure, PeerTimeout) or "\n" in str(failure)):
            testimony.report = f"{type(failure).__name__}: {failure}"[:_LONGEST_REPORT]
        self.file.write_status(testimony, states)

    def _status(self, has_stack: bool) -> tuple[Testimony, dict[int, State]]:
        (sent, states), failure = self.gpu_progress(), self.failure
        testimony = Testimony(self.identity, time.time(), wait=self.wait(), sent=sent)
        testimony.masks = list(self.masks)
        if has_stack:
            testimony.stack = processes.stack_of(self.journal.thread)
        if failure is not None:
            testimony.failure = describe_error(failure)
        return testimony, states


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")[:_LONGEST_FAILURE]


def _name_of(group: dist.ProcessGroup) -> str:
    """As torch and NCCL's logs call it."""
    with suppress(RuntimeError):  # A group outside torch's registry may have no name.
        name, purpose = group.group_name[:40], group.group_desc[:60]
        if name:
            return f"group {name}" if purpose in ("", "undefined") else f'group {name} "{purpose}"'
    return ""
