"""`on_timeout="fallback"`. Without a GPU, a second reference stands in for the fast path."""

import time

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding, captured
from deep_ep_fast import ArgumentError, BackendUnavailable, PeerTimeout, RankMismatch
from faults import Link, brief, die, run_losing
from support import (
    Batch,
    assert_same,
    logged,
    new_buffer,
    on_ranks,
    raises_promptly,
    times_out,
    variables,
    with_id,
)


def breakable(rank, on_timeout="fallback", timeout=None):
    link = Link(rank, 1, 0, on_timeout=on_timeout)
    return link, new_buffer(
        rank, backend="fast", on_timeout=on_timeout, timeout=timeout or brief(rank)
    )


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weights, buffer, ids, num_experts):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
        rows, ids, weights, _, handle, _ = buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, ids, weights
        )
        context.route = buffer, handle
        return rows, weights, ids, handle

    @staticmethod
    def backward(context, rows, weights, *_):
        buffer, handle = context.route
        return *buffer.combine(rows, handle, weights)[:2], None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, buffer, handle):
        context.route = buffer, handle
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(context, sums):
        buffer, handle = context.route
        return buffer.dispatch(sums, handle)[0], None, None


def train(rank, buffer, before_combine=lambda step: None):
    generator = torch.Generator().manual_seed(rank.index)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(rank.device)

    x, target = draw(24, 64), draw(24, 64)
    parameters = [(draw(*shape) / 8).requires_grad_() for shape in ((64, 64), (64, 6), (2, 64, 64))]
    embedding, router, experts = parameters
    losses = []
    for step in range(20):
        hidden = x @ embedding
        weights, ids = (hidden @ router).softmax(1).topk(2)
        rows, weights, ids, handle = Dispatch.apply(hidden, weights, buffer, ids, 6)
        gates = [(weights * (ids == expert)).sum(1, keepdim=True) for expert in range(2)]
        outputs = sum(gate * (rows @ expert) for gate, expert in zip(gates, experts, strict=True))
        before_combine(step)
        loss = (Combine.apply(outputs, buffer, handle) - target).square().mean()
        for parameter, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= slope
        losses.append(loss.item())
    return losses


@on_ranks(3)
def test_training_goes_on_with_the_same_losses(rank):
    link, buffer = breakable(rank, timeout=2)
    unbroken = train(rank, new_buffer(rank, backend="fast"))
    assert unbroken[-1] < unbroken[0] * 0.9
    backends = []

    def break_at_step_ten(step):
        backends.append(buffer.backend)
        if step == 10:
            link.cut()

    with logged() as messages:
        assert train(rank, buffer, break_at_step_ten) == unbroken
    assert backends == ["fast"] * 11 + ["reference"] * 9
    assert len(messages) == 1 and "redo the call on the reference" in messages[0], messages
    assert "for rank 1" in messages[0]

    link.mend()
    buffer.recover()
    assert train(rank, buffer) == unbroken and buffer.backend == "fast"


@pytest.mark.parametrize("broken", ["dispatch", "combine"])
@on_ranks(3)
def test_a_redone_low_latency_call_has_its_effects_once(rank, broken):
    (link, buffer), batch = breakable(rank), Decoding(rank, topk=6)
    batch.decode(new_buffer(rank, backend="fast", on_timeout="fallback"))
    counted = torch.zeros(2, dtype=torch.int32, device=rank.device)
    if broken == "dispatch":
        link.cut()
    rows, counts, handle, _, hook = batch.send(
        buffer, cumulative_local_expert_recv_stats=counted, return_recv_hook=True
    )
    hook()
    assert counts.tolist() == counted.tolist() == [12, 12]
    assert buffer.backend == ("reference" if broken == "dispatch" else "fast")
    link.cut()
    outputs = batch.experts(rows)
    out = outputs[0, :4]  # A failed combine writes NaN there.
    batch.collect(buffer, rows, handle, x=outputs, out=out)
    assert_same(out, batch.weighted())
    assert buffer.backend == "reference"
    later = new_buffer(rank, backend="fast")
    batch.decode(later)
    assert later.backend == "reference"


