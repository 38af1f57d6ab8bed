"""Nothing from a socket or a store is unpickled, and a run on one host listens on loopback."""

import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_conformance import RankFailure, RankPool, Target, check_random_cases
from deep_ep_conformance.channels import BadMessage
from deep_ep_conformance.cluster import LaunchedPool, launched_pool
from deep_ep_conformance.messages import JsonChannel
from deep_ep_conformance.pool import Job, Seat
from deep_ep_conformance.results import first_difference
from deep_ep_conformance.suite.survey import look_around
from faults import from_all
from listening import own_listeners
from support import Batch

ROOT = Path(__file__).parents[2]


class Planted:
    """Unpickling it makes a folder."""

    def __init__(self, mark):
        self._mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self._mark,)


def test_only_messages_between_a_parent_and_its_children_are_unpickled():
    unpickles = re.compile(
        r"pickle\.(load|Unpickler)|torch\.load\(|allow_pickle|\.recv\(\)"
        r"|(gather|broadcast|scatter|recv)_object"
    )
    found = {
        path.name
        for folder in ("deep_ep_fast", "reference", "conformance", "bench", "examples")
        for path in (ROOT / folder).rglob("*.py")
        if unpickles.search(path.read_text())
    }
    assert found == {"ranks.py", "channels.py"}


FAILING_JOB = """
import os, sys
import torch.distributed as dist
from deep_ep_fast.cli import ranks

def main(_):
    store = dist.group.WORLD.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.set("error", bytes.fromhex(sys.argv[1]))
    store.check(["error"])
    os._exit(3)

if __name__ == "__main__":
    ranks.run(main, 1)
"""


def test_a_pickle_in_the_store_of_a_command_is_not_loaded(tmp_path):
    (tmp_path / "job.py").write_text(FAILING_JOB)
    run = subprocess.run(
        [sys.executable, tmp_path / "job.py", pickle.dumps(Planted(tmp_path / "mark")).hex()],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert not (tmp_path / "mark").exists()
    assert "rank 0 failed" in run.stderr and "exit code 3" in run.stderr


def test_a_pickle_from_a_launched_rank_is_not_loaded(tmp_path):
    orders = dist.HashStore()

    def pose_as_the_rank():
        with Client(("127.0.0.1", json.loads(orders.get("1"))[0])) as connection:
            connection.send_bytes(b"0")
            connection.send(Planted(tmp_path / "mark"))

    with ThreadPoolExecutor() as threads, pytest.raises(RankFailure, match="message is refused"):
        threads.submit(pose_as_the_rank)
        LaunchedPool(1, "cpu", orders, "127.0.0.1").run(look_around, "deep_ep_fast")
    assert not (tmp_path / "mark").exists()


def test_a_launched_pool_plays_the_suites_cases_on_its_own_module_only():
    seat = Seat(0, 1, 0, "127.0.0.1", 0, "cpu", "gloo", {})
    with launched_pool(dist.HashStore(), seat, "deep_ep_fast") as pool:
        target = Target("deep_ep_fast", judge="oracle", options={"backend": "reference"})
        assert check_random_cases(pool, target, 10, max_tokens=8, mode="mixed").total() == 10
        pool.dissolve_groups()
        with pytest.raises(RankFailure, match="It died"):
            pool.run(look_around, "json")


def test_a_launched_rank_refuses_what_is_not_in_the_table(tmp_path):
    sender, receiver = Pipe()
    mark = str(tmp_path / "mark")

    def assert_refused(said):
        with pytest.raises(BadMessage, match=said):
            JsonChannel(receiver, "deep_ep_fast").receive()
        assert not os.path.exists(mark)

    sender.send(Planted(mark))
    assert_refused("refused")
    for message, said in [
        ({"job": ["os.mkdir", [mark], 1, None]}, "os.mkdir"),
        ({"Path": mark}, "Path"),
        ({"tensor": ["torch.load", [1], "AA=="]}, "torch.load"),
        ({"tensor": ["torch.uint8", [2], "AA=="]}, "shape"),
    ]:
        sender.send_bytes(json.dumps(message).encode())
        assert_refused(said)
    for subject, said in [
        (Target("json"), "not json"),
        (Target("deep_ep_fast", variables={"PATH": [mark]}), "environment variables"),
    ]:
        JsonChannel(sender).send(Job(look_around, (subject,), 1, None))
        assert_refused(said)


def test_results_cross_a_socket_bit_for_bit():
    bits = torch.arange(256, dtype=torch.uint8).view(4, 64)
    types = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bfloat16, torch.float32, torch.int64
    results = {str(dtype): bits.view(dtype).T[::2] for dtype in types}
    results |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(True), "others": [(1, 2), None]}
    sender, receiver = map(JsonChannel, Pipe())
    sender.send(results)
    assert first_difference([receiver.receive()], [results]) is None


def listeners_of(_):
    return set(own_listeners().values())


def test_a_pool_listens_on_loopback_whatever_interface_it_inherits(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    before = own_listeners()
    with RankPool(2) as pool:
        assert pool.run(listeners_of) == [{"127.0.0.1"}] * 2
        assert [at for one, at in own_listeners().items() if one not in before] == ["127.0.0.1"]


def build_on_a_communicator(rank, has_buffer_methods):
    def gather_buffers(sent, into):
        into[:] = b"".join(from_all(rank, bytes(sent)))

    def unpickle(*_, **__):
        raise AssertionError("mpi4py's lowercase methods unpickle")

    comm = SimpleNamespace(Get_rank=lambda: rank.index, Get_size=lambda: rank.count)
    if has_buffer_methods:
        comm.Allgather, comm.allgather, comm.bcast = gather_buffers, unpickle, unpickle
    else:  # All that DeepEP calls.
        comm.allgather = lambda value: from_all(rank, value)
    before = own_listeners()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLOO_SOCKET_IFNAME")
        Batch(rank).round_trip(ep.Buffer(None, comm=comm))
    return {at for one, at in own_listeners().items() if one not in before}


@pytest.mark.parametrize("has_buffer_methods", [True, False])
def test_a_communicator_on_one_host_listens_on_loopback(cpu_pool, has_buffer_methods):
    told = cpu_pool.run(build_on_a_communicator, has_buffer_methods, num_ranks=3)
    assert told == [{"127.0.0.1"}] * 3
