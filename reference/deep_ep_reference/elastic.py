"""How the reference backend runs an `ElasticBuffer`'s calls. `spec.elastic` defines the results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import throughput, validation
from .exchange import Exchange
from .interface import Call, Delivery, Payload, Routing, RowStyle, Summary, Sums
from .plan import ElasticForm, ElasticPlan, Plan
from .tensors import RowType, as_bytes, column_major, ordered_sum


def dispatch(
    exchange: Exchange, call: Call, form: ElasticForm, payload: Payload, style: RowStyle
) -> Delivery:
    topology, (rows, scales, topk_idx, weights) = exchange.topology, payload
    assert topk_idx is not None
    num_ranks, num_local = topology.num_ranks, form.num_experts // topology.num_ranks
    exchange.await_stream(call, rows.device)
    is_bad = (topk_idx < -1) | (topk_idx >= form.num_experts)
    if form.is_expanded:
        is_bad |= _is_repeated(topk_idx, later=False) & (topk_idx >= 0)
    error = validation.find_bad_id(topk_idx, form.num_experts, is_bad, call.signature.operation)
    most_tokens = max(
        exchange.exchange_headers(call, error=error, message=form.max_tokens).values()
    )

    # A token's number, ids and weights travel as the weights of a throughput dispatch, which copies
    # their bits. Numbers and ids are sent plus one, so that the zeros of the padding read as -1.
    sent_ids = topk_idx.to(torch.int32, copy=True)
    numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]
    bits = [] if weights is None else [weights.view(torch.int32)]
    token_metadata = torch.cat([numbers + 1, sent_ids + 1, *bits], 1).view(torch.float32)
    _, _, per_expert, in_rank = throughput.layout(topology, topk_idx, form.num_experts)
    num_compact, num_rows = form.fixed_rows(num_ranks) if form.is_fixed else (0, 0)
    plan, _, (rows, scales, _, arrived) = throughput.dispatch(
        exchange,
        call,
        Routing(in_rank, per_expert, None, num_compact),
        Payload(rows, scales, None, token_metadata),
    )
    assert arrived is not None
    words = arrived.view(torch.int32)
    tokens, slots = words[:, 0] - 1, words[:, 1 : 1 + form.topk] - 1 - topology.rank * num_local
    slots = slots.masked_fill((slots < 0) | (slots >= num_local), -1)
    weights = None if weights is None else arrived[:, 1 + form.topk :].contiguous()

    counts = torch.bincount(slots[slots >= 0], minlength=num_local).int()
    aligned = counts + -counts % form.alignment
    ends = (aligned.cumsum(0) - aligned + counts).int()
    send_rows = None
    if form.is_expanded:
        experts, order = slots[slots >= 0].sort(stable=True)
        places = torch.arange(len(order), device=order.device) + (ends - counts.cumsum(0))[experts]
        slots[slots >= 0] = places[order.argsort()].int()
        num_rows = num_rows or int(aligned.sum())
        counts, ends = (
            ends.clamp(max=num_rows) - (ends - counts).clamp(max=num_rows),
            ends.clamp(max=num_rows),
        )
        send_rows = _return_first_rows(exchange, call, plan, slots)

    from_ranks = plan.rank_prefix[:, topology.rank]
    sources = torch.searchsorted(
        from_ranks.contiguous(), torch.arange(len(slots), device=slots.device), right=True
    )
    origins = torch.stack([sources * most_tokens + tokens, sources], 1)
    origins[tokens < 0] = -1
    metadata = torch.cat([origins, slots.masked_fill(slots >= num_rows * form.is_expanded, -1)], 1)
    nodes, node_indices = torch.tensor(topology.places, device=slots.device).T
    if form.heeds_nodes:
        sizes = from_ranks.diff(prepend=from_ranks.new_zeros(1))
        from_ranks = torch.stack(
            [sizes[node_indices <= m].sum() for m in range(int(node_indices.max()) + 1)]
        )

    owners = sent_ids // num_local
    orders = torch.stack([_by_last_slot(owners), _by_last_slot(_look_up(nodes, owners).int())])
    num_rows = num_rows if form.is_expanded else plan.num_rows
    routes = ElasticPlan(plan, form, num_rows, sent_ids, orders, tokens, slots, ends, send_rows)
    summary = Summary(
        topk_idx.clone(),
        counts,
        from_ranks.to(torch.int32, copy=True),
        ends.clone() if form.is_expanded else aligned.cumsum(0).int(),
        metadata.int(),
    )
    received = arrange(routes, Payload(rows, scales, None, weights), style)
    return Delivery(routes, [] if form.is_fixed else counts.tolist(), received, summary)


def _return_first_rows(exchange: Exchange, call: Call, plan: Plan, slots: Tensor) -> Tensor:
    """Tells each source where its tokens' first rows lie on this rank."""
    by_pair = plan.rank_prefix.diff(dim=0, prepend=torch.zeros_like(plan.rank_prefix[:1]))
    arrived, sent = by_pair[:, plan.topology.rank].tolist(), by_pair[plan.topology.rank].tolist()
    no_row = torch.iinfo(torch.int32).max
    places = slots[: sum(arrived)].masked_fill(slots[: sum(arrived)] < 0, no_row)
    first = torch.nn.functional.pad(places, (0, 1), value=no_row).amin(1)
    returned = slots.new_empty(sum(sent))
    exchange.exchange_headers(call)
    exchange.move(call, [(first, returned)], arrived, sent)
    send_rows = torch.full_like(plan.send_index, -1)
    send_rows.T[plan.send_index.T >= 0] = returned
    return send_rows


