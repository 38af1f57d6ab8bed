"""What the report on a timeout says, and that nothing is said while all is well."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from decoding import Decoding, captured
from deep_ep_conformance import RankPool
from deep_ep_fast import EPError, PeerTimeout
from deep_ep_fast.diagnosis import monitor, processes, store_rpc
from deep_ep_reference.wire import Wire
from faults import (
    die,
    eventually,
    from_all,
    hasty_buffer,
    in_own_group,
    meet,
    run_losing,
)
from support import Batch, logged, new_buffer, on_ranks, raises_promptly, times_out, variables


def sulk(rank):
    dist.barrier(rank.group)


@on_ranks(3)
def test_the_report_says_where_to_look(rank):
    buffer, batch = hasty_buffer(rank), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(new_buffer(rank))
    places = from_all(rank, (dist.get_rank(), os.getpid()))
    if rank.index == 2:
        return sulk(rank)
    with logged() as messages, times_out("combine: ", "for rank 2.") as caught:
        buffer.combine(rows, handle)
        buffer.check()
    report = str(caught.value)
    for fragment in (
        f"rank 2 (global rank {places[2][0]}, host {socket.gethostname()}, ",
        f"pid {places[2][1]}) never made the call.",
        f"of group {rank.group.group_name[:40]}",
        "The call is combine (call ",
        f"from {__file__}:",
        "Its last call was dispatch (call ",
        "in sulk",
        "Only waiting: rank ",
        "DEEP_EP_FAST_TIMEOUT",
    ):
        assert fragment in report, report
    assert ("cuda:0 GPU-" in report) == (rank.device.type == "cuda")
    assert messages == [f"PeerTimeout: {report}"]
    sulk(rank)


@on_ranks(3)
def test_a_rank_in_recovery_is_in_a_different_call(rank):
    buffer, batch = hasty_buffer(rank), Batch(rank)
    routing = batch.routing(buffer)
    dist.barrier(rank.group)
    if rank.index == 0:
        with pytest.raises(PeerTimeout):
            new_buffer(rank, timeout=2).recover()
    else:
        with times_out("is in a different call: recover() (call ", f"{__file__}:") as caught:
            buffer.dispatch(**routing)
        assert caught.value.missing_ranks == [0]
    dist.barrier(rank.group)
    new_buffer(rank).recover()  # The others have missed an attempt.
    batch.round_trip(new_buffer(rank))


@on_ranks(3)
def test_a_recovery_names_the_rank_that_stays_away(rank):
    buffer, batch = hasty_buffer(rank), Batch(rank)
    if rank.index != 2:
        with times_out("for rank 2."):
            batch.dispatch(buffer)
    dist.barrier(rank.group)
    if rank.index != 1:
        said = "recover() (call ", f"from {__file__}:", "never made the call", "in sulk"
        with times_out(*said) as caught:
            buffer.recover()
        assert caught.value.missing_ranks == [1]
    sulk(rank)
    new_buffer(rank).recover()
    batch.round_trip(new_buffer(rank))


@on_ranks(3)
def test_ranks_still_answer_when_another_has_left(rank):
    buffers = new_buffer(rank), new_buffer(rank, timeout=0.5)
    if rank.index == 0:
        for buffer in buffers:
            buffer.destroy()
    dist.barrier(rank.group)
    if rank.index == 1:
        with times_out("has destroyed its buffers", "never made the call", "in sulk"):
            Batch(rank).dispatch(buffers[1])
    sulk(rank)


@on_ranks(2)
def test_ranks_that_wait_in_two_groups_are_told_so(rank):
    buffers = [hasty_buffer(in_own_group(rank, name)) for name in "AB"]
    routing = Batch(rank).routing(buffers[0])
    dist.barrier(rank.group)
    with times_out("is in a call of another group: dispatch (call ", "groups in the same order"):
        buffers[rank.index].dispatch(**routing)
    dist.barrier(rank.group)


@on_ranks(2)
def test_a_rank_that_holds_the_gil_is_told_from_a_dead_one(rank):
    buffer, batch = hasty_buffer(rank), Batch(rank)
    batch.round_trip(new_buffer(rank))
    if rank.index == 1:
        ctypes.PyDLL(None).sleep(3)
    else:
        with times_out("is alive, but does not answer", "Its last call was combine"):
            batch.dispatch(buffer)
    dist.barrier(rank.group)


def lose_a_rank_in_another_container(rank):
    namespaces = {"net": "shared", "pid": f"container {rank.index}"}
    with mock.patch.object(processes, "_namespace", namespaces.get):
        buffer, batch = hasty_buffer(rank), Batch(rank)
        dist.barrier(rank.group)
        if rank.index == 2:
            die()
        with times_out("does not answer: it is dead, stopped or out of reach") as caught:
            batch.dispatch(buffer)
    assert caught.value.missing_ranks == [2]


def test_a_rank_that_cannot_be_looked_at_is_still_named():
    run_losing("cpu", [2], lose_a_rank_in_another_container)


def lose_the_store(rank, how):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank.index == 0 else None
    port, pid = from_all(rank, (store and store.port, os.getpid()))[0]
    hosted = in_own_group(rank, "hosted", store or dist.TCPStore("127.0.0.1", port))
    buffer, batch = hasty_buffer(hosted), Batch(rank)
    batch.round_trip(new_buffer(hosted))
    dist.barrier(rank.group)
    if rank.index == 0:
        die(how)
        die()
    try:
        with times_out("store", "is dead" if how == signal.SIGKILL else "is stopped") as caught:
            batch.dispatch(buffer)
        assert caught.value.missing_ranks == [0]
        buffer.destroy()
    finally:
        meet(rank, "told", [1, 2])
        if rank.index == 1 and how == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_without_the_store_each_rank_says_what_it_knows(pool, how):
    run_losing(pool.device, [0], lose_the_store, how)


@on_ranks(2)
def test_ranks_answer_through_a_file_store_too(cpu, tmp_path):
    filed = in_own_group(cpu, "filed", dist.FileStore(str(tmp_path / "store"), cpu.count))
    buffer = hasty_buffer(filed)
    if cpu.index == 0:
        with times_out("never made the call", "in sulk"):
            Batch(cpu).dispatch(buffer)
    sulk(cpu)


@on_ranks(3)
def test_a_timeout_in_mid_transfer_leaves_the_callers_group_in_step(cpu):
    buffer, batch = hasty_buffer(cpu), Batch(cpu, topk=6)
    handle = batch.dispatch(new_buffer(cpu))[4]
    real = Wire.all_to_all

    def hesitate(*arguments):
        time.sleep(3 * (cpu.index == 1))
        real(*arguments)

    fields = batch.x.to(torch.float8_e4m3fn), batch.weights
    with mock.patch.object(Wire, "all_to_all", hesitate):
        if cpu.index == 1:
            buffer.dispatch(fields, handle)
        else:
            with times_out("is inside the call, but has not sent", "in hesitate"):
                buffer.dispatch(fields, handle)
    total = torch.tensor(cpu.index)
    dist.all_reduce(total, group=cpu.group)
    assert total == 3
    new_buffer(cpu).recover()
    batch.round_trip(new_buffer(cpu))


@pytest.mark.parametrize("mode", ["throughput", "low latency"])
@on_ranks(3)
def test_a_long_wait_is_logged_once(rank, mode):
    buffer, batch = new_buffer(rank), Decoding(rank)
    step = batch.round_trip if mode == "throughput" else batch.decode
    step(buffer)
    dist.barrier(rank.group)
    with mock.patch.object(monitor, "LONG_WAIT_SECONDS", 0.7), logged() as messages:
        time.sleep(1.7 * (rank.index == 2))
        step(buffer)
    assert len(messages) == (rank.index != 2), messages
    assert all(" s for rank 2 (global rank" in one and "still waits" in one for one in messages)


@on_ranks(2)
def test_while_all_is_well_nothing_is_said_or_asked(rank):
    store = store_rpc.root_of(rank.group.get_group_store())
    with logged(logging.DEBUG) as messages:
        buffer, batch = new_buffer(rank), Decoding(rank)
        batch.round_trip(buffer)
        batch.decode(buffer)
        time.sleep(0.4)
    assert not messages
    prefix = f"deep_ep_fast/{buffer._session.monitor.rank_state.group.token}/"
    assert not any(store.check([prefix + key]) for key in ("request_id", "command/0", "snapshot/0"))
    dist.barrier(rank.group)
    if rank.index == 0:  # Those are the keys that trouble would show in.
        with times_out("rank 1"):
            batch.dispatch(hasty_buffer(rank))
        assert store.check([prefix + "request_id", prefix + "snapshot/1"])
    dist.barrier(rank.group)


@on_ranks(3)
def test_a_failure_in_a_replay_is_reported_without_python(gpu):
    buffer, batch = hasty_buffer(gpu), Decoding(gpu)
    batch.decode(new_buffer(gpu))
    graph, sums = captured(lambda: batch.step(buffer))
    dist.barrier(gpu.group)
    graph.replay()
    if gpu.index != 1:
        with logged() as messages:
            graph.replay()
            eventually(lambda: messages)
        assert sums.isnan().all()
        for fragment in ("low_latency_dispatch (a graph replay, captured at ", "decoding.py:"):
            assert fragment in messages[0], messages
        assert "for rank 1." in messages[0] and "never made the call" in messages[0], messages
    dist.barrier(gpu.group)


@on_ranks(2)
def test_a_gpu_that_is_behind_its_host_is_named(gpu):
    buffer, batch = hasty_buffer(gpu), Decoding(gpu)
    batch.decode(new_buffer(gpu))
    torch.cuda._sleep(1)
    dist.barrier(gpu.group)
    if gpu.index == 1:
        torch.cuda._sleep(3_000_000_000)
    batch.send(buffer)
    if gpu.index == 0:
        with times_out("made the call, but its GPU has not run it", "earlier work"):
            buffer.check()
    torch.cuda.synchronize()
    dist.barrier(gpu.group)


def abort_without_the_last_rank(rank, folder):
    with variables(on_timeout="Abort"):
        buffer, batch = hasty_buffer(rank), Decoding(rank)
        batch.decode(new_buffer(rank))
    logging.getLogger("deep_ep_fast").addHandler(logging.FileHandler(folder / str(rank.index)))
    dist.barrier(rank.group)
    if rank.index == 2:
        return eventually(lambda: all("status 70" in (folder / one).read_text() for one in "01"))
    if rank.device.type == "cuda":
        captured(lambda: batch.step(buffer))[0].replay()
    else:
        batch.step(buffer)
    time.sleep(10)


def test_abort_reports_and_ends_the_process(pool, tmp_path):
    run_losing(pool.device, [0, 1], abort_without_the_last_rank, tmp_path)
    assert all("never made the call" in (tmp_path / rank).read_text() for rank in "01")


def go_on_after_a_foreign_fault(rank):
    buffer, batch = hasty_buffer(rank), Decoding(rank)
    patient = new_buffer(rank)
    batch.round_trip(patient)
    batch.decode(patient)
    routing = batch.routing(buffer)
    fault = mock.patch.object(
        torch, "cat", side_effect=RuntimeError("CUDA error: unspecified launch failure")
    )
    if rank.index == 1:
        if rank.device.type == "cuda":
            with pytest.raises(RuntimeError, match="assert"):
                batch.weights[batch.ids + 99].sum().item()
        listed = ["combine (call ", "low_latency_combine (call ", "4 tokens, hidden 2048"]
        with fault, raises_promptly(EPError, "context of rank 1", "other code", *listed) as caught:
            buffer.dispatch(**routing)
        assert str(caught.value).count(": finished") >= 4, caught.value
        for call in (buffer.check, lambda: batch.send(buffer)):
            with raises_promptly(EPError, "context of rank 1"):
                call()
    meet(rank, "broken", [0, 1])
    if rank.index == 0:
        with times_out("failed earlier, with EPError: The CUDA context of rank 1"):
            buffer.dispatch(**routing)
    meet(rank, "told", [0, 1])


def test_a_context_that_other_code_broke_is_told_with_our_last_calls(pool, tmp_path):  # MoE#47
    alone = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}  # Under MPS a fault is every rank's.
    with RankPool(2, pool.device, environment=pool._environment | alone) as doomed:
        doomed.run(go_on_after_a_foreign_fault)


STACK_TAKERS = """
import gc, threading, time
from deep_ep_fast.diagnosis.processes import stack_of

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0)

def look():
    for _ in range(5000):
        Garbage(), stack_of(0)

gc.set_threshold(3)
threads = [threading.Thread(target=look) for _ in range(3)]
for thread in threads:
    thread.start()
"""


def test_taking_stacks_beside_the_garbage_collector_does_not_deadlock():
    subprocess.run([sys.executable, "-c", STACK_TAKERS], check=True, timeout=60)


@on_ranks(2)
def test_abort_ends_with_its_buffer(cpu):
    buffer = new_buffer(cpu, timeout=0.5)
    new_buffer(cpu, on_timeout="abort").destroy()
    if cpu.index == 0:
        with raises_promptly(PeerTimeout, "rank 1"):
            Batch(cpu).dispatch(buffer)
    dist.barrier(cpu.group)
