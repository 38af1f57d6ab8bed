"""`EPBuffer` and `HybridEPBuffer` beside `ElasticBuffer`, and what a deferred call hides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import timing
from subjects import Figures, Subject
from workloads import Batch, Workload

_LATER = {"async_with_compute_stream": True, "defer_epilogue": True}


def side_by_side(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Expanded rows with their weights and a host sync, which all three classes can give."""
    calls: dict[str, Callable[[], object]] = {}
    for name in ("ElasticBuffer", "EPBuffer"):
        buffer, send = _by_ids(subject, name, workload, batch, num_sms)
        rows, _, _, handle, _ = send()
        collect = partial(buffer.combine, rows.clone(), handle)
        subject.check(name, collect()[0], batch.x * workload.shape.topk)
        calls |= {f"{name} dispatch": send, f"{name} combine": collect}
    hybrid = hybrid_calls(subject, workload, batch, hybrid_buffer(subject, workload, num_sms))
    subject.check("HybridEPBuffer", hybrid["combine"]()[0], batch.x * workload.shape.topk)
    del rows, hybrid["without a sync"], hybrid["cached"]
    return subject.time(calls | {f"HybridEPBuffer {name}": call for name, call in hybrid.items()})


def deferred(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Each call alone, a shared expert's matmul alone, and the matmul between the call's halves."""
    buffer, send = _by_ids(subject, "EPBuffer", workload, batch, num_sms)
    rows, _, _, handle, _ = send()
    rows, shared = rows.clone(), torch.empty_like(batch.x)
    matmul = _shared_expert(workload, shared, num_sms)
    starts = {
        "dispatch": partial(send, **_LATER),
        "combine": partial(buffer.combine, rows, handle, **_LATER),
        "combine with a bias": partial(buffer.combine, rows, handle, bias=shared, **_LATER),
    }

    def around(start: Callable[[], Any], work: Callable[[], object]) -> None:
        event = start()
        work()
        event.wait()

    figures = subject.time({"matmul": matmul})
    for name, start in starts.items():
        alone, both = subject.time(
            {"": partial(around, start, lambda: None), "+": partial(around, start, matmul)}
        ).values()
        hidden = (alone + figures["matmul"] - both) / min(alone, figures["matmul"])
        figures |= {name: alone, f"{name} + matmul": both, f"{name}, % hidden": 100 * hidden}
    return figures


def _shared_expert(workload: Workload, out: Tensor, busy_sms: int) -> Callable[[], object]:
    """Its last matmul. Where ranks share a GPU, cuBLAS would take the SMs of the others' calls."""
    hidden, _, _, depth = workload.shape
    rows, weight = out.new_zeros(1, len(out), depth), out.new_zeros(1, hidden, depth)
    if not out.is_cuda or (share := timing.share_of_sms(out.device)) <= busy_sms:
        return partial(torch.bmm, rows, weight.mT, out=out[None])
    import signalling_gemm  # Only torch's builds for CUDA bring Triton.

    counts, signals = torch.full((2, len(out)), len(out), dtype=torch.int32, device=out.device)
    return partial(
        signalling_gemm.multiply, rows, weight, counts, out[None], signals, share - busy_sms
    )


def hybrid_buffer(subject: Subject, workload: Workload, num_sms: int) -> Any:
    hidden, _, num_experts, _ = workload.shape
    sizes = hidden, workload.tokens, num_experts // dist.get_world_size()
    sms = {"num_sms_dispatch_api": num_sms, "num_sms_combine_api": num_sms}
    return subject.module.HybridEPBuffer(dist.group.WORLD, *sizes, **sms, **subject.options)


def hybrid_calls(
    subject: Subject, workload: Workload, batch: Batch, buffer: Any
) -> dict[str, Callable[[], Any]]:
    (x, ids, weights), num_experts = batch, workload.shape.num_experts
    routing_map, probs = subject.module.indices_to_map(ids, weights, len(x), num_experts)
    send = partial(buffer.dispatch_with_permute, hidden=x)
    by_ids = partial(send, topk_idx=ids, num_of_experts=num_experts)
    rows, *_, handle = by_ids()
    budget = {"num_permuted_tokens": 2 * ids.numel(), "non_blocking": True}
    return {
        "dispatch": partial(by_ids, topk_weights=weights),
        "dispatch by ids and probs": partial(by_ids, probs=probs),
        "dispatch by indices_to_map": partial(send, routing_map=routing_map, probs=probs),
        "dispatch by a map": partial(send, routing_map=routing_map.clone(), probs=probs),
        "without a sync": partial(by_ids, probs=probs, **budget),
        "cached": partial(send, handle=handle),
        "combine": partial(buffer.combine_with_unpermute, hidden=rows.clone(), handle=handle),
    }


def _by_ids(
    subject: Subject, name: str, workload: Workload, batch: Batch, num_sms: int
) -> tuple[Any, Callable[..., Any]]:
    buffer = subject.elastic_buffer(name, num_max_tokens_per_rank=workload.tokens)
    options = {"num_experts": workload.shape.num_experts, "num_sms": num_sms, "do_expand": True}
    return buffer, partial(buffer.dispatch, *batch, **options)
