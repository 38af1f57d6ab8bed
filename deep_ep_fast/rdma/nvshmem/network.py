"""Starts NVSHMEM for a group, and allocates the group's symmetric memory.

A process can join only one NVSHMEM *world*, the set of all PEs. Freeing its memory and
finalizing it are barriers, which a dead peer would block. So groups of the same processes reuse
each other's allocations, and the world ends only if all its ranks meet in their last `destroy()`.

Its start and its barriers join all pairs of PEs. So with rail-only links each rail is a world of
its own. A group's rails start, allocate and end together, and count as one `_World` here.
"""

import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from deep_ep_reference import BackendUnavailable, CapacityError, PeerTimeout, StoreGroup, validation
from deep_ep_reference.progress import Progress
from deep_ep_reference.waiting import Overdue, within

from ...cuda import _native, peers
from ...cuda.compiler import Variant
from ...cuda.launcher import load_kernels
from ...cuda.stages import COMPILE_SECONDS, Stages
from ...diagnosis.processes import host_identity
from ..geometry import RdmaGeometry
from . import build, environment
from .library import library

_HEAP_GRAIN_BYTES = 512 << 20  # The heap grows by this much at least.
_GROUPS_ON_RAILS = 2  # Whose regions fit into a rail's heap, by default.
_GRACE_SECONDS = 3.0
_DESTROY_SECONDS = 10.0  # At most: how long `destroy()` waits for the other ranks, or for the GPU.
_CAN_RESTART = (3, 4)  # Earlier versions keep their first ranks, even once they are finalized.
_NOT_DESTROYED = "not all of its buffers have been destroyed. Call destroy() on all its ranks first"

_Result = TypeVar("_Result")


@dataclass
class _Allocation:
    address: int
    num_bytes: int
    is_free: Callable[[], bool] = lambda: False


@dataclass
class _World:
    name: str
    pe: int
    size: int  # With all its rails.
    rail: int | None
    is_usable: bool = False  # False once a collective call into NVSHMEM has failed or hung.
    why_kept: str = _NOT_DESTROYED  # For a group of other ranks, which needs it finalized.
    users: set[str] = field(default_factory=set)  # The groups that have not been released.
    allocations: list[_Allocation] = field(default_factory=list)
    kernels: dict[str, _native.Kernel] = field(default_factory=dict)
    heaps: dict[str, int] = field(default_factory=dict)  # Of other rails, as this rank maps them.


_world: _World | None = None
_lock = threading.Lock()  # NVSHMEM's host functions are not thread-safe.