def arrange(routes: ElasticPlan, compact: Payload, style: RowStyle) -> Payload:
    """Turn compact rows into the layout that the caller asked for. Gaps are always zeroed."""
    rows, scales, _, weights = compact
    ids: Tensor | None = None
    if routes.form.is_expanded:
        is_ours = (routes.slots >= 0) & (routes.slots < routes.num_rows)
        sources, targets = is_ours.nonzero()[:, 0], routes.slots[is_ours].long()

        def expand(field: Tensor, picked: Tensor) -> Tensor:
            result = RowType.of(field).allocate(routes.num_rows, field.device)
            as_bytes(result).zero_().index_copy_(0, targets, as_bytes(field)[picked])
            return result

        rows, scales = expand(rows, sources), None if scales is None else expand(scales, sources)
        if weights is not None:
            weights = expand(weights.flatten(), is_ours.flatten())
    else:
        ids = routes.slots.to(routes.form.index_type, copy=True)
    if scales is not None and style.has_column_major_scales:
        transposed = column_major(RowType.of(scales), len(scales), scales.device)
        _bits(transposed).copy_(_bits(scales))
        scales = transposed
    return Payload(rows, scales, ids, weights)


def combine(
    exchange: Exchange, call: Call, routes: ElasticPlan, payload: Payload, biases: Sequence[Tensor]
) -> Payload:
    """Send rows back as *terms*, and sum them on the token's rank.

    Each term is filed under one slot of its token: its own, or the last of those that it stands
    for. Adding the terms slot by slot then gives the specified order.
    """
    topology, form, sums = exchange.topology, routes.form, Sums(call.signature.operation)
    rows, _, _, weights = payload
    exchange.await_stream(call, rows.device)
    plan_id = int(routes.compact.stamp)
    if plan_id == 0:
        exchange.exchange_headers(call, error=validation.empty_plan())
    ends = routes.compact.rank_prefix[:, topology.rank].long()
    slots = routes.slots[: int(ends[-1])].long()
    owners = routes.sent_ids.long() // (form.num_experts // topology.num_ranks)

    if form.max_rows:  # A dropped slot reads a row of zeros.
        rows, slots = (
            torch.cat([rows, rows.new_zeros(1, rows.shape[1])]),
            slots.clamp(max=len(rows)),
        )
        weights = None if weights is None else torch.cat([weights, weights.new_zeros(1)])
    is_term = owners >= 0
    if form.is_expanded and weights is not None:
        weights = _look_up(weights, slots, 0)
    if form.is_expanded and sums is Sums.UNROUNDED:
        compact_rows, places = (slots >= 0).nonzero().T
        rows, ends = rows[slots[slots >= 0]], torch.searchsorted(compact_rows.contiguous(), ends)
        if weights is not None:
            is_elsewhere = torch.arange(form.topk, device=rows.device) != places[:, None]
            weights = weights[compact_rows].masked_fill(is_elsewhere, 0)
    else:
        is_term &= ~_is_repeated(owners, later=True)
        rows = _sum_by_slot(rows, slots) if form.is_expanded else rows[: len(slots)]
        if weights is not None:  # Only the rank that owns a slot returns its weight.
            weights = weights[: len(slots)].masked_fill(slots < 0, 0)

    outgoing = [rows] if weights is None else [rows, weights]
    returned = [field.new_empty(int(is_term.sum()), field.shape[1]) for field in outgoing]
    sent = ends.diff(prepend=ends.new_zeros(1)).tolist()
    received = torch.bincount(owners[is_term], minlength=topology.num_ranks).tolist()
    exchange.exchange_headers(call, plan_id)
    exchange.move(call, list(zip(outgoing, returned, strict=True)), sent, received)
    exchange.count(call, sent, sum(RowType.of(field).num_bytes for field in outgoing))

    terms = torch.full_like(owners, -1)  # Terms arrive by rank, then token, then slot.
    terms[is_term] = owners[is_term].argsort(stable=True).argsort()
    nodes = _look_up(owners.new_tensor(topology.places)[:, 0], owners)

    def add_up(field: Tensor, first_terms: Sequence[Tensor]) -> Tensor:
        if sums is not Sums.BY_NODE or len(topology.nodes) == 1:
            return _sum_by_slot(field, terms, first_terms)
        is_last = (nodes >= 0) & ~_is_repeated(nodes, later=True)
        tokens, their_nodes = is_last.nonzero()[:, 0], nodes[is_last]
        of_node = terms[tokens].masked_fill(nodes[tokens] != their_nodes[:, None], -1)
        node_terms = (is_last.flatten().cumsum(0) - 1).view_as(terms).masked_fill(~is_last, -1)
        return _sum_by_slot(_sum_by_slot(field, of_node), node_terms, first_terms)

    summed_weights = None if weights is None else add_up(returned[1], ())
    return Payload(add_up(returned[0], biases), topk_weights=summed_weights)


