"""The records of a rank's state. Peers get them through the store, and `explain` from the dump.

The order of the tuples' fields and the names of `RankSnapshot`'s are part of the dump format.
"""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

RECOVERY = "recover()"
LISTED_CALLS = 6  # A report lists this many of a rank's last calls.
HOST_PROTOCOL = "host"  # Marks waits on the host, in the reference or in start-up.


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
    """One call in a rank's flight recorder."""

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
    pid_space: str  # Names the host and the pid namespace, within which pids can be compared.
    started: str  # The start time, which tells the process from a later one with its pid.
    dump: str | None = None  # The path of its dump.

    def __str__(self) -> str:
        known = [f"host {self.host}", *filter(None, [self.gpu]), f"pid {self.pid}"]
        if self.global_rank is not None:
            known.insert(0, f"global rank {self.global_rank}")
        return f"rank {self.rank} ({', '.join(known)})"


SIGNALS_PHASE = 5 << 32  # Of an overlapped combine that awaits its own rank's GEMM.


class Wait(NamedTuple):
    """A long wait for other ranks, which is still going on or has ended in a failure."""

    site: Site
    number: int  # 0 in a graph replay.
    awaited: list[int]
    seconds: float
    protocol: str = HOST_PROTOCOL  # For a kernel's wait, "throughput" or "low latency".
    epoch: int = 0  # Counts the protocol's steps alike on all ranks. 0 if there is no such count.
    phase: int = 0  # Orders the waits within one epoch.


class GpuProgress(NamedTuple):
    sent: dict[str, int]  # By protocol: the last epoch in which this rank has sent its data.
    states: dict[int, State]  # By call number.


@dataclass
class RankSnapshot:
    """What one rank was doing at one moment."""

    identity: Identity
    time: float
    entries: list[Entry] = field(default_factory=list)  # Oldest first.
    wait: Wait | None = None
    sent: dict[str, int] = field(default_factory=dict)
    stack: list[str] = field(default_factory=list)
    failure: str = ""  # The first line of the error that has failed the group's buffers.
    report: str = ""  # That error's whole text. Only dumps hold it.
    ending: str = ""  # How it left the group, if it has.
    masks: list[str] = field(default_factory=list)  # A sentence for each recent masking of ranks.
    elsewhere: list[str] = field(default_factory=list)  # A sentence for each wait in another group.
    # By call number, how far the GPU has come. Only dumps hold these apart from the entries.
    states: list[tuple[int, State]] = field(default_factory=list)

    def abridged(self) -> "RankSnapshot":
        """What a peer's report can use. Of the calls, that is the last few and the oldest open."""
        kept = self.entries[-LISTED_CALLS:]
        if (oldest := self.first_open_call()) is not None and oldest not in kept:
            kept.insert(0, oldest)
        return replace(self, entries=kept, report="", states=[])

    def has_sent(self, wait: Wait) -> bool:
        """Whether this rank's kernels have sent the data that a peer awaits in `wait`."""
        return 0 < wait.epoch <= self.sent.get(wait.protocol, 0)

    def first_open_call(self) -> Entry | None:
        """The oldest call that has yet to send.

        Kernels run in order, so the search ends at the last call that has sent, or has failed.
        """
        oldest = None
        for entry in reversed(self.entries):
            if entry.state not in (State.ENTERED, State.LAUNCHED):
                break
            oldest = entry
        return oldest


class Rebuild(NamedTuple):
    """A rank has destroyed its buffers, and waits for the others to build new ones."""

    rank: int
    attempt: str  # The name of the rendezvous that it waits in.
    collectives: list[int]  # The torch collectives that it has issued since start-up.


class Group(NamedTuple):
    name: str
    size: int
    token: str = ""  # The same on all ranks, and different for each job.

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed group'} ({self.size} rank{'s' * (self.size != 1)})"
