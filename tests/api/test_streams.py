"""Events, the communication stream, and CUDA graphs."""

import itertools
import threading
from unittest import mock

import pytest
import torch

import deep_ep_fast as ep
from deep_ep_conformance.placement import poisoned_allocations
from support import (
    Batch,
    assert_same,
    new,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    raises_promptly,
    settle_arena,
)

LONG_CYCLES = 200_000_000  # A tenth of a second or more.


@on_ranks(2)
def test_the_event_classes(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    rows, *_, handle, event = batch.dispatch(buffer)
    assert event.event is None
    event.current_stream_wait()

    previous = ep.EventOverlap(ep.EventHandle())
    combined, _, event = buffer.combine(rows, handle, previous_event=previous, async_finish=True)
    with event:
        assert isinstance(event.event, ep.EventHandle)
    assert_same(combined, batch.dense())
    assert event.event is not None
    with event(release_handle=True), torch.cuda.stream(buffer.get_comm_stream()):
        pass
    assert event.event is None


@on_ranks(2)
def test_a_call_waits_for_its_input_on_any_stream(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu, tokens=256)
    rows, *_, handle, _ = batch.dispatch(buffer)
    producer = torch.cuda.Stream()
    for uses_event, is_async, on_comm in itertools.product([False, True], repeat=3):
        late = torch.zeros_like(batch.x)
        producer.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(producer if uses_event else None):
            torch.cuda._sleep(LONG_CYCLES // 20)
            late.copy_(batch.x)
            previous = buffer.capture() if uses_event else None
        got, *_, event = buffer.dispatch(
            late,
            handle,
            previous_event=previous,
            async_finish=is_async,
            allocate_on_comm_stream=on_comm,
        )
        event.current_stream_wait()
        assert_same(got, rows)


@on_ranks(2)
def test_a_call_does_not_wait_for_work_after_previous_event(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu)
    rows, *_, handle, _ = batch.dispatch(buffer)
    for _ in range(4):  # The last round has nothing to allocate or map, either of which may wait.
        previous = buffer.capture()
        torch.cuda._sleep(LONG_CYCLES)
        event = buffer.combine(rows, handle, previous_event=previous, async_finish=True)[2]
        event.event.cuda_event.synchronize()
        overlapped = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    assert overlapped


@on_ranks(2)
def test_an_input_may_be_dropped_while_its_call_is_pending(gpu):
    buffer, batch = new_buffer(gpu), Batch(gpu, tokens=256)
    rows, *_, handle, _ = batch.dispatch(buffer)
    with torch.cuda.stream(buffer.get_comm_stream()):
        torch.cuda._sleep(LONG_CYCLES)
    got, *_, event = buffer.dispatch(batch.x.clone(), handle, async_finish=True)
    torch.zeros_like(batch.x)  # Would take the clone's memory, if that were free.
    event.current_stream_wait()
    assert_same(got, rows)


@on_ranks(8)
def test_deterministic_mode_never_overwrites_a_result(gpu):  # DeepEP#589
    buffer, batch = new_buffer(gpu), Batch(gpu, 4096, 4096, experts=64, topk=8)
    wanted, wrong = batch.dense(), 0
    with poisoned_allocations():
        for trip in range(200):
            options = {"async_finish": bool(trip & 1), "allocate_on_comm_stream": bool(trip & 2)}
            routing = batch.routing(buffer)
            previous = buffer.capture() if trip & 4 else None
            rows, *_, handle, event = buffer.dispatch(**routing, previous_event=previous, **options)
            event.current_stream_wait()
            previous = buffer.capture() if trip & 4 else None
            combined, _, event = buffer.combine(rows, handle, previous_event=previous, **options)
            event.current_stream_wait()
            wrong += (combined != wanted).sum()
    assert wrong == 0


@on_ranks(2)
def test_another_thread_may_make_a_call(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(buffer)
    results = []
    backward = threading.Thread(target=lambda: results.append(buffer.dispatch(batch.x, handle)[0]))
    backward.start()
    backward.join()
    assert_same(results[0], rows)


def capture_round_trip(buffer, batch, num_worst_tokens, is_async=False):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        options = {"async_finish": is_async, "allocate_on_comm_stream": is_async}
        rows, ids, _, _, handle, event = batch.dispatch(
            buffer, num_worst_tokens=num_worst_tokens, **options
        )
        event.current_stream_wait()
        with buffer.memory():
            doubled = rows * 2
        combined, _, event = buffer.combine(doubled, handle, **options)
        event.current_stream_wait()
    return graph, ids, handle, combined


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(3)
def test_a_graph_replays_with_new_routing(gpu, is_async):  # sglang#5014
    buffer, batch = new_buffer(gpu), Batch(gpu, tokens=200)
    graph, ids, handle, combined = capture_round_trip(buffer, batch, 600, is_async)
    for seed in range(1, 12):
        fresh = Batch(gpu, tokens=200, seed=seed)
        for name in ("x", "ids", "weights"):
            getattr(batch, name).copy_(getattr(fresh, name))
        graph.replay()
        assert_same(combined, 2 * fresh.dense())
        eager_ids = fresh.dispatch(buffer)[1]
        assert int(handle[0][-1, gpu.index]) == len(eager_ids)
        assert_same(ids[: len(eager_ids)], eager_ids)
        assert (ids[len(eager_ids) :] == -1).all()
        Batch(gpu, tokens=500 * seed).round_trip(buffer)  # The arena grows between replays.


@on_ranks(2)
def test_replays_and_calls_on_other_streams_keep_their_order(gpu):
    buffer, batch, eager = new_buffer(gpu), Batch(gpu, tokens=2000), Batch(gpu, 3000, seed=1)
    graphs = [capture_round_trip(buffer, batch, 4000) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in graphs]
    rows, *_, handle, _ = eager.dispatch(buffer)
    for turn in range(10):
        torch.cuda.synchronize()
        for index, (stream, (graph, *_, replayed)) in enumerate(zip(streams, graphs, strict=True)):
            with torch.cuda.stream(stream):
                replayed.zero_()
                if (turn + gpu.index) % 2 == index:
                    torch.cuda._sleep(LONG_CYCLES // 100)
                graph.replay()
            combined = buffer.combine(rows, handle, async_finish=True)[0]
        buffer.check()
        torch.cuda.synchronize()
        assert_same(combined, eager.dense())
        for *_, replayed in graphs:
            assert_same(replayed, 2 * batch.dense())


@on_ranks(2)
def test_a_replay_with_too_few_rows_is_flagged(gpu):  # sglang#5014
    buffer, batch = new_buffer(gpu), Batch(gpu)
    batch.ids[:] = 2 * gpu.index
    graph, *_, combined = capture_round_trip(buffer, batch, 5)
    graph.replay()
    buffer.check()

    batch.ids[:] = 3
    graph.replay()
    with raises_promptly(ep.CapacityError, "rank 1", "8 rows arrive"):
        buffer.check()
    assert combined.isnan().all()

    buffer.recover()
    batch.ids[:] = 2 * gpu.index
    graph.replay()
    assert_same(combined, 2 * batch.x)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@on_ranks(2)
def test_what_cannot_be_captured_says_what_to_do(gpu):  # sglang#5014
    buffer, reference, batch = new_buffer(gpu), new_buffer(gpu, backend="reference"), Batch(gpu)
    settle_arena(buffer, batch)
    routing = batch.routing(buffer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with raises_promptly(ep.ArgumentError, "to a Buffer num_worst_tokens"):
            buffer.dispatch(**routing)
        with raises_promptly(ep.BackendUnavailable, "--enforce-eager"):
            reference.dispatch(**routing, num_worst_tokens=8)
        with raises_promptly(ep.ArgumentError, "topk_idx"):
            buffer.dispatch(**routing | {"topk_idx": batch.x}, num_worst_tokens=8)
    batch.round_trip(buffer)


@on_ranks(2)
def test_torch_compile_does_not_enter_the_library(rank):  # torchtitan#3799
    buffer, elastic, entered = new_buffer(rank), new_elastic_buffer(rank), set()
    deferring, hybrid = new(rank, "EPBuffer"), new(rank, "HybridEPBuffer", 2048, 8, 2)
    later = {"async_with_compute_stream": True, "defer_epilogue": True}

    def layer(x, ids):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 4)
        layout = per_rank, None, in_rank, per_expert
        rows, _, _, _, handle, event = buffer.dispatch(x + 1, None, *layout, async_finish=True)
        event.current_stream_wait()
        x = buffer.combine(rows * 2, handle, previous_event=buffer.capture())[0]
        rows, _, _, handle, _ = elastic.dispatch(x, ids, num_experts=4)
        event = deferring.combine(rows, handle, bias=x, **later)
        x = event.wait()[0]
        rows, *_, handle = hybrid.dispatch_with_permute(hidden=x, topk_idx=ids, num_of_experts=4)
        return hybrid.combine_with_unpermute(hidden=rows + handle[-1], handle=handle)[0]

    from torch._dynamo import convert_frame

    def note(code, *arguments, compile_frame=convert_frame._compile, **options):
        entered.add(code.co_filename)
        return compile_frame(code, *arguments, **options)

    with mock.patch.object(convert_frame, "_compile", note):
        for batch in (Batch(rank, 4), Batch(rank, 7)):
            got = torch.compile(layer, backend="eager")(batch.x, batch.ids)
            assert_same(got, layer(batch.x, batch.ids))
    assert entered == {__file__}
