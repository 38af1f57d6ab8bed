"""Watches one group from a thread, so that trouble is told even if no Python call is made."""

import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from deep_ep_reference import EPError, PeerTimeout

from . import endings, processes, report
from .inquiry import Inquiry
from .mailbox import Mailbox
from .processes import Condition
from .recorder import Recorder
from .records import Identity, Testimony, Wait, name_call
from .report import Report

logger = logging.getLogger("deep_ep_fast")

LONG_WAIT_SECONDS = 30.0
ABORT_STATUS = 70

_TICK_SECONDS = 0.05
_SAVE_SECONDS = 0.25
_IDLE_SAVE_SECONDS = 1.0
_EXIT_SECONDS = 1.0
_TOGETHER_SECONDS = 0.25  # Timeouts this close, in two groups, are taken for one deadlock.
_LINGER_SECONDS = 0.5  # For the peers to fetch the report, should this process host the store.
_LONGEST_EVENT = 500


class Monitor:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.look_for_failure: Callable[[], object] = lambda: None
        self.lock = threading.RLock()
        self._series = self._restarts = 0  # The same on ranks that are in step.
        self._mailbox: Mailbox | None = None
        self._settled: tuple[EPError, EPError] | None = None
        self._settled_at = 0.0
        self._announced: object = None
        self._farewell: Testimony | None = None
        self._closed = threading.Event()
        self._saving = threading.RLock()  # The last save must stay the last.
        self.watcher = threading.Thread(
            target=self._watch, name="deep-ep-fast watcher", daemon=True
        )
        endings.enlist(self)
        self.watcher.start()

    def listen(self, group: dist.ProcessGroup, members: list[Identity]) -> None:
        self.recorder.enrol(members)
        store, token = group.get_group_store(), self.recorder.group.token
        self._mailbox = Mailbox(store, token, group.rank(), len(members), self._testify)
        endings.mind_store(group)

    def inquire(self, error: PeerTimeout, is_shared: bool = True) -> Report:
        """Ranks share one report on a lasting failure, however late each learns of it."""
        recorder = self.recorder
        recorder.save(has_stack=True)
        inquiry = Inquiry(error, recorder.group, recorder.roster, self._testify)
        attempt = "" if is_shared else recorder.progress.last_roll
        return inquiry.hold(self._mailbox, f"{self._series}/{self._restarts}/{attempt}")

    def settle(self, failure: EPError, ends_process: bool) -> EPError:
        """A lasting failure as callers get it. The first to ask has it explained and logged."""
        with self.lock:
            if self._settled is None or not any(failure is known for known in self._settled):
                self.recorder.failure = explained = failure
                if isinstance(failure, PeerTimeout) and failure.needs_inquiry:
                    text, culprits, _ = self.inquire(failure)
                    self.recorder.failure = explained = PeerTimeout(text, culprits)
                self._settled, self._settled_at = (failure, explained), time.monotonic()
                self.recorder.save(has_stack=True)
                logger.error("%s: %s", type(explained).__name__, explained)
                if ends_process:
                    _abort()
            return self._settled[1]

    @contextmanager
    def starting_afresh(self, series: int | None = None) -> Iterator[None]:
        """Inside, the backends forget their failures. `series` is that of a recovery."""
        with self.lock:
            self.log_masked_ranks()
            yield
            self._settled = self.recorder.failure = None
            self.recorder.masks.clear()
            self._restarts += 1
            if series is not None:
                self._series, self._restarts = series, 0

    def log_masked_ranks(self) -> None:
        recorder = self.recorder
        gauges, pending = recorder.gauges, recorder.progress.silenced
        events = [] if gauges is None else gauges.take_silenced(recorder.journal)
        with suppress(IndexError):  # Another thread may take them too.
            while pending:
                events.append(pending.popleft())
        for call, ranks in events:
            event = (
                f"{call}: rank {recorder.identity.rank} of {recorder.group} has masked "
                f"{self._introduce(ranks)}, and goes on without those experts."
            )
            recorder.masks.append(event[:_LONGEST_EVENT])
            logger.warning("%s recover() readmits ranks that are alive.", event)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self, ending: str = "has destroyed its buffers", is_exit: bool = False) -> None:
        """Never waits. The dump stays if anything has gone wrong."""
        recorder, error = self.recorder, endings.exception_in_flight()
        if self.is_closed or recorder.identity.pid != os.getpid():
            return
        self.log_masked_ranks()
        with self._saving:
            self._farewell = recorder.save_ending(ending, error)
            self._closed.set()
        if recorder.failure is not None or self._farewell.wait is not None:
            return
        # An exception may yet be caught, and a call of sys.exit cannot be seen from here.
        sees_status = multiprocessing.parent_process() is None
        if error is None and not (is_exit and sees_status):
            recorder.file.remove()
        else:
            recorder.file.remove_on_clean_exit()

    def _testify(self) -> Testimony:
        testimony, now = self.recorder.testify(), time.monotonic()
        for other in list(endings.monitors - {self}):
            is_recent = other._settled is None or now - other._settled_at < _TOGETHER_SECONDS
            if is_recent and not other.is_closed and (wait := other.recorder.wait()) is not None:
                call = name_call(wait.site, wait.number)
                awaited = other._introduce(wait.awaited)
                testimony.elsewhere.append(f"{call} of {other.recorder.group} awaits {awaited}")
        return testimony

    def _watch(self) -> None:
        recorder, saved, count, last_call = self.recorder, 0.0, 0, time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            recorder.file.pulse()
            self.look_for_failure()
            self.log_masked_ranks()
            now, wait = time.monotonic(), recorder.wait()
            if wait is not None and wait.seconds >= LONG_WAIT_SECONDS and not recorder.failure:
                self._announce(wait)
            if recorder.journal.count != count:
                count, last_call = recorder.journal.count, now
            is_idle = now - last_call >= _SAVE_SECONDS
            is_asleep = now - last_call >= 2 * _IDLE_SAVE_SECONDS and wait is None
            if now - saved >= (_IDLE_SAVE_SECONDS if is_asleep else _SAVE_SECONDS):
                saved = now
                with self._saving:
                    if not self.is_closed:
                        recorder.save(has_stack=is_idle)
        self.look_for_failure = lambda: None
        if self._mailbox is not None and self._farewell is not None:
            self._mailbox.leave(self._farewell)
            self._mailbox.listener.join(_EXIT_SECONDS)
        self._mailbox = None
        endings.monitors.discard(self)

    def _announce(self, wait: Wait) -> None:
        occasion = (wait.site, wait.number, wait.lane, wait.epoch)
        if occasion != self._announced:
            self._announced, recorder = occasion, self.recorder
            logger.warning(
                "%s: rank %d of %s has waited %.0f s for %s, and still waits.",
                *(name_call(wait.site, wait.number), recorder.identity.rank, recorder.group),
                *(wait.seconds, self._introduce(wait.awaited) or "the group's all-to-all"),
            )

    def _introduce(self, ranks: list[int]) -> str:
        roster = self.recorder.roster
        if len(ranks) > report.RANKS_IN_FULL or not roster:
            return report.some_ranks(ranks)
        names = []
        for rank in ranks:
            condition = processes.condition_of(roster[rank])
            is_gone = condition in (Condition.DEAD, Condition.STOPPED)
            names.append(
                f"{roster[rank]}, which is {condition.value}" if is_gone else str(roster[rank])
            )
        return "; ".join(names)


def _abort() -> None:
    logger.error("on_timeout is 'abort', so this process ends with status %d.", ABORT_STATUS)
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    time.sleep(_LINGER_SECONDS)
    os._exit(ABORT_STATUS)
