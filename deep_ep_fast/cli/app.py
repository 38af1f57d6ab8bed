"""The commands and their options."""

import importlib.util
import math
import os
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from deep_ep_reference import EPError

from .. import alias, settings
from ..cuda import compiler
from ..cuda._native import MAX_PEERS
from ..diagnosis import dumps, offline
from ..rdma.nvshmem import build
from . import demo, launchers, ranks, rehearsal
from .doctor import examination

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _ranks_option(default: str, most: int | None = None) -> Any:
    text = (
        f"Rank processes to start. Default: {default}. Under torchrun or srun, its ranks are used."
    )
    return typer.Option("--ranks", min=1, max=most, show_default=False, help=text)


@app.callback()
def main() -> None:
    """Mixture-of-experts dispatch and combine: fast, exact, and it never hangs."""


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_with_alias(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command in which `import deep_ep` gives this library, in its child processes too."""
    # The first entry of PYTHONPATH beats installed packages, and children inherit it.
    path = os.pathsep.join(filter(None, [str(alias.FOLDER), os.environ.get("PYTHONPATH")]))
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126  # As a shell's.
        _fail(f"Cannot run {command[0]}: {error.strerror}.", status)


@app.command("alias-path")
def print_alias_path() -> None:
    """Print the folder that makes `import deep_ep` give this library, if it leads PYTHONPATH."""
    typer.echo(alias.FOLDER)


@app.command("demo")
def run_demo(
    num_ranks: Annotated[
        int | None, _ranks_option("one a GPU, 8 on a single GPU, 4 without one", demo.NUM_EXPERTS)
    ] = None,
) -> None:
    """Send a real model's tokens through dispatch, small experts and combine, and check them."""
    try:
        ranks.run(demo.main, num_ranks)
    except EPError as error:
        _fail(f"{type(error).__name__}: {error}")


@app.command("rehearse")
def run_rehearsal(
    timeout: Annotated[float, typer.Option(min=0.5, help="Seconds that a wait may last.")] = 2,
) -> None:
    """Show a timeout report and a fallback to the reference, on three CPU ranks."""
    try:
        ranks.run(partial(rehearsal.main, timeout), None, default=3)
    except EPError as error:
        _fail(f"{type(error).__name__}: {error}")


@app.command("doctor")
def run_doctor(
    num_ranks: Annotated[int | None, _ranks_option("one a GPU, and at least 2")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds that a wait may last.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Test the GPUs, the compiler and every pair of ranks. Exits with 1 if a check fails."""
    diagnosis, launch = examination.examine(num_ranks, timeout), launchers.find()
    if launch is None or launch.rank == 0 or diagnosis.num_ranks == 0:
        typer.echo(diagnosis.as_json() if as_json else diagnosis.as_text())
        # A launcher kills all ranks once one has failed, so only one that has printed may fail.
        raise typer.Exit(int(diagnosis.has_failed))


@app.command("conformance")
def run_conformance(
    module: Annotated[str, typer.Option(help="Any module with DeepEP's API.")] = "deep_ep_fast",
    profile: Annotated[str, typer.Option(metavar="quick|full")] = "quick",
    promises: Annotated[
        str | None,
        typer.Option(
            metavar="deepep|all",
            show_default=False,
            help="deepep: only what DeepEP promises. all: also row order, any shape and errors. "
            "Default: all for deep_ep_fast, else deepep.",
        ),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(help="Test only one: throughput, low-latency, elastic, ep, hybrid or mixed."),
    ] = None,
    require: Annotated[
        str | None, typer.Option(metavar="fast", help="Fail if the module runs its reference.")
    ] = None,
    seed: int = 0,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="A time budget, which the cells share.")
    ] = None,
    case_seconds: Annotated[
        float, typer.Option(min=1, max=86400, help="When a case counts as hung.")
    ] = 120,
    num_ranks: Annotated[
        int | None, _ranks_option("one a GPU, else 4 for quick and 8 for full")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(dir_okay=False, writable=True, help="Write JUnit XML here.")
    ] = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at a failed cell.")] = False,
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="TOKENS,HIDDEN,TOPK,EXPERTS",
            help="Also test your model's sizes, such as 512,7168,8,256. Tokens are per rank.",
        ),
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option(help="Append the ranks' output to this file. Default: a temporary one."),
    ] = None,
) -> None:
    """Compare a module with the reference, bit for bit. Exits with 1 if it differs."""
    if importlib.util.find_spec("hypothesis") is None:
        _fail("This command needs hypothesis. Install this package with its extra [conformance].")
    from deep_ep_conformance import RankFailure
    from deep_ep_conformance.suite import cells, running
    from deep_ep_conformance.suite.junit import write_junit

    from . import conformance

    promises = promises or ("all" if module == "deep_ep_fast" else "deepep")
    only_deepep = _choice("--promises", promises, ("deepep", "all")) == "deepep"
    options = running.Options(
        module,
        cells.PROFILES[_choice("--profile", profile, cells.PROFILES)],
        cells.PROMISES[:1] if only_deepep else cells.PROMISES,
        seed,
        math.inf if seconds is None else seconds,
        case_seconds,
        requires_fast=require is not None and _choice("--require", require, ["fast"]) == "fast",
    )
    modes = cells.MODES if mode is None else [_choice("--mode", mode, cells.MODES)]
    own_shape = None if shape is None else conformance.parse_shape(shape)
    chosen = [cell for cell in cells.all_cells(own_shape) if cell.mode in modes]
    try:
        if junit is not None:  # Now, and not once all cases have run.
            junit.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=junit.parent).close()
    except OSError as error:
        raise typer.BadParameter(f"--junit {junit}: {error.strerror}.") from None
    try:
        with (
            conformance.ranks_log(log) as log_file,
            conformance.open_pool(num_ranks, options.profile.num_ranks, module, log_file) as pool,
        ):
            if pool is None:
                return
            if own_shape is not None:
                conformance.check_shape_fits(own_shape, chosen, pool.size)
            outcomes = conformance.run(pool, options, chosen, fail_fast)
    except (RankFailure, EPError) as error:
        _fail(f"The suite cannot start on {module}:\n{error}")
    conformance.summarize(outcomes)
    if junit is not None:
        write_junit(outcomes, module, seed, junit)
    if any(outcome.failures for outcome in outcomes) or not any(o.passed for o in outcomes):
        raise typer.Exit(1)


@app.command("precompile")
def run_precompile(
    architectures: Annotated[
        list[str], typer.Argument(metavar="ARCHITECTURE...", help="Such as sm_90, 90 or 9.0.")
    ],
    nodes: Annotated[
        bool, typer.Option("--nodes", help="Also the kernels for groups that span nodes.")
    ] = False,
    num_ranks: Annotated[
        int, typer.Option("--ranks", min=2, max=512, help="The size of the groups, if above 32.")
    ] = 32,
    pcie: Annotated[
        bool,
        typer.Option("--pcie", help="Also the kernels for GPUs without atomics on each other."),
    ] = False,
) -> None:
    """Fill the kernel cache, which needs no GPU. The same kernels serve all shapes."""
    numbers = [name.lower().removeprefix("sm_").replace(".", "") for name in architectures]
    if not all(number.isdecimal() for number in numbers):
        given = " ".join(architectures)
        raise typer.BadParameter(f"an architecture is such as sm_90, not {given}.")
    one_node = compiler.Variant.one_node(min(num_ranks, MAX_PEERS))
    try:
        # The compiler only warns of a cache that it cannot write. Here that is an error.
        (folder := settings.cache_dir()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for number in map(int, numbers):
            compiler.cubins_for(number, one_node)
            if nodes:
                build.cubins_for(number, num_ranks)
            if pcie:
                compiler.cubins_for(number, one_node._replace(peer_atomics=False))
            typer.echo(f"sm_{number}: in {folder}")
    except (EPError, OSError) as error:
        _fail(f"Cannot precompile: {error}")


@app.command("explain")
def run_explain(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PATH]",
            show_default=False,
            help="A folder, which is searched with its subfolders, or one dump. "
            "Default: where this user's jobs leave their dumps.",
        ),
    ] = None,
) -> None:
    """Say which rank held a job up, from the dumps that its ranks have left."""
    folder = folder or dumps.folder()
    texts = offline.explain(folder)
    if not texts:
        _fail(
            f"There are no dumps in {folder}. A job that ends cleanly leaves none. Others leave "
            "theirs on each host, or in DEEP_EP_FAST_DUMP_DIR if that is set."
        )
    typer.echo("\n\n".join(texts))


def _choice(option: str, given: str, choices: Collection[str]) -> str:
    choice = given.strip().lower().replace("-", " ").replace("_", " ")
    if choice not in choices:
        raise typer.BadParameter(f"{option} must be one of {', '.join(choices)}, not {given!r}.")
    return choice


def _fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)
