"""Whole calls that move many tokens, host work included: `Buffer`'s and `ElasticBuffer`'s."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from subjects import Figures, Subject
from workloads import Batch, Workload


def moved_bytes(batch: Batch, workload: Workload) -> int:
    """The rows that this rank's tokens become."""
    return batch.x[0].nbytes * int(_fan_out(batch, workload).sum())


def least_bytes(batch: Batch, workload: Workload) -> int:
    """What this rank's tokens make a dispatch or a combine read and write."""
    return batch.x.nbytes + moved_bytes(batch, workload)


def classic(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    buffer, dispatch = classic_calls(subject, workload, batch, num_sms)
    x, fp8 = batch.x, batch.as_fp8()
    layout = partial(buffer.get_dispatch_layout, batch.ids, workload.shape.num_experts)
    times = subject.time(
        {
            "dispatch": lambda: dispatch(x),
            "dispatch FP8": lambda: dispatch(fp8),
            "dispatch with layout": lambda: (layout(), dispatch(x)),  # As an ElasticBuffer's is.
        }
    )
    return times | _with_handle(
        subject,
        lambda: dispatch(x)[::4],
        lambda handle: buffer.dispatch(x, handle),
        buffer.combine,
        x * _fan_out(batch, workload)[:, None],
    )


def compact(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    buffer, dispatch = _elastic(subject, workload, batch, num_sms)
    x, fp8 = batch.x, batch.as_fp8()
    times = subject.time({"dispatch": lambda: dispatch(x), "dispatch FP8": lambda: dispatch(fp8)})
    return times | _with_handle(
        subject,
        lambda: dispatch(x)[::3],
        lambda handle: buffer.dispatch(x, handle=handle),
        buffer.combine,
        x * _fan_out(batch, workload)[:, None],
    )


def expanded(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Each expert's rows side by side, and back: by `do_expand`, and by torch's own operators."""
    buffer, dispatch = _elastic(subject, workload, batch, num_sms)

    def by_kernels() -> Any:
        rows, _, _, handle, _ = dispatch(batch.x, do_expand=True)
        return buffer.combine(rows, handle)[0]

    def by_torch() -> Any:
        rows, ids, _, handle, _ = dispatch(batch.x)
        num_slots = sum(handle.num_recv_tokens_per_expert_list)
        order = ids.flatten().argsort(stable=True)[ids.numel() - num_slots :] // ids.shape[1]
        permuted = rows.index_select(0, order)
        return buffer.combine(rows.zero_().index_add_(0, order, permuted), handle)[0]

    calls = {"dispatch + combine": by_kernels, "compact, with torch's permutes": by_torch}
    for name, call in calls.items():
        subject.check(name, call(), batch.x * workload.shape.topk)
    return subject.time({**calls})


def overlapped(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Expanded calls that keep to their SMs, as they must when other work runs beside them."""
    buffer, dispatch = _elastic(subject, workload, batch, num_sms)
    send = partial(dispatch, batch.x, do_expand=True, async_with_compute_stream=True)
    rows, _, _, handle, event = send()
    event.current_stream_wait()
    collect = partial(buffer.combine, rows.clone(), handle, async_with_compute_stream=True)
    del rows
    return subject.time(
        {
            "dispatch": lambda: send()[-1].current_stream_wait(),
            "combine": lambda: collect()[-1].current_stream_wait(),
        }
    )


def budgeted(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Expanded calls without a host sync, with room for twice the mean, eager and in a graph."""
    buffer, dispatch = _elastic(subject, workload, batch, num_sms)
    send = partial(dispatch, batch.x, do_expand=True, max_rows=2 * batch.ids.numel())
    rows, _, _, handle, _ = send()
    calls = {"dispatch": send, "combine": partial(buffer.combine, rows.clone(), handle)}
    del rows
    captured = {f"captured {name}": call for name, call in calls.items()}
    return subject.time({**calls}) | subject.time({**captured}, in_graph=True)


def classic_calls(
    subject: Subject, workload: Workload, batch: Batch, num_sms: int
) -> tuple[Any, Callable[..., Any]]:
    buffer, (_, ids, weights) = subject.buffer(), batch
    subject.module.Buffer.set_num_sms(num_sms)
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        ids, workload.shape.num_experts
    )

    def dispatch(rows: Any) -> Any:
        return buffer.dispatch(rows, None, per_rank, per_node, in_rank, per_expert, ids, weights)

    return buffer, dispatch


def _elastic(
    subject: Subject, workload: Workload, batch: Batch, num_sms: int
) -> tuple[Any, Callable[..., Any]]:
    hidden, topk, num_experts, _ = workload.shape
    buffer = subject.elastic_buffer(
        num_max_tokens_per_rank=workload.tokens, hidden=hidden, num_topk=topk
    )

    def dispatch(x: Any, **options: int) -> Any:
        return buffer.dispatch(
            x, batch.ids, batch.weights, num_experts=num_experts, num_sms=num_sms, **options
        )

    return buffer, dispatch


def _with_handle(
    subject: Subject,
    dispatch: Callable[[], Any],
    repeat: Callable[[Any], object],
    combine: Callable[[Tensor, Any], Any],
    wanted: Tensor,
) -> Figures:
    received, handle = dispatch()
    ordinary = received.clone()
    for rows in (received, ordinary):
        subject.check("combine", combine(rows, handle)[0], wanted)
    return subject.time(
        {
            "cached dispatch": lambda: repeat(handle),
            "combine": lambda: combine(ordinary, handle),
            "combine in place": lambda: combine(received, handle),
        }
    )


def _fan_out(batch: Batch, workload: Workload) -> Tensor:
    owners = batch.ids // (workload.shape.num_experts // dist.get_world_size())
    return 1 + torch.count_nonzero(owners.sort().values.diff(), dim=1)
