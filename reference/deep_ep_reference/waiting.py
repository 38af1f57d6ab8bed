"""The host's bounded waits."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

_SHORTEST_NAP = 50e-6
_LONGEST_NAP = 20e-3
_NOTICE_SECONDS = 0.2

_Result = TypeVar("_Result")


class Overdue(Exception):
    """A function that was given a deadline is still running."""


def wait_until(
    is_done: Callable[[], bool],
    seconds: float,
    meanwhile: Callable[[float], None] | None = None,
) -> bool:
    """Poll until `is_done()` or the deadline. Sleeping releases the GIL and lets Ctrl-C through.

    `meanwhile` gets the seconds waited, a few times a second.
    """
    start, noticed = time.monotonic(), 0.0
    while not is_done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if meanwhile is not None and waited > noticed + _NOTICE_SECONDS:
            meanwhile(noticed := waited)
        time.sleep(min(max(waited / 8, _SHORTEST_NAP), _LONGEST_NAP))
    return True


def within(
    seconds: float, function: Callable[[], _Result], cancel: threading.Event | None = None
) -> _Result:
    """For calls that have no deadline of their own, such as those of a store whose host is frozen.

    The function runs on a thread, which is left behind if it is overdue. `cancel` is set then, and
    on Ctrl-C.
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
        threading.Thread(target=run, name="deep-ep-fast errand", daemon=True).start()
    except RuntimeError:  # Python is shutting down, or out of threads.
        run()
    try:
        if not done.wait(seconds):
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
