"""Writes a rank's dump: the file in which its flight recorder outlives the process."""

import logging
import os
import re
import time
import uuid
from functools import cache
from pathlib import Path

from deep_ep_reference.waiting import wait_until

from .. import settings
from ..cuda import _native
from . import dump_format
from .dump_format import HEARTBEAT, HEARTBEAT_OFFSET, IDENTITIES_OFFSET, RING_OFFSET, framed
from .records import Group, Identity, RankSnapshot

logger = logging.getLogger("deep_ep_fast")

# In `DumpFile.memory`, but not in the file, this byte says whether the writer thread sleeps.
ASLEEP_OFFSET = IDENTITIES_OFFSET

_CREATE_SECONDS = 1.0
_WRITE_SECONDS = 0.5


def folder() -> Path:
    if (chosen := settings.dump_dir()) is not None:
        return chosen
    # Not tempfile.gettempdir(), which writes a file to try the folder, and may hang there.
    temporary = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    return Path(temporary, f"deep-ep-fast-{os.getuid()}")


class DumpFile:
    """Writes go to private memory. A native thread, which needs no GIL, copies them to the file.

    Whoever changes `memory` then calls `wake`. That may be left out while the flag at
    `ASLEEP_OFFSET` is clear, because the thread is then polling.
    """

    def __init__(self, group: Group, rank: int) -> None:
        place = folder()
        label = re.sub(r"[^\w.-]+", "_", group.name, flags=re.ASCII).strip("_")[:40] or "group"
        path = _absolute(place) / f"{label}-rank{rank}-{uuid.uuid4().hex[:12]}{dump_format.SUFFIX}"
        self._writer = _native.DumpWriter(IDENTITIES_OFFSET, RING_OFFSET)
        self.memory, self.wake = memoryview(self._writer), self._writer.wake
        first_line = dump_format.MAGIC + b"%d\n" % dump_format.VERSION
        self.memory[: len(first_line)] = first_line
        self.heartbeat()
        checks_owner = settings.dump_dir() is None  # Anyone can make a folder of that name in /tmp.
        self._writer.start(os.fsencode(path), checks_owner)
        self._overdue_ticket = 0
        self._outcome = ("", "", "")

        is_prompt = self._await(self.wake(), _CREATE_SECONDS)
        error = os.fsdecode(self._writer.error())
        self.path = None if error else path
        if error:
            _warn_once("No record of calls is kept", error)
        elif not is_prompt:
            _warn_once("The record of calls may be missing", f"{place} does not answer")

    def heartbeat(self) -> None:
        """Records the time, so that the dump shows until when the process ran."""
        HEARTBEAT.pack_into(self.memory, HEARTBEAT_OFFSET, time.time())
        self.wake()

    def write_head(self, group: Group, identity: Identity) -> None:
        self._write(dump_format.HEAD, {"group": group, "identity": identity._replace(dump=None)})

    def write_status(self, snapshot: RankSnapshot) -> None:
        """Waits briefly for a new failure or ending to reach the file: the process may end next."""
        fields = {name: value for name, value in vars(snapshot).items() if name != "identity"}
        fields["entries"] = []
        # JSON takes six bytes or more for a character outside ASCII. These two can give way.
        while not self._write(dump_format.STATUS, fields) and (fields["report"] or fields["stack"]):
            if report := fields["report"]:
                fields["report"] = report[: len(report) // 2]
            else:
                fields["stack"] = fields["stack"][1:]
        outcome = (snapshot.failure, snapshot.report, snapshot.ending)
        if outcome != self._outcome:
            self._outcome = outcome
            self._await(self.wake(), _WRITE_SECONDS)

    def write_identities(self, identities: list[Identity]) -> None:
        self._writer.set_tail(framed(identities))

    def remove(self) -> None:
        self._await(self._writer.remove(), _WRITE_SECONDS)

    def remove_on_clean_exit(self) -> None:
        if self.path is not None:
            _native.remove_on_clean_exit(os.fsencode(self.path))

    def _write(self, section: slice, value: object) -> bool:
        data = framed(value)
        if fits := len(data) <= section.stop - section.start:
            self.memory[section.start : section.start + len(data)] = data
        self.heartbeat()
        return fits

    def _await(self, ticket: int, seconds: float) -> bool:
        """Whether the write with that ticket ends in time. A hung file system is awaited once."""
        has_served = self._writer.has_served
        if has_served(self._overdue_ticket) and wait_until(lambda: has_served(ticket), seconds):
            return True
        self._overdue_ticket = ticket
        return False


def _absolute(place: Path) -> Path:
    try:
        return place.absolute()
    except FileNotFoundError:  # The working directory is gone. The writer will report that.
        return Path("/proc/self/cwd", place)


@cache
def _warn_once(consequence: str, cause: str) -> None:
    remedy = "Set DEEP_EP_FAST_DUMP_DIR to a folder that can be written."
    logger.warning("%s for `deep-ep-fast explain` (%s). %s", consequence, cause, remedy)
