"""What a fork's author uses of the suite: its own shape, a subset, a budget, logs and messages."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

import deep_ep_fast
from deep_ep_conformance.results import first_difference
from deep_ep_conformance.suite import running
from deep_ep_conformance.suite.cells import DIRECTED, PROFILES, PROMISES, all_cells
from deep_ep_conformance.suite.survey import Survey, look_around
from deep_ep_fast.cli.app import app
from deep_ep_fast.cli.conformance import parse_shape

pytestmark = pytest.mark.busy

MANUAL = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()
# It has one class, cannot be divided into nodes, and prints. With WIDEST it drops columns.
FORK = """
import os
import deep_ep_fast

class Buffer:
    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        os.write(1, b"a word from native code\\n")
        self._buffer = deep_ep_fast.Buffer(group, num_nvl_bytes, num_rdma_bytes)
        self.capture, self.backend = self._buffer.capture, self._buffer.backend

    def get_dispatch_layout(self, *arguments, **options):
        return self._buffer.get_dispatch_layout(*arguments, **options)

    def dispatch(self, *arguments, **options):
        return self._buffer.dispatch(*arguments, **options)

    def combine(self, *arguments, **options):
        results = self._buffer.combine(*arguments, **options)
        results[0][:, int(os.environ.get("WIDEST", 65536)) :] = 0
        return results
