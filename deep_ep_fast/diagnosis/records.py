"""What a rank tells of itself: to its peers through the store, and to `explain` in its dump."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

RECOVERY = "recover()"
HOST_LANE = "host"  # Of waits in the reference and in start-up. Kernels have one for each mode.


class State(IntEnum):
    """How far a call has come. Dumps hold these numbers."""

    ENTERED = 1
    LAUNCHED = 2  # The host has left it, and the GPU is not known to have run it.
    SENT = 3
    FINISHED = 4
    RAISED = 5


class Site(NamedTuple):
    operation: str
    place: str  # The caller's file and line.
    shape: str = ""


def name_call(site: Site, number: int) -> str:
    if number == 0:
        return f"{site.operation} (a graph replay, captured at {site.place})"
    return f"{site.operation} (call {number}, from {site.place})"


class Entry(NamedTuple):
    """One call in a rank's journal."""

    number: int
    time: float
    tokens: int  # -1 if not known.
    state: State
    site: Site

    def __str__(self) -> str:
        return name_call(self.site, self.number)


class Identity(NamedTuple):
    rank: int
    global_rank: int | None
    host: str
    gpu: str | None
    pid: int
    pid_space: str  # Equal where a pid means the same process.
    started: str  # Tells the process from a later one with its pid.
    dump: str | None = None

    def __str__(self) -> str:
        known = [f"host {self.host}", *filter(None, [self.gpu]), f"pid {self.pid}"]
        if self.global_rank is not None:
            known.insert(0, f"global rank {self.global_rank}")
        return f"rank {self.rank} ({', '.join(known)})"


class Wait(NamedTuple):
    """A long wait that goes on, or that a failure has ended."""

    site: Site
    number: int  # 0 in a graph replay.
    awaited: list[int]
    seconds: float
    lane: str = HOST_LANE
    epoch: int = 0  # Counts the lane's steps alike on all ranks. 0 if there is no such count.
    phase: int = 0  # Rises within a step.


class GpuProgress(NamedTuple):
    sent: dict[str, int]  # The last epoch of each lane for which this rank has done its part.
    states: dict[int, State]  # By call number.


@dataclass
class Testimony:
    identity: Identity
    time: float
    entries: list[Entry] = field(default_factory=list)  # Oldest first.
    wait: Wait | None = None
    sent: dict[str, int] = field(default_factory=dict)
    stack: list[str] = field(default_factory=list)
    failure: str = ""  # Its first line.
    report: str = ""  # All of it. Only in dumps.
    ending: str = ""  # How it left the group, if it has.
    masks: list[str] = field(default_factory=list)  # Those that timeouts have set.
    elsewhere: list[str] = field(default_factory=list)  # Its waits in other groups.

    @staticmethod
    def from_json(told: dict[str, Any]) -> "Testimony":
        testimony = Testimony(**told)
        testimony.identity = Identity(*told["identity"])
        testimony.entries = [
            Entry(number, time, tokens, State(state), Site(*site))
            for number, time, tokens, state, site in told.get("entries", ())
        ]
        if told.get("wait") is not None:
            site, *rest = told["wait"]
            testimony.wait = Wait(Site(*site), *rest)
        return testimony


class Group(NamedTuple):
    name: str
    size: int
    token: str = ""  # The same on all ranks, and different for each job.

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed group'} ({self.size} rank{'s' * (self.size != 1)})"
