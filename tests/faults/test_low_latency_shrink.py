"""Going on without a rank: masks that timeouts set, and the ways back."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding, captured, masks
from faults import Link, brief, die, eventually, hasty_buffer, meet, run_losing
from support import Batch, assert_same, logged, new_buffer, on_ranks, times_out, variables

SHRINK = {"enable_shrink": True}


def warmed_up(rank, **options):
    """A hasty buffer whose receive buffer exists, and a batch whose tokens go to most ranks."""
    buffer, batch = hasty_buffer(rank, **options), Decoding(rank, topk=4)
    batch.decode(new_buffer(rank, **options))
    dist.barrier(rank.group)
    return buffer, batch


def step_with_hooks(batch, buffer):
    rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=True)
    hook()
    sums, _, hook = batch.collect(buffer, rows, handle, return_recv_hook=True)
    hook()
    return sums


def shrink_around_the_last_rank(rank):
    with variables(on_timeout="MASK"):
        buffer, batch = warmed_up(rank)
    if rank.index == 2:
        die()
    with logged() as messages:
        for _ in range(6):
            batch.decode(buffer, masked=[2])
    assert masks(buffer, rank) == [0, 0, 1]
    assert len(messages) == 1 and "has masked rank 2 (global rank 2" in messages[0], messages
    assert "low_latency_dispatch" in messages[0] and "which is dead" in messages[0]
    Decoding(rank, max_tokens=300).decode(buffer, masked=[2])  # Needs more memory.

    buffer.low_latency_clean_mask_buffer()  # It is found again, and nobody else is taken for dead.
    batch.decode(buffer, masked=[2])
    assert masks(buffer, rank) == [0, 0, 1]


def test_the_survivors_of_a_dead_rank_go_on(pool):  # DeepEP#370
    run_losing(pool.device, [2], shrink_around_the_last_rank)


@pytest.mark.parametrize("way_back", ["recover", "low_latency_clean_mask_buffer"])
@pytest.mark.parametrize("missed", ["dispatch", "combine", "hooks", "growth", "barrier"])
@on_ranks(3)
def test_a_slow_rank_is_masked_and_readmitted(rank, missed, way_back):
    buffer, batch = warmed_up(rank, **SHRINK)
    if missed == "growth":
        batch = Decoding(rank, topk=4, max_tokens=300)
    if missed == "combine":
        rows, _, handle, _, _ = batch.send(buffer)
        buffer.check()

    def go_on():
        if missed == "barrier":
            buffer.clean_low_latency_buffer(8, 2048, 6)
            assert any(masks(buffer, rank))
        if missed == "combine":
            return batch.collect(buffer, rows, handle)[0]
        return step_with_hooks(batch, buffer) if missed == "hooks" else batch.step(buffer)

    if rank.index != 1:
        assert_same(go_on(), batch.weighted(masked=[1]))
        assert masks(buffer, rank) == [0, 1, 0]
    dist.barrier(rank.group)
    if rank.index == 1:  # It learns that the others have gone on, without waiting for them.
        buffer, start = new_buffer(rank, **SHRINK), time.monotonic()
        go_on()
        batch.decode(buffer, masked=[0, 2])
        assert masks(buffer, rank) == [1, 0, 1] and time.monotonic() - start < 10

    buffer = new_buffer(rank, **SHRINK)
    getattr(buffer, way_back)()
    assert masks(buffer, rank) == [0, 0, 0]
    batch.decode(buffer)
    Batch(rank).round_trip(buffer)


@on_ranks(2)
def test_throughput_mode_still_raises(rank):
    buffer, batch = warmed_up(rank, **SHRINK)
    if rank.index == 0:
        with times_out("rank 1"):
            batch.dispatch(buffer)
    dist.barrier(rank.group)


@on_ranks(3)
def test_a_replay_masks_a_silent_rank(gpu):
    buffer, batch = warmed_up(gpu, **SHRINK)
    graph, sums = captured(lambda: batch.step(buffer))
    dist.barrier(gpu.group)
    if gpu.index != 0:
        with logged() as messages:
            for seed in range(8):
                batch.become(Decoding(gpu, topk=4, seed=seed))
                graph.replay()
                assert_same(sums, batch.weighted(masked=[0]))
            eventually(lambda: messages)
        assert "a graph replay" in messages[0] and "has masked rank 0" in messages[0], messages
    new_buffer(gpu, **SHRINK).recover()
    dist.barrier(gpu.group)
    graph.replay()
    assert_same(sums, batch.weighted())


@pytest.mark.parametrize("shares_slot_with", ["dispatch", "combine"])
@on_ranks(3)
def test_a_late_write_of_a_masked_rank_harms_nothing(gpu, shares_slot_with):
    """It lands in a slot that holds another call's rows, between their sending and its hook."""
    buffer, _ = warmed_up(gpu, **SHRINK)
    old, new = (Decoding(gpu, 8, topk=4, seed=seed) for seed in (1, 2))
    rows, _, handle, _, _ = old.send(buffer)
    buffer.check()
    if gpu.index != 2:
        old.collect(buffer, rows, handle)
        for _ in range(3):
            rows, _, handle, _, _ = new.send(buffer)
        if shares_slot_with == "dispatch":
            rows, _, handle, _, hook = new.send(buffer, return_recv_hook=True)
        else:
            sums, _, hook = new.collect(buffer, rows, handle, return_recv_hook=True)
        buffer.check()
    dist.barrier(gpu.group)
    if gpu.index == 2:
        old.collect(buffer, rows, handle, x=torch.full_like(rows, torch.nan))
        buffer.check()
    dist.barrier(gpu.group)
    if gpu.index != 2:
        hook()
        if shares_slot_with == "dispatch":
            sums = new.collect(buffer, rows, handle)[0]
        assert_same(sums, new.weighted(masked=[2]))


