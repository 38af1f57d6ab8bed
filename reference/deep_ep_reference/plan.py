"""The routes of a dispatch as plain tensors, so that either backend can follow them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Topology:
    """This rank's place in its group. Nodes are ordered by their lowest rank."""

    rank: int
    nodes: tuple[tuple[int, ...], ...]

    @cached_property
    def num_ranks(self) -> int:
        return sum(map(len, self.nodes))

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each rank's node, and its index there."""
        found = {r: (n, i) for n, node in enumerate(self.nodes) for i, r in enumerate(node)}
        return [found[rank] for rank in range(self.num_ranks)]


@dataclass(frozen=True, eq=False)
class Plan:
    topology: Topology
    num_rows: int  # Rows of the result, padding included.
    send_index: Tensor  # int32 [T, R]: the token's place among those sent to that rank, or -1.
    rank_prefix: Tensor  # int32 [R, R]: [i, j] counts the rows that ranks 0..i send to rank j.
    stamp: Tensor  # int64 [1]: equal on all ranks, different for each dispatch, 0 if it failed.

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.send_index, self.rank_prefix, self.stamp

    def to(self, device: torch.device) -> "Plan":
        if self.stamp.device == device:
            return self
        send_index, rank_prefix, stamp = (tensor.to(device) for tensor in self.tensors)
        return replace(self, send_index=send_index, rank_prefix=rank_prefix, stamp=stamp)


class SlotForm(NamedTuple):
    """How an `ElasticBuffer` arranges what it receives."""

    num_experts: int
    topk: int
    index_type: torch.dtype
    max_tokens: int  # This rank's M.
    is_fixed: bool  # The results have room for the most that can arrive, so the host need not wait.
    is_expanded: bool  # A row for each slot, by expert. Otherwise *compact*: one for each token.
    alignment: int
    heeds_nodes: bool  # Otherwise all ranks count as one node.

    def fixed_rows(self, num_ranks: int) -> tuple[int, int]:
        """The compact rows, and the rows of the result."""
        compact, num_local = num_ranks * self.max_tokens, self.num_experts // num_ranks
        expanded = compact * min(self.topk, num_local) + (self.alignment - 1) * num_local
        return compact, expanded + -expanded % self.alignment if self.is_expanded else compact


@dataclass(frozen=True, eq=False)
class SlotPlan:
    """The routes of an `ElasticBuffer`'s dispatch. Its tensors are int32, with -1 for none."""

    compact: Plan
    form: SlotForm
    num_rows: int  # Of the result.
    sent_ids: Tensor  # [T, K]
    orders: Tensor  # [2, T, K]: a token's ranks, and its nodes, by their last slot. Then -1.
    tokens: Tensor  # [N]: each compact row's number on its source.
    slots: Tensor  # [N, K]: each received slot's local expert, or if expanded its row.
    ends: Tensor  # [L]: where each expert's rows end, if expanded.

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        own = self.sent_ids, self.orders, self.tokens, self.slots, self.ends
        return *self.compact.tensors, *own

    def to(self, device: torch.device) -> "SlotPlan":
        if self.slots.device == device:
            return self
        own = (tensor.to(device) for tensor in self.tensors[3:])
        return SlotPlan(self.compact.to(device), self.form, self.num_rows, *own)
