"""Reads a dump. The file may be anything, and its file system may hang."""

import json
import os
import re
import stat
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from deep_ep_reference.waiting import Overdue, within

from . import dump_format
from .dump_format import HEAD, HEARTBEAT, HEARTBEAT_OFFSET, IDENTITIES_OFFSET, STATUS, unframed
from .records import Group, Identity, RankSnapshot
from .typed_json import convert

_LARGEST_FILE = 8 << 20  # Holds the identities of 512 ranks whose dumps have the longest paths.
_LARGEST_GROUP = 1 << 16  # Above the supported size, since a refused group leaves dumps too.
_LATEST_TIME = 1e10  # In the year 2286.
_LONGEST_JOB = 3 * 365 * 86400
_LONGEST_STATUS_LAG = 3600  # Between heartbeat and status, which one thread renews every second.

# By folder: a read that ran out of time. Its event is set when it returns after all.
_overdue: dict[Path, threading.Event] = {}


class UnreadableDump(Exception):
    pass


class Dump(NamedTuple):
    group: Group
    snapshot: RankSnapshot
    identities: list[Identity]
    is_whole: bool


def read(path: Path, seconds: float = 0.5) -> Dump:
    """Raises UnreadableDump, and nothing else. A folder that hangs costs `seconds` only once."""
    data = _load_within(seconds, path)
    version = re.match(re.escape(dump_format.MAGIC) + rb"(\d{1,4})\n", data)
    if version is None:
        raise UnreadableDump("it is no record of calls, or is cut off")
    if int(version[1]) > dump_format.VERSION:
        raise UnreadableDump(f"its format is {int(version[1])}, which needs a newer deep-ep-fast")
    try:
        return _parse(data)
    except (ValueError, RecursionError) as error:
        raise UnreadableDump(f"it is damaged ({error})") from error


def _load_within(seconds: float, path: Path) -> bytes:
    has_returned = threading.Event()

    def load() -> bytes:
        try:
            return _load(path)
        finally:
            has_returned.set()

    try:
        if (earlier := _overdue.get(path.parent)) is None or earlier.is_set():
            return within(seconds, load)
    except Overdue:
        _overdue[path.parent] = has_returned
    except (OSError, ValueError) as error:  # The latter is for a NUL in the path.
        raise UnreadableDump(getattr(error, "strerror", None) or str(error)) from error
    raise UnreadableDump("its folder does not answer")


def _load(path: Path) -> bytes:
    found = path.stat()  # Merely opening a device can have effects.
    if not stat.S_ISREG(found.st_mode):
        raise UnreadableDump("it is not a regular file")
    if found.st_size > _LARGEST_FILE:
        raise UnreadableDump(f"at {found.st_size >> 20} MiB it is too large to be a dump")
    # Whatever may have replaced the file since, this neither blocks nor reads more.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return os.pread(descriptor, found.st_size, 0)
    finally:
        os.close(descriptor)


def _parse(data: bytes) -> Dump:
    head_json, status_json = unframed(data[HEAD]), unframed(data[STATUS])
    if not head_json:
        raise UnreadableDump("it is cut off or damaged before it names its rank")
    head, status = _object_in(head_json), _object_in(status_json or b"{}")
    if head.keys() != {"group", "identity"}:
        raise ValueError("its head has other fields than a group and an identity")
    (heartbeat,) = HEARTBEAT.unpack_from(data, HEARTBEAT_OFFSET)
    group = convert(head["group"], Group)
    _check_times([heartbeat], heartbeat, 0)
    snapshot = convert({"time": heartbeat, **status, "identity": head["identity"]}, RankSnapshot)
    snapshot.entries = dump_format.entries_in(data, dict(snapshot.states))

    # No checksum covers the heartbeat or the calls, so their times must fit that of the status.
    times = [heartbeat, *(entry.time for entry in snapshot.entries)]
    _check_times([heartbeat], snapshot.time, _LONGEST_STATUS_LAG)
    _check_times(times, snapshot.time, _LONGEST_JOB)
    snapshot.time = max(times)

    identities = _identities_in(unframed(data[IDENTITIES_OFFSET:]) or b"[]")
    ranks = [identity.rank for identity in (snapshot.identity, *identities)]
    if snapshot.wait is not None:
        ranks += snapshot.wait.awaited
        if not 0 <= snapshot.wait.seconds <= _LONGEST_JOB:
            raise ValueError(f"no wait lasts {snapshot.wait.seconds:g} s")
    if not 0 <= min(ranks) <= max(ranks) < group.size <= _LARGEST_GROUP:
        raise ValueError(f"its ranks do not fit a group of {group.size}")
    is_whole = len(data) >= IDENTITIES_OFFSET and status_json is not None
    return Dump(group, snapshot, identities, is_whole)


def _object_in(text: bytes) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("a section is no JSON object")
    return value


@lru_cache(maxsize=4)  # All dumps of a group hold the same list.
def _identities_in(text: bytes) -> list[Identity]:
    return convert(json.loads(text), list[Identity])


def _check_times(times: list[float], near: float, seconds: float) -> None:
    for time in times:
        if not (0 <= time < _LATEST_TIME and abs(time - near) <= seconds):
            raise ValueError(f"the time {time:g} is impossible")
