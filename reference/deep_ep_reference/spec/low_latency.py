"""`Buffer` in low-latency mode. Results have a fixed shape, with room for R * M rows an expert.

A *masked* rank is one that the others have given up on. It is not sent to, its tokens do not
arrive, and its experts add nothing. Its own inputs must have the usual shapes here but do not
matter, and its own results are unspecified.

The package's docstring defines the sizes. Arguments of type `Sequence` have one entry a rank.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import fp4, fp8
from .rows import as_float32, copy_rows, final_sums


class Dispatched(NamedTuple):
    """What a dispatch returns on one rank. Each expert's rows are at the front of its R * M."""

    recv_x: Tensor  # [L, R * M, H], of the type of `x` or FP8.
    # With FP8, [L, R * M, S] as `fp8.cast` gives them: a transposed view of [L, S, R * M].
    recv_scales: Tensor | None
    recv_count: Tensor  # int32 [L]: each expert's rows. Dispatch adds them to the statistics.
    source_tokens: Tensor  # int32 [L, R * M]: each row's token on its source. It is `handle[0]`.
    ranges: Tensor  # int64 [L, R]: first row << 32 | count, by source rank. It is `handle[1]`.


def dispatch(
    x: Sequence[Tensor],
    topk_idx: Sequence[Tensor],
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    *,
    use_fp8: bool = True,
    round_scale: bool = False,
    use_ue8m0: bool = False,
    masked: Collection[int] = (),
) -> list[Dispatched]:
    """`Buffer.low_latency_dispatch`: each expert gets one row for each token that names it.

    Args:
        x: BF16, FP16 or FP32 [T, H].
        topk_idx: int64 or int32 [T, K]. A token that names an expert twice gives it one row.
        num_max_dispatch_tokens_per_rank: M, which is at least every T.
        num_experts: E.
        use_fp8: Whether the rows are cast by `fp8.cast`, or arrive as they are.
        round_scale, use_ue8m0: The options of that cast.
        masked: The masked ranks.

    With one expert a rank and M = 2, expert 0 gets a token of each rank, or with rank 1 masked
    only its own:

    >>> x = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0]])]
    >>> ids = [torch.tensor([[1, -1], [0, 0]]), torch.tensor([[0, 1]])]
    >>> got = dispatch(x, ids, 2, 2, use_fp8=False)[0]
    >>> got.recv_x.tolist(), got.recv_count.tolist()
    ([[[2.0], [3.0], [0.0], [0.0]]], [2])
    >>> got.source_tokens[0, :2].tolist(), [divmod(word, 2**32) for word in got.ranges[0].tolist()]
    ([1, 0], [(0, 1), (1, 1)])
    >>> dispatch(x, ids, 2, 2, use_fp8=False, masked={1})[0].recv_count.tolist()
    [1]
    """
    num_ranks, num_local = len(x), num_experts // len(x)
    capacity = num_ranks * num_max_dispatch_tokens_per_rank
    token_numbers = [torch.arange(len(rows), dtype=torch.int32) for rows in x]
    scales = None
    if use_fp8:  # Tokens are cast independently, so one call serves all ranks.
        cast = fp8.cast(torch.cat(list(x)), round_scale=round_scale, use_ue8m0=use_ue8m0)
        x, scales = [part.split([len(rows) for rows in x]) for part in cast]

    routes, results = _routes(topk_idx, num_experts, masked), []
    for rank in range(num_ranks):
        row_of: dict[tuple[int, ...], int] = {}
        counts = np.zeros((num_local, num_ranks), dtype=np.int64)
        for local_id in range(num_local):
            for (source, token), row in routes[rank * num_local + local_id].items():
                row_of[source, token, local_id] = local_id * capacity + row
                counts[local_id, source] += 1
        recv_x, source_tokens, *recv_scales = [
            copy_rows(field, row_of, num_local * capacity).unflatten(0, (num_local, capacity))
            for field in (x, token_numbers, scales)
            if field is not None
        ]
        first_rows = counts.cumsum(1) - counts
        results.append(
            Dispatched(
                recv_x=recv_x,
                recv_scales=recv_scales[0].mT.contiguous().mT if use_fp8 else None,
                recv_count=torch.from_numpy(counts.sum(1)).int(),
                source_tokens=source_tokens,
                ranges=torch.from_numpy(first_rows << 32 | counts),
            )
        )
    return results


