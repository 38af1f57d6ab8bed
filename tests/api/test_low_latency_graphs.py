"""Low-latency calls in CUDA graphs."""

from functools import partial

import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding, captured
from support import (
    Batch,
    assert_can_still_compute,
    assert_same,
    impatient_buffer,
    new_buffer,
    on_ranks,
    raises_promptly,
    times_out,
)


@on_ranks(3)
def test_graphs_of_several_sizes_survive_other_calls_growth_and_recovery(gpu):  # sglang#11666
    buffer, sizes = new_buffer(gpu), (8, 1, 0, 3 + gpu.index)
    batches = [Decoding(gpu, tokens) for tokens in sizes]
    batches[0].decode(buffer)
    graphs = [captured(partial(batch.step, buffer)) for batch in batches]
    disturbances = [
        lambda: Batch(gpu, 100).round_trip(buffer),
        lambda: Decoding(gpu, 300, max_tokens=1024).decode(buffer),
        lambda: batches[0].send(buffer),  # An odd number of calls moves a graph to other slots.
        buffer.recover,
    ]
    for seed in range(16):
        disturbances[seed // 4]()
        which = (seed + gpu.index) % len(sizes)  # Ranks need not replay the same graph.
        (graph, sums), batch = graphs[which], batches[which]
        batch.become(Decoding(gpu, sizes[which], seed=1 + seed))
        graph.replay()
        assert_same(sums, batch.weighted())
    buffer.check()


@on_ranks(2)
def test_the_size_hint_spares_the_warm_up(gpu):
    hint = ep.Buffer.get_low_latency_rdma_size_hint(64, 2048, 2, 4)
    buffer = new_buffer(gpu, 0, hint, low_latency_mode=True)
    batch, graph = Decoding(gpu, max_tokens=64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sums = batch.step(buffer)
    graph.replay()
    assert_same(sums, batch.weighted())


@on_ranks(2, fresh=False)
def test_micro_batches_on_two_streams_can_be_captured(gpu):
    buffer, batches = new_buffer(gpu), [Decoding(gpu, 3), Decoding(gpu, 5)]
    batches[0].decode(buffer)

    def interleave():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        sent, collected = [], []
        for batch, stream in zip(batches, (main, side), strict=True):
            with torch.cuda.stream(stream):
                sent.append(batch.send(buffer, return_recv_hook=True))
        for batch, stream, (rows, _, handle, _, hook) in zip(
            batches, (main, side), sent, strict=True
        ):
            with torch.cuda.stream(stream):
                hook()
                collected.append(batch.collect(buffer, rows, handle, return_recv_hook=True))
        main.wait_stream(side)
        for _, _, hook in collected:
            hook()
        return [sums for sums, _, _ in collected]

    graph, results = captured(interleave)
    for seed in range(1, 20):
        for batch in batches:
            batch.become(Decoding(gpu, len(batch.x), seed=seed))
        graph.replay()
        for batch, sums in zip(batches, results, strict=True):
            assert_same(sums, batch.weighted())


@on_ranks(2)
def test_what_cannot_be_captured_says_what_to_do(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu)
    with raises_promptly(ep.CapacityError, "before capturing", "num_rdma_bytes of"):
        captured(lambda: batch.step(buffer))
    reference = new_buffer(gpu, backend="reference")
    with raises_promptly(ep.BackendUnavailable, "--enforce-eager"):
        captured(lambda: batch.step(reference))
    hook = batch.send(buffer, return_recv_hook=True)[-1]
    with raises_promptly(ep.ArgumentError, "both be captured"):
        captured(hook)
    hook()
    batch.decode(buffer)


@on_ranks(2, fresh=False)
def test_a_bad_id_in_a_replay_is_reported(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu)
    batch.decode(buffer)
    graph, sums = captured(lambda: batch.step(buffer))
    batch.ids[3, 0] += 100 * gpu.index
    graph.replay()
    with raises_promptly(ep.ArgumentError, "low_latency_dispatch on rank 1: topk_idx[3, 0] is 10"):
        buffer.check()
    assert sums.isnan().all()
    buffer.recover()
    batch.become(Decoding(gpu))
    graph.replay()
    assert_same(sums, batch.weighted())


@on_ranks(2, fresh=False)
def test_replays_whose_sends_and_hooks_do_not_pair_up_are_reported(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu)
    for num_sends, num_hooks in ((5, 0), (1, 2)):
        batch.decode(buffer)
        dist.barrier(gpu.group)  # A failure reaches the peers at once, wherever they are.
        send, (*_, hook) = captured(lambda: batch.send(buffer, return_recv_hook=True))
        for graph in [send] * num_sends + [captured(hook)[0]] * num_hooks:
            graph.replay()
        with raises_promptly(ep.CapacityError, "Replay each captured hook once"):
            buffer.check()
        buffer.recover()


@on_ranks(2)
def test_only_the_first_replay_waits_for_an_absent_rank(gpu):  # DeepEP#704
    buffer, batch = impatient_buffer(gpu), Decoding(gpu)
    batch.decode(new_buffer(gpu))
    graph, sums = captured(lambda: batch.step(buffer))
    if gpu.index == 0:
        with times_out("low_latency_dispatch: rank 0 waited 1 s for rank 1"):
            for _ in range(50):
                graph.replay()
            buffer.check()
        assert sums.isnan().all()
        assert_can_still_compute(gpu)
    dist.barrier(gpu.group)
