"""Solves the low-latency steps of a case with the specification, for all ranks in one process."""

from torch import Tensor

from deep_ep_reference.spec import low_latency as spec

from ..cases import LOW_LATENCY_DISPATCH, Case, Step
from ..results import Results
from ..values import EARLIER_STATISTICS, of_all_ranks
from .inputs import CaseInputs
from .received import Received


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    dispatched_ids: dict[int, list[Tensor]] = {}
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("low latency"):
        given = [inputs.of(index, rank) for rank in ranks]
        x, ids = [one.x for one in given], of_all_ranks(given, "topk_idx") or []
        if step.operation == LOW_LATENCY_DISPATCH:
            dispatched_ids[index], solved = ids, _dispatch(step, x, ids)
        else:
            weights = of_all_ranks(given, "weights") or []
            sums = spec.combine(x, ids, weights, dispatched_ids[step.source])
            solved = [{"combined_x": one} for one in sums]
        for rank in ranks:
            results[rank][index] = solved[rank]
    return results


def _dispatch(step: Step, x: list[Tensor], ids: list[Tensor]) -> list[Results]:
    received = spec.dispatch(
        x,
        ids,
        step.max_tokens,
        len(x) * step.experts_per_rank,
        use_fp8=step.cast != "none",
        round_scale=step.cast in ("power of two", "ue8m0"),
        use_ue8m0=step.cast == "ue8m0",
    )
    return [
        Received(
            *one, one.recv_count + EARLIER_STATISTICS if step.has_statistics else None
        ).without_padding()
        for one in received
    ]
