"""What `Buffer.stats()` returns."""

from collections import Counter
from typing import TypedDict

from ..runtime.session import Session


class Stats(TypedDict):
    """The lists of totals are by peer. Graph replays count, and work in flight does not yet."""

    calls: dict[str, int]
    bytes_sent: list[int]  # Rows with their scales; in throughput mode also ids and weights.
    seconds_waited: list[float]
    awaited: list[int]  # The ranks for which a long wait is going on now.


def stats_of(session: Session) -> Stats:
    ledgers, recorder = session.ledgers(), session.monitor.recorder
    wait = recorder.wait() if recorder.failure is None else None
    sent = zip(*(ledger.bytes_sent for ledger in ledgers), strict=True)
    waited = zip(*(ledger.waited_ns for ledger in ledgers), strict=True)
    return Stats(
        calls=dict(sum((Counter(dict(ledger.calls)) for ledger in ledgers), Counter())),
        bytes_sent=[sum(parts) for parts in sent],
        seconds_waited=[sum(parts) / 1e9 for parts in waited],
        awaited=[] if wait is None else wait.awaited,
    )
