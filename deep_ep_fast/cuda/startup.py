"""Starts the fast path: within a node here, and between nodes in ../rdma."""

from collections.abc import Callable

import torch

from deep_ep_reference import BackendUnavailable, StoreGroup, Topology

from .. import settings
from ..policy import Policy
from ..rdma.startup import start_rdma
from . import _native, compiler, geometry, peers
from .arena import Arena
from .backend import CudaBackend
from .base import FastBackend
from .launcher import Launcher, load_programs
from .stages import COMPILE_SECONDS, Stages

_PROGRAMMATIC_LAUNCH_IN_GRAPHS = 12030  # A driver version.


def start_cuda_backend(
    store_group: StoreGroup,
    topology: Topology,
    find_stream: Callable[[], torch.cuda.Stream],
    policy: Policy,
    low_latency_bytes: int,
    processes: list[int],
) -> FastBackend:
    """Collective. Raises the same `BackendUnavailable` on all ranks if any of them cannot start.

    `processes` has each rank's process id, or 0 where it means nothing to this rank.
    """
    if (largest := max(map(len, topology.nodes))) > _native.MAX_PEERS:
        raise BackendUnavailable(
            f"the kernels serve up to {_native.MAX_PEERS} ranks a node, not {largest}. Divide it "
            "with `node_id` or DEEP_EP_FAST_RANKS_PER_NODE."
        )
    stages = Stages(store_group, topology, policy.stage_timeout, find_stream)
    try:
        if len(topology.nodes) > 1:
            return start_rdma(stages)
        backend = _Startup(stages).run(low_latency_bytes, policy.masks)
        backend.launcher.endpoint.set_peers(processes)
        return backend
    except BaseException:
        stages.undo()
        raise


class _Startup:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._topology, self._device = stages, stages.topology, stages.device

    def run(self, low_latency_bytes: int, isolates: bool) -> CudaBackend:
        stages = self._stages
        stages.stage("compiling the kernels", self._compile, COMPILE_SECONDS)
        self._regions = stages.stage("allocating shared memory", self._allocate)
        stages.stage("mapping the peers' memory", self._connect)
        stages.stage("the first exchange", lambda: self._backend.announce(stages.handshake, None))
        hint = max(
            stages.store_group.gather("start-up (size hints)", low_latency_bytes, stages.timeout)
        )
        self._backend.low_latency.reserve(hint, stages.handshake, isolates)
        return self._backend

    def _compile(self) -> None:
        self._cubins = compiler.cubins_for(self._stages.architecture)

    def _allocate(self) -> str:
        stages, rank, num_ranks = self._stages, self._topology.rank, self._topology.num_ranks
        gpu, max_bytes = torch.cuda.get_device_properties(self._device), settings.arena_bytes()
        arena = Arena(
            self._device.index,
            gpu.total_memory // max(8, 4 * stages.sharers) if max_bytes is None else max_bytes,
        )
        stages.releases.append(arena.release)

        endpoint = _native.Endpoint(
            self._device.index, rank, num_ranks, stages.raw_stream, arena.memory
        )
        stages.releases.append(endpoint.release)
        region = endpoint.allocate_region(geometry.staging_bytes_per_peer(num_ranks))
        kernels = load_programs(endpoint, self._cubins)
        endpoint.set_kernels(kernels)
        launcher = Launcher(endpoint, self._topology, self._device.index)
        stages.releases.append(launcher.release)

        is_recent = stages.has_bulk_copies
        sizes = geometry.Geometry(
            num_ranks,
            stages.max_blocks,
            cache_bytes=gpu.L2_cache_size // stages.sharers,
            shared_bytes=stages.shared_bytes(kernels, is_local=False),
            programmatic_launch=is_recent
            and _native.driver_version() >= _PROGRAMMATIC_LAUNCH_IN_GRAPHS,
        )
        local_bytes, pulls = stages.shared_bytes(kernels, is_local=True), settings.combine_pulls()
        self._backend = CudaBackend(launcher, arena, sizes, self._device, local_bytes, pulls)
        self._backend.reset(stages.store_group.rendezvous_id, stages.timeout)
        return region.hex()

    def _connect(self) -> None:
        for peer, (gpu, region) in enumerate(zip(self._stages.gpus, self._regions, strict=True)):
            if peer == self._topology.rank:
                continue
            problem = peers.link_problem(
                self._device.index, self._stages.gpus[self._topology.rank], gpu
            )
            if not problem:
                try:
                    connect = self._backend.launcher.endpoint.connect
                    peers.mapped(connect, peer, bytes.fromhex(region), timeout=self._stages.timeout)
                except _native.CudaError as error:
                    problem = str(error)
            if problem:
                raise BackendUnavailable(f"it cannot reach rank {peer} (GPU {gpu}): {problem}.")
