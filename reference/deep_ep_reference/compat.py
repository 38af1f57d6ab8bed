"""Released names that the library itself no longer uses. Only `__init__` imports this module."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor

from .errors import EPError
from .expert_plan import ExpertPlan
from .interface import (
    Call,
    CallerStats,
    Delivery,
    Dispatched,
    ExpertRows,
    Layout,
    Payload,
    Receive,
    Routing,
    RowStyle,
)
from .plan import ElasticForm, ElasticPlan, Plan
from .progress import Counters, Progress
from .store_group import StoreGroup

_Result = TypeVar("_Result")

Ledger = Counters
SlotForm = ElasticForm
SlotPlan = ElasticPlan
Tallies = CallerStats


def _alias_of(name: str) -> property:
    return property(
        lambda self: getattr(self, name),
        lambda self, value: setattr(self, name, value),
        doc=f"The released name of `{name}`.",
    )


# The library makes `Progress` objects too, so a subclass could not give all of them these names.
Progress.ledger = _alias_of("counters")  # type: ignore[attr-defined]
Progress.last_roll = _alias_of("last_round")  # type: ignore[attr-defined]


class RollCall(StoreGroup):
    """A `StoreGroup` that each rank builds without waiting for the others.

    Each rank counts in the store how many it has built, and equal counts belong together. So all
    ranks must build them in the same order, and the store must hold nothing of an earlier job.
    `rendezvous.meet_group` needs neither.

    Args:
        group: The process group whose store and ranks are used.
        operation: The name of this step in errors.
        timeout: The seconds to wait for the store.
        progress: Where waits and counters are recorded. By default a new `Progress`.

    Attributes:
        series: That count, from 1.

    Raises:
        PeerTimeout: The store does not answer.
    """

    series = _alias_of("rendezvous_id")

    def __init__(
        self,
        group: dist.ProcessGroup,
        operation: str,
        timeout: float,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(group.get_group_store(), group.rank(), progress or Progress(group.size()))
        count = partial(self.store.add, f"deep_ep_fast/series/{self.rank}", 1)
        self.rendezvous_id = self.ask_store(operation, timeout, count)
        self.name = f"deep_ep_fast/{self.rendezvous_id}"

    def ask_store(
        self,
        operation: str,
        timeout: float,
        errand: Callable[[], _Result],
        cancel: threading.Event | None = None,
    ) -> _Result:
        """`StoreGroup.ask_store`, whose `request` was released under the name `errand`."""
        return super().ask_store(operation, timeout, errand, cancel)


class Backend(Protocol):
    """A backend with a method for each layout.

    `ReferenceBackend` implements it, and documents the arguments, results and errors of each
    method. Methods that take a `Call` are collective, and every wait is bounded.
    """

    @property
    def name(self) -> str:
        """The name that `Signature.backend` carries."""

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        """Count this rank's tokens per destination. Ids out of range count as empty slots."""

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        """Plan the routes, and send each token once to each of its ranks."""

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        """Dispatch along the routes of an earlier dispatch: [T, ...] becomes [N, ...]."""

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        """Combine: bring rows and weights back and sum them. [N, ...] becomes [T, ...]."""

    def dispatch_slots(
        self, call: Call, form: ElasticForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        """An `ElasticBuffer`'s dispatch, routed by the payload's ids."""

    def scatter_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        """An `ElasticBuffer`'s dispatch along the routes of an earlier one."""

    def gather_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        """An `ElasticBuffer`'s combine. The call's operation is one of `Sums`."""

    def dispatch_to_experts(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: CallerStats, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        """Low-latency dispatch: cast each token, and give it to each of its experts."""

    def combine_from_experts(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: CallerStats,
        defers: bool,
    ) -> Receive | None:
        """Low-latency combine: fill `out` with the weighted sum of each token's rows."""

    def announce(self, call: Call, refusal: EPError | None) -> None:
        """Exchange headers and no rows. If any rank passes an error, all ranks raise it.

        A `BARRIER` that does not sync may return before the other ranks have arrived.
        """

    def abandon(self, error: EPError) -> None:
        """Leave the current call unfinished, and fail with `error`. Does not wait."""


class Transport(Backend, Protocol):
    """A `Backend` that keeps masks and a failure of its own. None of the added methods waits."""

    def set_masked(self, rank: int, is_masked: bool) -> None:
        """Leave a rank out of low-latency calls, or take it back."""

    def query_masked(self, status: Tensor) -> None:
        """Fill int32 [R] with 1 for each masked rank, and 0 for the others."""

    def restart(self) -> None:
        """Clear the masks and any failure. The ranks that do so are in step again."""

    def failure(self) -> EPError | None:
        """The error that keeps this backend from running, if one is known."""
