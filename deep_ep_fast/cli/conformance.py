"""Starts the conformance suite's ranks, and prints its progress and its matrix."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from deep_ep_conformance import RankPool
from deep_ep_conformance.cluster import launched_pool
from deep_ep_conformance.pool import START_SECONDS, Seat
from deep_ep_conformance.suite.cells import MODES, OWN_SHAPE, PROMISES, TOPOLOGIES, Cell
from deep_ep_conformance.suite.large import host_bytes_per_rank
from deep_ep_conformance.suite.running import Options, Outcome, run_cells
from deep_ep_conformance.suite.shapes import Shape

from . import launchers, mps

_PROMISES = (*PROMISES, OWN_SHAPE)


def parse_shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--shape") from None


def check_shape_fits(shape: Shape, cells: Sequence[Cell], num_ranks: int) -> None:
    if not (modes := {cell.mode for cell in cells if cell.shape}):
        raise typer.BadParameter("the mode mixed has no cases of one shape.", param_hint="--shape")
    if shape.num_experts % num_ranks:
        problem = f"{shape.num_experts} experts cannot be divided among {num_ranks} ranks."
        raise typer.BadParameter(problem, param_hint="--shape")
    needed = max(host_bytes_per_rank(shape, mode, num_ranks) for mode in modes)
    if launchers.find() is None:  # How many of a launcher's ranks this host has is not known here.
        needed *= num_ranks
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        problem = (
            f"checking it takes about {needed / 2**30:,.0f} GiB of memory, and this host has "
            f"{present / 2**30:,.0f} GiB. Use fewer tokens or ranks."
        )
        raise typer.BadParameter(problem, param_hint="--shape")


@contextmanager
def ranks_log(path: Path | None) -> Iterator[Path]:
    """The file for the ranks' output. A temporary one is kept only if they write to it."""
    try:
        if path is None:
            descriptor, name = tempfile.mkstemp(".log", "deep-ep-conformance-")
            os.close(descriptor)
        log = (path or Path(name)).absolute()
        log.parent.mkdir(parents=True, exist_ok=True)
        log.open("ab").close()
    except OSError as error:
        raise typer.BadParameter(f"it cannot be written: {error}", param_hint="--log") from None
    try:
        yield log
    finally:
        if log.is_file() and log.stat().st_size:
            typer.echo(f"The ranks' output is in {log}", err=True)
        elif path is None:
            log.unlink(missing_ok=True)


@contextmanager
def open_pool(
    num_ranks: int | None, default: int, module: str | None = None, log: Path | None = None
) -> Iterator[RankPool | None]:
    """Under a launcher, only rank 0 gets the pool. The others serve its jobs, and then get None.

    If `module` is given, they refuse jobs that name another module.
    """
    num_gpus = torch.cuda.device_count()
    device = "cuda" if num_gpus else "cpu"
    if (launch := launchers.find()) is None:
        size = num_ranks or (num_gpus if num_gpus > 1 else default)
        sharing = mps.private_daemon() if 0 < num_gpus < size else nullcontext()
        with sharing, RankPool(size, device, log=log) as pool:
            yield pool
        return
    store, host = launchers.meet(launch, num_ranks, timedelta(seconds=START_SECONDS))
    seat = Seat(launch.rank, launch.size, launch.local_rank, host, 0, device, "gloo", {}, log)
    with launched_pool(store, seat, module) as launched:
        yield launched


def run(pool: RankPool, options: Options, cells: Sequence[Cell], fails_fast: bool) -> list[Outcome]:
    typer.echo(f"{options.module} on {pool.size} ranks ({pool.device}), seed {options.seed}")
    outcomes = []
    for number, outcome in enumerate(run_cells(pool, options, cells), 1):
        outcomes.append(outcome)
        if outcome.skipped is None:
            name = f"[{number}/{len(cells)}] {', '.join(outcome.cell.labels)}"
            typer.echo(f"{name}: {_status(outcome)}, {outcome.seconds:.1f} s", err=True)
        # If --require fast has failed because only the reference runs, all cells would fail so.
        is_in_vain = options.requires_fast and all(o.backends <= {"reference"} for o in outcomes)
        if outcome.failures and (fails_fast or (is_in_vain and outcome.backends)):
            break
    return outcomes


def summarize(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        for failure in outcome.failures:
            typer.echo(f"\nFAILED: {', '.join(outcome.cell.labels)}\n{failure}")

    reasons = list(dict.fromkeys(outcome.skipped for outcome in outcomes if outcome.skipped))
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for outcome in sorted(outcomes, key=_place_in_matrix):
        entry = _status(outcome)
        if outcome.skipped:
            entry = f"skipped ({1 + reasons.index(outcome.skipped)})"
        promise, mode, *kind, topology = outcome.cell.labels
        rows.setdefault((promise, mode, ", ".join(kind)), {})[topology] = entry
    table = Table("promise", "mode", "cases", *TOPOLOGIES, box=box.MARKDOWN)
    for labels, entries in rows.items():
        table.add_row(*labels, *(entries.get(topology, "") for topology in TOPOLOGIES))
    Console(width=120).print(table)
    for number, reason in enumerate(reasons, 1):
        typer.echo(f"({number}) {reason}")

    for promise in _PROMISES:
        ran = [o for o in outcomes if o.cell.promise == promise and o.skipped is None]
        if ran:
            passed, failed = sum(o.passed for o in ran), sum(len(o.failures) for o in ran)
            typer.echo(f"{promise}: {passed} cases passed, {failed} failed")
    if dropped := sum(outcome.dropped for outcome in outcomes):
        typer.echo(f"The time budget was spent, and {dropped} cases of these cells were dropped.")
    backends = Counter(backend for outcome in outcomes for backend in outcome.backends)
    named = ", ".join(f"{backend} in {count} cells" for backend, count in backends.items())
    typer.echo(f"Backend: {named or 'none ran'}.")
    if "reference" in backends:
        typer.echo("The reference was judged by an oracle. Pass --require fast to demand kernels.")


def _status(outcome: Outcome) -> str:
    dropped = f", {outcome.dropped} dropped" if outcome.dropped else ""
    return "FAILED" if outcome.failures else f"{outcome.passed} passed{dropped}"


def _place_in_matrix(outcome: Outcome) -> tuple[int, int, bool, tuple[str, ...]]:
    """With a time budget, cells end in any order."""
    cell = outcome.cell
    return _PROMISES.index(cell.promise), MODES.index(cell.mode), not cell.is_generated, cell.labels