@on_ranks(3)
def test_a_rank_that_waits_for_the_dead_one_is_not_masked(gpu):
    """Rank 2 reaches only rank 0 before it falls silent. Rank 0 goes on, and waits for rank 1."""
    link = Link(gpu, 2, 1, **SHRINK)
    buffer, batch = warmed_up(gpu, **SHRINK)
    link.cut()
    dist.barrier(gpu.group)
    if gpu.index == 2:
        batch.send(buffer, return_recv_hook=True)
    else:
        rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=True)
        time.sleep(brief(gpu) / 2 * gpu.index)
        hook()
        assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted(masked=[2]))
        assert masks(buffer, gpu) == [0, 0, 1]
    torch.cuda.synchronize()
    dist.barrier(gpu.group)


@on_ranks(4)
def test_a_rank_that_comes_just_at_the_deadline_counts_wholly_or_not_at_all(gpu):
    patient, hasty = new_buffer(gpu, **SHRINK), new_buffer(gpu, timeout=0.02, **SHRINK)
    chance, outcomes, delay = random.Random(4), set(), 0.02
    batch = Decoding(gpu, 64, topk=6, max_tokens=64)
    for number in range(120):
        patient.low_latency_clean_mask_buffer()
        batch.decode(patient)
        buffer, late = [patient, hasty][:: chance.choice((1, -1))], chance.randrange(4)
        dist.barrier(gpu.group)

        def hesitate(buffer, late=late, delay=delay):
            end = time.perf_counter() + delay * (gpu.index == late and buffer is hasty)
            while time.perf_counter() < end:
                pass
            return buffer

        rows, _, handle, _, _ = batch.send(hesitate(buffer[0]))
        sums = batch.collect(hesitate(buffer[1]), rows, handle)[0]
        masked = [rank for rank, is_masked in enumerate(masks(patient, gpu)) if is_masked]
        assert_same(sums, batch.weighted(masked))
        anyone = torch.tensor(len(masked))
        dist.all_reduce(anyone, group=gpu.group)
        outcomes.add(bool(anyone))
        delay += (-1 if anyone else 1) * max(2e-3 * 0.8**number, 1e-5)  # Closes in on the deadline.
    assert outcomes == {False, True}


def recover_as_vllm_does(rank, options):
    buffer, batch = warmed_up(rank, **options)
    graph, sums = (
        captured(lambda: batch.step(buffer)) if rank.device.type == "cuda" else (None, None)
    )
    dist.barrier(rank.group)
    if rank.index == 2:
        die()
    if options:
        batch.decode(buffer, masked=[2])
    else:
        with times_out("is dead"):
            batch.decode(buffer)
    meet(rank, "noticed", [0, 1])
    time.sleep(0.1 * rank.index)  # There is no barrier in it.
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    assert masks(buffer, rank) == [0, 0, 0]
    buffer.low_latency_update_mask_buffer(2, True)
    with logged() as messages:
        for max_tokens in (8, 8, 8, 300):
            Decoding(rank, max_tokens=max_tokens).decode(buffer, masked=[2])
    assert not messages and masks(buffer, rank) == [0, 0, 1]
    if graph is not None:
        graph.replay()
        assert_same(sums, batch.weighted(masked=[2]))


@pytest.mark.parametrize("options", [{}, SHRINK], ids=["raise", "mask"])
def test_the_recovery_sequence_of_vllm(pool, options):  # vllm#43637
    run_losing(pool.device, [2], recover_as_vllm_does, options)


@pytest.mark.parametrize("failed", ["dispatch", "decode"])
@on_ranks(3)
def test_cleaning_the_masks_clears_a_failure_in_both_modes(rank, failed):
    buffer, batch = warmed_up(rank)
    for absent in (1, 0):
        if rank.index != absent:
            with times_out(f"for rank {absent}."):
                getattr(batch, failed)(buffer)
        dist.barrier(rank.group)
        time.sleep(0.1 * rank.index)
        patient = new_buffer(rank)
        patient.low_latency_clean_mask_buffer()
        batch.decode(patient)
        Batch(rank, tokens=300).round_trip(patient, num_worst_tokens=900)
        dist.barrier(rank.group)
