"""What a dispatch by expert ids returns, for `combine` and for later dispatches."""

from functools import cached_property
from typing import Any

from torch import Tensor

from deep_ep_reference import Delivery

from ..interface import Result
from ..routes import Routes


def _part(name: str) -> Any:
    """Most callers read few of a handle's tensors, so each view is made on first use."""
    return cached_property(lambda handle: handle._routes.part(name))


class EPHandle:
    """The routes of an `EPBuffer`'s or `ElasticBuffer`'s dispatch, which returns it.

    It is reusable, and valid on either backend and on any buffer of the same group. No route
    depends on the attributes, so they may be edited or replaced. The sizes are `ElasticBuffer`'s.

    Attributes:
        do_expand, num_experts, expert_alignment, num_max_tokens_per_rank, num_sms: The dispatch's.
        topk_idx: `[T, K]`: a copy, or with `do_handle_copy=False` the caller's tensor.
        num_recv_tokens: The rows of the compact layout.
        num_expanded_tokens: The rows of the expanded layout.
        num_recv_tokens_per_expert_list: L aligned counts, or none without a host sync.
        num_unaligned_recv_tokens_per_expert: int32 `[L]`.
        psum_num_recv_tokens_per_expert: int32 `[L]`: the running sum of aligned counts, or if
            expanded each expert's first row plus its count.
        psum_num_recv_tokens_per_scaleup_rank: int32: the running sum of tokens, by the source's
            index in its node.
        recv_src_metadata: int32 `[compact rows, 2 + K]`: source rank * the largest M + source
            token, an unspecified column, and if expanded each slot's row or -1.
        overflowed: int32 `[1]`: 1 if `max_rows` has dropped a row on this rank, and otherwise 0.
        token_metadata_at_forward, channel_linked_list: None.
    """

    topk_idx: Tensor = _part("topk_idx")
    num_unaligned_recv_tokens_per_expert: Tensor = _part("counts")
    psum_num_recv_tokens_per_expert: Tensor = _part("expert_sums")
    psum_num_recv_tokens_per_scaleup_rank: Tensor = _part("rank_sums")
    recv_src_metadata: Tensor = _part("metadata")
    overflowed: Tensor = _part("overflowed")
    token_metadata_at_forward = channel_linked_list = None

    def __init__(
        self, delivery: Result | Delivery, topk_idx: Tensor | None, num_sms: int, asked_sms: int
    ) -> None:
        if isinstance(delivery, Result):
            routes, counts = delivery.routes, delivery.counts
        else:
            routes = Routes.of(delivery.routes, delivery.summary)
            counts = delivery.slots_per_local_expert
        form, self._routes, self._asked_sms = routes.layout.form, routes, asked_sms
        self.do_expand, self.num_experts, self.num_sms = form.is_expanded, form.num_experts, num_sms
        self.expert_alignment, self.num_max_tokens_per_rank = form.alignment, routes.max_tokens
        if topk_idx is not None:
            self.topk_idx = topk_idx
        if form.alignment != 1:
            counts = [count + -count % form.alignment for count in counts]
        self.num_recv_tokens_per_expert_list, self.num_recv_tokens = counts, routes.num_compact
        self.num_expanded_tokens = (
            routes.layout.num_fixed_expanded if form.is_fixed else sum(counts)
        )

    @classmethod
    def _following(cls, routes: Routes, asked_sms: int) -> "EPHandle":
        """One that only a buffer reads, and so has no attributes."""
        handle = cls.__new__(cls)
        handle._routes, handle._asked_sms = routes, asked_sms
        return handle

    @cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        """int32 `[T, R]`: each token's place among those sent to each rank, or -1."""
        return self._routes.part("send_index").clone()
