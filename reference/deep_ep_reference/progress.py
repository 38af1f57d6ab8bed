"""What a rank shows of its work to other threads, for statistics and for diagnosis."""

from collections import Counter, deque
from typing import NamedTuple


class Ledger:
    """Totals. The lists are by peer."""

    def __init__(self, num_ranks: int) -> None:
        self.calls: Counter[str] = Counter()
        self.bytes_sent = [0] * num_ranks
        self.waited_ns = [0] * num_ranks


class HostWait(NamedTuple):
    operation: str
    awaited: list[int]  # Empty if that cannot be known.
    seconds: float


class Progress:
    def __init__(self, num_ranks: int) -> None:
        self.ledger = Ledger(num_ranks)
        self.wait: HostWait | None = None  # Of a long one. It stays if the wait runs out.
        self.last_roll = ""  # Its name, which is the same on the ranks that took part.
        self.silenced: deque[tuple[str, list[int]]] = deque()  # Timeouts that masked ranks.