class NvshmemNetwork:
    """Implements `Network`."""

    state = 0

    def __init__(self, stages: Stages) -> None:
        self._stages, self._store_group = stages, stages.store_group
        self._taken: list[_Allocation] = []
        topology = stages.topology
        everyone = [tuple(range(topology.num_ranks))]
        self._rails = list(zip(*topology.nodes, strict=True)) if stages.is_rail_only else everyone
        found = stages.stage("finding NVSHMEM", _describe_process)
        stages.stage("compiling the kernels", self._compile, COMPILE_SECONDS)
        hosts, host_names, worlds = zip(*found, strict=True)
        if not any(worlds):
            self._start_world(len(set(hosts)) == 1, host_names)
            pes = {rank: pe for rail in self._rails for pe, rank in enumerate(rail)}
            self.pes = [pes[rank] for rank in range(len(worlds))]
        elif all(world and world[:2] == [worlds[0][0], len(worlds)] for world in worlds):
            self._check_rails([rail for *_, rail in worlds], worlds[0][3])
            self.pes = [pe for _, _, pe, _, _ in worlds]
        else:
            rank, (_, size, _, why, _) = next(pair for pair in enumerate(worlds) if pair[1])
            raise BackendUnavailable(
                f"NVSHMEM serves one set of ranks a process, and rank {rank} already uses it with "
                f"{size} ranks that are not this group's {len(worlds)}. That world cannot "
                f'end, since {why}. A group with backend="reference" needs no NVSHMEM.'
            )
        assert _world is not None
        self._world, _world.why_kept = _world, _NOT_DESTROYED
        _world.users.add(stages.store_group.name)

    def load(self, endpoint: _native.Endpoint) -> dict[str, _native.Kernel]:
        assert _world is not None
        with _lock:
            if not _world.kernels:
                variant = Variant.between_nodes(_world.size)
                kernels, modules = load_kernels(endpoint, self._cubins, variant)
                endpoint.never_unload()
                for program in ("throughput", "decode"):
                    library().register(modules[program])
                _world.kernels = kernels
        return _world.kernels

    def allocate(self, num_bytes: int, operation: str, timeout: float) -> list[int]:
        assert _world is not None
        allocations = _world.allocations
        free = [
            index
            for index, allocation in enumerate(allocations)
            if allocation.num_bytes >= num_bytes and allocation.is_free()
        ]
        # A rail's heap is there from the start. Another may grow by a page more, for the alignment.
        may_try = self._stages.is_rail_only or self._has_room(
            num_bytes + _native.NETWORK_PAGE_BYTES
        )
        by_rank = self._store_group.gather(operation, (free, may_try), timeout)
        if common := set.intersection(*(set(theirs) for theirs, _ in by_rank)):
            allocation = allocations[
                min(common, key=lambda index: (allocations[index].num_bytes, index))
            ]
        else:
            short = [rank for rank, (_, has_room) in enumerate(by_rank) if not has_room]
            allocation = self._extend_heap(num_bytes, short, operation, timeout)
        allocation.is_free = lambda: False
        self._taken.append(allocation)

        topology, own = self._stages.topology, allocation.address
        nvl_peers = topology.own_node
        if self._stages.is_rail_only:
            return self._map_other_rails(own, nvl_peers)
        addresses = [0] * topology.num_ranks
        for rank in nvl_peers:
            is_own = rank == topology.rank
            addresses[rank] = own if is_own else library().address_on(self.pes[rank], own)
        is_mapped = all(addresses[rank] for rank in nvl_peers)
        unmapped = self._store_group.gather(operation, not is_mapped, timeout)
        if any(unmapped):
            raise BackendUnavailable(
                f"NVSHMEM cannot map all ranks of the node of rank {unmapped.index(True)}. Let "
                "`node_id` join only ranks of one host whose GPUs have peer access."
            )
        return addresses

    def start_afresh(self, store_group: StoreGroup) -> None:
        self._store_group = store_group

    def release(self, has_ended: Callable[[], bool]) -> None:
        for allocation in self._taken:
            allocation.is_free = has_ended
        self._taken = []
        self._world.users.discard(self._stages.store_group.name)

    def finalize(self) -> None:
        """After `release`. Ends the world, if no group uses it and all its ranks come here too."""
        world = self._world
        if world is not _world or world.users or not world.is_usable:
            return
        if obstacle := self._meet_to_finalize():
            world.why_kept = obstacle
            return

        def finalize() -> None:
            global _world
            library().finalize()
            _world = None

        world.is_usable = False
        with suppress(Overdue, BackendUnavailable):  # A rank has died since they met.
            self._within(self._stages.timeout, finalize)

    def _meet_to_finalize(self) -> str:
        """What stands in the way, or nothing. All ranks come to the same answer."""
        if library().release < _CAN_RESTART:
            return "that takes NVSHMEM 3.4 or later"
        group, seconds = self._stages.store_group, min(self._stages.timeout, _DESTROY_SECONDS)
        # With its own `Progress`: to the session's, a rank that has destroyed its buffers is gone.
        ranks = StoreGroup(group.store, group.rank, Progress(len(self.pes)), f"{group.name}/end")
        try:
            ranks.gather("destroy()", None, seconds)
            is_idle = False
            with suppress(Overdue, RuntimeError):  # The GPU may be stuck, or its context broken.
                within(seconds, self._idle_and_unmap)
                is_idle = True
            # This round also shows that no rank has died while it waited in the first.
            idle = ranks.gather("destroy()", is_idle, seconds + _GRACE_SECONDS)
        except PeerTimeout as error:
            return f"one of its ranks was dead or late, and finalizing would hang ({error})"
        return "" if all(idle) else f"the GPU of its rank {idle.index(False)} was busy or broken"

    def _idle_and_unmap(self) -> None:
        """With CUDA IPC, a heap must outlive its mappings."""
        torch.cuda.synchronize(self._stages.device)
        while self._world.heaps and not self._world.users:  # This may outlast its deadline.
            _native.unmap_foreign(self._stages.device.index, self._world.heaps.popitem()[1])

    def _check_rails(self, joined: Sequence[int | None], why_kept: str) -> None:
        """`joined` has each rank's rail in the world that stands."""
        found = [{joined[rank] for rank in rail} for rail in self._rails]
        is_same_kind = (None not in joined) == self._stages.is_rail_only
        if not is_same_kind or max(map(len, found)) > 1 or len(set(joined)) != len(found):
            raise BackendUnavailable(
                "these ranks already use NVSHMEM with other rails, or with another "
                f"DEEP_EP_FAST_RAIL_ONLY. That world cannot end, since {why_kept}."
            )

    def _map_other_rails(self, own: int, nvl_peers: Sequence[int]) -> list[int]:
        """Only at start-up. NVSHMEM maps no heap outside its world, so CUDA IPC does."""
        stages, world, device = self._stages, self._world, self._stages.device.index

        def export() -> tuple[str, str, int]:
            try:
                handle, offset = _native.export_foreign(device, own)
            except _native.CudaError as error:
                raise BackendUnavailable(
                    f"{error}. DEEP_EP_FAST_RAIL_ONLY needs NVSHMEM_DISABLE_CUDA_VMM=1, its "
                    "default, from the first time that this process starts NVSHMEM."
                ) from None
            return f"{world.rail}/{world.pe}", handle.hex(), offset

        heaps = stages.stage("sharing NVSHMEM's heap", export)
        addresses = [own * (rank == stages.topology.rank) for rank in range(len(heaps))]

        def map_heaps() -> None:
            for rank in set(nvl_peers) - {stages.topology.rank}:
                name, handle, offset = heaps[rank]
                if name not in world.heaps:
                    world.heaps[name] = peers.mapped(
                        _native.map_foreign, device, bytes.fromhex(handle), timeout=stages.timeout
                    )
                addresses[rank] = world.heaps[name] + offset

        stages.stage("mapping the peers' memory", map_heaps)
        return addresses

    def _compile(self) -> None:
        self._cubins = build.cubins_for(self._stages.architecture, self._stages.topology.num_ranks)

    def _start_world(self, is_one_host: bool, host_names: Sequence[str]) -> None:
        global _world
        stages, rank, size = self._stages, self._store_group.rank, len(self._store_group.members)
        (rail,) = (rail for rail in self._rails if rank in rail)
        pe, heap_bytes = rail.index(rank), 0  # A heap that can grow starts empty.
        if stages.is_rail_only:
            region_bytes = RdmaGeometry(stages.topology).region_bytes
            wanted = _GROUPS_ON_RAILS * (region_bytes + 2 * _native.NETWORK_PAGE_BYTES)
            heap_bytes = environment.fixed_heap_bytes(wanted)
        shares_gpu = len(set(stages.gpus)) < size
        # Without a network, NVSHMEM signals with atomics on the peers' memory.
        can_map = stages.stage("checking the links", lambda: is_one_host and stages.has_atomics())

        def check() -> dict[str, str]:
            environment.check_hosts([host_names[other] for other in rail])
            if not self._has_room(heap_bytes):
                raise BackendUnavailable(
                    f"NVSHMEM's heap needs {(heap_bytes + _HEAP_GRAIN_BYTES) >> 20} MiB of free "
                    "GPU memory to start. Build the Buffer before the model and its caches fill "
                    "the GPU."
                )
            chosen = environment.defaults(is_one_host, all(can_map))
            if stages.is_rail_only:
                chosen |= environment.for_rails(heap_bytes, shares_gpu)
            return chosen

        variables = stages.stage("checking NVSHMEM's settings", check)[rank]

        def make_id() -> tuple[str, str] | None:
            return (uuid.uuid4().hex, library().new_id().hex()) if pe == 0 else None

        def join(turn: Sequence[int]) -> bool:
            if turn != rail:
                return True
            # One rank's failure leaves the others waiting in NVSHMEM. They give up before the
            # stage does, and without an error of their own, so that all report that failure.
            with suppress(Overdue):
                self._within(seconds, partial(library().join, unique_id, pe, len(rail)))
                return True
            return False

        with environment.applied(variables):
            ids = stages.stage("making NVSHMEM's id", make_id, 0, environment.ADVICE)
            name, unique_id = ids[self._rails[0][0]][0], bytes.fromhex(ids[rail[0]][1])
            _world = _World(
                name, pe, size, self._rails.index(rail) if stages.is_rail_only else None
            )
            seconds = stages.timeout + _GRACE_SECONDS
            # Worlds on one GPU each ask the MPS daemon, which can fail one of two queries at once.
            for turn in self._rails if shares_gpu else [rail]:
                step = partial(join, turn)
                joined = stages.stage("starting NVSHMEM", step, seconds + _GRACE_SECONDS)
                if not all(joined):
                    late = f"starting NVSHMEM does not end on rank {joined.index(False)}."
                    raise BackendUnavailable(f"{late} {environment.ADVICE}")
        _world.is_usable = True

    def _within(self, seconds: float, function: Callable[[], _Result]) -> _Result:
        """Gives a deadline to a call into NVSHMEM. Raises `Overdue`."""

        def call() -> _Result:
            with _lock, torch.cuda.device(self._stages.device):
                torch.cuda.mem_get_info()  # Makes the context current on this thread.
                return function()

        return within(seconds, call)

    def _has_room(self, num_bytes: int) -> bool:
        """NVSHMEM ends the process if the GPU has no room for a larger heap."""
        device, needed = self._stages.device, (num_bytes + _HEAP_GRAIN_BYTES) * self._stages.sharers
        if torch.cuda.mem_get_info(device)[0] < needed:
            torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] >= needed

    def _extend_heap(
        self, num_bytes: int, short: list[int], operation: str, timeout: float
    ) -> _Allocation:
        assert _world is not None
        if not short:
            try:
                _world.is_usable = False
                address = self._within(timeout, partial(library().allocate, num_bytes))
                _world.is_usable = True
            except Overdue:
                # If ranks have died, this raises a timeout that names them.
                self._store_group.gather(operation, False, 1)
                raise PeerTimeout(f"{operation}: NVSHMEM's allocation does not end.") from None
            by_rank = self._store_group.gather(operation, address != 0, timeout)
            short = [rank for rank, has_memory in enumerate(by_rank) if not has_memory]
        if short and self._stages.is_rail_only:
            raise CapacityError(
                f"{operation}: NVSHMEM's heap has no room for {num_bytes:,} more bytes on "
                f"{validation.name_ranks(short)}, and cannot grow under DEEP_EP_FAST_RAIL_ONLY. "
                "Raise NVSHMEM_SYMMETRIC_SIZE to that much for each group, before this process "
                "first starts NVSHMEM."
            )
        if short:
            raise CapacityError(
                f"{operation}: there is no GPU memory for {num_bytes:,} more bytes of NVSHMEM's "
                f"heap on {validation.name_ranks(short)}. Leave more memory free, lower "
                "num_max_dispatch_tokens_per_rank, or raise NVSHMEM_SYMMETRIC_SIZE if it is set."
            )
        _world.allocations.append(_Allocation(address, num_bytes))
        return _world.allocations[-1]


def _describe_process() -> tuple[str, str, tuple[str, int, int, str, int | None] | None]:
    """This process's host, by identity and by name, and any world that it has joined."""
    if _world is None and library().has_started():
        raise BackendUnavailable(
            "other code has started NVSHMEM in this process, and its world cannot be shared. If "
            "that is PyTorch's symmetric memory, set TORCH_SYMMMEM=CUDA, and do not call its "
            'set_backend("NVSHMEM").'
        )
    if _world is not None and not _world.is_usable:
        raise BackendUnavailable(
            "NVSHMEM has failed in this process before, and cannot start again."
        )
    world = None
    if _world is not None:
        world = _world.name, _world.size, _world.pe, _world.why_kept, _world.rail
    return host_identity(), socket.gethostname(), world
