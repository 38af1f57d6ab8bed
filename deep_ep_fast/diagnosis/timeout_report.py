"""Turns a wait that ran out into one report, the same on all ranks."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from deep_ep_reference import PeerTimeout
from deep_ep_reference.waiting import Overdue, within

from . import dump_reader, processes, report
from .blame import RankInfo
from .processes import Condition
from .records import RECOVERY, Group, Identity, RankSnapshot, State, Wait
from .report import Report
from .store_rpc import StoreRpc

_ANSWER_SECONDS = 1.5
_REPORT_SECONDS = 2.2
_STORE_SECONDS = 2.7


class TimeoutReporter:
    def __init__(
        self,
        error: PeerTimeout,
        group: Group,
        identities: Mapping[int, Identity],
        snapshot: Callable[[], RankSnapshot],
    ) -> None:
        self._error, self._group, self._identities, self._snapshot = (
            error,
            group,
            identities,
            snapshot,
        )

    def report(self, rpc: StoreRpc | None, key: str) -> Report:
        """Takes under three seconds, whatever has become of the peers and the store.

        Ranks that pass the same `key`, and miss the same ranks, get the same report.
        """
        cause = "The group's store does not answer"
        if rpc is not None and not rpc.is_lost and self._error.missing_ranks:
            with suppress(RuntimeError, Overdue):
                if shared := within(_STORE_SECONDS, lambda: self._share(rpc, key)):
                    return Report(*json.loads(shared))
                cause = "The rank that began the group's report has not finished it"
        alone = self._write(None)
        if rpc is None or not self._error.missing_ranks:
            return alone
        text = f"{alone.text}\n{cause}, so this is what one rank knows."
        return alone._replace(text=text, all_alive=False)

    def _share(self, rpc: StoreRpc, key: str) -> str:
        def is_gone(rank: int) -> bool:
            return self._condition_of(rank).is_gone

        def write() -> str:
            return json.dumps(self._write(rpc.collect_snapshots(_ANSWER_SECONDS, is_gone)))

        key = f"{key}/{sum(1 << rank for rank in self._error.missing_ranks):x}"
        return rpc.share_report(key, write, _REPORT_SECONDS)

    def _write(self, answers: dict[int, RankSnapshot] | None) -> Report:
        """If the peers could not be asked, the dumps of those on this host stand in for answers."""
        ours, error = self._snapshot(), self._error
        infos = {ours.identity.rank: RankInfo(Condition.RESPONSIVE, ours)}
        for rank in set(self._identities) - set(infos):
            if answers is not None and rank in answers:
                infos[rank] = RankInfo(Condition.RESPONSIVE, answers[rank])
                continue
            condition, dumped = self._condition_of(rank), self._dump_of(rank)
            if answers is None and condition is Condition.UNRESPONSIVE and dumped is not None:
                condition = Condition.RESPONSIVE
            infos[rank] = RankInfo(condition, dumped)
        if not error.missing_ranks and ours.wait is not None:  # Then only dead ranks can be blamed.
            known = [r for r in ours.wait.awaited if r in infos and infos[r].condition.is_gone]
            infos = {rank: infos[rank] for rank in (ours.identity.rank, *known)}
            ours.wait = ours.wait._replace(awaited=known)
        if ours.wait is not None and ours.wait.site.operation == RECOVERY:
            # Ranks that have not reached recover() still show the old failure. Ignore it.
            for _, theirs in infos.values():
                if (
                    theirs
                    and theirs.failure
                    and not (theirs.wait and theirs.wait.site[0] == RECOVERY)
                ):
                    theirs.wait, theirs.failure = None, ""
                    theirs.entries = [
                        entry._replace(state=State.RAISED) for entry in theirs.entries
                    ]
        headline = "" if error.missing_ranks and self._identities else str(error)
        written = report.write(self._group, self._identities, infos, headline)
        if written is None and ours.entries and ours.wait is None:  # It failed without waiting.
            last = ours.entries[-1]
            ours.wait = Wait(last.site, last.number, error.missing_ranks, 0)
            written = report.write(self._group, self._identities, infos, str(error))
        named = [
            f"{self._identities[rank]}." for rank in error.missing_ranks if rank in self._identities
        ]
        plain = "\n".join([str(error), f"The group is {self._group}.", *named])
        return written or Report(plain, error.missing_ranks, bool(error.missing_ranks))

    def _condition_of(self, rank: int) -> Condition:
        return processes.condition_of(self._identities[rank])

    def _dump_of(self, rank: int) -> RankSnapshot | None:
        identity = self._identities[rank]
        if identity.dump is not None and processes.is_neighbour(identity):
            with suppress(dump_reader.UnreadableDump):
                return dump_reader.read(Path(identity.dump)).snapshot
        return None
