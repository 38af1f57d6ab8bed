"""With on_timeout="mask", small calls of `EPBuffer` and `ElasticBuffer` go on without a rank."""

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import captured, masks
from deep_ep_reference.spec import elastic as spec
from faults import die, run_losing
from support import SHORT, Batch, assert_same, new, on_ranks, raises_promptly

MAX_TOKENS, LOCAL = 8, 2


def masking_buffer(rank, name="EPBuffer", **options):
    return new(rank, name, num_max_tokens_per_rank=MAX_TOKENS, on_timeout="mask", **options)


def send(buffer, batch, **changes):
    given = {"num_experts": batch.num_experts, "do_cpu_sync": False, "do_expand": True} | changes
    return buffer.dispatch(batch.x, batch.ids, batch.weights, **given)


def step(buffer, batch, **changes):
    rows, _, weights, handle, _ = send(buffer, batch, **changes)
    return buffer.combine(rows, handle, weights)[:2]


def assert_is_without(sums, batch, masked, expands=True):
    is_live = ~torch.isin(batch.ids // LOCAL, batch.ids.new_tensor(masked))
    owners = (batch.ids // LOCAL).where(is_live, -1)
    terms = is_live if expands else torch.stack([(owners == r).any(1) for r in range(4)], 1)
    assert_same(sums[0], batch.x * terms.sum(1, keepdim=True))
    assert_same(sums[1], batch.weights * is_live)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(("name", "expands"), [("EPBuffer", True), ("ElasticBuffer", False)])
@on_ranks(3)
def test_a_masked_rank_sits_out_and_joins_again(anywhere, name, expands, nodes):
    buffer = masking_buffer(anywhere, name, node_id=anywhere.index % nodes)
    batch = Batch(anywhere, 5, 256, topk=4)
    assert_is_without(step(buffer, batch, do_expand=expands), batch, [], expands)
    sent = [None] * 3
    dist.all_gather_object(sent, (batch.x.cpu(), batch.ids.cpu()), anywhere.group)
    if anywhere.index != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        sent[1] = sent[1][0][:0], sent[1][1][:0]
        rows, _, _, handle, _ = send(buffer, batch, do_expand=expands)
        wanted = spec.dispatch(*zip(*sent, strict=True), 3 * LOCAL, do_expand=expands)
        wanted = wanted[anywhere.index].recv_x
        assert_same(rows[: len(wanted)].cpu(), wanted)
        assert handle.psum_num_recv_tokens_per_expert[-1] == sum(
            int((ids // LOCAL == anywhere.index).sum()) for _, ids in sent
        )
        for _ in range(3):
            assert_is_without(step(buffer, batch, do_expand=expands), batch, [1], expands)
    dist.barrier(anywhere.group)
    buffer.low_latency_clean_mask_buffer()
    assert_is_without(step(buffer, batch, do_expand=expands), batch, [], expands)


@pytest.mark.parametrize("silent_from", ["dispatch", "combine"])
@on_ranks(3)
def test_a_timeout_masks_the_silent_rank(anywhere, silent_from):
    batch = Batch(anywhere, 5, 256, topk=4)
    step(masking_buffer(anywhere, allow_multiple_reduction=False), batch)
    buffer = masking_buffer(anywhere, timeout=SHORT, allow_multiple_reduction=False)
    if anywhere.index != 2:
        for _ in range(2):
            assert_is_without(step(buffer, batch), batch, [2])
        assert masks(buffer, anywhere) == [0, 0, 1]
    elif silent_from == "combine":
        send(buffer, batch)
    buffer.check()
    dist.barrier(anywhere.group)
    buffer.recover()
    assert_is_without(step(buffer, batch), batch, [])


@pytest.mark.parametrize("said", ["x has 9 tokens", "handle must be"])
@on_ranks(3)
def test_a_mistake_is_named_without_the_masked_rank(anywhere, said):
    buffer, batch, errs = masking_buffer(anywhere), Batch(anywhere, 5, 256), anywhere.index == 2
    step(buffer, batch)
    buffer.check()
    if anywhere.index != 0:
        buffer.low_latency_update_mask_buffer(0, True)
        with raises_promptly(ep.CapacityError if "9" in said else ep.ArgumentError, "rank 2", said):
            sent = Batch(anywhere, 9, 256) if errs and "9" in said else batch
            rows, _, _, handle, _ = send(buffer, sent)
            buffer.combine(rows, None if errs else handle)
            buffer.check()


@on_ranks(2)
def test_so_is_one_in_a_call_with_too_many_slots_to_mask(anywhere):
    buffer, batch = masking_buffer(anywhere), Batch(anywhere, 5, 256, experts=40, topk=40)
    step(buffer, Batch(anywhere, 5, 256))
    batch.weights = batch.weights[:, anywhere.index :]
    with raises_promptly(ep.ArgumentError, "rank 1", "topk_weights must have the shape"):
        send(buffer, batch)
        buffer.check()


@on_ranks(3)
def test_a_call_that_needs_all_ranks_refuses_routes_that_lack_one(anywhere):
    batch = Batch(anywhere, 5, 256, topk=4)
    step(masking_buffer(anywhere), batch)
    buffer = masking_buffer(anywhere, timeout=SHORT)
    if anywhere.index == 2:
        dist.barrier(anywhere.group)
    handle = send(buffer, batch)[3]
    buffer.check()
    if anywhere.index != 2:
        dist.barrier(anywhere.group)
    (patient := masking_buffer(anywhere)).recover()
    with raises_promptly(ep.RankMismatch, "If it went on without a rank"):
        patient.dispatch(batch.x, handle=handle)
        patient.check()


@on_ranks(2)
def test_a_hybrid_buffer_never_masks(anywhere):
    new(anywhere, "Buffer", on_timeout="mask")
    buffer = new(anywhere, "HybridEPBuffer", 256, 8, LOCAL, on_timeout="mask", timeout=SHORT)
    batch, budget = Batch(anywhere, 5, 256), {"num_permuted_tokens": 64, "non_blocking": True}
    if anywhere.index == 0:
        with raises_promptly(ep.PeerTimeout, "rank 1"):
            buffer.dispatch_with_permute(
                hidden=batch.x, topk_idx=batch.ids, num_of_experts=4, **budget
            )
            buffer.check()
    dist.barrier(anywhere.group)


def serve_without_the_last_rank(rank):
    batch = Batch(rank, 5, 256, topk=4)
    step(masking_buffer(rank), batch)
    buffer = masking_buffer(rank, timeout=SHORT)
    graph, sums = captured(lambda: step(buffer, batch)) if batch.x.is_cuda else (None, None)
    dist.barrier(rank.group)
    if rank.index == 2:
        die()
    for _ in range(3):
        if graph is None:
            sums = step(buffer, batch)
        else:
            graph.replay()
        assert_is_without(sums, batch, [2])
    wider = Batch(rank, 5, 16384, topk=4)  # Needs more memory.
    assert_is_without(step(buffer, wider, num_max_tokens_per_rank=64), wider, [2])


def test_a_server_outlives_a_dead_rank(pool):
    run_losing(pool.device, [2], serve_without_the_last_rank)
