"""Starts NVSHMEM for a group, and allocates the group's symmetric memory.

A process can join only one NVSHMEM *world*, the set of all PEs. The world is never finalized and
its memory never freed: both are barriers, which a dead peer would block. Instead, later groups of
the same processes reuse the allocations.
"""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from deep_ep_reference import BackendUnavailable, CapacityError, PeerTimeout, StoreGroup, validation
from deep_ep_reference.waiting import Overdue, within

from ...cuda import _native, peers
from ...cuda.launcher import load_kernels
from ...cuda.stages import COMPILE_SECONDS, Stages
from ...diagnosis.processes import host_identity
from ..network import KERNELS
from . import build, environment
from .library import library

_HEAP_GRAIN_BYTES = 512 << 20  # The heap grows by this much at least.


@dataclass
class _Allocation:
    address: int
    num_bytes: int
    is_free: Callable[[], bool] = lambda: False


@dataclass
class _World:
    name: str
    pe: int
    size: int
    is_usable: bool = False  # False once a collective call into NVSHMEM has failed or hung.
    allocations: list[_Allocation] = field(default_factory=list)
    kernels: dict[str, _native.Kernel] = field(default_factory=dict)


_world: _World | None = None
_lock = threading.Lock()  # NVSHMEM's host functions are not thread-safe.


