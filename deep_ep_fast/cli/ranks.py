"""Runs a function on every rank: in processes started here, or in those of a launcher."""

import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from deep_ep_reference import EPError, loopback
from deep_ep_reference.validation import first_line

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
    limit = timedelta(seconds=settings.timeout(timeout))
    if (launch := launchers.find()) is not None:
        store, _ = launchers.meet(launch, num_ranks, limit)
        try:
            dist.init_process_group("gloo", None, limit, launch.size, launch.rank, store)
        except RuntimeError as error:
            cause = first_line(error)
            raise EPError(f"gloo cannot start. Look at GLOO_SOCKET_IFNAME. {cause}") from None
        return _run_rank(main, launch.local_rank)

    num_gpus = torch.cuda.device_count()
    num_ranks = num_ranks or default or {0: 4, 1: 8}.get(num_gpus, num_gpus)
    server = loopback.start_store()
    torch.multiprocessing.set_forkserver_preload([__name__])  # Imports torch once for all ranks.
    sharing = mps.private_daemon() if 0 < num_gpus < num_ranks else nullcontext()
    # Pickles go through a folder that only this user can open. Any user can write to the store.
    with sharing, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = (main, num_ranks, server.port, limit, folder)
        try:
            start_processes(_start_rank, arguments, num_ranks, start_method="forkserver")
        except (ProcessRaisedException, ProcessExitedException) as failure:
            if (folder / "error").exists():
                raise pickle.loads((folder / "error").read_bytes()) from None
            raise EPError(f"rank {failure.error_index} failed: {failure}") from None
        result: _Result = pickle.loads((folder / "result").read_bytes())
    return result


def _start_rank(
    rank: int, main: Main[object], num_ranks: int, port: int, limit: timedelta, folder: Path
) -> None:
    os.environ.update(loopback.VARIABLES)
    torch.set_num_threads(max(1, torch.get_num_threads() // num_ranks))
    store = dist.TCPStore(loopback.ADDRESS, port, timeout=limit)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=num_ranks, timeout=limit)

    def hand_over(name: str, value: object) -> None:
        unfinished = folder / str(rank)  # Once a rank has failed, the others may end in mid-write.
        unfinished.write_bytes(pickle.dumps(value))
        unfinished.replace(folder / name)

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
