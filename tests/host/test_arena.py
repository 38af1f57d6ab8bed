"""When the arena's memory is reused, and when it goes back. Needs no GPU."""

import gc
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

import stub_cuda
from deep_ep_fast.cuda import _native
from faults import Link, eventually
from support import Batch, assert_same, is_reachable, on_ranks, settle_arena, times_out, variables

pytestmark = pytest.mark.busy


def settled(stub):
    """A buffer whose peers have mapped its arena, and the arguments of a cached dispatch."""
    buffer, batch = stub_cuda.Buffer(stub.group), Batch(stub, 100)
    settle(buffer, handle := batch.dispatch(buffer)[4], batch.x)
    return buffer, batch.x, handle, stub_cuda.install()


def settle(buffer, handle, x):
    for _ in range(4):
        buffer.dispatch(x, handle)


@on_ranks(2)
def test_a_graph_keeps_its_results_memory_while_it_lives(stub):
    buffer, batch, gpu = stub_cuda.Buffer(stub.group), Batch(stub, 600), stub_cuda.install()
    settle(buffer, handle := batch.dispatch(buffer)[4], batch.x)
    eager = address_of(buffer.dispatch(batch.x, handle))
    with gpu.capturing():
        assert [address_of(buffer.dispatch(batch.x, handle)) for _ in range(3)] == [eager] * 3
    assert address_of(buffer.dispatch(batch.x, handle)) != eager
    buffer.release_memory()
    assert buffer.stats()["bytes_held"]["arena"] > 0
    gpu.destroy_graphs()
    buffer.release_memory()
    assert buffer.stats()["bytes_held"]["arena"] == 0


def without_earlier_buffers(stub):
    gc.collect(), dist.barrier(stub.group)
    stub_cuda.install().empty_cache()
    _native.await_background_releases(10)
    return stub_cuda.install()


def address_of(result):
    result[-1].current_stream_wait()
    return result[0].data_ptr()


@pytest.mark.parametrize("captures", [False, True], ids=["async", "with previous_event"])
@on_ranks(2)
def test_asynchronous_calls_reuse_the_memory_of_synchronous_ones_at_once(stub, captures):
    buffer, x, handle, gpu = settled(stub)
    first, before = address_of(buffer.dispatch(x, handle)), buffer.stats()
    gpu.recorded.clear()
    for _ in range(5):
        previous = buffer.capture() if captures else None
        got = buffer.dispatch(x, handle, async_finish=True, previous_event=previous)
        assert address_of(got) == first
        del got
    after = buffer.stats()
    assert after["bytes_held"] == before["bytes_held"]
    assert after["calls_in_place"] == before["calls_in_place"] + 5
    assert (first, 0) not in gpu.recorded


@on_ranks(2)
def test_a_result_that_is_dropped_after_previous_event_is_not_reused_by_that_call(stub):
    buffer, x, handle, _ = settled(stub)
    result = buffer.dispatch(x, handle)
    address, previous = address_of(result), buffer.capture()
    del result  # The caller's stream may still be reading it.
    later = buffer.dispatch(x, handle, async_finish=True, previous_event=previous)
    assert address_of(later) != address
    assert address_of(buffer.dispatch(x, handle, previous_event=buffer.capture())) == address


@on_ranks(2)
def test_a_result_that_is_passed_on_is_not_left_to_record_stream(stub):
    buffer, x, handle, gpu = settled(stub)
    for _ in range(3):
        gpu.recorded.clear()
        address_of(sent := buffer.dispatch(x, handle, async_finish=True))
        address_of(back := buffer.combine(sent[0], handle, async_finish=True))
        assert not {sent[0].data_ptr(), back[0].data_ptr()} & dict(gpu.recorded).keys()
        x = back[0]


@on_ranks(2)
def test_peers_never_write_into_a_memory_block(stub):
    buffer, x, handle, _ = settled(stub)
    with mock.patch.object(buffer._session.fast.arena, "allocate", return_value=None):
        for _ in range(4):
            before = buffer.stats()["calls_in_place"]
            with buffer.memory():
                rows = buffer.dispatch(x, handle)[0]
    assert is_reachable(buffer, rows) and buffer.stats()["calls_in_place"] == before


@on_ranks(2)
def test_results_do_not_pile_up_behind_an_event_that_is_used_again(stub):
    buffer, x, handle, _ = settled(stub)
    previous = buffer.capture()
    assert (
        len({address_of(buffer.dispatch(x, handle, previous_event=previous)) for _ in range(9)}) < 4
    )


@on_ranks(2)
def test_a_result_is_kept_while_the_caller_holds_only_its_storage(stub):
    buffer, x, handle, _ = settled(stub)
    storage = buffer.dispatch(x, handle)[0].untyped_storage()
    previous, address = buffer.capture(), storage.data_ptr()
    del storage
    assert address_of(buffer.dispatch(x, handle, previous_event=previous)) != address


