"""Each folder imports only what docs/contributing.md lets it, and no imports form a cycle.

Every import statement counts: relative ones, and those in functions or under TYPE_CHECKING.
"""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("deep_ep_fast", "reference", "conformance", "bench", "examples", "tests")
IMPORT_PATH = (".", "reference", "conformance", "tests/support", "examples")

FAST, CLI, REFERENCE = "deep_ep_fast/", "deep_ep_fast/cli/", "reference/deep_ep_reference/"
SPEC, COMPAT = f"{REFERENCE}spec/", f"{REFERENCE}compat.py"

# Paths are given by their beginnings. A file may import what the first row that matches it lists.
MAY_IMPORT = {
    SPEC: (SPEC,),
    REFERENCE: (REFERENCE,),
    "conformance/": ("conformance/", REFERENCE),
    CLI: (FAST, REFERENCE, "conformance/"),
    FAST: (FAST, REFERENCE),
    "examples/": (f"{FAST}__init__.py",),
    "bench/": ("bench/", FAST, REFERENCE),
    "tests/": ("",),
}
ONLY_IMPORTED_BY = {
    SPEC: (SPEC, "conformance/", "tests/"),
    COMPAT: (f"{REFERENCE}__init__.py",),
    CLI: (CLI, f"{FAST}__main__.py", "bench/", "tests/"),
}


def import_graph(root):
    """Maps each Python file to the project's files that it imports. Paths start at `root`."""
    return {
        str(path.relative_to(root)): {str(one.relative_to(root)) for one in imports_of(path, root)}
        for folder in FOLDERS
        for path in sorted(root.glob(f"{folder}/**/*.py"))
    }


def imports_of(path, root):
    is_script = not path.with_name("__init__.py").exists()  # Then it sees the files beside it.
    search = [path.parent] * is_script + [root / folder for folder in IMPORT_PATH]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = ".".join(filter(None, [module, alias.name])).split(".")
                files = files_along(parts, [path.parents[level - 1]] if level else search, level)
                # The packages on the way are run too, but the importer's own have begun already.
                yield from (file for file in files[:-1] if file.parent not in path.parents)
                yield from files[-1:]


def files_along(parts, folders, is_relative):
    """The packages and the module in a dotted name, whose last part may be a mere attribute."""
    for folder in folders:
        names = [folder.joinpath(*parts[:n]) for n in range(not is_relative, len(parts) + 1)]
        endings = ("/__init__.py", ".py", ".pyi")
        candidates = (Path(f"{name}{ending}") for name in names for ending in endings)
        if files := [file for file in candidates if file.is_file()]:
            return files
    return []


def forbidden_imports(graph):
    def is_allowed(importer, imported):
        allowed = next(paths for start, paths in MAY_IMPORT.items() if importer.startswith(start))
        limits = [paths for start, paths in ONLY_IMPORTED_BY.items() if imported.startswith(start)]
        return imported.startswith(allowed) and all(map(importer.startswith, limits))

    return [(file, one) for file in graph for one in graph[file] if not is_allowed(file, one)]


def a_cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]  # Each file imports the next.
    return []


@pytest.fixture(scope="module")
def graph():
    return import_graph(ROOT)


def test_imports_keep_to_the_layers(graph):
    assert f"{FAST}api/buffer.py" in graph[f"{FAST}__init__.py"]
    assert not forbidden_imports(graph)


def test_imports_form_no_cycle(graph):
    cycle = a_cycle_in(graph)
    assert not cycle, " imports ".join(cycle)


def planted(root, importer, source):
    """The graph of a small tree in which a.py imports b.py, and `importer` holds `source`."""
    packages = (FAST, CLI, REFERENCE, SPEC, "conformance/deep_ep_conformance/")
    files = dict.fromkeys([COMPAT, f"{FAST}b.py", *(f"{one}__init__.py" for one in packages)], "")
    files |= {f"{FAST}__init__.py": "from .a import A", f"{FAST}a.py": "from . import b"}
    for name, text in (files | {importer: source}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return import_graph(root)


@pytest.mark.parametrize(
    ("importer", "source"),
    [
        (f"{FAST}b.py", "from .cli import app"),
        (f"{FAST}b.py", "import deep_ep_conformance.pool"),
        (f"{CLI}app.py", "from deep_ep_reference import spec"),
        (f"{REFERENCE}backend.py", "from .spec import dispatch"),
        (f"{REFERENCE}backend.py", "from . import compat"),
        (f"{REFERENCE}backend.py", "def late():\n  import deep_ep_fast"),
        (f"{SPEC}combine.py", "from .. import EPError"),
        ("tests/test_old.py", "from deep_ep_reference.compat import Ledger"),
        ("examples/model.py", "from deep_ep_fast.b import B"),
    ],
)
def test_a_forbidden_import_is_found(tmp_path, importer, source):
    assert {file for file, _ in forbidden_imports(planted(tmp_path, importer, source))} == {
        importer
    }


@pytest.mark.parametrize(
    "source",
    [
        "from . import a",
        "from . import A",  # Through the package's __init__.
        "import deep_ep_fast.a",
        "if TYPE_CHECKING:\n  from .a import A",
        "def late():\n  from .a import A",
    ],
)
def test_a_cycle_is_found(tmp_path, source):
    assert not a_cycle_in(planted(tmp_path, f"{FAST}b.py", ""))
    assert {f"{FAST}a.py", f"{FAST}b.py"} <= set(
        a_cycle_in(planted(tmp_path, f"{FAST}b.py", source))
    )


def test_the_native_code_needs_no_torch_or_cuda_headers():
    for path in filter(Path.is_file, ROOT.glob("csrc/**/*")):
        included = re.findall(r'#include [<"](.*)[>"]', path.read_text())
        barred = ("torch", "ATen", "c10", *(["cuda"] if "host" in path.parts else []))
        assert not [name for name in included if name.startswith(barred)], path
