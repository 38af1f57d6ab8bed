"""Building buffers: finding peers, choosing the backend, settings."""

import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pynvml
import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import captured
from deep_ep_fast import ArgumentError, BackendUnavailable, PeerTimeout, RankMismatch
from deep_ep_fast.cuda import _native, compiler, geometry, peers, stages, startup
from deep_ep_fast.runtime import discovery, mpi
from support import (
    Batch,
    logged,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    raises_promptly,
    variables,
)


def on_hosts(rank, hosts):
    identity = "deep_ep_fast.runtime.discovery.host_identity"
    return mock.patch(identity, return_value=hosts[rank.index])


def assert_all_fall_back(rank, *fragments):
    """`auto` says why once and works. `fast` raises, with the same reason on all ranks."""
    with logged() as messages:
        buffers = [new_buffer(rank, backend="auto") for _ in range(2)]
        Batch(rank).round_trip(buffers[1])
    assert buffers[1].backend == "reference"
    assert len(messages) == (rank.index == 0)
    assert all(fragment in message for fragment in fragments for message in messages), messages
    with raises_promptly(BackendUnavailable, *fragments):
        new_buffer(rank, backend="fast")


@pytest.mark.parametrize("hosts", ["AABB", "BABA", "ABCD"])
@on_ranks(4)
def test_nodes_are_found_by_host(rank, hosts):  # DeepEP#477, ray#55720
    with on_hosts(rank, hosts):
        buffer = new_buffer(rank, backend="reference")
    ids = torch.tensor([[0, 2], [0, 0], [1, -1]], device=rank.device)
    per_node = {"AABB": [3, 1], "BABA": [2, 1], "ABCD": [2, 1, 1, 0]}[hosts]
    assert buffer.get_dispatch_layout(ids, 4)[1].tolist() == per_node
    Batch(rank).round_trip(buffer)


@on_ranks(5)
def test_ranks_of_one_host_that_cannot_map_each_other_are_separate_nodes(cpu):  # DeepEP#584
    islands = "ABABA"
    with (
        on_hosts(cpu, "XXXXY"),
        mock.patch.object(discovery, "gpu_uuid", return_value=str(cpu.index)),
        mock.patch.object(torch.cuda, "current_device"),
        mock.patch.object(
            _native, "link_to", lambda _, peer: (islands[int(peer)] == islands[cpu.index], True)
        ),
    ):
        buffer = new_buffer(cpu)
    assert buffer._session.topology.nodes == ((0, 2), (1, 3), (4,))
    Batch(cpu).round_trip(buffer)


@on_ranks(2)
def test_nvlink_between_hosts_is_said_to_be_unused(cpu):
    with logged() as messages:
        new_buffer(cpu, allow_mnnvl=True, node_id=cpu.index)
    assert ["network path" in message for message in messages] == [True] * (cpu.index == 0)


@on_ranks(4)
def test_a_variable_groups_consecutive_ranks_into_nodes(cpu):
    with variables(ranks_per_node=3):
        buffer = new_buffer(cpu)
    assert buffer.get_dispatch_layout(torch.tensor([[0, 2], [3, 1]]), 4)[1].tolist() == [2, 1]
    with raises_promptly(ArgumentError, "node_id is 7"):
        new_buffer(cpu, node_id=7)


@on_ranks(4)
def test_a_node_id_that_joins_gpus_without_peer_access_makes_all_fall_back(gpu):  # DeepEP#584
    def link(_device, peer_uuid):
        return int(peer_uuid) // 2 == gpu.index // 2, True

    native = "deep_ep_fast.cuda._native"
    with (
        mock.patch(f"{native}.device_uuid", return_value=str(gpu.index)),
        mock.patch(f"{native}.link_to", link),
    ):
        new_buffer(gpu, backend="reference", node_id=0)
        assert_all_fall_back(gpu, "rank 0, rank 1", "cannot reach rank 2", "no peer access")


