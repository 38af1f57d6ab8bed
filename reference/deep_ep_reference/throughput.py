"""How the reference backend runs throughput mode. `spec.throughput` defines the results."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from . import validation
from .exchange import Exchange
from .interface import Call, Dispatched, Layout, Payload, Routing
from .plan import Plan
from .tensors import RowType, as_bytes, by_last_slot, empty_like_rows, look_up, ordered_sum

# A dispatch that has left a rank out has 1 + its own rank in these bits of the plan id. The ranks
# may then differ on the routes, so only a call that heeds masks ignores them.
_PARTIAL_PLAN_BIT = 51
_PARTIAL_PLAN_BITS = 1023 << _PARTIAL_PLAN_BIT


class Returned(NamedTuple):
    """The rows that have come back to this rank's tokens, as the *terms* of their sums.

    Attributes:
        rows: [n, H].
        weights: float32 [n, K], or None.
        terms: [T, m]: each token's rows in the order of summation, with -1 in the gaps.
        nodes: [T, m]: the node of each term, or None if nodes form no partial sums.
    """

    rows: Tensor
    weights: Tensor | None
    terms: Tensor
    nodes: Tensor | None

    def summed(self, biases: Sequence[Tensor]) -> Payload:
        """The sums [T, H] that begin with up to two `biases` [T, H], and the weights' [T, K]."""
        weights = None if self.weights is None else self._add_up(self.weights, ())
        return Payload(self._add_up(self.rows, biases), topk_weights=weights)

    def _add_up(self, field: Tensor, first_terms: Sequence[Tensor]) -> Tensor:
        terms, nodes = self.terms, self.nodes
        if nodes is None:
            return ordered_sum(field, terms, first_terms)
        # A node's terms are summed and rounded, and that sum takes the place of the last of them.
        # A token with fewer nodes gets sums of +0. They change no bit, as no total is -0.
        order = by_last_slot(nodes)
        turns = order[:, (order >= 0).any(0), None].unbind(1)
        node_sums = (ordered_sum(field, terms.masked_fill(nodes != one, -1)) for one in turns)
        return ordered_sum(field, terms[:, :0], chain(first_terms, node_sums))


