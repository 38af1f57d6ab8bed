"""The arena, and how much GPU memory the fast path takes."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils import checkpoint

import deep_ep_fast as ep
from decoding import Decoding, captured
from deep_ep_fast.cuda import _native, slot_layout
from faults import eventually
from support import (
    Batch,
    Ops,
    assert_same,
    is_reachable,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    settle_arena,
    variables,
)

MIB = 1 << 20


def used_by_all_ranks(gpu):
    """As the driver counts it. With several GPUs, what this rank's holds."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    _native.await_background_releases(10)
    dist.barrier(gpu.group)
    free, total = torch.cuda.mem_get_info()
    dist.barrier(gpu.group)
    return total - free


def ranks_per_gpu(gpu):
    return -(-gpu.count // torch.cuda.device_count())


def arena_bytes(buffer):
    return buffer.stats()["bytes_held"]["arena"]


@on_ranks(3)
def test_results_and_memory_blocks_lie_where_peers_reach_them(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu, tokens=9000)
    settle_arena(buffer, batch)
    rows, ids, weights, _, handle, _ = batch.dispatch(buffer)
    with buffer.memory():
        with buffer.memory():
            inner = rows + 0
        batch.round_trip(buffer)
        outer = rows + 0
    ordinary = rows + 0
    settle_arena(buffer, Batch(gpu))
    for tensor in (rows, ids, weights, inner, outer):
        assert is_reachable(buffer, tensor), tensor.shape
    assert not is_reachable(buffer, ordinary)
    mixed = (inner, ordinary, rows)[gpu.index]
    assert_same(buffer.combine(mixed, handle, weights.clone())[0], batch.dense())


@on_ranks(2)
def test_a_full_arena_gives_ordinary_tensors(gpu):
    with variables(arena_bytes=64 * MIB):
        buffer = new_buffer(gpu)
    batch = Batch(gpu, tokens=2000)
    kept = [batch.dispatch(buffer) for _ in range(12)]
    with buffer.memory():
        spilled = kept[0][0].repeat(8, 1)
    assert arena_bytes(buffer) <= 64 * MIB
    assert is_reachable(buffer, kept[0][0])
    assert not is_reachable(buffer, kept[-1][0]) and not is_reachable(buffer, spilled)
    for rows, *_, handle, _ in kept:
        assert_same(buffer.combine(rows, handle)[0], batch.dense())
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@on_ranks(8)
def test_memory_is_bounded_and_does_not_grow(gpu):
    batch = Batch(gpu, 4096, 7168, experts=256, topk=8)
    x, ids, weights = batch.x, batch.ids, batch.weights
    before = used_by_all_ranks(gpu)
    buffer = new_buffer(gpu)

    def step(tokens):
        batch.x, batch.ids, batch.weights = x[:tokens], ids[:tokens], weights[:tokens]
        rows, _, recv_weights, _, handle, _ = batch.dispatch(buffer)
        buffer.combine(rows.clone() if tokens % 2 else rows, handle, recv_weights)

    for tokens in (4096, 4095, 4096, 4095):
        step(tokens)
    warm, warm_arena = used_by_all_ranks(gpu), arena_bytes(buffer)
    arenas = torch.tensor(warm_arena)
    dist.all_reduce(arenas, group=gpu.group)
    beyond_arena = (warm - before) / ranks_per_gpu(gpu) - int(arenas) / gpu.count
    print(f"{beyond_arena / MIB:.0f} MiB a rank, and an arena of {warm_arena / MIB:.0f} MiB")
    assert beyond_arena <= 256 * MIB

    sizes = random.Random(gpu.index)
    for _ in range(1000):
        step(sizes.randint(0, 4096))
    assert arena_bytes(buffer) == warm_arena
    assert used_by_all_ranks(gpu) <= warm

    # Not back to `before`: torch has loaded kernels and made streams since.
    buffer.destroy()
    freed = (warm - used_by_all_ranks(gpu)) / ranks_per_gpu(gpu)
    assert freed >= int(arenas) / gpu.count + ep.Config().get_nvl_buffer_size_hint(0, gpu.count)


def waited(result):
    result[-1].current_stream_wait()
    return result[0]


@pytest.mark.parametrize("captures", [False, True], ids=["async", "with previous_event"])
@on_ranks(2)
def test_a_host_that_runs_ahead_takes_no_memory_for_each_layer(gpu, captures):  # DeepEP#455
    buffer, batch = new_buffer(gpu), Batch(gpu, 1900, 7168)  # 26 MiB.
    batch.ids[:] = torch.tensor([0, 2])
    handle = batch.dispatch(buffer)[4]

    def peak_of_24_layers(is_async):
        def options():
            previous = buffer.capture() if is_async and captures else None
            return {"async_finish": is_async, "previous_event": previous}

        buffer.release_memory()
        before, x = torch.cuda.memory_reserved(), batch.x
        torch.cuda.reset_peak_memory_stats()
        for layer in range(24):
            if layer == 4:  # Until then the host waits in the driver, to map the arena.
                torch.cuda._sleep(400_000_000)
            rows = waited(buffer.dispatch(x, handle, **options())) / 2
            x = waited(buffer.combine(rows, handle, **options()))
            del rows
        assert_same(x, batch.x)
        return torch.cuda.max_memory_reserved() - before

    synchronous, asynchronous = map(peak_of_24_layers, (False, True))
    print(f"{synchronous / MIB:.0f} MiB when synchronous, and {asynchronous / MIB:.0f} when not")
    assert asynchronous <= 2 * synchronous


@on_ranks(2)
def test_all_streams_share_the_arena(gpu):
    with variables(arena_bytes=256 * MIB):
        buffer = new_buffer(gpu)
    batch = Batch(gpu, 4000)
    wanted, *_, handle, _ = batch.dispatch(buffer)
    wanted, filling = wanted.clone(), [batch.dispatch(buffer) for _ in range(16)]
    assert not is_reachable(buffer, filling[-1][0])
    del filling
    for stream in (None, torch.cuda.Stream(), None):
        for options in ({}, {"async_finish": True}, {"allocate_on_comm_stream": True}):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                results = [waited(buffer.dispatch(batch.x, handle, **options)) for _ in range(3)]
                assert all(is_reachable(buffer, rows) for rows in results)
                assert_same(results[-1], wanted)
                del results


@on_ranks(2)
def test_a_dropped_result_is_not_overwritten_while_the_callers_stream_reads_it(gpu):
    buffer, batch, side = new_buffer(gpu), Batch(gpu, 2000), torch.cuda.Stream()
    settle_arena(buffer, batch)
    wanted, *_, handle, _ = batch.dispatch(buffer)
    wanted, zeros = wanted.clone(), torch.zeros_like(batch.x)
    for way in 3 * ["after an event", "on another stream", "resized"]:
        rows, previous = buffer.dispatch(batch.x, handle)[0], buffer.capture()
        torch.cuda._sleep(40_000_000)
        copy = rows.clone()
        rows = rows.untyped_storage().resize_(0) if way == "resized" else None
        if way == "on another stream":
            with torch.cuda.stream(side):
                buffer.dispatch(zeros, handle)
        else:
            buffer.dispatch(zeros, handle, previous_event=previous, async_finish=True)
        assert_same(copy, wanted)


@on_ranks(2)
def test_tensors_that_outgrow_the_arena_do_not_stay_beyond_its_cap(gpu):
    with variables(arena_bytes=512 * MIB):
        buffer = new_buffer(gpu)
    before = used_by_all_ranks(gpu)
    for step in range(1, 11):
        with buffer.memory():
            torch.empty(step * 100 * MIB, dtype=torch.uint8, device=gpu.device)
    assert (used_by_all_ranks(gpu) - before) / ranks_per_gpu(gpu) <= 512 * MIB


@on_ranks(1)
def test_a_memory_block_gets_what_torch_has_cached(gpu):
    buffer = new_buffer(gpu)
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device=gpu.device)
    with buffer.memory():
        torch.empty(2048 * MIB, dtype=torch.uint8, device=gpu.device)
    assert arena_bytes(buffer) >= 2048 * MIB


