"""How the reference backend runs an `ElasticBuffer`'s calls. `spec.elastic` defines the results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import validation
from .exchange import retried
from .interface import Call, Delivery, Payload, Routing, RowStyle, Summary, Sums
from .plan import ElasticForm, ElasticPlan, Plan
from .tensors import as_bytes, by_last_slot, empty_like_rows, is_repeated, look_up, ordered_sum
from .throughput import Returned, ThroughputCalls, rows_by_rank


class ElasticCalls(ThroughputCalls):
    """The calls of an `ElasticBuffer`. Rows travel as in throughput mode, and are then arranged."""

    @retried
    def dispatch_slots(
        self, call: Call, form: ElasticForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        """An `ElasticBuffer`'s dispatch, compact or expanded, as `spec.elastic.dispatch` says.

        Args:
            call: The signature and timeout.
            form: The layout and size of the result.
            payload: T rows of each tensor to send. Its ids are required, and give the routes.
            style: How the results are stored.
            tally: The caller's statistics [L], to which each expert's count is added, or None.

        Returns:
            The plan, the counts, N rows of each tensor, and the handle's tensors.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1, or if the layout is expanded, a
                token that names an expert twice.
        """
        topology, (rows, scales, topk_idx, weights) = self._topology, payload
        assert topk_idx is not None
        num_local = form.num_experts // topology.num_ranks
        self._await_stream(call, rows.device)
        is_bad = (topk_idx < -1) | (topk_idx >= form.num_experts)
        if form.is_expanded:
            is_bad |= is_repeated(topk_idx, later=False) & (topk_idx >= 0)
        error = validation.find_bad_id(topk_idx, form.num_experts, is_bad, call.signature.operation)
        most_tokens = max(self._exchange_headers(call, 0, error, form.max_tokens).values())

        # A token's number, ids and weights travel as the weights of a throughput dispatch, which
        # copies their bits. Numbers and ids are sent plus one, so that padding reads as -1.
        sent_ids = topk_idx.to(torch.int32, copy=True)
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]
        bits = [] if weights is None else [weights.view(torch.int32)]
        token_metadata = torch.cat([numbers + 1, sent_ids + 1, *bits], 1).view(torch.float32)
        _, _, per_expert, in_rank = self.layout(topk_idx, form.num_experts)
        num_compact, num_rows = form.fixed_rows(topology.num_ranks) if form.is_fixed else (0, 0)
        routing = Routing(in_rank, per_expert, None, num_compact)
        plan, _, compact = self.dispatch(call, routing, Payload(rows, scales, None, token_metadata))
        assert compact.topk_weights is not None
        words = compact.topk_weights.view(torch.int32)
        tokens = words[:, 0] - 1
        slots = words[:, 1 : 1 + form.topk] - 1 - topology.rank * num_local
        slots = slots.masked_fill((slots < 0) | (slots >= num_local), -1)
        weights = None if weights is None else compact.topk_weights[:, 1 + form.topk :].contiguous()

        # Each expert's expanded rows start at a multiple of the alignment, in the order of arrival.
        experts = slots[slots >= 0]
        counts = torch.bincount(experts, minlength=num_local).int()
        aligned = counts + -counts % form.alignment
        expert_sums = aligned.cumsum(0).int()
        starts = expert_sums - aligned
        ends = starts + counts
        send_rows = None
        if form.is_expanded:
            gaps = (ends - counts.cumsum(0))[experts]
            slots[slots >= 0] = (experts.argsort(stable=True).argsort() + gaps).int()
            num_rows = num_rows or int(aligned.sum())
            ends = ends.clamp(max=num_rows)
            counts, expert_sums = ends - starts.clamp(max=num_rows), ends.clone()
            send_rows = self._return_first_rows(call, plan, slots)
        else:
            num_rows = plan.num_rows

        rank_sums = plan.rank_prefix[:, topology.rank].clone()
        row_numbers = torch.arange(len(slots), device=rows.device)
        sources = torch.searchsorted(rank_sums, row_numbers, right=True)
        origins = torch.stack([sources * most_tokens + tokens, sources], 1)
        origins[tokens < 0] = -1
        expanded_rows = slots.masked_fill(slots >= num_rows * form.is_expanded, -1)
        metadata = torch.cat([origins, expanded_rows], 1).int()
        nodes, node_indices = sent_ids.new_tensor(topology.places).T
        if form.heeds_nodes:
            from_index = node_indices[sources[tokens >= 0]]
            sizes = torch.bincount(from_index, minlength=max(map(len, topology.nodes)))
            rank_sums = sizes.cumsum(0).int()
        summary = Summary(topk_idx.clone(), counts, rank_sums, expert_sums, metadata)

        owners = sent_ids // num_local
        orders = torch.stack([by_last_slot(owners), by_last_slot(look_up(nodes, owners))])
        routes = ElasticPlan(plan, form, num_rows, sent_ids, orders, tokens, slots, ends, send_rows)
        received = _arrange(routes, compact._replace(topk_weights=weights), style)
        if tally is not None:
            tally.add_(counts)
        return Delivery(routes, [] if form.is_fixed else counts.tolist(), received, summary)

    def scatter_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        """An `ElasticBuffer`'s dispatch along the routes of an earlier one.

        Args:
            call: The signature and timeout.
            routes: From `dispatch_slots`.
            payload: T rows, with optional scales and weights but no ids.
            style: How the results are stored.

        Returns:
            N rows of each tensor in that dispatch's layout, and its local ids if that is compact.
        """
        return _arrange(routes, self.scatter(call, routes.compact, payload), style)

    def gather_slots(
        self, call: Call, routes: ElasticPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        """An `ElasticBuffer`'s combine, as `spec.elastic.combine` says.

        Args:
            call: Its operation is a value of `Sums`, and selects the order of summation.
            routes: From `dispatch_slots`.
            payload: BF16, FP16 or FP32 rows [N, H], and optionally float32 weights: [N, K], or
                [N] if the layout is expanded.
            biases: Up to two [T, H], of the rows' type.

        Returns:
            The summed rows [T, H], and each slot's weight [T, K] if any were given.

        Raises:
            ArgumentError: The plan is of a dispatch that failed or has not run.
        """
        return self.return_slots(call, routes, payload).summed(biases)

    @retried
    def return_slots(self, call: Call, routes: ElasticPlan, payload: Payload) -> Returned:
        """The collective part of `gather_slots`, whose arguments and errors it has.

        Returns:
            The terms. Their `summed(biases)` is local, and gives the results of `gather_slots`.
        """
        plan, form, sums = routes.compact, routes.form, Sums(call.kind)
        rows, _, _, weights = payload
        self._await_stream(call, rows.device)
        if int(plan.stamp) == 0:
            self._exchange_headers(call, error=validation.empty_plan())
        _, sent = rows_by_rank(plan)
        slots = routes.slots[: sum(sent)].long()
        owners = routes.sent_ids.long() // (form.num_experts // plan.topology.num_ranks)

        if form.max_rows:  # A dropped slot reads a row of zeros.
            slots = slots.clamp(max=len(rows))
            rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
            weights = None if weights is None else torch.cat([weights, weights.new_zeros(1)])
        if form.is_expanded and weights is not None:
            weights = look_up(weights, slots, 0)
        if form.is_expanded and sums is Sums.UNROUNDED:  # Each slot's row travels on its own.
            compact_rows, places = (slots >= 0).nonzero().T
            rows = rows[slots[slots >= 0]]
            sent = torch.stack([some.sum() for some in (slots >= 0).split(sent)]).tolist()
            if weights is not None:
                is_elsewhere = torch.arange(form.topk, device=rows.device) != places[:, None]
                weights = weights[compact_rows].masked_fill(is_elsewhere, 0)
        else:  # One row stands for all of a token's slots on a rank, in the place of the last.
            owners = owners.masked_fill(is_repeated(owners, later=True), -1)
            rows = ordered_sum(rows, slots) if form.is_expanded else rows
            if weights is not None:  # Only the rank that owns a slot returns its weight.
                weights = weights[: len(slots)].masked_fill(slots < 0, 0)
        terms = Payload(rows, topk_weights=weights)
        return self._return(call, plan, terms, sent, owners, sums is Sums.BY_NODE)

    def _return_first_rows(self, call: Call, plan: Plan, slots: Tensor) -> Tensor:
        """Tells each source where its tokens' first rows lie on this rank."""
        sent, arrived = rows_by_rank(plan)
        no_row = torch.iinfo(torch.int32).max
        places = slots.masked_fill(slots < 0, no_row)[: sum(arrived)]
        first = torch.nn.functional.pad(places, (0, 1), value=no_row).amin(1)
        returned = slots.new_empty(sum(sent))
        self._exchange_headers(call)
        self._move(call, [(first, returned)], arrived, sent)
        send_rows = torch.full_like(plan.send_index, -1)
        send_rows.T[plan.send_index.T >= 0] = returned
        return send_rows


