"""NVFP4: four bits a channel, with an FP8 scale for each 16 channels and one global scale."""

import numpy as np
import torch
from torch import Tensor

from . import fp8
from .rows import as_float32, round_up

_GROUP_CHANNELS = 16

# A code (e2m1) is a sign bit and the index of one of these. There is no NaN and no infinity.
_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def cast(x: Tensor, global_scale: float) -> tuple[Tensor, Tensor]:
    """Quantize rows, so that `data * scale / global_scale` is close to `x`.

    Each 16 channels of a token form a group, and the last is filled up with zeros. In float32, from
    left to right, with g as the global scale:

        scale = g * max(|x|) / 6, rounded to FP8 as in `fp8.cast`: it saturates at 448
        data  = x * g / scale, rounded to the nearest FP4 value, ties to even: it saturates at 6

    A negative value keeps its sign if it rounds to zero. A NaN anywhere in a group makes its scale
    NaN (0x7F), so that it reaches the GEMM's result. If a scale is NaN or rounds to zero, all
    bits of its group's data are 0.

    Args:
        x: BF16, FP16 or FP32 [T, H].
        global_scale: A finite float32 value, usually 448 * 6 over the largest value expected.

    Returns:
        The data, uint8 [T, ceil(H / 2)] with the even channel in the low four bits, and the scales,
        float8_e4m3fn [T, ceil(H / 16)].

    >>> data, scales = cast(torch.tensor([[12.0, -1.0, 5.0, 7.0]]), 1.0)  # 2.5 and 3.5 are ties.
    >>> [hex(byte) for byte in data[0].tolist()], scales.float().item()
    (['0x97', '0x64'], 2.0)
    """
    (num_tokens, hidden), g = x.shape, np.float32(global_scale)
    num_groups = round_up(hidden, _GROUP_CHANNELS) // _GROUP_CHANNELS
    values = np.zeros((num_tokens, num_groups * _GROUP_CHANNELS), dtype=np.float32)
    values[:, :hidden] = as_float32(x)
    groups = values.reshape(num_tokens, num_groups, _GROUP_CHANNELS)
    with np.errstate(all="ignore"):
        scale_codes = fp8.nearest_codes(g * np.abs(groups).max(2) / np.float32(6))
        scales = torch.from_numpy(scale_codes.astype(np.uint8)).view(torch.float8_e4m3fn)
        divisors = scales.float().numpy()[:, :, None]
        quotients = groups * g / divisors
        codes = fp8.nearest_index(_VALUES, np.abs(quotients)) + 8 * np.signbit(quotients)
        codes = np.where(np.abs(divisors) > 0, codes, 0).reshape(values.shape)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)
    return torch.from_numpy(pairs[:, : (hidden + 1) // 2].copy()), scales


def swizzle(scales: Tensor) -> Tensor:
    """Lays out scales as block-scaled GEMMs read them: in tiles of 128 rows and 4 groups.

    Args:
        scales: [L, N, G], of a one-byte type.

    Returns:
        [32, 4, ceil(N / 128), 4, ceil(G / 4), L], a view of a contiguous tensor whose dimensions
        are those numbered 5, 2, 4, 0, 1 and 3. Groups past G are 0.

    >>> tiles = swizzle(torch.arange(130, dtype=torch.uint8).view(1, 130, 1))
    >>> tiles[5, 2, 0, 0, 0, 0].item(), tiles[1, 0, 1, 0, 0, 0].item(), tiles.stride()
    (69, 129, (16, 4, 512, 1, 512, 1024))
    """
    num_local, num_rows, num_groups = scales.shape
    sizes = num_local, round_up(num_rows, 128) // 128, round_up(num_groups, 4) // 4, 32, 4, 4
    tiles = torch.zeros(sizes, dtype=torch.uint8)
    row, group = torch.arange(num_rows)[:, None], torch.arange(num_groups)
    tiles[:, row // 128, group // 4, row % 32, row % 128 // 32, group % 4] = scales.view(
        torch.uint8
    )
    return tiles.view(scales.dtype).permute(3, 4, 1, 5, 2, 0)
