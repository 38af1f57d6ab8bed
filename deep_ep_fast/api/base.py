"""What every class of buffer is: a member of their group's session."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import ArgumentError, EPError, Topology

from .. import settings
from ..cuda import torch_calls
from ..policy import Policy
from ..runtime import mpi, registry
from ..runtime.session import Session
from . import arguments
from .compiling import outside_compiled_code
from .events import EventHandle, EventOverlap
from .stats import Stats, stats_of

Rows = Tensor | tuple[Tensor, Tensor]
PreviousEvent = EventOverlap | EventHandle | None


class Options(NamedTuple):
    """As the caller gave them."""

    backend: str | None
    timeout: float | None
    startup_timeout: float | None
    on_timeout: str | None
    node_id: int | str | None
    enable_shrink: bool = False
    default_timeout: Callable[[], float] = lambda: settings.DEFAULT_TIMEOUT


@outside_compiled_code
class BufferBase:
    """What all buffers offer beside their calls: their settings, statistics and lifetime."""

    # Whether its latest call by expert ids can go on without a rank. A call that fails before that
    # is known tells the same ranks as the one before it.
    _is_decoding = False
    _ARGUMENT_NAMES: Mapping[str, str] = {}  # For errors, where they are not `ElasticBuffer`'s.
    _joined: Session | None
    _backend: str  # `Operation` updates it.

    @property
    def backend(self) -> str:
        """`fast`, `reference` or `check`: what ran the last call, or would run the first."""
        return self._backend

    @property
    def timeout(self) -> float:
        """The seconds that a call may wait for a peer."""
        return self._policy.timeout

    @property
    def startup_timeout(self) -> float:
        """The seconds that building the group's first buffer may wait for a peer."""
        return self._policy.startup_timeout

    @property
    def on_timeout(self) -> str:
        """What a timeout does: `raise`, `fallback`, `mask` or `abort`."""
        return self._policy.on_timeout

    def stats(self) -> Stats:
        """This rank's totals in the group so far. It waits for no call, so any thread may ask.

        Returns:
            A dict. `calls` counts finished calls by operation, and `calls_in_place` the eager ones
            in which peers reached this rank's rows where they lie. `bytes_sent` and
            `seconds_waited` are lists by peer. `awaited` lists the ranks for which a long wait is
            going on. `bytes_held` gives GPU memory, as "arena", "staging" and "receive buffers".
        """
        return stats_of(self._session)

    def check(self) -> None:
        """Waits for this rank's pending calls, graph replays included.

        Raises:
            EPError: The error of a call that has failed since it returned.
        """
        self._session.check(self.timeout)

    def recover(self, backend: str | None = None) -> None:
        """Makes a failed buffer usable again, and unmasks all ranks. All ranks must call it.

        Args:
            backend: The one to go on with. By default, this buffer's own.

        Raises:
            PeerTimeout: Some rank has not called it.
            EPError: A CUDA graph is being captured.
        """
        policy = self._policy
        if backend is not None:
            policy = replace(policy, backend=settings.backend(backend))
        self._session.recover(self._group, policy)
        self._follow(policy)

    def memory(self) -> AbstractContextManager[None]:
        """A context for making the input of `combine`, which then needs no copy.

        Returns:
            A context manager. Inside, this thread's new tensors lie where peers can read them, as
            far as the arena has room, and unless a graph is being captured.
        """
        fast = self._session.fast_for(self._policy)
        if fast is None or fast.arena is None or torch_calls.is_capturing():
            return nullcontext()
        return fast.arena.scope()

    def release_memory(self) -> None:
        """Gives the arena's idle memory back to the GPU. All ranks must call it.

        It waits for pending calls, and runs `torch.cuda.empty_cache()`. Live tensors and captured
        graphs stay valid, and later calls take memory again as they need it.

        Raises:
            PeerTimeout: Some rank has not called it.
            EPError: The buffer has failed, or a CUDA graph is being captured.
        """
        self._session.release_memory(self.timeout)

    def destroy(self) -> None:
        """Ends this buffer. It may be called twice.

        The group's last buffer releases the resources, which go once the peers have done so too.
        Graphs that were captured on the group must not be replayed afterwards. It waits for no
        peer, except between nodes: the last buffer there waits up to 10 s to finalize NVSHMEM.
        """
        joined, self._joined = self._joined, None
        if joined is not None:
            joined.destroy(self)

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        """The group's communication stream. From now on, eager throughput calls run on it."""
        if not torch.cuda.is_available():
            return torch.cpu.Stream()
        return self._session.share_stream()

    def _join(
        self, group: object, options: Options, read_sizes: Callable[[], int], comm: Any = None
    ) -> None:
        """`read_sizes` checks other arguments, and returns the bytes to reserve for decoding."""
        policy, node_id, refusal = Policy(), options.node_id, None
        try:
            startup = settings.startup_timeout(options.startup_timeout, options.timeout)
            if startup is not None:
                policy = Policy(startup_timeout=startup, stage_timeout=startup)
            timeout = settings.timeout(options.timeout, options.default_timeout())
            action = settings.on_timeout(options.on_timeout, options.enable_shrink)
            backend = settings.backend(options.backend)
            policy = replace(policy, backend=backend, timeout=timeout, on_timeout=action)
            reserve, ranks_per_node = read_sizes(), settings.ranks_per_node()
            settings.check_variables()
        except EPError as error:
            refusal, reserve, ranks_per_node = error, 0, None  # The peers are told when they meet.

        self._group = process_group(group, comm, policy.startup_timeout)
        self.rank, self.group_size = self._group.rank(), self._group.size()
        arguments.within_limit("the number of ranks", self.group_size, arguments.MAX_RANKS)
        if node_id is None and ranks_per_node is not None:
            node_id = self.rank // ranks_per_node
        self._joined = registry.join(self, self._group, policy, node_id, refusal, reserve)
        self._topology = self._joined.topology
        self._follow(policy)

    @property
    def _session(self) -> Session:
        if self._joined is None:
            raise EPError("this buffer was destroyed. Build a new one.")
        return self._joined

    def _check_group(self, theirs: Topology) -> None:
        """`theirs` is the topology of a handle."""
        if theirs is not (ours := self._session.topology) and theirs != ours:
            raise ArgumentError(
                f"the handle is that of rank {theirs.rank} in a group with nodes {theirs.nodes}, "
                f"and this is rank {ours.rank} in one with {ours.nodes}."
            )

    def _follow(self, policy: Policy) -> None:
        self._policy, self._backend = policy, self._session.backend_for(policy).name


def process_group(group: object, comm: Any = None, timeout: float = 0) -> dist.ProcessGroup:
    if group is None and comm is not None:
        return mpi.group_for(comm, timeout)
    # Trainers pass wrappers, which DeepEP asks for no more than this and an all-gather.
    if not all(callable(getattr(group, method, None)) for method in ("rank", "size")):
        raise ArgumentError(
            f"group must be a process group that this rank belongs to, such as "
            f"torch.distributed.group.WORLD, not {group!r}. With mpi4py, pass None and `comm`."
        )
    return cast(dist.ProcessGroup, group)
