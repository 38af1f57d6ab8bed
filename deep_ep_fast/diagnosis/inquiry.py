"""Turns a wait that ran out into one report, the same on all ranks."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from deep_ep_reference import PeerTimeout
from deep_ep_reference.waiting import Overdue, within

from . import dumps, processes, report
from .blame import Witness
from .mailbox import Mailbox
from .processes import Condition
from .records import RECOVERY, Group, Identity, State, Testimony, Wait
from .report import Report

_ANSWER_SECONDS = 1.5
_REPORT_SECONDS = 2.2
_STORE_SECONDS = 2.7
_GONE = (Condition.DEAD, Condition.STOPPED)


class Inquiry:
    def __init__(
        self,
        error: PeerTimeout,
        group: Group,
        roster: Mapping[int, Identity],
        testify: Callable[[], Testimony],
    ) -> None:
        self._error, self._group, self._roster, self._testify = error, group, roster, testify

    def hold(self, mailbox: Mailbox | None, incident: str) -> Report:
        """Takes under three seconds, whatever has become of the peers and the store."""
        if mailbox is not None and not mailbox.is_lost and self._error.missing_ranks:
            with suppress(RuntimeError, Overdue):
                if shared := within(_STORE_SECONDS, lambda: self._share(mailbox, incident)):
                    return Report(*json.loads(shared))
        alone = self._write(None)
        if mailbox is None or not self._error.missing_ranks:
            return alone
        apology = "The group's store does not answer, so this is what one rank knows."
        return alone._replace(text=f"{alone.text}\n{apology}", all_alive=False)

    def _share(self, mailbox: Mailbox, incident: str) -> str:
        store = mailbox.connect()

        def is_hopeless(rank: int) -> bool:
            return self._condition_of(rank) in _GONE

        def write() -> str:
            return json.dumps(self._write(mailbox.inquire(store, _ANSWER_SECONDS, is_hopeless)))

        incident = f"{incident}/{sum(1 << rank for rank in self._error.missing_ranks):x}"
        return mailbox.agree_on(store, incident, write, _REPORT_SECONDS)

    def _write(self, answers: dict[int, Testimony] | None) -> Report:
        """Without answers, the dumps of live neighbours stand in for them."""
        ours, error = self._testify(), self._error
        witnesses = {ours.identity.rank: Witness(Condition.ANSWERS, ours)}
        for rank in set(self._roster) - set(witnesses):
            if answers is not None and rank in answers:
                witnesses[rank] = Witness(Condition.ANSWERS, answers[rank])
                continue
            condition, dumped = self._condition_of(rank), self._dump_of(rank)
            if answers is None and condition is Condition.MUTE and dumped is not None:
                condition = Condition.ANSWERS
            witnesses[rank] = Witness(condition, dumped)
        if not error.missing_ranks and ours.wait is not None:  # Nobody could say who is missing.
            known = [
                rank
                for rank in ours.wait.awaited
                if rank in witnesses and witnesses[rank].condition in _GONE
            ]
            witnesses = {rank: witnesses[rank] for rank in (ours.identity.rank, *known)}
            ours.wait = ours.wait._replace(awaited=known)
        if ours.wait is not None and ours.wait.site.operation == RECOVERY:
            for _, told in witnesses.values():  # The failure that led here is no longer the point.
                if told and told.failure and not (told.wait and told.wait.site[0] == RECOVERY):
                    told.wait, told.failure = None, ""
                    told.entries = [entry._replace(state=State.RAISED) for entry in told.entries]
        headline = "" if error.missing_ranks and self._roster else str(error)
        written = report.write(self._group, self._roster, witnesses, headline)
        if written is None and ours.entries and ours.wait is None:  # It failed without waiting.
            last = ours.entries[-1]
            ours.wait = Wait(last.site, last.number, error.missing_ranks, 0)
            written = report.write(self._group, self._roster, witnesses, str(error))
        named = [f"{self._roster[rank]}." for rank in error.missing_ranks if rank in self._roster]
        plain = "\n".join([str(error), f"The group is {self._group}.", *named])
        return written or Report(plain, error.missing_ranks, bool(error.missing_ranks))

    def _condition_of(self, rank: int) -> Condition:
        return processes.condition_of(self._roster[rank])

    def _dump_of(self, rank: int) -> Testimony | None:
        member = self._roster[rank]
        if member.dump is not None and processes.is_neighbour(member):
            with suppress(dumps.UnreadableDump):
                return dumps.read(Path(member.dump)).testimony
        return None
