"""A SwiGLU layer's forward and backward pass with and without spare experts, on Granite's routing.

The model gives the widths, and the experts are Granite's 32. On a shared GPU the busiest rank would
take over the idle ones' SMs, and their share of the power limit. So each rank is held to its own
SMs, and multiplies zeros, with which the card keeps its full clock.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

import timing
from own_sms import on_own_sms
from report import IMBALANCE
from subjects import Figures, Subject
from workloads import GRANITE_EXPERTS, Batch, Workload, granite_choices

_SPARE_EXPERTS = 2


def step(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """A `budgeted` step has no host sync, and just the rows that its busiest rank needs."""
    ids = torch.rand(workload.tokens, GRANITE_EXPERTS).topk(workload.shape.topk)[1]
    if workload.routing != "uniform":
        layer = int(workload.routing.removeprefix("layer "))
        ids = granite_choices(layer, workload.tokens)[:, : workload.shape.topk]
    batch, figures = Batch(batch.x * 0, ids.contiguous().to(subject.device), batch.weights), {}

    def new_layer(**options: Any) -> Any:
        group, options = dist.group.WORLD, options | subject.options
        return subject.module.ExpertParallel(group, GRANITE_EXPERTS, num_sms=num_sms, **options)

    with on_own_sms(subject.device):
        for name, num_spares in (("plain", 0), ("balanced", _SPARE_EXPERTS)):
            parallel = new_layer(spare_experts=num_spares)
            _, offsets, route = parallel.dispatch(*batch)
            load, rows = (
                timing.over_ranks(int(count), dist.ReduceOp.MAX)
                for count in (route.counts.sum(), offsets[-1])
            )
            figures[f"balanced {IMBALANCE}" if num_spares else IMBALANCE] = 100 * load / ids.numel()
            sizes = {"max_tokens": workload.tokens, "max_rows": int(rows)}
            layers = {
                name: parallel,
                f"{name}, budgeted": new_layer(spare_experts=num_spares, **sizes),
            }
            width = workload.shape.expert_width
            figures |= subject.time({key: _step(one, batch, width) for key, one in layers.items()})
    return figures


def _step(parallel: Any, batch: Batch, width: int) -> Callable[[], object]:
    x, weights = batch.x.clone().requires_grad_(), batch.weights.clone().requires_grad_()
    gate_up, down = (
        x.new_zeros(parallel.num_local_experts, *shape).requires_grad_()
        for shape in ((x.shape[1], 2 * width), (width, x.shape[1]))
    )

    def both_passes() -> tuple[Tensor, ...]:
        rows, _, route = parallel.dispatch(x, batch.ids, weights)
        gate, up = parallel.grouped_mm(rows, gate_up, route).chunk(2, 1)
        inner = silu(gate) * up * route.weights[:, None].to(up.dtype)
        y = parallel.combine(parallel.grouped_mm(inner, down, route), route, apply_weights=False)
        return torch.autograd.grad(y, (x, weights, gate_up, down), batch.x)

    return both_passes
