"""Reaching another rank's GPU: whether the link will do, and mapping its memory."""

import gc
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from ..diagnosis.records import Identity
from . import _native

_RELEASE_SECONDS = 2.0
_SHOW_GPUS = (
    "Under srun, use --gpus-per-node in place of --gpus-per-task, or add "
    "--gres-flags=allow-task-sharing. Give a container all of its host's GPUs."
)
_SHARE_PIDS = "Start the containers with --pid=host, or in Kubernetes with hostPID: true."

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


def link(device: int, own_uuid: str, peer_uuid: str) -> tuple[bool, bool]:
    """Whether there is access, and atomics. If nobody can tell, only mapping will."""
    if peer_uuid == own_uuid:
        return True, True
    return _native.link_to(device, peer_uuid) or _ask_nvml(own_uuid, peer_uuid) or (True, False)


def link_problem(device: int, own_uuid: str, peer_uuid: str) -> str:
    """Why the kernels cannot use it, or nothing."""
    has_access, _ = link(device, own_uuid, peer_uuid)
    return "" if has_access else "there is no peer access between the GPUs"


def accessible_gpus() -> list[str]:
    """Their UUIDs, as "GPU-...". CUDA_VISIBLE_DEVICES hides none, but a cgroup or container does.

    Empty if NVML cannot tell.
    """
    try:
        import pynvml
    except ImportError:
        return []
    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError_NoPermission):
                gpus.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        return gpus
    return []


def isolation(ours: Identity, node: Iterable[Identity]) -> list[tuple[str, str]]:
    """Each reason why CUDA IPC may fail between this rank and those of its node, with a remedy."""
    others = [one for one in node if one.host == ours.host and one.gpu]
    accessible, found = accessible_gpus(), []

    def is_accessible(one: Identity) -> bool:  # An identity has only the start of the UUID.
        return any(gpu.startswith(str(one.gpu).split()[-1]) for gpu in accessible)

    if is_accessible(ours) and (hidden := [one for one in others if not is_accessible(one)]):
        found.append((f"the GPU of rank {hidden[0].rank} is hidden from", _SHOW_GPUS))
    if apart := [one for one in others if one.pid_space != ours.pid_space]:
        found.append((f"rank {apart[0].rank} has another PID namespace than", _SHARE_PIDS))
    return [(f"{problem} this process, and CUDA IPC fails then", way) for problem, way in found]


def _ask_nvml(*uuids: str) -> tuple[bool, bool] | None:
    """NVML also sees the GPUs that CUDA_VISIBLE_DEVICES hides, as under Ray."""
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
