"""`import deep_ep` gives this library, also where another package of that name is installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from decoding import Decoding
from deep_ep_fast import ArgumentError
from deep_ep_fast.cli.app import app
from support import new_buffer, on_ranks, raises_promptly

COMMAND = [sys.executable, "-m", "deep_ep_fast"]
IS_OURS = """
import importlib.util, deep_ep, deep_ep_fast
from deep_ep.utils import EventHandle, EventOverlap
assert importlib.util.find_spec("deep_ep") is not None
assert (EventHandle, EventOverlap) == (deep_ep_fast.EventHandle, deep_ep_fast.EventOverlap)
for name in ("Buffer", "Config", "ElasticBuffer", "EPHandle", "EventOverlap", "topk_idx_t"):
    assert getattr(deep_ep, name) is getattr(deep_ep_fast, name)
import deep_ep.buffers.legacy, deep_ep_cpp, hybrid_ep_cpp
from deep_ep.buffer import Buffer
from deep_ep.buffers.elastic import ElasticBuffer
from deep_ep.buffers.ep import EPBuffer, EPHandle
from deep_ep.hybrid_ep_buffer import HybridEPBuffer, indices_to_map
from deep_ep.utils.event import EventOverlap
for value in (Buffer, ElasticBuffer, EPBuffer, HybridEPBuffer, indices_to_map, EventOverlap):
    assert value is getattr(deep_ep, value.__name__) is getattr(deep_ep_fast, value.__name__)
assert deep_ep.buffers.legacy.Buffer is Buffer and importlib.util.find_spec("deep_ep.buffer")
assert deep_ep_cpp.EventHandle is deep_ep._C.EventHandle is EventHandle
assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
assert deep_ep.__version__ == "2.5.0" != deep_ep_fast.__version__
print("ours")
"""


@pytest.fixture
def run(tmp_path):
    """With a fork on the path."""
    (tmp_path / "fork" / "deep_ep").mkdir(parents=True)
    (tmp_path / "fork" / "deep_ep" / "__init__.py").write_text("IS_FORK = True")

    def run_command(*command, first=()):
        path = [*first, str(tmp_path / "fork"), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run_command


def test_a_command_and_its_children_get_the_alias(run):
    parent = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]]); sys.exit(7)"
    ended = run(*COMMAND, "run", "--", sys.executable, "-c", parent, "-c", IS_OURS)
    assert (ended.returncode, ended.stdout) == (7, "ours\n"), ended.stderr


def test_a_command_that_does_not_exist_is_named():
    ended = CliRunner().invoke(app, ["run", "no-such-program", "--help"])
    assert ended.exit_code == 127 and "Cannot run no-such-program" in ended.output


def test_the_folder_for_an_image_holds_nothing_else(run):
    folder = CliRunner().invoke(app, ["alias-path"]).stdout.strip()
    modules = {entry.stem for entry in Path(folder).iterdir()} - {"__pycache__"}
    assert modules == {"deep_ep", "deep_ep_cpp", "hybrid_ep_cpp"}
    assert run(sys.executable, "-c", IS_OURS, first=[folder]).stdout == "ours\n"


def test_it_can_be_installed_in_a_process_until_the_fork_is_imported(run):
    install = "import deep_ep_fast; deep_ep_fast.install_alias(); deep_ep_fast.install_alias()"
    forget = "import sys; del sys.modules['deep_ep']; import deep_ep; assert deep_ep.IS_FORK"
    late = run(sys.executable, "-c", f"{install}{IS_OURS}{forget}; {install}")
    assert late.stdout == "ours\n"
    assert "EPError: deep_ep has already been imported, from" in late.stderr


@on_ranks(2)
def test_the_arguments_of_forks_are_refused_by_name(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    for _ in range(2):  # A repeated call takes a shortcut.
        rows, _, handle, _, _ = batch.send(buffer)
        batch.collect(buffer, rows, handle)
    with raises_promptly(ArgumentError, "'use_int8'", "forks"):
        batch.send(buffer, use_int8=True)
    with raises_promptly(ArgumentError, "'use_int8', 'bits'", "forks"):
        batch.collect(buffer, rows, handle, use_int8=True, bits=None)
