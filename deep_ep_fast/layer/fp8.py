"""Rows as FP8 on the wire. The scales are powers of two, so casting back rounds nothing more."""

import torch
from torch import Tensor

from deep_ep_reference import Cast
from deep_ep_reference.fp8 import GROUP_CHANNELS, cast_to_fp8


def compress(x: Tensor) -> tuple[Tensor, Tensor]:
    return cast_to_fp8(x, Cast.POWER_OF_TWO)


def restore(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    rows, num_whole = data.to(dtype), data.shape[1] // GROUP_CHANNELS
    edge = num_whole * GROUP_CHANNELS
    rows[:, :edge].unflatten(1, (num_whole, GROUP_CHANNELS)).mul_(scales[:, :num_whole, None])
    if edge < rows.shape[1]:
        rows[:, edge:].mul_(scales[:, num_whole:])
    if dtype == torch.float16:  # Values above 63,488 round up to 65,536, which it cannot hold.
        rows.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return rows
