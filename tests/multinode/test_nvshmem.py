"""Starting NVSHMEM, its one world a process, and the largest group that a card holds."""

import _ctypes
import ctypes
import itertools
import os
import struct
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding
from deep_ep_conformance import RankPool
from deep_ep_fast import BackendUnavailable
from deep_ep_fast.cuda import _native, compiler
from deep_ep_fast.rdma.nvshmem import build, environment, network
from deep_ep_fast.rdma.nvshmem.library import Library, library, transports
from faults import in_own_group
from support import Batch, assert_same, logged, new_buffer, raises_promptly


def link_unoptimized(_rank):
    """That is much faster, and needs the same symbols. The flag lasts as long as the process."""
    compiler._FLAGS += ("--Ofast-compile=max",)
    for program, cubin in build.cubins_for(100, 72).items():
        names = compiler.Variant.between_nodes(72).kernels(program)
        assert all(f".text.deep_ep_{name}\0".encode() in cubin for name in names)


@pytest.mark.busy
def test_the_kernels_link_with_nvshmem(tmp_path):
    with RankPool(1, environment={"DEEP_EP_FAST_CACHE_DIR": str(tmp_path)}) as pool:
        pool.run(link_unoptimized, timeout=300)


def test_a_failure_to_link_is_explained(tmp_path, monkeypatch):
    with raises_promptly(BackendUnavailable, "do not link", "sm_90", "kernels"):
        build._link(90, tmp_path / "absent.a", b"no cubin")
    with raises_promptly(BackendUnavailable, "do not link", "sm_990"):
        build._link(990, tmp_path / "absent.a", b"no cubin")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with raises_promptly(BackendUnavailable, "cuda-bindings", "pip install"):
        build._link(90, tmp_path / "absent.a", b"no cubin")


@pytest.mark.parametrize("missing", ["cccl", "cudart"])
def test_missing_headers_are_named(monkeypatch, missing):
    folders = {"cccl": "found", "cudart": "found", missing: None}
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", folders.get)
    with raises_promptly(BackendUnavailable, f"CUDA's {missing} headers", "pip install"):
        build.cubins_for(90, 2)


def test_the_attributes_are_laid_out_as_in_nvshmems_headers():
    """The real library fills them in. Only NVSHMEM's start is replaced."""
    nvshmem, given = Library(), []
    nvshmem._c.nvshmemx_hostlib_init_attr = lambda _, attr: given.append(bytes(attr._obj)) or 0
    nvshmem._c.nvshmemx_init_status = lambda: 2
    nvshmem.join(bytes(range(128)), pe=2, num_pes=5)
    fields = struct.unpack("<I12x I4x I4x Qii 96x", *given)
    assert fields[:3] == (1 << 16 | 144, 1 << 16 | 128, 1 << 16 | 24)
    assert (ctypes.string_at(fields[3], 128), *fields[4:]) == (bytes(range(128)), 2, 5)


def test_no_handshake_message_spans_two_pages_of_the_heap():
    """With IBGDA, its signal could then land first. Each of 8 banks has two messages a rank."""
    nvshmem, page = Library(), 2 << 20
    assert nvshmem._c.nvshmem_align.restype is ctypes.c_void_p
    nvshmem._c = mock.Mock(**{"nvshmem_align.return_value": 3 * page})
    assert nvshmem.allocate(12345) == 3 * page
    assert [one.value for one in nvshmem._c.nvshmem_align.call_args.args] == [page, 12345]
    for num_ranks in range(2, 513):
        message_bytes, rest = divmod(_native.staging_offset(num_ranks, True) - page, 16 * num_ranks)
        assert rest == 0 and page % message_bytes == 0, num_ranks
        assert message_bytes >= 160 + max(512, 4 * (num_ranks + 4096 // num_ranks)), num_ranks


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes its cards, as "name" or "name driver", and the user's variables."""
    monkeypatch.setattr(environment, "_RDMA_DEVICES", tmp_path / "cards")
    monkeypatch.setattr(environment, "_GDRCOPY_DEVICE", tmp_path)
    monkeypatch.setattr(environment, "_GDRCOPY_LIBRARY", "libc.so.6")
    monkeypatch.setattr(library(), "release", (3, 4))
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "lo"})

    def describe(*cards, **variables):
        for name, *drivers in map(str.split, cards):
            (device := tmp_path / "cards" / name / "device").mkdir(parents=True)
            for driver in drivers:
                (tmp_path / driver).mkdir(exist_ok=True)
                (device / "driver").symlink_to(tmp_path / driver)
        os.environ.update(variables)

    return describe


