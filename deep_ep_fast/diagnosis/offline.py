"""The report from the dumps alone, while the ranks run or once they are gone."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from . import processes, report, stalls
from .blame import RankInfo
from .dump_format import SUFFIX
from .dump_reader import Dump, UnreadableDump, read
from .processes import Condition
from .records import Group, RankSnapshot, name_call
from .typed_json import printable

_STALE_SECONDS = 0.5  # Ten heartbeats, and more than the clocks of hosts usually differ.
_READ_SECONDS = 10.0


def explain(place: Path) -> list[str]:
    """One text for what was skipped, and one for each group that has dumps there, oldest first.

    `place` is a folder or a single dump.
    """
    groups: dict[Group, dict[int, Dump]] = {}
    notes: list[str] = []
    found = []
    for path in sorted(_dumps_in(place, notes)):
        try:
            found.append(dump := read(path, _READ_SECONDS))
            if not dump.is_whole:
                notes.append(f"{path.name} is cut off or damaged, so parts of it are missing.")
        except UnreadableDump as problem:
            notes.append(f"{path.name} was skipped: {problem}.")
    for dump in sorted(found, key=lambda dump: dump.snapshot.time):  # The newest copy stays.
        groups.setdefault(dump.group, {})[dump.snapshot.identity.rank] = dump
    ordered = sorted(groups.items(), key=lambda item: _last_seen(item[1]))
    return [printable("\n".join(notes))] * bool(notes) + [_explain_group(*item) for item in ordered]


def _dumps_in(place: Path, notes: list[str]) -> Iterator[Path]:
    """Links to folders are not followed, since they can form a loop."""
    if os.path.lexists(place) and not os.path.isdir(place):
        yield place
        return
    folders = [place]  # Before Python 3.12, `os.walk` overflows the stack in a deep tree.
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry))
                    elif entry.name.endswith(SUFFIX):
                        yield Path(entry)
        except FileNotFoundError:
            pass
        except OSError as error:
            notes.append(f"The folder {folder} was skipped: {error.strerror}.")


def _last_seen(found: dict[int, Dump]) -> float:
    return max(dump.snapshot.time for dump in found.values())


def _explain_group(group: Group, found: dict[int, Dump]) -> str:
    snapshots = {rank: dump.snapshot for rank, dump in sorted(found.items())}
    identities = {one.rank: one for dump in found.values() for one in dump.identities}
    identities |= {rank: snapshot.identity for rank, snapshot in snapshots.items()}
    end = _last_seen(found)
    lines = [f"== {group}, last seen {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(end))}"]
    if absent := [rank for rank in range(group.size) if rank not in snapshots]:
        lines.append(
            f"No dump of {report.some_ranks(absent)}: a clean exit removes it, and other hosts "
            "keep theirs unless DEEP_EP_FAST_DUMP_DIR is shared."
        )

    for snapshot in list(snapshots.values())[: report.RANKS_IN_FULL]:
        lines += snapshot.masks

    # The ranks wrote their own reports from live snapshots, which show more than the dumps.
    reports = dict.fromkeys(snapshot.report for snapshot in snapshots.values() if snapshot.report)
    if reports:
        return "\n".join([*lines, *reports])
    stalled = stalls.keep_stalls(snapshots, [rank for rank in snapshots if found[rank].is_whole])
    waited_until = max((snapshots[rank].time for rank in stalled), default=end)
    infos = {rank: RankInfo(_condition(one, waited_until), one) for rank, one in snapshots.items()}
    if (written := report.write(group, identities, infos)) is not None:
        return "\n".join([*lines, written.text])
    if stalled and (wait := snapshots[stalled[0]].wait) is not None:
        lines.append(
            f"{name_call(wait.site, wait.number)}: rank {stalled[0]} waited {wait.seconds:.1f} s, "
            "but the dumps show no rank at fault."
        )
    else:
        lines.append("No rank was waiting long for another.")
    failed_first = sorted(snapshots.values(), key=lambda one: not stalls.has_failed(one))
    for snapshot in failed_first[: report.RANKS_IN_FULL]:
        lines += [f"{_fate(snapshot)}. Its last calls:"]
        lines += report.last_calls(snapshot.entries)
        lines += [f"  It had failed with {snapshot.failure}"] * bool(snapshot.failure)
    return "\n".join(lines)


def _condition(snapshot: RankSnapshot, end: float) -> Condition:
    """The rank's condition at the time `end`, until which the others waited."""
    if end - snapshot.time <= _STALE_SECONDS or snapshot.ending or snapshot.wait:
        return Condition.RESPONSIVE
    now = processes.condition_of(snapshot.identity)
    return now if now in (Condition.STOPPED, Condition.UNRESPONSIVE) else Condition.ENDED_FIRST


def _fate(snapshot: RankSnapshot) -> str:
    identity = snapshot.identity
    if snapshot.ending:
        return f"{identity} {snapshot.ending}"
    condition = processes.condition_of(identity)
    fates = {Condition.UNRESPONSIVE: "is running", Condition.STOPPED: "is stopped"}
    return f"{identity} {fates.get(condition, 'has made no clean exit')}"
