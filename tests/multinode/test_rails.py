"""DEEP_EP_FAST_RAIL_ONLY, on a network that joins only the ranks with the same local index."""

import ctypes
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
import late_network
import stub_cuda
from decoding import Decoding, captured
from deep_ep_conformance import Rank, RankPool, Target, check_random_cases
from deep_ep_fast.cuda import _native
from deep_ep_fast.cuda.stages import Stages
from deep_ep_fast.rdma.nvshmem import environment, network
from deep_ep_fast.rdma.nvshmem.library import Library, library
from deep_ep_reference import Topology
from deep_ep_reference.rendezvous import meet_group
from faults import in_own_group
from support import Batch, assert_same, new, on_ranks, raises_promptly, variables, with_id

NODES = "AABBAB"  # The rails are (0, 2), (1, 3) and (4, 5).
CUT = {"LATE_NETWORK_RAILS": "1"}
ON_RAILS = CUT | {"DEEP_EP_FAST_RAIL_ONLY": "1"}


@pytest.fixture(scope="module")
def six_stubs(stub_driver):
    with RankPool(6, environment=stub_driver) as pool:
        yield pool


@pytest.fixture(
    params=[
        pytest.param("six_stubs", marks=pytest.mark.busy, id="stub"),
        pytest.param("gpu_pool", marks=pytest.mark.gpu, id="gpu"),
    ]
)
def ranks(request):
    return request.getfixturevalue(request.param)


def on_rails(rank: Rank, nodes: str = NODES, given: dict[str, str] = ON_RAILS, **options):
    with mock.patch.dict(os.environ, given), late_network.in_place():
        return new(rank, "Buffer", node_id=nodes[rank.index], **options)


def assert_kept_to_rails(buffer: ep.Buffer) -> None:
    """A cut link counts what it is given too."""
    links = buffer._session.fast.network
    counts = links.counts()
    assert any(counts["puts"]) and not any(counts["refused"])
    assert links.off_rail() and not any(counts["bytes"][other] for other in links.off_rail())


def elastic_round_trip(rank: Rank, batch: Batch) -> None:
    """Without a host sync, so with all links it would take the decode protocol."""
    buffer, sizes = new(rank, "ElasticBuffer"), (None, None, batch.num_experts)
    rows, _, _, handle, _ = buffer.dispatch(
        batch.x, batch.ids, *sizes, num_max_tokens_per_rank=8, do_cpu_sync=False
    )
    sums = buffer.combine(rows, handle)[0]
    buffer.barrier()
    buffer.check()
    assert_same(sums, batch.dense())


@pytest.mark.parametrize("mode", ["throughput", "elastic"])
def test_generated_cases_equal_the_reference(ranks, mode):
    topologies = [[0, 0, 1, 1, 0, 1], [2, 1, 0, 0, 1, 2]]
    given = {name: [value] for name, value in ON_RAILS.items()}
    if ranks.size == 6:
        target, count = Target("stub_cuda", variables=given), 4
        sizes = {"max_tokens": 40, "max_elements": 1 << 13}
    else:
        fast = {"backend": "fast", "timeout": 30}
        target, count = Target("late_network", "cuda", options=fast, variables=given), 24
        sizes, topologies = {"max_tokens": 140}, [*topologies, [0] * 4 + [1] * 4]
    ran = check_random_cases(
        ranks, target, count, shrinks=False, mode=mode, topologies=topologies, **sizes
    )
    assert ran.total() == count


def make_mistakes(rank: Rank) -> None:
    """Rank 0 hears of rank 3 only through rank 1."""
    buffer, batch = on_rails(rank, num_rdma_bytes=1 << 26, low_latency_mode=True), Decoding(rank)
    for bad, error_class, said in (
        ({"topk_idx": with_id(batch, 12)}, ep.ArgumentError, "rank 3: topk_idx[2, 1] is 12"),
        ({"x": None}, ep.ArgumentError, "rank 3: x must be"),
        ({"x": batch.x[:, :1024]}, ep.RankMismatch, "but 1024 on rank 3"),
    ):
        with raises_promptly(error_class, said):
            batch.dispatch(buffer, **bad if rank.index == 3 else {})
    refused = ep.ArgumentError, "needs a link between every pair", "DEEP_EP_FAST_RAIL_ONLY"
    for call in (
        lambda: batch.send(buffer),
        lambda: batch.send(buffer) if rank.index == 3 else batch.dispatch(buffer),
        lambda: buffer.low_latency_update_mask_buffer(1, True),
        buffer.low_latency_clean_mask_buffer,
        lambda: new(rank, "Buffer", enable_shrink=True),
    ):
        with raises_promptly(*refused):
            call()
    batch.round_trip(buffer)
    elastic_round_trip(rank, batch)
    assert buffer.stats()["bytes_held"]["receive buffers"] == 0
    assert_kept_to_rails(buffer)


