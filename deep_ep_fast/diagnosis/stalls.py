"""Tells the waits that held a job up from those that every healthy job has at any moment.

A group's dumps do not show one moment. Each is read at its own time, and its status is up to a
second older than its calls. Even ranks that are killed together end a moment apart.
"""

import re
from collections.abc import Collection, Mapping
from itertools import pairwise

from . import processes
from .processes import Condition
from .records import HOST_PROTOCOL, RankSnapshot, State, Wait

_LONG_SECONDS = 0.75
_LONG_SECONDS_IF_RUNNING = 2.0  # Stricter while the job runs, since the user can look again.
_SURELY_LONG_SECONDS = 10.0
_STATUS_LAG_SECONDS = 0.5  # By this much a recorded wait can have grown since.

_AFTER_AN_ERROR = re.compile(r" after (?!KeyboardInterrupt\b|SystemExit\b)")


def keep_stalls(dumped: Mapping[int, RankSnapshot], whole: Collection[int]) -> list[int]:
    """Rewrites the waits so that only stalls lead to a rank. Returns the ranks that stalled.

    `dumped` holds each rank's snapshot. `whole` are the ranks whose dumps lack no calls.
    """
    waits = {rank: wait for rank, own in dumped.items() if (wait := _current(own, dumped, whole))}
    stalls = {}
    for rank, wait in waits.items():
        own = dumped[rank]
        if own.failure or _is_long(own, wait):
            stalls[rank] = wait
        elif not has_failed(own):  # Launchers kill all ranks as soon as one has failed.
            failed = [peer for peer in wait.awaited if peer in dumped and has_failed(dumped[peer])]
            if failed:
                stalls[rank] = wait._replace(awaited=failed)

    # A short wait still passes the blame on, unless its rank ended long before the stall did.
    end = max((dumped[rank].time for rank in stalls), default=0)
    passing_on = {r: wait for r, wait in waits.items() if end - dumped[r].time < _LONG_SECONDS}
    chain, pending = dict(stalls), list(stalls.values())
    while pending:
        for peer in pending.pop().awaited:
            if peer in passing_on and peer not in chain:
                chain[peer] = passing_on[peer]
                pending.append(chain[peer])
    for rank, own in dumped.items():
        own.wait = chain.get(rank)
        if own.wait is None and rank in passing_on and stalls:
            own.wait = passing_on[rank]._replace(awaited=[])  # It is listed as only waiting.
    return list(stalls)


def has_failed(own: RankSnapshot) -> bool:
    """Whether the rank failed by itself, and not through a signal that was sent to the job."""
    return bool(own.failure or _AFTER_AN_ERROR.search(own.ending))


def _current(
    own: RankSnapshot, dumped: Mapping[int, RankSnapshot], whole: Collection[int]
) -> Wait | None:
    """The wait that the rank was in at its last heartbeat."""
    wait = own.wait
    if wait is not None and own.failure:
        return wait
    if wait is None or _has_left(own, wait):
        return _infer(own, {rank: dumped[rank] for rank in whole})
    awaited = [
        r for r in wait.awaited if r not in dumped or not _has_just_come(dumped[r], own, wait)
    ]
    return wait._replace(awaited=awaited) if awaited or not wait.awaited else None


def _has_left(own: RankSnapshot, wait: Wait) -> bool:
    """Whether later calls show that a host wait is over. They say nothing of a kernel's wait."""
    if wait.protocol != HOST_PROTOCOL or not own.entries:
        return False
    last = own.entries[-1]
    # A wait outside any call, as for a further Buffer, bears the number of the call before it.
    is_that_call = last.number > 1 and last.site.operation == wait.site.operation
    return last.number > wait.number or (is_that_call and last.state is State.FINISHED)


def _has_just_come(peer: RankSnapshot, own: RankSnapshot, wait: Wait) -> bool:
    """Whether the peer has done its part since the wait was recorded in `own`."""
    if has_failed(peer):
        return False
    if peer.has_sent(wait) and peer.wait is None and wait.seconds < _SURELY_LONG_SECONDS:
        return True
    call = next((entry for entry in peer.entries if 0 < wait.number <= entry.number), None)
    return call is not None and call.time > own.time - _LONG_SECONDS


def _infer(own: RankSnapshot, whole: Mapping[int, RankSnapshot]) -> Wait | None:
    """A rank killed early in a wait had not recorded it, but is in a call that others lack."""
    if not own.entries or (last := own.entries[-1]).state not in (State.ENTERED, State.LAUNCHED):
        return None
    behind = [
        rank
        for rank, peer in whole.items()
        if not peer.entries or peer.entries[-1].number < last.number
    ]
    return Wait(last.site, last.number, behind, own.time - last.time) if behind else None


def _is_long(own: RankSnapshot, wait: Wait) -> bool:
    seconds = wait.seconds
    for call in own.entries:
        if call.number == wait.number and call.state is not State.FINISHED:
            seconds = max(seconds, min(own.time - call.time, seconds + _STATUS_LAG_SECONDS))
    is_running = not own.ending and processes.condition_of(own.identity) is Condition.UNRESPONSIVE
    least = _LONG_SECONDS_IF_RUNNING if is_running else _LONG_SECONDS
    return seconds >= min(max(least, 2 * _usual_seconds(own, wait)), _SURELY_LONG_SECONDS)


def _usual_seconds(own: RankSnapshot, wait: Wait) -> float:
    """How long that line has taken before. The slowest time may have been a warm-up."""
    gaps = sorted(
        later.time - call.time
        for call, later in pairwise(own.entries)
        if call.site.place == wait.site.place
    )
    return gaps[-2] if len(gaps) > 1 else 0
