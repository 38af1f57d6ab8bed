"""`Buffer` in throughput mode. A token travels once to each rank that has any of its experts.

The package's docstring defines the sizes. Arguments of type `Sequence` have one entry a rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .rows import Combined, Nodes, RowOf, as_float32, copy_rows, final_sums, partial_sum, round_up


class Layout(NamedTuple):
    """Where the tokens of one rank go."""

    num_tokens_per_rank: Tensor  # int32 [R]
    num_tokens_per_rdma_rank: Tensor | None  # int32 [nodes]: tokens per node. None on one node.
    num_tokens_per_expert: Tensor  # int32 [E]: counts slots, so a repeated expert counts twice.
    is_token_in_rank: Tensor  # bool [T, R]


class Rows(NamedTuple):
    """What a dispatch with a handle returns on one rank."""

    recv_x: Tensor  # [N, H]
    recv_scales: Tensor | None  # [N] or [N, S]


class Dispatched(NamedTuple):
    """What a dispatch returns on one rank."""

    recv_x: Tensor  # [N, H]
    recv_scales: Tensor | None  # [N] or [N, S]
    recv_topk_idx: Tensor | None  # [N, K]: local ids; -1 for other ranks' experts and in padding.
    recv_topk_weights: Tensor | None  # float32 [N, K]: 0 where the id is -1, and in padding.
    num_recv_tokens_per_expert_list: list[int]  # [L], aligned. Empty with `num_worst_tokens`.
    rank_prefix: Tensor  # int32 [R]: the rows from ranks 0..i. It is `handle[-4]`.


def layout(
    topk_idx: Tensor, num_experts: int, num_ranks: int, nodes: Nodes | None = None
) -> Layout:
    """`Buffer.get_dispatch_layout`. It is local, so it takes the ids of one rank only.

    Args:
        topk_idx: int64 or int32 [T, K]. An id outside 0..E-1 counts as an empty slot.
        num_experts: E.
        num_ranks: R.
        nodes: The ranks of each node.

    >>> result = layout(torch.tensor([[0, 1], [1, 2], [3, 3]]), 4, 2)
    >>> result.is_token_in_rank.tolist()
    [[True, False], [True, True], [False, True]]
    >>> result.num_tokens_per_rank.tolist(), result.num_tokens_per_expert.tolist()
    ([2, 2], [1, 2, 1, 2])
    """
    per_expert = np.zeros(num_experts, dtype=np.int32)
    in_rank = np.zeros((len(topk_idx), num_ranks), dtype=bool)
    for token, experts in enumerate(topk_idx.tolist()):
        for expert in experts:
            if 0 <= expert < num_experts:
                per_expert[expert] += 1
                in_rank[token, expert // (num_experts // num_ranks)] = True
    per_rank, per_node = torch.tensor(in_rank.sum(0), dtype=torch.int32), None
    if nodes is not None and len(nodes) > 1:
        counts = [in_rank[:, list(node)].any(1).sum() for node in nodes]
        per_node = torch.tensor(counts, dtype=torch.int32)
    return Layout(per_rank, per_node, torch.from_numpy(per_expert), torch.from_numpy(in_rank))


def dispatch(
    x: Sequence[Tensor],
    is_token_in_rank: Sequence[Tensor],
    num_tokens_per_expert: Sequence[Tensor],
    *,
    scales: Sequence[Tensor] | None = None,
    topk_idx: Sequence[Tensor] | None = None,
    topk_weights: Sequence[Tensor] | None = None,
    expert_alignment: int = 1,
    num_worst_tokens: int = 0,
) -> list[Dispatched]:
    """`Buffer.dispatch` without a handle: send each token to the ranks that its row marks.

    Args:
        x: [T, H] of any type.
        is_token_in_rank: bool [T, R]. It alone decides where tokens go, also if it contradicts
            `topk_idx`.
        num_tokens_per_expert: int32 [E]. Its sum over the ranks gives the returned counts, and
            its length gives E. Wrong counts change nothing else.
        scales: [T] or [T, S] of any type. They travel with `x`.
        topk_idx: int64 or int32 [T, K]. The received ids keep the type.
        topk_weights: float32 [T, K]. Without `topk_idx`, all of a token's weights arrive.
        expert_alignment: Each returned count is rounded up to it. No row moves because of it.
        num_worst_tokens: If not 0, it is N, and must be at least the number of rows that arrive.

    Rank 1 gets the second token of rank 0, then its own token. Its experts 2 and 3 have the local
    ids 0 and 1:

    >>> x = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0]])]
    >>> ids = [torch.tensor([[0, 1], [1, 2]]), torch.tensor([[3, 2]])]
    >>> weights = [torch.tensor([[0.5, 0.5], [0.25, 0.75]]), torch.tensor([[0.875, 0.125]])]
    >>> _, _, per_expert, in_rank = zip(*(layout(one, 4, 2) for one in ids))
    >>> got = dispatch(x, in_rank, per_expert, topk_idx=ids, topk_weights=weights)[1]
    >>> got.recv_x.tolist(), got.recv_topk_idx.tolist()
    ([[2.0], [3.0]], [[-1, 0], [1, 0]])
    >>> got.recv_topk_weights.tolist(), got.num_recv_tokens_per_expert_list
    ([[0.0, 0.75], [0.875, 0.125]], [2, 1])
    """
    num_ranks, results = len(x), []
    counts = torch.stack(list(num_tokens_per_expert)).sum(0).view(num_ranks, -1).tolist()
    num_local = len(counts[0])
    for rank, row_of in enumerate(_routes(is_token_in_rank)):
        num_rows = num_worst_tokens or len(row_of)
        ids = None
        weights = None if topk_weights is None else copy_rows(topk_weights, row_of, num_rows)
        if topk_idx is not None:
            ids = copy_rows(topk_idx, row_of, num_rows)
            ids[len(row_of) :] = -1
            is_local = ids // num_local == rank
            ids = torch.where(is_local, ids % num_local, -1)
            weights = None if weights is None else torch.where(is_local, weights, 0)
        aligned = [round_up(count, expert_alignment) for count in counts[rank]]
        prefix = [sum(source <= last for source, _ in row_of) for last in range(num_ranks)]
        results.append(
            Dispatched(
                recv_x=copy_rows(x, row_of, num_rows),
                recv_scales=None if scales is None else copy_rows(scales, row_of, num_rows),
                recv_topk_idx=ids,
                recv_topk_weights=weights,
                num_recv_tokens_per_expert_list=[] if num_worst_tokens else aligned,
                rank_prefix=torch.tensor(prefix, dtype=torch.int32),
            )
        )
    return results


def cached_dispatch(
    x: Sequence[Tensor],
    is_token_in_rank: Sequence[Tensor],
    *,
    scales: Sequence[Tensor] | None = None,
    num_worst_tokens: int = 0,
) -> list[Rows]:
    """`Buffer.dispatch` with a handle: new rows take the routes of an earlier dispatch.

    Args:
        x: [T, H] of any type and width, with the T of that dispatch.
        is_token_in_rank: bool [T, R], as in that dispatch.
        scales: [T] or [T, S] of any type.
        num_worst_tokens: As in that dispatch, so N is the same too.

    >>> in_rank = [torch.tensor([[True, True]]), torch.tensor([[True, False]])]
    >>> x = [torch.tensor([[1.0]]), torch.tensor([[2.0]])]
    >>> [one.recv_x.tolist() for one in cached_dispatch(x, in_rank)]
    [[[1.0], [2.0]], [[1.0]]]
    """
    results = []
    for row_of in _routes(is_token_in_rank):
        num_rows = num_worst_tokens or len(row_of)
        recv_scales = None if scales is None else copy_rows(scales, row_of, num_rows)
        results.append(Rows(copy_rows(x, row_of, num_rows), recv_scales))
    return results


def combine(
    x: Sequence[Tensor],
    is_token_in_rank: Sequence[Tensor],
    *,
    topk_weights: Sequence[Tensor] | None = None,
    biases: Sequence[Sequence[Tensor]] | None = None,
    nodes: Nodes | None = None,
) -> list[Combined]:
    """`Buffer.combine`: each row returns to its token, and a token's rows are summed.

    On one node the terms are the token's biases, then its rows in rank order. On several nodes,
    the rows of each node are first summed in rank order and rounded to the type of `x`. The terms
    are then the biases, and these partial sums in node order.

    Args:
        x: BF16, FP16 or FP32 [N, H], with its rows where the dispatch put them.
        is_token_in_rank: bool [T, R], as in that dispatch.
        topk_weights: float32 [N, K]. They do not multiply the rows. They are summed as the rows
            are, without the biases.
        biases: Up to two [T, H] on each rank, of the type of `x`.
        nodes: The ranks of each node.

    A token of rank 0 gets 256, 1 and 1 from three ranks. BF16 rounds 257 to 256, so the nodes
    show in the result:

    >>> in_rank = [torch.ones(tokens, 3, dtype=torch.bool) for tokens in (1, 0, 0)]
    >>> x = [torch.tensor([[value]], dtype=torch.bfloat16) for value in (256, 1, 1)]
    >>> combine(x, in_rank)[0].combined_x.item()
    258.0
    >>> combine(x, in_rank, nodes=[[0, 1], [2]])[0].combined_x.item()
    256.0
    """
    routes, nodes = _routes(is_token_in_rank), nodes or [range(len(x))]

    def sum_on_each_rank(
        tensors: Sequence[Tensor], biases: Sequence[Sequence[Tensor]] | None
    ) -> list[Tensor]:
        values, dtype, sums = [as_float32(tensor) for tensor in tensors], tensors[0].dtype, []
        for rank, in_rank in enumerate(is_token_in_rank):
            own_biases = [as_float32(bias) for bias in biases[rank]] if biases else []
            terms = [[bias[token] for bias in own_biases] for token in range(len(in_rank))]
            for token, was_sent_to in enumerate(in_rank.tolist()):
                for node in nodes:
                    rows = [values[r][routes[r][rank, token]] for r in node if was_sent_to[r]]
                    terms[token] += [partial_sum(rows, dtype)] if rows and len(nodes) > 1 else rows
            sums.append(final_sums(terms, tensors[0].shape[1], dtype))
        return sums

    weights = [None] * len(x) if topk_weights is None else sum_on_each_rank(topk_weights, None)
    return [Combined(*pair) for pair in zip(sum_on_each_rank(x, biases), weights, strict=True)]


def _routes(is_token_in_rank: Sequence[Tensor]) -> list[RowOf]:
    """For each rank, the row of each (source rank, source token) that it receives."""
    routes: list[dict[tuple[int, ...], int]] = [{} for _ in is_token_in_rank]
    for source, in_rank in enumerate(is_token_in_rank):
        for token, is_sent_to in enumerate(in_rank.tolist()):
            for rank, row_of in enumerate(routes):
                if is_sent_to[rank]:
                    row_of[source, token] = len(row_of)
    return list(routes)
