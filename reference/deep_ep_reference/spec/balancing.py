"""Spare experts: the `lb_` calls of `EPBuffer`, and the plan of `ExpertParallel`.

Each rank has B *spare slots*, and a slot can hold a copy of any expert of its node.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .rows import Nodes, as_float32, final_sums


class Loans(NamedTuple):
    """A plan. A rank's *groups* are its own experts, and then its spare slots."""

    mapping: list[list[int]]  # [R][B]: the expert in each slot, or -1.
    groups: list[list[list[tuple[int, int]]]]  # By rank and group: each row's source and token.


def prefetch(slots: Sequence[Tensor], weights: Sequence[Tensor], mapping: Tensor) -> list[Tensor]:
    """Each slot that names an expert gets its bytes. The others keep theirs.

    Args:
        slots: uint8 [B, bytes] of each rank of one node.
        weights: uint8 [L, bytes] of each.
        mapping: [ranks, B]: experts, counted within the node, or -1.

    >>> slots, weights = torch.zeros(2, 1, 1).byte(), torch.tensor([[[5]], [[6]]]).byte()
    >>> [one.tolist() for one in prefetch(slots, weights, torch.tensor([[1], [-1]]))]
    [[[6]], [[0]]]
    """
    experts, results = torch.cat(list(weights)), [one.clone() for one in slots]
    for rank, row in enumerate(mapping.tolist()):
        for slot, expert in enumerate(row):
            if expert >= 0:
                results[rank][slot] = experts[expert]
    return results


def reduce(slots: Sequence[Tensor], grads: Sequence[Tensor], mapping: Tensor) -> list[Tensor]:
    """A lent expert's gradient becomes the sum of itself and its slots, by rank and then by slot.

    Other experts keep their bits.

    Args:
        slots: [B, width] of each rank of one node.
        grads: [L, width] of each.
        mapping: As for `prefetch`.

    >>> slots, grads = torch.tensor([[[1.0]], [[-2.0**24]]]), torch.full((2, 1, 1), 2.0**24)
    >>> [one.tolist() for one in reduce(slots, grads, torch.tensor([[0], [0]]))]
    [[[0.0]], [[16777216.0]]]
    """
    experts = torch.cat(list(grads))
    for expert, own in enumerate(experts):
        lent = [slots[rank][slot] for rank, slot in (mapping == expert).nonzero().tolist()]
        if lent:
            own[:] = final_sums([map(as_float32, [own, *lent])], len(own), own.dtype)[0]
    return list(experts.split(len(grads[0])))


def lend(
    topk_idx: Sequence[Tensor], num_experts: int, num_spares: int, nodes: Nodes | None = None
) -> Loans:
    """The layer's plan. Experts are split as by `torch.chunk`, and a rank's *load* is its rows.

    In each node, with its mean load rounded up, and as long as some rank is more than a 32nd above
    that: the busiest rank lends its largest expert to the idlest one that is below the mean and has
    a free slot. As many rows move as leave neither on the other side of the mean. Ties go to the
    lowest number. Of an expert's rows the owner keeps the first, and its slots take the others by
    rank and then by slot.

    >>> loans = lend([torch.tensor([[0], [0], [0]]), torch.tensor([[0]])], 2, 1)
    >>> loans.mapping, loans.groups
    ([[-1], [0]], [[[(0, 0), (0, 1)], []], [[], [(0, 2), (1, 0)]]])
    """
    ranks, per_rank = range(len(topk_idx)), -(-num_experts // len(topk_idx))
    owned = [range(num_experts)[rank * per_rank : (rank + 1) * per_rank] for rank in ranks]
    rows: list[list[tuple[int, int]]] = [[] for _ in range(num_experts)]
    for source, ids in enumerate(topk_idx):
        for token, experts in enumerate(ids.tolist()):
            for expert in experts:
                if expert >= 0:
                    rows[expert].append((source, token))

    kept = [len(one) for one in rows]
    borrowed: list[list[tuple[int, int]]] = [[] for _ in ranks]  # Each slot's expert and rows.

    def load(rank: int) -> int:
        return sum(kept[expert] for expert in owned[rank]) + sum(n for _, n in borrowed[rank])

    for node in nodes or [ranks]:
        mean = -(-sum(map(load, node)) // len(node))
        while load(busy := max(node, key=load)) > mean + mean // 32:
            free = [rank for rank in node if len(borrowed[rank]) < num_spares and load(rank) < mean]
            if not free:
                break
            idle, hot = min(free, key=load), max(owned[busy], key=kept.__getitem__)
            moved = min(kept[hot], load(busy) - mean, mean - load(idle))
            kept[hot] -= moved
            borrowed[idle].append((hot, moved))

    def take(expert: int, count: int) -> list[tuple[int, int]]:
        taken, rows[expert] = rows[expert][:count], rows[expert][count:]
        return taken

    groups = [[take(expert, kept[expert]) for expert in owned[rank]] for rank in ranks]
    for rank in ranks:
        borrowed[rank] += [(-1, 0)] * (num_spares - len(borrowed[rank]))
        groups[rank] += [take(expert, count) for expert, count in borrowed[rank]]
    return Loans([[expert for expert, _ in slots] for slots in borrowed], groups)
