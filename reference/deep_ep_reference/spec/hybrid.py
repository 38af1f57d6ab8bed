"""`HybridEPBuffer`. It is `ElasticBuffer` with a map of all experts in place of top-k slots.

A token's slots are the experts that its row of the map names, in ascending order. That order
decides only how a combine rounds. A caller who passes ids keeps their order instead.

The package's docstring defines the sizes. Arguments of type `Sequence` have one entry a rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import elastic
from .rows import Nodes, round_up


class Permuted(NamedTuple):
    """What a dispatch with permute returns on one rank."""

    rows: Tensor  # [N, H]. The gaps between experts are zero.
    probs: Tensor | None  # float32 [N]
    scales: Tensor | None  # [N] or [N, S]
    tokens_per_expert: Tensor  # int64 [L], with the gaps. Their sum never passes N.
    overflow_flag: Tensor  # int32 [1]: `handle[-1]`, 1 if the row budget has dropped a row here.


def slots(routing_map: Tensor) -> Tensor:
    """The ids [T, E] that a map [T, E] stands for. Each expert has a slot of its own.

    >>> slots(torch.tensor([[False, True, True]])).tolist()
    [[-1, 1, 2]]
    """
    return torch.where(routing_map, torch.arange(routing_map.shape[1]), -1)


def dispatch_with_permute(
    hidden: Sequence[Tensor],
    routing_map: Sequence[Tensor],
    *,
    probs: Sequence[Tensor] | None = None,
    scaling_factor: Sequence[Tensor] | None = None,
    pad_multiple: int = 1,
    num_permuted_tokens: int | None = None,
) -> list[Permuted]:
    """`HybridEPBuffer.dispatch_with_permute`: an expanded dispatch.

    Args:
        hidden: [T, H] of any type.
        routing_map: bool [T, E].
        probs: float32 [T, E].
        scaling_factor: [T] or [T, S] of any type.
        pad_multiple: Each expert's rows start at a multiple of it.
        num_permuted_tokens: The row budget, at least 1. By default, N fits what arrives.

    Rank 0 holds experts 0 and 1, and has room for three rows:

    >>> hidden = [torch.tensor([[1.0]]), torch.tensor([[2.0]])]
    >>> maps = [torch.tensor([[1, 1, 0, 0]]).bool(), torch.tensor([[0, 1, 0, 1]]).bool()]
    >>> one = dispatch_with_permute(hidden, maps, pad_multiple=2, num_permuted_tokens=3)[0]
    >>> one.rows.tolist(), one.tokens_per_expert.tolist(), one.overflow_flag.item()
    ([[1.0], [0.0], [1.0]], [2, 1], 1)
    """
    ids, num_experts = list(map(slots, routing_map)), routing_map[0].shape[1]
    step, budget, syncs = pad_multiple, num_permuted_tokens, num_permuted_tokens is None
    received = elastic.dispatch(
        hidden,
        ids,
        num_experts,
        scales=scaling_factor,
        topk_weights=probs,
        expert_alignment=step,
        do_cpu_sync=syncs,
        do_expand=True,
        max_rows=budget,
    )
    handles = elastic.handle(
        ids, num_experts, 0, expert_alignment=step, do_expand=True, max_rows=budget
    )
    results = []
    for (rows, scales, _, weights), handle in zip(received, handles, strict=True):
        counts: list[int] = []
        for count in handle.num_unaligned_recv_tokens_per_expert.tolist():
            counts.append(min(round_up(count, step), len(rows) - sum(counts)))
        results.append(Permuted(rows, weights, scales, torch.tensor(counts), handle.overflowed))
    return results


def combine_with_unpermute(
    hidden: Sequence[Tensor],
    routing_map: Sequence[Tensor],
    *,
    probs: Sequence[Tensor] | None = None,
    pad_multiple: int = 1,
    num_permuted_tokens: int | None = None,
    nodes: Nodes | None = None,
) -> list[tuple[Tensor, Tensor | None]]:
    """`HybridEPBuffer.combine_with_unpermute`: the sums [T, H], and the probs as float32 [T, E].

    Args:
        hidden: [N, H] in BF16, FP16 or FP32.
        routing_map, pad_multiple, num_permuted_tokens: Those of the dispatch.
        probs: float32 [N]. Each returns to its token and expert, and all other entries are 0.
        nodes: The ranks of each node.
    """
    sums = elastic.combine(
        hidden,
        list(map(slots, routing_map)),
        routing_map[0].shape[1],
        topk_weights=probs,
        expert_alignment=pad_multiple,
        do_expand=True,
        max_rows=num_permuted_tokens,
        nodes=nodes,
    )
    return [(rows, weights) for rows, weights in sums]


def dispatch(
    hidden: Sequence[Tensor],
    routing_map: Sequence[Tensor],
    probs: Sequence[Tensor],
    nodes: Nodes | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """`HybridEPBuffer.dispatch`: the compact rows [N, H], and their probs for the node's experts.

    Args:
        hidden: [T, H] of any type.
        routing_map: bool [T, E].
        probs: float32 [T, E]. They travel as rows do, whatever the map says of each entry.
        nodes: The ranks of each node.
    """
    ids, num_experts = list(map(slots, routing_map)), routing_map[0].shape[1]
    rows, all_probs = (elastic.dispatch(one, ids, num_experts) for one in (hidden, probs))
    columns = _experts_of_nodes(len(hidden), num_experts, nodes)
    return [(rows[r].recv_x, all_probs[r].recv_x[:, columns[r]]) for r in range(len(hidden))]


def combine(
    hidden: Sequence[Tensor],
    routing_map: Sequence[Tensor],
    probs: Sequence[Tensor],
    nodes: Nodes | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """`HybridEPBuffer.combine`: the sums of the rows [T, H], and those of the probs [T, E].

    Args:
        hidden: [N, H] in BF16, FP16 or FP32.
        routing_map: That of the dispatch.
        probs: float32 [N, the experts of the rank's node].
        nodes: The ranks of each node.
    """
    ids, num_experts = list(map(slots, routing_map)), routing_map[0].shape[1]
    wide = [one.new_zeros(len(one), num_experts) for one in probs]
    for rank, columns in enumerate(_experts_of_nodes(len(hidden), num_experts, nodes)):
        wide[rank][:, columns] = probs[rank]
    rows, sums = (elastic.combine(one, ids, num_experts, nodes=nodes) for one in (hidden, wide))
    return [(a.combined_x, b.combined_x) for a, b in zip(rows, sums, strict=True)]


def _experts_of_nodes(num_ranks: int, num_experts: int, nodes: Nodes | None) -> list[list[int]]:
    """For each rank, the experts of its node."""
    node_of = {rank: node for node in nodes or [range(num_ranks)] for rank in node}
    owners = [expert // (num_experts // num_ranks) for expert in range(num_experts)]
    return [
        [expert for expert, owner in enumerate(owners) if owner in node_of[rank]]
        for rank in range(num_ranks)
    ]
