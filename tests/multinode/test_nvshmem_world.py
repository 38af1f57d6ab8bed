"""How an NVSHMEM world starts, fails and ends. No GPU is used: the driver's calls are replaced."""

import socket
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep_conformance import RankPool
from deep_ep_fast import BackendUnavailable
from deep_ep_fast.cuda.stages import Stages
from deep_ep_fast.rdma.nvshmem import environment, network
from deep_ep_fast.rdma.nvshmem.library import Library
from deep_ep_fast.runtime import discovery, session
from faults import StandIn, die, in_own_group, meet, run_losing
from support import Batch, logged, new_buffer, on_ranks, raises_promptly


def start_on_a_stand_in(store_group, topology, find_stream, policy, *_):
    """Starts NVSHMEM as the fast path would, under a backend that moves its rows on the CPU."""
    stages = Stages(store_group, topology, policy.stage_timeout, find_stream)
    started = network.NvshmemNetwork(stages)
    backend = StandIn(find_stream.__self__.reference_group, topology)
    backend.network, backend.release = started, lambda: started.release(lambda: True)
    return backend


def find_gpu(stages, _):
    stages.device = torch.device("cpu")
    return "one GPU"


@contextmanager
def without_a_driver():
    meet_ranks, begin = discovery.meet, session.Session.__init__

    def remember_group(self, group, *others):
        self.reference_group = group
        begin(self, group, *others)

    with (
        mock.patch.object(
            discovery, "meet", lambda *given: meet_ranks(*given)._replace(has_gpu=True)
        ),
        mock.patch.object(session, "start_cuda_backend", start_on_a_stand_in),
        mock.patch.object(session.Session, "__init__", remember_group),
        mock.patch.object(Stages, "_find_gpu", find_gpu),
        mock.patch.object(network.NvshmemNetwork, "_compile", return_value=None),
        mock.patch.multiple(network, _world=None, _lock=threading.Lock(), _DESTROY_SECONDS=2),
        mock.patch.multiple(
            torch.cuda,
            device=lambda _: nullcontext(),
            mem_get_info=lambda *_: (8 << 30, 8 << 30),
            synchronize=lambda _: None,
        ),
    ):
        yield


@contextmanager
def mocked_nvshmem(release=(3, 4)):
    nvshmem = mock.Mock(Library, release=release, version=f"{release[0]}.{release[1]}.0")
    nvshmem.new_id.return_value = b"id"
    nvshmem.has_started = lambda: nvshmem.join.call_count > nvshmem.finalize.call_count
    with (
        without_a_driver(),
        mock.patch.object(network, "library", return_value=nvshmem),
        mock.patch.object(environment, "library", return_value=nvshmem),
    ):
        yield nvshmem


def fast_buffer(rank, **options):
    return new_buffer(rank, backend="fast", **options)


def first_ranks(rank, count):
    return in_own_group(replace(rank, count=count), f"first {count}")


# ---- Starting


def start_the_real_library(rank):
    """Its bootstrap succeeds, and the rest fails: for want of a GPU, or else by TWO_STAGE."""
    said = "starting NVSHMEM failed on rank 0, rank 1", "cannot set up the GPU or the network"
    with without_a_driver():
        with logged() as messages:
            buffer = new_buffer(rank, backend="auto")
        assert buffer.backend == "reference" and len(messages) == (rank.index == 0)
        with raises_promptly(BackendUnavailable, *said):
            fast_buffer(rank)
        with raises_promptly(BackendUnavailable, "has failed in this process before"):
            fast_buffer(in_own_group(rank, "again"))
    Batch(rank).round_trip(buffer)


def test_a_start_that_fails_in_the_real_library_ends_in_the_fallback():
    with RankPool(2, environment={"NVSHMEM_BOOTSTRAP_TWO_STAGE": "1"}) as pool:
        pool.run(start_the_real_library)


@pytest.mark.parametrize(
    ("fails", "said"), [(True, "failed on rank 1: no card"), (False, "does not end on rank 0")]
)
@on_ranks(2)
def test_ranks_that_wait_inside_nvshmem_are_told_of_the_one_that_failed(cpu, fails, said):
    with mocked_nvshmem() as nvshmem, mock.patch.object(network, "_GRACE_SECONDS", 1):
        is_culprit, is_over = fails and cpu.index == 1, threading.Event()
        blocked = lambda *_: is_over.wait(30)  # noqa: E731
        nvshmem.join.side_effect = BackendUnavailable("no card") if is_culprit else blocked
        with raises_promptly(BackendUnavailable, "starting NVSHMEM", said):
            fast_buffer(cpu, timeout=2)
        is_over.set()


@pytest.mark.parametrize(
    ("hosts", "release", "is_refused"),
    [("aab", (3, 8), True), ("aab", (3, 9), False), ("abc", (3, 3), False)],
)
@on_ranks(3)
def test_unequal_hosts_are_refused_first_where_they_would_fail(cpu, hosts, release, is_refused):
    refusal = raises_promptly(BackendUnavailable, "a has 2 and b has 1", "3.9 or later")
    with (
        mocked_nvshmem(release) as nvshmem,
        mock.patch.object(
            network, "socket", mock.Mock(socket, gethostname=lambda: hosts[cpu.index])
        ),
        refusal if is_refused else nullcontext(),
    ):
        fast_buffer(cpu)
    assert nvshmem.join.called != is_refused


