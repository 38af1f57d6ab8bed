"""Each folder imports only what docs/contributing.md lets it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OURS = ("deep_ep_fast", "deep_ep_reference", "deep_ep_conformance")


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ("reference/**/*.py", ""),
        ("conformance/**/*.py", r"deep_ep_reference.*"),
        ("deep_ep_fast/*.py", r"deep_ep_reference.*"),
        ("deep_ep_fast/[!c]*/**/*.py", r"deep_ep_reference.*|deep_ep_fast"),  # The alias does.
        ("deep_ep_fast/cuda/**/*.py", r"deep_ep_reference.*"),
        ("deep_ep_fast/cli/**/*.py", r"deep_ep_(reference|conformance).*"),
        ("examples/*.py", r"deep_ep_fast"),
        # The ranks' launcher, and the formulas that nodes.py prints.
        ("bench/*.py", r"deep_ep_fast(\.cli|\.fabric\.geometry)?|deep_ep_reference"),
    ],
)
def test_python_imports_point_one_way(files, allowed):
    paths = list(ROOT.glob(files))
    wrong = [
        f"{path} imports {name}"
        for path in paths
        for name in imports_in(path)
        if name.startswith(OURS) and not re.fullmatch(allowed, name)
    ]
    assert paths and not wrong


def test_the_native_code_needs_no_torch_or_cuda_headers():
    for path in filter(Path.is_file, ROOT.glob("csrc/**/*")):
        included = re.findall(r'#include [<"](.*)[>"]', path.read_text())
        barred = ("torch", "ATen", "c10", *(["cuda"] if "host" in path.parts else []))
        assert not [name for name in included if name.startswith(barred)], path
