"""`EPBuffer`'s deferred calls, and the functions that DeepEP 2.5 has beside it.

Generated cases compare its results. tests/host/test_deferred.py shows what runs when.
"""

import gc
import time
import weakref

import pytest
import torch

import deep_ep_fast as ep
from decoding import captured
from dense_moe import HIDDEN, TOPK, DenseMoE, run_experts
from faults import meet
from support import SHORT, Batch, assert_same, new, on_ranks, raises_promptly, times_out

LATER = {"async_with_compute_stream": True, "defer_epilogue": True}


def send(buffer, batch, **options):
    given = {"topk_idx": batch.ids, "num_experts": batch.num_experts} | LATER | options
    return buffer.dispatch(batch.x, **given)


@pytest.mark.parametrize("syncs", [True, False], ids=["training", "decoding"])
@on_ranks(2)
def test_a_layer_as_deepeps_readme_builds_it(anywhere, syncs):
    """Expanded, aligned and deferred, with a shared expert's output as the bias."""
    dense, counts, alignment = DenseMoE(anywhere), [19, 7], 4
    hint = ep.EPBuffer.get_buffer_size_hint(anywhere.group, 32, HIDDEN, num_topk=TOPK)
    buffer = new(anywhere, "EPBuffer", num_max_tokens_per_rank=32, hidden=HIDDEN, num_topk=TOPK)
    assert buffer.group == anywhere.group and buffer.num_bytes >= hint
    sms = {"num_sms": buffer.get_theoretical_num_sms(dense.num_experts, TOPK)}
    layout = {"do_expand": True, "do_zero_padding": True, "use_tma_aligned_col_major_sf": True}
    handles = []

    class Dispatch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights, ids):
            event = buffer.dispatch(
                *(x, ids, weights, None, dense.num_experts, 32, alignment),
                previous_event=buffer.capture(),
                allocate_on_comm_stream=True,
                do_cpu_sync=syncs,
                **sms | layout | LATER,
            )
            rows, no_ids, row_weights, ctx.handle = event.current_stream_wait()
            assert no_ids is None and ctx.handle.topk_idx is ids
            handles.append(ctx.handle)
            return rows, row_weights

        @staticmethod
        def backward(ctx, rows, weights):
            *sums, event = buffer.combine(
                rows, ctx.handle, weights, async_with_compute_stream=True, **sms
            )
            assert event.wait() is None
            return *sums, None

    class Combine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, num_tokens):
            shared = rows.new_full((num_tokens, HIDDEN), torch.nan)
            event = buffer.combine(rows, handle=handles[0], bias=shared, **sms | LATER)
            shared.fill_(1)
            return event.wait()[0] - 1

        @staticmethod
        def backward(ctx, slope):
            rows, *_, event = buffer.dispatch(
                slope, handle=handles[0], async_with_compute_stream=True, **sms | layout
            )
            event.current_stream_wait()
            return rows, None

    x, router, *matrices = leaves = dense.leaves(counts)
    rows, weights = Dispatch.apply(x, *dense.route(x, router))
    ends = handles[0].psum_num_recv_tokens_per_expert
    sizes = (ends + -ends % alignment).diff(prepend=ends.new_zeros(1)).tolist()
    used = sum(sizes)
    outputs = run_experts(rows[:used], sizes, *matrices) * weights[:used, None]
    outputs = torch.cat([outputs, outputs.new_zeros(len(rows) - used, HIDDEN)])
    dense.assert_matches(counts, Combine.apply(outputs, len(x)), leaves)


@on_ranks(3)
def test_many_deferred_calls_are_finished_in_an_order_of_each_ranks_own(anywhere):
    buffer, decoder = new(anywhere, "EPBuffer"), new(anywhere, "Buffer")
    batches = [Batch(anywhere, 5 + seed, 128, seed=seed) for seed in range(6)]
    order = torch.randperm(6, generator=torch.Generator().manual_seed(anywhere.index)).tolist()
    *_, hook = decoder.low_latency_dispatch(
        batches[0].x, batches[0].ids, 8, 6, return_recv_hook=True
    )
    events = [send(buffer, batch) for batch in batches]
    hook()
    received = {index: events[index].wait() for index in order}
    biases = [torch.empty_like(batch.x) for batch in batches]
    events = [
        buffer.combine(received[index][0], received[index][3], bias=bias, **LATER)
        for index, bias in enumerate(biases)
    ]
    for index in order:
        biases[index].fill_(index)
        assert_same(events[index].wait()[0], batches[index].dense() + index)
    assert events[0].wait() is None
    buffer.check()
    assert buffer.stats()["calls"]["elastic combine"] == 6


@on_ranks(2)
def test_hooks_run_once_after_the_results_are_made(anywhere):
    buffer, batch, calls = new(anywhere, "EPBuffer"), Batch(anywhere), []
    event = send(buffer, batch)
    event.register_hook_after_wait(lambda: calls.append("deferred"))
    rows, _, _, handle = event.wait()
    event = buffer.combine(rows, handle, async_with_compute_stream=True)[2]
    event.register_hook_after_wait(lambda: calls.append("plain") or 5)
    assert calls == ["deferred"] and (event.wait(), event.wait()) == (5, None)
    assert calls == ["deferred", "plain"]

    event.register_hook_after_wait(lambda: 1 / 0)
    event.register_hook_after_wait(lambda: 7)
    with pytest.raises(ZeroDivisionError):
        event.wait()
    assert event.wait() == 7


