"""Runs the cells of the matrix, one after another."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hypothesis.errors import Flaky

from ..buffers import Target
from ..cases import Case
from ..pool import RankFailure, RankPool, Stall
from ..properties import Mismatch, check_case, explore, replay_command
from ..strategies import cases
from . import mistakes
from .cells import ERRORS, Cell, Profile
from .survey import Survey

_MOST_STALLS = 2  # A cell is left after so many hangs or crashes, since each costs a timeout.


class Options(NamedTuple):
    module: str
    profile: Profile
    promises: Sequence[str]
    seed: int = 0
    seconds: float = float("inf")  # For the whole run.
    case_seconds: float = 60
    requires_fast: bool = False


class Failure(NamedTuple):
    text: str
    replay: str | None = None

    def __str__(self) -> str:
        return self.text if self.replay is None else f"{self.text}\nReplay with: {self.replay}"


@dataclass
class Outcome:
    cell: Cell
    passed: int = 0
    failures: list[Failure] = field(default_factory=list)
    backends: set[str] = field(default_factory=set)
    skipped: str | None = None  # The reason.
    seconds: float = 0


class _StopSearch(BaseException):
    """Ends generating or shrinking. Hypothesis does not catch it, as it is no `Exception`."""


def run_cells(pool: RankPool, options: Options, cells: Sequence[Cell]) -> Iterator[Outcome]:
    """Raises `RankFailure` if the module cannot be imported."""
    end, survey = time.monotonic() + options.seconds, Survey.of(pool, options.module)
    timeout = {"timeout": options.case_seconds / 2} if "timeout" in survey.keywords else {}
    target = Target(options.module, pool.device, options=timeout)
    reasons = [
        survey.why_not(cell)
        if cell.promise in options.promises
        else "that promise was not asked for"
        for cell in cells
    ]
    for number, cell in enumerate(cells):
        start, outcome = time.monotonic(), Outcome(cell, skipped=reasons[number])
        if outcome.skipped is None and start >= end:
            outcome.skipped = "the time budget was spent"
        elif outcome.skipped is None and cell.promise == ERRORS:
            _run_mistakes(pool, target, options, survey.topologies(cell)[0], outcome)
        elif outcome.skipped is None:
            share = (end - start) / reasons[number:].count(None)
            _Search(pool, target, options, outcome, start + share).run(survey.topologies(cell))
        if options.requires_fast and "reference" in outcome.backends:
            outcome.failures.append(Failure("The module ran its reference, and not its fast path."))
        outcome.seconds = time.monotonic() - start
        yield outcome


def _run_mistakes(
    pool: RankPool, target: Target, options: Options, nodes: list[int], outcome: Outcome
) -> None:
    for mistake in mistakes.MISTAKES:
        arguments = target, nodes, outcome.cell.mode, mistake
        try:
            replies = pool.run(
                mistakes.make_mistake,
                *arguments,
                num_ranks=len(nodes),
                timeout=options.case_seconds,
            )
            problems = [f"on rank {rank}, {text}" for rank, (text, _) in enumerate(replies) if text]
            outcome.backends.update(*(backends for _, backends in replies))
        except RankFailure as failure:
            problems = [str(failure)]
        outcome.failures += [Failure(f"After {mistake}, {problem}.") for problem in problems[:1]]
        outcome.passed += not problems


class _Search:
    """Runs one cell's cases. It shrinks a wrong result or an error, but skips a hang or a crash."""

    def __init__(
        self, pool: RankPool, target: Target, options: Options, outcome: Outcome, deadline: float
    ) -> None:
        self._pool, self._target, self._options = pool, target, options
        self._outcome, self._deadline = outcome, deadline
        self._smallest: Failure | None = None

    def run(self, topologies: list[list[int]]) -> None:
        cell, profile = self._outcome.cell, self._options.profile
        drawn = cases(
            self._pool.size, profile.max_tokens, profile.max_elements, False, cell.mode, topologies
        )
        narrowed = drawn.map(lambda case: cell.narrow(case, profile))
        # Each cell has a seed of its own, so that they do not all draw the same cases.
        seed = f"{self._options.seed} {cell.labels}"
        with suppress(_StopSearch, Mismatch, RankFailure, Flaky):
            explore(narrowed, self._check, profile.cases_per_cell, seed, shrinks=True)
        if self._smallest is not None:
            self._outcome.failures.append(self._smallest)

    def _check(self, case: Case) -> None:
        outcome = self._outcome
        has_begun = outcome.passed or outcome.failures or self._smallest
        if (has_begun and time.monotonic() > self._deadline) or len(
            outcome.failures
        ) == _MOST_STALLS:
            raise _StopSearch
        # The reference cannot judge itself, and the first case shows what the module runs.
        needs_oracle = not outcome.backends or "reference" in outcome.backends
        target = replace(self._target, judge="oracle" if needs_oracle else "reference")
        try:
            outcome.backends |= check_case(self._pool, target, case, self._options.case_seconds)
        except Stall as stall:
            outcome.failures.append(Failure(str(stall), replay_command(target, case)))
        except (Mismatch, RankFailure) as error:
            outcome.backends |= getattr(error, "backends", set())
            self._record(Failure(str(error), replay_command(target, case)))
            raise
        else:
            outcome.passed += self._smallest is None

    def _record(self, failure: Failure) -> None:
        if self._smallest is None:
            shrunk_by = time.monotonic() + self._options.profile.shrink_seconds
            self._deadline = min(self._deadline, shrunk_by)
        self._smallest = failure  # Hypothesis tries only smaller cases from here on.