def test_one_ranks_mistake_is_every_ranks_error(ranks):
    ranks.run(make_mistakes, num_ranks=6)


def wait_for_a_late_gateway(rank: Rank) -> None:
    """Ranks 2 and 5 also lack the header of rank 1, which rank 3 would relay.

    Only rank 0 has a short timeout. The others must hear of its failure, 3 and 5 through rank 2.
    """
    patient, batch = on_rails(rank), Batch(rank, hidden=128)
    buffer = new(rank, "Buffer", timeout=1.5) if rank.index == 0 else patient
    batch.round_trip(patient)
    dist.barrier(rank.group)
    if rank.index == 3:
        dist.barrier(rank.group)
    with raises_promptly(ep.PeerTimeout) as caught:
        batch.round_trip(buffer)
    awaited = buffer._session.fast.launcher.report.earliest_wait()
    if rank.index != 3:
        dist.barrier(rank.group)
        assert awaited.awaited == [3], awaited.awaited
    assert caught.value.missing_ranks == [3], caught.value
    patient.recover()
    batch.round_trip(patient)
    assert_kept_to_rails(patient)


def test_a_late_rank_alone_is_named_and_recovery_works(ranks):
    ranks.run(wait_for_a_late_gateway, num_ranks=6)


def cut_a_rail(rank: Rank) -> None:
    """No rank of the second node then hears of rank 0."""
    patient, batch = on_rails(rank), Batch(rank, hidden=128)
    buffer, links = new(rank, "Buffer", timeout=1.5), patient._session.fast.network
    batch.round_trip(patient)
    dist.barrier(rank.group)
    links.set_cut(2, rank.index == 0)
    with raises_promptly(ep.PeerTimeout, "its data did not arrive") as caught:
        batch.round_trip(buffer)
    assert caught.value.missing_ranks == [0], caught.value


@pytest.mark.busy
def test_a_cut_rail_is_named(six_stubs):
    six_stubs.run(cut_a_rail)


def start_wrongly(rank: Rank) -> None:
    with raises_promptly(ep.BackendUnavailable, "the first exchange failed"):
        on_rails(rank, given=CUT, timeout=1)
    with raises_promptly(ep.BackendUnavailable, "nodes of one size", "4 ranks and another 2"):
        on_rails(in_own_group(rank, "unequal"), "AAAABB")
    one_node = on_rails(in_own_group(rank, "one node"), "AAAAAA", {"DEEP_EP_FAST_RAIL_ONLY": "1"})
    Decoding(rank, hidden=128).decode(one_node)


@pytest.mark.busy
def test_rails_need_the_setting_and_equal_nodes_and_one_node_ignores_it(six_stubs):
    six_stubs.run(start_wrongly)


@pytest.mark.parametrize(
    ("value", "error_class", "said"),
    [
        (1, ep.RankMismatch, "but 1 on rank 1. Give all ranks the same DEEP_EP_FAST_RAIL_ONLY."),
        ("yes", ep.ArgumentError, "rank 1: DEEP_EP_FAST_RAIL_ONLY must be one of 0, 1"),
    ],
)
@on_ranks(2)
def test_ranks_must_agree_on_the_setting(cpu, value, error_class, said):
    with variables(rail_only=value if cpu.index else 0), raises_promptly(error_class, said):
        new(cpu, "Buffer")


# ---- NVSHMEM


@contextmanager
def nvshmem_with_a_heap(rank: Rank):
    """Its heap is one allocation of the stub driver. Each rank's region has another offset."""
    nvshmem, stub = mock.Mock(Library, release=(3, 4)), stub_cuda.install()
    heap, nvshmem.variables = ctypes.c_uint64(), {}
    assert stub._driver.cuMemAlloc_v2(ctypes.byref(heap), ctypes.c_size_t(1 << 20)) == 0
    offsets = iter(range(64 * rank.index, 1 << 20, 4096))
    nvshmem.allocate = lambda _: heap.value + next(offsets)
    nvshmem.new_id.return_value = bytes([rank.index])
    nvshmem.has_started.return_value = False
    nvshmem.join.side_effect = lambda *_: nvshmem.variables.update(os.environ)
    with (
        mock.patch.multiple(network, _world=None, library=lambda: nvshmem),
        mock.patch.object(environment, "library", return_value=nvshmem),
        mock.patch.object(network.NvshmemNetwork, "_compile", return_value=None),
    ):
        yield nvshmem