@pytest.mark.parametrize(
    ("statuses", "link"),
    [
        ([0, 0], (True, True)),
        ([5, 5], (False, False)),
        ([0, 5], (True, False)),
        (pynvml.NVMLError(6), (True, False)),
    ],
)
def test_the_link_to_a_hidden_gpu_is_looked_up(statuses, link):  # DeepEP#582
    nvml = {
        "nvmlInit": mock.Mock(),
        "nvmlDeviceGetHandleByUUID": mock.Mock(),
        "nvmlDeviceGetP2PStatus": mock.Mock(side_effect=statuses),
    }
    hidden = mock.patch("deep_ep_fast.cuda._native.link_to", return_value=None)
    with hidden, mock.patch.multiple(pynvml, **nvml):
        assert peers.link(0, "a" * 32, "b" * 32) == link
    nvml["nvmlDeviceGetHandleByUUID"].assert_called_with("GPU-bbbbbbbb-bbbb-bbbb-bbbb-" + "b" * 12)


@on_ranks(2)
def test_one_old_gpu_is_named_with_the_way_out(gpu):  # DeepEP#87
    old = mock.patch("deep_ep_fast.cuda.stages.architecture_of", return_value=75)
    with old if gpu.index == 1 else nullcontext():
        assert_all_fall_back(gpu, "on rank 1", "sm_75", 'backend="reference"')


@on_ranks(2)
def test_gpus_are_told_apart_by_uuid(gpu):  # DeepEP#582
    """All ranks may call their GPU device 0. Those that share one divide its SMs."""
    uuids = [None, None]
    properties = torch.cuda.get_device_properties(gpu.device)
    dist.all_gather_object(uuids, str(properties.uuid), gpu.group)
    buffer = new_buffer(gpu)
    Batch(gpu).round_trip(buffer)
    # One SM is left for another group's kernel.
    share = (properties.multi_processor_count - 1) // (2 if uuids[0] == uuids[1] else 1)
    assert buffer._session.fast.max_blocks == share


@on_ranks(2)
def test_without_a_gpu_auto_is_quiet_and_fast_raises(cpu):
    with logged() as messages:
        assert ep.Buffer(cpu.group).backend == "reference"
    assert not messages
    with raises_promptly(BackendUnavailable, "no CUDA GPU"):
        ep.Buffer(cpu.group, backend="fast")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("backend", "quick"),
        ("on_timeout", "retry"),
        ("timeout", "soon"),
        ("timeout", "0"),
        ("startup_timeout", "-1"),
        ("arena_bytes", "1GB"),
        ("arena_bytes", "1e30"),
    ],
)
@on_ranks(2)
def test_a_bad_setting_on_one_rank_raises_on_all(cpu, variable, value):
    setting = variables(**{variable: value}) if cpu.index == 1 else nullcontext()
    with setting, raises_promptly(ArgumentError, "rank 1", variable.upper(), repr(value)):
        ep.Buffer(cpu.group)
    Batch(cpu).round_trip(new_buffer(cpu))


@on_ranks(2)
def test_a_misspelt_variable_on_one_rank_is_named_on_all(cpu):
    with variables(timout=5) if cpu.index == 1 else nullcontext(), logged() as messages:
        new_buffer(cpu)
    assert messages == [
        "On rank 1, DEEP_EP_FAST_TIMOUT is no setting of deep-ep-fast, and has no effect. "
        "Did you mean DEEP_EP_FAST_TIMEOUT?"
    ]


@pytest.mark.parametrize("build", [new_buffer, new_elastic_buffer])
@on_ranks(4)
def test_a_rank_may_build_its_buffer_later_than_calls_may_wait(rank, build):  # vllm#39030
    time.sleep(1.0 * (rank.index == 3))
    buffer = build(rank, timeout=0.3, startup_timeout=30)
    assert (buffer.timeout, buffer.startup_timeout) == (0.3, 30)
    Batch(rank).round_trip(new_buffer(rank))


@on_ranks(1)
def test_the_startup_timeout_follows_a_timeout_that_is_set(cpu):
    assert ep.Buffer(cpu.group).startup_timeout == 1800
    assert ep.ElasticBuffer(cpu.group, num_gpu_timeout_secs=5).startup_timeout == 1800
    assert ep.Buffer(cpu.group, timeout=7).startup_timeout == 7
    with variables(startup_timeout=9):
        assert ep.Buffer(cpu.group, timeout=7).startup_timeout == 9


@on_ranks(2)
def test_a_peer_that_compiles_is_given_its_time(gpu):
    cubins = compiler.cubins_for(stages.architecture_of(gpu.device))

    def compile_slowly(*_):
        time.sleep(7 * gpu.index)
        return cubins

    dist.barrier(gpu.group)
    with mock.patch.object(compiler, "cubins_for", compile_slowly):
        Batch(gpu).round_trip(new_buffer(gpu, timeout=3))


