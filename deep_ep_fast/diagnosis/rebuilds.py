"""Finds the deadlock in which one rank rebuilds its buffers while its peers go on with theirs.

A rank that has destroyed a group's buffers can build another only with all its peers. They may be
about to destroy theirs too, so it waits, and announces that. A peer that finds itself waiting for
that rank has gone on with the old buffers, and ends the deadlock on both sides.
"""

import time
import weakref
from contextlib import suppress
from functools import partial

import torch.distributed as dist

from deep_ep_reference import StoreGroup
from deep_ep_reference.rendezvous import refuse
from deep_ep_reference.store_group import STORE_SECONDS
from deep_ep_reference.waiting import Overdue, within

from . import processes, store_rpc
from .rank_state import RankState
from .records import Rebuild, Wait

_CALL_SECONDS = 0.2  # A wait that has grown by this much was polled after the announcement.
_COLLECTIVE_SECONDS = 1.0


class RebuildGuard:
    """One rank's part in both roles: it announces its own rebuild, and refuses a peer's."""

    def __init__(self, rank_state: RankState, group: dist.ProcessGroup, peers: StoreGroup) -> None:
        self._rank_state, self._group, self._peers = rank_state, weakref.ref(group), peers
        self._first_collectives = _collectives_of(group)
        self._refused: Rebuild | None = None
        self._announced = ""  # The name of the last attempt.
        self._evidence: object = None
        self._since = 0.0

    def announce(self, attempt: StoreGroup, missing: list[int]) -> None:
        """Tells the missing ranks that this one has left the group, and waits in `attempt`."""
        is_lowest = set(range(attempt.rank)) <= set(missing)  # One rank announces for all, once.
        if is_lowest and attempt.name != self._announced:
            self._announced = attempt.name
            rebuild = Rebuild(attempt.rank, attempt.name, self._count_collectives())
            store_rpc.announce_rebuild(attempt.store, self._peers.name, rebuild, missing)

    def refuse_if_deadlocked(self, rebuild: Rebuild, wait: Wait | None) -> None:
        """Poll this several times a second, once a peer has announced `rebuild`."""
        if rebuild is self._refused:
            return
        rank, kernels = self._rank_state.identity.rank, self._rank_state.kernel_status
        if kernels is not None:  # Set this before any rank ends its waits.
            kernels.has_rebuilding_peer = True
        if not self._is_deadlocked(rebuild, wait):
            return
        self._refused = rebuild
        why = (
            f"rank {rebuild.rank} has destroyed its last buffer of this group, but rank {rank} "
            "goes on with its own. Destroy the buffers and build new ones on all ranks. To replace "
            "a buffer on one rank alone, build the new one before destroying the old."
        )
        with suppress(RuntimeError, Overdue):
            within(STORE_SECONDS, partial(refuse, self._peers.store, rebuild.attempt, rank, why))
        if wait is not None:
            self._rank_state.progress.is_deserted = True
            if kernels is not None:
                kernels.end_waits()

    def _is_deadlocked(self, rebuild: Rebuild, wait: Wait | None) -> bool:
        collectives, thread = self._count_collectives(), self._rank_state.flight_recorder.thread
        groups = self._group(), dist.group.WORLD
        for group, ours, theirs in zip(groups, collectives, rebuild.collectives, strict=False):
            # Counts alone prove little, since sends and receives can raise them too.
            if ours > theirs and _is_in_collective(thread, group):
                return self._age_of((rebuild, collectives), time.monotonic()) >= _COLLECTIVE_SECONDS
        if wait is not None and rebuild.rank in wait.awaited:
            evidence = rebuild, wait._replace(seconds=0, awaited=[])
            return self._age_of(evidence, wait.seconds) >= _CALL_SECONDS
        self._evidence = None
        return False

    def _age_of(self, evidence: object, clock: float) -> float:
        """For how long, by that clock, the polls have found the same evidence."""
        if evidence != self._evidence:
            self._evidence, self._since = evidence, clock
        return clock - self._since

    def _count_collectives(self) -> list[int]:
        counts = zip(_collectives_of(self._group()), self._first_collectives, strict=False)
        return [now - first for now, first in counts]


def _collectives_of(group: dist.ProcessGroup | None) -> list[int]:
    """How many collectives this rank has issued, in the group and in the default group."""
    counts = []
    with suppress(RuntimeError, AttributeError, KeyError, ValueError):  # Not all groups count them.
        if group is not None:
            counts.append(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
            dist.get_process_group_ranks(group)  # Raises unless its ranks share the default group.
            counts.append(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return counts


def _is_in_collective(thread: int, group: dist.ProcessGroup | None) -> bool:
    with processes.innermost_frame(thread) as frame:
        return (
            frame is not None
            and frame.f_code.co_filename.endswith("distributed_c10d.py")
            and not frame.f_code.co_name.endswith(("send", "recv"))
            and (frame.f_locals.get("group") or dist.group.WORLD) is group
        )
