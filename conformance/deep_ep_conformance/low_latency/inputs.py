"""The tensors of low-latency steps, on the CPU. Any process can make any rank's."""

import numpy as np
import torch

from ..cases import CAST_ALREADY, LOW_LATENCY_DISPATCH, Case, Step
from ..values import Inputs, any_bits, ids_by_rank, numbers, rows_to_cast

_GLOBAL_SCALES = (1.0, 1.0, 2.0**-8, 32.0, 448 * 6 / 4.7, 0.37, -3.0, 1e30)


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
        given = _rows(random, step, step.num_tokens[rank])
        if self._case.is_plain and step.cast in ("power of two", "ue8m0"):
            most = torch.finfo(given.x.dtype).max
            given.x.clamp_(-most, most)  # DeepEP's rounding of a scale takes it to be finite.
        if step.form == "broadcast":
            given.x[1:] = given.x[:1]
        given.topk_idx = torch.from_numpy(self._ids[index][rank].astype(step.index_type))
        return given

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
        if self._case.is_plain:
            # DeepEP fuses each multiply with its add. That changes nothing if the product is exact,
            # as that of any BF16 value and such a weight is.
            weights[:] = np.round(np.clip(weights / 4, -1, 1) * 2**15) / 2**15
        weights[own == -1] = np.nan
        return Inputs(x, weights=torch.from_numpy(weights), topk_idx=torch.from_numpy(own))


def _rows(random: np.random.Generator, step: Step, count: int) -> Inputs:
    """With FP4, the weights are the global scale [1, 1], or the tokens' scales [T, 1]."""
    if step.cast in CAST_ALREADY:
        rows, scales = (any_bits(random, count, -(-step.hidden // n), "uint8") for n in (2, 16))
        return Inputs(
            rows, scales, any_bits(random, count, 1, "float32") if step.has_weights else None
        )
    if step.cast != "nvfp4":
        draw = any_bits if step.cast == "none" else rows_to_cast
        return Inputs(draw(random, count, step.hidden, step.row_type))
    x = rows_to_cast(random, count, step.hidden, step.row_type)
    # With 6 as its largest value and a plain global scale, a group lies on and between FP4 values.
    ties = random.integers(-24, 25, x.shape) / 4
    ties[:, ::16] = 6
    x[::2] = torch.from_numpy(ties[::2] * random.integers(1, 9, (len(ties[::2]), 1))).to(x.dtype)
    return Inputs(x, weights=torch.tensor([[random.choice(_GLOBAL_SCALES)]], dtype=torch.float32))
