"""`ElasticBuffer`. It routes by `topk_idx` itself, and delivers in one of two layouts.

`EPBuffer` computes the same. With `defer_epilogue`, the biases are what they are at the wait.

The *compact* layout has one row for each token that has an expert on the rank, as in throughput
mode. The *expanded* layout has one row for each slot, grouped by expert, ready for a grouped GEMM.

The package's docstring defines the sizes. Arguments of type `Sequence` have one entry a rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .rows import Combined, Nodes, RowOf, as_float32, copy_rows, final_sums, partial_sum, round_up

_Term = tuple[int, np.ndarray]  # The rank or node that holds a row, and the row.


class Dispatched(NamedTuple):
    """What a dispatch returns on one rank."""

    recv_x: Tensor  # [N, H]
    recv_scales: Tensor | None  # [N] or [N, S]
    # Compact: [N, K] local ids, with -1 for other ranks' experts and in padding. Expanded: None.
    recv_topk_idx: Tensor | None
    # Compact: float32 [N, K], other ranks' slots included. Expanded: float32 [N], the row's slot.
    recv_topk_weights: Tensor | None


class Handle(NamedTuple):
    """The attributes of one rank's `EPHandle` that follow from the routing. Tensors are int32."""

    # [L]: the slots that name each expert. Dispatch adds them to the caller's statistics.
    num_unaligned_recv_tokens_per_expert: Tensor
    # [ranks of the largest node]: the tokens from ranks whose index in their node is 0..i.
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    # [L]. Compact: the running sum of aligned counts. Expanded: each expert's start plus its count.
    psum_num_recv_tokens_per_expert: Tensor
    # [tokens that arrive, 2 + K]. Column 0 is source rank * the largest M + source token. If
    # expanded, the last K are each slot's row or -1. Other columns are unspecified.
    recv_src_metadata: Tensor
    num_recv_tokens_per_expert_list: list[int]  # [L] aligned counts. Empty without `do_cpu_sync`.
    overflowed: Tensor  # [1]: 1 if `max_rows` has dropped a row on this rank.


class _Routes(NamedTuple):
    """What one rank receives, in both layouts."""

    compact_row: dict[tuple[int, ...], int]  # Of each (source rank, source token).
    expanded_row: dict[tuple[int, ...], int]  # Of each (source rank, source token, slot).
    counts: list[int]  # [L]: the slots of each expert.
    starts: list[int]  # [L + 1]: each expert's first expanded row, and the aligned end.
    has_dropped: bool = False


