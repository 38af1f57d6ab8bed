"""Ranks that a scheduler or a container keeps apart are told which it is, and what mends it."""

from unittest import mock

import pynvml
import pytest

from deep_ep_fast import BackendUnavailable
from deep_ep_fast.cli.doctor import examination, exchange, machine
from deep_ep_fast.cli.doctor.findings import Finding
from deep_ep_fast.diagnosis import processes
from deep_ep_fast.runtime import discovery, session
from support import logged, new_buffer

CASES = {  # The GPUs that NVML shows rank 0, and whether rank 1 has a PID namespace of its own.
    "one job": ((0, 1), False, []),
    "srun": ((0,), False, ["--gpus-per-node"]),
    "srun, with the other GPUs listed": ((0, pynvml.NVMLError(4)), False, ["--gpus-per-node"]),
    "containers": ((0, 1), True, ["--pid=host"]),
    "containers with a GPU each": ((0,), True, ["--gpus-per-node", "--pid=host"]),
    "MIG, whose UUIDs NVML does not list": ((8, 9), False, []),
    "NVML fails": ((0, pynvml.NVMLError(15)), False, []),
}


def what_is_said(rank, case):
    """At start-up, and by doctor."""
    (listed, is_apart, _), namespace, meet = CASES[case], processes._namespace, discovery.meet
    listed = listed if rank.index == 0 else range(rank.count)
    is_apart &= rank.index == 1

    def handle(index):
        if isinstance(listed[index], Exception):
            raise listed[index]
        return listed[index]

    with (
        mock.patch.multiple(
            pynvml,
            nvmlInit=mock.Mock(),
            nvmlDeviceGetCount=lambda: len(listed),
            nvmlDeviceGetHandleByIndex=handle,
            nvmlDeviceGetUUID=lambda gpu: f"GPU-{gpu:08}-abcd",
        ),
        mock.patch.multiple(
            processes,
            _gpu=lambda: f"cuda:0 GPU-{int(rank.index == 1):08}",  # The others share one.
            _namespace=lambda kind: namespace(kind) + " own" * (is_apart and kind == "pid"),
        ),
        mock.patch.object(discovery, "meet", lambda *given: meet(*given)._replace(has_gpu=True)),
        mock.patch.object(session, "start_cuda_backend", side_effect=BackendUnavailable("No IPC.")),
        mock.patch.object(examination, "gpu_uuid", return_value=str(rank.index)),
        mock.patch.object(exchange, "try_backend", return_value=Finding("rows", "ok", "")),
        mock.patch.object(machine, "examine", return_value=[]),
        mock.patch.object(machine.peers, "link_problem", return_value=""),
        logged() as messages,
    ):
        new_buffer(rank, backend="auto").destroy()
        return messages, examination._examine_rank(30, rank.device)


@pytest.mark.parametrize("case", CASES)
def test_the_cause_and_its_flag_are_named(cpu_pool, case):
    (warning,), diagnosis = cpu_pool.run(what_is_said, case)[0]
    assert "No IPC." in warning
    for said in (warning, diagnosis.as_text()):
        flags = [flag for flag in ("--gpus-per-node", "--pid=host") if flag in said]
        assert flags == CASES[case][2], said
        assert ("the GPU of rank 1 is hidden" in said) == ("--gpus-per-node" in flags)
        assert ("rank 1 has another PID namespace" in said) == ("--pid=host" in flags)
