"""The cast to FP8 (e4m3fn) that a low-latency dispatch applies, with a scale per 128 channels."""

import numpy as np
import torch
from torch import Tensor

from .rows import as_float32, round_up

_GROUP_CHANNELS = 128

# A code is a sign bit, four exponent bits and three mantissa bits. These are the values of codes
# 0 to 126, which end at 448. Code 127 is NaN, and there is no infinity.
_VALUES = np.array(
    [m / 512 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)]
)[:127]
_NAN_CODE = 0x7F


def cast(x: Tensor, *, round_scale: bool = False, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Quantize rows, so that `data * scale` is close to `x`.

    Each 128 channels of a token form a group, of which the last may be short. In float32:

        amax  = max(|x|, 1e-4), over the group and ignoring NaN
        scale = amax * float32(1 / 448)
        data  = x * (448 / amax), or with `round_scale` x / scale

    `data` is then rounded to the nearest FP8 value, ties to even, and saturates at 448. A NaN
    becomes the code 0x7F.

    Args:
        x: BF16, FP16 or FP32 [T, H].
        round_scale: Rounds each scale up to a power of two.
        use_ue8m0: Keeps only the exponent byte of each scale, and packs four of them into an
            int32, lowest byte first and filled with zeros. It needs `round_scale`.

    Returns:
        The data, float8_e4m3fn [T, H], and the scales: float32 [T, ceil(H / 128)], or with
        `use_ue8m0` int32 [T, ceil(H / 512)].

    >>> x = torch.tensor([[1344.0, 3.0, -51.0]])
    >>> data, scales = cast(x)  # -17 lies halfway between two FP8 values.
    >>> data.float().tolist(), round(scales.item(), 5)
    ([[448.0, 1.0, -16.0]], 3.0)
    >>> data, scales = cast(x, round_scale=True)
    >>> data.float().tolist(), scales.item()
    ([[320.0, 0.75, -13.0]], 4.0)
    >>> cast(x, round_scale=True, use_ue8m0=True)[1].item()  # 4 is 2 ** (129 - 127).
    129
    """
    values, starts = as_float32(x), range(0, x.shape[1], _GROUP_CHANNELS)
    codes = np.zeros(values.shape, dtype=np.uint8)
    scales = np.zeros((len(x), len(starts)), dtype=np.float32)
    with np.errstate(all="ignore"):
        for number, start in enumerate(starts):
            channels = slice(start, start + _GROUP_CHANNELS)
            group = values[:, channels]
            amax = np.fmax.reduce(np.abs(group), axis=1, keepdims=True, initial=np.float32(1e-4))
            scale = amax * np.float32(1 / 448)
            if round_scale:
                scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
                data = group / scale
            else:
                data = group * (np.float32(448) / amax)
            codes[:, channels], scales[:, number] = nearest_codes(data), scale[:, 0]
    packed = _exponent_words(scales) if use_ue8m0 else scales
    return torch.from_numpy(codes).view(torch.float8_e4m3fn), torch.from_numpy(packed)


def nearest_codes(values: np.ndarray) -> np.ndarray:
    """The FP8 code of each value, as `cast` rounds it."""
    codes = nearest_index(_VALUES, np.abs(values)) + 128 * np.signbit(values)
    return np.where(np.isnan(values), _NAN_CODE, codes)


def nearest_index(table: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of the entry of an ascending `table` that is nearest to each value. Ties go to even."""
    midpoints = (table[:-1] + table[1:]) / 2
    low, high = (np.searchsorted(midpoints, values, side) for side in ("left", "right"))
    return np.where(low % 2 == 0, low, high)


def _exponent_words(scales: np.ndarray) -> np.ndarray:
    """A scale of 2 ** n has the byte n + 127, and an infinite one has 255."""
    num_tokens, num_groups = scales.shape
    exponents = np.zeros((num_tokens, round_up(num_groups, 4)), dtype=np.uint8)
    exponents[:, :num_groups] = np.where(np.isinf(scales), 255, np.log2(scales).round() + 127)
    return exponents.view("<i4")
