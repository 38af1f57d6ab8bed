"""Low-latency steps worked out by the reference backend, on the CPU, with no front end between."""

import torch

from deep_ep_reference import (
    Call,
    CallerStats,
    Cast,
    ExpertPlan,
    Payload,
    ReferenceBackend,
    Signature,
)

from ..cases import CASTS, LOW_LATENCY_DISPATCH, Case
from ..results import Results
from ..values import EARLIER_STATISTICS
from .inputs import CaseInputs
from .received import Received

_TIMEOUT = 120.0
_CASTS = dict(zip(CASTS, Cast, strict=True))


def solve(reference: ReferenceBackend, case: Case, rank: int) -> dict[int, Results]:
    """Collective. This rank's results, by step."""
    inputs = CaseInputs(case)
    plans: dict[int, ExpertPlan] = {}
    results = {}
    for index, step in case.steps_of("low latency"):
        is_dispatch = step.operation == LOW_LATENCY_DISPATCH
        source, given = step if is_dispatch else case.steps[step.source], inputs.of(index, rank)
        signature = Signature(
            step.operation,
            reference.name,
            step.hidden,
            topk=source.topk,
            num_experts=case.num_ranks * source.experts_per_rank,
            max_tokens=source.max_tokens,
            cast=_CASTS[step.cast],
        )
        call, x, ids = Call(signature, _TIMEOUT), given.x, given.topk_idx
        assert ids is not None
        if is_dispatch:
            counted = torch.full((step.experts_per_rank,), EARLIER_STATISTICS, dtype=torch.int32)
            stats = CallerStats(counted if step.has_statistics else None)
            if signature.cast.is_fp4:
                floats = None if given.weights is None else given.weights[:, 0]
                payload = Payload(x, given.scales, ids, floats)
                got, floats, _ = reference.dispatch_fp4(call, payload, stats, False)
            else:
                got, floats = reference.dispatch_to_experts(call, x, ids, stats, False)[0], None
            rows, scales, counts, plan = got
            plans[index], handle = plan, (plan.part("source_tokens"), plan.part("ranges"))
            received = Received(rows, scales, counts, *handle, stats.received, floats)
            results[index] = received.without_padding()
        else:
            assert given.weights is not None
            sums = x.new_empty(len(ids), step.hidden)
            reference.combine_from_experts(
                call, plans[step.source], x, ids, given.weights, sums, CallerStats(), False
            )
            results[index] = {"combined_x": sums}
    return results