@on_ranks(2)
def test_a_call_on_the_callers_stream_frees_nothing_of_the_other_without_a_record(stub):
    buffer, x, handle, gpu = settled(stub)
    rows = buffer.dispatch(x, handle)[0]
    address = address_of(buffer.combine(rows, handle, async_finish=True))
    buffer.dispatch(x, handle), buffer.dispatch(x, handle)
    assert (address, 0) in gpu.recorded


@on_ranks(2)
def test_peers_write_expanded_rows_in_place_or_else_into_the_staged_ones(stub):
    with variables(arena_bytes=40 << 20):
        buffer, batch = stub_cuda.ElasticBuffer(stub.group), Batch(stub, 800)
    send = partial(buffer.dispatch, batch.x, batch.ids, None, None, 4, do_expand=True)
    for _ in range(4):
        send()
    before, kept = buffer.stats()["calls_in_place"], [send()[0] for _ in range(7)]
    assert is_reachable(buffer, kept[0]) and not is_reachable(buffer, kept[-1])
    assert buffer.stats()["calls_in_place"] == before + 7
    assert_same(kept[0], kept[-1])


@on_ranks(2)
def test_a_graph_keeps_the_group_alive_after_its_buffer_is_dropped(stub):
    buffer, x, handle, gpu = settled(stub)
    with gpu.capturing():
        buffer.dispatch(x, handle)
    session, other = buffer._session, stub_cuda.Buffer(stub.group)
    del buffer
    gc.collect(), other.destroy()
    assert not session.is_released


@on_ranks(2)
def test_a_result_of_another_stream_is_left_to_record_stream(stub):
    buffer, x, handle, gpu = settled(stub)
    gpu.stream = 48
    address = address_of(buffer.dispatch(x, handle))
    gpu.stream = 0
    gpu.recorded.clear()
    buffer.dispatch(x, handle)
    assert gpu.recorded == [(address, 48)]


@on_ranks(2)
def test_inputs_are_held_until_the_caller_has_waited(stub):
    buffer, x, handle, gpu = settled(stub)
    comm = buffer._session.stream().stream_id
    for waits in (True, False):
        event = buffer.dispatch(x, handle, async_finish=True)[-1]
        gpu.recorded.clear()
        if waits:
            event.current_stream_wait()
        del event
        assert gpu.recorded == ([] if waits else [(x.data_ptr(), comm)])


@on_ranks(2)
def test_release_memory_frees_what_is_idle_and_the_next_calls_take_it_again(stub):
    without_earlier_buffers(stub)
    buffer, x, handle, gpu = settled(stub)
    large = Batch(stub, 8000)
    settle(buffer, large_handle := large.dispatch(buffer)[4], large.x)
    kept = buffer.dispatch(x, handle)[0].fill_(3)
    arena, own, mapped = buffer.stats()["bytes_held"]["arena"], *map(gpu.bytes_held, (True, False))
    buffer.release_memory()
    freed = arena - buffer.stats()["bytes_held"]["arena"]
    assert freed >= large.x.nbytes and (kept == 3).all()
    assert gpu.bytes_held() == own - freed and gpu.bytes_held(False) == mapped - freed

    settle(buffer, large_handle, large.x)
    in_place = buffer.stats()["calls_in_place"]
    buffer.dispatch(large.x, large_handle), buffer.combine(kept, handle)
    assert buffer.stats()["calls_in_place"] == in_place + 2


@on_ranks(2)
def test_a_segment_is_not_confirmed_while_its_directory_is_out_of_reach(stub):
    link = Link(stub, 1, 0, stub_cuda.Buffer)
    patient, batch = stub_cuda.Buffer(stub.group), Batch(stub)
    routing = batch.routing(patient)
    link.cut()
    dist.barrier(stub.group)
    with times_out("rank 1"):
        stub_cuda.Buffer(stub.group, timeout=0.5).dispatch(**routing)
        patient.check()
    link.mend()
    patient.recover()
    settle_arena(patient, batch)
    assert is_reachable(patient, batch.dispatch(patient)[0])


@on_ranks(2)
def test_memory_is_freed_only_once_the_peers_have_unmapped_it(stub):
    gpu = without_earlier_buffers(stub)
    before, mapped_before = gpu.bytes_held(), gpu.bytes_held(are_own=False)
    buffer = settled(stub)[0]
    held = gpu.bytes_held()
    assert gpu.bytes_held(are_own=False) > mapped_before
    if stub.index == 0:
        buffer.destroy()
        eventually(lambda: gpu.bytes_held(are_own=False) == mapped_before)
        _native.await_background_releases(0.2)
        assert gpu.bytes_held() == held > before
    dist.barrier(stub.group)
    buffer.destroy()
    eventually(lambda: gpu.bytes_held() == before)


@on_ranks(2)
def test_a_fixed_arena_takes_its_cap_at_once_and_serves_larger_calls_in_place(stub):
    with variables(arena_bytes=(64 << 20) + 1, arena_fixed=1):
        buffer = stub_cuda.Buffer(stub.group)
    for _ in range(2):
        settle_arena(buffer, Batch(stub, 300))
        assert buffer.stats()["bytes_held"]["arena"] == 64 << 20
        assert is_reachable(buffer, Batch(stub, 900).dispatch(buffer)[0])
        buffer.release_memory()
