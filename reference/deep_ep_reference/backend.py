"""The reference backend: what `spec` defines, computed with torch.distributed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import elastic, low_latency, throughput
from .errors import EPError
from .exchange import Exchange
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
from .plan import ElasticForm, ElasticPlan, Plan, Topology
from .store_group import StoreGroup


class ReferenceBackend:
    """Dispatch and combine on any process group, with CPU or CUDA tensors.

    Methods that take a `Call` are collective, and have finished when they return. Ranks first
    exchange headers through the store, and move rows only if all headers agree. Sizes are named
    as in `spec`. Tensors must be contiguous, detached and on one device.

    Args:
        group: The process group that moves the rows.
        topology: This rank, and the ranks of each node.
        roll: The store group that carries the headers. It has the same ranks as `group`.

    Raises:
        RankMismatch: From any collective method, if ranks differ in signature or plan.
        PeerTimeout: From any collective method, if a rank is absent after `call.timeout`.
            This error stays as `failure()`. So does any other, unless the call syncs on all ranks.
    """

    name = "reference"

    def __init__(self, group: dist.ProcessGroup, topology: Topology, roll: StoreGroup) -> None:
        self._topology = topology
        self._exchange = Exchange(group, topology, roll)

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        """Count this rank's tokens for each rank, node and expert. This is not collective.

        Args:
            topk_idx: int64 or int32 [T, K]. An id outside 0..E-1 counts as an empty slot.
            num_experts: E, a multiple of R.

        Returns:
            The counts, and the ranks that each token goes to.
        """
        return throughput.layout(self._topology, topk_idx, num_experts)

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        """Plan the routes, and send each token once to each of its ranks.

        Args:
            call: Its signature gives E.
            routing: Where the T tokens go.
            payload: T rows of each tensor to send.

        Returns:
            The plan, the counts and N rows of each tensor, as `spec.throughput.dispatch` says.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1 in `routing.topk_idx`.
            CapacityError: More rows arrive on some rank than its `routing.fixed_rows`.
        """
        return throughput.dispatch(self._exchange, call, routing, payload)

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        """Dispatch along the routes of an earlier dispatch.

        Args:
            call: Its signature gives E, if the payload has ids.
            plan: From `dispatch`.
            payload: T rows of each tensor to send.

        Returns:
            N rows of each tensor.
        """
        return throughput.cached_dispatch(self._exchange, call, plan, payload)

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        """Combine: return each row to its token, and sum as `spec.throughput.combine` says.

        Args:
            call: The signature and timeout.
            plan: From `dispatch`.
            payload: BF16, FP16 or FP32 rows [N, H], and optionally float32 weights [N, K].
            biases: Up to two [T, H], of the rows' type.

        Returns:
            The summed rows [T, H], and the summed weights [T, K] if any were given.
        """
        return throughput.combine(self._exchange, call, plan, payload, biases)

    def dispatch_slots(
        self, call: Call, form: ElasticForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        """An `ElasticBuffer`'s dispatch, compact or expanded, as `spec.elastic.dispatch` says.

        Args:
            call: The signature and timeout.
            form: The layout and size of the result.
            payload: T rows of each tensor to send. Its ids are required, and give the routes.
            style: How the results are stored.
            tally: The caller's statistics [L], to which each expert's count is added, or None.

        Returns:
            The plan, the counts, N rows of each tensor, and the handle's tensors.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1, or if the layout is expanded, a
                token that names an expert twice.
        """
        delivery = elastic.dispatch(self._exchange, call, form, payload, style)
        if tally is not None:
            tally.add_(delivery.summary.counts)
        return delivery

    def scatter_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        """An `ElasticBuffer`'s dispatch along the routes of an earlier one.

        Args:
            call: The signature and timeout.
            routes: From `dispatch_slots`.
            payload: T rows, with optional scales and weights but no ids.
            style: How the results are stored.

        Returns:
            N rows of each tensor in that dispatch's layout, and its local ids if that is compact.
        """
        compact = throughput.cached_dispatch(self._exchange, call, routes.compact, payload)
        return elastic.arrange(routes, compact, style)

    def gather_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        """An `ElasticBuffer`'s combine, as `spec.elastic.combine` says.

        Args:
            call: Its operation is a value of `Sums`, and selects the order of summation.
            routes: From `dispatch_slots`.
            payload: BF16, FP16 or FP32 rows [N, H], and optionally float32 weights: [N, K], or
                [N] if the layout is expanded.
            biases: Up to two [T, H], of the rows' type.

        Returns:
            The summed rows [T, H], and each slot's weight [T, K] if any were given.

        Raises:
            ArgumentError: The plan is of a dispatch that failed or has not run.
        """
        return elastic.combine(self._exchange, call, routes, payload, biases)

    def dispatch_to_experts(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: CallerStats, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        """Low-latency dispatch, as `spec.low_latency.dispatch` says. Masked ranks are left out.

        Args:
            call: Its signature gives H, K, E, M and the cast.
            x: BF16, FP16 or FP32 [T, H], with T at most M.
            topk_idx: int64 or int32 [T, K].
            tallies: The caller's statistics, which the call adds to.
            defers: Whether to return a receive hook.

        Returns:
            The rows by expert, and the hook or None. The rows have already arrived, so the hook
            only makes the current stream wait for them.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1.
        """
        exchange = self._exchange
        exchange.await_stream(call, x.device)
        step = partial(low_latency.dispatch, exchange, call, x, topk_idx, tallies)
        return exchange.run_with_retries(step), low_latency.finished(x.device) if defers else None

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
        """Low-latency combine, as `spec.low_latency.combine` says. Masked ranks are left out.

        Args:
            call: Its signature gives E.
            plan: From `dispatch_to_experts`.
            x: BF16, FP16 or FP32 [L, R * M, H], the experts' outputs.
            topk_idx: [T, K], the dispatched ids, or -1 in slots that are to add nothing.
            topk_weights: float32 [T, K].
            out: [T, H], which is filled with each token's weighted sum.
            tallies: The caller's statistics. Only `waited` is added to.
            defers: Whether to return a receive hook.

        Returns:
            The hook, or None.

        Raises:
            ArgumentError: Some rank names an expert that the dispatch did not send that token to,
                or the plan is of a dispatch that failed or has not run.
        """
        exchange, tensors = self._exchange, (x, topk_idx, topk_weights, out)
        exchange.await_stream(call, x.device)
        exchange.run_with_retries(
            partial(low_latency.combine, exchange, call, plan, *tensors, tallies)
        )
        return low_latency.finished(x.device) if defers else None

    def set_masked(self, rank: int, is_masked: bool) -> None:
        """Leave `rank` out of low-latency calls if `is_masked`, or else take it back.

        This is local. The ranks that go on must all mask the same ranks.
        """
        masked = self._exchange.masked
        self._exchange.masked = masked | {rank} if is_masked else masked - {rank}

    def restart(self) -> None:
        """Clear the masks and any failure, without waiting for a peer.

        Ranks that have restarted equally often are in step, even if some have missed calls.
        """
        self._exchange.restart()

    def query_masked(self, status: Tensor) -> None:
        """Fill `status`, int32 [R], with 1 for each masked rank and 0 for the others."""
        status.zero_()[sorted(self._exchange.masked)] = 1

    def announce(self, call: Call, refusal: EPError | None) -> None:
        """Exchange headers and no rows: a barrier, or the way to tell the peers of a local error.

        Args:
            call: The call that the peers are making.
            refusal: The error that keeps this rank from making it, or None.

        Raises:
            EPError: On all ranks, with the class and text of the lowest rank's error, if any.
        """
        self._exchange.run_with_retries(
            partial(self._exchange.exchange_headers, call, error=refusal)
        )

    def poll(self, call: Call, note: Any) -> dict[int, Any]:
        """Exchange headers, and all-gather a small message with them.

        Args:
            call: The signature and timeout.
            note: This rank's message: any value that JSON can carry.

        Returns:
            The message of each rank that takes part, by rank.
        """
        return self._exchange.run_with_retries(
            partial(self._exchange.exchange_headers, call, message=note)
        )

    def abandon(self, error: EPError) -> None:
        """Give up the current call, and keep `error` as the `failure()`. This does not wait."""
        self._exchange.fail(error)

    def failure(self) -> EPError | None:
        """The error that has made this backend unusable until `restart`, or None."""
        return self._exchange.failure
