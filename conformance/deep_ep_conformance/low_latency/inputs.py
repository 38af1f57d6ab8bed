"""The tensors of low-latency steps, on the CPU. Any process can make any rank's."""

import numpy as np
import torch

from ..cases import LOW_LATENCY_DISPATCH, Case, Step
from ..values import Inputs, any_bits, ids_by_rank, numbers, rows_to_cast


class CaseInputs:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._ids = {
            index: ids_by_rank(case, index)
            for index, step in enumerate(case.steps)
            if step.operation == LOW_LATENCY_DISPATCH
        }

    def of(self, index: int, rank: int) -> Inputs:
        step = self._case.steps[index]
        random = np.random.default_rng([self._case.seed, index, rank])
        if index not in self._ids:
            return self._combine_inputs(random, step, rank)
        draw = any_bits if step.cast == "none" else rows_to_cast
        x = draw(random, step.num_tokens[rank], step.hidden, step.row_type)
        if step.form == "broadcast":
            x[1:] = x[:1]
        return Inputs(x, topk_idx=torch.from_numpy(self._ids[index][rank].astype(step.index_type)))

    def _combine_inputs(self, random: np.random.Generator, step: Step, rank: int) -> Inputs:
        source, num_ranks = self._case.steps[step.source], self._case.num_ranks
        num_local, capacity = source.experts_per_rank, num_ranks * source.max_tokens
        ids = np.sort(np.concatenate(self._ids[step.source]), axis=1)
        named = ids[(np.diff(ids, prepend=-1) != 0) & (ids // num_local == rank)]
        counts = np.bincount(named % num_local, minlength=num_local)

        dtype = getattr(torch, step.row_type)
        # Padding must never reach a sum.
        x = torch.full((num_local, capacity, step.hidden), torch.nan, dtype=dtype)
        is_row = torch.from_numpy(np.arange(capacity) < counts[:, None])
        x[is_row] = numbers(random, len(named), step.hidden, step.row_type)

        own = self._ids[step.source][rank].astype(step.index_type)
        if step.clears_slots:
            own[random.random(own.shape) < 0.3] = -1
        # Equal weights in some rows, so that the large terms of `numbers` cancel.
        weights = random.standard_normal(own.shape, dtype=np.float32)
        weights[::2] = weights[::2, :1]
        weights[own == -1] = np.nan
        return Inputs(x, weights=torch.from_numpy(weights), topk_idx=torch.from_numpy(own))