"""


@pytest.fixture
def fork(tmp_path, monkeypatch):
    (tmp_path / "deep_ep.py").write_text(FORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path


def command(options):
    variables = {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "300"}
    with mock.patch.object(torch.cuda, "device_count", return_value=0):
        return CliRunner().invoke(app, shlex.split(options), env=variables, catch_exceptions=False)


def test_the_manuals_line_for_ci_passes_a_fork_with_one_mode(fork, capfd):
    (line,) = re.findall(r"run: deep-ep-fast (.*)", MANUAL)
    run = command(f"{line} --ranks 2")
    assert run.exit_code == 0, run.output
    cells = {
        f"{one.get('classname')}, {one.get('name')}": one.find("skipped")
        for one in ElementTree.parse(fork / "conformance.xml").iter("testcase")
    }
    ran = [name for name, skipped in cells.items() if skipped is None]
    assert len(ran) == 6 and all(re.match("deepep, throughput.*one node", name) for name in ran)
    for missing in ("Buffer.low_latency_dispatch", "ElasticBuffer.dispatch", "EPBuffer.dispatch"):
        assert f"the module has no {missing}\n" in run.stdout
    assert "a word from native code" in (fork / "ranks.log").read_text()
    assert "a word" not in run.output + "".join(capfd.readouterr())
    assert f"The ranks' output is in {fork / 'ranks.log'}" in run.stderr


def test_the_manuals_pytest_lines_fail_a_faulty_fork(fork, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    (fork / "test_conformance.py").write_text(code)
    monkeypatch.setenv("WIDEST", "100")
    monkeypatch.setenv("TMPDIR", str(fork))
    run = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True)
    assert run.returncode == 1 and "columns 100..2047" in run.stdout, run.stdout[-4000:]


def test_a_fault_is_found_at_the_users_shape(fork, monkeypatch):
    monkeypatch.setenv("WIDEST", "8192")
    monkeypatch.setattr(tempfile, "tempdir", str(fork))
    run = command("conformance --module deep_ep --ranks 2 --shape 9,8200,3,6")
    assert run.exit_code == 1
    assert re.findall("FAILED: (.*)", run.stdout) == [
        "your shape, throughput, 9 x 8200, top-3 of 6, one node"
    ]
    assert "columns 8192..8199" in run.stdout
    (log,) = fork.glob("deep-ep-conformance-*.log")
    assert str(log) in run.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--shape 512x7168", "is not four numbers"),
        ("--shape 0,7168,8,256", "tokens must be a whole number from 1 to 1048576, not '0'"),
        ("--shape 512,7k,8,256", "hidden must be a whole number"),
        ("--shape 512,7168,65,256", "top-k must be a whole number from 1 to 64"),
        ("--shape 512,7168,8,4", "top-8 needs more than 4 experts"),
        ("--shape 512,7168,8,255", "255 experts cannot be divided among 4 ranks"),
        ("--shape 1048576,65536,64,256", "GiB of memory"),
        ("--shape 8,128,2,8 --mode mixed", "mixed has no cases of one shape"),
        ("--log .", "cannot be written"),
        ("--junit .", "is a directory"),
        ("--junit /dev/null/report.xml", "--junit /dev/null/report.xml: "),
        ("--case-seconds inf", "86400"),
    ],
)
def test_a_bad_option_is_named(options, said):
    run = command(f"conformance {options}")
    assert run.exit_code == 2 and said in " ".join(run.output.replace("│", "").split())


def test_an_error_that_all_ranks_share_is_shown_once():
    run = command("conformance --module no_such_module --ranks 2")
    assert run.output.count("No module named") == 1 and "--- processes [0, 1]" in run.output


def pool_that_surveys(module):
    with mock.patch.dict(sys.modules, fork=module):
        return SimpleNamespace(
            size=2, device="cpu", run=mock.Mock(return_value=[look_around(None, "fork")] * 2)
        )


def test_what_one_class_lacks_costs_only_its_own_cells():
    class Buffer(deep_ep_fast.Buffer):
        low_latency_dispatch_fp4 = None

    class EPBuffer(deep_ep_fast.EPBuffer):
        def __init__(self, group): ...

    module = SimpleNamespace(Buffer=Buffer, EPBuffer=EPBuffer)
    survey = Survey.of(pool_that_surveys(module), "fork")
    reasons = {(c.promise, c.mode, c.topology): survey.why_not(c) for c in all_cells()}
    assert reasons["deepep", "low latency", "several nodes"] is None
    assert reasons["errors", "throughput", "several nodes"] is None
    assert reasons["deepep", "ep", "one node"] is None
    assert "takes no node_id" in reasons["deepep", "ep", "several nodes"]
    assert "takes no timeout" in reasons["errors", "ep", "one node"]
    assert "no Config" in reasons["any shape", "throughput", "one node"]
    assert "no Buffer.low_latency_dispatch_fp4" in reasons["any shape", "low latency", "one node"]


def run_on_a_clock(cells, seconds):
    """A throughput case takes 10 s, and any other 0.1 s. Returns the outcomes, cases and time."""
    clock, checked = SimpleNamespace(now=0.0), []

    def check_case(_pool, _target, case, _timeout):
        clock.now += 10 if case.steps[0].mode == "throughput" else 0.1
        checked.append(case.to_json())
        return {"fast"}

    options = running.Options("fork", PROFILES["quick"], PROMISES, seconds=seconds)
    time = SimpleNamespace(monotonic=lambda: clock.now)
    with mock.patch.multiple(running, check_case=check_case, time=time):
        outcomes = list(running.run_cells(pool_that_surveys(deep_ep_fast), options, cells))
    return {one.cell: one for one in outcomes}, sorted(checked), clock.now


@pytest.mark.parametrize("kind", ["BF16", DIRECTED])
def test_a_case_is_dropped_only_once_the_budget_is_spent(kind):
    slow, *others = [cell for cell in all_cells() if cell.kind == kind]
    cells = [slow, *[cell for cell in others if cell.mode == "low latency"][:2]]
    unlimited, all_cases, needed = run_on_a_clock(cells, float("inf"))

    outcomes, cases, _ = run_on_a_clock(cells, needed + 1)  # A third of it is too little for one.
    assert cases == all_cases and not any(one.dropped for one in outcomes.values())

    outcomes, _, spent = run_on_a_clock(cells, needed - 25)
    assert spent >= needed - 25
    assert (outcomes[slow].passed, outcomes[slow].dropped) == (unlimited[slow].passed - 2, 2)


def test_an_error_of_the_suite_itself_fails_its_cell():
    errors = [{"fast"}, IndexError("planted"), *[{"fast"}] * 20]
    options = running.Options("fork", PROFILES["quick"], PROMISES)
    with mock.patch.object(running, "check_case", side_effect=errors):
        (outcome,) = running.run_cells(pool_that_surveys(deep_ep_fast), options, all_cells()[:1])
    assert outcome.passed == 1 and "IndexError: planted" in outcome.failures[0].text


@pytest.mark.parametrize("num_ranks", [3, 16])
def test_the_users_shape_runs_on_all_ranks_of_the_host(num_ranks):
    survey = Survey.of(pool_that_surveys(deep_ep_fast), "fork")._replace(hosts=["a"] * num_ranks)
    cells = [cell for cell in all_cells(parse_shape("8,128,2,48")) if cell.shape]
    groups = [survey.topologies(cell) for cell in cells if cell.topology == "one node"]
    assert groups and all(one == [[0] * num_ranks] for one in groups)


def from_bits(bits, dtype):
    return torch.tensor(bits, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("got", "wanted", "said"),
    [
        (torch.tensor([1, 1.5]).bfloat16(), torch.ones(2).bfloat16(), "at [1]: 1.5, not 1.0"),
        (torch.tensor([-0.0]), torch.tensor([0.0]), ": -0.0, not 0.0"),
        (torch.tensor([-1]), torch.tensor([3]), ": -1, not 3"),
        (torch.zeros(3, 4), torch.ones(3, 4).triu(2), "3 of 12 elements (rows 0..1, columns 2..3)"),
        (*from_bits([[0x7E], [0x38]], torch.float8_e4m3fn), ": 448.0, not 1.0"),
        (*from_bits([[0x7F], [0xFF]], torch.float8_e4m3fn), "nan (bits 0x7f), not nan (bits 0xff)"),
        (*from_bits([[0xF1], [0x02]], torch.float4_e2m1fn_x2), ": (0.5, -6.0), not (1.0, 0.0)"),
    ],
)
def test_a_difference_shows_values(got, wanted, said):
    assert said in first_difference([{"recv_x": got}], [{"recv_x": wanted}])
