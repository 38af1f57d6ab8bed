"""Starts the CUDA backend in named stages. After each, all ranks go on or all give up."""

from collections.abc import Callable
from typing import Any

import torch

from deep_ep_reference import BackendUnavailable, Call, RollCall, Signature, Topology, verdict
from deep_ep_reference.waiting import Overdue, within

from .. import settings
from ..policy import Policy
from . import _native, compiler, geometry, peers
from .arena import Arena
from .backend import CudaBackend
from .launcher import Launcher

_HOPPER = 90
_EARLY_STARTS_IN_GRAPHS = 12030  # A driver version.
_STAGE_GRACE_SECONDS = 3.0  # Lets a kernel's or a peer's timeout come first.
_COMPILE_SECONDS = 120.0  # At least: compiling is work, and no wait.


def start_cuda_backend(
    roll: RollCall,
    topology: Topology,
    find_stream: Callable[[], torch.cuda.Stream],
    policy: Policy,
    low_latency_bytes: int,
) -> CudaBackend:
    """Collective. Raises the same `BackendUnavailable` on all ranks if any of them cannot start."""
    if len(topology.nodes) > 1:
        raise BackendUnavailable(
            f"the group spans {len(topology.nodes)} nodes, and the kernels serve only one."
        )
    if topology.num_ranks > _native.MAX_PEERS:
        raise BackendUnavailable(
            f"the kernels serve up to {_native.MAX_PEERS} ranks a node, not {topology.num_ranks}."
        )
    startup = _Startup(roll, topology, policy)
    try:
        return startup.run(find_stream, low_latency_bytes)
    except BaseException:
        startup.undo()
        raise


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _in_plain_words(error: Exception) -> str:
    if "out of memory" in str(error).lower().replace("_", " "):
        return (
            f"its GPU is out of memory ({verdict.first_line(error)}). Build the Buffer before the "
            "model and its caches fill the GPU, or leave about 100 MiB free."
        )
    return str(error) or type(error).__name__


class _Startup:
    def __init__(self, roll: RollCall, topology: Topology, policy: Policy) -> None:
        self._roll, self._topology, self._timeout = roll, topology, policy.timeout
        self._isolates = policy.masks
        self._greeting = Call(Signature("start-up", "fast"), policy.timeout, syncs=True)
        self._releases: list[Callable[[], None]] = []

    def run(
        self, find_stream: Callable[[], torch.cuda.Stream], low_latency_bytes: int
    ) -> CudaBackend:
        # On this thread, whose current device it is.
        self._gpus = self._agree("finding the GPU", lambda: self._find_gpu(find_stream))
        self._stage("compiling the kernels", self._compile, _COMPILE_SECONDS)
        self._regions = self._stage("allocating shared memory", self._allocate)
        self._stage("mapping the peers' memory", self._connect)
        self._stage("the first exchange", self._greet)
        hint = max(self._roll.gather("start-up (size hints)", low_latency_bytes, self._timeout))
        self._backend.low_latency.reserve(hint, self._greeting, self._isolates)
        return self._backend

    def undo(self) -> None:
        for release in reversed(self._releases):
            release()

    def _stage(self, name: str, action: Callable[[], Any], seconds: float = 0) -> list[Any]:
        """The action runs on a thread, since calls into the driver have no deadline."""

        def act() -> Any:
            with torch.cuda.device(self._device):
                return action()

        def act_in_time() -> Any:
            try:
                return within(max(seconds, self._timeout + _STAGE_GRACE_SECONDS), act)
            except Overdue:
                self._releases = []  # The thread may still use it all.
                raise BackendUnavailable(
                    "it does not end. Look for a GPU that is stuck, with nvidia-smi and dmesg, and "
                    "for a file system that hangs under DEEP_EP_FAST_CACHE_DIR."
                ) from None

        return self._agree(name, act_in_time)

    def _agree(self, name: str, action: Callable[[], Any]) -> list[Any]:
        try:
            outcome = [action(), None]
        except Exception as error:
            outcome = [None, _in_plain_words(error)]
        outcomes = self._roll.gather(f"start-up ({name})", outcome, self._timeout)
        problems = {rank: problem for rank, (_, problem) in enumerate(outcomes) if problem}
        if problems:
            first = problems[min(problems)]
            ranks = verdict.name_ranks(rank for rank in problems if problems[rank] == first)
            raise BackendUnavailable(f"{name} failed on {ranks}: {first}")
        return [result for result, _ in outcomes]

    def _find_gpu(self, find_stream: Callable[[], torch.cuda.Stream]) -> str:
        """By UUID: device numbers mean nothing across processes."""
        if not torch.cuda.is_available():
            raise BackendUnavailable("torch sees no CUDA GPU.")
        stream = find_stream()
        self._device, self._raw_stream = stream.device, stream.cuda_stream
        return _native.device_uuid(self._device.index)

    def _compile(self) -> None:
        self._cubins = compiler.cubins_for(architecture_of(self._device))

    def _allocate(self) -> str:
        rank, num_ranks = self._topology.rank, self._topology.num_ranks
        gpu = torch.cuda.get_device_properties(self._device)
        sharers = self._gpus.count(self._gpus[rank])
        max_bytes = settings.arena_bytes()
        arena = Arena(
            self._device,
            gpu.total_memory // max(8, 4 * sharers) if max_bytes is None else max_bytes,
        )
        self._releases.append(arena.release)

        endpoint = _native.Endpoint(
            self._device.index, rank, num_ranks, self._raw_stream, arena.memory
        )
        self._releases.append(endpoint.release)
        region = endpoint.allocate_region(geometry.staging_bytes_per_peer(num_ranks))
        launcher = Launcher(endpoint, self._cubins, self._topology, self._device)
        self._releases.append(launcher.release)

        is_hopper_or_later = settings.bulk_copies() and architecture_of(self._device) >= _HOPPER
        shared_bytes = min(
            kernel.max_shared_bytes
            for name, kernel in launcher.kernels.items()
            if name.startswith(("scatter", "gather"))
        )
        # Ranks that share a GPU divide its SMs, or the waiting ones could leave another none.
        sizes = geometry.Geometry(
            num_ranks,
            max_blocks=max(1, gpu.multi_processor_count // sharers),
            cache_bytes=gpu.L2_cache_size // sharers,
            shared_bytes=shared_bytes if is_hopper_or_later else 0,
            starts_early=is_hopper_or_later and _native.driver_version() >= _EARLY_STARTS_IN_GRAPHS,
        )
        self._backend = CudaBackend(
            self._topology, launcher, arena, sizes, settings.combine_pulls()
        )
        self._backend.reset(self._roll.series, self._timeout)
        return region.hex()

    def _connect(self) -> None:
        for peer, (gpu, region) in enumerate(zip(self._gpus, self._regions, strict=True)):
            if peer == self._topology.rank:
                continue
            problem = peers.link_problem(self._device.index, self._gpus[self._topology.rank], gpu)
            if not problem:
                try:
                    self._backend.launcher.endpoint.connect(peer, bytes.fromhex(region))
                except _native.CudaError as error:
                    problem = str(error)
            if problem:
                raise BackendUnavailable(f"it cannot reach rank {peer} (GPU {gpu}): {problem}.")

    def _greet(self) -> None:
        self._backend.announce(self._greeting, None)
