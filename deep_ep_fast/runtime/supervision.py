"""Backends that run the fast path under the reference's eye: `fallback` and `check`.

Both make every call synchronous, and leave its inputs as they were until it is accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from deep_ep_reference import Call, CallerStats, CheckFailed, EPError, Layout, PeerTimeout
from deep_ep_reference.low_latency import finished

from ..interface import Arrival, Backend, Demand, Form, Request, Result, RoutingMaps, Step
from . import comparison
from .reference import Reference

# A rank whose own step went well waits for those that must first run into their timeout.
_REPORT_SECONDS = 3.0

# Makes the call on that backend, and can be repeated. A step gives its form, request and result.
Attempt = Callable[[Backend, Call], Any]


@dataclass
class _Supervised(ABC):
    name: ClassVar[str]
    _fast: Backend
    _reference: Reference
    _drain: Callable[[float], None]

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        return self._fast.layout(topk_idx, num_experts)

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        return self._fast.slots(maps)

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        return self._fast.lend(demand)

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        self._fast.place(arrival, target, num_sms)

    def prepare(self, call: Call, form: Form) -> Step:
        return partial(self._step, call, form)

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self._run(call, lambda on, call: on.announce(call, refusal))

    def abandon(self, error: EPError) -> None:
        self._fast.abandon(error)

    def _step(self, call: Call, form: Form, request: Request) -> Result:
        def attempt(on: Backend, call: Call) -> tuple[Form, Request, Result]:
            """It writes nothing of the caller's. `out` may even be part of the rows."""
            zeros = (None if one is None else torch.zeros_like(one) for one in request.stats)
            harmless = request._replace(stats=CallerStats(*zeros), out=None, defers=False)
            return form, harmless, on.prepare(call, form)(harmless)

        result: Result
        _, accepted, result = self._run(call, attempt)
        for vector, amount in zip(request.stats, accepted.stats, strict=True):
            if vector is not None:
                vector.add_(amount)
        if request.out is not None:
            request.out.detach().copy_(result.rows)
            result = result._replace(rows=request.out)
        has_hook = request.defers and call.is_low_latency
        return result._replace(receive=finished(request.rows.device) if has_hook else None)

    @abstractmethod
    def _run(self, call: Call, attempt: Attempt) -> Any: ...

    def _run_fast(self, call: Call, attempt: Attempt) -> Any:
        result = attempt(self._fast, call)
        self._drain(call.timeout)
        return result


@dataclass
class FallbackBackend(_Supervised):
    """No rank returns from a call until all have finished it. If one stalls, all redo it."""

    name = "fast"
    # Gives the report on a stall, the ranks at fault, and whether those are alive.
    _explain: Callable[[PeerTimeout], tuple[str, object, bool]]
    _fall_back: Callable[[str], None]

    def _run(self, call: Call, attempt: Attempt) -> Any:
        vote, poll = call._replace(syncs=False, masks=False), self._reference.poll
        try:
            result = self._run_fast(call, attempt)
            stalls = poll(vote._replace(timeout=call.timeout + _REPORT_SECONDS), "")
        except PeerTimeout as stall:
            if not stall.needs_inquiry or str(stall) == str(self._reference.failure()):
                raise
            report, _, all_alive = self._explain(stall)
            # Without hope the vote is only closed, which releases the ranks that wait in it.
            stalls = poll(vote if all_alive else vote._replace(timeout=0), report)
        if not any(stalls.values()):
            return result
        self._fall_back(next(filter(None, stalls.values())))
        return attempt(self._reference, call)


class CheckBackend(_Supervised):
    """Returns the fast path's results, once the reference has given the same on all ranks."""

    name = "check"

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        got = super().layout(topk_idx, num_experts)
        if difference := comparison.of_layout(got, self._reference.layout(topk_idx, num_experts)):
            raise CheckFailed(f"get_dispatch_layout: {difference.text}.")
        return got

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        got = super().slots(maps)
        if difference := comparison.of_slots(got, self._reference.slots(maps)):
            raise CheckFailed(f"reading routing_map and probs: {difference.text}.")
        return got

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        got = super().lend(demand)
        if difference := comparison.of_loans(got, self._reference.lend(demand)):
            raise CheckFailed(f"planning spare experts: {difference.text}.")
        return got

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        self._reference.place(arrival, wanted := target.clone(), num_sms)
        super().place(arrival, target, num_sms)
        if difference := comparison.of_experts(target, wanted, arrival.adds):
            raise CheckFailed(f"placing spare experts: {difference.text}.")

    def _run(self, call: Call, attempt: Attempt) -> Any:
        got = self._run_fast(call, attempt)
        wanted = attempt(self._reference, call._replace(is_counted=False))
        found = None
        if wanted is not None:  # `announce` has no results.
            form, request, result = wanted
            found = comparison.of_results(call, form, request, got[-1], result)
        for rank, told in self._reference.poll(call, found).items():
            if told is not None:
                difference, origin = comparison.Difference(*told), ""
                if difference.source is not None:
                    # Only a row's sender knows which token it was.
                    routes = result.routes or request.routes
                    token = comparison.token_sent(routes, rank, difference.number)
                    token = self._reference.poll(call, token)[difference.source]
                    origin = f" That row is token {token} of source rank {difference.source}."
                raise CheckFailed(
                    f"{call.signature.operation} on rank {rank}: {difference.text}.{origin} "
                    "Please report this, with the output of `deep-ep-fast doctor`."
                )
        return got