def start_a_world_for_each_rail(rank: Rank) -> None:
    def start(nodes, is_rail_only=True):
        store_group, topology = meet_group(rank.group, "test", 30), Topology(rank.index, nodes)
        stages = Stages(store_group, topology, 30, torch.cuda.current_stream, is_rail_only)
        return network.NvshmemNetwork(stages)

    nodes = (0, 1, 4), (2, 3, 5)
    has_mps = mock.patch.object(environment, "_finds_mps")
    with (
        nvshmem_with_a_heap(rank) as nvshmem,
        has_mps,
        mock.patch.object(_native, "unmap_foreign") as unmap,
    ):
        groups = [start(nodes), start(nodes[::-1])]
        pe = "AB".index(NODES[rank.index])
        nvshmem.join.assert_called_once_with(bytes([[0, 1, 0, 1, 4, 4][rank.index]]), pe, 2)
        assert nvshmem.variables["NVSHMEM_DISABLE_CUDA_VMM"] == "1"
        assert int(nvshmem.variables["NVSHMEM_SYMMETRIC_SIZE"]) > 2 * 160 << 20
        for number, group in enumerate(groups):
            assert group.pes == [0, 0, 1, 1, 0, 1]
            regions = group.allocate(8, "test", 30)
            ctypes.c_int.from_address(regions[rank.index]).value = 10 * number + rank.index
            dist.barrier(rank.group)
            seen = [ctypes.c_int.from_address(one).value for one in regions if one]
            assert seen == [10 * number + peer for peer in nodes[pe]]
        for other in ((((0, 1, 4), (3, 2, 5)), True), (nodes, False)):
            with raises_promptly(ep.BackendUnavailable, "with other rails"):
                start(*other)
        nvshmem.allocate = lambda _: 0
        with raises_promptly(ep.CapacityError, "Raise NVSHMEM_SYMMETRIC_SIZE"):
            groups[0].allocate(8, "test", 30)
        nvshmem.allocate = lambda _: (
            4096
        )  # As in a heap that can grow, CUDA IPC knows nothing of it.
        with raises_promptly(ep.BackendUnavailable, "needs NVSHMEM_DISABLE_CUDA_VMM=1"):
            groups[0].allocate(8, "test", 30)
        unmapped = []
        nvshmem.finalize.side_effect = lambda: unmapped.append(unmap.call_count)
        for group in groups:
            group.release(lambda: True)
            group.finalize()
        assert unmapped == [2]


@pytest.mark.busy
def test_each_rail_is_a_world_and_a_node_maps_the_heaps(six_stubs):
    six_stubs.run(start_a_world_for_each_rail)


def run_over_nvshmem(rank: Rank) -> None:
    def build(rank):
        with variables(rail_only=1):
            return new(rank, "Buffer", node_id=NODES[rank.index])

    def step():
        rows, *_, handle, _ = batch.dispatch(buffer, num_worst_tokens=6 * 300)
        return buffer.combine(rows, handle)[0]

    buffer, batch = build(rank), Batch(rank, 300, 2048, 384, topk=6)
    assert library()._c.nvshmem_n_pes() == 2
    second = build(in_own_group(rank, "second"))
    for seed in range(20):
        Batch(rank, 10 * seed + rank.index, 2048, 384, topk=6, seed=seed).round_trip(buffer)
    batch.round_trip(second)
    graph, sums = captured(step)
    for _ in range(3):
        graph.replay()
        assert_same(sums, batch.dense())
    with raises_promptly(ep.ArgumentError, "rank 3: x must be"):
        batch.dispatch(buffer, **{"x": None} if rank.index == 3 else {})
    buffer.recover()
    batch.round_trip(buffer)
    for one in (buffer, second):
        one.destroy()
    assert not library().has_started()


@pytest.mark.gpu
def test_over_nvshmem_with_a_world_for_each_rail(shared_gpu):
    with RankPool(6, "cuda") as pool:
        pool.run(run_over_nvshmem, timeout=300)


def test_the_users_heap_size_counts_and_a_shared_gpu_needs_mps(monkeypatch):
    sizes = {"": 5, ".": 5, "1.5G": 3 << 29, " 64m": 64 << 20, "1000": 1000, "1e9": 10**9}
    for given, wanted in sizes.items():
        monkeypatch.setenv("NVSHMEM_SYMMETRIC_SIZE", given)
        assert environment.fixed_heap_bytes(5) == wanted
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ep.BackendUnavailable, match="need MPS"):
        environment.for_rails(5, shares_gpu=True)
