"""`deep-ep-fast doctor`, alone and under launchers."""

import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from deep_ep_fast import Buffer
from deep_ep_fast.cli import launchers
from deep_ep_fast.cli.app import app
from deep_ep_fast.cli.doctor import examination, exchange, links, machine
from deep_ep_fast.cli.doctor.findings import Diagnosis, merge
from deep_ep_fast.diagnosis import dumps
from deep_ep_reference.wire import Wire
from faults import from_all
from listening import Listeners
from support import TORCHRUN

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def start(*options, launcher=(), **environment):
    command = [sys.executable, *launcher, "-m", "deep_ep_fast", "doctor", *options]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **piped)


def finish(process):
    output, errors = process.communicate(timeout=180)
    return process.returncode, output or errors


def statuses(output):
    return {found["check"]: found["status"] for found in json.loads(output)["checks"]}


def test_without_a_gpu_the_reference_is_tried():
    with Listeners() as listeners:
        status, output = finish(start("--ranks", "3", **NO_GPU))
    assert listeners.addresses == {"127.0.0.1"}
    assert status == 0 and "Only the reference can run here" in output, output
    assert "(3 pairs)" in output and "Remedy: " in output and "NVSHMEM" in output


def test_under_torchrun_a_failure_is_printed_once_and_sets_the_status():
    launcher = [*TORCHRUN, "--nproc-per-node=2"]
    status, output = finish(
        start("--json", launcher=launcher, DEEP_EP_FAST_BACKEND="fast", **NO_GPU)
    )
    told = json.loads(output)
    assert (status, told["ok"], told["fast_path"], told["ranks"]) == (1, False, False, 2)
    assert statuses(output).items() >= {"GPU": "failed", "reference": "ok"}.items()
    assert all(found["remedy"] for found in told["checks"] if found["status"] == "failed")


def as_slurm_task(rank, size):
    return {
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
    }


@pytest.mark.parametrize("num_started", [2, 1])
def test_under_srun(num_started):
    port = str(dist.TCPStore("127.0.0.1", 0, is_master=True).port)
    timeout = "60" if num_started == 2 else "1"
    options, variables = ("--json", "--timeout", timeout), NO_GPU | {"MASTER_PORT": port}
    with Listeners() as listeners:
        tasks = [start(*options, **as_slurm_task(i, 2), **variables) for i in range(num_started)]
        (status, output), *others = map(finish, tasks)
    assert listeners.addresses <= {"127.0.0.1"}
    if num_started == 2:
        assert (status, others[0][0], statuses(output)["reference"]) == (0, 0, "ok")
    else:
        assert (status, statuses(output)) == (1, {"ranks": "failed"})


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu[07,09-12],other", "gpu07"),
        ("a,b[1-2]", "a"),
        ("r[2-3]n[1,4]", "r2n1"),
    ],
)
def test_slurms_first_host_is_the_meeting_point(hosts, first):
    with mock.patch.object(os, "environ", as_slurm_task(3, 8) | {"SLURM_STEP_NODELIST": hosts}):
        assert launchers.find() == (3, 8, 3, first, 22849)
    with mock.patch.object(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}):
        assert launchers.find() is None  # A batch script.


TORCHRUN_TASK = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.mark.parametrize("command", ["demo", "doctor", "conformance"])
@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (TORCHRUN_TASK | {"MASTER_ADDR": None}, "lacks MASTER_ADDR."),
        (TORCHRUN_TASK | {"MASTER_PORT": ""}, "lacks MASTER_PORT."),
        (TORCHRUN_TASK | {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (TORCHRUN_TASK | {"RANK": "first"}, "RANK is 'first'"),
        (TORCHRUN_TASK | {"RANK": "2"}, "RANK is '2'. It must be a whole number from 0 to 1."),
        (TORCHRUN_TASK | {"WORLD_SIZE": "0"}, "WORLD_SIZE is '0'"),
        (TORCHRUN_TASK | {"LOCAL_RANK": "-1"}, "LOCAL_RANK is '-1'"),
        (as_slurm_task(0, 2) | {"SLURM_STEP_NODELIST": None}, "lacks SLURM_STEP_NODELIST."),
        (as_slurm_task(0, 2) | {"SLURM_PROCID": "1.5"}, "SLURM_PROCID is '1.5'"),
    ],
)
def test_a_launchers_wrong_variable_is_named_in_one_line(command, variables, said):
    run = CliRunner().invoke(app, [command], env=variables, catch_exceptions=False)
    (line,) = run.output.splitlines()
    assert run.exit_code == 1 and said in line


@pytest.mark.parametrize("command", ["demo", "doctor", "conformance"])
def test_a_launchers_port_that_is_taken_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        variables = TORCHRUN_TASK | {"MASTER_PORT": str(port)}
        run = CliRunner().invoke(app, [command], env=variables, catch_exceptions=False)
    assert run.exit_code == 1 and f"have not met at 127.0.0.1:{port}" in run.output


