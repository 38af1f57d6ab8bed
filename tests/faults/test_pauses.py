"""A rank that was itself paused, as by SIGSTOP or a debugger, blames nobody else for it."""

import os
import signal
import subprocess

import torch.distributed as dist

from faults import from_all
from support import Batch, logged, new_buffer, on_ranks, times_out

TIMEOUT, PAUSE = 0.8, 2.6  # Longer than the timeout and the store's grace together.


def pause_soon(pids):
    pids = " ".join(map(str, pids))
    stop, go_on = (f"kill -{int(how)} {pids}" for how in (signal.SIGSTOP, signal.SIGCONT))
    return subprocess.Popen(["sh", "-c", f"sleep 0.35; {stop}; sleep {PAUSE}; {go_on}"])


@on_ranks(2)
def test_a_job_that_is_paused_as_a_whole_goes_on(cpu):
    buffer, batch = new_buffer(cpu, timeout=TIMEOUT, startup_timeout=30), Batch(cpu)
    pids = from_all(cpu, os.getpid())
    if cpu.index == 1:
        pause_soon(pids).wait()
    with logged() as messages:
        batch.round_trip(buffer)
    assert all("was itself paused" in message for message in messages), messages


@on_ranks(2)
def test_a_paused_rank_that_then_times_out_names_its_pause_and_not_the_store(cpu):
    buffer, batch = new_buffer(cpu, timeout=TIMEOUT, startup_timeout=30), Batch(cpu)
    pids = from_all(cpu, os.getpid())
    if cpu.index == 1:
        pause_soon(pids[:1]).wait()
    else:
        with times_out("never made the call", "Rank 0 was itself paused for 3 s") as caught:
            batch.round_trip(buffer)
        assert caught.value.missing_ranks == [1] and "group's store" not in str(caught.value)
    dist.barrier(cpu.group)
