"""NVLink between hosts, as in an NVL72 rack: which GPUs it joins, and whether we may use it."""

import ctypes
import uuid
from contextlib import suppress

from . import _native

_IMEX = (
    "NVLink between hosts needs an IMEX channel that all ranks share: run nvidia-imex, and give "
    "each container /dev/nvidia-caps-imex-channels/channel0."
)


def domain(gpu_uuid: str) -> str:
    """The same for all GPUs that NVLink joins across hosts. Empty for any other."""
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError, ValueError):
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(gpu_uuid)}")
            info = pynvml.c_nvmlGpuFabricInfo_t()
            pynvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))
            # A lone host with NVSwitches has a fabric too, whose cluster is all zeros.
            cluster = bytes(info.clusterUuid)
            if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster):
                return f"{cluster.hex()}/{info.cliqueId}"
    return ""


def problem(device: int) -> str:
    """Why this process cannot share memory through the fabric, or nothing."""
    try:
        _native.try_sharing(device, _native.HandleKind.FABRIC)
    except _native.CudaError as error:
        return f"{error}. {_IMEX}"
    return ""
