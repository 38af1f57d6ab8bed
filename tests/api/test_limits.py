"""A call past a limit is refused before anything is allocated or copied."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep_fast as ep
from support import Batch, new_buffer, new_elastic_buffer, on_ranks, raises_promptly, wide

LIMITS = {"tokens": 1 << 20, "hidden": 65536, "topk": 64, "experts": 4096}


class NoLargeTensors(TorchDispatchMode):
    """Copying any input below would take gigabytes, so an operator is stopped before it runs."""

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        sizes = [
            value.numel() if isinstance(value, torch.Tensor) else torch.Size(value).numel()
            for value in arguments
            if isinstance(value, torch.Tensor)
            or (isinstance(value, list) and all(isinstance(size, int) for size in value))
        ]
        assert operator.is_view or max(sizes, default=0) < 1 << 16, operator
        return operator(*arguments, **keywords or {})


def largest_inputs(rank, excess):
    """Broadcast views, which a call would have to copy. All sizes but one are at their limit."""
    sizes = LIMITS | {excess: LIMITS[excess] + 2}
    tokens, hidden, topk, experts = sizes.values()
    batch = Batch(rank)
    return SimpleNamespace(
        **sizes,
        x=wide(batch.x, tokens, hidden),
        ids=wide(batch.ids, tokens, topk),
        weights=wide(batch.weights, tokens, topk),
        marks=wide(batch.ids, tokens, rank.count),
        counts=wide(batch.ids, experts),
    )


def layout(rank, given):
    new_buffer(rank).get_dispatch_layout(given.ids, given.experts)


def dispatch(rank, given):
    new_buffer(rank).dispatch(
        given.x, None, None, None, given.marks, given.counts, given.ids, given.weights
    )


def low_latency_dispatch(rank, given):
    new_buffer(rank).low_latency_dispatch(given.x, given.ids, given.tokens, given.experts)


def elastic_dispatch(rank, given):
    new_elastic_buffer(rank).dispatch(given.x, given.ids, given.weights, None, given.experts)


def expanded_dispatch_without_a_sync(rank, given):
    arguments = given.x, given.ids, given.weights, None, given.experts, given.tokens
    new_elastic_buffer(rank).dispatch(*arguments, do_cpu_sync=False, do_expand=True)


@pytest.mark.parametrize(
    "call",
    [layout, dispatch, low_latency_dispatch, elastic_dispatch, expanded_dispatch_without_a_sync],
)
@on_ranks(2, fresh=False)
def test_each_limit_of_a_dispatch(rank, call):
    buffer = new_buffer(rank)
    for excess, limit in LIMITS.items():
        if (call, excess) != (layout, "hidden"):
            given = largest_inputs(rank, excess)
            said = f"is {limit + 2:,}, and the limit is {limit:,}"
            with raises_promptly(ep.CapacityError, said), NoLargeTensors():
                call(rank, given)
            buffer.recover()


@on_ranks(2, fresh=False)
def test_the_limits_of_calls_with_a_handle(rank):
    buffer, batch = new_buffer(rank), Batch(rank, tokens=64)
    rows, *_, handle, _ = batch.dispatch(buffer)
    fp8, scales = batch.x.to(torch.float8_e4m3fn), wide(batch.weights, 64, (1 << 17) + 1)
    widest, weights = wide(rows, len(rows), 65536), wide(batch.weights, len(rows), 65)
    calls = [
        ("hidden size is 65,537", buffer.dispatch, wide(rows, 64, 65537), handle),
        ("scales in bytes is 524,292", buffer.dispatch, (fp8, scales), handle),
        ("hidden size is 65,537", buffer.combine, wide(rows, len(rows), 65537), handle),
        ("top-k is 65", buffer.combine, widest, handle, weights),
    ]
    for said, call, *arguments in calls:
        with raises_promptly(ep.CapacityError, said), NoLargeTensors():
            call(*arguments)
        buffer.recover()


@on_ranks(1)
def test_too_many_ranks(rank):
    with mock.patch.object(type(rank.group), "size", return_value=513):
        for new in (new_buffer, new_elastic_buffer):
            with raises_promptly(ep.CapacityError, "ranks is 513, and the limit is 512"):
                new(rank)
