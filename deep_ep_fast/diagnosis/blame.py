"""Follows the ranks' waits to their root. A rank that is held up by another is not at fault."""

from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from .processes import Condition
from .records import HOST_PROTOCOL, SIGNALS_PHASE, Entry, RankSnapshot, State, Wait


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
    NO_SIGNAL = "made the call, but its GEMM has not signalled all rows"


class RankInfo(NamedTuple):
    """All that is known of one rank."""

    condition: Condition
    snapshot: RankSnapshot | None  # Taken from its dump if the rank does not answer.

    @property
    def is_silent(self) -> bool:
        return self.condition is not Condition.RESPONSIVE


class Finding(NamedTuple):
    """`rank` is at fault, for it keeps the rank `waiter` in `wait`."""

    rank: int
    info: RankInfo
    cause: Cause
    waiter: int
    wait: Wait
    call: Entry | None = None  # The call of `rank` that the cause refers to.


def find_causes(infos: Mapping[int, RankInfo]) -> list[Finding]:
    """One finding for each rank at fault, starting with the rank that was awaited first."""
    waits = {
        rank: info.snapshot.wait
        for rank, info in sorted(infos.items())
        if info.snapshot and info.snapshot.wait and not info.is_silent
    }
    for rank in [rank for rank in waits if _left_in_mid_call(rank, infos, waits)]:
        del waits[rank]
    findings: dict[int, Finding] = {}
    for waiter, wait in sorted(waits.items(), key=lambda item: _order(item[1])):
        if wait.phase == SIGNALS_PHASE:
            findings[waiter] = Finding(waiter, infos[waiter], Cause.NO_SIGNAL, waiter, wait)
        for rank in wait.awaited:
            info = infos.get(rank, RankInfo(Condition.UNKNOWN, None))
            if rank == waiter or rank in findings:
                continue
            if found := _cause_of(wait, info, waits.get(rank)):
                cause, call = found
                findings[rank] = Finding(rank, info, cause, waiter, wait, call)
    return list(findings.values()) or _break_cycle(infos, waits)


def _left_in_mid_call(rank: int, infos: Mapping[int, RankInfo], waits: Mapping[int, Wait]) -> bool:
    """Whether the rank ended while its kernel waited for a peer, which now waits for it."""
    snapshot = infos[rank].snapshot
    if snapshot is None or not snapshot.ending or snapshot.failure:
        return False
    return any(other in waits and rank in waits[other].awaited for other in waits[rank].awaited)


def _order(wait: Wait) -> tuple[bool, int, int]:
    return wait.protocol == HOST_PROTOCOL, wait.epoch, wait.phase


def _cause_of(wait: Wait, info: RankInfo, own: Wait | None) -> tuple[Cause, Entry | None] | None:
    """Why an awaited rank has not ended `wait`. None if it is itself held up, in the wait `own`."""
    snapshot = info.snapshot
    last = snapshot.entries[-1] if snapshot and snapshot.entries else None
    if snapshot is not None and snapshot.ending and own is None:
        return Cause.LEFT, last
    if snapshot is None or info.is_silent:
        return Cause.SILENT, last

    if own is not None and own.phase == SIGNALS_PHASE:
        return None
    has_sent = snapshot.has_sent(wait)
    if own is not None and (own.protocol, own.epoch) == (wait.protocol, wait.epoch):
        has_sent &= own.phase >= wait.phase
    if has_sent:
        return Cause.DATA_LOST, None
    if own is not None:
        return None

    call = snapshot.first_open_call()
    if call is None and snapshot.failure:
        made_it = last is not None and last.site.operation == wait.site.operation
        is_late = made_it and "PeerTimeout" in snapshot.failure
        return Cause.TOO_LATE if is_late else Cause.FAILED, last
    if call is None:
        return Cause.OTHER_GROUP if snapshot.elsewhere else Cause.NO_CALL, last
    if call.state is State.LAUNCHED:
        return Cause.TOO_LATE if snapshot.failure else Cause.GPU_BEHIND, call
    is_same = call.site.operation == wait.site.operation
    return Cause.STUCK_INSIDE if is_same else Cause.OTHER_CALL, call


def _break_cycle(infos: Mapping[int, RankInfo], waits: Mapping[int, Wait]) -> list[Finding]:
    """If ranks await each other in different calls, those outside the commonest are at fault."""
    calls = {rank: (wait.protocol, wait.epoch, wait.site.operation) for rank, wait in waits.items()}
    if not calls:
        return []
    ((commonest, _),) = Counter(calls.values()).most_common(1)
    waiter = next(rank for rank in waits if calls[rank] == commonest)
    return [
        Finding(rank, infos[rank], Cause.OTHER_CALL, waiter, waits[waiter], _as_entry(wait))
        for rank, wait in waits.items()
        if calls[rank] != commonest
    ]


def _as_entry(wait: Wait) -> Entry:
    return Entry(wait.number, 0, -1, State.ENTERED, wait.site)
