"""The shapes of real models, and tokens routed among their experts.

granite_routing.npz holds the router's choices in four layers of IBM's granite-3.1-1b-a400m-instruct
(Apache 2.0; top-8 of 32 experts), for 4,096 tokens.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

ROUTINGS = ("uniform", "real")
GRANITE_EXPERTS, _GRANITE_LAYER = 32, 12
_GRANITE = Path(__file__).with_name("granite_routing.npz")


class Model(NamedTuple):
    hidden: int
    topk: int
    num_experts: int
    expert_width: int


MODELS = {
    "deepseek-v3": Model(7168, 8, 256, 2048),
    "qwen3": Model(4096, 8, 128, 1536),  # 235B-A22B
    "gpt-oss": Model(2880, 4, 128, 2880),  # 120b
}


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor

    def as_fp8(self) -> tuple[Tensor, Tensor]:
        scales = self.weights.new_ones(len(self.x), -(-self.x.shape[1] // 128))
        return self.x.to(torch.float8_e4m3fn), scales


class Workload(NamedTuple):
    model: str
    routing: str
    tokens: int  # On each rank.

    @property
    def shape(self) -> Model:
        return MODELS[self.model]

    def batch(self, device: torch.device) -> Batch:
        """Small integers, so that sums are exact and results can be checked."""
        hidden, topk, num_experts, _ = self.shape
        torch.manual_seed(dist.get_rank())
        x = torch.randint(-8, 9, (self.tokens, hidden), dtype=torch.int8, device=device).bfloat16()
        weights, ids = torch.rand(self.tokens, num_experts, device=device).topk(topk)
        if self.routing == "real":
            # Each of Granite's experts stands for a run of this model's, so ranks keep their skew.
            run = num_experts // GRANITE_EXPERTS
            ids = (
                granite_choices(_GRANITE_LAYER, self.tokens)[:, :topk].to(device) * run + ids % run
            )
        return Batch(x, ids, weights)


def granite_layers() -> list[int]:
    with np.load(_GRANITE) as data:
        return [*map(int, data["layers"])]


def granite_choices(layer: int, num_tokens: int) -> Tensor:
    """This rank's `topk_idx`."""
    with np.load(_GRANITE) as data:
        ids = torch.from_numpy(data["topk_idx"][granite_layers().index(layer)])
    return ids[(torch.arange(num_tokens) + 512 * dist.get_rank()) % len(ids)].long()
