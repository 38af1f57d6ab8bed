"""Holds each of the ranks that share a GPU to SMs of its own, with CUDA's green contexts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

import timing

# Without this flag a part must lie in one cluster of SMs, and those differ in size.
_IGNORE_SM_COSCHEDULING = 1


@contextmanager
def on_own_sms(device: torch.device) -> Iterator[None]:
    """It binds the kernels of the current stream."""
    devices = timing.from_all(own := timing.identity_of(device))
    if device.type != "cuda" or devices.count(own) == 1:
        yield
        return
    total = torch.cuda.get_device_properties(device).multi_processor_count
    share = timing.share_of_sms(device) // 2 * 2  # SMs come in pairs.
    stream = _stream_on(device.index, share, devices[: dist.get_rank()].count(own))
    # Torch's grouped GEMM would otherwise start a block for each SM of the whole GPU.
    leave_out = vars(torch._C)["_set_sm_carveout_experimental"]
    leave_out(total - share)
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize()
        leave_out(None)


@cache
def _stream_on(device: int, share: int, index: int) -> Any:
    """On that part of the GPU. Every process gets the same parts."""
    from cuda.bindings import driver  # Only torch's builds for CUDA bring it.

    def call(name: str, *arguments: object) -> Any:
        error, *results = getattr(driver, name)(*arguments)
        if error != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {error.name}.")
        return results[0]

    gpu = call("cuDeviceGet", device)
    whole = call("cuDeviceGetDevResource", gpu, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    count = whole.sm.smCount // share
    parts = call("cuDevSmResourceSplitByCount", count, whole, _IGNORE_SM_COSCHEDULING, share)
    part = call("cuDevResourceGenerateDesc", [parts[index]], 1)
    default = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call("cuGreenCtxCreate", part, gpu, default)
    stream = call(
        "cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0
    )
    return torch.cuda.ExternalStream(int(stream), device)
