"""Calls that send now and receive later, and the statistics that calls keep."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding
from deep_ep_fast import ArgumentError, CapacityError
from support import TIMEOUT, assert_same, new_buffer, on_ranks, raises_promptly


@on_ranks(2, fresh=False)
def test_a_send_leaves_no_kernel_running(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu)
    batch.decode(buffer)

    def one_after_the_other(send):
        for turn in range(gpu.count):
            if turn == gpu.index:
                *results, hook = send()
                torch.cuda.synchronize()  # Would wait for a rank that has yet to call.
            dist.barrier(gpu.group)
        hook()
        return results

    rows, _, handle, _ = one_after_the_other(lambda: batch.send(buffer, return_recv_hook=True))
    sums, _ = one_after_the_other(
        lambda: batch.collect(buffer, rows, handle, return_recv_hook=True)
    )
    buffer.check()
    assert_same(sums, batch.weighted())


@on_ranks(3, fresh=False)
def test_four_hooks_may_be_called_in_any_order(rank):
    buffer, batches = new_buffer(rank), [Decoding(rank, seed=seed) for seed in range(4)]
    orders = list(itertools.permutations(range(4)))
    for order in orders[rank.index :: 3]:
        sent = [batch.send(buffer, return_recv_hook=True) for batch in batches]
        for which in (*order, order[0]):  # A second call does nothing.
            sent[which][-1]()
        collected = [
            batch.collect(buffer, rows, handle, return_recv_hook=True)
            for batch, (rows, _, handle, _, _) in zip(batches, sent, strict=True)
        ]
        for which in order:
            sums, _, hook = collected[which]
            hook()
            assert_same(sums, batches[which].weighted())


@on_ranks(2, fresh=False)
def test_a_fifth_call_is_refused_and_loses_nothing(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=True)
    with raises_promptly(ArgumentError, "Call its hook first"):
        batch.collect(buffer, rows, handle)
    for seed in range(3):
        Decoding(rank, seed=1 + seed).send(buffer)
    with raises_promptly(CapacityError, "low_latency_dispatch made 4 calls ago"):
        batch.send(buffer)
    hook()
    assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())


@on_ranks(2, fresh=False)
def test_inputs_may_be_overwritten_before_the_hook(rank):
    buffer, batch, wanted = new_buffer(rank), Decoding(rank), Decoding(rank).weighted()
    rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=True)
    batch.become(Decoding(rank, seed=1))
    hook()
    batch, outputs = Decoding(rank), batch.experts(rows)
    sums, _, hook = batch.collect(buffer, rows, handle, x=outputs, return_recv_hook=True)
    batch.become(Decoding(rank, seed=1))
    outputs.fill_(torch.nan)
    hook()
    assert_same(sums, wanted)


@on_ranks(2)
def test_a_hook_survives_growth_and_recovery(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    for disturb in (lambda: Decoding(rank, max_tokens=500).decode(buffer), buffer.recover):
        rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=True)
        disturb()
        hook()
        assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())


@on_ranks(3, fresh=False)
def test_two_micro_batches_interleave_from_two_threads_and_streams(rank):
    buffer, turns = new_buffer(rank), [threading.Semaphore(1), threading.Semaphore(0)]
    Decoding(rank).decode(buffer)

    def micro_batch(which):
        def take_turn(send):
            """Ranks agree on the order of sends. Hooks come whenever they come."""
            assert turns[which].acquire(timeout=TIMEOUT)
            *results, hook = send(return_recv_hook=True)
            turns[1 - which].release()
            hook()
            return results

        def layer(batch):
            rows, _, handle, _ = take_turn(lambda **hook: batch.send(buffer, **hook))
            sums, _ = take_turn(lambda **hook: batch.collect(buffer, rows, handle, **hook))
            return (sums != batch.weighted()).sum()

        is_cuda = rank.device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(rank.device)) if is_cuda else nullcontext():
            return int(sum(layer(Decoding(rank, 3 + which, seed=seed)) for seed in range(40)))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(micro_batch, range(2))) == [0, 0]
    buffer.check()


@pytest.mark.parametrize("is_matrix", [False, True], ids=["vector", "matrix"])
@on_ranks(2, fresh=False)
def test_statistics_add_up(rank, is_matrix):
    buffer, batch = new_buffer(rank), Decoding(rank, topk=4)
    batch.decode(buffer)
    counted = torch.ones(4, dtype=torch.int64, device=rank.device)
    waits = torch.zeros((2, 2, 2) if is_matrix else (2, 2), dtype=torch.int64, device=rank.device)

    def let_rank_0_wait():
        buffer.check()
        dist.barrier(rank.group)
        time.sleep(0.3 * rank.index)

    batch.send(buffer, cumulative_local_expert_recv_stats=counted[::2])
    let_rank_0_wait()
    rows, _, handle, _, _ = batch.send(
        buffer,
        cumulative_local_expert_recv_stats=counted[::2],
        dispatch_wait_recv_cost_stats=waits[0],
    )
    let_rank_0_wait()
    batch.collect(buffer, rows, handle, combine_wait_recv_cost_stats=waits[1])
    assert counted.tolist() == [17, 1, 17, 1]
    own = waits[:, rank.index] if is_matrix else waits
    assert waits.sum() == own[:, 1 - rank.index].sum()
    if rank.index == 0:
        assert (own[:, 1] > 1e7).all() and (own[:, 1] < TIMEOUT * 1e9).all(), own
