"""Many low-latency calls back to back, with ranks out of step. A result that moves is a race."""

import random
import time
from unittest import mock

import pytest
import torch

import deep_ep_fast as ep
from decoding import Decoding, captured
from deep_ep_fast.cuda import backend, decode
from support import Batch, assert_same, dawdle, new_buffer, on_ranks, subgroup


@on_ranks(4, fresh=False)
def test_delays_change_no_bit_and_no_row(rank):  # DeepEP#560
    buffer, batch = new_buffer(rank), Decoding(rank, 64, topk=6, max_tokens=64)
    batch.x, own, first = torch.randn_like(batch.x), random.Random(rank.index), None
    for _ in range(20):
        dawdle(own, rank)
        rows, counts, handle, _, _ = batch.send(buffer)
        dawdle(own, rank)
        is_row = torch.arange(rows.shape[1], device=rank.device) < counts[:, None]
        results = (rows[is_row], handle[0][is_row], batch.collect(buffer, rows, handle)[0])
        first = first or results
        for got, wanted in zip(results, first, strict=True):
            assert_same(got, wanted)


@on_ranks(2)
def test_two_groups_may_reach_their_calls_in_opposite_orders(gpu):
    """As two threads do. Each rank's first kernel waits for the peer's second."""
    groups = (gpu.group, subgroup(gpu, [0, 1]))
    buffers = [ep.Buffer(group, backend="fast", timeout=5) for group in groups]
    batch, streams = Decoding(gpu), [torch.cuda.Stream() for _ in groups]
    for is_warm in (False, True, True):
        sums = []
        for index in (1, 0) if is_warm and gpu.index == 1 else (0, 1):
            with torch.cuda.stream(streams[index]):
                sums.append(batch.step(buffers[index]))
            time.sleep(0.05)
        torch.cuda.synchronize()
        for buffer, got in zip(buffers, sums, strict=True):
            buffer.check()
            assert_same(got, batch.weighted())
    buffers[1].destroy()


def self_checking_graph(buffer, gpu, tokens, has_hooks):
    """Each replay takes the next of many batches. Returns the graph, and [replays, wrong sums]."""
    # Ranks cycle at different rates, so that the group's routing does not repeat.
    count, shape = (31, 37, 41, 43)[gpu.index], {"experts": 16, "topk": 4, "max_tokens": 16}
    batches = [Decoding(gpu, tokens, 1024, seed=seed, **shape) for seed in range(count)]
    for batch in batches[::3]:
        batch.ids[batch.weights < 0.9] = -1
    x, ids, weights = (
        torch.stack([vars(b)[name] for b in batches]) for name in ("x", "ids", "weights")
    )
    wanted = torch.stack([batch.weighted() for batch in batches])
    batch, tally = batches[0], torch.zeros(2, dtype=torch.int64, device=gpu.device)

    def step():
        turn = tally[:1] % count
        batch.x, batch.ids, batch.weights = x[turn][0], ids[turn][0], weights[turn][0]
        rows, _, handle, _, hook = batch.send(buffer, return_recv_hook=has_hooks)
        if hook:
            hook()
        sums, _, hook = batch.collect(buffer, rows, handle, return_recv_hook=has_hooks)
        if hook:
            hook()
        tally[0].add_(1)
        tally[1].add_((sums != wanted[turn]).sum())

    step()
    tally[0] = 0
    return captured(step)[0], tally, (x, ids, weights, wanted, batch)


def replay_with_delays(gpu, buffer, num_replays, between=lambda: None):
    graphs = [
        self_checking_graph(buffer, gpu, *kind) for kind in ((16, False), (1, False), (5, True))
    ]
    own = random.Random(gpu.index)
    for _ in range(num_replays):
        if own.random() < 0.05:
            dawdle(own, gpu)
        if own.random() < 0.2:
            torch.cuda._sleep(own.randrange(20_000))
        own.choice(graphs)[0].replay()
        between()
    buffer.check()
    assert sum(tally for _, tally, _ in graphs).tolist() == [num_replays, 0]


@on_ranks(4, timeout=200)
def test_a_hundred_thousand_replays_with_changing_routing(gpu):
    replay_with_delays(gpu, new_buffer(gpu), 100_000)


# Low-latency epochs have 48 bits, and the counters made from them wrap with them.
@pytest.mark.parametrize("bits", [(32, 32), (47, 63), (48, 64)], ids=str)
@on_ranks(4)
def test_epochs_may_wrap(gpu, bits):
    with (
        mock.patch.object(decode, "first_epoch", return_value=(1 << bits[0]) - 41),
        mock.patch.object(backend, "first_handshake_epoch", return_value=(1 << bits[1]) - 82),
    ):
        buffer = new_buffer(gpu)
    batch = Batch(gpu)
    replay_with_delays(gpu, buffer, 60, between=lambda: batch.round_trip(buffer))


@on_ranks(2)
def test_a_thousand_crowded_combines_stay_exact(gpu):  # DeepEP#621
    buffer, batch = new_buffer(gpu), Decoding(gpu, 1024, 7168, 256, 8, max_tokens=1024)
    batch.x = (batch.x > 0).bfloat16()
    batch.ids[:] = torch.arange(8)
    rows, _, handle, _, _ = batch.send(buffer)
    outputs, wanted, wrong = batch.experts(rows), batch.weighted(), 0
    for _ in range(1000):
        sums = buffer.low_latency_combine(outputs, batch.ids, batch.weights, handle)[0]
        wrong += (sums != wanted).sum()
    assert wrong == 0
    del rows, outputs
    torch.cuda.empty_cache()
