"""Runs a function on every rank: in processes started here, or in those of a launcher."""

import os
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from deep_ep_reference import ArgumentError, EPError

from .. import settings
from . import launchers, mps

_Result = TypeVar("_Result")
Main = Callable[[torch.device], _Result]


def run(
    main: Main[_Result],
    num_ranks: int | None,
    default: int | None = None,
    timeout: float | None = None,
) -> _Result:
    """Calls `main(device)` with a gloo default group. Raises the first `EPError` of any rank.

    Returns rank 0's result, or under a launcher this rank's.
    """
    patience = timedelta(seconds=settings.timeout(timeout))
    if (launch := launchers.find()) is not None:
        rank, size, local_rank, rendezvous = launch
        if num_ranks not in (None, size):
            raise ArgumentError(f"--ranks is {num_ranks}, but the launcher started {size}.")
        dist.init_process_group("gloo", rendezvous, patience, size, rank)
        return _run_rank(main, local_rank)

    num_gpus = torch.cuda.device_count()
    num_ranks = num_ranks or default or {0: 4, 1: 8}.get(num_gpus, num_gpus)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.set_forkserver_preload([__name__])  # Imports torch once for all ranks.
    with mps.private_daemon() if 0 < num_gpus < num_ranks else nullcontext():
        arguments = (main, num_ranks, store.port, patience)
        try:
            start_processes(_start_rank, arguments, num_ranks, start_method="forkserver")
        except (ProcessRaisedException, ProcessExitedException) as failure:
            if store.check(["error"]):
                raise pickle.loads(store.get("error")) from None
            raise EPError(f"rank {failure.error_index} failed: {failure}") from None
    result: _Result = pickle.loads(store.get("result"))
    return result


def _start_rank(
    rank: int, main: Main[object], num_ranks: int, port: int, patience: timedelta
) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // num_ranks))
    store = dist.TCPStore("127.0.0.1", port, timeout=patience)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=num_ranks, timeout=patience)

    def hand_over(key: str, value: object) -> None:
        store.set(key, pickle.dumps(value))  # type: ignore[arg-type]
        store.check([key])  # `set` does not wait, and this process is about to end.

    try:
        result = _run_rank(main, rank)
    except EPError as error:
        hand_over("error", error)
        raise
    if rank == 0:
        hand_over("result", result)


def _run_rank(main: Main[_Result], local_rank: int) -> _Result:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    result = main(device)
    dist.barrier()
    dist.destroy_process_group()
    return result
