"""`deep-ep-fast conformance`, on sound modules and on ones with a planted fault."""

import os
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

from deep_ep_conformance import RankPool
from deep_ep_conformance.suite.cells import PROFILES, PROMISES, all_cells
from deep_ep_conformance.suite.running import Options, run_cells
from deep_ep_fast.cli.app import app
from listening import Listeners
from support import TORCHRUN

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
FAULTS = {  # A label of the cells that catch each, and what the report says.
    "two rows swapped": ("throughput", "recv_x differs"),
    "a wrong scale": ("FP8", "recv_scales differs"),
    "a dropped bias": ("throughput", "combined_x differs"),
    "a stale flag": ("throughput", "recv_x differs"),
    "global ids": ("throughput", "recv_topk_idx differs"),
    "counts not aligned": ("throughput", "num_recv_tokens_per_expert_list is"),
    "flushed denormals": ("throughput", "combined_x differs"),
    "a changed input": ("throughput", "an input was modified"),
    "a swallowed error": ("errors", "no error was raised"),
    "rounded scales": ("low latency", "recv_scales differs"),
    "weights in BF16": ("low latency", "combined_x differs"),
    "a stale hook": ("mixed", "recv_count differs"),
    "row-major scales": ("elastic", "the scales' strides is"),
    "ends for sums": ("elastic", "psum_num_recv_tokens_per_expert differs"),
}


def outcomes_of(fault, label, promises=PROMISES, mark=""):
    options = Options("planted", PROFILES["quick"]._replace(shrink_seconds=0), promises)
    with RankPool(2, environment=ON_CPU | {"PLANTED": fault, "PLANTED_MARK": str(mark)}) as pool:
        yield from run_cells(pool, options, [cell for cell in all_cells() if label in cell.labels])


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | ON_CPU | variables,
        cwd=Path(__file__).parents[1] / "support",
        capture_output=True,
        text=True,
    )


def command(options, *more, **variables):
    """In this process, which has already imported torch."""
    arguments = ["conformance", "--ranks", "2", *options.split(), *map(str, more)]
    with mock.patch.object(torch.cuda, "device_count", return_value=0):
        return CliRunner().invoke(app, arguments, env=ON_CPU | variables, catch_exceptions=False)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_quick_profile_catches_a_planted_fault(fault):
    label, said = FAULTS[fault]
    caught = next(outcome for outcome in outcomes_of(fault, label) if outcome.failures)
    assert said in caught.failures[0].text


def test_another_row_order_keeps_deepeps_promises_and_breaks_ours():
    outcomes = outcomes_of("another row order", "low latency", PROMISES[:2])
    results = {(one.cell.promise, bool(one.failures)) for one in outcomes if not one.skipped}
    assert results == {("deepep", False), ("row order", True)}


def test_a_crash_costs_one_case(tmp_path):
    outcomes = outcomes_of("a crash", "throughput", mark=tmp_path / "mark")
    first, second = next(outcomes), next(outcomes)
    assert (first.passed, len(first.failures), second.passed, second.failures) == (7, 1, 8, [])
    assert "It died" in first.failures[0].text


def test_under_a_launcher_a_hang_costs_one_case(tmp_path):
    options = "--module planted --mode throughput --case-seconds 8 --fail-fast"
    launched = (*TORCHRUN, "--nproc-per-node=2", "-m", "deep_ep_fast", "conformance")
    with Listeners(but_not="torch.distributed.run") as listeners:
        run = run_python(
            *launched, *options.split(), PLANTED="a hang", PLANTED_MARK=str(tmp_path / "mark")
        )
    assert listeners.addresses == {"127.0.0.1"}
    assert run.returncode == 1, run.stderr
    assert "did not finish" in run.stdout and "deepep: 7 cases passed, 1 failed" in run.stdout


def test_launched_ranks_are_told_which_module_they_may_load():
    with mock.patch("deep_ep_fast.cli.conformance.open_pool", return_value=nullcontext()) as opened:
        assert command("--module planted").exit_code == 0
    assert opened.call_args.args[2] == "planted"


def test_a_failure_is_shrunk_and_reported_with_its_replay(tmp_path):
    junit = tmp_path / "out" / "junit.xml"
    run = command("--module planted --fail-fast --seed 3 --junit", junit, PLANTED="reversed sums")
    assert run.exit_code == 1 and "FAILED: deepep, throughput, BF16, top-1, one node" in run.stdout
    (failure,) = ElementTree.parse(junit).iter("failure")
    assert failure.text in run.stdout

    _, *replay = shlex.split(failure.text.partition("Replay with: ")[2])
    assert replay[-1].count('"operation"') == 2
    again = run_python(*replay, PLANTED="reversed sums")
    assert again.returncode == 1 and "combined_x differs" in again.stderr


def test_a_sound_module_passes_and_what_was_skipped_is_explained(tmp_path):
    run = command("--mode Low-Latency --promises deepep --seconds 60 --junit", tmp_path / "out.xml")
    assert run.exit_code == 0, run.output
    for said in ("Backend: reference", "skipped (1)", "(1) that promise was not asked for"):
        assert said in run.stdout
    (suite,) = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["26", "0", "14"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--require fast", "ran its reference, and not its fast path"),
        ("--module no_such_module", "No module named 'no_such_module'"),
        ("--module json", "the module has no Buffer.dispatch"),
        ("--seconds 0", "the time budget was spent"),
    ],
)
def test_a_run_that_shows_nothing_fails(options, said):
    run = command(options)
    assert run.exit_code == 1 and said in run.output


@pytest.mark.gpu
def test_the_quick_profile_passes_on_the_fast_path():
    run = subprocess.run(
        [sys.executable, "-m", "deep_ep_fast", "conformance", "--require", "fast"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout[-4000:]