IBGDA = {"NVSHMEM_IB_ENABLE_IBGDA": "1"}
EFA = {
    "NVSHMEM_REMOTE_TRANSPORT": "libfabric",
    "NVSHMEM_LIBFABRIC_PROVIDER": "efa",
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",
}
ALWAYS = {f"NVSHMEM_DISABLE_{feature}": "1" for feature in ("NCCL", "NVLS", "MNNVL")}
ALWAYS["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"


@pytest.mark.parametrize(
    ("cards", "chosen"),
    [
        (["mlx5_0", "mlx5_1"], IBGDA | {"NVSHMEM_HCA_PREFIX": "mlx5_"}),
        (["ibp24s0 mlx5_core", "ibp64s0 mlx5_core"], IBGDA | {"NVSHMEM_HCA_PREFIX": "ibp"}),
        (["rocep1s0 mlx5_core", "irdma0 ice"], IBGDA | {"NVSHMEM_HCA_PREFIX": "rocep1s0"}),
        (["ibp24s0 mlx5_core", "mlx5_0 mlx5_core"], IBGDA | {"NVSHMEM_HCA_PREFIX": ""}),
        (["rocep1s0 bnxt_en", "rdmap2s0 other"], {}),
        (["rdmap16s27 efa"], EFA),
        (["efa_0"], EFA),
    ],
)
def test_the_transport_follows_the_drivers_unless_the_user_has_chosen(machine, cards, chosen):
    machine(*cards)
    assert environment.defaults(is_one_host=False, all_can_map=False) == ALWAYS | chosen
    machine(**dict.fromkeys(chosen, "ucx"))
    with environment.applied(environment.defaults(False, False)):
        assert all(os.environ[name] == "ucx" for name in chosen)
    assert os.environ.keys() - {"PYTEST_CURRENT_TEST"} == {"NCCL_SOCKET_IFNAME", *chosen}


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"NCCL_IB_GID_INDEX": "3", "NCCL_IB_SL": "1"}, {"IB_GID_INDEX": "3", "IB_SL": "1"}),
        ({"NCCL_IB_TC": "106", "NCCL_IB_GID_INDEX": "-1"}, {"IB_TRAFFIC_CLASS": "106"}),
        ({"NCCL_IB_TC": "106", "NVSHMEM_IB_TRAFFIC_CLASS": "0"}, {}),
        ({"NCCL_IB_HCA": "ib1"}, {"HCA_LIST": "ib1,ib10"}),
        ({"NCCL_IB_HCA": "=ib1:2,ib0:1:0"}, {"HCA_LIST": "ib1:2,ib0:1"}),
        ({"NCCL_IB_HCA": "^ib1,"}, {"HCA_LIST": "^ib1,ib10"}),
        ({"NCCL_IB_HCA": "^=ib1"}, {"HCA_LIST": "^ib1"}),
        ({"NCCL_IB_HCA": "^absent"}, {}),
        ({"NCCL_IB_HCA": "ib1", "NVSHMEM_HCA_PE_MAPPING": "ib0:1:8"}, {}),
    ],
)
def test_nccls_network_settings_are_carried_over(machine, variables, chosen):
    machine("ib0", "ib1", "ib10", **variables)
    named = {f"NVSHMEM_{name}": value for name, value in chosen.items()}
    assert environment.defaults(is_one_host=False, all_can_map=False) == ALWAYS | named


@pytest.mark.parametrize(
    ("cards", "variables", "said"),
    [
        ([], {}, "no RDMA network card"),
        (["hfi1_0"], {"NVSHMEM_REMOTE_TRANSPORT": "None"}, "not all GPUs can map"),
        (["mlx5_0"], {"NVSHMEM_DISABLE_P2P": "true"}, "NVSHMEM_DISABLE_P2P is set"),
        (["mlx5_0"], {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "nowhere0"}, "the interfaces are lo"),
        (["mlx5_0"], {"NCCL_SOCKET_IFNAME": "=l"}, "no interface with an IP address"),
        (["mlx5_0"], {"NVSHMEM_HEAP_KIND": "sysmem"}, "the heap must be on the GPU"),
        (["efa_0"], {"NVSHMEM_DISABLE_GDRCOPY": "1"}, "needs GDRCopy"),
    ],
)
def test_what_would_make_nvshmem_exit_is_refused_first(machine, cards, variables, said):
    machine(*cards, **variables)
    with raises_promptly(BackendUnavailable, said):
        environment.defaults(is_one_host=False, all_can_map=False)


def test_nvlink_between_hosts_needs_no_card(machine):
    machine(NVSHMEM_DISABLE_MNNVL="0")
    assert "NVSHMEM_DISABLE_MNNVL" not in environment.defaults(False, False)


@pytest.mark.parametrize(
    ("part", "absent"), [("_GDRCOPY_LIBRARY", "absent.so"), ("_GDRCOPY_DEVICE", Path("absent"))]
)
def test_efa_needs_gdrcopy_until_nvshmem_has_its_own(machine, monkeypatch, part, absent):
    machine("efa_0")
    monkeypatch.setattr(environment, part, absent)
    with raises_promptly(BackendUnavailable, "needs GDRCopy", "absent"):
        environment.defaults(False, False)
    monkeypatch.setattr(library(), "release", (3, 8))
    assert environment.defaults(False, False) == ALWAYS | EFA


def test_a_transport_counts_only_while_it_is_loaded():
    """NVSHMEM unloads the plug-in of one that fails to start."""
    (path,) = (library().folder / "lib").glob("nvshmem_transport_ibrc.so.?")
    plugin = ctypes.CDLL(path)
    assert transports() == {"ibrc"}
    _ctypes.dlclose(plugin._handle)
    assert transports() == set()


