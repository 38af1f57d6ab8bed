"""Follows the ranks' waits to their root. A rank that is held up by another is not at fault."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from .processes import Condition
from .records import HOST_LANE, Entry, State, Testimony, Wait


class Cause(Enum):
    SILENT = "is dead, stopped or out of reach"
    LEFT = "has left the group"
    FAILED = "failed earlier"
    NO_CALL = "never made the call"
    OTHER_CALL = "is in a different call"
    OTHER_GROUP = "is in a call of another group"
    STUCK_INSIDE = "is inside the call, but has not sent"
    GPU_BEHIND = "made the call, but its GPU has not run it"
    TOO_LATE = "made the call too late"
    DATA_LOST = "made the call, but its data did not arrive"


class Witness(NamedTuple):
    condition: Condition
    testimony: Testimony | None  # Of a rank that does not answer: what its dump holds.

    @property
    def is_silent(self) -> bool:
        return self.condition is not Condition.ANSWERS


class Finding(NamedTuple):
    rank: int
    cause: Cause
    waiter: int
    wait: Wait
    call: Entry | None = None  # The one of `rank` that the cause is about.


def find_causes(witnesses: Mapping[int, Witness]) -> list[Finding]:
    """One for each rank at fault. The first is that of the earliest wait."""
    waits = {
        rank: witness.testimony.wait
        for rank, witness in sorted(witnesses.items())
        if witness.testimony and witness.testimony.wait and not witness.is_silent
    }
    findings: dict[int, Finding] = {}
    for waiter, wait in sorted(waits.items(), key=lambda item: _order(item[1])):
        for rank in wait.awaited:
            witness = witnesses.get(rank, Witness(Condition.UNKNOWN, None))
            if rank != waiter and rank not in findings and (found := _judge(wait, witness)):
                findings[rank] = Finding(rank, found[0], waiter, wait, found[1])
    return list(findings.values()) or _break_cycle(waits)


def _order(wait: Wait) -> tuple[bool, int, int]:
    return wait.lane == HOST_LANE, wait.epoch, wait.phase


def _judge(wait: Wait, witness: Witness) -> tuple[Cause, Entry | None] | None:
    """Why this rank does not do what `wait` awaits. None if it is itself held up."""
    told = witness.testimony
    last = told.entries[-1] if told and told.entries else None
    if told is not None and told.ending and told.wait is None:
        return Cause.LEFT, last
    if told is None or witness.is_silent:
        return Cause.SILENT, last

    has_sent = wait.epoch != 0 and told.sent.get(wait.lane, 0) >= wait.epoch
    own = told.wait
    if own is not None and (own.lane, own.epoch) == (wait.lane, wait.epoch):
        has_sent = wait.epoch != 0 and own.phase >= wait.phase and has_sent
    if has_sent:
        return Cause.DATA_LOST, None
    if own is not None:
        return None

    call = _first_open_call(told)
    if call is None:
        if told.failure:
            is_late = last is not None and last.site.operation == wait.site.operation
            return (
                Cause.TOO_LATE if is_late and "PeerTimeout" in told.failure else Cause.FAILED,
                last,
            )
        return Cause.OTHER_GROUP if told.elsewhere else Cause.NO_CALL, last
    if call.state is State.LAUNCHED:
        return Cause.TOO_LATE if told.failure else Cause.GPU_BEHIND, call
    is_same = call.site.operation == wait.site.operation
    return Cause.STUCK_INSIDE if is_same else Cause.OTHER_CALL, call


def _first_open_call(told: Testimony) -> Entry | None:
    """Kernels run in order, so all before a call that has sent are through, or have failed."""
    oldest = None
    for entry in reversed(told.entries):
        if entry.state not in (State.ENTERED, State.LAUNCHED):
            break
        oldest = entry
    return oldest


def _break_cycle(waits: Mapping[int, Wait]) -> list[Finding]:
    """Ranks await each other in different calls. The largest party is taken to be right."""
    parties = {rank: (wait.lane, wait.epoch, wait.site.operation) for rank, wait in waits.items()}
    if not parties:
        return []
    ((largest, _),) = Counter(parties.values()).most_common(1)
    waiter = next(rank for rank in waits if parties[rank] == largest)
    return [
        Finding(rank, Cause.OTHER_CALL, waiter, waits[waiter], _as_entry(wait))
        for rank, wait in waits.items()
        if parties[rank] != largest
    ]


def _as_entry(wait: Wait) -> Entry:
    return Entry(wait.number, 0, -1, State.ENTERED, wait.site)
