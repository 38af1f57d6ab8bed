"""Watches one group from a thread, so that a failure is reported even if no call follows it."""

import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from deep_ep_reference import EPError, PeerTimeout, StoreGroup
from deep_ep_reference.waiting import Stopwatch

from . import processes, report
from .rank_state import RankState
from .rebuilds import RebuildGuard
from .records import Identity, RankSnapshot, Wait, name_call
from .store_rpc import StoreRpc
from .timeout_report import TimeoutReporter

logger = logging.getLogger("deep_ep_fast")

LONG_WAIT_SECONDS = 30.0
ABORT_STATUS = 70

_TICK_SECONDS = 0.05
_SAVE_SECONDS = 0.25
_IDLE_SAVE_SECONDS = 1.0
_EXIT_SECONDS = 1.0
_TOGETHER_SECONDS = 0.25  # Timeouts this close, in two groups, are taken for one deadlock.
_LINGER_SECONDS = 0.5  # For the peers to fetch the report, should this process host the store.
_PAUSE_SECONDS = 1.0  # A shorter pause of this process is not reported.
_LONGEST_EVENT = 500

monitors: set["Monitor"] = set()  # Each stays here until its threads have ended.


class Monitor:
    """Keeps the rank's dump current, logs long waits, and explains timeouts."""

    def __init__(self, rank_state: RankState) -> None:
        self.rank_state = rank_state
        self.look_for_failure: Callable[[], object] = lambda: None
        self.lock = threading.RLock()
        # These rise alike on all ranks, and tell the reports on successive failures apart.
        self._generation = self._restarts = 0
        self.masks = False  # Whether calls may go on without a rank.
        self._rpc: StoreRpc | None = None
        self._pause = (0.0, 0.0)  # When this process's last pause ended, and its length.
        self._settled: tuple[EPError, EPError] | None = None  # The failure, raw and explained.
        self._settled_at = 0.0
        self._logged_wait: object = None
        self._final_snapshot: RankSnapshot | None = None
        self._closed = threading.Event()
        self._saving = threading.RLock()  # The watcher must not overwrite the final snapshot.
        self.watcher = threading.Thread(
            target=self._watch, name="deep-ep-fast watcher", daemon=True
        )
        monitors.add(self)
        self.watcher.start()

    def listen(
        self, group: dist.ProcessGroup, peers: StoreGroup, identities: list[Identity]
    ) -> None:
        """Starts to answer the peers' requests for snapshots."""
        self.rank_state.identities = dict(enumerate(identities))
        self.rank_state.file.write_identities(identities)
        self.rebuild_guard = RebuildGuard(self.rank_state, group, peers)
        self._rpc = StoreRpc(peers, self._snapshot)

    @property
    def has_rebuilding_peer(self) -> bool:
        """Whether some rank has destroyed its buffers, and wants new ones."""
        rpc = self._rpc
        return rpc is not None and rpc.rebuild is not None

    def inquire(self, error: PeerTimeout, is_shared: bool = True) -> report.Report:
        """Collects the peers' snapshots, and reports who has caused the timeout.

        Pass `is_shared` for a lasting failure: all ranks get one report, even if they ask late.
        """
        rank_state = self.rank_state
        rank_state.save(has_stack=True)
        reporter = TimeoutReporter(error, rank_state.group, rank_state.identities, self._snapshot)
        attempt = "" if is_shared else rank_state.progress.last_round
        found = reporter.report(self._rpc, f"{self._generation}/{self._restarts}/{attempt}")
        (resumed, paused), wait = self._pause, rank_state.wait()
        if wait is not None and paused and time.monotonic() - resumed < wait.seconds + paused:
            return found._replace(text=f"{found.text}\n{self._describe_pause()}")
        return found

    def settle(self, failure: EPError, ends_process: bool) -> EPError:
        """The error to raise for a lasting failure. The first call explains it, and logs it."""
        with self.lock:
            if self._settled is None or not any(failure is known for known in self._settled):
                self.rank_state.failure = explained = failure
                if isinstance(failure, PeerTimeout) and failure.needs_inquiry:
                    text, culprits, _ = self.inquire(failure)
                    self.rank_state.failure = explained = PeerTimeout(text, culprits)
                self._settled, self._settled_at = (failure, explained), time.monotonic()
                self.rank_state.save(has_stack=True)
                logger.error("%s: %s", type(explained).__name__, explained)
                if ends_process:
                    _abort()
            return self._settled[1]

    @contextmanager
    def starting_afresh(self, generation: int | None = None) -> Iterator[None]:
        """Clears the failure after the block resets the backends. recover() passes `generation`."""
        with self.lock:
            self.log_masked_ranks()
            yield
            self._settled = self.rank_state.failure = None
            self.rank_state.masks.clear()
            self._restarts += 1
            if generation is not None:
                self._generation, self._restarts = generation, 0

    def log_masked_ranks(self) -> None:
        rank_state = self.rank_state
        kernels, pending = rank_state.kernel_status, rank_state.progress.silenced
        events = [] if kernels is None else kernels.take_new_masks(rank_state.flight_recorder)
        with suppress(IndexError):  # Another thread may take them too.
            while pending:
                events.append(pending.popleft())
        for call, ranks in events:
            event = (
                f"{call}: rank {rank_state.identity.rank} of {rank_state.group} has masked "
                f"{self._name_ranks(ranks)}, and goes on without those experts."
            )
            rank_state.masks.append(event[:_LONGEST_EVENT])
            logger.warning("%s recover() readmits ranks that are alive.", event)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self, ending: str = "has destroyed its buffers", is_exit: bool = False) -> None:
        """Never waits. The dump stays if anything has gone wrong."""
        rank_state, error = self.rank_state, _exception_in_flight()
        if self.is_closed or rank_state.identity.pid != os.getpid():
            return
        self.log_masked_ranks()
        with self._saving:
            self._final_snapshot = rank_state.save_ending(ending, error)
            self._closed.set()
        if rank_state.failure is not None or self._final_snapshot.wait is not None:
            return
        # The exit status decides if an exception may yet be caught, or if sys.exit may have been
        # given an error. The native exit hook sees it, except in multiprocessing's children.
        sees_status = multiprocessing.parent_process() is None
        if error is None and not (is_exit and sees_status):
            rank_state.file.remove()
        else:
            rank_state.file.remove_on_clean_exit()

    def _snapshot(self) -> RankSnapshot:
        snapshot, now = self.rank_state.snapshot(), time.monotonic()
        for other in list(monitors - {self}):
            is_recent = other._settled is None or now - other._settled_at < _TOGETHER_SECONDS
            if is_recent and not other.is_closed and (wait := other.rank_state.wait()) is not None:
                call = name_call(wait.site, wait.number)
                awaited = other._name_ranks(wait.awaited)
                snapshot.elsewhere.append(f"{call} of {other.rank_state.group} awaits {awaited}")
        return snapshot

    def _watch(self) -> None:
        rank_state, saved, count, last_call = self.rank_state, 0.0, 0, time.monotonic()
        stopwatch = Stopwatch()
        while not self._closed.wait(_TICK_SECONDS):
            rank_state.file.heartbeat()
            stopwatch.read(_TICK_SECONDS)
            if stopwatch.paused > _PAUSE_SECONDS:
                self._note_pause(stopwatch.paused)
            self.look_for_failure()
            self.log_masked_ranks()
            now, wait = time.monotonic(), rank_state.wait()
            if wait is not None and wait.seconds >= LONG_WAIT_SECONDS and not rank_state.failure:
                self._log_long_wait(wait)
            if self._rpc is not None and (rebuild := self._rpc.rebuild) is not None:
                # A call that may mask the rebuilding rank is in no deadlock with it.
                self.rebuild_guard.refuse_if_deadlocked(rebuild, None if self.masks else wait)
            if rank_state.flight_recorder.count != count:
                count, last_call = rank_state.flight_recorder.count, now
            is_idle = now - last_call >= _SAVE_SECONDS
            is_asleep = now - last_call >= 2 * _IDLE_SAVE_SECONDS and wait is None
            if now - saved >= (_IDLE_SAVE_SECONDS if is_asleep else _SAVE_SECONDS):
                # Not under the lock. A stack may wait for another thread's, whose frames may have
                # held this group last, so that it is that thread which closes us.
                saved, status = now, rank_state.status(has_stack=is_idle)
                with self._saving:
                    if not self.is_closed:
                        rank_state.file.write_status(status)
            # Restarted here, so that writing a report is not taken for a pause.
            stopwatch = Stopwatch()
        self.look_for_failure = lambda: None
        if self._rpc is not None and self._final_snapshot is not None:
            self._rpc.leave(self._final_snapshot)
            self._rpc.listener.join(_EXIT_SECONDS)
        self._rpc = None
        monitors.discard(self)

    def _note_pause(self, seconds: float) -> None:
        self._pause = time.monotonic(), seconds
        if self.rank_state.wait() is not None and self.rank_state.failure is None:
            logger.warning("%s", self._describe_pause())

    def _describe_pause(self) -> str:
        return (
            f"Rank {self.rank_state.identity.rank} was itself paused for {self._pause[1]:.0f} s "
            "while it waited: by a signal, a debugger or native code that held the GIL."
        )

    def _log_long_wait(self, wait: Wait) -> None:
        occasion = (wait.site, wait.number, wait.protocol, wait.epoch)
        if occasion != self._logged_wait:
            self._logged_wait, rank_state = occasion, self.rank_state
            logger.warning(
                "%s: rank %d of %s has waited %.0f s for %s, and still waits.",
                *(name_call(wait.site, wait.number), rank_state.identity.rank, rank_state.group),
                *(wait.seconds, self._name_ranks(wait.awaited) or "the group's all-to-all"),
            )

    def _name_ranks(self, ranks: list[int]) -> str:
        identities = self.rank_state.identities
        if len(ranks) > report.RANKS_IN_FULL or not identities:
            return report.some_ranks(ranks)
        names = []
        for rank in ranks:
            condition = processes.condition_of(identities[rank])
            fate = f", which is {condition.name.lower()}" if condition.is_gone else ""
            names.append(f"{identities[rank]}{fate}")
        return "; ".join(names)


def _exception_in_flight() -> BaseException | None:
    """The exception that is unwinding the stack, or that has ended the program."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) and not error.code else error


def _abort() -> None:
    logger.error("on_timeout is 'abort', so this process ends with status %d.", ABORT_STATUS)
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    time.sleep(_LINGER_SECONDS)
    os._exit(ABORT_STATUS)
