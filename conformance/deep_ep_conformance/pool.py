"""Rank processes that live across test cases, and are replaced if one hangs or dies."""

import atexit
import gc
import io
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

START_SECONDS = 180
_HOME = "127.0.0.1"
_AFTER_FAILURE_SECONDS = 3  # The other ranks' errors often explain the first one.


class RankFailure(Exception):
    """A rank raised, died or did not finish in time."""


class Stall(RankFailure):
    """A rank died or did not finish in time."""


@dataclass
class Rank:
    """What a function gets in each process."""

    index: int  # In `group`.
    count: int
    group: dist.ProcessGroup
    device: torch.device
    state: dict[Any, Any] = field(default_factory=dict)  # Lives as long as the group.


class Seat(NamedTuple):
    """What a rank process is told at its start."""

    process: int
    size: int
    local_rank: int
    host: str  # Of the store,
    port: int  # and its port.
    device_type: str
    backend: str
    environment: dict[str, str]


class _Job(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    num_ranks: int
    group_key: Hashable | None


class _Dissolution(NamedTuple):
    keep: Hashable | None


class RankPool:
    """Starts on first use. With fewer GPUs than ranks they share; run them under MPS then."""

    def __init__(
        self,
        size: int,
        device: str = "cpu",
        backend: str = "gloo",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.size, self.device, self._backend = size, device, backend
        self._environment = dict(environment or {})
        self._processes: list[BaseProcess] = []
        self._connections: list[Connection] = []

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
        """Call `function(rank, *arguments)` on each rank of a group, and return the results.

        Runs with equal `group_key` and `num_ranks` share their group. Without a key it is new.
        """
        job = _Job(function, arguments, num_ranks or self.size, group_key)
        return self._ask(job, timeout)[self.size - job.num_ranks :]

    def dissolve_groups(self, keep: Hashable | None = None) -> None:
        """All that runs share, but for one key's. Idle buffers still cost threads and memory."""
        if self._connections:
            self._ask(_Dissolution(keep), START_SECONDS)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        end_processes(self._processes)
        self._processes, self._connections = [], []

    def _ask(self, job: _Job | _Dissolution, timeout: float) -> list[Any]:
        try:
            if not self._connections:
                self._launch()
                self._collect(START_SECONDS)
            for connection in self._connections:
                with suppress(ConnectionError):  # Collecting will say that it died.
                    connection.send(job)
            return self._collect(timeout)
        except BaseException:
            self.close()  # The ranks may be out of step.
            raise

    def _launch(self) -> None:
        self._store = dist.TCPStore(_HOME, 0, is_master=True, wait_for_workers=False)
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, **self._environment}
        context = process_context()
        if any(name.startswith("PYTORCH_") for name in self._environment):
            context = multiprocessing.get_context("spawn")  # Torch reads those when imported.
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            seat = Seat(
                rank,
                self.size,
                rank,
                _HOME,
                self._store.port,
                self.device,
                self._backend,
                environment,
            )
            process = context.Process(target=serve, args=(theirs, seat), daemon=True)
            with mock.patch.dict(os.environ, environment if context._name == "spawn" else {}):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _collect(self, timeout: float) -> list[Any]:
        pending = {connection: rank for rank, connection in enumerate(self._connections)}
        results: list[Any] = [None] * self.size
        problems: list[str] = []
        has_died = False
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for connection in [one for one in pending if one in ready]:
                rank = pending.pop(connection)
                try:
                    message = io.BytesIO(connection.recv_bytes())
                    results[rank], problem = torch.load(message, weights_only=False)
                except (EOFError, ConnectionError):
                    problem, has_died = "It died.", True
                if problem:
                    problems.append(f"--- process {rank}\n{problem}")
                    deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
        if pending:
            problems.append(f"--- processes {sorted(pending.values())} did not finish")
        if problems:
            raise (Stall if has_died or pending else RankFailure)("\n".join(problems))
        return results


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


def serve(connection: Connection, seat: Seat) -> None:
    """The whole life of a rank process."""
    process, size, local_rank, host, port, device_type, backend, environment = seat
    gc.freeze()  # Or each full collection would walk, and so copy, all that torch has imported.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if host == _HOME and size > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ.update(
                NCCL_HOSTID=f"r{process}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
    store = dist.TCPStore(host, port)
    patience = timedelta(seconds=START_SECONDS)
    dist.init_process_group(backend, store=store, rank=process, world_size=size, timeout=patience)
    _reply(connection, None, None)

    shared: dict[tuple[Hashable, int], Rank | None] = {}
    while True:
        try:
            job: _Job | _Dissolution = connection.recv()
        except (EOFError, ConnectionError):
            break
        if isinstance(job, _Dissolution):
            for key in [key for key in shared if key[0] != job.keep]:
                _dissolve(shared.pop(key))
            _reply(connection, None, None)
            continue
        key = (job.group_key, job.num_ranks)
        if key not in shared:
            # The last processes, so that a rank in the group is not its global rank.
            first = size - job.num_ranks
            group = dist.new_group(list(range(first, size)), patience)
            shared[key] = (
                Rank(process - first, job.num_ranks, group, device) if process >= first else None
            )
            del group  # Its buffers are released with it.
        _run(connection, job, shared[key])
        if job.group_key is None:
            _dissolve(shared.pop(key))
    atexit._run_exitfuncs()
    os._exit(0)  # Tearing down groups whose peers have left can take until their timeout.


def _run(connection: Connection, job: _Job, rank: Rank | None) -> None:
    try:
        _reply(connection, None if rank is None else job.function(rank, *job.arguments), None)
    except BaseException:
        _reply(connection, None, traceback.format_exc())


def _dissolve(rank: Rank | None) -> None:
    if rank is not None:
        dist.destroy_process_group(rank.group)


def _reply(connection: Connection, result: Any, problem: str | None) -> None:
    message = io.BytesIO()
    torch.save((result, problem), message)
    connection.send_bytes(message.getvalue())
