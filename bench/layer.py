"""The forward and backward pass of a whole MoE layer, alone and beside a matmul."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import grouped_mm, silu

from subjects import Figures, Subject
from workloads import Batch, Workload


def step(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """The matmul stands for other work of the model, such as a shared expert."""
    hidden, _, num_experts, width = workload.shape
    parallel = subject.module.ExpertParallel(
        dist.group.WORLD, num_experts, num_sms=num_sms, **subject.options
    )
    x, weights = batch.x.clone().requires_grad_(), batch.weights.clone().requires_grad_()
    # Frozen, since with their gradients the experts of all ranks would not fit on one GPU.
    up, down = (
        x.new_empty(parallel.num_local_experts, *shape).normal_(std=0.01)
        for shape in ((hidden, width), (width, hidden))
    )
    square = x.new_empty(hidden, hidden).normal_()
    other_stream: Any = torch.cuda.Stream() if x.is_cuda else None

    def layer() -> None:
        rows, offsets, route = parallel.dispatch(x, batch.ids, weights)
        rows = grouped_mm(silu(grouped_mm(rows, up, offs=offsets)), down, offs=offsets)
        torch.autograd.grad(parallel.combine(rows, route), (x, weights), batch.x)

    def matmul() -> None:
        torch.mm(batch.x, square)

    def both() -> None:
        other_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other_stream):
            matmul()
        layer()
        torch.cuda.current_stream().wait_stream(other_stream)

    return subject.time({"layer": layer, "matmul": matmul} | ({"both": both} if x.is_cuda else {}))
