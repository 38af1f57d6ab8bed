"""Each fault, before and between any two operations. Survivors name the rank and work on."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from decoding import Decoding
from deep_ep_fast import PeerTimeout, RankMismatch
from faults import Link, brief, die, eventually, from_all, in_own_group, run_losing
from support import (
    assert_can_still_compute,
    assert_same,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    raises_promptly,
)

CULPRIT = 1
OPERATIONS = (
    "dispatch",
    "cached dispatch",
    "combine",
    "low_latency_dispatch",
    "low_latency_combine",
    "elastic dispatch",
    "expanded dispatch",  # Without a sync, as is the next.
    "elastic combine",
)
FIRST = ("dispatch", "low_latency_dispatch", "elastic dispatch")  # The others need an earlier call.

each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def predecessors(operation):
    """On the fast path, an `ElasticBuffer`'s calls end as those of one of the two modes do."""
    earlier = OPERATIONS[:5] if operation in OPERATIONS[:5] else OPERATIONS[5:]
    other = "elastic combine" if operation in OPERATIONS[:5] else "combine"
    return [None] * (operation in FIRST) + [*earlier, other]


class Program:
    """Any operation can come next, once `lead_up` has made the handles."""

    def __init__(self, rank):
        self._rank, self._batch = rank, Decoding(rank, topk=6)
        self._patient, self.buffer = new_buffer(rank), new_buffer(rank, timeout=brief(rank))
        self._elastic = {
            buffer: new_elastic_buffer(rank, timeout=buffer.timeout)
            for buffer in (self._patient, self.buffer)
        }
        self._uses_hooks = False

    def lead_up(self, previous):
        """On all ranks."""
        self._uses_hooks ^= True
        self._routing = self._batch.routing(self._patient)
        if previous is not None:
            self._rows, *_, self._handle, _ = self._batch.dispatch(self._patient)
            self._padded, _, self._routes, _, _ = self._batch.send(self._patient)
            self._expanded, *_, self._slots, _ = self._send(self._patient, self._batch.x, True)
            self.call(previous, buffer=self._patient)
        self._patient.check()

    def call(self, operation, hidden=None, buffer=None):
        buffer, batch, hook = buffer or self.buffer, self._batch, None
        x, hooks = batch.x[:, :hidden], {"return_recv_hook": self._uses_hooks}
        if operation == "dispatch":
            buffer.dispatch(**self._routing | {"x": x})
        elif operation == "cached dispatch":
            buffer.dispatch(x, self._handle)
        elif operation == "combine":
            buffer.combine(self._rows[:, :hidden], self._handle)
        elif operation == "low_latency_dispatch":
            hook = batch.send(buffer, x=x, **hooks)[-1]
        elif operation == "elastic combine":
            self._elastic[buffer].combine(self._expanded[:, :hidden], self._slots)
        elif operation.endswith(" dispatch"):
            self._send(buffer, x, do_expand=operation == "expanded dispatch")
        else:  # Its handle fixes the shape, but not the type.
            rows = self._padded if hidden is None else self._padded.half()
            hook = batch.collect(buffer, self._padded, self._routes, x=rows, **hooks)[-1]
        if hook is not None:
            hook()
        buffer.check()

    def _send(self, buffer, x, do_expand):
        options = {"do_expand": do_expand, "do_cpu_sync": not do_expand}
        return self._elastic[buffer].dispatch(
            x, self._batch.ids, None, None, self._batch.num_experts, len(x), **options
        )

    @contextmanager
    def blames_the_culprit(self, *fragments, error_class=PeerTimeout):
        within = brief(self._rank) + 5
        with raises_promptly(error_class, f"rank {CULPRIT}", *fragments, within=within) as caught:
            yield caught
        if error_class is PeerTimeout:
            assert caught.value.missing_ranks == [CULPRIT], caught.value
        assert_can_still_compute(self._rank)

    def destroy(self):
        for buffer in (*self._elastic, *self._elastic.values()):
            buffer.destroy()

    def recover(self):
        dist.barrier(self._rank.group)  # The caller's own group is unharmed.
        self._patient.recover()
        self._batch.round_trip(self._patient)
        assert_same(self._batch.step(self._patient), self._batch.weighted())
        self._patient.recover()


