"""Calls of a few tokens in CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from subjects import Figures, Subject
from workloads import Batch, Workload

_USUAL_LIMIT = 128


def least_bytes(batch: Batch, workload: Workload) -> int:
    """Tokens are read and written as BF16. Each slot's row is written as FP8, and read as BF16."""
    return int(batch.x.numel() * (4 + workload.shape.topk * (33 / 32 + 2)))


def low_latency(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    dispatch, combine, _ = low_latency_calls(subject, workload, batch)

    def with_hooks() -> None:
        *_, fresh, _, hook = dispatch(return_recv_hook=True)
        hook()
        combine(fresh, return_recv_hook=True)[-1]()

    calls: dict[str, Callable[[], object]] = {
        "dispatch FP8": dispatch,
        "dispatch + combine": lambda: combine(dispatch()[2]),
        "with hooks": with_hooks,
    }
    return subject.time(calls, in_graph=True)


def fp4(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Low-latency dispatch in each format."""
    buffer, (x, ids, weights) = low_latency_buffer(subject, workload), batch
    dispatch, floats = low_latency_calls(subject, workload, batch, buffer)[0], weights[:, 0].abs()
    cast = (x[:, ::step].to(torch.uint8) for step in (2, 16))
    sizes = _limit(workload), workload.shape.num_experts
    calls: dict[str, Callable[[], object]] = {
        "FP8": dispatch,
        "NVFP4": partial(dispatch, use_nvfp4=True, x_global_scale=floats),
        "FP4, cast already": partial(
            buffer.low_latency_dispatch_fp4, *cast, ids, *sizes, floats, swizzle_scales=True
        ),
    }
    return subject.time(calls, in_graph=True)


def elastic(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """The tokens come as FP8, since an `ElasticBuffer` does not cast."""
    (hidden, topk, num_experts, _), (x, ids, weights) = workload.shape, batch
    buffer = subject.elastic_buffer(
        num_max_tokens_per_rank=_limit(workload), hidden=hidden, num_topk=topk
    )
    dispatch = partial(
        buffer.dispatch,
        topk_idx=ids,
        topk_weights=weights,
        num_experts=num_experts,
        do_cpu_sync=False,
    )

    def time_layout(name: str, do_expand: bool) -> Figures:
        rows, _, _, handle, _ = dispatch(x, do_expand=do_expand)
        if do_expand:
            subject.check("combine", buffer.combine(rows, handle)[0], x * topk)
        send = partial(dispatch, batch.as_fp8(), do_expand=do_expand)
        calls: dict[str, Callable[[], object]] = {
            f"{name} dispatch FP8": send,
            f"{name} dispatch + combine": lambda: buffer.combine(rows, send()[3]),
        }
        return subject.time(calls, in_graph=True)

    return time_layout("compact", False) | time_layout("expanded", True)


def _limit(workload: Workload) -> int:
    return max(_USUAL_LIMIT, workload.tokens)


def low_latency_buffer(subject: Subject, workload: Workload) -> Any:
    (hidden, _, num_experts, _), num_ranks = workload.shape, dist.get_world_size()
    hint = subject.module.Buffer.get_low_latency_rdma_size_hint(
        _limit(workload), hidden, num_ranks, num_experts
    )
    return subject.buffer(hint, low_latency_mode=True, num_qps_per_rank=num_experts // num_ranks)


def low_latency_calls(
    subject: Subject, workload: Workload, batch: Batch, buffer: Any = None
) -> tuple[Any, Any, Any]:
    buffer, (x, ids, weights) = buffer or low_latency_buffer(subject, workload), batch
    sizes = _limit(workload), workload.shape.num_experts
    dispatch = partial(buffer.low_latency_dispatch, x, ids, *sizes)
    rows, _, handle, _, _ = dispatch(use_fp8=False)
    combine = partial(buffer.low_latency_combine, rows, ids, weights)
    subject.check("combine", combine(handle)[0], x * weights.sum(1, keepdim=True))
    return dispatch, combine, handle
