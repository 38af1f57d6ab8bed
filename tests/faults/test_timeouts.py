"""Every wait ends: also in start-up, on Ctrl-C, behind a stuck GPU and beside NCCL."""

import gc
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep_conformance import RankPool
from deep_ep_fast import PeerTimeout
from deep_ep_fast.cuda import _native
from deep_ep_fast.cuda.arena import Arena
from support import (
    SHORT,
    Batch,
    assert_same,
    impatient_buffer,
    logged,
    new_buffer,
    on_ranks,
    raises_promptly,
    times_out,
)


@on_ranks(2)
def test_a_late_rank_is_awaited_up_to_the_timeout(rank):  # sglang#23185
    patient, batch = new_buffer(rank, timeout=10), Batch(rank)
    time.sleep(3 * rank.index)
    batch.round_trip(patient)

    buffer = impatient_buffer(rank)
    routing = batch.routing(buffer)
    time.sleep(3 * rank.index)
    with times_out("dispatch", "rank 0 waited 1 s for rank 1") as caught:
        buffer.dispatch(**routing)
    assert caught.value.missing_ranks == [1]

    patient.recover()
    batch.round_trip(patient)


@on_ranks(3)
def test_a_rank_that_builds_no_buffer_is_named(rank):
    if rank.index != 1:
        with times_out(
            "Buffer()", "for rank 1", f"global rank {dist.get_global_rank(rank.group, 1)}"
        ) as caught:
            new_buffer(rank, timeout=SHORT)
        assert caught.value.missing_ranks == [1]


@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_other_threads_run_meanwhile(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    routing = batch.routing(buffer)
    if rank.index == 0:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises_promptly(KeyboardInterrupt):
            buffer.dispatch(**routing)
        signal.signal(signal.SIGINT, previous)
        with raises_promptly(PeerTimeout, "rank 0 was interrupted"):
            buffer.check()
    dist.barrier(rank.group)
    if rank.index == 1:
        with raises_promptly(PeerTimeout, "rank 0 was interrupted"):
            buffer.dispatch(**routing)
    buffer.recover()
    dist.barrier(rank.group)  # No transfer was left half made.
    batch.round_trip(buffer)


@on_ranks(2)
def test_a_rank_interrupted_between_kernels_tells_its_peers(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu)
    routing = batch.routing(buffer)
    if gpu.index == 1:
        interrupt = mock.patch.object(Arena, "allocate", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            buffer.dispatch(**routing)
    else:
        with raises_promptly(PeerTimeout, "rank 1 was interrupted"):
            buffer.dispatch(**routing)
            buffer.check()
    buffer.recover()
    batch.round_trip(buffer)


@on_ranks(2)
def test_a_failure_is_logged_without_a_further_call(gpu):
    buffer, batch = impatient_buffer(gpu), Batch(gpu)
    rows, *_, handle, _ = batch.dispatch(new_buffer(gpu))
    if gpu.index == 0:
        with logged() as messages:
            combined = buffer.combine(rows, handle)[0]
            assert combined.isnan().all()
            deadline = time.monotonic() + 5
            while not messages and time.monotonic() < deadline:
                time.sleep(0.01)
        assert len(messages) == 1 and "PeerTimeout: combine" in messages[0]
    dist.barrier(gpu.group)


@on_ranks(1)
def test_a_gpu_stuck_in_earlier_work_is_reported(gpu):
    buffer, batch = impatient_buffer(gpu), Batch(gpu)
    batch.round_trip(buffer)
    routing = batch.routing(buffer)
    gc.collect()  # Freeing an earlier test's group would wait for the GPU, inside the driver.
    _native.await_background_releases(10)
    torch.cuda._sleep(8_000_000_000)  # Cycles: four seconds or more.
    with times_out("its own GPU"):
        buffer.dispatch(**routing)
    new_buffer(gpu).recover()
    batch.round_trip(buffer)


def dispatch_beside_an_all_reduce(rank):
    buffer, batch = new_buffer(rank), Batch(rank, tokens=512)
    weights, side = torch.ones(1 << 24, device=rank.device), torch.cuda.Stream()
    dist.all_reduce(weights, group=rank.group)
    rows, *_, handle, _ = batch.dispatch(buffer)

    def reduce():
        with torch.cuda.stream(side):
            return dist.all_reduce(weights, group=rank.group, async_op=True)

    def combine():
        return buffer.combine(rows, handle, async_finish=True)

    for _ in range(3):  # Also warms up, since loading a kernel can wait for a running one.
        combine()[2].current_stream_wait()
    torch.cuda.synchronize()
    if rank.index == 0:
        work, (combined, _, event) = reduce(), combine()
    else:
        (combined, _, event), work = combine(), reduce()
    work.wait()
    event.current_stream_wait()
    buffer.check()
    assert_same(combined, batch.dense())
    assert (weights == 4).all()


@pytest.mark.gpu
def test_nccl_in_the_opposite_order_does_not_deadlock(shared_gpu):  # vllm#32860
    with RankPool(2, "cuda", backend="nccl") as pool:
        pool.run(dispatch_beside_an_all_reduce)
