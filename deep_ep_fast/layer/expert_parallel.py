"""The layer's public class. docs/layer.md is its manual."""

import itertools
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..api.arguments import expert_count, whole_number
from ..api.elastic import ElasticBuffer
from . import ops

_keys = itertools.count()


class Route(NamedTuple):
    """What `combine` needs of a dispatch."""

    weights: Tensor  # float32: each row's router weight.
    words: Tensor
    num_tokens: int
    topk: int


class ExpertParallel:
    """Sends tokens to the ranks that hold their experts, and back. One can serve all layers.

    All ranks build a group's first one together. With `max_tokens`, the same on all ranks, results
    have a fixed size and the host never waits. Other keywords are those of `ElasticBuffer`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_experts: int,
        *,
        alignment: int = 16,
        max_tokens: int | None = None,
        num_sms: int = 0,
        **options: Any,
    ) -> None:
        self.buffer = buffer = ElasticBuffer(group, **options)
        self.num_experts = expert_count(num_experts, buffer.num_ranks)
        self.num_local_experts = count = self.num_experts // buffer.num_ranks
        self.local_experts = slice(buffer.rank * count, (buffer.rank + 1) * count)
        settings = ops.Settings(
            self.num_experts,
            whole_number("alignment", alignment, 1),
            None if max_tokens is None else whole_number("max_tokens", max_tokens, 0),
            whole_number("num_sms", num_sms, 0),
        )
        self._key = next(_keys)
        self._layer = ops.LAYERS[self._key] = ops.Layer(buffer, settings)

    def __deepcopy__(self, _memo: object) -> "ExpertParallel":
        """A copy of a model shares it."""
        return self

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
    ) -> tuple[Tensor, Tensor, Route]:
        """Rows grouped by local expert, the offsets at which the groups end, and the route.

        Each group is padded to `alignment` with rows of zeros.
        """
        rows, weights, offsets, words = ops.dispatch(x, topk_idx, topk_weights.float(), self._key)
        return rows, offsets, Route(weights, words, *topk_idx.shape)

    def combine(self, rows: Tensor, route: Route) -> Tensor:
        """Each token's sum of its experts' rows, times their router weights."""
        combined: Tensor = ops.combine(rows, *route, self._key)
        return combined
