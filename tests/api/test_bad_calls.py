"""One rank's bad call raises the same class of error on all, and nobody waits for the timeout."""

import pickle
from unittest import mock

import pytest
import torch

import deep_ep_fast as ep
from deep_ep_fast import ArgumentError, CapacityError, RankMismatch
from support import Batch, assert_same, logged, new_buffer, on_ranks, raises_promptly, wide, with_id

FP8 = torch.float8_e4m3fn


# What rank 1 passes instead, the error, and what the message must say.
BAD_DISPATCHES = {
    "no tensor": (lambda b: {"x": None}, ArgumentError, "x must be a dense tensor, not NoneType"),
    "3-D": (lambda b: {"x": b.x[None]}, ArgumentError, "[1, 4, 2048]"),
    "float64": (lambda b: {"x": b.x.double()}, ArgumentError, "bfloat16 or float16 or float32"),
    "no width": (lambda b: {"x": b.x[:, :0]}, ArgumentError, "hidden size of 0"),
    "scaled bf16": (lambda b: {"x": (b.x, b.weights)}, ArgumentError, "one-byte type"),
    "short scales": (lambda b: {"x": (b.x.to(FP8), b.weights[:3])}, ArgumentError, "x[1]"),
    "short ids": (lambda b: {"topk_idx": b.ids[:3]}, ArgumentError, "[4, top-k], not [3, 2]"),
    "float ids": (lambda b: {"topk_idx": b.weights}, ArgumentError, "int64 or int32"),
    "other device": (lambda b: {"topk_idx": b.ids.to("meta")}, ArgumentError, "is on meta"),
    "narrow weights": (lambda b: {"topk_weights": b.weights[:, :1]}, ArgumentError, "[4, 2]"),
    "no layout": (lambda b: {"is_token_in_rank": None}, ArgumentError, "is_token_in_rank"),
    "id E": (lambda b: {"topk_idx": with_id(b, 6)}, ArgumentError, "topk_idx[2, 1] is 6"),
    "id -2": (lambda b: {"topk_idx": with_id(b, -2)}, ArgumentError, "topk_idx[2, 1] is -2"),
    "id 2^32": (lambda b: {"topk_idx": with_id(b, 1 << 32)}, ArgumentError, "is 4294967296"),
    "alignment": (lambda b: {"expert_alignment": 0}, ArgumentError, "expert_alignment"),
    "negative rows": (lambda b: {"num_worst_tokens": -1}, ArgumentError, "num_worst_tokens"),
    "config": (lambda b: {"config": 20}, ArgumentError, "config must be a Config"),
    "event": (lambda b: {"previous_event": True}, ArgumentError, "previous_event"),
    "uneven experts": (
        lambda b: {"num_tokens_per_expert": wide(b.ids, 8)},
        ArgumentError,
        "8 experts cannot be divided evenly among 3 ranks",
    ),
    "too wide": (lambda b: {"x": wide(b.x, 4, 65537)}, CapacityError, "65,537"),
    "too long": (lambda b: {"x": wide(b.x, 1 << 30, 2048)}, CapacityError, "1,048,576"),
    "too many slots": (lambda b: {"topk_idx": wide(b.ids, 4, 65)}, CapacityError, "top-k is 65"),
    "too many experts": (
        lambda b: {"num_tokens_per_expert": wide(b.ids, 4098)},
        CapacityError,
        "4,096",
    ),
    # DeepEP#208
    "other width": (lambda b: {"x": b.x[:, :1024]}, RankMismatch, "2048 on rank 0, but 1024"),
    "other type": (lambda b: {"x": b.x.half()}, RankMismatch, "bfloat16 on rank 0, but float16"),
    "fp8": (lambda b: {"x": (b.x.to(FP8), b.weights)}, RankMismatch, "but float8_e4m3fn"),
    "other top-k": (
        lambda b: {"topk_idx": b.ids[:, :1], "topk_weights": b.weights[:, :1]},
        RankMismatch,
        "top-k is 2 on rank 0, but 1",
    ),
    "no weights": (lambda b: {"topk_weights": None}, RankMismatch, "topk_weights is float32"),
    "other experts": (
        lambda b: {"num_tokens_per_expert": wide(b.ids, 12)},
        RankMismatch,
        "experts is 6 on rank 0, but 12",
    ),
}

BAD_COMBINES = {
    "row count": (lambda rows, _: {"x": rows[1:]}, ArgumentError, "x must have the shape"),
    "fp8": (lambda rows, _: {"x": rows.to(FP8)}, ArgumentError, "float8_e4m3fn"),
    "no handle": (lambda *_: {"handle": ()}, ArgumentError, "what dispatch returned"),
    "bias": (lambda rows, _: {"bias": rows[:1, :5]}, ArgumentError, "bias must have the shape"),
    "three biases": (lambda rows, _: {"bias": (rows,) * 3}, ArgumentError, "one tensor or two"),
    "other handle": (lambda _, other: {"handle": other}, RankMismatch, "different dispatches"),
    "other width": (lambda rows, _: {"x": rows[:, :8]}, RankMismatch, "2048 on rank 0, but 8"),
}


@pytest.mark.parametrize("name", BAD_DISPATCHES)
@on_ranks(3, fresh=False)
def test_a_bad_dispatch_raises_on_all_ranks_and_leaves_the_buffer_usable(rank, name):
    changes, error_class, fragment = BAD_DISPATCHES[name]
    buffer, batch = new_buffer(rank), Batch(rank)
    with raises_promptly(error_class, "dispatch", "rank 1", fragment):
        batch.dispatch(buffer, **changes(batch) if rank.index == 1 else {})
    batch.round_trip(buffer)


