"""The commands and their options."""

import os
from pathlib import Path
from typing import Annotated

import typer

from deep_ep_reference import EPError

from .. import alias
from ..diagnosis import dumps, offline
from . import demo, launchers, ranks
from .doctor import examination

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Mixture-of-experts dispatch and combine: fast, exact, and it never hangs."""


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_with_alias(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command in which `import deep_ep` gives this library, in its child processes too."""
    try:
        os.execvpe(command[0], command, alias.with_alias(os.environ))
    except OSError as error:
        typer.echo(f"Cannot run {command[0]}: {error.strerror}.", err=True)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None


@app.command("alias-path")
def print_alias_path() -> None:
    """Print the folder that makes `import deep_ep` give this library, if it leads PYTHONPATH."""
    typer.echo(alias.FOLDER)


@app.command("demo")
def run_demo(
    num_ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks",
            min=1,
            max=demo.NUM_EXPERTS,
            show_default=False,
            help="Rank processes to start. Default: one a GPU, 8 on a single GPU, 4 without one. "
            "Under torchrun or srun, its ranks are used.",
        ),
    ] = None,
) -> None:
    """Send a real model's tokens through dispatch, small experts and combine, and check them."""
    try:
        ranks.run(demo.main, num_ranks)
    except EPError as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None


@app.command("doctor")
def run_doctor(
    num_ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks",
            min=1,
            show_default=False,
            help="Rank processes to start. Default: one a GPU, and at least 2. "
            "Under torchrun or srun, its ranks are used.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds that a wait may last.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Test the GPUs, the compiler and every pair of ranks. Exits with 1 if a check fails."""
    diagnosis, launch = examination.examine(num_ranks, timeout), launchers.find()
    if launch is None or launch.rank == 0 or diagnosis.num_ranks == 0:
        typer.echo(diagnosis.as_json() if as_json else diagnosis.as_text())
        # A launcher kills all ranks once one has failed, so only one that has printed may fail.
        raise typer.Exit(int(diagnosis.has_failed))


@app.command("explain")
def run_explain(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            show_default=False,
            help="Searched with its subfolders. Default: where this user's jobs leave their dumps.",
        ),
    ] = None,
) -> None:
    """Say which rank held a job up, from the dumps that its ranks have left."""
    folder = folder or dumps.folder()
    texts = offline.explain(folder)
    if not texts:
        typer.echo(
            f"There are no dumps in {folder}. A job that ends cleanly leaves none. Others leave "
            "theirs on each host, or in DEEP_EP_FAST_DUMP_DIR if that is set.",
            err=True,
        )
        raise typer.Exit(1)
    typer.echo("\n\n".join(texts))
