"""The reference backend's cast to NVFP4, and the layouts of its scales. `spec.fp4` defines both."""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP_CHANNELS, TILE_ROWS = 16, 128
_WORD_CHANNELS = 4 * GROUP_CHANNELS
_NAN_BYTE = 0x7F
# Halfway between two FP4 values. At the first four a tie goes down, and at the others up.
_MIDPOINTS = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)


def scale_words(hidden: int) -> int:
    """A token's scales travel as so many int32, filled with zeros."""
    return -(-hidden // _WORD_CHANNELS)


def cast_to_nvfp4(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """[T, H] becomes uint8 data and scales. The first element of `global_scale` counts."""
    hidden, g = x.shape[1], global_scale.flatten()[:1]
    groups = pad(x.float(), (0, -hidden % GROUP_CHANNELS)).unflatten(1, (-1, GROUP_CHANNELS))
    # Torch would multiply by the reciprocal of a plain number.
    wanted = g * groups.abs().amax(2) / torch.full_like(g, 6)
    scales = wanted.clamp(-448, 448).to(torch.float8_e4m3fn)
    quotients = groups * g / (divisors := scales.float()[:, :, None])
    codes, sizes = 8 * quotients.signbit().to(torch.uint8), quotients.abs()
    for midpoints, passes in zip(_MIDPOINTS, (torch.gt, torch.ge), strict=True):
        for midpoint in midpoints:
            codes += passes(sizes, midpoint)
    codes = codes.where(divisors.abs() > 0, 0).flatten(1)
    data = (codes[:, 0::2] | codes[:, 1::2] << 4)[:, : (hidden + 1) // 2].contiguous()
    return data, scales.view(torch.uint8).masked_fill(wanted.isnan(), _NAN_BYTE)


def swizzled(scales: Tensor) -> Tensor:
    """Of uint8 [L, N, 4 * words]."""
    tiles = pad(scales, (0, 0, 0, -scales.shape[1] % TILE_ROWS))
    tiles = tiles.unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32))
    stored = tiles.permute(0, 1, 4, 3, 2, 5).clone(memory_format=torch.contiguous_format)
    return stored.permute(3, 4, 1, 5, 2, 0)


def by_row(scales: Tensor, num_rows: int) -> Tensor:
    """uint8 [L, N, groups], from either layout."""
    scales = scales.view(torch.uint8)
    if scales.dim() == 3:
        return scales
    return scales.permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)[:, :num_rows]
