"""The host's time for one eager call. Batch sizes and routing change from each call to the next."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import torch

import classes
import decoding
import timing
from subjects import Figures, Subject
from workloads import Batch, Workload

_ROUNDS, _CALLS = 11, 40  # Few enough that the launch queue never fills.
_TOKENS = (16, 5, 23, 9, 1, 30, 12, 19)
_SMS = 8

Calls = dict[str, Callable[[], object]]


def classic(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    buffer = decoding.low_latency_buffer(subject, workload)
    config, num_experts = subject.module.Config(_SMS), workload.shape.num_experts

    def calls_on(batch: Batch) -> Calls:
        x, ids, weights = batch
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
        layout = per_rank, per_node, in_rank, per_expert
        dispatch = partial(buffer.dispatch, x, None, *layout, ids, weights, config=config)
        rows, *_, handle, _ = dispatch()
        combine = partial(buffer.combine, rows.clone(), handle, config=config)
        send, collect, routes = decoding.low_latency_calls(subject, workload, batch, buffer)
        return {
            "layout": partial(buffer.get_dispatch_layout, ids, num_experts),
            "dispatch": dispatch,
            "without a sync": partial(dispatch, num_worst_tokens=len(per_rank) * max(_TOKENS)),
            "cached": partial(buffer.dispatch, x, handle, config=config),
            "combine": combine,
            "asynchronous combine": lambda: combine(async_finish=True)[2].current_stream_wait(),
            "low-latency dispatch": send,
            "low-latency combine": partial(collect, routes),
        }

    return _time(calls_on, subject, workload)


def elastic(
    subject: Subject, workload: Workload, batch: Batch, num_sms: int, name: str = "ElasticBuffer"
) -> Figures:
    """In the expanded layout, which has the most kernels."""
    hidden, topk, num_experts, _ = workload.shape
    buffer = subject.elastic_buffer(name, num_max_tokens_per_rank=128, hidden=hidden, num_topk=topk)

    def calls_on(batch: Batch) -> Calls:
        dispatch = partial(buffer.dispatch, *batch, None, num_experts, num_sms=_SMS, do_expand=True)
        rows, _, _, handle, _ = dispatch()
        return {
            "dispatch": dispatch,
            "without a sync": partial(dispatch, do_cpu_sync=False),
            "cached": partial(buffer.dispatch, batch.x, handle=handle, do_expand=True),
            "combine": partial(buffer.combine, rows, handle),
        }

    return _time(calls_on, subject, workload)


def hybrid(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    buffer = classes.hybrid_buffer(subject, workload._replace(tokens=128), _SMS)
    return _time(partial(classes.hybrid_calls, subject, workload, buffer=buffer), subject, workload)


def _time(calls_on: Callable[[Batch], Calls], subject: Subject, workload: Workload) -> Figures:
    """Hosts differ, and so does one from moment to moment. So the calls take turns with a sum."""
    x, ids, weights = workload._replace(tokens=sum(_TOKENS)).batch(subject.device)
    parts = zip(*(tensor.split(_TOKENS) for tensor in (x, ids, weights)), strict=True)
    batches = [Batch(*map(torch.clone, part)) for part in parts]
    each = [calls_on(one) | {"torch.add": partial(torch.add, one.x, one.x)} for one in batches]
    cycles = {name: itertools.cycle([one[name] for one in each]) for name in each[0]}
    rounds = [
        [timing.host_us(partial(_call_next, cycle), _CALLS) for cycle in cycles.values()]
        for _ in range(_ROUNDS)
    ]
    return dict(zip(cycles, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _call_next(cycle: "itertools.cycle[Callable[[], object]]") -> None:
    next(cycle)()
