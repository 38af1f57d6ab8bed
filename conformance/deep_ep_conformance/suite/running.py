"""Runs the cells of the matrix, and shares the time budget among them."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hypothesis.errors import Flaky

from ..buffers import OWN_BACKEND, Target
from ..cases import Case
from ..pool import RankFailure, RankPool, Stall
from ..properties import Mismatch, check_case, explore, replay_command
from ..strategies import cases
from . import mistakes
from .cells import DIRECTED, ERRORS, OWN_SHAPE, Cell, Profile
from .directed import directed_recipes
from .large import large_recipes
from .recipes import build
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
    dropped: int = 0  # The cases for which the budget has left no time.

    @property
    def num_run(self) -> int:
        return self.passed + len(self.failures)


class _StopSearch(BaseException):
    """Ends generating or shrinking. Hypothesis does not catch it, as it is no `Exception`."""


def run_cells(pool: RankPool, options: Options, cells: Sequence[Cell]) -> Iterator[Outcome]:
    """Yields each cell's outcome once it is final.

    The cells get equal shares of the time that is left. Those that need more go on in a later
    round, so a case is dropped only once the whole budget is spent.

    Raises `RankFailure` if the module cannot be imported.
    """
    end, survey = time.monotonic() + options.seconds, Survey.of(pool, options.module)
    outcomes = [Outcome(cell, skipped=_why_not(cell, options, survey)) for cell in cells]
    waiting = outcomes
    while waiting:
        unfinished = []
        for number, outcome in enumerate(waiting):
            start = time.monotonic()
            if outcome.skipped is None and start < end:
                share = (end - start) / sum(one.skipped is None for one in waiting[number:])
                if len(set(survey.hosts)) > 1 and any(OWN_BACKEND in o.backends for o in outcomes):
                    pool.close()  # Cells differ in their groups, and NVSHMEM keeps its first.
                of_mode = [one.backends for one in outcomes if one.cell.mode == outcome.cell.mode]
                _Turn(pool, options, survey, outcome, start + share, set().union(*of_mode)).run()
                outcome.seconds += time.monotonic() - start
            elif outcome.skipped is None and not outcome.num_run:
                outcome.skipped = "the time budget was spent"
            if options.requires_fast and "reference" in outcome.backends:
                outcome.failures.append(
                    Failure("The module ran its reference, and not its fast path.")
                )
                outcome.dropped = 0
            if outcome.dropped and time.monotonic() < end:
                unfinished.append(outcome)
            else:
                yield outcome
        waiting = unfinished


def written_cases(cell: Cell, profile: Profile, nodes: list[int]) -> dict[str, Case]:
    """The cases of a directed or a large cell, by name."""
    if cell.kind == DIRECTED:
        recipes = directed_recipes(cell)
    else:
        recipes = large_recipes(cell, profile, len(nodes))
    return {name: build(calls, cell, nodes) for name, calls in recipes.items()}


def _why_not(cell: Cell, options: Options, survey: Survey) -> str | None:
    if cell.promise not in (*options.promises, OWN_SHAPE):
        return "that promise was not asked for"
    return survey.why_not(cell)


class _Turn:
    """Runs a cell's cases until a deadline, starting after those that earlier turns have run.

    It shrinks a generated case with a wrong result or an error, but skips a hang or a crash.
    """

    def __init__(
        self,
        pool: RankPool,
        options: Options,
        survey: Survey,
        outcome: Outcome,
        deadline: float,
        backends_of_mode: set[str],
    ) -> None:
        self._pool, self._options, self._outcome, self._deadline = pool, options, outcome, deadline
        self._topologies = survey.topologies(outcome.cell)
        has_timeout = survey.takes(outcome.cell, "timeout")
        timeout = {"timeout": options.case_seconds / 2} if has_timeout else {}
        self._target = Target(options.module, pool.device, options=timeout)
        # The oracle takes all ranks' results into one process, which large cases should be spared.
        self._known_backends = set() if outcome.cell.is_generated else backends_of_mode
        self._num_earlier, self._num_seen = outcome.num_run, 0
        self._num_cases = options.profile.cases_per_cell
        self._smallest: Failure | None = None

    def run(self) -> None:
        self._outcome.dropped = 0
        with suppress(_StopSearch, Mismatch, RankFailure, Flaky):
            if self._outcome.cell.promise == ERRORS:
                self._run_mistakes()
            elif self._outcome.cell.is_generated:
                self._run_generated()
            else:
                self._run_written()
        if self._smallest is not None:
            self._outcome.failures.append(self._smallest)

    def _run_mistakes(self) -> None:
        outcome, nodes = self._outcome, self._topologies[0]
        for mistake in mistakes.MISTAKES:
            arguments = self._target, nodes, outcome.cell.mode, mistake
            try:
                replies = self._pool.run(
                    mistakes.make_mistake,
                    *arguments,
                    num_ranks=len(nodes),
                    timeout=self._options.case_seconds,
                )
                problems = [f"on rank {r}, {text}" for r, (text, _) in enumerate(replies) if text]
                outcome.backends.update(*(backends for _, backends in replies))
            except RankFailure as failure:
                problems = [str(failure)]
            outcome.failures += [Failure(f"After {mistake}, {one}.") for one in problems[:1]]
            outcome.passed += not problems

    def _run_generated(self) -> None:
        cell, profile = self._outcome.cell, self._options.profile
        sizes = self._pool.size, profile.max_tokens, profile.max_elements
        drawn = cases(*sizes, False, cell.mode, self._topologies)
        narrowed = drawn.map(lambda case: cell.narrow(case, profile))
        # Each cell has a seed of its own, so that they do not all draw the same cases.
        seed = f"{self._options.seed} {cell.labels}"
        explore(narrowed, self._check, self._num_cases, seed, shrinks=True)

    def _run_written(self) -> None:
        nodes = max(self._topologies, key=len)
        named = written_cases(self._outcome.cell, self._options.profile, nodes)
        self._num_cases = len(named)
        for name, case in named.items():
            self._check(case, f'In the case "{name}": ')

    def _check(self, case: Case, heading: str = "") -> None:
        outcome = self._outcome
        self._num_seen += 1
        if self._num_seen <= self._num_earlier:
            return
        if len(outcome.failures) == _MOST_STALLS:
            raise _StopSearch
        if self._num_seen > self._num_earlier + 1 and time.monotonic() > self._deadline:
            outcome.dropped = 0 if self._smallest else self._num_cases - outcome.num_run
            raise _StopSearch
        # The reference cannot judge itself, and the first case shows what the module runs.
        backends = outcome.backends | self._known_backends
        needs_oracle = not backends or "reference" in backends
        target = replace(self._target, judge="oracle" if needs_oracle else "reference")
        try:
            outcome.backends |= check_case(self._pool, target, case, self._options.case_seconds)
        except Stall as stall:
            outcome.failures.append(Failure(f"{heading}{stall}", replay_command(target, case)))
        except (Mismatch, RankFailure) as error:
            outcome.backends |= getattr(error, "backends", set())
            self._record(Failure(f"{heading}{error}", replay_command(target, case)))
            raise
        except Exception:  # The suite's own. Hypothesis would try again, and could then drop it.
            text = f"{heading}The suite itself has failed:\n{traceback.format_exc()}"
            outcome.failures.append(Failure(text, replay_command(target, case)))
            raise _StopSearch from None
        else:
            outcome.passed += self._smallest is None

    def _record(self, failure: Failure) -> None:
        if self._smallest is None:
            shrunk_by = time.monotonic() + self._options.profile.shrink_seconds
            self._deadline = min(self._deadline, shrunk_by)
        self._smallest = failure  # Hypothesis tries only smaller cases from here on.
