"""Finds this process's rank and connects to its peers, if torchrun or srun has started it."""

import os
import re
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from deep_ep_reference import ArgumentError, EPError, loopback
from deep_ep_reference.validation import first_line

from ..diagnosis.processes import host_identity

_FIRST_PORT, _PORTS = 20000, 10000


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int
    rendezvous: str  # The address of the launcher's store, as tcp://host:port.


class Meeting(NamedTuple):
    store: dist.Store
    host: str  # Where all ranks reach rank 0. The loopback address if they share a host.


def find(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """Ends the program with one line if a launcher's variables are incomplete or wrong."""
    try:
        if "RANK" in variables and "WORLD_SIZE" in variables:
            return _from_torchrun(variables)
        return _from_slurm(variables)
    except ArgumentError as error:
        sys.exit(f"The environment looks like a launcher's, but {error}")


def meet(launch: Launch, num_ranks: int | None, timeout: timedelta) -> Meeting:
    """Collective. On one host, it also makes loopback this process's default interface."""
    rank, size, _, rendezvous = launch
    if num_ranks not in (None, size):
        raise ArgumentError(f"--ranks is {num_ranks}, but the launcher started {size}.")
    host, _, port = rendezvous.removeprefix("tcp://").rpartition(":")
    host = host.strip("[]")  # An IPv6 address may come in brackets.
    try:
        # torchrun's store outlives a restart, so each attempt needs keys of its own.
        attempt = f"deep_ep_fast/attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = dist.PrefixStore(attempt, _open_store(launch, host, int(port), timeout))
        store.set(f"host/{rank}", host_identity())
        hosts = set(store.multi_get([f"host/{peer}" for peer in range(size)]))
    except (dist.DistError, OSError) as error:
        cause = first_line(error)
        raise EPError(f"the {size} ranks have not met at {host}:{port}: {cause}") from None
    if len(hosts) > 1:
        return Meeting(store, host)
    for name, interface in loopback.VARIABLES.items():
        os.environ.setdefault(name, interface)
    return Meeting(store, loopback.ADDRESS)


def _open_store(launch: Launch, host: str, port: int, timeout: timedelta) -> dist.Store:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun is the server.
        return dist.TCPStore(host, port, timeout=timeout)
    if not _launcher_says_one_host(launch.size, host):
        is_server = launch.rank == 0
        return dist.TCPStore(host, port, None, is_server, timeout, wait_for_workers=False)
    if launch.rank == 0:
        return loopback.start_store(port, timeout)
    return dist.TCPStore(loopback.ADDRESS, port, timeout=timeout)


def _launcher_says_one_host(size: int, host: str) -> bool:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return os.environ["LOCAL_WORLD_SIZE"] == str(size)
    # With RANK, the ranks may belong to several of Slurm's steps.
    if os.environ.get("SLURM_STEP_NUM_TASKS") == str(size) and "SLURM_STEP_NUM_NODES" in os.environ:
        return os.environ["SLURM_STEP_NUM_NODES"] == "1"
    return size == 1 or host in ("localhost", "::1") or host.startswith("127.")


def _from_torchrun(variables: Mapping[str, str]) -> Launch:
    size = _number(variables, "WORLD_SIZE", least=1)
    rank = _number(variables, "RANK", most=size - 1)
    local_rank = _number(variables, "LOCAL_RANK") if "LOCAL_RANK" in variables else rank
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not variables.get(name)]:
        raise ArgumentError(
            f"it lacks {' and '.join(missing)}. To run alone, unset RANK and WORLD_SIZE."
        )
    return Launch(rank, size, local_rank, f"tcp://{variables['MASTER_ADDR']}:{_port(variables)}")


def _from_slurm(variables: Mapping[str, str]) -> Launch | None:
    # A batch script has Slurm's variables too, but is no step. One task alone starts its own ranks.
    if "SLURM_STEP_NUM_TASKS" not in variables:
        return None
    if (size := _number(variables, "SLURM_STEP_NUM_TASKS", least=1)) == 1:
        return None
    host = variables.get("MASTER_ADDR") or _first_host(_text(variables, "SLURM_STEP_NODELIST"))
    step = 37 * _number(variables, "SLURM_JOB_ID") + _number(variables, "SLURM_STEP_ID")
    port = _port(variables) if variables.get("MASTER_PORT") else _FIRST_PORT + step % _PORTS
    rank = _number(variables, "SLURM_PROCID", most=size - 1)
    return Launch(rank, size, _number(variables, "SLURM_LOCALID"), f"tcp://{host}:{port}")


def _first_host(hosts: str) -> str:
    """The first name in a Slurm host list such as `rack[2-3]gpu[07,09-12],other`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _port(variables: Mapping[str, str]) -> int:
    return _number(variables, "MASTER_PORT", least=1, most=65535)


def _number(variables: Mapping[str, str], name: str, least: int = 0, most: int = 2**32) -> int:
    text = _text(variables, name)
    if not (text.strip().isdecimal() and least <= int(text) <= most):
        bounds = f"from {least} up" if most == 2**32 else f"from {least} to {most}"
        raise ArgumentError(f"{name} is {text!r}. It must be a whole number {bounds}.")
    return int(text)


def _text(variables: Mapping[str, str], name: str) -> str:
    if not variables.get(name):
        raise ArgumentError(f"it lacks {name}.")
    return variables[name]