@on_ranks(2)
def test_a_mistake_reaches_all_ranks_and_leaves_the_buffer_usable(anywhere):
    buffer, batch, is_last = new(anywhere, "EPBuffer"), Batch(anywhere), anywhere.index == 1
    with raises_promptly(ep.ArgumentError, "on rank 1", "async_with_compute_stream=True"):
        send(buffer, batch, async_with_compute_stream=not is_last).wait()
    with raises_promptly(ep.ArgumentError, "on rank 1", "topk_idx[0, 0] is"):
        send(buffer, batch, topk_idx=batch.ids + 4 * is_last).wait()
    rows, _, _, handle = send(buffer, batch).wait()
    assert_same(buffer.combine(rows, handle, **LATER).wait()[0], batch.dense())


@on_ranks(2)
def test_ranks_must_agree_on_a_deferred_bias(anywhere):
    buffer, batch = new(anywhere, "EPBuffer"), Batch(anywhere)
    rows, _, _, handle = send(buffer, batch).wait()
    with raises_promptly(ep.RankMismatch, "rank 1 called deferred-bias elastic combine"):
        buffer.combine(rows, handle, bias=batch.x if anywhere.index else None, **LATER).wait()
        buffer.check()


@on_ranks(2)
def test_an_absent_rank_is_named_by_the_wait(rank):
    new(rank, "EPBuffer")
    buffer = new(rank, "EPBuffer", timeout=SHORT)
    if rank.index == 0:
        with times_out("elastic dispatch", "rank 1", "test_ep_buffer.py"):
            send(buffer, Batch(rank)).wait()
    meet(rank, "done", range(2))


@on_ranks(2)
def test_a_dropped_event_frees_its_tensors_and_holds_up_nobody(anywhere):
    buffer, batch = new(anywhere, "EPBuffer"), Batch(anywhere)
    gc.disable()
    try:
        x = batch.x.clone()
        alive = weakref.ref(x)
        buffer.dispatch(x, batch.ids, num_experts=4, **LATER)
        del x
        rows, _, _, handle = send(buffer, batch).wait()
        assert alive() is None
    finally:
        gc.enable()
    assert_same(buffer.combine(rows, handle)[0], batch.dense())


@on_ranks(4)
def test_the_domains_of_a_group_and_of_a_buffer(cpu):
    assert ep.get_physical_domain_size(cpu.group) == (1, 4)
    buffer = new(cpu, "EPBuffer", node_id=cpu.index // 2, allow_hybrid_mode=False)
    assert isinstance(buffer, ep.BufferBase)
    assert ep.get_logical_domain_size(cpu.group) == ep.get_physical_domain_size(buffer) == (2, 2)
    assert ep.get_logical_domain_size(buffer) == buffer.get_logical_domain_size() == (1, 4)
    del buffer
    if cpu.index == 0:  # Asking must not end the session that a dropped buffer has left.
        assert ep.get_physical_domain_size(cpu.group) == (2, 2)
    new(cpu, "EPBuffer", startup_timeout=5).barrier(wait_comm_stream=False, with_cpu_sync=True)


@on_ranks(2)
def test_deferred_calls_in_a_graph(gpu):
    buffer = new(gpu, "EPBuffer", num_max_tokens_per_rank=1000)

    def layer(batch):
        rows, _, _, handle = send(buffer, batch, do_cpu_sync=False, do_expand=True).wait()
        bias = torch.empty_like(batch.x)
        event = buffer.combine(rows, handle, bias=bias, **LATER)
        torch.neg(batch.x, out=bias)
        return event.wait()[0]

    for batch in (Batch(gpu, 9), Batch(gpu, 900)):
        for _ in range(3):
            assert_same(layer(batch), batch.x)
        graph, sums = captured(lambda batch=batch: layer(batch))
        for _ in range(5):
            batch.x.neg_(), graph.replay()
            assert_same(sums, batch.x)


@on_ranks(2)
def test_another_stream_may_wait_while_the_memory_is_wanted_elsewhere(gpu):
    buffer, side = new(gpu, "EPBuffer"), torch.cuda.Stream()
    batches, results = [Batch(gpu, 700, seed=seed) for seed in range(20)], []
    for batch in batches:
        event = send(buffer, batch)
        with torch.cuda.stream(side):
            rows, _, _, handle = event.wait()
            torch.cuda._sleep(2_000_000)
            event = buffer.combine(rows, handle, bias=batch.x, **LATER)
        torch.cuda._sleep(2_000_000)
        results.append(event.wait()[0])
        time.sleep(1e-3 * gpu.index)
    for batch, sums in zip(batches, results, strict=True):
        assert_same(sums, batch.dense() + batch.x)
