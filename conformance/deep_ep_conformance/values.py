"""Random ids and rows, chosen so that a wrong route, order or rounding shows."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .cases import Case, Step

EARLIER_STATISTICS = 7  # What `cumulative_local_expert_recv_stats` holds before a call.

_SPECIAL_VALUES = (0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -6e-8, 3e38, 65504.0)


@dataclass
class Inputs:
    """The inputs of one step on one rank."""

    x: Tensor
    scales: Tensor | None = None
    weights: Tensor | None = None
    biases: list[Tensor] = field(default_factory=list)
    topk_idx: Tensor | None = None
    kept: Tensor | None = None  # bool [T, R]: false where the caller clears is_token_in_rank.
    num_worst_tokens: int = 0

    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)] + self.biases


def of_all_ranks(given: list[Inputs], name: str) -> list[Tensor] | None:
    """The tensor called `name` of each rank's inputs, or None if the step has no such tensor."""
    tensors = [getattr(inputs, name) for inputs in given]
    return None if tensors[0] is None else tensors


def expert_ids(
    random: np.random.Generator, step: Step, num_tokens: int, num_ranks: int, favourite: np.integer
) -> np.ndarray:
    shape, num_experts = (num_tokens, step.topk), num_ranks * step.experts_per_rank
    ids = random.integers(num_experts, size=shape)
    if step.routing == "one expert":
        ids[:] = favourite
    elif step.routing == "group-limited":
        groups = random.integers(num_ranks, size=(num_tokens, max(num_ranks // 2, 1)))
        owners = np.take_along_axis(groups, random.integers(groups.shape[1], size=shape), 1)
        ids = owners * step.experts_per_rank + ids % step.experts_per_rank
    elif step.routing == "empty slots":
        ids[random.random(shape) < 0.4] = -1
        ids[random.random(num_tokens) < 0.2] = -1
    elif step.routing == "repeated experts":
        ids = np.where(random.random(shape) < 0.5, ids[:, :1], ids)
    if step.has_distinct_ids or step.expands:
        ids[np.tril(ids[:, :, None] == ids[:, None, :], -1).any(2)] = -1
    if step.routes_by == "a map":  # It has no order of its own.
        ids.sort(1)
    return ids


def ids_by_rank(case: Case, index: int) -> list[np.ndarray]:
    step, num_ranks = case.steps[index], case.num_ranks
    random = np.random.default_rng([case.seed, index, num_ranks])
    favourite = random.integers(num_ranks * step.experts_per_rank)
    return [expert_ids(random, step, count, num_ranks, favourite) for count in step.num_tokens]


def any_bits(random: np.random.Generator, rows: int, columns: int, type_name: str) -> Tensor:
    result = torch.empty((rows, columns), dtype=getattr(torch, type_name))
    if result.numel():
        bits = np.frombuffer(bytearray(random.bytes(result.nbytes)), dtype=np.uint8)
        result.view(torch.uint8).copy_(torch.from_numpy(bits).view(rows, -1))
    return result


def rows_to_move(random: np.random.Generator, step: Step, num_tokens: int) -> Inputs:
    inputs = Inputs(any_bits(random, num_tokens, step.hidden, step.row_type))
    if step.form == "broadcast":
        inputs.x.view(torch.uint8)[1:] = inputs.x.view(torch.uint8)[:1]
    if step.scale_type is not None:
        inputs.scales = any_bits(random, num_tokens, step.num_scales, step.scale_type)
    return inputs


def numbers(random: np.random.Generator, rows: int, columns: int, type_name: str) -> Tensor:
    """Magnitudes far enough apart that the order of a sum shows, and columns of denormals."""
    values = random.standard_normal((rows, columns), dtype=np.float32)
    values *= np.exp2(random.integers(-10, 10, size=(rows, 1))).astype(np.float32)
    values[:, 6::7] *= 2.0**-16 if type_name == "float16" else 2.0**-130
    # Large terms that cancel make even a bfloat16 result depend on the order.
    values[:, 2::5] = random.choice([2.0**15, -(2.0**15), 2.0**-10], size=values[:, 2::5].shape)
    spots = random.integers(max(values.size, 1), size=values.size // 50)
    values.reshape(-1)[spots] = random.choice(_SPECIAL_VALUES, size=len(spots))
    return torch.from_numpy(values).to(getattr(torch, type_name))


def rows_to_cast(random: np.random.Generator, rows: int, columns: int, type_name: str) -> Tensor:
    """Each group of 128 channels is of one kind, since a single infinity would hide the rest."""
    shape = (rows, -(-columns // 128), 128)
    each_group = (*shape[:2], 1)
    plain = random.standard_normal(shape)
    # With 448 as its largest value a group is not scaled, so these lie on and between FP8 values.
    ties = random.integers(-32, 33, shape) * np.exp2(random.integers(-12, 4, shape))
    ties[:, :, 0] = 448
    kinds = [
        plain * np.exp2(random.integers(-8, 8, each_group)),
        plain * np.exp2(random.integers(-150, 127, each_group)),
        plain * np.exp2(random.integers(-24, 1, shape)),
        ties * np.exp2(random.integers(-6, 7, each_group)),
        np.where(random.random(shape) < 0.01, random.choice(_SPECIAL_VALUES, shape), plain),
        random.choice(_SPECIAL_VALUES, each_group) * np.ones(shape),
    ]
    values = np.choose(random.integers(len(kinds), size=each_group), kinds)
    values[random.random(rows) < 0.1] = 0
    wide = torch.from_numpy(values).flatten(1)[:, :columns]
    return wide.to(getattr(torch, type_name)).contiguous()
