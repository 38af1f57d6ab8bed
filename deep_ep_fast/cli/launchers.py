"""Finds this process's place, if torchrun or srun has started it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

_FIRST_PORT, _PORTS = 20000, 10000


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int
    rendezvous: str  # For `init_process_group`.


def find(variables: Mapping[str, str] = os.environ) -> Launch | None:
    if "RANK" in variables and "WORLD_SIZE" in variables:
        rank = int(variables["RANK"])
        return Launch(
            rank, int(variables["WORLD_SIZE"]), int(variables.get("LOCAL_RANK", rank)), "env://"
        )
    # A batch script has Slurm's variables too, but is no step. One task alone starts its own ranks.
    size = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    host = variables.get("MASTER_ADDR") or _first_host(variables["SLURM_STEP_NODELIST"])
    step = 37 * int(variables["SLURM_JOB_ID"]) + int(variables["SLURM_STEP_ID"])
    port = variables.get("MASTER_PORT") or _FIRST_PORT + step % _PORTS
    rank, local_rank = int(variables["SLURM_PROCID"]), int(variables["SLURM_LOCALID"])
    return Launch(rank, size, local_rank, f"tcp://{host}:{port}")


def _first_host(hosts: str) -> str:
    """Of a list such as `rack[2-3]gpu[07,09-12],other`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]
