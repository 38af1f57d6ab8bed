"""What trainers do with DeepEP's handles, which are tuples there."""

import copy
import pickle
import weakref

import pytest
import torch

import deep_ep_fast as ep
from support import Batch, assert_same, new, on_ranks, raises_promptly


@pytest.mark.parametrize("offloads", [False, True])
@on_ranks(2)
def test_autograd_saves_a_handles_tensors_before_the_dispatch_has_ended(anywhere, offloads):
    """As XTuner does."""
    buffer, batch = new(anywhere, "Buffer"), Batch(anywhere, 9)

    class Dispatch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            rows, *_, handle, event = batch.dispatch(buffer, x=x, async_finish=True)
            ctx.save_for_backward(*handle)
            event.current_stream_wait()
            return rows

        @staticmethod
        def backward(ctx, slope):
            assert_same(buffer.dispatch(batch.x, ctx.saved_tensors)[0], slope)
            return buffer.combine(slope, ctx.saved_tensors)[0]

    x = batch.x.clone().requires_grad_()
    pack = torch.clone if offloads else lambda tensor: tensor
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        rows = Dispatch.apply(x)
    rows.backward(rows.detach())
    assert_same(x.grad, batch.dense())


@pytest.mark.parametrize(("num_nodes", "size", "by_row"), [(1, 6, 3), (2, 10, 7)])
@on_ranks(2)
def test_a_handle_has_the_length_of_deepeps_and_shows_the_rows(cpu, num_nodes, size, by_row):
    """As slime reads it."""
    buffer, batch = new(cpu, "Buffer", node_id=cpu.index % num_nodes), Batch(cpu, 9)
    rows, *_, handle, _ = batch.dispatch(buffer)
    assert isinstance(handle, tuple) and isinstance(handle, ep.Handle) and len(handle) == size
    assert handle[by_row].shape == (len(rows),) and weakref.ref(handle)() is handle
    assert handle[1].data_ptr() == handle[:][1].data_ptr() == tuple(handle)[1].data_ptr()
    for entry in (handle[0], handle[-4]):
        entry.zero_()
    mapped = type(handle)(entry.clone() for entry in handle)
    for same in (
        handle,
        list(handle),
        mapped,
        copy.deepcopy(handle),
        pickle.loads(pickle.dumps(handle)),
    ):
        assert_same(buffer.combine(rows, same)[0], batch.dense())
    for wrong in (
        handle[1:],
        (*handle[:-1], None),
        handle[::-1],
        (handle[0], handle[1][:3], *handle[2:]),
    ):
        with raises_promptly(ep.ArgumentError, f"a tuple of its {size} tensors"):
            buffer.combine(rows, wrong)
        buffer.recover()


@on_ranks(2)
def test_a_tuple_of_a_low_latency_handles_entries_is_a_handle(anywhere):
    buffer, batch = new(anywhere, "Buffer"), Batch(anywhere)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.ids, 8, 4, use_fp8=False)
    entries, alive, weights = tuple(handle), weakref.ref(handle), torch.ones_like(batch.weights)
    del handle
    buffer.get_next_low_latency_combine_buffer(entries).copy_(rows)
    sums = buffer.low_latency_combine(rows, batch.ids, weights, entries, zero_copy=True)[0]
    assert_same(sums, 2 * batch.x)
    with raises_promptly(ep.ArgumentError, "what low_latency_dispatch returned"):
        buffer.low_latency_combine(rows, batch.ids, weights, (entries[0].clone(), *entries[1:]))
    del entries
    assert alive() is None
