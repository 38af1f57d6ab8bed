"""What a rank takes beyond its inputs: as the driver counts it, or on a CPU as the kernel does.

Each measurement has a group of its own, since a group's buffers share their memory.
"""

import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import decoding
import throughput
import timing
from subjects import Figures, Subject
from workloads import Batch, Workload

_MIB = 1 << 20
_RELEASE_SECONDS = 0.5  # An earlier group's memory is freed in the background.


def growth(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    """Time and memory should follow the rows moved."""
    rows_mib = _mean(throughput.moved_bytes(batch, workload) / _MIB)
    smallest = workload._replace(tokens=1)
    _round_trip(subject, smallest, smallest.batch(subject.device), num_sms)()  # Loads kernels.
    with _metered(subject) as (subject, memory):
        round_trip = _round_trip(subject, workload, batch, num_sms)
        times = subject.time({"dispatch + combine": round_trip})
    return {"rows, MiB": rows_mib, **times, **memory}


def low_latency(subject: Subject, workload: Workload, batch: Batch, num_sms: int) -> Figures:
    decoding.low_latency_calls(subject, workload, batch)  # Torch loads its own kernels.
    with _metered(subject) as (subject, memory):
        buffer = decoding.low_latency_buffer(subject, workload)
        decoding.low_latency_calls(subject, workload, batch, buffer)
    return memory


def _round_trip(
    subject: Subject, workload: Workload, batch: Batch, num_sms: int
) -> Callable[[], None]:
    buffer, dispatch = throughput.classic_calls(subject, workload, batch, num_sms)

    def round_trip() -> None:
        rows, _, _, _, handle, _ = dispatch(batch.x)
        buffer.combine(rows, handle)

    return round_trip


@contextmanager
def _metered(subject: Subject) -> Iterator[tuple[Subject, Figures]]:
    """The figures are filled in on exit. What is *kept* stays once all results are freed."""
    group, device = dist.new_group(), subject.device
    figures: Figures = {}
    _free_caches(device)
    time.sleep(_RELEASE_SECONDS)
    before = _used(device)
    if device.type == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    else:
        torch.cuda.reset_peak_memory_stats()
        requested_before = _requested("current")
    yield subject._replace(group=group), figures
    figures["peak, MiB"] = _used(device, is_peak=True) - before
    if device.type == "cuda":
        figures["peak of tensors, MiB"] = _requested("peak") - requested_before
    _free_caches(device)
    figures["kept, MiB"] = _used(device) - before
    dist.destroy_process_group(group)


def _used(device: torch.device, is_peak: bool = False) -> float:
    """MiB a rank. On a GPU torch's cache holds on to the peak, until it is emptied."""
    if device.type == "cpu":
        status = Path("/proc/self/status").read_text()
        (kib,) = re.findall(rf"{'VmHWM' if is_peak else 'VmRSS'}:\s*(\d+)", status)
        return _mean(int(kib) / 1024)
    torch.cuda.synchronize()
    gpus = timing.from_all(timing.identity_of(device))
    free, total = torch.cuda.mem_get_info()
    return _mean((total - free) / _MIB / gpus.count(timing.identity_of(device)))


def _requested(statistic: str) -> float:
    """MiB a rank that tensors asked torch for, without the rounding and the gaps of its cache."""
    return _mean(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"] / _MIB)


def _free_caches(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _mean(value: float) -> float:
    return timing.over_ranks(value, dist.ReduceOp.SUM) / dist.get_world_size()