@on_ranks(2)
def test_a_gpu_without_room_for_the_heap_is_refused_first(cpu):
    free = (1023 << 20 if cpu.index else 1024 << 20), 8 << 30  # The two share a GPU.
    with (
        mocked_nvshmem() as nvshmem,
        mock.patch.object(torch.cuda, "mem_get_info", return_value=free),
        raises_promptly(BackendUnavailable, "on rank 1: NVSHMEM's heap needs 512 MiB"),
    ):
        fast_buffer(cpu)
    assert not nvshmem.join.called


@on_ranks(2)
def test_torch_is_kept_off_nvshmem_whoever_starts_first(cpu):
    with mocked_nvshmem() as nvshmem:
        nvshmem.has_started = lambda: cpu.index == 1
        with raises_promptly(BackendUnavailable, "rank 1", "TORCH_SYMMMEM=CUDA") as caught:
            fast_buffer(cpu)
    assert "first" not in str(caught.value)  # Torch would then join a world of the wrong ranks.


# ---- Ending


def test_modules_are_finalized_before_the_library():
    nvshmem = Library()
    nvshmem._c = calls = mock.Mock()
    calls.nvshmemx_cumodule_init.return_value = calls.nvshmemx_cumodule_finalize.return_value = 0
    nvshmem.register(7)
    nvshmem.finalize()
    nvshmem.finalize()
    assert [(name, *(one.value for one in given)) for name, given, _ in calls.mock_calls[1:]] == [
        ("nvshmemx_cumodule_finalize", 7),
        *[("nvshmemx_hostlib_finalize",)] * 2,
    ]


@on_ranks(4)
def test_the_world_ends_with_its_last_buffer_and_other_ranks_start_another(cpu):
    with mocked_nvshmem() as nvshmem:
        buffers = [fast_buffer(cpu), fast_buffer(cpu), fast_buffer(in_own_group(cpu, "second"))]
        time.sleep(0.1 * cpu.index)
        for buffer in buffers:
            assert not nvshmem.finalize.called
            buffer.destroy()
        nvshmem.finalize.assert_called_once()
        if cpu.index < 3:
            assert fast_buffer(first_ranks(cpu, 3)).backend == "fast"
            assert [call.args[1:] for call in nvshmem.join.mock_calls] == [
                (cpu.index, 4),
                (cpu.index, 3),
            ]


@pytest.mark.parametrize(
    ("obstacle", "said"),
    [
        ("undestroyed", "Call destroy() on all its ranks"),
        ("late", "waited 2 s for rank 2"),
        ("stuck GPU", "the GPU of its rank 2 was busy or broken"),
        ("broken GPU", "the GPU of its rank 2 was busy or broken"),
        ("old", "NVSHMEM 3.4 or later"),
    ],
)
@on_ranks(3)
def test_a_world_that_cannot_end_is_explained_and_serves_its_own_ranks(cpu, obstacle, said):
    with mocked_nvshmem((3, 3) if obstacle == "old" else (3, 4)) as nvshmem:
        buffer = fast_buffer(cpu)
        if cpu.index == 2 and obstacle.endswith("GPU"):
            effect = RuntimeError if obstacle == "broken GPU" else lambda _: time.sleep(4)
            torch.cuda.synchronize = mock.Mock(side_effect=effect)  # The context restores it.
        is_late = cpu.index == 2 and obstacle == "late"
        if obstacle != "undestroyed" and not is_late:
            buffer.destroy()
        dist.barrier(cpu.group)
        if is_late:
            buffer.destroy()
        if cpu.index < 2:
            with raises_promptly(BackendUnavailable, "with 3 ranks", "this group's 2", said):
                fast_buffer(first_ranks(cpu, 2))
        assert fast_buffer(in_own_group(cpu, "same")).backend == "fast"
        assert (nvshmem.join.call_count, nvshmem.finalize.call_count) == (1, 0)


def destroy_beside_a_dead_rank(rank, dies_waiting):
    with mocked_nvshmem() as nvshmem:
        buffer = fast_buffer(rank)
        dist.barrier(rank.group)
        if rank.index == 2:
            if dies_waiting:
                threading.Timer(0.3, die).start()
                buffer.destroy()
            die()
        time.sleep(1)
        start = time.monotonic()
        buffer.destroy()
        assert time.monotonic() - start < 8 and not nvshmem.finalize.called
        with raises_promptly(BackendUnavailable, "dead or late", "for rank 2"):
            fast_buffer(first_ranks(rank, 2))
    meet(rank, "done", [0, 1])


@pytest.mark.parametrize("dies_waiting", [False, True])
def test_a_dead_rank_leaves_the_world_standing(dies_waiting):
    run_losing("cpu", [2], destroy_beside_a_dead_rank, dies_waiting)


@on_ranks(2)
def test_a_finalization_that_hangs_is_left_behind(cpu):
    with mocked_nvshmem() as nvshmem:
        nvshmem.finalize.side_effect = lambda: threading.Event().wait()
        fast_buffer(cpu, timeout=2).destroy()
        with raises_promptly(BackendUnavailable, "has failed in this process before"):
            fast_buffer(cpu)