@on_ranks(2)
def test_idle_memory_can_be_given_back_and_taken_again(gpu):
    buffer, small, large = new_buffer(gpu), Decoding(gpu), Batch(gpu, 40_000)
    small.decode(buffer), large.dense(), settle_arena(buffer, small)
    kept, *_, handle, _ = small.dispatch(buffer)
    graph, sums = captured(lambda: (buffer.combine(kept, handle)[0], small.step(buffer)))
    before = used_by_all_ranks(gpu)
    for _ in range(3):
        settle_arena(buffer, large)
        in_place = buffer.stats()["calls_in_place"]
        with buffer.memory():
            large.round_trip(buffer)
        assert buffer.stats()["calls_in_place"] > in_place and arena_bytes(buffer) > 200 * MIB
        buffer.release_memory()
        assert arena_bytes(buffer) <= 66 * MIB
        assert (used_by_all_ranks(gpu) - before) / ranks_per_gpu(gpu) <= 66 * MIB
        sums[0].zero_(), sums[1].zero_(), graph.replay()
        assert_same(sums[0], small.dense()), assert_same(sums[1], small.weighted())


@on_ranks(2)
def test_release_memory_needs_no_earlier_call_on_any_backend(rank):
    buffer = new_elastic_buffer(rank)
    buffer.release_memory()
    assert buffer.stats()["bytes_held"]["arena"] == 0
    Batch(rank).round_trip(new_buffer(rank))


@on_ranks(2)
def test_destroy_gives_the_arena_back_by_itself(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu, 40_000)
    settle_arena(buffer, batch)
    used, total = used_by_all_ranks(gpu), torch.cuda.mem_get_info()[1]
    arena = arena_bytes(buffer)
    buffer.destroy()
    eventually(
        lambda: total - torch.cuda.mem_get_info()[0] <= used - 0.9 * ranks_per_gpu(gpu) * arena
    )
    dist.barrier(gpu.group)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, buffer, routing):
        rows, *_, ctx.handle, _ = buffer.dispatch(**routing | {"x": x})
        ctx.buffer = buffer
        return rows

    @staticmethod
    def backward(ctx, rows):
        return ctx.buffer.combine(rows, ctx.handle)[0], None, None


