"""What a low-latency dispatch returned, and the part of it that is specified."""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import fp4

from ..results import Results, bits_of

_LOW_HALF = 0xFFFFFFFF


class Received(NamedTuple):
    rows: Tensor
    scales: Tensor | None
    counts: Tensor
    source_tokens: Tensor
    ranges: Tensor
    statistics: Tensor | None
    token_scales: Tensor | None = None

    def order(self) -> Tensor:
        """[L, R * M]: each expert's rows by source rank and token, as the handle names them."""
        numbers = torch.arange(self.rows.shape[1], device=self.rows.device)
        firsts, counts = (self.ranges >> 32)[:, :, None], (self.ranges & _LOW_HALF)[:, :, None]
        sources = ((firsts <= numbers) & (numbers < firsts + counts)).byte().argmax(1)
        keys = sources * len(numbers) + self.source_tokens
        return keys.masked_fill(numbers >= self.counts[:, None], 1 << 62).argsort(stable=True)

    def in_order(self) -> "Received":
        order, counts = self.order(), self.ranges & _LOW_HALF

        def sort(tensor: Tensor) -> Tensor:
            bits = bits_of(tensor)
            picked = bits[torch.arange(len(order), device=order.device)[:, None], order]
            return torch.empty_like(bits).copy_(picked).view(tensor.dtype)

        return self._replace(
            rows=sort(self.rows),
            scales=None if self.scales is None else sort(self.scales),
            source_tokens=sort(self.source_tokens),
            ranges=(counts.cumsum(1) - counts) << 32 | counts,
        )

    def without_padding(self) -> Results:
        """On the CPU. The rows of all experts follow one another."""
        rows, scales, layout = self.rows, self.scales, None
        if scales is not None and scales.dim() == 6:
            layout = list(scales.shape), scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
            scales = fp4.by_row(scales, rows.shape[1]).view(scales.dtype)
        elif scales is not None and scales.element_size() > 1:
            layout = list(scales.shape), scales.mT.is_contiguous()
        is_row = torch.arange(rows.shape[1], device=rows.device) < self.counts[:, None]

        def packed(tensor: Tensor) -> Tensor:
            return bits_of(tensor)[is_row].cpu().view(tensor.dtype)

        return {
            "recv_count": self.counts.cpu(),
            "shape of recv_x": list(rows.shape),
            "recv_x": packed(rows),
            "shape of the scales, and whether their strides are right": layout,
            "recv_scales": None if scales is None else packed(scales),
            "per_token_scale": None if self.token_scales is None else packed(self.token_scales),
            "handle[0]": packed(self.source_tokens),
            "handle[1]": self.ranges.cpu(),
            "statistics": None if self.statistics is None else self.statistics.cpu(),
        }
