"""How the reference backend runs throughput mode. `spec.throughput` defines the results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import validation
from .exchange import Exchange
from .interface import Call, Dispatched, Layout, Payload, Routing
from .plan import Plan, Topology
from .tensors import RowType, allocate_fields, as_bytes, field_types, ordered_sum


def layout(topology: Topology, topk_idx: Tensor, num_experts: int) -> Layout:
    num_ranks, nodes = topology.num_ranks, topology.nodes
    # Empty slots are counted for an extra expert on an extra rank, and both are then cut off.
    experts = topk_idx.long()
    experts = experts.masked_fill((experts < 0) | (experts >= num_experts), num_experts)
    per_expert = torch.bincount(experts.flatten(), minlength=num_experts + 1)[:-1].int()
    in_rank = experts.new_zeros((len(experts), num_ranks + 1), dtype=torch.bool)
    in_rank = in_rank.scatter_(1, experts // (num_experts // num_ranks), True)
    in_rank = in_rank[:, :-1].contiguous()
    per_node = None
    if len(nodes) > 1:
        per_node = torch.stack([in_rank[:, list(node)].any(1).sum() for node in nodes]).int()
    return Layout(in_rank.sum(0).int(), per_node, per_expert, in_rank)


def dispatch(exchange: Exchange, call: Call, routing: Routing, payload: Payload) -> Dispatched:
    exchange.await_stream(call, payload.rows.device)
    plan, counts = _plan(exchange, call, routing)
    return Dispatched(
        plan, counts, cached_dispatch(exchange, call._replace(syncs=False), plan, payload)
    )


def cached_dispatch(exchange: Exchange, call: Call, plan: Plan, payload: Payload) -> Payload:
    exchange.await_stream(call, payload.rows.device)
    tokens, sent, received = _routes(plan)
    outgoing = [
        None if field is None else as_bytes(field).index_select(0, tokens) for field in payload
    ]
    results = _like(payload, plan.num_rows)
    _move(exchange, call, plan, outgoing, sent, results, received)

    _, _, ids, weights = results
    if weights is not None:
        weights[sum(received) :] = 0
    if ids is not None:
        ids[sum(received) :] = -1
        num_local = call.signature.num_experts // plan.topology.num_ranks
        first = plan.topology.rank * num_local
        elsewhere = (ids < first) | (ids >= first + num_local)
        ids.sub_(first).masked_fill_(elsewhere, -1)
        if weights is not None:
            weights.masked_fill_(elsewhere, 0)
    return results


def combine(
    exchange: Exchange, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]
) -> Payload:
    exchange.await_stream(call, payload.rows.device)
    tokens, sent, received = _routes(plan)
    outgoing = [None if field is None else field[: sum(received)] for field in payload]
    returned = _like(payload, len(tokens))
    _move(exchange, call, plan, outgoing, received, returned, sent)

    def add_up(rows: Tensor, first_terms: Sequence[Tensor]) -> Tensor:
        terms = list(zip(tokens.split(sent), rows.split(sent), strict=True))
        if len(plan.topology.nodes) > 1:
            terms = [_node_sum([terms[rank] for rank in node]) for node in plan.topology.nodes]
        return ordered_sum(rows, len(plan.send_index), first_terms, terms)

    weights = None if returned.topk_weights is None else add_up(returned.topk_weights, ())
    return Payload(add_up(returned.rows, biases), topk_weights=weights)


def _plan(exchange: Exchange, call: Call, routing: Routing) -> tuple[Plan, list[int]]:
    rank, num_ranks = exchange.topology.rank, exchange.topology.num_ranks
    in_rank, per_expert, topk_idx, fixed_rows = routing

    # Each rank sends each peer its tokens per rank, and its slot counts for that peer's experts.
    per_rank = in_rank.sum(0).int().expand(num_ranks, -1)
    sent_counts = torch.cat([per_rank, per_expert.view(num_ranks, -1)], dim=1)
    received_counts = torch.empty_like(sent_counts)
    exchange.exchange_headers(call, error=validation.find_bad_id(topk_idx, len(per_expert)))
    exchange.move(call, [(sent_counts, received_counts)], [1] * num_ranks, [1] * num_ranks)
    rank_prefix = received_counts[:, :num_ranks].cumsum(0).int()

    num_rows = int(rank_prefix[-1, rank])
    overflows = 0 < fixed_rows < num_rows
    exchange.exchange_headers(
        call, error=validation.too_few_rows(num_rows, fixed_rows) if overflows else None
    )

    send_index = (in_rank.cumsum(0) - 1).int().masked_fill(~in_rank, -1)
    plan_id = sent_counts.new_tensor([exchange.new_plan_id(call)], dtype=torch.int64)
    plan = Plan(exchange.topology, fixed_rows or num_rows, send_index, rank_prefix, plan_id)
    return plan, received_counts[:, num_ranks:].sum(0).tolist() if call.syncs else []


def _move(
    exchange: Exchange,
    call: Call,
    plan: Plan,
    outgoing: Sequence[Tensor | None],
    sent: list[int],
    incoming: Payload,
    received: list[int],
) -> None:
    """Takes allocated tensors, so that a rank that runs out of memory can still tell its peers."""
    pairs = zip(outgoing, incoming, strict=True)
    transfers = [(rows, into) for rows, into in pairs if rows is not None and into is not None]
    exchange.exchange_headers(call, plan_id=int(plan.stamp))
    exchange.move(call, transfers, sent, received)
    exchange.count(call, sent, sum(RowType.of(into).num_bytes for _, into in transfers))


def _like(payload: Payload, num_rows: int) -> Payload:
    return Payload.of(allocate_fields(num_rows, field_types(payload), payload.rows.device))


def _routes(plan: Plan) -> tuple[Tensor, list[int], list[int]]:
    """This rank's tokens by destination, and how many it sends to and receives from each rank."""
    is_sent = plan.send_index >= 0
    column = plan.rank_prefix[:, plan.topology.rank]
    received = column.diff(prepend=column.new_zeros(1))
    return is_sent.T.nonzero()[:, 1], is_sent.sum(0).tolist(), received.tolist()


def _node_sum(terms: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One node's terms as a single term, rounded to the payload's type."""
    tokens = torch.cat([tokens for tokens, _ in terms]).unique()
    renumbered = [(torch.searchsorted(tokens, some.contiguous()), rows) for some, rows in terms]
    return tokens, ordered_sum(terms[0][1], len(tokens), (), renumbered)
