"""The manual's examples run, and its links lead somewhere."""

import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_conformance import RankPool
from support import TORCHRUN

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [
    pytest.param(page.name, code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


def run_in_the_pools_group(rank, script):
    with mock.patch.object(dist, "init_process_group"):
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(("page", "code"), EXAMPLES)
def test_an_example_runs(page, code, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(code)
    if "init_process_group" in code and page != "README.md":  # Quicker than torchrun.
        with RankPool(2) as pool:
            pool.run(run_in_the_pools_group, script)
        return
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if "init_process_group" in code else []
    run = subprocess.run(
        [sys.executable, *launcher, script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert run.returncode == 0, run.stderr[-4000:]


def test_the_table_of_memory_and_messages_is_current():
    table = subprocess.check_output([sys.executable, ROOT / "bench" / "nodes.py"], text=True)
    assert table.count("\n") > 2 and table in (ROOT / "docs" / "nodes.md").read_text()


def test_the_reference_has_every_public_name_and_method(tmp_path):
    options = ["-d", "google", "-t", ROOT / "docs" / "reference", "-o", tmp_path]
    subprocess.run([sys.executable, "-m", "pdoc", "deep_ep_fast", *options], check=True)
    shown = set(re.findall(r'id="([\w.]+)"', (tmp_path / "deep_ep_fast.html").read_text()))
    methods = {
        f"{name}.{method}"
        for name in ep.__all__
        if inspect.isclass(cls := getattr(ep, name))
        for method, function in inspect.getmembers(cls, inspect.isfunction)
        if not method.startswith("_") and function.__module__.startswith("deep_ep")
    }
    assert "Buffer.low_latency_dispatch" in methods
    assert {*ep.__all__, *methods} - shown == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
