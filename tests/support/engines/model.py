"""Two MoE layers whose every cast and sum is exact, so results must equal the dense ones.

An expert multiplies each channel by a small integer of its own. Both layers get the same routing,
and the second the negated tokens.
"""

from typing import NamedTuple

import torch

from support import assert_same

from .stand_ins import power_of_two

NVFP4_GLOBAL_SCALE = 2.0


class Sizes(NamedTuple):
    hidden: int
    local_experts: int
    topk: int
    decode: int  # The most tokens that a rank has in a step.
    prefill: int
    graphs: tuple[int, ...]  # Their tokens, in the order of capture.


# With these an expert can get more than the 128 rows of a tile of swizzled scales.
SIZES = {"cpu": Sizes(1024, 2, 4, 40, 48, (8,)), "cuda": Sizes(7168, 8, 8, 128, 700, (128, 3))}


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def halves(self):
        middle = len(self.x) // 2
        return [
            Batch(*(one[part] for one in self)) for part in (slice(middle), slice(middle, None))
        ]

    def by_layer(self):
        return [self, self._replace(x=-self.x)]


class Model:
    def __init__(self, rank, payload, sizes):
        self.sizes = sizes
        self.num_experts = sizes.local_experts * rank.count
        self.first_expert = sizes.local_experts * rank.index
        self._device, self._random = rank.device, torch.Generator(rank.device).manual_seed(0)
        self._factors = self._integers(-2, 2, self.num_experts, sizes.hidden)
        self.local_factors = self._factors[self.first_expert :][: sizes.local_experts].bfloat16()
        self._random.manual_seed(1 + rank.index)
        # A group's largest value becomes 6 in FP4, and 448 = 7 * 64 in FP8.
        self._largest = 6 if payload.startswith("nvfp4") else 7

    def batch(self, num_tokens, is_skewed=False):
        """If skewed, every token chooses expert 0."""
        hidden = self.sizes.hidden
        x = self._integers(-4, 4, num_tokens, hidden)
        x[:, 5::16] = self._largest
        for group_size, spread in ((16, 1), (128, 2), (hidden, 1)):  # So that scales differ.
            exponents = self._integers(-spread, spread, num_tokens, hidden // group_size, 1)
            x = (x.unflatten(1, (-1, group_size)) * power_of_two(127 + exponents)).flatten(1)
        scores = self._integers(0, 1 << 20, num_tokens, self.num_experts)
        scores[:, 0] += is_skewed << 21
        ids = scores.topk(self.sizes.topk).indices
        if num_tokens > 4:
            ids[-2:] = -1  # Both engines pad a graph's batch so.
        return Batch(x.bfloat16(), ids, self._integers(1, 2, *ids.shape).float())

    def assert_dense(self, outputs, batch, without_rank=None):
        is_used = batch.ids >= 0
        if without_rank is not None:
            is_used &= batch.ids // self.sizes.local_experts != without_rank
        slots = zip((batch.weights * is_used).T, batch.ids.T, strict=True)
        factor = sum(weight[:, None] * self._factors[ids] for weight, ids in slots)
        for y, layer in zip(outputs, batch.by_layer(), strict=True):
            assert_same(y, (layer.x * factor).bfloat16())

    def _integers(self, least, most, *shape):
        drawn = {"generator": self._random, "device": self._device, "dtype": torch.int32}
        return torch.randint(least, most + 1, shape, **drawn)
