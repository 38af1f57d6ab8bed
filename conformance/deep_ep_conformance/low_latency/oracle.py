"""Solves the low-latency steps of a case with the specification, for all ranks in one process."""

from typing import Any

from torch import Tensor

from deep_ep_reference.spec import fp4
from deep_ep_reference.spec import low_latency as spec

from ..cases import FP4_CASTS, LOW_LATENCY_DISPATCH, Case, Step
from ..results import Results
from ..values import EARLIER_STATISTICS, Inputs, of_all_ranks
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
            dispatched_ids[index], solved = ids, _dispatch(step, given, ids)
        else:
            weights = of_all_ranks(given, "weights") or []
            sums = spec.combine(x, ids, weights, dispatched_ids[step.source])
            solved = [{"combined_x": one} for one in sums]
        for rank in ranks:
            results[rank][index] = solved[rank]
    return results


def _dispatch(step: Step, given: list[Inputs], ids: list[Tensor]) -> list[Results]:
    x, routing = [one.x for one in given], (ids, step.max_tokens, len(ids) * step.experts_per_rank)
    received: list[tuple[spec.Dispatched, Tensor | None]]
    if step.cast in FP4_CASTS:
        scales, floats = of_all_ranks(given, "scales") or [], of_all_ranks(given, "weights")
        if step.cast == "nvfp4":
            assert floats is not None
            casts = [fp4.cast(rows, one.item()) for rows, one in zip(x, floats, strict=True)]
            x, scales, floats = [one[0] for one in casts], [one[1] for one in casts], None
        floats = floats and [one[:, 0] for one in floats]
        received = spec.dispatch_fp4(
            x, scales, *routing, per_token_scale=floats, swizzle_scales=step.cast != "fp4"
        )
    else:
        options: dict[str, Any] = {
            "round_scale": step.cast in ("power of two", "ue8m0"),
            "use_ue8m0": step.cast == "ue8m0",
        }
        received = [
            (one, None)
            for one in spec.dispatch(x, *routing, use_fp8=step.cast != "none", **options)
        ]
    return [
        Received(
            *one, one.recv_count + EARLIER_STATISTICS if step.has_statistics else None, of_rows
        ).without_padding()
        for one, of_rows in received
    ]
