"""`deep-ep-fast demo`, as users run it."""

import os
import subprocess
import sys

import pytest

from listening import Listeners
from support import TORCHRUN

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def demo(*options, launcher=(), **environment):
    command = [sys.executable, *launcher, "-m", "deep_ep_fast", "demo", *options]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )


def test_on_a_number_of_ranks_that_does_not_divide_the_experts():
    with Listeners() as listeners:
        # The interface is for jobs on several hosts.
        run = demo("--ranks", "3", GLOO_SOCKET_IFNAME="nowhere0", **NO_GPU)
    assert listeners.addresses == {"127.0.0.1"}
    assert run.returncode == 0, run.stderr
    assert "Backend: reference, with 3 ranks on the CPU" in run.stdout
    assert "OK: every token is within" in run.stdout


def test_under_torchrun():
    run = demo(launcher=[*TORCHRUN, "--nproc-per-node=2"], GLOO_SOCKET_IFNAME="lo", **NO_GPU)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("with 2 ranks") == run.stdout.count("OK:") == 1


def test_an_error_is_one_line():
    run = demo("--ranks", "2", DEEP_EP_FAST_BACKEND="fast", **NO_GPU)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("BackendUnavailable: The fast path cannot start")
    assert "Traceback" not in run.stderr


@pytest.mark.gpu
def test_on_the_fast_path(shared_gpu):
    run = demo("--ranks", "8", DEEP_EP_FAST_BACKEND="fast")
    assert run.returncode == 0, run.stderr
    assert "Backend: fast, with 8 ranks" in run.stdout
    assert "equals the reference, bit for bit" in run.stdout
