"""The reference backend's cast to FP8, and the shape of its scales. `spec.fp8` defines both."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Cast

GROUP_CHANNELS = 128
_LARGEST = 448.0
_SMALLEST_AMAX = 1e-4
_NAN_BYTE = 0x7F
_MANTISSA_BITS = 23


def scale_words(hidden: int, cast: Cast) -> int:
    """The width of a token's scales."""
    num_groups = -(-hidden // GROUP_CHANNELS)
    return {Cast.NONE: 0, Cast.UE8M0: -(-num_groups // 4)}.get(cast, num_groups)


def scale_type(cast: Cast) -> torch.dtype:
    return torch.int32 if cast is Cast.UE8M0 else torch.float32


def cast_to_fp8(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """[T, H] becomes data and scales. All arithmetic is float32."""
    num_tokens, hidden = x.shape
    num_groups = scale_words(hidden, Cast.FP8)
    groups = pad(x.float(), (0, -hidden % GROUP_CHANNELS))
    groups = groups.view(num_tokens, num_groups, GROUP_CHANNELS)
    amax = groups.abs().masked_fill(groups.isnan(), 0).amax(2).clamp(min=_SMALLEST_AMAX)
    scales = amax * (1 / _LARGEST)
    if cast is Cast.FP8:
        # Torch computes `448 / amax` with a reciprocal, which gives other bits than a division.
        products = groups * (torch.full_like(amax, _LARGEST) / amax)[:, :, None]
    else:
        exponents = (scales.view(torch.int32) + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
        scales = (exponents << _MANTISSA_BITS).view(torch.float32)
        products = groups / scales[:, :, None]
        if cast is Cast.UE8M0:
            packed = pad(exponents, (0, -num_groups % 4)).to(torch.uint8)
            scales = packed.flatten().view(torch.int32).view(num_tokens, scale_words(hidden, cast))
    data = products.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
    data = data.masked_fill(products.isnan(), _NAN_BYTE).flatten(1)[:, :hidden]
    return data.contiguous().view(torch.float8_e4m3fn), scales