@on_ranks(2)
def test_a_dispatch_can_be_recomputed_selectively(gpu):  # NVIDIA-NeMo/Automodel#3522
    buffer, batch = new_buffer(gpu), Batch(gpu, 20)
    batch.ids[:] = torch.tensor([0, 2])
    earlier, routing, passes = Batch(gpu, 15), batch.routing(buffer), []
    earlier.ids[:] = torch.tensor([0, 2])
    earlier.dispatch(buffer)

    def policy(_context, _operator, *_arguments, **_keywords):
        return checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    def layer(x):
        with Ops() as ops:
            rows = Dispatch.apply(x, buffer, routing)
        passes.append(ops.seen)
        return rows.square().sum()

    x, contexts = batch.x.clone().requires_grad_(), checkpoint.create_selective_checkpoint_contexts
    checkpoint.checkpoint(
        layer, x, use_reentrant=False, context_fn=partial(contexts, policy)
    ).backward()
    assert len(passes) == 2 and passes[0] == passes[1]
    assert_same(x.grad, 4 * batch.x)


@on_ranks(2)
def test_a_slowly_growing_batch_does_not_pile_up_memory(gpu):
    buffer = new_buffer(gpu)
    for tokens in range(100, 20000, 100):
        num_bytes = Batch(gpu, tokens).dispatch(buffer)[0].nbytes
    assert arena_bytes(buffer) < 6 * num_bytes


@on_ranks(2)
def test_more_than_4_gib_arrive_on_one_rank(gpu):  # DeepEP#489
    with variables(arena_bytes=12 << 30):
        buffer = new_buffer(gpu)
    batch = Batch(gpu, 160_000, 7168)
    batch.ids[:] = torch.tensor([0, 1])
    paths = set()
    for _ in range(3):  # Through the rings at first, and in place once the arena has grown.
        rows, *_, handle, _ = batch.dispatch(buffer)
        paths.add(is_reachable(buffer, rows))
        if gpu.index == 0:
            assert rows.nbytes > 4 << 30
            assert torch.equal(rows[:160_000], batch.x)
        for returned in (rows, rows.clone()):
            assert torch.equal(buffer.combine(returned, handle)[0], batch.x)
        del rows, returned
    assert gpu.index == 1 or paths == {False, True}
    buffer.destroy()
    del batch
    torch.cuda.empty_cache()


@on_ranks(2)
def test_the_most_tokens_that_a_rank_may_have(gpu):
    Batch(gpu, (1 << 20) - gpu.index, hidden=8).round_trip(new_buffer(gpu))


@pytest.mark.parametrize("reserves", [True, False], ids=["with the hint", "without"])
@on_ranks(4)
def test_low_latency_mode_stays_within_its_size_hint(gpu, reserves):
    batch = Decoding(gpu, 128, 7168, experts=256, topk=8, max_tokens=128)
    hint = ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, gpu.count, 256)
    batch.experts(batch.weighted()[:1])  # Loads torch's kernels, which are not ours to count.
    torch.cuda.Stream(priority=-1)  # Nor are its streams.
    before = used_by_all_ranks(gpu)
    buffer = new_buffer(gpu, 0, hint * reserves, low_latency_mode=True)
    for _ in range(20):
        batch.step(buffer)
        batch.send(buffer, use_fp8=True)
    taken = (used_by_all_ranks(gpu) - before) / ranks_per_gpu(gpu)
    print(f"{taken / MIB:.0f} MiB a rank; the hint is {hint / MIB:.0f} MiB")
    assert taken <= hint <= 128 * MIB


def test_the_size_hint_does_not_grow_with_the_experts():  # vllm#57894
    for ranks_per_node, most in ((16, 1400), (8, 6000)):  # Between nodes it has send buffers.
        with variables(ranks_per_node=ranks_per_node):
            hints = {
                ep.Buffer.get_low_latency_rdma_size_hint(2048, 5120, 16, e) for e in (448, 4096)
            }
        assert max(hints) - min(hints) <= 2 * MIB
        assert max(hints) < most * MIB


@pytest.mark.parametrize("isolates", [False, True])
@pytest.mark.parametrize("num_ranks", [4, 32])
def test_the_hint_that_an_error_advises_reserves_enough(num_ranks, isolates):
    hint = slot_layout.hint_for(3 * MIB, num_ranks, isolates)
    assert slot_layout.room_within(hint, num_ranks, isolates) == 3 * MIB


def test_four_nodes_need_less_than_deepep():
    assert (
        ep.Buffer.get_low_latency_rdma_size_hint(512, 7168, 32, 256) < 5800 * MIB
    )  # It has 7,270.


@on_ranks(2)
def test_a_buffer_smaller_than_its_hint_works(rank):  # vllm#57894
    hint = ep.Buffer.get_low_latency_rdma_size_hint(256, 2048, 2, 4)
    buffer = new_buffer(rank, 0, hint - 128, low_latency_mode=True)
    Decoding(rank, 256, max_tokens=256).decode(buffer)