class NvshmemNetwork:
    """Implements `Network`."""

    state = 0

    def __init__(self, stages: Stages, nvl_peers: Sequence[int]) -> None:
        self._stages, self._nvl_peers, self._store_group = stages, nvl_peers, stages.store_group
        self._taken: list[_Allocation] = []
        found = stages.stage("finding NVSHMEM", _describe_process)
        stages.stage("compiling the kernels", self._compile, COMPILE_SECONDS)
        worlds = [world for _, world in found]
        if not any(worlds):
            self._start_world(len({host for host, _ in found}) == 1)
            self.pes = list(range(len(worlds)))
        elif all(world and world[:2] == [worlds[0][0], len(worlds)] for world in worlds):
            self.pes = [pe for _, _, pe in worlds]
        else:
            rank, (_, size, _) = next((rank, world) for rank, world in enumerate(worlds) if world)
            raise BackendUnavailable(
                f"NVSHMEM serves one set of ranks a process, and rank {rank} already uses it with "
                f"{size} ranks that are not this group's {len(worlds)}. Build the group that "
                'matters most first, and give the other backend="reference".'
            )

    def load(self, endpoint: _native.RdmaEndpoint) -> dict[str, _native.Kernel]:
        assert _world is not None
        with _lock:
            if not _world.kernels:
                kernels, module = load_kernels(endpoint, self._cubin, KERNELS)
                endpoint.never_unload()
                library().register(module)
                _world.kernels = kernels
        return _world.kernels

    def allocate(self, num_bytes: int, operation: str, timeout: float) -> _native.Window:
        assert _world is not None
        allocations, device = _world.allocations, self._stages.device
        free = [
            index
            for index, allocation in enumerate(allocations)
            if allocation.num_bytes >= num_bytes and allocation.is_free()
        ]
        needed = (num_bytes + _HEAP_GRAIN_BYTES) * self._stages.sharers
        if torch.cuda.mem_get_info(device)[0] < needed:
            torch.cuda.empty_cache()
        by_rank = self._store_group.gather(
            operation, (free, torch.cuda.mem_get_info(device)[0] >= needed), timeout
        )
        if common := set.intersection(*(set(theirs) for theirs, _ in by_rank)):
            allocation = allocations[
                min(common, key=lambda index: (allocations[index].num_bytes, index))
            ]
        else:
            short = [rank for rank, (_, has_room) in enumerate(by_rank) if not has_room]
            allocation = self._extend_heap(num_bytes, short, operation, timeout)
        allocation.is_free = lambda: False
        self._taken.append(allocation)

        window = _native.Window()
        window.own, ours = allocation.address, self._store_group.rank
        window.nvl_peers = nvl_peers = [
            window.own if rank == ours else library().address_on(self.pes[rank], window.own)
            for rank in self._nvl_peers
        ]
        unmapped = self._store_group.gather(operation, not all(nvl_peers), timeout)
        if any(unmapped):
            raise BackendUnavailable(
                f"NVSHMEM cannot map all ranks of the node of rank {unmapped.index(True)}. Let "
                "`node_id` join only ranks of one host whose GPUs have peer access."
            )
        return window

    def start_afresh(self, store_group: StoreGroup) -> None:
        self._store_group = store_group

    def release(self, has_ended: Callable[[], bool]) -> None:
        for allocation in self._taken:
            allocation.is_free = has_ended
        self._taken = []

    def _compile(self) -> None:
        self._cubin = build.cubin_for(self._stages.architecture)

    def _start_world(self, is_one_host: bool) -> None:
        global _world
        stages, rank, size = self._stages, self._store_group.rank, len(self._store_group.members)
        link_problem = partial(peers.link_problem, stages.device.index, stages.gpus[rank])
        can_map = stages.stage(
            "checking the links", lambda: is_one_host and not any(map(link_problem, stages.gpus))
        )
        variables = stages.stage(
            "checking NVSHMEM's settings", partial(environment.defaults, is_one_host, all(can_map))
        )[rank]

        def make_id() -> tuple[str, str] | None:
            return (uuid.uuid4().hex, library().new_id().hex()) if rank == 0 else None

        def join() -> None:
            torch.cuda.mem_get_info()  # Makes the context current on this thread.
            library().join(bytes.fromhex(unique_id), rank, size)

        with environment.applied(variables):
            name, unique_id = stages.stage("making NVSHMEM's id", make_id, 0, environment.ADVICE)[0]
            _world = _World(name, rank, size)
            try:
                stages.stage("starting NVSHMEM", join, 0, environment.ADVICE)
            except PeerTimeout as error:  # The ranks are alive, or they would not have got here.
                raise BackendUnavailable(f"{error} {environment.ADVICE}") from None
        _world.is_usable = True

    def _extend_heap(
        self, num_bytes: int, short: list[int], operation: str, timeout: float
    ) -> _Allocation:
        assert _world is not None

        def allocate() -> int:
            with _lock, torch.cuda.device(self._stages.device):
                torch.cuda.mem_get_info()  # Makes the context current on this thread.
                return library().allocate(num_bytes)

        if not short:  # NVSHMEM ends the process if the GPU has no room for a larger heap.
            try:
                _world.is_usable = False
                address = within(timeout, allocate)
                _world.is_usable = True
            except Overdue:
                # If ranks have died, this raises a timeout that names them.
                self._store_group.gather(operation, False, 1)
                raise PeerTimeout(f"{operation}: NVSHMEM's allocation does not end.") from None
            by_rank = self._store_group.gather(operation, address != 0, timeout)
            short = [rank for rank, has_memory in enumerate(by_rank) if not has_memory]
        if short:
            raise CapacityError(
                f"{operation}: there is no GPU memory for {num_bytes:,} more bytes of NVSHMEM's "
                f"heap on {validation.name_ranks(short)}. Leave more memory free, lower "
                "num_max_dispatch_tokens_per_rank, or raise NVSHMEM_SYMMETRIC_SIZE if it is set."
            )
        _world.allocations.append(_Allocation(address, num_bytes))
        return _world.allocations[-1]


def _describe_process() -> tuple[str, tuple[str, int, int] | None]:
    """This process's host and, if it has joined a world, that world's name, size and own PE."""
    if _world is None and library().has_started():
        raise BackendUnavailable(
            "other code has started NVSHMEM in this process, as PyTorch's symmetric memory does, "
            "and its world cannot be shared. Build the Buffer first, or set TORCH_SYMMMEM=CUDA."
        )
    if _world is not None and not _world.is_usable:
        raise BackendUnavailable(
            "NVSHMEM has failed in this process before, and cannot start again."
        )
    world = None if _world is None else (_world.name, _world.size, _world.pe)
    return host_identity(), world
