"""The kernels compile for every supported GPU, and the cache can be trusted. Needs no GPU."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from deep_ep_fast import BackendUnavailable
from deep_ep_fast.cli.app import app
from deep_ep_fast.cuda import compiler
from support import logged, raises_promptly


def compile_one(architecture, _variant=None):
    return compiler.cubin_for(architecture, "throughput")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEEP_EP_FAST_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A header in place of the kernels, which is quick to compile."""
    folder = tmp_path / "a folder" / "csrc"
    (folder / "kernels").mkdir(parents=True)
    (folder / "kernels" / "throughput.cu").write_text('#include "../protocol.h"\n')
    (folder / "protocol.h").write_text('extern "C" __global__ void first() {}\n')
    monkeypatch.setattr(compiler, "source_folder", lambda: folder)
    return folder / "protocol.h"


# test_machine_code.py has sm_90. Only low-latency mode's FP8 sets sm_89 apart from sm_80, and
# sm_100 compiles the same source as sm_120.
PROGRAMS = {80: compiler.PROGRAMS, 89: ["decode"], 100: ["local"], 120: compiler.PROGRAMS}

# Unoptimized code compiles much faster, and still shows what an architecture lacks. It gets a
# process of its own, because the flag also changes the code of NVRTC's later compilations.
COMPILE_UNOPTIMIZED = """
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from deep_ep_fast.cuda import compiler

folder, architecture, *programs = sys.argv[1:]
compiler._FLAGS += ("--Ofast-compile=max",)
with ThreadPoolExecutor() as threads:
    cubins = threads.map(partial(compiler.cubin_for, int(architecture)), programs)
for program, cubin in zip(programs, cubins):
    Path(folder, program).write_bytes(cubin)
"""


@pytest.mark.busy
@pytest.mark.parametrize("architecture", PROGRAMS)
def test_every_kernel_compiles(architecture, tmp_path):  # DeepEP#87
    arguments = [tmp_path, str(architecture), *PROGRAMS[architecture]]
    subprocess.run([sys.executable, "-c", COMPILE_UNOPTIMIZED, *arguments], check=True)
    for program in PROGRAMS[architecture]:
        cubin = (tmp_path / program).read_bytes()
        assert cubin.startswith(b"\x7fELF")
        assert f"sm_{architecture}".encode() in cubin
        assert b"__cuda_syscall" not in cubin
        for name in compiler.ONE_NODE.kernels(program):
            assert f".text.deep_ep_{name}\0".encode() in cubin


def test_precompile_fills_the_cache_that_start_up_reads(source, cache, monkeypatch):
    monkeypatch.setattr(compiler, "cubins_for", compile_one)
    assert CliRunner().invoke(app, ["precompile", "SM_90", "8.0"]).exit_code == 0
    monkeypatch.delattr(compiler, "_compile")
    assert compile_one(90) != compile_one(80)
    assert CliRunner().invoke(app, ["precompile", "hopper"]).exit_code == 2
    monkeypatch.setenv("DEEP_EP_FAST_CACHE_DIR", str(source))  # A file.
    assert "Cannot precompile" in CliRunner().invoke(app, ["precompile", "90"]).output


def test_an_unsupported_gpu_is_named():  # DeepEP#87
    with raises_promptly(BackendUnavailable, "sm_75", 'backend="reference"'):
        compile_one(75)
    with raises_promptly(BackendUnavailable, "sm_990", "newer"):
        compile_one(990)


def test_a_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with raises_promptly(BackendUnavailable, "CuPy", "[cu13]"):
        compile_one(90)


def test_a_compile_error_comes_with_its_log(source):
    source.write_text("nonsense\n")
    with raises_promptly(BackendUnavailable, "do not compile", "protocol.h"):
        compile_one(90)


def test_the_cache_is_keyed_by_sources_and_architecture(source, cache, monkeypatch):
    first = compile_one(90)
    assert compile_one(80) != first
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "_compile")
        assert compile_one(90) == first
    source.write_text('extern "C" __global__ void second() {}\n')
    assert b"second" in compile_one(90)
    assert len(list(cache.iterdir())) == 3


def test_many_ranks_may_fill_the_cache_at_once(source, cache):
    with ThreadPoolExecutor(32) as ranks:
        assert len(set(ranks.map(compile_one, [90] * 32))) == 1
    assert len(list(cache.iterdir())) == 1


def test_a_damaged_entry_is_compiled_again(source, cache):
    whole = compile_one(90)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compile_one(90) == whole


def test_an_unwritable_cache_costs_only_a_warning(source, cache):
    shutil.copy(source, cache)  # A file where the folder should be.
    with logged() as messages:
        assert b"first" in compile_one(90)
    assert "DEEP_EP_FAST_CACHE_DIR" in messages[0]
