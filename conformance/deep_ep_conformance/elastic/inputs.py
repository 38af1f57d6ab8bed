"""The tensors of `ElasticBuffer` steps, on the CPU. Any process can make any rank's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Case
from ..values import Inputs, ids_by_rank, numbers, rows_to_move


class Extent(NamedTuple):
    """Which rows of a dispatch's result on one rank are specified."""

    num_arriving: int  # The tokens that arrive.
    num_rows: int
    filled: Tensor  # The numbers of the rows that hold a token.
    with_gaps: Tensor  # Those, and the numbers of the gaps between experts.


class CaseInputs:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._ids = {
            index: ids_by_rank(case, index)
            for index, step in enumerate(case.steps)
            if step.operation == ELASTIC_DISPATCH
        }

    def source(self, index: int) -> int:
        return index if index in self._ids else self._case.steps[index].source

    def ids(self, index: int, rank: int) -> Tensor:
        return torch.from_numpy(self._ids[index][rank].astype(self._case.steps[index].index_type))

    def extent(self, index: int, rank: int) -> Extent:
        source, num_ranks = self.source(index), self._case.num_ranks
        step = self._case.steps[source]
        num_local, alignment = step.experts_per_rank, step.expert_alignment
        ids = np.concatenate(self._ids[source])
        is_ours = ids // num_local == rank
        num_arriving, room = int(is_ours.any(1).sum()), num_ranks * step.token_limits[rank]
        if not step.expands:
            rows = torch.arange(num_arriving)
            return Extent(num_arriving, num_arriving if step.syncs else room, rows, rows)
        counts = np.bincount(ids[is_ours] % num_local, minlength=num_local)
        sizes = counts + -counts % alignment
        filled = np.arange(counts.sum()) + np.repeat(
            sizes.cumsum() - sizes - counts.cumsum() + counts, counts
        )
        room = room * min(step.topk, num_local) + (alignment - 1) * num_local
        num_rows = int(sizes.sum()) if step.syncs else room + -room % alignment
        num_rows = step.max_rows or num_rows
        with_gaps = torch.arange(min(sizes.sum(), num_rows))
        return Extent(
            num_arriving, num_rows, torch.from_numpy(filled[filled < num_rows]), with_gaps
        )

    def of(self, index: int, rank: int) -> Inputs:
        step, source = self._case.steps[index], self._case.steps[self.source(index)]
        random, num_tokens = (
            np.random.default_rng([self._case.seed, index, rank]),
            source.num_tokens[rank],
        )
        if step.operation != ELASTIC_COMBINE:
            inputs = rows_to_move(random, step, num_tokens)
            if step.operation == ELASTIC_DISPATCH:
                inputs.topk_idx = self.ids(index, rank)
            if step.has_weights:
                inputs.weights = numbers(random, num_tokens, source.topk, "float32")
            return inputs

        _, num_rows, filled, _ = self.extent(index, rank)

        def padded(width: int, type_name: str) -> Tensor:
            """Padding must never reach a sum."""
            values = numbers(random, len(filled), width, type_name)
            return values.new_full((num_rows, width), torch.nan).index_copy_(0, filled, values)

        inputs = Inputs(padded(step.hidden, step.row_type))
        if step.has_weights:  # Expanded weights are kept as one column.
            inputs.weights = padded(1 if source.expands else source.topk, "float32")
        for _ in range(step.num_biases):
            inputs.biases.append(numbers(random, num_tokens, step.hidden, step.row_type))
        return inputs
