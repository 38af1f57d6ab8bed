"""A bad, skipped or mismatched low-latency call ends in the same named error on every rank."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding
from deep_ep_conformance import RankPool
from deep_ep_fast import ArgumentError, CapacityError, PeerTimeout, RankMismatch
from deep_ep_fast.cuda import torch_calls
from support import (
    Batch,
    assert_can_still_compute,
    assert_same,
    impatient_buffer,
    new_buffer,
    on_ranks,
    raises_promptly,
    times_out,
    with_id,
)

MAX = "num_max_dispatch_tokens_per_rank"

# What rank 1 passes instead, the error, and what the message must say.
BAD_DISPATCHES = {
    "no tensor": (lambda b: {"x": None}, ArgumentError, "x must be a dense tensor, not NoneType"),
    "float64": (lambda b: {"x": b.x.double()}, ArgumentError, "bfloat16 or float16 or float32"),
    "short ids": (lambda b: {"topk_idx": b.ids[:3]}, ArgumentError, "[4, top-k], not [3, 2]"),
    "uneven experts": (lambda b: {"num_experts": 8}, ArgumentError, "8 experts cannot be divided"),
    "bare ue8m0": (lambda b: {"use_fp8": True, "use_ue8m0": True}, ArgumentError, "round_scale"),
    "statistics": (
        lambda b: {"cumulative_local_expert_recv_stats": b.ids[0, :1]},
        ArgumentError,
        "cumulative_local_expert_recv_stats",
    ),
    "no room": (lambda b: {MAX: 0}, ArgumentError, MAX),
    "past the limit": (lambda b: {MAX: 1 << 21}, CapacityError, "1,048,576"),
    # DeepEP#165
    "too many tokens": (
        lambda b: {"x": b.x.repeat(3, 1)[:9], "topk_idx": b.ids.repeat(3, 1)[:9]},
        CapacityError,
        f"x has 9 tokens, but {MAX} is 8",
    ),
    # verl#7524
    "id E": (lambda b: {"topk_idx": with_id(b, 6)}, ArgumentError, "topk_idx[2, 1] is 6"),
    "id -2": (lambda b: {"topk_idx": with_id(b, -2)}, ArgumentError, "topk_idx[2, 1] is -2"),
    "id 2^32": (lambda b: {"topk_idx": with_id(b, 1 << 32)}, ArgumentError, "is 4294967296"),
    # DeepEP#208
    "smaller M": (lambda b: {MAX: 4}, RankMismatch, f"{MAX} is 8 on rank 0, but 4 on rank 1"),
    "M that needs memory": (lambda b: {MAX: 999}, RankMismatch, "8 on rank 0, but 999 on rank 1"),
    "hidden": (lambda b: {"x": b.x[:, :1024]}, RankMismatch, "2048 on rank 0, but 1024 on rank 1"),
    "experts": (lambda b: {"num_experts": 12}, RankMismatch, "6 on rank 0, but 12 on rank 1"),
    "top-k": (lambda b: {"topk_idx": b.ids[:, :1]}, RankMismatch, "2 on rank 0, but 1 on rank 1"),
    "fp8": (lambda b: {"use_fp8": True}, RankMismatch, "but use_fp8=True on rank 1"),
}

BAD_COMBINES = {
    "no handle": (lambda b: {"handle": None}, ArgumentError, "not NoneType"),
    "flat rows": (lambda b: {"x": b.x}, ArgumentError, "[2, 24, hidden], not [4, 2048]"),
    "weights": (lambda b: {"topk_weights": b.weights[:3]}, ArgumentError, "topk_weights"),
    "out": (lambda b: {"out": b.x.float()}, ArgumentError, "out must be bfloat16"),
    "broadcast out": (lambda b: {"out": b.x[:1].expand(4, -1)}, ArgumentError, "broadcast"),
    "unasked zero_copy": (lambda b: {"zero_copy": True}, ArgumentError, "get_next_low_latency"),
    "id E": (lambda b: {"topk_idx": with_id(b, 6)}, ArgumentError, "topk_idx[2, 1] is 6"),
    "other expert": (
        lambda b: {"topk_idx": with_id(b, min({0, 1, 2} - {*b.ids[2].tolist()}))},
        ArgumentError,
        "did not send that token to that expert",
    ),
}


def recovers(buffer, batch):
    buffer.recover()
    batch.decode(buffer)


@pytest.mark.parametrize("name", BAD_DISPATCHES)
@on_ranks(3, fresh=False)
def test_one_ranks_bad_dispatch_raises_on_all(rank, name):
    change, error_class, fragment = BAD_DISPATCHES[name]
    buffer, batch = new_buffer(rank), Decoding(rank)
    batch.decode(buffer)
    with raises_promptly(error_class, "low_latency_dispatch", "rank 1", fragment):
        batch.send(buffer, **change(batch) if rank.index == 1 else {})
        buffer.check()
    recovers(buffer, batch)


@pytest.mark.parametrize("name", BAD_COMBINES)
@on_ranks(3, fresh=False)
def test_one_ranks_bad_combine_raises_on_all(rank, name):
    change, error_class, fragment = BAD_COMBINES[name]
    buffer, batch = new_buffer(rank), Decoding(rank)
    rows, _, handle, _, _ = batch.send(buffer)
    buffer.check()
    with raises_promptly(error_class, "low_latency_combine on rank 1", fragment):
        batch.collect(
            buffer, rows, **{"handle": handle} | (change(batch) if rank.index == 1 else {})
        )
        buffer.check()
    buffer.recover()
    assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())


@on_ranks(2, fresh=False)
def test_a_mistake_that_all_ranks_make_leaves_the_buffer_usable(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    with raises_promptly(CapacityError, "x has 4 tokens"):
        batch.send(buffer, **{MAX: 3})
    batch.decode(buffer)


@on_ranks(2, fresh=False)
def test_a_rank_that_runs_out_of_memory_tells_its_peers(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu)
    batch.decode(buffer)
    lack = mock.patch.object(torch_calls, "empty", side_effect=torch.OutOfMemoryError("full"))
    with lack if gpu.index == 1 else nullcontext(), raises_promptly(CapacityError, "rank 1: full"):
        batch.send(buffer)
        buffer.check()
    recovers(buffer, batch)


@on_ranks(2, fresh=False)
def test_handles_of_different_dispatches_are_refused(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    rows, _, handle, _, _ = [batch.send(buffer), batch.send(buffer)][rank.index]
    buffer.check()
    with raises_promptly(RankMismatch, "handles of different dispatches"):
        batch.collect(buffer, rows, handle)
        buffer.check()
    recovers(buffer, batch)


@pytest.mark.parametrize("other", ["dispatch", "low_latency_combine"])
@on_ranks(2, fresh=False)
def test_a_rank_in_another_call_is_named(rank, other):
    buffer, batch = new_buffer(rank), Decoding(rank)
    rows, _, handle, _, _ = batch.send(buffer)
    buffer.check()
    with raises_promptly(RankMismatch, "rank 0 called low_latency_dispatch", f"1 called {other}"):
        if rank.index == 0:
            batch.send(buffer)
        elif other == "dispatch":
            Batch(rank).dispatch(buffer)
        else:
            batch.collect(buffer, rows, handle)
        buffer.check()
    recovers(buffer, batch)


@pytest.mark.parametrize("skipped", ["low_latency_dispatch", "low_latency_combine"])
@on_ranks(3)
def test_a_skipped_call_is_reported(rank, skipped):  # DeepEP#704
    buffer, batch = impatient_buffer(rank), Decoding(rank)
    rows, _, handle, _, _ = batch.send(new_buffer(rank))
    buffer.check()
    dist.barrier(rank.group)
    if rank.index != 1:
        with times_out(f"{skipped}: ", "for rank 1.") as caught:
            if skipped == "low_latency_dispatch":
                assert batch.send(buffer)[1].tolist() == [0, 0]
            else:
                assert batch.collect(buffer, rows, handle)[0].isnan().all()
            buffer.check()
        assert caught.value.missing_ranks == [1]
        with raises_promptly(PeerTimeout, "for rank 1."):
            batch.send(buffer)
        assert_can_still_compute(rank)
    dist.barrier(rank.group)
    recovers(new_buffer(rank), batch)


def decode_beside_an_all_reduce(rank):
    buffer, batch = new_buffer(rank), Decoding(rank, 128, max_tokens=128)
    weights, side = torch.ones(1 << 24, device=rank.device), torch.cuda.Stream()
    dist.all_reduce(weights, group=rank.group)
    batch.decode(buffer)  # Also warms up, since loading a kernel can wait for a running one.
    torch.cuda.synchronize()

    def reduce():
        with torch.cuda.stream(side):
            return dist.all_reduce(weights, group=rank.group, async_op=True)

    if rank.index == 0:
        work, sums = reduce(), batch.step(buffer)
    else:
        sums, work = batch.step(buffer), reduce()
    work.wait()
    buffer.check()
    assert_same(sums, batch.weighted())
    assert (weights == 4).all()


@pytest.mark.gpu
def test_nccl_in_the_opposite_order_does_not_deadlock(shared_gpu):  # vllm#32860
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # The default, but MPS lowers it.
    with RankPool(2, "cuda", "nccl", queues) as pool:
        pool.run(decode_beside_an_all_reduce)
