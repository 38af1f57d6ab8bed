"""Buffers come and go; their results and handles stay."""

import gc
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding
from deep_ep_fast.cuda import _native, peers
from deep_ep_fast.diagnosis import processes
from deep_ep_fast.runtime import registry
from deep_ep_fast.runtime.mpi import unregistered_gloo_group
from deep_ep_reference.waiting import wait_until
from support import (
    SHORT,
    Batch,
    assert_same,
    new,
    new_buffer,
    on_ranks,
    options_for,
    raises_promptly,
)


@on_ranks(2)
def test_one_rank_alone_may_rebuild_its_buffer(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(buffer)
    if rank.index == 1:
        dropped = weakref.ref(buffer)
        buffer = new_buffer(rank, 1 << 30)
        assert dropped() is None
    assert_same(buffer.combine(rows, handle)[0], batch.dense())


@on_ranks(2)
def test_results_and_handles_outlive_destroy(rank):
    buffer, batch = new_buffer(rank, explicitly_destroy=True), Batch(rank, tokens=600)
    rows, *_, handle, event = batch.dispatch(buffer, async_finish=True)
    buffer.destroy()
    buffer.destroy()
    with raises_promptly(ep.EPError, "destroyed"):
        buffer.combine(rows, handle)
    event.current_stream_wait()
    torch.cuda.empty_cache()

    later = new_buffer(rank)
    Batch(rank, tokens=600, seed=1).round_trip(later)
    assert_same(later.combine(rows, handle)[0], batch.dense())


@on_ranks(2)
def test_destroy_from_another_thread_lets_a_waiting_call_finish(rank):
    buffer, batch = new_buffer(rank), Batch(rank, topk=4)
    routing = batch.routing(buffer)
    if rank.index == 0:
        threading.Timer(0.2, buffer.destroy).start()
    else:
        time.sleep(0.6)
    rows = buffer.dispatch(**routing)[0]
    assert_same(rows[4 * rank.index :][:4], batch.x)
    assert registry.sessions[rank.group].is_released == (rank.index == 0)


@on_ranks(1)
def test_the_end_of_a_group_does_not_wait_for_a_watcher_that_takes_a_stack(cpu):
    """The thread that ends it may be taking one too, if its frames held the group last."""
    buffer, is_taking, may_go_on = new_buffer(cpu), threading.Event(), threading.Event()
    watcher = buffer._session.monitor.watcher

    def stack_of(_thread):
        if threading.current_thread() is watcher:
            is_taking.set(), may_go_on.wait(30)
        return []

    with mock.patch.object(processes, "stack_of", stack_of):
        assert is_taking.wait(10)
        (ending := threading.Thread(target=buffer.destroy)).start()
        ending.join(10)
        is_stuck, _ = ending.is_alive(), may_go_on.set()
    assert not is_stuck


@on_ranks(2)
def test_resources_end_with_their_group(rank):
    store = dist.PrefixStore("own", rank.group.get_group_store())
    group = unregistered_gloo_group(store, rank.index, rank.count, timedelta(seconds=30))
    buffer = ep.Buffer(group)
    Batch(rank).round_trip(buffer)
    resources = registry.sessions[group]
    del buffer
    assert not resources.is_released
    del group
    gc.collect()
    assert resources.is_released


@pytest.mark.parametrize("fault", ["absent rank", "bad id"])
@on_ranks(2)
def test_a_failure_does_not_keep_its_group_alive(anywhere, fault):
    store = dist.PrefixStore(fault, anywhere.group.get_group_store())
    group = unregistered_gloo_group(store, anywhere.index, anywhere.count, timedelta(seconds=30))

    def fail(rank):
        batch = Decoding(rank)
        batch.decode(new(rank, "Buffer"))
        buffer = new(rank, "Buffer", timeout=SHORT)
        batch.ids[0, 0] = 99
        with suppress(ep.EPError):
            if fault == "bad id":
                batch.decode(buffer)
            elif rank.index == 0:
                Batch(rank).round_trip(buffer)
            buffer.check()
        dist.barrier(rank.group)

    fail(replace(anywhere, group=group))
    resources = registry.sessions[group]
    assert resources.failure() is not None or anywhere.index == 1
    del group
    assert wait_until(lambda: (gc.collect(), resources.is_released)[1], 5)


@on_ranks(2)
def test_a_rank_may_be_slow_to_collect_an_earlier_group(gpu):
    """Rank 1 still maps the memory that rank 0 has freed."""
    gc.disable()
    try:
        for number in range(4):
            store = dist.PrefixStore(str(number), gpu.group.get_group_store())
            group = unregistered_gloo_group(store, gpu.index, gpu.count, timedelta(seconds=30))
            buffer = ep.Buffer(group, **options_for(gpu))
            Decoding(gpu, hidden=1024 << number).decode(buffer)
            dist.barrier(gpu.group)
            if gpu.index == 0:
                buffer.destroy()
                torch.cuda.empty_cache()
            garbage = [group, buffer]
            garbage.append(garbage)
            del group, buffer, garbage
    finally:
        gc.enable()


def test_garbage_that_keeps_a_peers_memory_from_being_mapped_is_collected():
    class Mapping:
        pass

    def map_memory(address):
        if alive() is not None:
            raise _native.CudaError("cuIpcOpenMemHandle failed with CUDA_ERROR_ALREADY_MAPPED")
        return address

    stale = Mapping()
    stale.cycle, alive = stale, weakref.ref(stale)
    with raises_promptly(_native.CudaError, "has destroyed a group's buffers and this one has not"):
        peers.mapped(map_memory, 7, timeout=1)
    del stale
    assert peers.mapped(map_memory, 7, timeout=1) == 7


@on_ranks(2)
def test_recover_is_harmless_and_can_change_the_backend(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    first = buffer.backend
    rows, *_, handle, _ = batch.dispatch(buffer)
    for backend in (None, "reference", first):
        buffer.recover(backend)
        assert_same(buffer.combine(rows, handle)[0], batch.dense())
        assert buffer.backend == (backend or first)


@on_ranks(2)
def test_the_scratch_buffer_may_be_zeroed(rank):
    buffer, batch = new_buffer(rank, 4 << 20), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(buffer)
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.get_local_buffer_tensor(torch.int32).fill_(7)
    assert buffer.get_local_buffer_tensor(torch.int32, (1, 2), offset=3).tolist() == [[7, 7]]
    assert buffer.get_local_buffer_tensor(torch.float32, (1024, 1024)).device == rank.device
    with pytest.raises(ep.CapacityError):
        buffer.get_local_buffer_tensor(torch.float32, (1024, 1025))
    assert_same(buffer.combine(rows, handle)[0], batch.dense())


def test_the_static_helpers(monkeypatch):
    monkeypatch.setattr(ep.Buffer, "num_sms", 20)
    ep.Buffer.set_num_sms(7)
    assert (
        ep.Buffer.get_dispatch_config(160).num_sms == ep.Buffer.get_combine_config(3).num_sms == 7
    )
    assert 0 < ep.Config().get_nvl_buffer_size_hint(14336, 8) <= 256 << 20
    for bad in (0, "many"):
        with raises_promptly(ep.ArgumentError, "num_sms"):
            ep.Buffer.set_num_sms(bad)
