"""What a rank shows of its work to other threads, for statistics and for diagnosis."""

from collections import Counter, deque
from typing import NamedTuple


class Counters:
    """One rank's running totals, for a group of `num_ranks`.

    Attributes:
        calls: The number of calls, by the name of the operation.
        bytes_sent: R integers, the bytes sent to each rank.
        waited_ns: R integers, the nanoseconds spent waiting for each rank.
    """

    def __init__(self, num_ranks: int) -> None:
        self.calls: Counter[str] = Counter()
        self.bytes_sent = [0] * num_ranks
        self.waited_ns = [0] * num_ranks


class HostWait(NamedTuple):
    """A wait of the host that is going on, or has timed out."""

    operation: str
    awaited: list[int]  # Empty if that cannot be known.
    seconds: float
    is_for_signals: bool = False  # Of the rank's own GEMM.


class Progress:
    """What one rank of `num_ranks` is doing, for its monitor thread to read.

    Attributes:
        counters: The running totals.
        wait: The current wait once it has become long, or None. It stays if the wait times out.
        last_round: The name of the last all-gather through the store, equal on all its ranks.
        is_deserted: Set when a rank has left for good, so that waits for all ranks end at once.
        silenced: For each timeout that masked ranks, the operation and those ranks.
    """

    def __init__(self, num_ranks: int) -> None:
        self.num_ranks, self.counters = num_ranks, Counters(num_ranks)
        self.wait: HostWait | None = None
        self.last_round = ""
        self.is_deserted = False
        self.silenced: deque[tuple[str, list[int]]] = deque()
