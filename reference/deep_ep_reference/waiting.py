"""The host's bounded waits."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

_SHORTEST_NAP = 50e-6
_LONGEST_NAP = 20e-3
_NAP_PER_RANK = 0.5e-3  # So that a group of any size polls its store 2,000 times a second.
_NOTICE_SECONDS = 0.2
_TICK_SECONDS = 0.05
_PAUSE_SECONDS = 0.5

_Result = TypeVar("_Result")


class Overdue(Exception):
    """A function that was given a deadline is still running."""


class Stopwatch:
    """Leaves out the time for which this process was paused, as by SIGSTOP or a debugger.

    What it waits for has probably been paused too. A long gap between readings counts as a pause.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()
        self.paused = 0.0  # The seconds of a pause just before the last reading.

    def read(self, slept: float = 0.0) -> float:
        """The seconds so far. `slept` is how long the caller slept since the last reading."""
        now = time.monotonic()
        gap, self._read_at = now - self._read_at, now
        self.paused = gap - slept if gap - slept > _PAUSE_SECONDS else 0.0
        # A pause counts as one tick, so that a wait ends even if every reading follows a pause.
        self._seconds += slept + _TICK_SECONDS if self.paused else gap
        return self._seconds


def wait_until(
    is_done: Callable[[], bool],
    seconds: float,
    meanwhile: Callable[[float], None] | None = None,
    pollers: int = 1,
) -> bool:
    """Poll until `is_done()` or the deadline. Sleeping releases the GIL and lets Ctrl-C through.

    `meanwhile` gets the seconds waited, a few times a second. `pollers` ranks poll the same store.
    """
    stopwatch, noticed, nap = Stopwatch(), 0.0, 0.0
    longest_nap = max(_LONGEST_NAP, pollers * _NAP_PER_RANK)
    shortest_nap = max(_SHORTEST_NAP, (longest_nap - _LONGEST_NAP) / 16)
    while not is_done():
        waited = stopwatch.read(nap)
        if waited > seconds:
            return False
        if meanwhile is not None and waited > noticed + _NOTICE_SECONDS:
            meanwhile(noticed := waited)
        nap = min(max(waited / 8, shortest_nap), longest_nap, seconds - waited)
        time.sleep(nap)
    return True


def within(
    seconds: float,
    function: Callable[[], _Result],
    cancel: threading.Event | None = None,
    meanwhile: Callable[[float], None] = lambda waited: None,
) -> _Result:
    """Give a deadline to a function that has none, such as a call to a store whose host is frozen.

    The function runs on a thread, which is left behind if it is overdue. `cancel` is set then, and
    on Ctrl-C. `meanwhile` gets the seconds waited, a few times a second.
    """
    outcome: dict[str, Any] = {}

    def run() -> None:
        try:
            outcome["result"] = function()
        except BaseException as error:
            outcome["error"] = error
        done.set()

    done = threading.Event()
    try:
        threading.Thread(target=run, name="deep-ep-fast bounded call", daemon=True).start()
    except RuntimeError:  # Python is shutting down, or out of threads.
        run()
    try:
        stopwatch, slept = Stopwatch(), min(seconds, _NOTICE_SECONDS)
        while not done.wait(slept):
            meanwhile(waited := stopwatch.read(slept))
            if waited >= seconds:
                raise Overdue(f"no answer in {seconds:g} s")
    except BaseException:
        if cancel is not None:
            cancel.set()
            done.wait(4 * _LONGEST_NAP)  # A thread that is inside torch can crash Python's exit.
        raise
    if "error" in outcome:
        raise outcome.pop("error")
    result: _Result = outcome["result"]
    return result
