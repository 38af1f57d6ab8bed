"""A bounded all-gather of small messages through a group's store.

Unlike a collective it can tell who is missing, and giving up leaves the process group unharmed.
"""

import copy
import json
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from .progress import HostWait, Progress
from .verdict import interrupted, lost_store, timed_out
from .waiting import Overdue, wait_until, within

STORE_SECONDS = 1.5  # A store that takes this much longer than a wait should is taken for lost.
_ROUNDS_BETWEEN_RESTARTS = 1 << 31

_Result = TypeVar("_Result")


class RollCall:
    """A series of rounds. All ranks must create a group's roll calls in the same order."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        operation: str,
        timeout: float,
        progress: Progress | None = None,
    ) -> None:
        self.store, self.rank = group.get_group_store(), group.rank()
        self.members, self.progress = list(range(group.size())), progress or Progress(group.size())
        count = partial(self.store.add, f"deep_ep_fast/series/{self.rank}", 1)
        self.series = self.ask_store(operation, timeout, count)
        self.name = f"deep_ep_fast/{self.series}"
        self.round = 0
        self.last_wait = (self.rank, 0)  # The rank that came last, and the nanoseconds waited.

    def without(self, absent: Collection[int]) -> "RollCall":
        """A series of its own among the other ranks, each of which may ask for it once."""
        smaller = copy.copy(self)
        smaller.round -= self.round % _ROUNDS_BETWEEN_RESTARTS
        smaller.name = f"{self.name}/{smaller.round}/without {sum(1 << rank for rank in absent):x}"
        smaller.members = [rank for rank in self.members if rank not in absent]
        return smaller

    def restarted(self) -> "RollCall":
        """The same on all ranks that ask for it, however many rounds each has missed."""
        restarts = self.round // _ROUNDS_BETWEEN_RESTARTS + 1
        fresh = copy.copy(self)
        fresh.round = restarts * _ROUNDS_BETWEEN_RESTARTS
        return fresh

    def gather(self, operation: str, message: Any, timeout: float) -> list[Any]:
        """Every member's message, in rank order. Either all ranks get them, or all time out."""
        self.round += 1
        self.progress.last_roll = f"{self.name}/{self.round}"
        cancel, start = threading.Event(), time.monotonic_ns()
        take = partial(
            self._take_roll, operation, json.dumps([self.rank, message]), timeout, cancel
        )
        closer, waited, lines = self.ask_store(operation, timeout, take, cancel)
        if lines is None:
            self.progress.wait = None
            raise interrupted(operation, closer)
        messages = dict(json.loads(line) for line in lines.splitlines())
        missing = [rank for rank in self.members if rank not in messages]
        waits = missing and self.rank not in missing
        self.progress.wait = HostWait(operation, missing, waited) if waits else None
        if missing:
            raise timed_out(operation, missing, waited, closer)
        self.last_wait = closer, time.monotonic_ns() - start
        return [messages[rank] for rank in self.members]

    def ask_store(
        self,
        operation: str,
        timeout: float,
        errand: Callable[[], _Result],
        cancel: threading.Event | None = None,
    ) -> _Result:
        start = time.monotonic()
        try:
            return within(timeout + STORE_SECONDS, errand, cancel)
        except (dist.DistError, Overdue) as error:
            others = [rank for rank in self.members if rank != self.rank]
            self.progress.wait = HostWait(operation, others, time.monotonic() - start)
            raise lost_store(operation, self.rank, error) from error

    def _take_roll(
        self, operation: str, line: str, timeout: float, cancel: threading.Event
    ) -> list[Any]:
        store, number = self.store, self.round
        answers, count, closed = self._keys(number)

        def show_wait(seconds: float) -> None:
            present = {json.loads(told)[0] for told in store.get(answers).splitlines()}
            missing = [rank for rank in self.members if rank not in present]
            if not cancel.is_set():
                self.progress.wait = HostWait(operation, missing, seconds)

        store.append(answers, line + "\n")  # type: ignore[attr-defined]
        is_last = store.add(count, 1) == len(self.members)
        is_closed = not is_last and wait_until(
            lambda: cancel.is_set() or store.check([closed]), timeout, show_wait
        )
        if cancel.is_set():  # Or a latecomer would go on as if this rank were still here.
            return list(json.loads(store.compare_set(closed, "", json.dumps([self.rank, 0, None]))))
        if is_closed:
            roll = store.get(closed)
        else:
            # Only the first to close the roll succeeds, so a latecomer cannot see another outcome.
            ours = json.dumps([self.rank, timeout, store.get(answers).decode()])
            roll = store.compare_set(closed, "", ours)
        if is_last and number > 1:
            for key in self._keys(number - 1):  # Everyone here has read the round before.
                store.delete_key(key)
        return list(json.loads(roll))

    def _keys(self, number: int) -> list[str]:
        return [f"{self.name}/{number}/{key}" for key in ("all", "count", "closed")]
