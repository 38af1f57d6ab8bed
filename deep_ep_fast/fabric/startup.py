"""Starts the fast path for a group that spans nodes."""

from deep_ep_reference import BackendUnavailable, CapacityError

from ..cuda import _native, compiler
from ..cuda.launcher import Launcher, load_programs
from ..cuda.stages import COMPILE_SECONDS, Stages
from .backend import FabricBackend
from .geometry import Geometry
from .network import Network
from .nvshmem.network import NvshmemNetwork


def start_network(stages: Stages, geometry: Geometry) -> Network:
    return NvshmemNetwork(stages, geometry.mates)


def start_fabric(stages: Stages) -> FabricBackend:
    geometry = Geometry(stages.topology)
    cubins: dict[str, bytes] = {}
    stages.stage(
        "compiling the kernels",
        lambda: cubins.update(compiler.cubins_for(stages.architecture, ["slots"])),
        COMPILE_SECONDS,
    )
    network = start_network(stages, geometry)
    backends: list[FabricBackend] = []
    stages.releases.append(lambda: None if backends else network.release(lambda: True))
    try:
        window = network.allocate(
            geometry.window_bytes, "start-up (allocating shared memory)", stages.timeout
        )
    except CapacityError as error:
        raise BackendUnavailable(str(error)) from None
    stages.stage(
        "loading the kernels",
        lambda: backends.append(_build(stages, network, geometry, window, cubins)),
    )
    stages.stage("the first exchange", lambda: backends[0].announce(stages.greeting, None))
    return backends[0]


def _build(
    stages: Stages,
    network: Network,
    geometry: Geometry,
    window: _native.Window,
    cubins: dict[str, bytes],
) -> FabricBackend:
    topology, fabric = stages.topology, _native.Fabric()
    fabric.window, fabric.transport = window, network.state
    fabric.greetings_offset = _native.FABRIC_CONTROL_BYTES
    fabric.greeting_bytes, fabric.staging_offset = geometry.greeting_bytes, geometry.staging_offset
    fabric.rank, fabric.num_ranks = topology.rank, topology.num_ranks
    fabric.num_nodes, fabric.num_mates = len(topology.nodes), len(geometry.mates)
    fabric.num_berths = len(geometry.guests[topology.rank])

    endpoint = _native.FabricEndpoint(stages.device.index, stages.raw_stream)
    stages.releases.append(endpoint.release)
    kernels = network.load(endpoint) | load_programs(endpoint, cubins)
    endpoint.attach(fabric, geometry.atlas(network.pes))
    shared_bytes = min(
        kernel.max_shared_bytes
        for name, kernel in kernels.items()
        if name.startswith(("scatter", "gather"))
    )
    backend = FabricBackend(
        Launcher(endpoint, kernels, topology, stages.device),
        network,
        geometry,
        stages.device,
        stages.max_blocks,
        shared_bytes if stages.has_bulk_copies else 0,
    )
    stages.releases.append(backend.release)
    backend.reset(stages.roll, 0, stages.timeout)
    return backend