def cells(rank, operation):
    """All ranks have made the call before, and start together."""
    program = Program(rank)
    for previous in predecessors(operation):
        program.lead_up(previous)
        dist.barrier(rank.group)
        yield program
        program.recover()


@each_operation
@pytest.mark.parametrize("comes_late", [False, True], ids=["absent", "late"])
@on_ranks(3, fresh=False)
def test_a_rank_that_is_not_there(rank, comes_late, operation):  # DeepEP#570, #704, Automodel#3680
    for program in cells(rank, operation):
        report = None
        if rank.index != CULPRIT:
            with program.blames_the_culprit(f"{operation}: ", "never made the call") as caught:
                program.call(operation)
            report = str(caught.value)
            with program.blames_the_culprit(report):  # It lasts.
                program.call(operation)
        reports = from_all(rank, report)
        assert reports[0] == reports[2]
        if comes_late and rank.index == CULPRIT:
            with program.blames_the_culprit(reports[0]):
                program.call(operation)


@each_operation
@on_ranks(3, fresh=False)
def test_a_stopped_rank(rank, operation):
    pid = from_all(rank, os.getpid())[CULPRIT]
    for program in cells(rank, operation):
        if rank.index == CULPRIT:
            os.kill(pid, signal.SIGSTOP)
        else:
            try:
                eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
                with program.blames_the_culprit(f"pid {pid}) is stopped"):
                    program.call(operation)
            finally:
                if rank.group.get_group_store().add("survivors", 1) % 2 == 0:
                    os.kill(pid, signal.SIGCONT)


@each_operation
@on_ranks(3, fresh=False)
def test_a_rank_in_another_operation(rank, operation):  # DeepEP#570
    for number, program in enumerate(cells(rank, operation)):
        choices = FIRST if number == 0 and operation in FIRST else OPERATIONS
        others = [other for other in choices if other != operation]
        other = others[number % len(others)]
        said = f"rank 0 called {operation}, but rank 1 called {other}"
        with program.blames_the_culprit(said, error_class=RankMismatch):
            program.call(other if rank.index == CULPRIT else operation)


@each_operation
@on_ranks(3, fresh=False)
def test_a_rank_with_other_shapes(rank, operation):  # DeepEP#208
    said = "float16 on rank 1" if operation == "low_latency_combine" else "1024 on rank 1"
    for program in cells(rank, operation):
        with program.blames_the_culprit(said, error_class=RankMismatch):
            program.call(operation, hidden=1024 if rank.index == CULPRIT else None)


@each_operation
@on_ranks(3)
def test_a_lost_signal(gpu, operation):
    link = Link(gpu, CULPRIT, 0)
    for program in cells(gpu, operation):
        if gpu.index == CULPRIT:
            link.cut()
        dist.barrier(gpu.group)
        said = "made the call, but its data did not arrive at rank 0"
        with program.blames_the_culprit(said, "deep-ep-fast doctor"):
            for _ in range(2):  # The other ranks may have got all that they need for the first.
                program.call(operation)
        dist.barrier(gpu.group)
        link.mend()


def lose_the_culprit(rank, is_killed):
    """It can end only once, so each cell has a group of its own."""
    programs = []
    for operation in OPERATIONS:
        for previous in predecessors(operation):
            program = Program(in_own_group(rank, f"{previous}, {operation}"))
            program.lead_up(previous)
            programs.append((operation, program))
    dist.barrier(rank.group)
    if rank.index == CULPRIT:
        if is_killed:
            die()
        with suppress(ZeroDivisionError):
            try:
                _ = 1 / 0
            finally:
                for _, program in programs:
                    program.destroy()
        eventually(lambda: rank.group.get_group_store().add("done", 0) == 2, seconds=100)
        return
    said = "is dead" if is_killed else "after ZeroDivisionError: division by zero"
    for operation, program in programs:
        with program.blames_the_culprit(said):
            program.call(operation)
        program.destroy()
    rank.group.get_group_store().add("done", 1)


def test_a_killed_rank(pool):  # DeepEP#370
    run_losing(pool.device, [CULPRIT], lose_the_culprit, True)


def test_a_rank_that_raises(pool):  # DeepEP#570
    pool.run(lose_the_culprit, False, num_ranks=3)