@on_ranks(2)
def test_start_up_during_a_capture_is_refused_and_nothing_lasts(gpu):  # sglang#39078
    count = torch.zeros(1, device=gpu.device)

    def refused(action):
        with raises_promptly(ep.EPError, "before capturing"):
            action()
        count.add_(1)

    graph, _ = captured(lambda: refused(lambda: new_buffer(gpu, backend="auto")))
    buffer = new_buffer(gpu, backend="auto")
    other, _ = captured(lambda: refused(buffer.recover))
    graph.replay(), other.replay()
    Batch(gpu).round_trip(buffer)
    assert count.item() == 2 and buffer.backend == "fast"


@on_ranks(2)
def test_ranks_must_ask_for_the_same_backend(cpu):
    with raises_promptly(RankMismatch, "auto on rank 0, but reference on rank 1"):
        new_buffer(cpu, backend=("auto", "reference")[cpu.index])


@on_ranks(1)
def test_settings_take_any_letter_case_and_keywords_win(cpu):
    with variables(backend=" Reference ", timeout="1e1", combine="PUSH"):
        assert ep.Buffer(cpu.group).timeout == 10
    with variables(backend="fast", timeout=5):
        assert ep.Buffer(cpu.group, backend="AUTO", timeout=7).timeout == 7


def test_something_that_is_no_group_is_refused():
    with raises_promptly(ArgumentError, "group must be a process group"):
        ep.Buffer(None)


@on_ranks(3)
def test_a_group_that_torch_does_not_know(rank):
    store = dist.PrefixStore("stateless", rank.group.get_group_store())
    group = mpi.unregistered_gloo_group(store, rank.index, rank.count, timedelta(seconds=30))
    Batch(rank).round_trip(new_buffer(mock.Mock(group=group, device=rank.device)))


@on_ranks(3)
def test_a_communicator_in_place_of_a_group(cpu):
    def broadcast(value, root):
        values = [value]
        dist.broadcast_object_list(values, group=cpu.group, group_src=root)
        return values[0]

    comm = mock.Mock(Get_rank=lambda: cpu.index, Get_size=lambda: cpu.count, bcast=broadcast)
    buffer = ep.Buffer(None, comm=comm)
    assert (buffer.group, buffer.rank, buffer.group_size) == (comm, cpu.index, 3)
    Batch(cpu).round_trip(buffer)


def stuck(*_):
    time.sleep(6)


def without_cupy():
    return mock.patch.dict(sys.modules, {"cupy": None})


def with_a_broken_source(folder):
    (folder / "kernels").mkdir()
    (folder / "protocol.h").touch()
    for program in compiler.PROGRAMS:
        (folder / "kernels" / f"{program}.cu").write_text("not C++\n")
    return mock.patch.object(compiler, "source_folder", return_value=folder)


def without_memory():
    return mock.patch.object(geometry, "staging_bytes_per_peer", return_value=1 << 40)


OBSTACLES = {
    "no CuPy": (lambda _: without_cupy(), "compiling the kernels", "CuPy and NVRTC are needed"),
    "compile error": (with_a_broken_source, "compiling the kernels", "do not compile"),
    "no memory": (lambda _: without_memory(), "allocating shared memory", "GPU is out of memory"),
}


@pytest.mark.parametrize("name", OBSTACLES)
@on_ranks(2)
def test_one_ranks_obstacle_is_every_ranks_verdict(gpu, name, tmp_path):
    obstacle, stage, reason = OBSTACLES[name]
    with obstacle(tmp_path) if gpu.index == 1 else nullcontext():
        assert_all_fall_back(gpu, f"{stage} failed on rank 1", reason)


@pytest.mark.parametrize("stuck_ranks", [[1], [0, 1]], ids=["one", "all"])
@on_ranks(2)
def test_a_stage_that_never_ends_is_named(gpu, stuck_ranks):
    new_buffer(gpu, backend="reference")
    compiler.cubins_for(stages.architecture_of(gpu.device))
    dist.barrier(gpu.group)
    hang = mock.patch.object(startup, "_new_endpoint", stuck)
    error_class = PeerTimeout if stuck_ranks == [1] else BackendUnavailable
    with (
        hang if gpu.index in stuck_ranks else nullcontext(),
        raises_promptly(error_class, "allocating shared memory", "rank 1", within=1 + 5),
    ):
        new_buffer(gpu, timeout=1)
