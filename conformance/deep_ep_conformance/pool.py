"""Rank processes that live across test cases, and are replaced if one hangs or dies."""

import atexit
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from deep_ep_reference import loopback

from .channels import BadMessage, Channel, PipeChannel

START_SECONDS = 180
_AFTER_FAILURE_SECONDS = 3  # The other ranks' errors often explain the first one.
_DONE = (None, None)  # A reply is a pair of the result and the text of any error.


class RankFailure(Exception):
    """A rank raised, died or did not finish in time. The message has each failed rank's error."""


class Stall(RankFailure):
    """A rank died or did not finish in time."""


@dataclass
class Rank:
    """The first argument of a function that `RankPool.run` calls in each process.

    Attributes:
        index: This rank, numbered within `group`.
        count: The size of `group`.
        group: The process group of this run.
        device: The CPU, or this rank's GPU.
        state: Free for the function's use. It is kept between runs that share the group.
    """

    index: int
    count: int
    group: dist.ProcessGroup
    device: torch.device
    state: dict[Any, Any] = field(default_factory=dict)


class Seat(NamedTuple):
    """The start-up configuration of one rank process."""

    process: int  # Its rank in the pool.
    size: int
    local_rank: int
    host: str  # The store's host.
    port: int  # The store's port.
    device_type: str
    backend: str
    environment: dict[str, str]
    log: Path | None = None