def dispatch(
    x: Sequence[Tensor],
    topk_idx: Sequence[Tensor],
    num_experts: int,
    *,
    scales: Sequence[Tensor] | None = None,
    topk_weights: Sequence[Tensor] | None = None,
    num_max_tokens_per_rank: int = 0,
    expert_alignment: int = 1,
    do_cpu_sync: bool = True,
    do_expand: bool = False,
    use_tma_aligned_col_major_sf: bool = False,
    max_rows: int | None = None,
) -> list[Dispatched]:
    """`ElasticBuffer.dispatch`. A dispatch with a handle is this call with the same routing again.

    Args:
        x: [T, H] of any type.
        topk_idx: int64 or int32 [T, K]. The received ids keep the type.
        num_experts: E.
        scales: [T] or [T, S] of any type. They travel with `x`.
        topk_weights: float32 [T, K].
        num_max_tokens_per_rank: M. It only matters without `do_cpu_sync`.
        expert_alignment: Each expert's expanded rows start at a multiple of it, and N is one too.
            The gaps are padding, which the API zeroes if asked with `do_zero_padding`.
        do_cpu_sync: If true, N fits what arrives. If false, N is the most that could arrive:
            R * M compact rows, or R * M * min(K, L) + (alignment - 1) * L expanded ones, aligned.
        do_expand: Whether the layout is expanded. A token may then name an expert only once.
        use_tma_aligned_col_major_sf: Gives the scales the strides (1, N rounded up to 4).
        max_rows: The row budget, for an expanded layout without `do_cpu_sync`. N is this. A slot
            whose row would lie past it is dropped: it is not counted, and adds nothing in combine.

    Rank 0 holds experts 0 and 1. Its first token names both, so it has two expanded rows:

    >>> x = [torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0]])]
    >>> ids = [torch.tensor([[0, 1], [1, 2]]), torch.tensor([[3, 1]])]
    >>> compact = dispatch(x, ids, 4)[0]
    >>> compact.recv_x.tolist(), compact.recv_topk_idx.tolist()
    ([[1.0], [2.0], [3.0]], [[0, 1], [1, -1], [-1, 1]])
    >>> dispatch(x, ids, 4, do_expand=True, expert_alignment=2)[0].recv_x.tolist()
    [[1.0], [0.0], [1.0], [2.0], [3.0], [0.0]]
    """
    num_ranks, num_local, topk = len(x), num_experts // len(x), topk_idx[0].shape[1]
    most_rows = num_ranks * num_max_tokens_per_rank
    if do_expand:
        most_rows = most_rows * min(topk, num_local) + (expert_alignment - 1) * num_local
        most_rows = max_rows or round_up(most_rows, expert_alignment)

    results = []
    for rank, routes in enumerate(_routes(topk_idx, num_experts, expert_alignment, max_rows)):
        row_of = routes.expanded_row if do_expand else routes.compact_row
        needed_rows = routes.starts[-1] if do_expand else len(row_of)
        num_rows = needed_rows if do_cpu_sync else most_rows

        ids = None
        if not do_expand:
            ids = copy_rows(topk_idx, row_of, num_rows)
            ids[needed_rows:] = -1
            ids = torch.where(ids // num_local == rank, ids % num_local, -1)

        weights = None
        if topk_weights is not None and do_expand:
            slots: RowOf = {
                (source, token * topk + k): row for (source, token, k), row in row_of.items()
            }
            weights = copy_rows([one.flatten() for one in topk_weights], slots, num_rows)
        elif topk_weights is not None:
            weights = copy_rows(topk_weights, row_of, num_rows)

        recv_scales = None if scales is None else copy_rows(scales, row_of, num_rows)
        if recv_scales is not None and use_tma_aligned_col_major_sf:
            strides = (1, round_up(num_rows, 4))[: recv_scales.dim()]
            column_major = recv_scales.new_empty_strided(recv_scales.shape, strides)
            recv_scales = column_major.copy_(recv_scales)
        results.append(Dispatched(copy_rows(x, row_of, num_rows), recv_scales, ids, weights))
    return results


def handle(
    topk_idx: Sequence[Tensor],
    num_experts: int,
    num_max_tokens_per_rank: int,
    *,
    expert_alignment: int = 1,
    do_cpu_sync: bool = True,
    do_expand: bool = False,
    allow_hybrid_mode: bool = True,
    nodes: Nodes | None = None,
    max_rows: int | None = None,
) -> list[Handle]:
    """What the handle of a dispatch shows on each rank.

    Args:
        topk_idx, num_experts, expert_alignment, do_cpu_sync, do_expand, max_rows: As in `dispatch`.
        num_max_tokens_per_rank: The largest M of any rank. With `do_cpu_sync` they may differ.
        allow_hybrid_mode: If false, all ranks count as one node.
        nodes: The ranks of each node.

    For the expanded example of `dispatch`, where expert 0 has row 0 and expert 1 has rows 2 to 4:

    >>> ids = [torch.tensor([[0, 1], [1, 2]]), torch.tensor([[3, 1]])]
    >>> got = handle(ids, 4, 10, do_expand=True, expert_alignment=2)[0]
    >>> got.num_recv_tokens_per_expert_list, got.psum_num_recv_tokens_per_expert.tolist()
    ([2, 4], [1, 5])
    >>> got.recv_src_metadata[:, 0].tolist(), got.recv_src_metadata[:, 2:].tolist()
    ([0, 1, 10], [[0, 2], [3, -1], [-1, 4]])
    """
    topk = topk_idx[0].shape[1]
    nodes = nodes if nodes and allow_hybrid_mode else [range(len(topk_idx))]
    index_in_node = {rank: index for node in nodes for index, rank in enumerate(node)}
    results = []
    for routes in _routes(topk_idx, num_experts, expert_alignment, max_rows):
        counts, starts = _int32(routes.counts), _int32(routes.starts)
        rank_prefix = [
            sum(index_in_node[source] <= last for source, _ in routes.compact_row)
            for last in range(max(map(len, nodes)))
        ]
        metadata = np.zeros((len(routes.compact_row), 2 + topk), dtype=np.int32)
        for (source, token), row in routes.compact_row.items():
            metadata[row, 0] = source * num_max_tokens_per_rank + token
        if do_expand:
            metadata[:, 2:] = -1
            for (source, token, k), row in routes.expanded_row.items():
                metadata[routes.compact_row[source, token], 2 + k] = row
        results.append(
            Handle(
                num_unaligned_recv_tokens_per_expert=counts,
                psum_num_recv_tokens_per_scaleup_rank=_int32(rank_prefix),
                psum_num_recv_tokens_per_expert=starts[:-1] + counts if do_expand else starts[1:],
                recv_src_metadata=torch.from_numpy(metadata),
                num_recv_tokens_per_expert_list=starts.diff().tolist() if do_cpu_sync else [],
                overflowed=_int32([routes.has_dropped]),
            )
        )
    return results


def combine(
    x: Sequence[Tensor],
    topk_idx: Sequence[Tensor],
    num_experts: int,
    *,
    topk_weights: Sequence[Tensor] | None = None,
    biases: Sequence[Sequence[Tensor]] | None = None,
    expert_alignment: int = 1,
    do_expand: bool = False,
    allow_multiple_reduction: bool = True,
    allow_hybrid_mode: bool = True,
    nodes: Nodes | None = None,
    max_rows: int | None = None,
) -> list[Combined]:
    """`ElasticBuffer.combine`: each row returns to its token, and a token's rows are summed.

    A token's rows go through up to three sums, each rounded to the type of `x`:

    1. On each rank, if the layout is expanded and `allow_multiple_reduction` is true.
    2. In each node of several, if `allow_multiple_reduction` and `allow_hybrid_mode` are true.
    3. On the token's own rank: the biases, then whatever the first two have left.

    Each sum takes its terms in the order of the token's slots, not in rank order. A term that
    stands for several slots, as a compact row or a partial sum may, takes the place of the last.

    Args:
        x: BF16, FP16 or FP32 [N, H], with its rows where the dispatch put them.
        topk_idx, num_experts, expert_alignment, do_expand, max_rows: As in that dispatch.
        topk_weights: float32 [N, K], or [N] if expanded. They do not multiply the rows. Each slot
            gets zero plus its entry on the rank that holds its expert, and an empty slot gets 0.
        biases: Up to two [T, H] on each rank, of the type of `x`.
        allow_multiple_reduction, allow_hybrid_mode: The buffer's options.
        nodes: The ranks of each node.

    A token has the expanded rows 256 and 1 on rank 0, and a 1 on each of ranks 1 and 2. BF16
    rounds 257 to 256 and 259 to 260, so the three orders of summation give three results:

    >>> ids = [torch.tensor([[0, 1, 2, 4]])[:tokens] for tokens in (1, 0, 0)]
    >>> x = [torch.tensor(rows, dtype=torch.bfloat16) for rows in ([[256], [1]], [[1]], [[1]])]
    >>> def result(**options):
    ...     sums = combine(x, ids, 6, do_expand=True, nodes=[[0, 1], [2]], **options)
    ...     return sums[0].combined_x.item()
    >>> result()  # ((256 + 1) + 1) + 1, rounded at each bracket
    256.0
    >>> result(allow_hybrid_mode=False)  # (256 + 1) + 1 + 1
    258.0
    >>> result(allow_multiple_reduction=False)  # 256 + 1 + 1 + 1
    260.0
    """
    routes = _routes(topk_idx, num_experts, expert_alignment, max_rows)
    num_local, hidden, dtype = num_experts // len(x), x[0].shape[1], x[0].dtype
    node_of = {rank: number for number, node in enumerate(nodes or ()) for rank in node}
    sums_nodes = allow_multiple_reduction and allow_hybrid_mode and len(nodes or ()) > 1
    values = [as_float32(tensor) for tensor in x]
    weights = [as_float32(tensor) for tensor in topk_weights or ()]

    results = []
    for rank, ids in enumerate(topk_idx):
        own_biases = [as_float32(bias) for bias in biases[rank]] if biases else []
        all_terms, slot_weights = [], np.zeros(ids.shape, dtype=np.float32)
        for token, experts in enumerate(ids.tolist()):
            terms: list[_Term] = []
            for k, expert in enumerate(experts):
                if expert == -1:
                    continue
                holder = expert // num_local
                if do_expand and (rank, token, k) not in routes[holder].expanded_row:
                    terms.append((holder, np.zeros(hidden, np.float32)))  # It keeps its turn.
                    continue
                if do_expand:
                    row = routes[holder].expanded_row[rank, token, k]
                else:
                    row = routes[holder].compact_row[rank, token]
                terms.append((holder, values[holder][row]))
                if weights:
                    slot_weights[token, k] += weights[holder][row if do_expand else (row, k)]

            if not do_expand:  # A rank has one row for all of its slots.
                terms = [(holder, rows[0]) for holder, rows in _grouped(terms)]
            elif allow_multiple_reduction:
                terms = [(holder, partial_sum(rows, dtype)) for holder, rows in _grouped(terms)]
            if sums_nodes:
                by_node = _grouped([(node_of[holder], row) for holder, row in terms])
                terms = [(node, partial_sum(rows, dtype)) for node, rows in by_node]
            all_terms.append([bias[token] for bias in own_biases] + [row for _, row in terms])
        combined_weights = torch.from_numpy(slot_weights) if weights else None
        results.append(Combined(final_sums(all_terms, hidden, dtype), combined_weights))
    return results


def _routes(
    topk_idx: Sequence[Tensor], num_experts: int, alignment: int, max_rows: int | None
) -> list[_Routes]:
    """For each rank, the rows of the tokens and slots that it receives."""
    num_local = num_experts // len(topk_idx)
    routes = [_Routes({}, {}, [], [0]) for _ in topk_idx]
    slots_of_expert: list[list[tuple[int, int, int]]] = [[] for _ in range(num_experts)]
    for source, ids in enumerate(topk_idx):
        for token, experts in enumerate(ids.tolist()):
            for k, expert in enumerate(experts):
                if expert != -1:
                    compact_row = routes[expert // num_local].compact_row
                    compact_row.setdefault((source, token), len(compact_row))
                    slots_of_expert[expert].append((source, token, k))
    for expert, slots in enumerate(slots_of_expert):
        owner = routes[expert // num_local]
        start, end = owner.starts[-1], owner.starts[-1] + round_up(len(slots), alignment)
        kept = slots if max_rows is None else slots[: max_rows - start]
        for row, slot in enumerate(kept, start):
            owner.expanded_row[slot] = row
        owner.counts.append(len(kept))
        owner.starts.append(min(end, max_rows or end))
        if len(kept) < len(slots):
            routes[expert // num_local] = owner._replace(has_dropped=True)
    return routes


def _grouped(terms: list[_Term]) -> list[tuple[int, list[np.ndarray]]]:
    """Group rows by who holds them. Each group takes the place of its last row.

    >>> _grouped([(0, "a"), (1, "b"), (0, "c")])
    [(1, ['b']), (0, ['a', 'c'])]
    """
    groups: dict[int, list[np.ndarray]] = {}
    for holder, row in terms:
        groups[holder] = [*groups.pop(holder, []), row]
    return list(groups.items())


def _int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