class ThroughputCalls(Exchange):
    """The calls of a `Buffer` in throughput mode."""

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        """Count this rank's tokens for each rank, node and expert. This is not collective.

        Args:
            topk_idx: int64 or int32 [T, K]. An id outside 0..E-1 counts as an empty slot.
            num_experts: E, a multiple of R.

        Returns:
            The counts, and the ranks that each token goes to.
        """
        num_ranks, nodes = self._topology.num_ranks, self._topology.nodes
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

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        """Plan the routes, and send each token once to each of its ranks.

        Args:
            call: Its signature gives E.
            routing: Where the T tokens go.
            payload: T rows of each tensor to send.

        Returns:
            The plan, the counts and N rows of each tensor, as `spec.throughput.dispatch` says.

        Raises:
            ArgumentError: Some rank has an id outside -1..E-1 in `routing.topk_idx`.
            CapacityError: More rows arrive on some rank than its `routing.fixed_rows`.
        """
        rank, num_ranks = self._topology.rank, self._topology.num_ranks
        in_rank, per_expert, topk_idx, fixed_rows = routing
        self._await_stream(call, payload.rows.device)

        # A rank sends each peer its tokens per rank, and its slot counts for that peer's experts.
        per_rank = in_rank.sum(0).int().expand(num_ranks, -1)
        sent_counts = torch.cat([per_rank, per_expert.view(num_ranks, -1)], dim=1)
        received_counts = torch.empty_like(sent_counts)
        self._exchange_headers(call, error=validation.find_bad_id(topk_idx, len(per_expert)))
        self._move(call, [(sent_counts, received_counts)], [1] * num_ranks, [1] * num_ranks)
        rank_prefix = received_counts[:, :num_ranks].cumsum(0).int()
        counts = received_counts[:, num_ranks:].sum(0).tolist() if call.syncs else []

        num_rows = int(rank_prefix[-1, rank])
        error = validation.too_few_rows(num_rows, fixed_rows) if 0 < fixed_rows < num_rows else None
        self._exchange_headers(call, error=error)

        send_index = (in_rank.cumsum(0) - 1).int().masked_fill(~in_rank, -1)
        partial = (1 + rank) * bool(call.masks and self._masked) << _PARTIAL_PLAN_BIT
        plan_id = sent_counts.new_tensor([self._new_plan_id(call) ^ partial], dtype=torch.int64)
        plan = Plan(self._topology, fixed_rows or num_rows, send_index, rank_prefix, plan_id)
        return Dispatched(plan, counts, self.scatter(call._replace(syncs=False), plan, payload))

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        """Dispatch along the routes of an earlier dispatch.

        Args:
            call: Its signature gives E, if the payload has ids.
            plan: From `dispatch`.
            payload: T rows of each tensor to send.

        Returns:
            N rows of each tensor.
        """
        self._await_stream(call, payload.rows.device)
        sent, received = rows_by_rank(plan)
        tokens = (plan.send_index >= 0).T.nonzero()[:, 1]
        outgoing = [as_bytes(one).index_select(0, tokens) for one in payload if one is not None]
        results = _allocate_like(payload, plan.num_rows)
        self._follow_plan(call, plan, outgoing, sent, results, received)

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
        """Combine: return each row to its token, and sum as `spec.throughput.combine` says.

        Args:
            call: The signature and timeout.
            plan: From `dispatch`.
            payload: BF16, FP16 or FP32 rows [N, H], and optionally float32 weights [N, K].
            biases: Up to two [T, H], of the rows' type.

        Returns:
            The summed rows [T, H], and the summed weights [T, K] if any were given.
        """
        self._await_stream(call, payload.rows.device)
        # The order of summation is node by node, and by rank within a node.
        ranks = torch.tensor([*chain(*plan.topology.nodes)], device=plan.send_index.device)
        owners = torch.where(plan.send_index[:, ranks] >= 0, ranks, -1)
        return self._return(call, plan, payload, rows_by_rank(plan)[1], owners).summed(biases)

    def _return(
        self,
        call: Call,
        plan: Plan,
        payload: Payload,
        sent: list[int],
        owners: Tensor,
        by_node: bool = True,
    ) -> Returned:
        """Send the payload's rows back to their tokens.

        `owners` is [T, n]: the ranks that each token's terms come from, in the order of summation,
        with -1 in the gaps.
        """
        topology, is_term = plan.topology, owners >= 0
        received = torch.bincount(owners[is_term], minlength=topology.num_ranks).tolist()
        outgoing = [field[: sum(sent)] for field in payload if field is not None]
        returned = _allocate_like(payload, sum(received))
        self._follow_plan(call, plan, outgoing, sent, returned, received)

        terms = torch.full_like(owners, -1)  # They arrive by rank, then token, then slot.
        terms[is_term] = owners[is_term].argsort(stable=True).argsort()
        for rank in self._masked if call.heeds_masks else ():
            terms, owners = (one.masked_fill(owners == rank, -1) for one in (terms, owners))
        nodes = None
        if by_node and len(topology.nodes) > 1:
            nodes = look_up(owners.new_tensor(topology.places)[:, 0], owners)
        return Returned(returned.rows, returned.topk_weights, terms, nodes)

    def _follow_plan(
        self,
        call: Call,
        plan: Plan,
        outgoing: Sequence[Tensor],
        sent: list[int],
        incoming: Payload,
        received: list[int],
    ) -> None:
        """Takes allocated tensors, so that a rank that runs out of memory can tell its peers."""
        targets = [field for field in incoming if field is not None]
        self._exchange_headers(call, plan_id=int(plan.stamp) & ~(_PARTIAL_PLAN_BITS * call.masks))
        self._move(call, list(zip(outgoing, targets, strict=True)), sent, received)
        self._count(call, sent, sum(RowType.of(field).num_bytes for field in targets))


def rows_by_rank(plan: Plan) -> tuple[list[int], list[int]]:
    """How many rows a dispatch sends to each rank, and how many it receives from each."""
    column = plan.rank_prefix[:, plan.topology.rank]
    return (plan.send_index >= 0).sum(0).tolist(), column.diff(prepend=column.new_zeros(1)).tolist()


def _allocate_like(payload: Payload, num_rows: int) -> Payload:
    return Payload.of([None if one is None else empty_like_rows(one, num_rows) for one in payload])