def dispatch_fp4(
    x: Sequence[Tensor],
    x_scales: Sequence[Tensor],
    topk_idx: Sequence[Tensor],
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    *,
    per_token_scale: Sequence[Tensor] | None = None,
    swizzle_scales: bool = False,
    masked: Collection[int] = (),
) -> list[tuple[Dispatched, Tensor | None]]:
    """`Buffer.low_latency_dispatch_fp4`: `dispatch` of rows that are cast, with their scales.

    With `use_nvfp4`, `Buffer.low_latency_dispatch` returns what this does for the results of
    `fp4.cast` and with `swizzle_scales`, but with `recv_x.permute(1, 2, 0)`.

    Args:
        x: uint8 [T, H / 2].
        x_scales: [T, ceil(H / 16)], of a one-byte type.
        topk_idx, num_max_dispatch_tokens_per_rank, num_experts, masked: As in `dispatch`.
        per_token_scale: float32 [T], or None.
        swizzle_scales: Whether `recv_scales` is laid out by `fp4.swizzle`, or is [L, R * M, G].

    Returns:
        For each rank, the results of `dispatch`, and each row's `per_token_scale` as [L, R * M].
    """

    def move(rows: Sequence[Tensor]) -> list[Dispatched]:
        sizes = num_max_dispatch_tokens_per_rank, num_experts
        return dispatch(rows, topk_idx, *sizes, use_fp8=False, masked=masked)

    scales = [fp4.swizzle(one.recv_x) if swizzle_scales else one.recv_x for one in move(x_scales)]
    of_rows = [one.recv_x for one in move(per_token_scale)] if per_token_scale else [None] * len(x)
    return [
        (one._replace(recv_scales=scales[rank]), of_rows[rank]) for rank, one in enumerate(move(x))
    ]


def combine(
    x: Sequence[Tensor],
    topk_idx: Sequence[Tensor],
    topk_weights: Sequence[Tensor],
    dispatched_topk_idx: Sequence[Tensor],
    *,
    masked_at_dispatch: Collection[int] = (),
    masked: Collection[int] = (),
) -> list[Tensor]:
    """`Buffer.low_latency_combine`: the weighted sum of each token's rows, in slot order.

    Each slot's term is its weight times the row that its expert holds for the token. The product
    is rounded to float32 before it is added, so there is no fused multiply-add. There are no
    partial sums on ranks or nodes.

    Args:
        x: BF16, FP16 or FP32 [L, R * M, H], with its rows where the dispatch put them.
        topk_idx: int64 or int32 [T, K]: the dispatched ids, or -1 in slots that are to add
            nothing. An expert that is named twice adds its one row twice.
        topk_weights: float32 [T, K]. The weight of a slot that adds nothing is not read.
        dispatched_topk_idx: [T, K], as in the dispatch.
        masked_at_dispatch: The ranks that were masked in the dispatch.
        masked: The ranks that are masked now. The experts of either set add nothing, and the
            other weights are not scaled up for that.

    Returns:
        [T, H] for each rank, of the type of `x`.

    A token of rank 0 gets 10 from expert 0, and 100 from expert 1 on rank 1:

    >>> ids = [torch.tensor([[0, 1]]), torch.tensor([[-1, -1]])]
    >>> weights = [torch.tensor([[0.5, 0.25]])] * 2
    >>> x = [torch.tensor([[[10.0], [0.0]]]), torch.tensor([[[100.0], [0.0]]])]
    >>> combine(x, ids, weights, ids)[0].item(), combine(x, ids, weights, ids, masked={1})[0].item()
    (30.0, 5.0)
    """
    num_local, _, hidden = x[0].shape
    routes = _routes(dispatched_topk_idx, len(x) * num_local, masked_at_dispatch)
    values, results = [as_float32(tensor) for tensor in x], []
    for rank, ids in enumerate(topk_idx):
        weights = as_float32(topk_weights[rank])
        terms: list[list[np.ndarray]] = [[] for _ in range(len(ids))]
        for (token, k), expert in np.ndenumerate(ids.numpy()):
            holder, local_id = divmod(int(expert), num_local)
            if expert != -1 and holder not in masked and (rank, token) in routes[expert]:
                row = values[holder][local_id, routes[expert][rank, token]]
                with np.errstate(all="ignore"):
                    terms[token].append(weights[token, k] * row)
        results.append(final_sums(terms, hidden, x[0].dtype))
    return results


def _routes(
    topk_idx: Sequence[Tensor], num_experts: int, masked: Collection[int]
) -> list[dict[tuple[int, int], int]]:
    """For each expert, the row of each (source rank, source token) that it receives."""
    num_local = num_experts // len(topk_idx)
    routes: list[dict[tuple[int, int], int]] = [{} for _ in range(num_experts)]
    for source, ids in enumerate(topk_idx):
        for token, experts in enumerate(ids.tolist()):
            for expert in experts:
                if expert != -1 and source not in masked and expert // num_local not in masked:
                    routes[expert].setdefault((source, token), len(routes[expert]))
    return routes