@on_ranks(3)
def test_a_rank_that_is_late_gets_one_more_timeout(gpu):
    (_, buffer), batch = breakable(gpu, timeout=1), Batch(gpu)
    batch.round_trip(new_buffer(gpu, on_timeout="fallback"))
    time.sleep(1.5 * (gpu.index == 2))
    batch.round_trip(buffer)
    assert buffer.backend == "reference"


def fall_back_without_the_last_rank(rank):
    (_, buffer), batch = breakable(rank, timeout=2), Batch(rank)
    batch.round_trip(buffer)
    dist.barrier(rank.group)
    if rank.index == 2:
        die()
    with raises_promptly(PeerTimeout, "is dead", within=3.9) as caught:  # Not two timeouts.
        batch.dispatch(buffer)
    assert caught.value.missing_ranks == [2]


def test_nothing_falls_back_without_a_rank(pool):
    run_losing(pool.device, [2], fall_back_without_the_last_rank)


@on_ranks(3)
def test_a_bad_call_raises_as_ever(rank):
    (_, buffer), batch = breakable(rank, timeout=30), Batch(rank)
    for bad in ({"topk_idx": with_id(batch, 6)}, {"x": None}):
        with raises_promptly(ArgumentError, "dispatch on rank 1"):
            batch.dispatch(buffer, **bad if rank.index == 1 else {})
    batch.round_trip(buffer)
    assert buffer.backend == "fast"


@on_ranks(2)
def test_recover_falls_back_by_hand(gpu):
    (link, buffer), batch = breakable(gpu, "raise"), Batch(gpu)
    rows, *_, handle, _ = batch.dispatch(new_buffer(gpu))
    link.cut()
    with times_out("did not arrive"):
        buffer.combine(rows, handle)
        buffer.check()
    buffer = new_buffer(gpu)
    buffer.recover("reference")
    assert_same(buffer.combine(rows, handle)[0], batch.dense())
    assert buffer.backend == "reference"


@pytest.mark.parametrize("options", [{"on_timeout": "fallback"}, {"backend": "check"}], ids=str)
@on_ranks(1)
def test_supervised_calls_cannot_be_captured(gpu, options):
    buffer, batch = new_buffer(gpu, **options), Decoding(gpu)
    handle = batch.dispatch(buffer)[4]
    batch.decode(buffer)
    for call in (lambda: batch.send(buffer), lambda: buffer.dispatch(batch.x, handle)):
        with raises_promptly(BackendUnavailable, *options.values(), "--enforce-eager"):
            captured(call)
    batch.decode(buffer)


@on_ranks(2)
def test_a_variable_moves_an_unedited_program_to_the_reference(rank):
    with variables(backend="reference"):
        buffer = new_buffer(rank, backend=None)
    Batch(rank).round_trip(buffer)
    Decoding(rank).decode(buffer)
    assert buffer.backend == "reference" and buffer._session.fast is None


@on_ranks(2)
def test_ranks_must_agree_on_what_a_timeout_does(rank):
    action = ("raise", "mask")[rank.index]
    with raises_promptly(RankMismatch, "on_timeout is raise on rank 0, but mask on rank 1"):
        new_buffer(rank, on_timeout=action)
    with raises_promptly(ArgumentError, "enable_shrink means", "'fallback'"):
        new_buffer(rank, enable_shrink=True, on_timeout="fallback")
    batch = Decoding(rank)
    batch.decode(new_buffer(rank))
    batch.decode(new_buffer(rank, on_timeout="mask"))
    buffer = new_buffer(rank, on_timeout=action)  # Later buffers are local, so the call tells.
    with raises_promptly(RankMismatch, "with on_timeout=mask on rank 1"):
        batch.decode(buffer)
