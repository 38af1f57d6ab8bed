"""Backends that run the fast path under the reference's eye: `fallback` and `check`.

Both make every call synchronous, and leave its inputs as they were until it is accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import Call, CallerStats, CheckFailed, EPError, Layout, PeerTimeout
from deep_ep_reference.low_latency import finished

from ..interface import Backend, Form, Request, Result, Step
from . import comparison
from .comparison import Difference
from .reference import Reference

# A rank whose own step went well waits for those that must first run into their timeout.
_REPORT_SECONDS = 3.0

Attempt = Callable[[Backend, Call], Any]  # Makes the call on that backend. It can be repeated.
Compare = Callable[[Any, Any], Difference | None]


class _Outcome(NamedTuple):
    result: Result
    stats: CallerStats  # What the call has counted.
    routes: Any  # Those that it has made, or followed.


class _Supervised(ABC):
    name: str

    def __init__(self, fast: Backend, reference: Reference, drain: Callable[[float], None]) -> None:
        self._fast, self._reference, self._drain = fast, reference, drain

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        return self._fast.layout(topk_idx, num_experts)

    def prepare(self, call: Call, form: Form) -> Step:
        return partial(self._step, call, form)

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self._run(call, lambda on, call: on.announce(call, refusal), lambda *_: None)

    def abandon(self, error: EPError) -> None:
        self._fast.abandon(error)

    def _step(self, call: Call, form: Form, request: Request) -> Result:
        def attempt(on: Backend, call: Call) -> _Outcome:
            """It writes nothing of the caller's. `out` may even be part of the rows."""
            stats = CallerStats(*(_zeros_like(vector) for vector in request.stats))
            harmless = request._replace(stats=stats, out=None, defers=False)
            result = on.prepare(call, form)(harmless)
            return _Outcome(
                result, stats, request.routes if result.routes is None else result.routes
            )

        def compare(got: _Outcome, wanted: _Outcome) -> Difference | None:
            return comparison.of_results(call, form, request, got.result, wanted.result)

        result, counted, _ = self._run(call, attempt, compare)
        for vector, amount in zip(request.stats, counted, strict=True):
            if vector is not None:
                vector.add_(amount)
        if request.out is not None:
            request.out.detach().copy_(result.rows)
            result = result._replace(rows=request.out)
        receive = finished(request.rows.device) if request.defers else None
        accepted: Result = result._replace(receive=receive)
        return accepted

    @abstractmethod
    def _run(self, call: Call, attempt: Attempt, compare: Compare) -> Any: ...

    def _run_fast(self, call: Call, attempt: Attempt) -> Any:
        result = attempt(self._fast, call)
        self._drain(call.timeout)
        return result


class FallbackBackend(_Supervised):
    """No rank returns from a call until all have finished it. If one stalls, all redo it."""

    name = "fast"

    def __init__(
        self,
        fast: Backend,
        reference: Reference,
        drain: Callable[[float], None],
        explain: Callable[[PeerTimeout], tuple[str, bool]],
        fall_back: Callable[[str], None],
    ) -> None:
        """`explain` gives the report on a stall, and whether the ranks at fault are alive."""
        super().__init__(fast, reference, drain)
        self._explain, self._fall_back = explain, fall_back

    def _run(self, call: Call, attempt: Attempt, compare: Compare) -> Any:
        vote, poll = call._replace(syncs=False, masks=False), self._reference.poll
        try:
            result = self._run_fast(call, attempt)
            stalls = poll(vote._replace(timeout=call.timeout + _REPORT_SECONDS), "")
        except PeerTimeout as stall:
            if not stall.needs_inquiry or stall is self._reference.failure():
                raise
            report, all_alive = self._explain(stall)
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

    def _run(self, call: Call, attempt: Attempt, compare: Compare) -> Any:
        got = self._run_fast(call, attempt)
        wanted = attempt(self._reference, call._replace(is_counted=False))
        for rank, told in self._reference.poll(call, compare(got, wanted)).items():
            if told is not None:
                difference = Difference(*told)
                origin = ""
                if difference.source is not None:
                    # Only a row's sender knows which token it was.
                    token = comparison.token_sent(wanted.routes, rank, difference.place)
                    token = self._reference.poll(call, token)[difference.source]
                    origin = f" That row is token {token} of source rank {difference.source}."
                raise CheckFailed(
                    f"{call.signature.operation} on rank {rank}: {difference.text}.{origin} "
                    "Please report this, with the output of `deep-ep-fast doctor`."
                )
        return got


def _zeros_like(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else torch.zeros_like(vector)
