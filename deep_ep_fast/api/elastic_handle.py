"""What an `ElasticBuffer`'s dispatch returns, for `combine` and for later dispatches."""

from functools import cached_property

from torch import Tensor

from deep_ep_reference import Delivery, SlotPlan


class EPHandle:
    """Reusable, and valid on either backend and on any buffer of the same group.

    The attributes are DeepEP's; docs/elastic.md describes them. No route depends on them, so they
    may be edited or replaced.
    """

    def __init__(
        self, delivery: Delivery, topk_idx: Tensor | None, num_sms: int, asked_sms: int
    ) -> None:
        """Without `topk_idx` the handle shows its own copy."""
        routes, counts, _, summary = delivery
        form = routes.form
        self._routes: SlotPlan = routes
        self._asked_sms = asked_sms
        self.do_expand, self.num_experts = form.is_expanded, form.num_experts
        self.expert_alignment, self.num_max_tokens_per_rank = form.alignment, form.max_tokens
        self.num_sms = num_sms
        self.topk_idx = summary.topk_idx if topk_idx is None else topk_idx
        self.num_recv_tokens_per_expert_list = [n + -n % form.alignment for n in counts]
        self.num_recv_tokens = routes.compact.num_rows
        self.num_expanded_tokens = (
            form._replace(is_expanded=True).fixed_rows(routes.compact.topology.num_ranks)[1]
            if form.is_fixed
            else sum(self.num_recv_tokens_per_expert_list)
        )
        self.num_unaligned_recv_tokens_per_expert = summary.counts
        self.psum_num_recv_tokens_per_scaleup_rank = summary.rank_sums
        self.psum_num_recv_tokens_per_expert = summary.expert_sums
        self.recv_src_metadata = summary.metadata

    @classmethod
    def _following(cls, routes: SlotPlan, asked_sms: int) -> "EPHandle":
        """One that only a buffer reads, and so has no attributes."""
        handle = cls.__new__(cls)
        handle._routes, handle._asked_sms = routes, asked_sms
        return handle

    @cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        """[T, R]: each token's place among those sent to each rank, or -1."""
        return self._routes.compact.send_index.clone()