def falls_back(rank, *fragments, within=15, **options):
    start = time.monotonic()
    with logged() as messages:
        buffer = new_buffer(rank, backend="auto", node_id=rank.index % 2, **options)
    assert time.monotonic() - start < within
    assert buffer.backend == "reference" and len(messages) == (rank.index == 0)
    with raises_promptly(BackendUnavailable, *fragments):
        new_buffer(rank)
    Batch(rank).round_trip(new_buffer(rank, backend="auto"))


def share_the_world(rank):
    with mock.patch.object(Library, "has_started", return_value=rank.index == 1):
        falls_back(
            in_own_group(rank, "torch was first"), "rank 1", "other code has started NVSHMEM"
        )

    first = new_buffer(rank, node_id=rank.index // 2)
    backwards = replace(rank, index=rank.count - 1 - rank.index)
    backwards = in_own_group(backwards, "backwards")
    second = new_buffer(backwards, node_id=backwards.index % 3)
    for one, buffer in ((rank, first), (backwards, second), (rank, first)):
        Batch(one).round_trip(buffer)
        Decoding(one).decode(buffer)

    half = replace(rank, index=rank.index % 2, count=2)
    falls_back(in_own_group(half, f"half {rank.index // 2}"), "one set of ranks", "4 ranks")

    assert not any(one.address % (2 << 20) for one in network._world.allocations)
    allocations = len(network._world.allocations)
    first.destroy()
    _native.await_background_releases(10)
    dist.barrier(rank.group)
    Decoding(rank).decode(third := new_buffer(rank, node_id=rank.index // 2))
    assert len(network._world.allocations) == allocations

    for buffer in (second, third):
        buffer.destroy()
    assert not library().has_started()
    if rank.index > 0:  # As vLLM resizes. The rank that made the first world's id is left out.
        fewer = in_own_group(replace(rank, index=rank.index - 1, count=3), "fewer")
        buffer = new_buffer(fewer, node_id=fewer.index // 2)
        Batch(fewer).round_trip(buffer)
        Decoding(fewer).decode(buffer)
    dist.barrier(rank.group)


@pytest.mark.gpu
def test_groups_share_one_world_or_are_told_why_not_until_it_ends(shared_gpu):
    with RankPool(4, "cuda") as pool:
        pool.run(share_the_world)


def start_with_one_rank_blocked(rank):
    build.cubins_for(10 * torch.cuda.get_device_capability()[0], 2)
    dist.barrier(rank.group)
    real = Library.join
    blocked = mock.patch.object(
        Library, "join", lambda *_: time.sleep(60) if rank.index else real(*_)
    )
    said = "starting NVSHMEM", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
    with blocked:
        falls_back(rank, *said, within=2 + 5, timeout=2)
    falls_back(in_own_group(rank, "again"), "has failed in this process before")


@pytest.mark.gpu
def test_a_start_up_that_never_ends_is_named_and_left_behind(shared_gpu):  # DeepEP#122
    with RankPool(2, "cuda") as pool:
        pool.run(start_with_one_rank_blocked)


def run_the_matrix_of_report_158(rank, num_tokens):
    buffer = new_buffer(rank, node_id=rank.index // 8, timeout=100)
    batch = Batch(rank, num_tokens, 7168, 256, 8)
    scores = torch.rand(num_tokens, 8, 32, device=rank.device)  # Top-8 within 4 of 8 groups.
    scores *= scores.amax(2, keepdim=True).argsort(1).argsort(1) >= 4
    batch.weights, batch.ids = scores.flatten(1).topk(8)
    wanted, config, scales = batch.dense(), ep.Config(24), batch.x[:, ::128].float()
    for is_fp8, has_topk, is_async, has_event in itertools.product((False, True), repeat=4):
        x = (batch.x.to(torch.float8_e4m3fn), scales) if is_fp8 else batch.x
        slots = {} if has_topk else {"topk_idx": None, "topk_weights": None}
        routing = batch.routing(buffer, x=x, **slots)

        def overlap(has_event=has_event, is_async=is_async):
            event = buffer.capture() if has_event else None
            return {"config": config, "async_finish": is_async, "previous_event": event}

        rows, _, weights, _, handle, event = buffer.dispatch(**routing, **overlap())
        event.current_stream_wait()
        if is_fp8:
            assert_same(rows[1], rows[0][:, ::128].float())
            rows = rows[0].bfloat16()
        sums, summed_weights, event = buffer.combine(rows, handle, weights, **overlap())
        event.current_stream_wait()
        assert_same(sums, wanted)
        if has_topk:
            assert_same(summed_weights, batch.weights)
        del rows, sums, x, routing
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    buffer.check()


@pytest.mark.gpu
def test_four_nodes_of_eight(shared_gpu):  # DeepEP#158
    with RankPool(32, "cuda") as pool:
        pool.run(run_the_matrix_of_report_158, 4096, timeout=200)
