"""The report from the dumps alone, once the ranks are gone."""

import time
from pathlib import Path

from . import dumps, processes, report
from .blame import Witness
from .dumps import Dump
from .processes import Condition
from .records import Group, Identity, State, Testimony, Wait

_STALE_SECONDS = 0.5  # Ten of a live rank's pulses, and more than hosts' clocks usually differ.


def explain(folder: Path) -> list[str]:
    """A text for each group that has dumps there, oldest first, and one for unreadable files."""
    groups: dict[Group, dict[int, Dump]] = {}
    skipped = []
    for path in sorted(folder.rglob(f"*{dumps.SUFFIX}")):
        try:
            dump = dumps.read(path)
            groups.setdefault(dump.group, {})[dump.testimony.identity.rank] = dump
            if not dump.is_whole:
                skipped.append(f"{path.name} is cut off, so its last calls may be missing.")
        except dumps.UnreadableDump as problem:
            skipped.append(f"{path.name} was skipped: {problem}.")
    ordered = sorted(groups.items(), key=lambda item: _last_sign(item[1]))
    return ["\n".join(skipped)] * bool(skipped) + [_explain_group(*item) for item in ordered]


def _last_sign(found: dict[int, Dump]) -> float:
    return max(dump.testimony.time for dump in found.values())


def _explain_group(group: Group, found: dict[int, Dump]) -> str:
    told = {rank: dump.testimony for rank, dump in sorted(found.items())}
    roster = {member.rank: member for dump in found.values() for member in dump.roster}
    roster |= {rank: testimony.identity for rank, testimony in told.items()}
    end = _last_sign(found)
    lines = [f"== {group}, last seen {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(end))}"]
    if absent := [rank for rank in range(group.size) if rank not in told]:
        lines.append(
            f"No dump of {report.some_ranks(absent)}: a clean exit removes it, and other hosts "
            "keep theirs unless DEEP_EP_FAST_DUMP_DIR is shared."
        )

    lines += [event for one in list(told.values())[: report.RANKS_IN_FULL] for event in one.masks]

    # A verdict that the ranks reached while they lived is better than any from here.
    reports = dict.fromkeys(testimony.report for testimony in told.values() if testimony.report)
    if reports:
        return "\n".join([*lines, *reports])
    _infer_waits(told, group)
    waited_until = max((one.time for one in told.values() if one.wait), default=end)
    witnesses = {rank: Witness(_condition(one, waited_until), one) for rank, one in told.items()}
    if (written := report.write(group, roster, witnesses)) is not None:
        return "\n".join([*lines, written.text])
    lines.append("No rank was waiting for another at the end.")
    for testimony in list(told.values())[: report.RANKS_IN_FULL]:
        lines += [f"{_fate(testimony.identity, testimony)}. Its last calls:"]
        lines += report.last_calls(testimony.entries)
        lines += [f"  It had failed with {testimony.failure}"] * bool(testimony.failure)
    return "\n".join(lines)


def _condition(testimony: Testimony, end: float) -> Condition:
    """As it was while the others still waited."""
    if end - testimony.time <= _STALE_SECONDS or testimony.ending or testimony.wait:
        return Condition.ANSWERS
    now = processes.condition_of(testimony.identity)
    return now if now in (Condition.STOPPED, Condition.MUTE) else Condition.ENDED_FIRST


def _infer_waits(told: dict[int, Testimony], group: Group) -> None:
    """A rank killed early in a wait had not recorded it, but is in a call that others lack."""
    counts = {rank: one.entries[-1].number if one.entries else 0 for rank, one in told.items()}
    for one in told.values():
        last = one.entries[-1] if one.entries else None
        if one.wait is None and last and last.state in (State.ENTERED, State.LAUNCHED):
            behind = [rank for rank in range(group.size) if counts.get(rank, 0) < last.number]
            awaited = [rank for rank in behind if rank in told] or behind
            if awaited:
                one.wait = Wait(last.site, last.number, awaited, one.time - last.time)


def _fate(identity: Identity, testimony: Testimony) -> str:
    if testimony.ending:
        return f"{identity} {testimony.ending}"
    condition = processes.condition_of(identity)
    fates = {Condition.MUTE: "is running", Condition.STOPPED: "is stopped"}
    return f"{identity} {fates.get(condition, 'has made no clean exit')}"