class Job(NamedTuple):
    """Asks the ranks to call a function, as `RankPool.run` describes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    num_ranks: int
    group_key: Hashable | None


class DestroyGroups(NamedTuple):
    """Asks the ranks to destroy the groups that runs share, except those with the key `keep`."""

    keep: Hashable | None


class RankPool:
    """Rank processes on this host, which run functions on request. It is a context manager.

    The processes start on first use, and again after any failure. They listen on loopback only,
    unless `environment` names another interface.

    Args:
        size: The number of processes.
        device: "cpu" or "cuda". With fewer GPUs than ranks, ranks share them, and should run under
            MPS.
        backend: torch.distributed's backend, "gloo" or "nccl".
        environment: Variables that the processes get in addition to this process's.
        log: A file to which the processes append their output. By default they share this one's.
    """

    def __init__(
        self,
        size: int,
        device: str = "cpu",
        backend: str = "gloo",
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        self.size, self.device, self._backend, self._log = size, device, backend, log
        self._environment = dict(environment or {})
        self._processes: list[BaseProcess] = []
        self._channels: list[Channel] = []

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        num_ranks: int | None = None,
        group_key: Hashable | None = None,
        timeout: float = 120,
    ) -> list[Any]:
        """Call `function(rank, *arguments)` on each rank of a group, where `rank` is a `Rank`.

        Args:
            function: It must be importable by its name.
            arguments: The same for all ranks. They and the results must be picklable.
            num_ranks: The size of the group, which takes the pool's last processes. By default all.
            group_key: Runs with equal keys and sizes share their group. Without a key, the group is
                made for this run and destroyed after it.
            timeout: The seconds that the run may take.

        Returns:
            Each rank's result, in rank order.

        Raises:
            RankFailure: A rank raised, died or did not finish. The pool is then closed.
        """
        job = Job(function, arguments, num_ranks or self.size, group_key)
        return self._ask(job, timeout)[self.size - job.num_ranks :]

    def dissolve_groups(self, keep: Hashable | None = None) -> None:
        """Destroy the groups that runs share, except those whose `group_key` is `keep`.

        This frees the threads and memory of their buffers. Raises `RankFailure` as `run` does.
        """
        if self._channels:
            self._ask(DestroyGroups(keep), START_SECONDS)

    def close(self) -> None:
        """End the processes, by force after five seconds. A later `run` starts new ones."""
        for channel in self._channels:
            channel.close()
        end_processes(self._processes)
        self._processes, self._channels = [], []

    def _ask(self, job: Job | DestroyGroups, timeout: float) -> list[Any]:
        try:
            if not self._channels:
                self._launch()
                self._collect(START_SECONDS)
            for channel in self._channels:
                with suppress(ConnectionError):  # `_collect` reports that the rank died.
                    channel.send(job)
            return self._collect(timeout)
        except BaseException:
            self.close()  # The ranks may be out of step.
            raise

    def _launch(self) -> None:
        self._store = loopback.start_store()
        environment = {**os.environ, **loopback.VARIABLES, **self._environment}
        context = process_context()
        if any(name.startswith("PYTORCH_") for name in self._environment):
            context = multiprocessing.get_context("spawn")  # Torch reads those when imported.
        for rank in range(self.size):
            ours, theirs = PipeChannel.pair()
            seat = Seat(
                rank,
                self.size,
                rank,
                loopback.ADDRESS,
                self._store.port,
                self.device,
                self._backend,
                environment,
                self._log,
            )
            process = context.Process(target=serve, args=(theirs, seat), daemon=True)
            with mock.patch.dict(os.environ, environment if context._name == "spawn" else {}):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._channels.append(ours)

    def _collect(self, timeout: float) -> list[Any]:
        pending: dict[Any, int] = {channel: rank for rank, channel in enumerate(self._channels)}
        results: list[Any] = [None] * self.size
        problems: dict[str, list[int]] = {}  # Ranks often fail alike, and one copy is enough.
        dead: list[int] = []
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for channel in [one for one in pending if one in ready]:
                rank = pending.pop(channel)
                try:
                    results[rank], problem = channel.receive()
                except BadMessage as error:
                    problem = str(error)
                except (EOFError, OSError):
                    problem = None
                    dead.append(rank)
                if problem:
                    problems.setdefault(problem, []).append(rank)
                if problem or rank in dead:
                    deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
        parts = [f"--- process {rank}\nIt died." for rank in dead]
        parts += [f"--- {_named(ranks)}\n{problem}" for problem, ranks in problems.items()]
        if pending:
            parts.append(f"--- processes {sorted(pending.values())} did not finish")
        if parts:
            raise (Stall if dead or pending else RankFailure)("\n".join(parts))
        return results


def _named(ranks: list[int]) -> str:
    return f"process {ranks[0]}" if len(ranks) == 1 else f"processes {sorted(ranks)}"


def process_context() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Imports torch once, not in each rank.
    return context


def end_processes(processes: Iterable[BaseProcess]) -> None:
    deadline = time.monotonic() + 5
    for process in processes:
        # Under MPS, killing a process in mid-kernel can harm the others.
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def serve(channel: Channel, seat: Seat) -> None:
    """The whole life of a rank process."""
    process, size, local_rank, host, port, device_type, backend, environment, log = seat
    if log is not None:
        _redirect_output(log)
    # A full collection would touch, and so copy, all of torch's objects in this forked process.
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if host == loopback.ADDRESS and size > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"r{process}", NCCL_IB_DISABLE="1")
    store = dist.TCPStore(host, port)
    start_timeout = timedelta(seconds=START_SECONDS)
    dist.init_process_group(
        backend, store=store, rank=process, world_size=size, timeout=start_timeout
    )
    channel.send(_DONE)

    shared: dict[tuple[Hashable, int], Rank | None] = {}
    while True:
        try:
            job: Job | DestroyGroups = channel.receive()
        except (EOFError, OSError):
            break
        if isinstance(job, DestroyGroups):
            for key in [key for key in shared if key[0] != job.keep]:
                _destroy_group(shared.pop(key))
            channel.send(_DONE)
            continue
        key = (job.group_key, job.num_ranks)
        if key not in shared:
            # A group takes the last processes, so that its ranks differ from the global ones.
            first = size - job.num_ranks
            group = dist.new_group(list(range(first, size)), start_timeout)
            shared[key] = (
                Rank(process - first, job.num_ranks, group, device) if process >= first else None
            )
            del group  # A reference here would keep the group's buffers alive.
        _run(channel, job, shared[key])
        if job.group_key is None:
            _destroy_group(shared.pop(key))
    atexit._run_exitfuncs()
    os._exit(0)  # Tearing down groups whose peers have left can take until their timeout.


def _redirect_output(log: Path) -> None:
    """By descriptor, so that what native code and kernels print goes there too."""
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout = sys.stderr  # It is flushed at each line, and a rank may end without flushing.


def _run(channel: Channel, job: Job, rank: Rank | None) -> None:
    try:
        channel.send((None if rank is None else job.function(rank, *job.arguments), None))
    except BaseException:
        channel.send((None, traceback.format_exc()))


def _destroy_group(rank: Rank | None) -> None:
    if rank is not None:
        dist.destroy_process_group(rank.group)
