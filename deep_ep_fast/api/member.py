"""What both kinds of buffer are: a member of their group's session."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import ArgumentError, EPError, Payload

from .. import settings
from ..policy import Policy
from ..runtime import mpi, registry
from ..runtime.session import Session
from . import arguments
from .events import EventHandle, EventOverlap
from .operation import Operation
from .stats import Stats, stats_of

Rows = Tensor | tuple[Tensor, Tensor]
PreviousEvent = EventOverlap | EventHandle | None


class Options(NamedTuple):
    """As the caller gave them."""

    backend: str | None
    timeout: float | None
    on_timeout: str | None
    node_id: int | str | None
    enable_shrink: bool = False
    default_timeout: Callable[[], float] = lambda: settings.DEFAULT_TIMEOUT


class Member:
    _joined: Session | None

    @property
    def backend(self) -> str:
        """`fast`, `reference` or `check`: what ran the last call, or would run the first."""
        return self._backend

    @property
    def timeout(self) -> float:
        return self._policy.timeout

    @property
    def on_timeout(self) -> str:
        return self._policy.on_timeout

    def stats(self) -> Stats:
        """This rank's totals in the group so far. It waits for no call, so any thread may ask."""
        return stats_of(self._session)

    def check(self) -> None:
        """Wait for pending work, and raise any error from it."""
        self._session.check(self.timeout)

    def recover(self, backend: str | None = None) -> None:
        """Called by all ranks: make a failed buffer usable again, on `backend` if one is given."""
        policy = self._policy
        if backend is not None:
            policy = replace(policy, backend=settings.backend(backend))
        self._session.recover(self._group, policy)
        self._follow(policy)

    def memory(self) -> AbstractContextManager[None]:
        """Inside, this thread's new tensors lie where peers can read them, sparing combine a copy.

        That holds as far as the arena has room, and not during a graph capture.
        """
        fast = self._session.fast_for(self._policy)
        if fast is None or torch.cuda.is_current_stream_capturing():
            return nullcontext()
        return fast.memory()

    def destroy(self) -> None:
        """Never waits, and may be called twice. The group's last buffer releases the resources."""
        joined, self._joined = self._joined, None
        if joined is not None:
            joined.leave()

    def get_comm_stream(self) -> torch.cuda.Stream | torch.cpu.Stream:
        return self._session.stream() if torch.cuda.is_available() else torch.cpu.Stream()

    def _join(
        self, group: object, options: Options, read_sizes: Callable[[], int], comm: Any = None
    ) -> None:
        """`read_sizes` checks other arguments, and returns the bytes to reserve for decoding."""
        policy, node_id, refusal = Policy(), options.node_id, None
        try:
            policy = Policy(timeout=settings.timeout(options.timeout, options.default_timeout()))
            action = settings.on_timeout(options.on_timeout, options.enable_shrink)
            policy = Policy(settings.backend(options.backend), policy.timeout, action)
            reserve, ranks_per_node = read_sizes(), settings.ranks_per_node()
            settings.check_variables()
        except EPError as error:
            refusal, reserve, ranks_per_node = error, 0, None  # The peers are told when they meet.

        self._group = process_group(group, comm, policy.timeout)
        self.rank, self.group_size = self._group.rank(), self._group.size()
        arguments.within_limit("the number of ranks", self.group_size, arguments.MAX_RANKS)
        if node_id is None and ranks_per_node is not None:
            node_id = self.rank // ranks_per_node
        self._joined = registry.join(self._group, policy, node_id, refusal, reserve)
        self._follow(policy)

    @property
    def _session(self) -> Session:
        if self._joined is None:
            raise EPError("this buffer was destroyed. Build a new one.")
        return self._joined

    def _follow(self, policy: Policy) -> None:
        self._policy, self._takes_shortcuts = policy, policy.is_unsupervised
        self._backend = self._session.backend_for(policy).name

    def _operation(self, name: str | None, syncs: bool = False) -> Operation:
        return Operation(self._session, name, self._policy, syncs)


def process_group(group: object, comm: Any = None, timeout: float = 0) -> dist.ProcessGroup:
    if group is None and comm is not None:
        return mpi.group_for(comm, timeout)
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(
            f"group must be a process group that this rank belongs to, such as "
            f"torch.distributed.group.WORLD, not {group!r}. With mpi4py, pass None and `comm`."
        )
    return group


def rows_of(payload: Payload) -> Rows:
    return payload.rows if payload.scales is None else (payload.rows, payload.scales)
