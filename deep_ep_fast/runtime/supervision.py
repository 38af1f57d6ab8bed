"""Backends that run the fast path under the reference's eye: `fallback` and `check`.

Both make every call synchronous, and leave its inputs as they were until it is accepted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from deep_ep_reference import (
    Backend,
    Call,
    CheckFailed,
    Delivery,
    Dispatched,
    EPError,
    ExpertPlan,
    ExpertRows,
    Layout,
    Payload,
    PeerTimeout,
    Plan,
    Receive,
    ReferenceBackend,
    Routing,
    RowStyle,
    SlotForm,
    SlotPlan,
    Tallies,
)
from deep_ep_reference.low_latency import finished

from . import comparison
from .comparison import Difference

# A rank whose own step went well waits for those that must first run into their timeout.
_INQUIRY_SECONDS = 3.0

_Result = TypeVar("_Result")
Step = Callable[[Backend, Call], _Result]
Compare = Callable[[_Result, _Result], Difference | None]
FindPlan = Callable[[_Result], Plan]


class _Supervised:
    """Implements `Backend` by steps that can be run twice."""

    name: str

    def __init__(
        self, fast: Backend, reference: ReferenceBackend, drain: Callable[[float], None]
    ) -> None:
        self._fast, self._reference, self._drain = fast, reference, drain

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        return self._fast.layout(topk_idx, num_experts)

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        def step(on: Backend, call: Call) -> Dispatched:
            return on.dispatch(call, routing, payload)

        return self._run(call, step, comparison.of_dispatch, lambda wanted: wanted.plan)

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        def step(on: Backend, call: Call) -> Payload:
            return on.scatter(call, plan, payload)

        return self._run(call, step, partial(comparison.of_received, plan), lambda _: plan)

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        compare = partial(comparison.of_combined, plan)
        return self._run(call, lambda on, call: on.gather(call, plan, payload, biases), compare)

    def dispatch_slots(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        def step(on: Backend, call: Call) -> Delivery:
            return on.dispatch_slots(call, form, payload, style, None)

        delivery = self._run(call, step, partial(comparison.of_delivery, style))
        _add(Tallies(tally), Tallies(delivery.summary.counts))
        return delivery

    def scatter_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        compare = partial(comparison.of_arranged, routes, style)
        return self._run(
            call, lambda on, call: on.scatter_slots(call, routes, payload, style), compare
        )

    def gather_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        compare = partial(comparison.of_combined, routes.compact)
        return self._run(
            call, lambda on, call: on.gather_slots(call, routes, payload, biases), compare
        )

    def dispatch_to_experts(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: Tallies, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        def step(on: Backend, call: Call) -> tuple[ExpertRows, Tallies]:
            blank = _blank(tallies)
            return on.dispatch_to_experts(call, x, topk_idx, blank, False)[0], blank

        received, counted = self._run(
            call, step, lambda got, wanted: comparison.of_expert_rows(got[0], wanted[0])
        )
        _add(tallies, counted)
        return received, finished(x.device) if defers else None

    def combine_from_experts(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: Tallies,
        defers: bool,
    ) -> Receive | None:
        def step(on: Backend, call: Call) -> tuple[Tensor, Tallies]:
            sums, blank = torch.empty_like(out), _blank(tallies)  # `out` may be part of `x`.
            on.combine_from_experts(call, plan, x, topk_idx, topk_weights, sums, blank, False)
            return sums, blank

        def compare(got: Any, wanted: Any) -> Difference | None:
            return comparison.of_weighted_sums(plan, topk_idx, got[0], wanted[0])

        sums, counted = self._run(call, step, compare)
        out.copy_(sums)
        _add(tallies, counted)
        return finished(x.device) if defers else None

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self._run(call, lambda on, call: on.announce(call, refusal), lambda *_: None)

    def abandon(self, error: EPError) -> None:
        self._fast.abandon(error)

    def _run(
        self,
        call: Call,
        step: Step[_Result],
        compare: Compare[_Result],
        find_plan: FindPlan[_Result] | None = None,
    ) -> _Result:
        raise NotImplementedError

    def _run_fast(self, call: Call, step: Step[_Result]) -> _Result:
        result = step(self._fast, call)
        self._drain(call.timeout)
        return result


class Confirming(_Supervised):
    """No rank returns from a call until all have finished it. If one stalls, all redo it."""

    name = "fast"

    def __init__(
        self,
        fast: Backend,
        reference: ReferenceBackend,
        drain: Callable[[float], None],
        inquire: Callable[[PeerTimeout], tuple[str, bool]],
        fall_back: Callable[[str], None],
    ) -> None:
        """`inquire` gives the report on a stall, and whether the ranks at fault are alive."""
        super().__init__(fast, reference, drain)
        self._inquire, self._fall_back = inquire, fall_back

    def _run(
        self,
        call: Call,
        step: Step[_Result],
        compare: Compare[_Result],
        find_plan: FindPlan[_Result] | None = None,
    ) -> _Result:
        vote = call._replace(syncs=False, masks=False)
        try:
            result = self._run_fast(call, step)
            stalls = self._reference.poll(
                vote._replace(timeout=call.timeout + _INQUIRY_SECONDS), ""
            )
        except PeerTimeout as stall:
            if not stall.needs_inquiry or stall is self._reference.failure():
                raise
            report, all_alive = self._inquire(stall)
            # Without hope the vote is only closed, which releases the ranks that wait in it.
            stalls = self._reference.poll(vote if all_alive else vote._replace(timeout=0), report)
        if not any(stalls.values()):
            return result
        self._fall_back(next(filter(None, stalls.values())))
        return step(self._reference, call)


class Comparing(_Supervised):
    """Returns the fast path's results, once the reference has given the same on all ranks."""

    name = "check"

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        got = super().layout(topk_idx, num_experts)
        if difference := comparison.of_layout(got, self._reference.layout(topk_idx, num_experts)):
            raise CheckFailed(f"get_dispatch_layout: {difference.text}.")
        return got

    def _run(
        self,
        call: Call,
        step: Step[_Result],
        compare: Compare[_Result],
        find_plan: FindPlan[_Result] | None = None,
    ) -> _Result:
        got = self._run_fast(call, step)
        wanted = step(self._reference, call._replace(is_counted=False))
        told = self._reference.poll(call, compare(got, wanted))
        for rank, note in told.items():
            if note is not None:
                difference = Difference(*note)
                origin = ""
                if difference.source is not None and find_plan is not None:
                    # Only the sender knows which token it was.
                    token = comparison.token_sent(find_plan(wanted), rank, difference.place)
                    token = self._reference.poll(call, token)[difference.source]
                    origin = f" That row is token {token} of source rank {difference.source}."
                raise CheckFailed(
                    f"{call.signature.operation} on rank {rank}: {difference.text}.{origin} "
                    "Please report this, with the output of `deep-ep-fast doctor`."
                )
        return got


def _blank(tallies: Tallies) -> Tallies:
    return Tallies(*(None if tally is None else torch.zeros_like(tally) for tally in tallies))


def _add(tallies: Tallies, counted: Tallies) -> None:
    for tally, amount in zip(tallies, counted, strict=True):
        if tally is not None and amount is not None:
            tally.add_(amount)
