"""Turns the findings into the text of a report, with a remedy for each cause."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deep_ep_reference.validation import name_ranks

from .blame import Cause, Finding, RankInfo, find_causes
from .processes import Condition
from .records import LISTED_CALLS, Entry, Group, Identity, State, name_call

RANKS_IN_FULL = 4  # A whole node may be missing, and its ranks have the same to say.
_RANKS_BY_NAME = 16

_SLOW = "If it is only slow, raise `timeout` or DEEP_EP_FAST_TIMEOUT."
_SAME_ORDER = "All ranks must make the same calls in the same order, also ranks without tokens."
_REMEDIES = {
    Cause.SILENT: "Look at that rank's log, and at dmesg on its host for a kill or an Xid error.",
    Cause.LEFT: (
        "Look at that rank's log for why it left before the others. Once a rank has destroyed its "
        "last buffer, all ranks must build new ones."
    ),
    Cause.FAILED: "Fix that failure first.",
    Cause.NO_CALL: f"Look there for a skipped call, a caught exception or a deadlock. {_SLOW}",
    Cause.OTHER_CALL: _SAME_ORDER,
    Cause.OTHER_GROUP: (
        "If that call awaits a rank that waits here, make all ranks use the two groups in the same "
        "order. Otherwise the rank that it awaits is at fault, and that group's report says why."
    ),
    Cause.STUCK_INSIDE: (
        "Look at its stack for what holds it up. With defer_epilogue, it may have yet to wait for "
        f"its event. {_SLOW}"
    ),
    Cause.GPU_BEHIND: (
        "Its GPU is busy with earlier work, such as a collective that not all ranks have joined. "
        + _SLOW
    ),
    Cause.TOO_LATE: _SLOW,
    Cause.DATA_LOST: (
        "Test the link between those GPUs with `deep-ep-fast doctor`. To go on without the fast "
        "path, set DEEP_EP_FAST_BACKEND=reference or DEEP_EP_FAST_ON_TIMEOUT=fallback."
    ),
    Cause.NO_SIGNAL: (
        "Check that the GEMM has been launched on another stream and finds free SMs, and that each "
        "of its signals ends at exactly `threshold` or `src_signal_expect_value`."
    ),
}
_PROGRESS = {
    State.ENTERED: "had not returned",
    State.LAUNCHED: "not known to have finished",
    State.SENT: "sent, but not finished",
    State.FINISHED: "finished",
    State.RAISED: "raised an error",
}


class Report(NamedTuple):
    text: str
    culprits: list[int]
    all_alive: bool  # Whether the ranks at fault are alive, and so may yet make the call.


def write(
    group: Group,
    identities: Mapping[int, Identity],
    infos: Mapping[int, RankInfo],
    headline: str = "",
) -> Report | None:
    """None if no rank is found to be at fault."""
    findings = find_causes(infos)
    if not findings:
        return None
    first, culprits = findings[0], sorted(finding.rank for finding in findings)
    wait = first.wait
    awaited = [rank for rank in wait.awaited if rank in culprits] or culprits
    lines = [
        headline
        or f"{wait.site.operation}: rank {first.waiter} waited {round(wait.seconds, 1):g} s for "
        f"{some_ranks(awaited)}.",
        f"The call is {name_call(wait.site, wait.number)} of {group}.",
    ]
    for finding in findings[:RANKS_IN_FULL]:
        lines += _describe(finding, identities)
    for cause in Cause:
        others = [found.rank for found in findings[RANKS_IN_FULL:] if found.cause is cause]
        hosts = sorted({identities[rank].host for rank in others if rank in identities})
        if others:
            where = f" (on {', '.join(hosts[:_RANKS_BY_NAME])})" if hosts else ""
            lines.append(f"Each of {some_ranks(others)}{where} {cause.value}.")
    waiting = [
        rank
        for rank, (_, snapshot) in infos.items()
        if snapshot and snapshot.wait and rank not in (*culprits, first.waiter)
    ]
    if waiting:
        lines.append(f"Only waiting: {some_ranks(waiting)}.")
    lines += dict.fromkeys(_REMEDIES[finding.cause] for finding in findings)
    is_gone = any(found.cause in (Cause.SILENT, Cause.LEFT, Cause.FAILED) for found in findings)
    return Report("\n".join(lines), culprits, not is_gone)


def some_ranks(ranks: Sequence[int]) -> str:
    more = len(ranks) - _RANKS_BY_NAME
    return name_ranks(sorted(ranks)[:_RANKS_BY_NAME]) + (f" and {more} more" if more > 0 else "")


def _who(rank: int, identities: Mapping[int, Identity]) -> str:
    return str(identities.get(rank, f"rank {rank}"))


def last_calls(entries: Sequence[Entry]) -> list[str]:
    lines = []
    for entry in entries[-LISTED_CALLS:]:
        sizes = [f"{entry.tokens} tokens"] * (entry.tokens >= 0) + [entry.site.shape]
        shape = ", ".join(filter(None, sizes))
        lines.append(f"  {entry}{shape and ', '}{shape}: {_PROGRESS[entry.state]}")
    return lines


def _describe(finding: Finding, identities: Mapping[int, Identity]) -> list[str]:
    condition, snapshot = finding.info
    cause, call, said = finding.cause, finding.call, finding.cause.value
    if cause is Cause.SILENT:
        said = condition.value if finding.rank in identities else "has not built its Buffer"
    elif snapshot is not None:
        said = {
            Cause.LEFT: snapshot.ending,
            Cause.FAILED: f"{said}, with {snapshot.failure.rstrip('.')}",
            Cause.OTHER_CALL: f"{said}: {call}",
            Cause.OTHER_GROUP: f"{said}: {'; '.join(snapshot.elsewhere)}",
            Cause.DATA_LOST: f"{said} at {_who(finding.waiter, identities)}",
        }.get(cause, said)
    lines = [f"{_who(finding.rank, identities)} {said}."]
    if snapshot is None or cause is Cause.DATA_LOST:
        return lines
    is_current = condition is Condition.RESPONSIVE and not snapshot.ending
    if call is not None and cause is not Cause.OTHER_CALL:
        which = "last call was" if call == snapshot.entries[-1] else "GPU has yet to run"
        age = f", {max(snapshot.time - call.time, 0):.1f} s earlier" if is_current else ""
        lines.append(f"  Its {which} {call}{age}.")
    if snapshot.stack and cause not in (Cause.OTHER_GROUP, Cause.TOO_LATE):
        lines.append("  Its stack:" if is_current else "  Its last known stack:")
        lines += [f"    {frame}" for frame in snapshot.stack]
    return lines
