"""Reaching another rank's GPU: whether the link will do, and mapping its memory."""

import gc
import uuid
from collections.abc import Callable
from typing import TypeVar

from . import _native

_RELEASE_SECONDS = 2.0

_Result = TypeVar("_Result")


def mapped(map_memory: Callable[..., _Result], *arguments: object, timeout: float) -> _Result:
    """The driver can refuse while we still map what the peer once had at the same address.

    That belongs to an earlier group, which this rank may be slower to collect than the peer was.
    """
    try:
        return map_memory(*arguments)
    except _native.CudaError as error:
        if "ALREADY_MAPPED" not in str(error):
            raise
    gc.collect()
    _native.await_background_releases(min(_RELEASE_SECONDS, timeout / 2))
    try:
        return map_memory(*arguments)
    except _native.CudaError as error:
        raise _native.CudaError(
            f"{error}, perhaps since that rank has destroyed a group's buffers and this one has not"
        ) from None


def link_problem(device: int, own_uuid: str, peer_uuid: str) -> str:
    """Why the kernels cannot use it, or nothing. If nobody can tell, only mapping will."""
    if peer_uuid == own_uuid:
        return ""
    link = _native.link_to(device, peer_uuid) or _ask_nvml(own_uuid, peer_uuid)
    has_access, has_atomics = link or (True, True)
    if not has_access:
        return "there is no peer access between the GPUs"
    return "" if has_atomics else "the link between the GPUs has no atomics, as NVLink would"


def _ask_nvml(*uuids: str) -> tuple[bool, bool] | None:
    """NVML also sees the GPUs that CUDA_VISIBLE_DEVICES hides, as under Ray and Slurm."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(text)}") for text in uuids]
        access, atomics = (
            pynvml.nvmlDeviceGetP2PStatus(*gpus, capability) == pynvml.NVML_P2P_STATUS_OK
            for capability in (pynvml.NVML_P2P_CAPS_INDEX_WRITE, pynvml.NVML_P2P_CAPS_INDEX_ATOMICS)
        )
    except pynvml.NVMLError:
        return None
    return access, atomics
