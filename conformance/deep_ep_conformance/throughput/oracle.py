"""Throughput steps worked out token by token in one process, with no code of the reference."""

import numpy as np
import torch
from torch import Tensor

from ..cases import Case, Step
from ..results import Results, bits_of
from ..values import Inputs
from .inputs import CaseInputs

Arrivals = list[list[tuple[int, int]]]  # For each rank, the (source rank, token) of each row.


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    arrivals: dict[int, Arrivals] = {}
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("throughput"):
        given = [inputs.of(index, rank) for rank in ranks]
        if step.operation == "dispatch":
            layouts = [_layout(case, step, given[rank]) for rank in ranks]
            arrivals[index] = _arrivals(layouts, given)
        for rank in ranks:
            if step.operation == "dispatch":
                result = layouts[rank] | _dispatch(
                    step, given, layouts, arrivals[index][rank], rank
                )
            elif step.operation == "cached dispatch":
                worst = inputs.of(step.source, rank).num_worst_tokens
                result = _rows(given, arrivals[step.source][rank], worst)
            else:
                num_tokens = case.steps[step.source].num_tokens[rank]
                result = _combine(case, given, arrivals[step.source], rank, num_tokens)
            results[rank][index] = result
    return results


def _layout(case: Case, step: Step, given: Inputs) -> Results:
    assert given.topk_idx is not None
    per_expert = [0] * (case.num_ranks * step.experts_per_rank)
    marks = np.zeros((len(given.x), case.num_ranks), dtype=bool)
    for token, slots in enumerate(given.topk_idx.tolist()):
        for expert in slots:
            if expert != -1:
                per_expert[expert] += 1
                marks[token, expert // step.experts_per_rank] = True
    per_node = [sum(any(row[rank] for rank in node) for row in marks) for node in case.nodes]
    return {
        "num_tokens_per_rank": torch.tensor(marks.sum(0), dtype=torch.int32),
        "num_tokens_per_rdma_rank": (
            torch.tensor(per_node, dtype=torch.int32) if len(per_node) > 1 else None
        ),
        "num_tokens_per_expert": torch.tensor(per_expert, dtype=torch.int32),
        "is_token_in_rank": torch.from_numpy(marks),
    }


def _arrivals(layouts: list[Results], given: list[Inputs]) -> Arrivals:
    arrivals: Arrivals = [[] for _ in layouts]
    for source, layout in enumerate(layouts):
        for token, marks in enumerate((layout["is_token_in_rank"] & given[source].kept).tolist()):
            for rank, is_marked in enumerate(marks):
                if is_marked:
                    arrivals[rank].append((source, token))
    return arrivals


def _rows(given: list[Inputs], arrivals: list[tuple[int, int]], num_worst_tokens: int) -> Results:
    def collect(tensors: list[Tensor]) -> Tensor:
        arrays = [bits_of(tensor).numpy() for tensor in tensors]
        rows = np.zeros((len(arrivals), arrays[0].shape[1]), dtype=arrays[0].dtype)
        for row, (source, token) in enumerate(arrivals):
            rows[row] = arrays[source][token]
        return torch.from_numpy(rows).view(tensors[0].dtype)

    scales = [inputs.scales for inputs in given if inputs.scales is not None]
    return {
        "num_rows": num_worst_tokens or len(arrivals),
        "recv_x": collect([inputs.x for inputs in given]),
        "recv_scales": collect(scales) if scales else None,
    }


def _dispatch(
    step: Step,
    given: list[Inputs],
    layouts: list[Results],
    arrivals: list[tuple[int, int]],
    rank: int,
) -> Results:
    results = _rows(given, arrivals, given[rank].num_worst_tokens)
    all_ids = [np.asarray(inputs.topk_idx) for inputs in given]
    all_weights = [np.asarray(inputs.weights) for inputs in given]
    ids = np.full((results["num_rows"], step.topk), -1, dtype=step.index_type)
    weights = np.zeros(ids.shape, dtype=np.float32)
    for row, (source, token) in enumerate(arrivals):
        for slot, expert in enumerate(all_ids[source][token].tolist()):
            is_here = expert != -1 and expert // step.experts_per_rank == rank
            if is_here:
                ids[row, slot] = expert % step.experts_per_rank
            if step.has_weights and (is_here or not step.has_ids):
                weights[row, slot] = all_weights[source][token, slot]

    told = [layout["num_tokens_per_expert"].tolist() for layout in layouts]
    counts = []
    for expert in range(rank * step.experts_per_rank, (rank + 1) * step.experts_per_rank):
        count = sum(per_expert[expert] for per_expert in told)
        counts.append(-(-count // step.expert_alignment) * step.expert_alignment)
    column = [sum(source <= last for source, _ in arrivals) for last in range(len(given))]
    return results | {
        "recv_topk_idx": torch.from_numpy(ids) if step.has_ids else None,
        "recv_topk_weights": torch.from_numpy(weights) if step.has_weights else None,
        "num_recv_tokens_per_expert_list": counts if step.spare_rows is None else [],
        "rank_prefix": torch.tensor(column, dtype=torch.int32),
    }


def _combine(
    case: Case, given: list[Inputs], arrivals: Arrivals, rank: int, num_tokens: int
) -> Results:
    row_of = [{origin: row for row, origin in enumerate(rows)} for rows in arrivals]

    def add_up(tensors: list[Tensor], biases: list[Tensor]) -> Tensor:
        dtype, width = tensors[0].dtype, tensors[0].shape[1]
        arrays = [tensor.float().numpy() for tensor in tensors]
        totals = np.zeros((num_tokens, width), dtype=np.float32)
        for token, total in enumerate(totals):
            for bias in biases:
                total += bias[token].float().numpy()
            for node in case.nodes:
                subtotal = total if len(case.nodes) == 1 else np.zeros(width, dtype=np.float32)
                for holder in node:
                    if (rank, token) in row_of[holder]:
                        subtotal += arrays[holder][row_of[holder][rank, token]]
                if subtotal is not total:
                    total += torch.from_numpy(subtotal).to(dtype).float().numpy()
        return torch.from_numpy(totals).to(dtype)

    weights = [inputs.weights for inputs in given if inputs.weights is not None]
    with np.errstate(all="ignore"):
        return {
            "combined_x": add_up([inputs.x for inputs in given], given[rank].biases),
            "combined_topk_weights": add_up(weights, []) if weights else None,
        }
