"""`ElasticBuffer` steps worked out by the reference backend, with no front end between."""

import torch

from deep_ep_reference import (
    Call,
    ElasticForm,
    ElasticPlan,
    Payload,
    ReferenceBackend,
    RowStyle,
    Signature,
    Sums,
)

from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..results import Results
from ..values import EARLIER_STATISTICS
from .inputs import CaseInputs
from .received import HandleAttributes, Received

_TIMEOUT = 120.0


def solve(reference: ReferenceBackend, case: Case, rank: int) -> dict[int, Results]:
    """Collective. This rank's results, by step."""
    inputs = CaseInputs(case)
    plans: dict[int, ElasticPlan] = {}
    results: dict[int, Results] = {}
    for index, step in case.steps_of("elastic"):
        given, source = inputs.of(index, rank), case.steps[inputs.source(index)]
        payload = Payload(given.x, given.scales, given.topk_idx, given.weights)
        call = Call(Signature(step.operation, reference.name), _TIMEOUT, syncs=step.syncs)
        if step.operation == ELASTIC_COMBINE:
            if given.weights is not None and source.expands:
                payload = payload._replace(topk_weights=given.weights[:, 0])
            call = Call(Signature(_sums(source).value, reference.name), _TIMEOUT)
            sums = reference.gather_slots(call, plans[step.source], payload, given.biases)
            results[index] = {"combined_x": sums.rows, "combined_topk_weights": sums.topk_weights}
            continue
        style = RowStyle(step.zeroes_gaps, step.has_column_major_scales)
        extent = inputs.extent(index, rank)
        if step.operation != ELASTIC_DISPATCH:
            received = reference.scatter_slots(call, plans[step.source], payload, style)
            results[index] = Received(*received).without_padding(step, extent)
            continue
        form = ElasticForm(
            case.num_ranks * step.experts_per_rank,
            step.topk,
            getattr(torch, step.index_type),
            step.token_limits[rank],
            not step.syncs,
            step.expands,
            step.expert_alignment,
            step.is_hybrid,
            step.max_rows or 0,
        )
        call = call._replace(signature=call.signature._replace(num_experts=form.num_experts))
        statistics = torch.full((step.experts_per_rank,), EARLIER_STATISTICS, dtype=torch.int32)
        plans[index], counts, received, summary = reference.dispatch_slots(
            call, form, payload, style, statistics
        )
        counts = [count + -count % form.alignment for count in counts]
        overflowed = (plans[index].slots >= plans[index].num_rows).any().int().view(1)
        totals = statistics if step.has_statistics else None
        attributes = HandleAttributes(*summary, counts, overflowed, totals)
        results[index] = Received(*received).without_padding(step, extent)
        results[index] |= attributes.without_padding(step, extent)
    return results


def _sums(dispatch: Step) -> Sums:
    if not dispatch.rounds_partial_sums:
        return Sums.UNROUNDED
    return Sums.BY_NODE if dispatch.is_hybrid else Sums.BY_RANK
