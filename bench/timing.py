"""Each time is the slowest rank's mean over back-to-back calls, and the median of five rounds."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from deep_ep_reference.rendezvous import meet_group

_ROUNDS, _CALLS_PER_ROUND, _WARM_UP_CALLS = 5, 10, 3
_SETTLING_CALLS, _CALLS_PER_GRAPH = 5, 10
_SLOW_US = 5000  # A call that takes longer is timed only once a round.
_GATHER_SECONDS = 600
_CALLS_BEFORE_CAPTURE = 4  # Enough for the peers to map what the arena has added.


def time_us(call: Callable[[], object]) -> float:
    # Peers map new arena memory in the next calls, but only once their hosts have heard of it.
    is_slow = min(_round_us(call, 1, 1) for _ in range(_SETTLING_CALLS)) > _SLOW_US
    counts = (1, 1) if is_slow else (_WARM_UP_CALLS, _CALLS_PER_ROUND)
    return statistics.median(_round_us(call, *counts) for _ in range(_ROUNDS))


def once_us(call: Callable[[], object]) -> float:
    """For the reference, whose calls may take seconds."""
    return _round_us(call, 0, 1)


def replay_us(call: Callable[[], object]) -> float:
    for _ in range(_CALLS_BEFORE_CAPTURE):
        call()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph(), which collects garbage first.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(_CALLS_PER_GRAPH):
            call()
        graph.capture_end()
    return time_us(graph.replay) / _CALLS_PER_GRAPH


def host_us(call: Callable[[], object], count: int) -> float:
    _start_together()
    call(), call()  # Ranks can leave a barrier milliseconds apart.
    start = time.perf_counter()
    for _ in range(count):
        call()
    return over_ranks((time.perf_counter() - start) * 1e6 / count, dist.ReduceOp.MAX)


def copy_bytes_per_us(device: torch.device) -> float:
    """Bytes read plus written by one large copy on rank 0, while the others idle."""
    rate = 0.0
    dist.barrier()
    if dist.get_rank() == 0:
        size = 1 << (30 if device.type == "cuda" else 24)
        source, target = torch.randint(255, (2, size), dtype=torch.uint8, device=device)
        rate = 2 * size / _mean_us(lambda: target.copy_(source), _WARM_UP_CALLS, _CALLS_PER_ROUND)
    return over_ranks(rate, dist.ReduceOp.SUM)


def over_ranks(value: float, operation: Any) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return float(tensor)


def from_all(value: str) -> list[str]:
    group = dist.group.WORLD
    assert group is not None
    return meet_group(group, "bench", _GATHER_SECONDS).gather("bench", value, _GATHER_SECONDS)


def identity_of(device: torch.device) -> str:
    """The same on ranks that share it."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def share_of_sms(device: torch.device) -> int:
    sharers = from_all(own := identity_of(device)).count(own)
    return int(torch.cuda.get_device_properties(device).multi_processor_count) // sharers


def _start_together() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()


def _round_us(call: Callable[[], object], unmeasured: int, count: int) -> float:
    """Ranks can leave a barrier milliseconds apart. An unmeasured call brings them into step."""
    _start_together()
    return over_ranks(_mean_us(call, unmeasured, count), dist.ReduceOp.MAX)


def _mean_us(call: Callable[[], object], unmeasured: int, count: int) -> float:
    for _ in range(unmeasured):
        call()
    if not torch.cuda.is_available():
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) * 1e6 / count
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / count
