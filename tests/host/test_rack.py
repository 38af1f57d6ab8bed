"""Hosts that NVLink joins, as in an NVL72 rack. The driver is a stub, and NVML a mock."""

import ctypes
import struct
from contextlib import contextmanager
from unittest import mock

import pynvml
import pytest
import torch

import deep_ep_fast as ep
import stub_cuda
from decoding import Decoding
from deep_ep_conformance import RankPool
from deep_ep_fast.cuda import _native, compiler, fabric, startup
from deep_ep_fast.runtime import discovery
from faults import eventually
from support import is_reachable, logged, on_ranks, raises_promptly, settle_arena, variables

pytestmark = pytest.mark.busy

GPU = "a" * 32


@contextmanager
def nvml(cluster=7, clique=0, state=pynvml.NVML_GPU_FABRIC_STATE_COMPLETED):
    def describe(_gpu, pointer):
        """As NVML lays it out, whatever pynvml believes."""
        ctypes.memmove(pointer, struct.pack("3xB12xiIB3x", cluster, 0, clique, state), 28)

    calls = {"nvmlInit": mock.Mock(), "nvmlDeviceGetHandleByUUID": mock.Mock()}
    calls["c_nvmlGpuFabricInfo_t"] = None  # Most versions have it wrong.
    with mock.patch.multiple(pynvml, nvmlDeviceGetGpuFabricInfo=describe, **calls):
        yield


@contextmanager
def in_a_rack(rank, ranks_per_host, **gpu):
    host, driver = f"host {rank.index // ranks_per_host}", stub_cuda.install()
    with (
        nvml(**gpu),
        mock.patch.object(discovery, "host_identity", return_value=host),
        mock.patch.object(startup, "host_identity", return_value=host),
    ):
        yield driver


def test_a_domain_is_a_cluster_and_a_clique():
    def domain(**gpu):
        with nvml(**gpu):
            return fabric.domain(GPU)

    assert len({domain(), domain(clique=1), domain(cluster=8)} - {""}) == 3
    assert domain(cluster=0) == domain(state=pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS) == ""


@pytest.mark.parametrize("obstacle", ["no IMEX channel", "another channel", "another clique"])
@on_ranks(3, fresh=True)
def test_hosts_that_cannot_share_memory_use_the_network(stub, obstacle):
    is_odd_one, lacks_imex = stub.index == 2, "channel" in obstacle
    with in_a_rack(stub, 2, clique=is_odd_one and not lacks_imex) as driver, logged() as messages:
        has_imex, refuses = driver.variable("has_imex"), driver.variable("refuses_imports")
        has_imex.value = not (is_odd_one and obstacle == "no IMEX channel")
        refuses.value = is_odd_one and obstacle == "another channel"
        buffer = stub_cuda.Buffer(stub.group)
        has_imex.value, refuses.value = True, False
    assert buffer._session.topology.nodes == ((0, 1), (2,))
    said = [all(word in one for word in ("rank 2", "NOT_PERMITTED", "IMEX")) for one in messages]
    assert said == [True] * (lacks_imex and stub.index == 0), messages
    Decoding(stub, 3, 128).round_trip(buffer)


@pytest.mark.parametrize("handles", ["fd", "fabric"])
@on_ranks(3, fresh=True)
def test_virtual_memory_serves_in_place_and_is_given_back(stub, handles):
    driver, batch = stub_cuda.install(), Decoding(stub, 3, 128)
    with variables(handles=handles):
        buffer = stub_cuda.Buffer(stub.group)
    settle_arena(buffer, batch)
    assert is_reachable(buffer, batch.dispatch(buffer)[0])
    batch.round_trip(buffer)
    batch.decode(buffer)
    assert driver.variable("num_reserved").value >= 3 * 3  # Regions, arenas and receive buffers.
    buffer.destroy()
    torch.cuda.empty_cache()
    eventually(lambda: driver.variable("num_reserved").value == 0)


@on_ranks(3, fresh=True)
def test_a_receive_buffer_that_one_rank_cannot_map_is_given_back_by_all(stub):
    driver, batch = stub_cuda.install(), Decoding(stub, 3, 128)
    with variables(handles="fabric"):
        buffer = stub_cuda.Buffer(stub.group)
    settle_arena(buffer, batch)
    held, refuses = driver.variable("num_reserved"), driver.variable("refuses_imports")
    _native.await_background_releases(5)
    before, refuses.value = held.value, stub.index == 1
    with raises_promptly(ep.CapacityError, "rank 1: it cannot map the receive buffer"):
        batch.send(buffer)
    refuses.value = False
    eventually(lambda: held.value <= before)
    batch.decode(buffer)


def use_the_whole_rack(rank):
    with in_a_rack(rank, 4) as driver, variables(arena_bytes=(rank.index % 3 != 0) << 26):
        driver.variable("spans_hosts").value = True
        buffer = stub_cuda.Buffer(rank.group, timeout=200)
    assert len(buffer._session.topology.nodes) == 1
    batch = Decoding(rank, 2, 32, topk=64, max_tokens=2)  # More ranks than a warp has lanes.
    batch.round_trip(buffer, config=stub_cuda.Config(1))
    batch.decode(buffer)


def test_seventy_two_ranks_on_eighteen_hosts_are_one_node(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded")
    built = stub_cuda.build(tmp_path, [compiler.Variant.one_node(72)])
    with RankPool(72, environment=built) as pool:
        pool.run(use_the_whole_rack, timeout=300)