def exchange_over_a_bad_link(rank):
    real = Wire.all_to_all

    def garble(wire, transfers, sent, received, *others):
        real(wire, transfers, sent, received, *others)
        if rank.index == 5 and (into := transfers[0][1]).dtype == torch.bfloat16:
            into[sum(received[:2])] += 1

    with mock.patch.object(Wire, "all_to_all", garble):
        return from_all(rank, exchange.try_backend("reference", rank.device, 30))


def test_wrong_rows_are_traced_to_their_pair(cpu_pool):
    by_rank = [[finding] for finding in cpu_pool.run(exchange_over_a_bad_link)[0]]
    diagnosis = Diagnosis(8, merge(by_rank))
    assert diagnosis.has_failed and diagnosis.summary == "Not healthy: reference."
    assert "rank 5: the rows exchanged with rank 2 are wrong" in diagnosis.as_text()
    assert "rank 2: the rows exchanged with rank 5 are wrong" in diagnosis.as_text()


def exchange_with_one_stale_payload(rank):
    """In one round, rank 1 reads what rank 0 sent three rounds earlier, with the same sizes."""
    real, received = Buffer.low_latency_dispatch, []

    def dispatch(*arguments, **options):
        results = real(*arguments, **options)
        received.append(results[0].clone())
        if rank.index == 1 and len(received) == 5:
            results[0][0, 0] = received[1][0, 0]
        return results

    with (
        mock.patch.object(Buffer, "low_latency_dispatch", dispatch),
        mock.patch.dict(exchange._ROUNDS, reference=6),
    ):
        return exchange.try_backend("reference", rank.device, 30).detail


def test_a_flag_that_overtakes_its_payload_once_is_caught(cpu_pool):
    found = cpu_pool.run(exchange_with_one_stale_payload)
    assert found[0] == "the rows exchanged with rank 1 are wrong in 1 of 6 rounds"
    assert found[1] == "the rows exchanged with rank 0 are wrong in 1 of 6 rounds"
    assert all(detail.endswith("(28 pairs), in 6 rounds") for detail in found[2:])


def examine_as_if_on_gpus(rank, ranks_per_node, num_gpus, num_hosts):
    """The findings, and for each measured link the group's size and the rank that was sent to."""
    measure, stand_in = links.Survey._measure, {"fast": "reference"}

    def build(group, backend, **options):
        return Buffer(group, backend=stand_in.get(backend, backend), **options)

    with (
        mock.patch.dict(os.environ, DEEP_EP_FAST_RANKS_PER_NODE=str(ranks_per_node)),
        mock.patch.object(exchange, "Buffer", build),
        mock.patch.dict(exchange._ROUNDS, fast=2),
        mock.patch.multiple(links, _TOKENS=8, _REPEATS=1),
        mock.patch.multiple(machine, examine=lambda _: [], peer_access=lambda *_: []),
        mock.patch.multiple(
            examination,
            gpu_uuid=lambda: f"GPU {rank.index % num_gpus}",
            host_identity=lambda: f"host {rank.index * num_hosts // rank.count}",
        ),
        mock.patch.object(links.Survey, "_measure", autospec=True, side_effect=measure) as spy,
    ):
        diagnosis = examination._examine_rank(30, rank.device)
    return diagnosis, [(call.args[2].group_size, call.args[3]) for call in spy.call_args_list]


FIGURES = r"[\d.]+ GB/s a rank \(rank \d: [\d.]+\), and [1-9]\d* us for a token's round trip"
SHARED = "ranks share a GPU, so this measures no link: "


@pytest.mark.parametrize(
    ("cluster", "labels", "sent_by_rank_5"),
    [
        ((8, 8, 1), {"in a node": ""}, [(8, 6)]),
        ((1, 8, 8), {"across nodes": ""}, [(8, 6)]),
        ((4, 8, 2), {"in a node": "", "across nodes": ""}, [(8, 1), (4, 2)]),
        (
            (3, 8, 1),
            {"in a node": "", "across nodes": "the nodes are on one host: "},
            [(8, 6), (3, 0)],
        ),
        ((4, 1, 1), {"in a node": SHARED, "across nodes": SHARED}, [(8, 1)]),
    ],
)
def test_each_kind_of_link_is_measured_and_labelled(cpu_pool, cluster, labels, sent_by_rank_5):
    results = cpu_pool.run(examine_as_if_on_gpus, *cluster)
    found = {one.check: one.detail for one in results[0][0].findings}
    assert results[0][0].has_fast_path and results[5][1] == sent_by_rank_5, found
    assert found.keys() - {"reference", "fast path", "transport"} == labels.keys()
    assert ("transport" in found) == ("across nodes" in found)
    for link, label in labels.items():
        assert re.fullmatch(label + FIGURES, found[link]), found


