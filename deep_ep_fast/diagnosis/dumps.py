"""The file in which a rank's journal outlives it. docs/troubleshooting.md gives the format."""

import json
import logging
import mmap
import os
import re
import stat
import struct
import tempfile
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import settings
from ..cuda import _native
from .records import Entry, Group, Identity, Site, State, Testimony

logger = logging.getLogger("deep_ep_fast")

SUFFIX = ".calls"
VERSION = 1
NUM_ENTRIES = 64
ENTRY = struct.Struct("<QdiB3x232s")  # Number, time, tokens, state, site.
STATE_OFFSET = 20

_MAGIC = b"deep-ep-fast calls "
_FRAME = struct.Struct("<II")  # A section's length and CRC-32, which shows a torn write.
_PULSE, _PULSE_OFFSET = struct.Struct("<d"), 24
_HEAD, _STATUS = slice(32, 2048), slice(2048, 16384)
RING_OFFSET = _STATUS.stop
_ROSTER_OFFSET = RING_OFFSET + NUM_ENTRIES * ENTRY.size

_unwritable: set[Path] = set()


class UnreadableDump(Exception):
    pass


class Dump(NamedTuple):
    group: Group
    testimony: Testimony
    roster: list[Identity]
    is_whole: bool


def folder() -> Path:
    return settings.dump_dir() or Path(tempfile.gettempdir(), f"deep-ep-fast-{os.getuid()}")


class DumpFile:
    """Writes go to a shared mapping, so they reach the file even if the process is killed."""

    def __init__(self, group: Group, rank: int) -> None:
        self.path: Path | None = None
        place = folder()
        label = re.sub(r"[^\w.-]+", "_", group.name, flags=re.ASCII).strip("_")[:40] or "group"
        path = place / f"{label}-rank{rank}-{uuid.uuid4().hex[:12]}{SUFFIX}"
        try:
            self.memory = _create(path)
            self.path = path.absolute()
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            if place not in _unwritable:
                _unwritable.add(place)
                logger.warning(
                    "No record of calls is kept for `deep-ep-fast explain` (%s). "
                    "Set DEEP_EP_FAST_DUMP_DIR to a folder that can be written.",
                    error,
                )
            self.memory = mmap.mmap(-1, _ROSTER_OFFSET)
        self.memory[: _HEAD.start] = (_MAGIC + b"%d\n" % VERSION).ljust(_HEAD.start, b"\0")
        self.pulse()

    def pulse(self) -> None:
        """Shows until when the process ran."""
        _PULSE.pack_into(self.memory, _PULSE_OFFSET, time.time())

    def write_head(self, group: Group, identity: Identity) -> None:
        self._write(_HEAD, {"group": group, "identity": identity._replace(dump=None)})

    def write_status(self, testimony: Testimony, states: dict[int, State]) -> None:
        told = {name: value for name, value in vars(testimony).items() if name != "identity"}
        self.pulse()
        self._write(_STATUS, told | {"entries": [], "states": list(states.items())})

    def write_roster(self, roster: list[Identity]) -> None:
        if self.path is not None:
            with suppress(OSError), self.path.open("r+b") as file:
                file.seek(_ROSTER_OFFSET)
                file.write(_framed(roster))

    def remove(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                self.path.unlink()

    def remove_on_clean_exit(self) -> None:
        if self.path is not None:
            _native.remove_on_clean_exit(os.fsencode(self.path))

    def _write(self, section: slice, value: object) -> None:
        data = _framed(value)
        if len(data) <= section.stop - section.start:
            self.memory[section.start : section.start + len(data)] = data


def pack_site(site: Site) -> bytes:
    operation, place, shape = (text.encode(errors="replace") for text in site)
    return b"\n".join((operation[:32], place[-104:], shape[:94]))


def entries_in(data: bytes | mmap.mmap, states: dict[int, State]) -> list[Entry]:
    """Those that are whole, oldest first, with what the GPU has told of them."""
    entries = []
    for offset in range(RING_OFFSET, min(len(data), _ROSTER_OFFSET) - ENTRY.size + 1, ENTRY.size):
        number, time, tokens, state, site = ENTRY.unpack_from(data, offset)
        texts = site.rstrip(b"\0").decode(errors="ignore").split("\n", 2)
        if number != 0 and len(texts) == 3 and min(State) <= state <= max(State):
            state = states.get(number, State.LAUNCHED) if state == State.LAUNCHED else State(state)
            entries.append(Entry(number, time, tokens, state, Site(*texts)))
    return sorted(entries)


def read(path: Path) -> Dump:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableDump(error.strerror) from error
    version = re.match(re.escape(_MAGIC) + rb"(\d+)\n", data)
    if version is None:
        raise UnreadableDump("it is no record of calls, or is cut off")
    if int(version[1]) > VERSION:
        raise UnreadableDump(f"its format is {int(version[1])}, which needs a newer deep-ep-fast")
    head, status = _unframed(data[_HEAD]), _unframed(data[_STATUS])
    if head is None:
        raise UnreadableDump("it is cut off or damaged before it names its rank")
    told = {**(status or {}), "time": 0, "identity": head["identity"]}
    states = {number: State(state) for number, state in told.pop("states", ())}
    testimony = Testimony.from_json(told)
    testimony.entries = entries_in(data, states)
    testimony.time = max(
        [*_PULSE.unpack_from(data, _PULSE_OFFSET), *(entry.time for entry in testimony.entries)]
    )
    roster = [Identity(*member) for member in _unframed(data[_ROSTER_OFFSET:]) or ()]
    return Dump(Group(*head["group"]), testimony, roster, len(data) >= _ROSTER_OFFSET)


def _create(path: Path) -> mmap.mmap:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if settings.dump_dir() is None:  # Anyone can make a folder of that name in /tmp.
        found = path.parent.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{path.parent} is not a folder of this user's")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
        file.write(bytes(_ROSTER_OFFSET))  # With a hole, a full disk would end the job by SIGBUS.
        file.flush()
        return mmap.mmap(file.fileno(), _ROSTER_OFFSET)


def _framed(value: object) -> bytes:
    data = json.dumps(value).encode()
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def _unframed(section: bytes) -> Any:
    if len(section) < _FRAME.size:
        return None
    length, checksum = _FRAME.unpack_from(section)
    data = section[_FRAME.size : _FRAME.size + length]
    return json.loads(data) if data and zlib.crc32(data) == checksum else None
