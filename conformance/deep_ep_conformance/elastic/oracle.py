"""`ElasticBuffer` steps worked out token by token in one process, with no code of the reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case, Step
from ..results import Results, bits_of
from ..values import EARLIER_STATISTICS, Inputs
from .inputs import CaseInputs

Token = tuple[int, int]  # Its rank, and its number there.
Slot = tuple[int, int, int]  # And the slot.


class _Arrivals(NamedTuple):
    """On one rank."""

    tokens: dict[Token, int]  # Each one's compact row.
    slots: dict[Slot, int]  # Each one's expanded row.
    counts: list[int]
    starts: list[int]  # With one more, for the end.


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("elastic"):
        first = inputs.source(index)
        source, given = case.steps[first], [inputs.of(index, rank) for rank in ranks]
        ids = [np.asarray(inputs.of(first, rank).topk_idx).tolist() for rank in ranks]
        arrivals = [_arrivals(source, ids, rank) for rank in ranks]
        for rank in ranks:
            if step.operation == ELASTIC_COMBINE:
                result = _combine(case, source, ids[rank], given, arrivals, rank)
            else:
                result = _received(step, source, ids, given, arrivals[rank], rank)
            if step.operation == ELASTIC_DISPATCH:
                result |= _shown(case, step, arrivals[rank]) | {"topk_idx": given[rank].topk_idx}
            results[rank][index] = result
    return results


def _arrivals(step: Step, ids: list[list[list[int]]], rank: int) -> _Arrivals:
    arrivals = _Arrivals({}, {}, [], [0])
    by_expert: list[list[Slot]] = [[] for _ in range(step.experts_per_rank)]
    for source, tokens in enumerate(ids):
        for token, experts in enumerate(tokens):
            for k, expert in enumerate(experts):
                if expert // step.experts_per_rank == rank:
                    arrivals.tokens.setdefault((source, token), len(arrivals.tokens))
                    by_expert[expert % step.experts_per_rank].append((source, token, k))
    for slots in by_expert:
        for place, slot in enumerate(slots):
            arrivals.slots[slot] = arrivals.starts[-1] + place
        arrivals.counts.append(len(slots))
        arrivals.starts.append(arrivals.starts[-1] + _round_up(len(slots), step.expert_alignment))
    return arrivals


def _received(
    step: Step,
    source: Step,
    ids: list[list[list[int]]],
    given: list[Inputs],
    arrivals: _Arrivals,
    rank: int,
) -> Results:
    num_local, room = source.experts_per_rank, len(given) * source.token_limits[rank]
    origins: list[Token | Slot | None] = list(arrivals.tokens)
    num_rows = len(origins) if source.syncs else room
    if source.expands:
        by_row = {row: slot for slot, row in arrivals.slots.items()}
        origins = [by_row.get(row) for row in range(arrivals.starts[-1])]
        room = room * min(source.topk, num_local) + (source.expert_alignment - 1) * num_local
        num_rows = len(origins) if source.syncs else _round_up(room, source.expert_alignment)
        origins = origins if step.zeroes_gaps else [slot for slot in origins if slot is not None]

    def collect(tensors: Sequence[Tensor | None], by_slot: bool = False) -> Tensor | None:
        if tensors[0] is None:
            return None
        arrays = [bits_of(tensor).numpy() for tensor in tensors if tensor is not None]
        rows = np.zeros((len(origins), *arrays[0].shape[1 + by_slot :]), dtype=arrays[0].dtype)
        for row, origin in enumerate(origins):
            if origin is not None:
                rows[row] = arrays[origin[0]][origin[1 : 2 + by_slot]]
        return torch.from_numpy(rows).view(tensors[0].dtype)

    local_ids = None
    if not source.expands:
        local_ids = torch.full((num_rows, source.topk), -1, dtype=getattr(torch, source.index_type))
        for origin, token, k in arrivals.slots:
            local_ids[arrivals.tokens[origin, token], k] = ids[origin][token][k] % num_local
    rows, scales = collect([one.x for one in given]), collect([one.scales for one in given])
    weights = collect([one.weights for one in given], by_slot=source.expands)
    has_strides = step.has_column_major_scales and scales is not None and num_rows * step.num_scales
    return {
        "num_rows": [None if t is None else num_rows for t in (rows, scales, local_ids, weights)],
        "recv_x": rows,
        "recv_scales": scales,
        "the scales' strides": (1, _round_up(num_rows, 4)) if has_strides else None,
        "recv_topk_idx": local_ids,
        "recv_topk_weights": weights,
    }


def _shown(case: Case, step: Step, arrivals: _Arrivals) -> Results:
    nodes = case.nodes if step.is_hybrid else [range(case.num_ranks)]
    index_of = {rank: index for node in nodes for index, rank in enumerate(node)}
    rank_sums = [
        sum(index_of[source] <= last for source, _ in arrivals.tokens)
        for last in range(max(map(len, nodes)))
    ]
    counts, starts = _ints(arrivals.counts), _ints(arrivals.starts)
    rows = [
        [arrivals.slots.get((source, token, k), -1) for k in range(step.topk)]
        for source, token in arrivals.tokens
    ]
    return {
        "num_unaligned_recv_tokens_per_expert": counts,
        "psum_num_recv_tokens_per_scaleup_rank": _ints(rank_sums),
        "psum_num_recv_tokens_per_expert": starts[:-1] + counts if step.expands else starts[1:],
        "num_recv_tokens_per_expert_list": starts.diff().tolist() if step.syncs else [],
        "statistics": counts + EARLIER_STATISTICS if step.has_statistics else None,
        "recv_src_metadata[:, 0]": _ints(
            [source * max(step.token_limits) + token for source, token in arrivals.tokens]
        ),
        "recv_src_metadata[:, 2:]": _ints(rows).view(-1, step.topk) if step.expands else None,
    }


def _combine(
    case: Case,
    source: Step,
    ids: list[list[int]],
    given: list[Inputs],
    arrivals: list[_Arrivals],
    rank: int,
) -> Results:
    sums_nodes = source.is_hybrid and source.rounds_partial_sums and len(case.nodes) > 1

    def add_up(
        row_of: Callable[[int, int, int], np.ndarray],
        like: Tensor,
        biases: list[Tensor],
        width: int,
    ) -> Tensor:
        def total(terms: Sequence[np.ndarray]) -> np.ndarray:
            exact = sum(terms, np.zeros(width, dtype=np.float32))
            return torch.from_numpy(exact).to(like.dtype).float().numpy()

        sums = like.new_empty(len(ids), width)
        for token, experts in enumerate(ids):
            terms = []  # Each has the rank that holds it.
            for k, expert in enumerate(experts):
                if expert != -1:
                    holder = expert // source.experts_per_rank
                    row = arrivals[holder].tokens[rank, token]
                    row = arrivals[holder].slots[rank, token, k] if source.expands else row
                    terms.append((holder, row_of(holder, row, k)))
            if not source.expands:
                terms = [(holder, rows[0]) for holder, rows in _by_last(terms)]
            elif source.rounds_partial_sums:
                terms = [(holder, total(rows)) for holder, rows in _by_last(terms)]
            if sums_nodes:
                by_node = _by_last([(case.node_of_rank[holder], row) for holder, row in terms])
                terms = [(node, total(rows)) for node, rows in by_node]
            first = [bias[token].float().numpy() for bias in biases]
            sums[token] = torch.from_numpy(total([*first, *(row for _, row in terms)]))
        return sums

    arrays, weights = [one.x.float().numpy() for one in given], given[rank].weights

    def weights_of(holder: int, row: int, k: int) -> np.ndarray:
        values = np.asarray(given[holder].weights)[row]
        return np.where(np.arange(source.topk) == k, values, 0) if source.expands else values

    x, biases = given[rank].x, given[rank].biases
    with np.errstate(all="ignore"):
        return {
            "combined_x": add_up(lambda holder, row, _: arrays[holder][row], x, biases, x.shape[1]),
            "combined_topk_weights": (
                None if weights is None else add_up(weights_of, weights, [], source.topk)
            ),
        }


def _by_last(terms: list[tuple[int, np.ndarray]]) -> list[tuple[int, list[np.ndarray]]]:
    """Grouped by key. The groups stand in the order of their last terms."""
    groups: dict[int, list[np.ndarray]] = {}
    for key, row in terms:
        groups[key] = [*groups.pop(key, []), row]
    return list(groups.items())


def _ints(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