def examine_rails(rank):
    with mock.patch.dict(os.environ, DEEP_EP_FAST_RAIL_ONLY="1"):
        real, sizes = Buffer.low_latency_dispatch, set()
        spy = lambda self, *a, **k: sizes.add(self.group_size) or real(self, *a, **k)  # noqa: E731
        with mock.patch.object(Buffer, "low_latency_dispatch", spy):
            return examine_as_if_on_gpus(rank, 4, 8, 2)[0], sizes


def test_with_rail_only_links_low_latency_mode_stays_within_a_node(cpu_pool):
    diagnosis, group_sizes = cpu_pool.run(examine_rails)[0]
    found = {one.check: one.detail for one in diagnosis.findings}
    assert diagnosis.has_fast_path and group_sizes == {4}, found
    assert found["fast path"].startswith("rail-only throughput mode is exact")
    assert re.fullmatch(FIGURES, found["across nodes"])


def test_the_figures_are_medians_and_name_the_slowest_rank():
    survey = links.Survey(torch.device("cpu"), [("a", "1"), ("b", "2"), ("c", "3")])
    figures = [(45e9, 30e-6), (12e9, 90e-6), (47e9, 31e-6)]
    (found,) = survey.summarize([{"across nodes": one} for one in figures])
    assert found.detail == "45.0 GB/s a rank (rank 1: 12.0), and 31 us for a token's round trip"


@pytest.mark.parametrize(
    ("started", "status", "said"),
    [
        ({"ibrc", "ibgda"}, "ok", "IBGDA"),
        ({"ibrc"}, "warning", "ibrc, through NVSHMEM's proxy"),
        ({"libfabric"}, "ok", "libfabric"),
        (set(), "note", "no network"),
    ],
)
def test_the_transport_that_has_started_is_named(started, status, said):
    with mock.patch.object(links.library, "transports", return_value=started):
        found = links._transport()
    assert found.status == status and found.detail.startswith(said)


def test_a_default_dump_folder_that_jobs_would_refuse_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("DEEP_EP_FAST_DUMP_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    dumps.folder().symlink_to(tmp_path)
    details = [one.detail for one in machine.examine(torch.device("cpu")) if one.remedy]
    assert any("not a folder of this user's" in detail for detail in details)


def test_each_problem_of_a_machine_has_a_remedy(monkeypatch):
    gpu, card = torch.device("cuda", 0), mock.Mock(total_memory=16 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machine._native, "driver_version", lambda: 12040)
    monkeypatch.setattr(machine.peers, "link_problem", lambda *uuids: "no way" * (uuids[2] == "c"))
    monkeypatch.setitem(sys.modules, "cupy", None)

    def failures(architecture):
        monkeypatch.setattr(machine, "architecture_of", lambda _: architecture)
        found = machine.examine(gpu) + machine.peer_access(gpu, "a", {1: "b", 2: "c"})
        return {one.check: f"{one.detail} {one.remedy}" for one in found if one.remedy}

    old, new = failures(75), failures(90)
    assert "sm_75" in old["GPU"] and "BACKEND=reference" in old["GPU"] and "GPU" not in new
    assert "for CUDA 12.4" in new["driver"] and "newer NVIDIA driver" in new["driver"]
    assert "CuPy" in new["compiler"] and "[cu13]" in new["compiler"]
    assert "toward rank 2, no way" in new["peer access"] and "topo -m" in new["peer access"]


@pytest.mark.gpu
def test_a_healthy_gpu_as_two_nodes(shared_gpu):
    status, output = finish(start("--json", "--ranks", "3", DEEP_EP_FAST_RANKS_PER_NODE="2"))
    assert output.count("(3 pairs), on 2 nodes") == 2, output
    assert status == 0 and json.loads(output)["fast_path"], output
    healthy = dict.fromkeys(("GPU", "driver", "compiler", "reference", "fast path"), "ok")
    assert statuses(output).items() >= healthy.items()
    found = {one["check"]: one["detail"] for one in json.loads(output)["checks"]}
    assert "in 200 rounds" in found["fast path"] and "no network" in found["transport"]
    label = SHARED if torch.cuda.device_count() < 3 else "(the nodes are on one host: )?"
    assert all(re.fullmatch(label + FIGURES, found[link]) for link in ("in a node", "across nodes"))


@pytest.mark.gpu
def test_a_healthy_gpu_as_two_nodes_on_rails(shared_gpu):
    settings = {"DEEP_EP_FAST_RANKS_PER_NODE": "2", "DEEP_EP_FAST_RAIL_ONLY": "1"}
    status, output = finish(start("--json", "--ranks", "4", **settings))
    assert status == 0 and json.loads(output)["fast_path"], output
    found = {one["check"]: one["detail"] for one in json.loads(output)["checks"]}
    assert found["fast path"].startswith("rail-only") and re.search(FIGURES, found["across nodes"])
