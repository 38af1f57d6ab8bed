"""NVLink between hosts, as in an NVL72 rack: which GPUs it joins, and whether we may use it."""

import ctypes
import uuid
from collections.abc import Sequence
from contextlib import suppress

import torch

from deep_ep_reference import StoreGroup

from . import _native

_IMEX = (
    "NVLink between hosts needs an IMEX channel that all ranks share: run nvidia-imex, and give "
    "each container /dev/nvidia-caps-imex-channels/channel0."
)


class _FabricInfo(ctypes.Structure):
    """NVML's `nvmlGpuFabricInfo_t`. Before 13.615, pynvml's own has the wrong size of UUID."""

    _fields_ = (
        ("clusterUuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_int),
        ("cliqueId", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
    )


def domain(gpu_uuid: str) -> str:
    """The same for all GPUs that NVLink joins across hosts. Empty for any other."""
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError, ValueError):
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(gpu_uuid)}")
            info = _FabricInfo()
            pynvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))
            # A lone host with NVSwitches has a fabric too, whose cluster is all zeros.
            cluster = bytes(info.clusterUuid)
            if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster):
                return f"{cluster.hex()}/{info.cliqueId}"
    return ""


def problems(peers: StoreGroup, hosts: Sequence[str], operation: str, timeout: float) -> list[str]:
    """Collective. Why each rank cannot share memory through the fabric, or nothing.

    Exporting is not enough: hosts may each have a channel, but not the same one.
    """
    device, problem, handle = torch.cuda.current_device(), "", b""
    try:
        ours = _native.trial_memory(device, _native.HandleKind.FABRIC)  # Held until the end.
        handle = ours.handle
    except _native.CudaError as error:
        problem = f"{error}. {_IMEX}"
    handles = peers.gather(operation, handle.hex(), timeout)
    if all(handles):
        try:
            for theirs in dict(zip(hosts, handles, strict=True)).values():  # One of each host.
                if theirs != handles[peers.rank]:
                    _native.try_mapping(device, bytes.fromhex(theirs))
        except _native.CudaError as error:
            problem = f"{error}. {_IMEX}"
    return peers.gather(operation, problem, timeout)
