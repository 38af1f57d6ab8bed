"""The specification: what layout, plan, scatter and gather compute, down to the bit."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import low_latency, slots, verdict
from .errors import EPError
from .exchange import Exchange
from .expert_plan import ExpertPlan
from .interface import (
    Call,
    Delivery,
    Dispatched,
    ExpertRows,
    Layout,
    Payload,
    Receive,
    Routing,
    RowStyle,
    Tallies,
)
from .plan import Plan, SlotForm, SlotPlan, Topology
from .rollcall import RollCall
from .tensors import RowType, allocate_fields, as_bytes, field_types, ordered_sum


class ReferenceBackend:
    """Implements `Transport` on any process group. Every step waits for its own end."""

    name = "reference"

    def __init__(self, group: dist.ProcessGroup, topology: Topology, roll: RollCall) -> None:
        self._topology = topology
        self._exchange = Exchange(group, topology, roll)

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        num_ranks, nodes = self._topology.num_ranks, self._topology.nodes
        # Empty slots go to one more expert on one more rank, which are then cut off.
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

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        self._exchange.await_stream(call, payload.rows.device)
        plan, counts = self._plan(call, routing)
        return Dispatched(plan, counts, self.scatter(call._replace(syncs=False), plan, payload))

    def _plan(self, call: Call, routing: Routing) -> tuple[Plan, list[int]]:
        rank, num_ranks = self._topology.rank, self._topology.num_ranks
        in_rank, per_expert, topk_idx, fixed_rows = routing

        # Each rank tells every other its tokens per rank, and its slots for that rank's experts.
        per_rank = in_rank.sum(0).int().expand(num_ranks, -1)
        told = torch.cat([per_rank, per_expert.view(num_ranks, -1)], dim=1)
        heard = torch.empty_like(told)
        self._exchange.agree(call, refusal=verdict.find_bad_id(topk_idx, len(per_expert)))
        self._exchange.move(call, [(told, heard)], [1] * num_ranks, [1] * num_ranks)
        rank_prefix = heard[:, :num_ranks].cumsum(0).int()

        num_rows = int(rank_prefix[-1, rank])
        overflows = 0 < fixed_rows < num_rows
        self._exchange.agree(
            call, refusal=verdict.too_few_rows(num_rows, fixed_rows) if overflows else None
        )

        send_index = (in_rank.cumsum(0) - 1).int().masked_fill(~in_rank, -1)
        stamp = told.new_tensor([self._exchange.new_stamp(call)], dtype=torch.int64)
        plan = Plan(self._topology, fixed_rows or num_rows, send_index, rank_prefix, stamp)
        return plan, heard[:, num_ranks:].sum(0).tolist() if call.syncs else []

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        self._exchange.await_stream(call, payload.rows.device)
        tokens, sent, received = _routes(plan)
        outgoing = [
            None if field is None else as_bytes(field).index_select(0, tokens) for field in payload
        ]
        results = _like(payload, plan.num_rows)
        self._move(call, plan, outgoing, sent, results, received)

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

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        self._exchange.await_stream(call, payload.rows.device)
        tokens, sent, received = _routes(plan)
        outgoing = [None if field is None else field[: sum(received)] for field in payload]
        returned = _like(payload, len(tokens))
        self._move(call, plan, outgoing, received, returned, sent)

        def add_up(rows: Tensor, first_terms: Sequence[Tensor]) -> Tensor:
            terms = list(zip(tokens.split(sent), rows.split(sent), strict=True))
            if len(plan.topology.nodes) > 1:
                terms = [_node_sum([terms[rank] for rank in node]) for node in plan.topology.nodes]
            return ordered_sum(rows, len(plan.send_index), first_terms, terms)

        weights = None if returned.topk_weights is None else add_up(returned.topk_weights, ())
        return Payload(add_up(returned.rows, biases), topk_weights=weights)

    def dispatch_slots(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        delivery = slots.dispatch(self, self._exchange, call, form, payload, style)
        if tally is not None:
            tally.add_(delivery.summary.counts)
        return delivery

    def scatter_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        return slots.arrange(routes, self.scatter(call, routes.compact, payload), style)

    def gather_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        return slots.combine(self._exchange, call, routes, payload, biases)

    def dispatch_to_experts(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: Tallies, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        exchange = self._exchange
        exchange.await_stream(call, x.device)
        step = partial(low_latency.dispatch, exchange, call, x, topk_idx, tallies)
        return exchange.perform(step), low_latency.finished(x.device) if defers else None

    def combine_from_experts(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: Tallies,
        defers: bool,
    ) -> Receive | None:
        exchange, tensors = self._exchange, (x, topk_idx, topk_weights, out)
        exchange.await_stream(call, x.device)
        exchange.perform(partial(low_latency.combine, exchange, call, plan, *tensors, tallies))
        return low_latency.finished(x.device) if defers else None

    def set_masked(self, rank: int, is_masked: bool) -> None:
        masked = self._exchange.masked
        self._exchange.masked = masked | {rank} if is_masked else masked - {rank}

    def restart(self) -> None:
        self._exchange.restart()

    def query_masked(self, status: Tensor) -> None:
        status.zero_()[sorted(self._exchange.masked)] = 1

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self._exchange.perform(partial(self._exchange.agree, call, refusal=refusal))

    def poll(self, call: Call, note: Any) -> dict[int, Any]:
        """The note of each rank that takes part in `call`. It must be what JSON can carry."""
        return self._exchange.perform(partial(self._exchange.agree, call, note=note))

    def abandon(self, error: EPError) -> None:
        self._exchange.fail(error)

    def failure(self) -> EPError | None:
        return self._exchange.failure

    def _move(
        self,
        call: Call,
        plan: Plan,
        outgoing: Sequence[Tensor | None],
        sent: list[int],
        incoming: Payload,
        received: list[int],
    ) -> None:
        """Callers allocate first, so that a rank that runs out of memory can still say so."""
        pairs = zip(outgoing, incoming, strict=True)
        transfers = [(rows, into) for rows, into in pairs if rows is not None and into is not None]
        self._exchange.agree(call, stamp=int(plan.stamp))
        self._exchange.move(call, transfers, sent, received)
        self._exchange.count(call, sent, sum(RowType.of(into).num_bytes for _, into in transfers))


def _like(payload: Payload, num_rows: int) -> Payload:
    return Payload.of(allocate_fields(num_rows, field_types(payload), payload.rows.device))


def _routes(plan: Plan) -> tuple[Tensor, list[int], list[int]]:
    """Our tokens ordered by destination then token, the count to each rank, and from each rank."""
    is_sent = plan.send_index >= 0
    column = plan.rank_prefix[:, plan.topology.rank]
    received = column.diff(prepend=column.new_zeros(1))
    return is_sent.T.nonzero()[:, 1], is_sent.sum(0).tolist(), received.tolist()


def _node_sum(terms: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One node's terms as a single term, rounded to the payload's type."""
    tokens = torch.cat([tokens for tokens, _ in terms]).unique()
    renumbered = [(torch.searchsorted(tokens, some.contiguous()), rows) for some, rows in terms]
    return tokens, ordered_sum(terms[0][1], len(tokens), (), renumbered)
