"""Start-up in named stages. After each, all ranks go on or all give up."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from deep_ep_reference import BackendUnavailable, Call, Signature, StoreGroup, Topology, validation
from deep_ep_reference.waiting import Overdue, within

from .. import settings
from . import _native, peers

COMPILE_SECONDS = 120.0  # At least: compiling is work, and no wait.

_HOPPER = 90
_LOCAL_COPYING_KERNELS = ("expand", "reduce", "sum_returns")
_STAGE_GRACE_SECONDS = 3.0  # Lets a kernel's or a peer's timeout come first.
_STUCK_GPU = (
    "Look for a GPU that is stuck, with nvidia-smi and dmesg, and for a file system that hangs "
    "under DEEP_EP_FAST_CACHE_DIR."
)


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Stages:
    def __init__(
        self,
        store_group: StoreGroup,
        topology: Topology,
        timeout: float,
        find_stream: Callable[[], torch.cuda.Stream],
        is_rail_only: bool = False,
    ) -> None:
        """The first stage runs on this thread, whose current device it is."""
        self.store_group, self.topology, self.timeout = store_group, topology, timeout
        self.is_rail_only = is_rail_only
        self.handshake = Call(Signature("start-up", "fast"), timeout, syncs=True)
        self.releases: list[Callable[[], None]] = []
        self.gpus: list[str] = self.agree("finding the GPU", lambda: self._find_gpu(find_stream))

    @property
    def architecture(self) -> int:
        return architecture_of(self.device)

    @property
    def has_bulk_copies(self) -> bool:
        return settings.bulk_copies() and self.architecture >= _HOPPER

    @property
    def sharers(self) -> int:
        """Of this rank's GPU."""
        return self.gpus.count(self.gpus[self.topology.rank])

    @property
    def max_blocks(self) -> int:
        """Ranks that share a GPU divide its SMs, or the waiting ones could leave another none.

        One SM is left for another group's kernel, which a peer may have launched before ours.
        """
        gpu = torch.cuda.get_device_properties(self.device)
        return max(1, (int(gpu.multi_processor_count) - 1) // self.sharers)

    def has_atomics(self) -> bool:
        """Whether this rank's GPU has access to all the others, and atomics on them."""
        own = self.gpus[self.topology.rank]
        return all(all(peers.link(self.device.index, own, gpu)) for gpu in self.gpus)

    def shared_bytes(self, kernels: Mapping[str, _native.Kernel], is_local: bool) -> int:
        """For the bulk copies of the kernels that move rows between ranks, or of the local ones."""
        names = _LOCAL_COPYING_KERNELS if is_local else ("scatter", "gather")
        sizes = [one.max_shared_bytes for name, one in kernels.items() if name.startswith(names)]
        return min(sizes) if self.has_bulk_copies else 0

    def undo(self) -> None:
        for release in reversed(self.releases):
            release()

    def stage(
        self, name: str, action: Callable[[], Any], seconds: float = 0, advice: str = _STUCK_GPU
    ) -> list[Any]:
        """The action runs on a thread, since calls into the driver have no deadline."""

        def act() -> Any:
            with torch.cuda.device(self.device):
                return action()

        def act_in_time() -> Any:
            try:
                return within(max(seconds, self.timeout + _STAGE_GRACE_SECONDS), act)
            except Overdue:
                self.releases = []  # The thread may still use it all.
                raise BackendUnavailable(f"it does not end. {advice}") from None

        return self.agree(name, act_in_time, seconds)

    def agree(self, name: str, action: Callable[[], Any], seconds: float = 0) -> list[Any]:
        """A peer may take `seconds` over the action, however short the timeout is."""
        try:
            outcome = [action(), None]
        except Exception as error:
            outcome = [None, _in_plain_words(error)]
        outcomes = self.store_group.gather(
            f"start-up ({name})", outcome, max(seconds, self.timeout)
        )
        problems = {rank: problem for rank, (_, problem) in enumerate(outcomes) if problem}
        if problems:
            first = problems[min(problems)]
            ranks = validation.name_ranks(rank for rank in problems if problems[rank] == first)
            raise BackendUnavailable(f"{name} failed on {ranks}: {first}")
        return [result for result, _ in outcomes]

    def _find_gpu(self, find_stream: Callable[[], torch.cuda.Stream]) -> str:
        """By UUID: device numbers mean nothing across processes."""
        if not torch.cuda.is_available():
            raise BackendUnavailable("torch sees no CUDA GPU.")
        stream = find_stream()
        self.device, self.raw_stream = stream.device, stream.cuda_stream
        return _native.device_uuid(self.device.index)


def _in_plain_words(error: Exception) -> str:
    if "out of memory" in str(error).lower().replace("_", " "):
        return (
            f"its GPU is out of memory ({validation.first_line(error)}). Build the Buffer before "
            "the model and its caches fill the GPU, or leave about 100 MiB free."
        )
    return str(error) or type(error).__name__
