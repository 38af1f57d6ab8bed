"""Solves the throughput steps of a case with the specification, for all ranks in one process."""

from torch import Tensor

from deep_ep_reference.spec import throughput as spec

from ..cases import Case
from ..results import Results
from ..values import Inputs, of_all_ranks
from .inputs import CaseInputs


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    routings: dict[int, tuple[list[Tensor], int]] = {}  # What each dispatch's handle remembers.
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("throughput"):
        given = [inputs.of(index, rank) for rank in ranks]
        x = [one.x for one in given]
        if step.operation == "dispatch":
            in_rank, solved = _dispatch(case, index, given)
            routings[index] = in_rank, given[0].num_worst_tokens
        elif step.operation == "cached dispatch":
            in_rank, worst = routings[step.source]
            scales = of_all_ranks(given, "scales")
            received = spec.cached_dispatch(x, in_rank, scales=scales, num_worst_tokens=worst)
            solved = [one._asdict() for one in received]
        else:
            sums = spec.combine(
                x,
                routings[step.source][0],
                topk_weights=of_all_ranks(given, "weights"),
                biases=[one.biases for one in given],
                nodes=case.nodes,
            )
            solved = [one._asdict() for one in sums]
        for rank in ranks:
            results[rank][index] = _without_padding(solved[rank], inputs.num_arriving(index, rank))
    return results


def _dispatch(case: Case, index: int, given: list[Inputs]) -> tuple[list[Tensor], list[Results]]:
    """Each rank's `is_token_in_rank` as the caller has edited it, and each rank's results."""
    step, ids = case.steps[index], of_all_ranks(given, "topk_idx")
    num_experts = case.num_ranks * step.experts_per_rank
    layouts = [spec.layout(one, num_experts, case.num_ranks, case.nodes) for one in ids or ()]
    kept = of_all_ranks(given, "kept") or []
    in_rank = [one.is_token_in_rank & own for one, own in zip(layouts, kept, strict=True)]
    received = spec.dispatch(
        [one.x for one in given],
        in_rank,
        [layout.num_tokens_per_expert for layout in layouts],
        scales=of_all_ranks(given, "scales"),
        topk_idx=ids if step.has_ids else None,
        topk_weights=of_all_ranks(given, "weights"),
        expert_alignment=step.expert_alignment,
        num_worst_tokens=given[0].num_worst_tokens,
    )
    pairs = zip(layouts, received, strict=True)
    return in_rank, [layout._asdict() | one._asdict() for layout, one in pairs]


def _without_padding(results: Results, num_arriving: int) -> Results:
    if "recv_x" not in results:
        return results
    rows, scales = results["recv_x"], results["recv_scales"]
    return results | {
        "num_rows": len(rows),
        "recv_x": rows[:num_arriving],
        "recv_scales": None if scales is None else scales[:num_arriving],
    }