@pytest.mark.parametrize("name", BAD_COMBINES)
@on_ranks(3, fresh=False)
def test_a_bad_combine_fails_the_buffer_until_it_is_recovered(rank, name):
    changes, error_class, fragment = BAD_COMBINES[name]
    buffer, batch = new_buffer(rank), Batch(rank, topk=6)
    rows, *_, handle, _ = batch.dispatch(buffer)
    other = batch.dispatch(buffer)[4]
    call = {"x": rows, "handle": handle} | (changes(rows, other) if rank.index == 1 else {})
    with logged() as messages, raises_promptly(error_class, "combine", "rank 1", fragment):
        buffer.combine(**call)
        buffer.check()
    assert any(fragment in message for message in messages)
    with raises_promptly(error_class, fragment):
        batch.dispatch(buffer)

    buffer.recover()
    assert_same(buffer.combine(rows, handle)[0], batch.dense())


@pytest.mark.parametrize(("ranks", "experts"), [(3, 8), (4, 2)])
def test_experts_that_do_not_divide_are_a_value_error(pool, ranks, experts):  # vllm#52435
    pool.run(layout_of_uneven_experts, experts, num_ranks=ranks)


def layout_of_uneven_experts(rank, experts):
    with pytest.raises(ValueError, match=f"{experts} experts cannot be divided evenly"):
        Batch(rank, experts=experts).dispatch(new_buffer(rank))


@on_ranks(2)
def test_layout_takes_a_bad_id_for_an_empty_slot(rank):
    ids = torch.tensor([[4, 1], [-2, 1 << 40], [3, 3]], device=rank.device)
    per_rank, per_node, per_expert, in_rank, _ = new_buffer(rank).get_dispatch_layout(ids, 4)
    assert (per_rank.tolist(), per_node, per_expert.tolist()) == ([1, 1], None, [0, 1, 0, 2])
    assert in_rank.tolist() == [[True, False], [False, False], [False, True]]


@on_ranks(4)
def test_a_rank_in_another_operation_is_named(rank):  # DeepEP#570
    buffer, batch = new_buffer(rank), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(buffer)
    with raises_promptly(RankMismatch, "rank 0 called combine, but rank 2 called dispatch"):
        batch.dispatch(buffer) if rank.index == 2 else buffer.combine(rows, handle)
        buffer.check()
    with pytest.raises(RankMismatch):  # Also on rank 2, whose peers cannot take their call back.
        buffer.check()


@on_ranks(2)
def test_too_few_rows_fail_all_ranks(rank):  # sglang#5014, DeepEP#165
    buffer, batch = new_buffer(rank), Batch(rank, tokens=(9, 1)[rank.index], topk=4)
    with raises_promptly(CapacityError, "rank 1", "10 rows arrive", "num_worst_tokens is 8"):
        batch.dispatch(buffer, num_worst_tokens=(10, 8)[rank.index])
        buffer.check()
    buffer.recover()
    batch.round_trip(buffer, num_worst_tokens=10)


@on_ranks(2)
def test_a_call_that_fails_on_the_gpu_gives_empty_slots_and_nan(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu)
    routing = batch.routing(buffer, topk_idx=with_id(batch, 99) if gpu.index else batch.ids)
    batch.round_trip(buffer, num_worst_tokens=8)  # Nothing below has to allocate and wait.
    torch.cuda._sleep(500_000_000)  # Both calls are queued before the first one fails.
    rows, ids, weights, _, handle, _ = buffer.dispatch(**routing, num_worst_tokens=8)
    combined, combined_weights, _ = buffer.combine(rows, handle, weights)
    with raises_promptly(ArgumentError, "rank 1", "is 99"):
        buffer.check()
    assert (ids == -1).all() and (weights == 0).all() and (handle[0] == 0).all()
    assert combined.isnan().all() and combined_weights.isnan().all()


@on_ranks(2)
def test_cpu_tensors_on_one_rank_are_named(gpu):
    batch = Batch(gpu)
    for backend, error_class in (("auto", RankMismatch), ("fast", ArgumentError)):
        buffer = new_buffer(gpu, backend=backend)
        routing = batch.routing(buffer)
        if gpu.index == 1:
            routing = {name: tensor.cpu() for name, tensor in routing.items()}
        with raises_promptly(error_class, "rank 1"):
            buffer.dispatch(**routing)
        batch.round_trip(buffer)


@on_ranks(2)
def test_running_out_of_memory_on_one_rank_fails_all(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    routing = batch.routing(buffer)
    is_fast = rank.device.type == "cuda"
    maker = "deep_ep_fast.cuda.arena.Arena" if is_fast else "deep_ep_reference.tensors.RowType"
    no_memory = mock.patch(f"{maker}.allocate", side_effect=torch.OutOfMemoryError("no room"))
    with raises_promptly(CapacityError, "rank 1", "no room"):
        with no_memory if rank.index == 1 else logged():
            buffer.dispatch(**routing)
        buffer.check()
    buffer.recover()
    batch.round_trip(buffer)


def test_errors_survive_pickling():
    for name in ep.__all__:
        error_class = getattr(ep, name)
        if isinstance(error_class, type) and issubclass(error_class, Exception):
            copy = pickle.loads(pickle.dumps(error_class("the cause")))
            assert (type(copy), str(copy)) == (error_class, "the cause")
            assert isinstance(copy, ep.EPError) and isinstance(copy, RuntimeError)
    assert pickle.loads(pickle.dumps(ep.PeerTimeout("", {5, 2}))).missing_ranks == [2, 5]
