"""Ranks that the caller leaves out."""

import time

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding, captured, masks
from deep_ep_fast import ArgumentError, Config, PeerTimeout
from faults import die, run_losing
from support import (
    SHORT,
    Batch,
    assert_same,
    is_reachable,
    new_buffer,
    on_ranks,
    raises_promptly,
    settle_arena,
)


@pytest.mark.parametrize("calls_missed", [1, 6])
@on_ranks(3)
def test_a_masked_rank_sits_out_and_joins_again(rank, calls_missed):
    buffer, batch = new_buffer(rank), Decoding(rank, topk=6)
    batch.decode(buffer)
    assert masks(buffer, rank) == [0, 0, 0]
    if rank.index != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        assert masks(buffer, rank) == masks(buffer, rank, torch.int64) == [0, 1, 0]
        for _ in range(calls_missed):
            _, counts, handle, _, _ = batch.send(buffer)
        assert counts.tolist() == [8, 8]
        assert handle[1].tolist() == [[4, 4 << 32, 4 << 32 | 4]] * 2
        batch.decode(buffer, masked=[1])
        Decoding(rank, max_tokens=300).decode(buffer, masked=[1])  # Needs more memory.
    dist.barrier(rank.group)
    Batch(rank).round_trip(buffer)  # Throughput mode knows no masks.
    buffer.low_latency_clean_mask_buffer()
    assert masks(buffer, rank) == [0, 0, 0]
    for max_tokens in (8, 300, 8):
        Decoding(rank, max_tokens=max_tokens).decode(buffer)


@on_ranks(3)
def test_a_rank_masked_after_dispatch_adds_nothing(rank):
    buffer, batch = new_buffer(rank), Decoding(rank, topk=4)
    rows, _, handle, _, _ = batch.send(buffer)
    buffer.check()
    if rank.index != 0:
        buffer.low_latency_update_mask_buffer(0, True)
        assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted(masked=[0]))
    buffer.recover()
    assert masks(buffer, rank) == [0, 0, 0]
    assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())


@on_ranks(2)
def test_ranks_that_mask_each_other_and_keep_calling_may_unmask(rank):
    buffer, batch, peer = new_buffer(rank), Decoding(rank), 1 - rank.index
    batch.decode(buffer)
    buffer.low_latency_update_mask_buffer(peer, True)
    for _ in range(5):
        batch.decode(buffer, masked=[peer])
    hook = batch.send(buffer, return_recv_hook=True)[-1]
    buffer.low_latency_update_mask_buffer(peer, False)
    hook()
    for _ in range(3):
        batch.decode(buffer)


def decode_without_the_last_rank(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    batch.decode(buffer)
    dist.barrier(rank.group)
    if rank.index == 2:
        die()
    buffer.low_latency_update_mask_buffer(2, True)
    batch.decode(buffer, masked=[2])
    Decoding(rank, max_tokens=300).decode(buffer, masked=[2])  # Needs more memory.


def test_the_survivors_of_a_dead_rank_go_on_once_they_mask_it(pool):  # DeepEP#370
    run_losing(pool.device, [2], decode_without_the_last_rank)


@on_ranks(3)
def test_replays_follow_the_masks(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu, topk=4)
    batch.decode(buffer)
    graph, sums = captured(lambda: batch.step(buffer))
    if gpu.index != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        graph.replay()
        assert_same(sums, batch.weighted(masked=[2]))
    dist.barrier(gpu.group)
    buffer.low_latency_clean_mask_buffer()
    graph.replay()
    assert_same(sums, batch.weighted())
    with raises_promptly(ArgumentError, "between replays"):
        captured(lambda: buffer.low_latency_update_mask_buffer(2, True))


@on_ranks(2, fresh=False)
def test_bad_mask_arguments_are_named(rank):
    buffer = new_buffer(rank)
    with raises_promptly(ArgumentError, "rank_to_mask is 2, but there are 2 ranks"):
        buffer.low_latency_update_mask_buffer(2, True)
    with raises_promptly(ArgumentError, "mask_status", "[2], not [3]"):
        buffer.low_latency_query_mask_buffer(torch.zeros(3, device=rank.device))
    assert masks(buffer, rank) == [0, 0]


@on_ranks(2)
def test_a_slow_reader_learns_that_a_rank_which_masks_it_has_given_up(gpu):
    patient, batch = new_buffer(gpu), Batch(gpu, 1 + 30000 * gpu.index, 16384, topk=1)
    batch.ids.zero_()
    settle_arena(patient, batch)
    hasty = new_buffer(gpu, timeout=SHORT if gpu.index else 0.001)
    rows, *_, handle, _ = batch.dispatch(patient)
    patient.check()
    assert gpu.index == 1 or is_reachable(patient, rows)
    if gpu.index == 0:
        patient.low_latency_update_mask_buffer(1, True)
        time.sleep(SHORT / 4)  # Rank 1's header is there by then, and it needs 10 ms for the rows.
    with pytest.raises(PeerTimeout):
        hasty.combine(rows, handle, config=Config(1))
        rows.zero_()
        hasty.check()
