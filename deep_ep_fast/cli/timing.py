"""Times calls of a buffer, which return before the GPU has run them."""

import timeit
from collections.abc import Callable

from .. import Buffer


def time_calls(buffer: Buffer, call: Callable[[], object], repeats: int) -> list[float]:
    """The seconds that each repeat takes, until the GPU has finished it."""

    def finish() -> None:
        call()
        buffer.check()

    return timeit.repeat(finish, number=1, repeat=repeats)
