"""The routes of a dispatch as plain tensors, so that either backend can follow them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Topology:
    """This rank's place in its group.

    Attributes:
        rank: This rank, numbered within the group.
        nodes: The ranks of each node in ascending order, with nodes ordered by their lowest rank.
    """

    rank: int
    nodes: tuple[tuple[int, ...], ...]

    @cached_property
    def num_ranks(self) -> int:
        """R, the size of the group."""
        return sum(map(len, self.nodes))

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """For each rank, the number of its node and its index in that node."""
        found = {r: (n, i) for n, node in enumerate(self.nodes) for i, r in enumerate(node)}
        return [found[rank] for rank in range(self.num_ranks)]

    @property
    def own_node(self) -> tuple[int, ...]:
        """The ranks of this rank's node."""
        return self.nodes[self.places[self.rank][0]]


@dataclass(frozen=True, eq=False)
class Plan:
    """The routes of a throughput dispatch, which a handle holds.

    Attributes:
        topology: The ranks and nodes that the plan was made for.
        num_rows: N, the rows of this rank's result, padding included.
        send_index: int32 [T, R], each token's index among those sent to that rank, or -1.
        rank_prefix: int32 [R, R], where [i, j] counts the rows that ranks 0..i send to rank j.
        stamp: int64 [1], the plan id. It is equal on all ranks and different for each dispatch, so
            that ranks can check that they pass the same handle. It is 0 if the dispatch failed.
    """

    topology: Topology
    num_rows: int
    send_index: Tensor
    rank_prefix: Tensor
    stamp: Tensor

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """`send_index`, `rank_prefix` and `stamp`."""
        return self.send_index, self.rank_prefix, self.stamp

    def to(self, device: torch.device) -> "Plan":
        """The same plan with its tensors on `device`: this object if they are there already."""
        return self if self.stamp.device == device else replace(self, **_parts_on(device, self))


class ElasticForm(NamedTuple):
    """The layout and size of what an `ElasticBuffer`'s dispatch returns.

    Attributes:
        num_experts: E.
        topk: K.
        index_type: The type of `topk_idx`, int64 or int32.
        max_tokens: This rank's M.
        is_fixed: Whether the results have room for the most that can arrive, so that the host need
            not wait for counts. It is the opposite of `do_cpu_sync`.
        is_expanded: Whether there is a row for each slot, grouped by expert. Otherwise the layout
            is compact, with a row for each token.
        alignment: Each expert's expanded rows start at a multiple of it.
        heeds_nodes: `allow_hybrid_mode`. If false, all ranks count as one node.
        max_rows: The row budget of a fixed, expanded result, or 0 for none.
    """

    num_experts: int
    topk: int
    index_type: torch.dtype
    max_tokens: int
    is_fixed: bool
    is_expanded: bool
    alignment: int
    heeds_nodes: bool
    max_rows: int = 0

    def fixed_rows(self, num_ranks: int) -> tuple[int, int]:
        """With `is_fixed` and R = `num_ranks`: the number of compact rows, and N."""
        compact, num_local = num_ranks * self.max_tokens, self.num_experts // num_ranks
        expanded = compact * min(self.topk, num_local) + (self.alignment - 1) * num_local
        expanded = self.max_rows or expanded + -expanded % self.alignment
        return compact, expanded if self.is_expanded else compact


@dataclass(frozen=True, eq=False)
class ElasticPlan:
    """The routes of an `ElasticBuffer`'s dispatch. Its own tensors are int32, with -1 for none.

    Attributes:
        compact: The routes of the compact rows, from which any expanded rows are copied.
        form: The layout of the result.
        num_rows: N, the rows of the result in that layout.
        sent_ids: [T, K], this rank's `topk_idx`.
        orders: [2, T, K], the order of summation: each token's ranks, and each token's nodes, by
            their last slot and followed by -1.
        tokens: [compact rows], each row's token on its source rank.
        slots: [compact rows, K], each slot's local expert, or in the expanded layout its row. A row
            from N on is one that the row budget has dropped.
        ends: [L], where each expert's rows end in the expanded layout.
        send_rows: [T, R], each token's first expanded row on each rank, which lets the fast path
            write it in place. None if the layout is compact.
    """

    compact: Plan
    form: ElasticForm
    num_rows: int
    sent_ids: Tensor
    orders: Tensor
    tokens: Tensor
    slots: Tensor
    ends: Tensor
    send_rows: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors of `compact`, then this plan's own up to `ends`."""
        own = self.sent_ids, self.orders, self.tokens, self.slots, self.ends
        return *self.compact.tensors, *own

    def to(self, device: torch.device) -> "ElasticPlan":
        """The same plan with its tensors on `device`: this object if they are there already."""
        return self if self.slots.device == device else replace(self, **_parts_on(device, self))


def _parts_on(device: torch.device, plan: Plan | ElasticPlan) -> dict[str, Any]:
    fields = vars(plan).items()
    return {name: part.to(device) for name, part in fields if isinstance(part, Tensor | Plan)}
