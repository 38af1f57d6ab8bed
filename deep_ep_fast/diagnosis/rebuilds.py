"""Finds the deadlock in which one rank rebuilds its buffers while its peers go on with theirs.

A rank that has destroyed a group's buffers can build another only with all its peers. They may be
about to destroy theirs too, so it waits, and announces that. A peer that finds itself waiting for
that rank has gone on with the old buffers, and ends the deadlock on both sides.
"""

from contextlib import suppress

import torch.distributed as dist

from . import processes
from .records import Rebuild, Wait

_CALL_SECONDS = 0.2  # A wait that has grown by this much was polled after the announcement.
_COLLECTIVE_SECONDS = 1.0


def collectives_of(group: dist.ProcessGroup | None) -> list[int]:
    """How many collectives this rank has issued, in the group and in the default group."""
    counts = []
    with suppress(RuntimeError, AttributeError, KeyError, ValueError):  # Not all groups count them.
        if group is not None:
            counts.append(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
            dist.get_process_group_ranks(group)  # Raises unless its ranks share the default group.
            counts.append(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return counts


def reason(holder: int, rebuild: Rebuild) -> str:
    return (
        f"rank {rebuild.rank} has destroyed its last buffer of this group, but rank {holder} goes "
        "on with its own. Destroy the buffers and build new ones on all ranks. To replace a buffer "
        "on one rank alone, build the new one before destroying the old."
    )


class Deadlock:
    """Whether this rank waits for one that is rebuilding."""

    def __init__(self) -> None:
        self._evidence: object = None
        self._since = 0.0

    def is_found(
        self,
        rebuild: Rebuild,
        wait: Wait | None,
        group: dist.ProcessGroup | None,
        collectives: list[int],
        thread: int,
        now: float,
    ) -> bool:
        """Poll this several times a second. `thread` is the one that makes this rank's calls."""
        counts = zip((group, dist.group.WORLD), collectives, rebuild.collectives, strict=False)
        # Counts alone prove little, since sends and receives can raise them too.
        if any(ours > theirs and _is_in_collective(thread, of) for of, ours, theirs in counts):
            return self._has_lasted((rebuild, collectives), now, _COLLECTIVE_SECONDS)
        if wait is not None and rebuild.rank in wait.awaited:
            evidence = rebuild, wait._replace(seconds=0, awaited=[])
            return self._has_lasted(evidence, wait.seconds, _CALL_SECONDS)
        self._evidence = None
        return False

    def _has_lasted(self, evidence: object, clock: float, seconds: float) -> bool:
        if evidence != self._evidence:
            self._evidence, self._since = evidence, clock
        return clock - self._since >= seconds


def _is_in_collective(thread: int, group: dist.ProcessGroup | None) -> bool:
    with processes.innermost_frame(thread) as frame:
        return (
            frame is not None
            and frame.f_code.co_filename.endswith("distributed_c10d.py")
            and not frame.f_code.co_name.endswith(("send", "recv"))
            and (frame.f_locals.get("group") or dist.group.WORLD) is group
        )
