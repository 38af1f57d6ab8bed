"""What a `HybridEPBuffer`'s dispatch returns, for its combine and for later dispatches."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .compiling import outside_compiled_code
from .elastic_handle import EPHandle


@outside_compiled_code
class HybridHandle:
    """The routes of a `HybridEPBuffer`'s dispatch. It is reusable, and valid on either backend.

    It can be indexed as HybridEP's tuple. `handle[3]` is int32 `[1]`, the tokens that have arrived,
    and `handle[4]` is bool `[at least those tokens, L]`, their local experts. After a dispatch with
    permute, `handle[7]` is its `tokens_per_expert`, and `handle[-1]` is int32 `[1]`: 1 if the row
    budget has dropped a row on this rank, and otherwise 0. The other entries are None.
    """

    def __init__(self, inner: EPHandle, budget: int | None) -> None:
        self._inner, self._budget = inner, budget

    def __len__(self) -> int:
        return 11 if self._inner.do_expand else 7

    def __getitem__(self, index: int | slice) -> Any:
        place, inner = range(len(self))[index], self._inner
        if isinstance(place, range):
            return tuple(self[one] for one in place)
        if place == 3:
            return inner.psum_num_recv_tokens_per_scaleup_rank[-1:]
        if place == 4:
            return self._local_experts()
        if place == 10:
            return inner.overflowed if self._budget != 0 else self[3].clamp(max=1)
        return self._tokens_per_expert if place == 7 else None

    @cached_property
    def _tokens_per_expert(self) -> Tensor:
        inner, budget = self._inner, self._budget
        if budget is None:
            return torch.tensor(inner.num_recv_tokens_per_expert_list, device="cpu")
        counts, step = inner.num_unaligned_recv_tokens_per_expert.long(), inner.expert_alignment
        if step != 1:
            counts = counts + -counts % step
        if budget == 0 or budget % step != 0:  # The padding may then pass it.
            counts = counts.minimum((budget - counts.cumsum(0) + counts).clamp(min=0))
        return counts

    def _local_experts(self) -> Tensor:
        routes = self._inner._routes
        slots, ends = routes.part("slots"), routes.part("ends")
        if self._inner.do_expand:  # They are rows, of which the budget may have dropped some.
            slots = torch.bucketize(slots, ends, right=True).where(slots >= 0, -1)
        return (slots[:, :, None] == torch.arange(len(ends), device=slots.device)).any(1)