def _arrange(routes: ElasticPlan, compact: Payload, style: RowStyle) -> Payload:
    """Turn compact rows into the layout that the caller asked for. Gaps are always zeroed."""
    rows, scales, _, weights = compact
    ids: Tensor | None = None
    if routes.form.is_expanded:
        is_ours = (routes.slots >= 0) & (routes.slots < routes.num_rows)
        sources, targets = is_ours.nonzero()[:, 0], routes.slots[is_ours].long()

        def expand(field: Tensor, picked: Tensor) -> Tensor:
            result = empty_like_rows(field, routes.num_rows)
            as_bytes(result).zero_().index_copy_(0, targets, as_bytes(field)[picked])
            return result

        rows, scales = expand(rows, sources), None if scales is None else expand(scales, sources)
        if weights is not None:
            weights = expand(weights.flatten(), is_ours.flatten())
    else:
        ids = routes.slots.to(routes.form.index_type, copy=True)
    if scales is not None and style.has_column_major_scales:
        scales = _column_major(scales)
    return Payload(rows, scales, ids, weights)


def _column_major(scales: Tensor) -> Tensor:
    """A copy with the strides (1, the rows rounded up to 4) that TMA wants of scales."""
    bits = scales.view(torch.uint8) if scales.element_size() == 1 else scales
    pitch = len(bits) + -len(bits) % 4
    copy = empty_like_rows(bits, pitch).as_strided(bits.shape, (1, pitch)[: bits.dim()])
    return copy.copy_(bits).view(scales.dtype)
