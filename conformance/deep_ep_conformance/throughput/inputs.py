"""The tensors of throughput steps, on the CPU. Any process can make any rank's."""

from dataclasses import dataclass

import numpy as np
import torch

from ..cases import Case, Step
from ..values import Inputs, expert_ids, numbers, rows_to_move


@dataclass
class _Routes:
    topk_idx: list[np.ndarray]
    kept: list[np.ndarray]
    num_arriving: list[int]
    num_worst_tokens: int


class CaseInputs:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._routes = {
            index: self._route(index, step)
            for index, step in enumerate(case.steps)
            if step.operation == "dispatch"
        }

    def num_arriving(self, index: int, rank: int) -> int:
        """The rows before the padding, in the result of a dispatch or the input of a combine."""
        return self._routes[self._source(index)].num_arriving[rank]

    def of(self, index: int, rank: int) -> Inputs:
        step, source = self._case.steps[index], self._source(index)
        routes, num_tokens = self._routes[source], self._case.steps[source].num_tokens[rank]
        random = np.random.default_rng([self._case.seed, index, rank])
        if step.operation == "combine":
            return _combine_inputs(random, step, num_tokens, routes, rank)
        inputs = rows_to_move(random, step, num_tokens)
        if step.operation == "dispatch":
            inputs.topk_idx = torch.from_numpy(routes.topk_idx[rank].astype(step.index_type))
            inputs.kept = torch.from_numpy(routes.kept[rank])
            inputs.num_worst_tokens = routes.num_worst_tokens
            if step.has_weights:
                inputs.weights = numbers(random, num_tokens, step.topk, "float32")
        return inputs

    def _source(self, index: int) -> int:
        return index if index in self._routes else self._case.steps[index].source

    def _route(self, index: int, step: Step) -> _Routes:
        num_ranks = self._case.num_ranks
        random = np.random.default_rng([self._case.seed, index, num_ranks])
        favourite = random.integers(num_ranks * step.experts_per_rank)
        routes = _Routes([], [], [], 0)
        arriving = np.zeros(num_ranks, dtype=int)
        for num_tokens in step.num_tokens:
            ids = expert_ids(random, step, num_tokens, num_ranks, favourite)
            kept = random.random((num_tokens, num_ranks)) >= (0.3 if step.drops_tokens else 0)
            owners = ids[:, :, None] // step.experts_per_rank
            arriving += ((owners == np.arange(num_ranks)).any(1) & kept).sum(0)
            routes.topk_idx.append(ids)
            routes.kept.append(kept)
        routes.num_arriving = arriving.tolist()
        if step.spare_rows is not None:
            routes.num_worst_tokens = max(*routes.num_arriving, 1) + step.spare_rows
        return routes


def _combine_inputs(
    random: np.random.Generator, step: Step, num_tokens: int, routes: _Routes, rank: int
) -> Inputs:
    num_rows = routes.num_worst_tokens or routes.num_arriving[rank]
    inputs = Inputs(numbers(random, num_rows, step.hidden, step.row_type))
    if step.has_weights:
        inputs.weights = numbers(random, num_rows, step.topk, "float32")
    for tensor in (inputs.x, inputs.weights):
        if tensor is not None:
            tensor[routes.num_arriving[rank] :] = torch.nan  # Padding must never reach a sum.
    for _ in range(step.num_biases):
        bias = numbers(random, num_tokens, step.hidden, step.row_type)
        inputs.biases.append(bias[:1].expand_as(bias).clone() if step.form == "broadcast" else bias)
    return inputs
