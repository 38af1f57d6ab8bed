"""`HybridEPBuffer` steps. They are expanded ones, in other words: maps, probs and padded counts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..results import Results, on_cpu
from ..values import Inputs
from .inputs import CaseInputs, Extent
from .received import Received

_RECEIVED = (
    *("num_rows", "recv_x", "recv_scales", "the scales' strides"),
    *("recv_topk_idx", "recv_topk_weights"),
)
_UNROUTED = 7.0  # The probs of experts that a token does not go to.


class Counts(NamedTuple):
    tokens_per_expert: Tensor
    overflow_flag: Tensor
    is_on_host: bool

    def without_padding(self, step: Step, extent: Extent) -> Results:
        assert self.is_on_host or not step.syncs, "tokens_per_expert is not on the host"
        return {"tokens_per_expert": on_cpu(self[0]), "handle[-1]": on_cpu(self[1])}


class Sums(NamedTuple):
    combined_x: Tensor
    combined_probs: Tensor | None

    def without_padding(self, step: Step, extent: Extent) -> Results:
        return {name: None if one is None else on_cpu(one) for name, one in self._asdict().items()}


def dispatch(
    buffer: Any, step: Step, source: Step, given: Inputs, ids: Tensor, handle: Any
) -> tuple[tuple[Any, ...], Any]:
    """The results, and the handle. `source` and `ids` are those of the handle's dispatch."""
    num_experts, weights = buffer.group_size * source.experts_per_rank, given.weights
    options: dict[str, Any] = {"handle": handle}
    if weights is not None:
        options["probs"] = _spread(weights, ids, num_experts, _UNROUTED)
    if handle is None and step.routes_by == "a map":
        options["routing_map"] = _spread(ids >= 0, ids, num_experts, False)
    elif handle is None:
        options |= {"topk_idx": ids, "num_of_experts": num_experts}
        if step.routes_by == "ids and weights":
            options |= {"topk_weights": weights, "probs": None}
    rows, probs, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=given.x,
        scaling_factor=given.scales,
        num_of_experts_per_rank=source.experts_per_rank,
        pad_multiple=source.expert_alignment,
        num_permuted_tokens=source.max_rows,
        non_blocking=not source.syncs,
        **options,
    )
    results: tuple[Any, ...] = (Received(rows, scales, None, probs),)
    if step.operation == ELASTIC_DISPATCH:
        results += (Counts(counts, handle[-1], counts.is_cpu),)
    return results, handle


def combine(buffer: Any, given: Inputs, handle: Any) -> Sums:
    probs = None if given.weights is None else given.weights[:, 0]
    return Sums(*buffer.combine_with_unpermute(hidden=given.x, probs=probs, handle=handle))


def translated(case: Case, inputs: CaseInputs, index: int, rank: int, results: Results) -> Results:
    """A judge's results for an `ElasticBuffer`, as a `HybridEPBuffer` shows them."""
    step, source = case.steps[index], inputs.source(index)
    if step.operation == ELASTIC_COMBINE:
        if (weights := results["combined_topk_weights"]) is not None:
            num_experts = case.num_ranks * case.steps[source].experts_per_rank
            weights = _spread(weights, inputs.ids(source, rank), num_experts, 0.0)
        return {"combined_x": results["combined_x"], "combined_probs": weights}
    kept = {name: results[name] for name in _RECEIVED}
    if step.operation != ELASTIC_DISPATCH:
        return kept
    counts = results["num_unaligned_recv_tokens_per_expert"].long()
    ends = (counts + -counts % step.expert_alignment).cumsum(0).clamp(max=results["num_rows"][0])
    flag = results["overflowed"] if step.max_rows else torch.zeros(1, dtype=torch.int32)
    return kept | {"tokens_per_expert": ends.diff(prepend=ends.new_zeros(1)), "handle[-1]": flag}


def _spread(slots: Tensor, ids: Tensor, num_experts: int, elsewhere: float) -> Tensor:
    """[T, E] from [T, K]."""
    wide = slots.new_full((len(ids), num_experts + 1), elsewhere)
    return wide.scatter_(1, ids.long().where(ids >= 0, num_experts), slots)[:, :-1]
