"""Starts the fast path."""

from collections.abc import Callable

import torch

from deep_ep_reference import BackendUnavailable, CapacityError, StoreGroup, Topology

from .. import settings
from ..diagnosis.processes import host_identity
from ..policy import Policy
from ..rdma.geometry import RdmaGeometry
from ..rdma.network import Network
from ..rdma.nvshmem.network import NvshmemNetwork
from . import _native, compiler, fabric, geometry, peers
from .arena import Arena
from .backend import FastBackend
from .launcher import Launcher, load_kernels
from .stages import COMPILE_SECONDS, Stages

_PROGRAMMATIC_LAUNCH_IN_GRAPHS = 12030  # A driver version.


def start_cuda_backend(
    store_group: StoreGroup,
    topology: Topology,
    find_stream: Callable[[], torch.cuda.Stream],
    policy: Policy,
    low_latency_bytes: int,
    processes: list[int],
    is_rail_only: bool,
) -> FastBackend:
    """Collective. Raises the same `BackendUnavailable` on all ranks if any of them cannot start.

    `processes` has each rank's process id, or 0 where it means nothing to this rank.
    """
    most = _native.MAX_PEERS if len(topology.nodes) == 1 else _native.MAX_MEMBERS
    if (largest := max(map(len, topology.nodes))) > most:
        raise BackendUnavailable(
            f"the kernels serve one node of up to {_native.MAX_PEERS} ranks, or several of up to "
            f"{_native.MAX_MEMBERS}, but one has {largest}. Divide it with `node_id` or "
            "DEEP_EP_FAST_RANKS_PER_NODE."
        )
    if is_rail_only and (smallest := min(map(len, topology.nodes))) != largest:
        raise BackendUnavailable(
            f"DEEP_EP_FAST_RAIL_ONLY needs nodes of one size, but one has {largest} ranks and "
            f"another {smallest}. Even them out, or unset it."
        )
    stages = Stages(store_group, topology, policy.stage_timeout, find_stream, is_rail_only)
    try:
        backend = _between_nodes(stages) if len(topology.nodes) > 1 else _on_one_node(stages)
        stages.stage("the first exchange", lambda: backend.announce(stages.handshake, None))
        hints = store_group.gather("start-up (size hints)", low_latency_bytes, stages.timeout)
        if not is_rail_only:
            backend.low_latency.reserve(max(hints), stages.handshake, policy.masks)
        if backend.network is None:
            backend.launcher.endpoint.set_peers(processes)
        return backend
    except BaseException:
        stages.undo()
        raise


def start_network(stages: Stages) -> Network:
    return NvshmemNetwork(stages)


def _on_one_node(stages: Stages) -> FastBackend:
    own_gpu = stages.gpus[stages.topology.rank]
    links = stages.stage(
        "checking the links",
        lambda: (host_identity(), fabric.domain(own_gpu), stages.has_atomics()),
    )
    hosts, domains, atomics = map(set, zip(*links, strict=True))
    is_rack = len(hosts) > 1 and len(domains) == 1 and all(domains)
    kind = getattr(_native.HandleKind, "FABRIC" if is_rack else settings.handles().upper())
    variant = compiler.Variant.one_node(len(stages.gpus), is_rack or all(atomics))
    cubins: dict[str, bytes] = {}
    backends: list[FastBackend] = []

    def allocate() -> str:
        if (max_bytes := settings.arena_bytes()) is None:
            total = torch.cuda.get_device_properties(stages.device).total_memory
            max_bytes = total // max(8, 4 * stages.sharers)
        arena = Arena(stages.device.index, max_bytes, kind, settings.arena_is_fixed())
        stages.releases.append(arena.release)
        endpoint = _new_endpoint(stages, arena.memory)
        region = endpoint.allocate_region(geometry.staging_bytes_per_peer(len(stages.gpus)))
        kernels, _ = load_kernels(endpoint, cubins, variant)
        backends.append(_new_backend(stages, endpoint, kernels, arena, None))
        return region.hex()

    stages.stage(
        "compiling the kernels",
        lambda: cubins.update(compiler.cubins_for(stages.architecture, variant)),
        COMPILE_SECONDS,
    )
    regions = stages.stage("allocating shared memory", allocate)
    endpoint = backends[0].launcher.endpoint
    stages.stage("mapping the peers' memory", lambda: _connect(stages, endpoint, regions))
    return backends[0]


def _between_nodes(stages: Stages) -> FastBackend:
    network, rdma = start_network(stages), RdmaGeometry(stages.topology)
    backends: list[FastBackend] = []
    stages.releases.append(lambda: None if backends else network.release(lambda: True))
    try:
        operation = "start-up (allocating shared memory)"
        regions = network.allocate(rdma.region_bytes, operation, stages.timeout)
    except CapacityError as error:
        raise BackendUnavailable(str(error)) from None

    adopted = regions, rdma.topology_table(network.pes), network.state, stages.is_rail_only

    def load() -> None:
        endpoint = _new_endpoint(stages, _native.Arena(stages.device.index, 0))
        endpoint.adopt_regions(*adopted)
        backends.append(_new_backend(stages, endpoint, network.load(endpoint), None, network))
        # The region may have been another group's memory, whose last puts must not land in ours.
        backends[0].launcher.drain_network(stages.timeout)

    def start_afresh() -> None:
        backends[0].launcher.endpoint.adopt_regions(*adopted)
        backends[0].reset(stages.store_group.rendezvous_id, stages.timeout)

    stages.stage("loading the kernels", load)
    stages.stage("clearing the shared memory", start_afresh)
    return backends[0]


def _new_endpoint(stages: Stages, arena: _native.Arena) -> _native.Endpoint:
    rank, num_ranks = stages.topology.rank, stages.topology.num_ranks
    endpoint = _native.Endpoint(stages.device.index, rank, num_ranks, stages.raw_stream, arena)
    stages.releases.append(endpoint.release)
    return endpoint


def _new_backend(
    stages: Stages,
    endpoint: _native.Endpoint,
    kernels: dict[str, _native.Kernel],
    arena: Arena | None,
    network: Network | None,
) -> FastBackend:
    endpoint.set_kernels(kernels)
    has_early_launch = _native.driver_version() >= _PROGRAMMATIC_LAUNCH_IN_GRAPHS
    sizes = geometry.Geometry(
        stages.topology.num_ranks,
        stages.max_blocks,
        cache_bytes=torch.cuda.get_device_properties(stages.device).L2_cache_size // stages.sharers,
        shared_bytes=stages.shared_bytes(kernels, is_local=False),
        local_shared_bytes=stages.shared_bytes(kernels, is_local=True),
        programmatic_launch=stages.has_bulk_copies and has_early_launch,
    )
    launcher = Launcher(endpoint, stages.topology, stages.device.index)
    backend = FastBackend(launcher, sizes, stages.device, arena, network, stages.is_rail_only)
    stages.releases.append(backend.release)
    backend.reset(stages.store_group.rendezvous_id, stages.timeout)
    return backend


def _connect(stages: Stages, endpoint: _native.Endpoint, regions: list[str]) -> None:
    rank = stages.topology.rank
    for peer, (gpu, region) in enumerate(zip(stages.gpus, regions, strict=True)):
        if peer == rank:
            continue
        problem = peers.link_problem(stages.device.index, stages.gpus[rank], gpu)
        if not problem:
            try:
                peers.mapped(endpoint.connect, peer, bytes.fromhex(region), timeout=stages.timeout)
            except _native.CudaError as error:
                problem = str(error)
        if problem:
            raise BackendUnavailable(f"it cannot reach rank {peer} (GPU {gpu}): {problem}.")