def _sum_by_slot(rows: Tensor, slots: Tensor, biases: Sequence[Tensor] = ()) -> Tensor:
    terms = (((slot >= 0).nonzero()[:, 0], rows[slot[slot >= 0]]) for slot in slots.T)
    return ordered_sum(rows, len(slots), biases, terms)


def _is_repeated(values: Tensor, later: bool) -> Tensor:
    """Whether a later slot of the same token, or an earlier one, holds the same value."""
    found = torch.zeros_like(values, dtype=torch.bool)
    for distance in range(1, values.shape[1]):
        earlier_slots, later_slots = found[:, :-distance], found[:, distance:]
        (earlier_slots if later else later_slots).logical_or_(
            values[:, :-distance] == values[:, distance:]
        )
    return found


def _by_last_slot(values: Tensor) -> Tensor:
    """Each token's distinct values in the order of their last slots, followed by -1."""
    is_dropped = (values < 0) | _is_repeated(values, later=True)
    return values.masked_fill(is_dropped, -1).gather(1, is_dropped.byte().argsort(stable=True))


def _look_up(table: Tensor, index: Tensor, otherwise: int = -1) -> Tensor:
    """`table[index]`, where an index of -1 gives `otherwise`."""
    return torch.cat([table, table.new_full((1,), otherwise)])[index.long()]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
