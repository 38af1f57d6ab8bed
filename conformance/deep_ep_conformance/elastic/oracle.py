"""Solves the elastic steps of a case with the specification, for all ranks in one process."""

from torch import Tensor

from deep_ep_reference.spec import elastic as spec

from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..results import Results
from ..values import EARLIER_STATISTICS, Inputs, of_all_ranks
from .inputs import CaseInputs
from .received import HandleAttributes, Received


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    dispatched_ids: dict[int, list[Tensor]] = {}
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("elastic"):
        given = [inputs.of(index, rank) for rank in ranks]
        if step.operation == ELASTIC_DISPATCH:
            dispatched_ids[index] = of_all_ranks(given, "topk_idx") or []
        source, ids = case.steps[inputs.source(index)], dispatched_ids[inputs.source(index)]
        if step.operation == ELASTIC_COMBINE:
            for rank, sums in enumerate(_combine(case, source, ids, given)):
                results[rank][index] = sums
            continue
        handles = _handles(case, step, ids) if step.operation == ELASTIC_DISPATCH else []
        for rank, received in enumerate(_dispatch(step, source, ids, given)):
            extent = inputs.extent(index, rank)
            results[rank][index] = received.without_padding(step, extent)
            if handles:
                results[rank][index] |= handles[rank].without_padding(step, extent)
    return results


def _dispatch(step: Step, source: Step, ids: list[Tensor], given: list[Inputs]) -> list[Received]:
    """`source` is the dispatch that made the handle, or `step` itself."""
    received = spec.dispatch(
        [one.x for one in given],
        ids,
        len(given) * source.experts_per_rank,
        scales=of_all_ranks(given, "scales"),
        topk_weights=of_all_ranks(given, "weights"),
        num_max_tokens_per_rank=max(source.token_limits),
        expert_alignment=source.expert_alignment,
        do_cpu_sync=source.syncs,
        do_expand=source.expands,
        use_tma_aligned_col_major_sf=step.has_column_major_scales,
        max_rows=source.max_rows,
    )
    return [Received(*one) for one in received]


def _handles(case: Case, step: Step, ids: list[Tensor]) -> list[HandleAttributes]:
    handles = spec.handle(
        ids,
        case.num_ranks * step.experts_per_rank,
        max(step.token_limits),
        expert_alignment=step.expert_alignment,
        do_cpu_sync=step.syncs,
        do_expand=step.expands,
        allow_hybrid_mode=step.is_hybrid,
        max_rows=step.max_rows,
        nodes=case.nodes,
    )
    attributes = []
    for own_ids, handle in zip(ids, handles, strict=True):
        totals = handle.num_unaligned_recv_tokens_per_expert + EARLIER_STATISTICS
        attributes.append(
            HandleAttributes(own_ids, *handle, totals if step.has_statistics else None)
        )
    return attributes


def _combine(case: Case, source: Step, ids: list[Tensor], given: list[Inputs]) -> list[Results]:
    weights = of_all_ranks(given, "weights")
    sums = spec.combine(
        [one.x for one in given],
        ids,
        case.num_ranks * source.experts_per_rank,
        topk_weights=[one[:, 0] for one in weights] if weights and source.expands else weights,
        biases=[one.biases for one in given],
        expert_alignment=source.expert_alignment,
        do_expand=source.expands,
        allow_multiple_reduction=source.rounds_partial_sums,
        allow_hybrid_mode=source.is_hybrid,
        max_rows=source.max_rows,
        nodes=case.nodes,
    )
    return [one._asdict() for one in sums]
