"""The checks that a rank makes alone."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from deep_ep_reference import EPError

from ... import settings
from ...cuda import _native, compiler, peers
from ...cuda.stages import architecture_of
from ...diagnosis import dumps
from ...diagnosis.report import some_ranks
from ...rdma.nvshmem.library import library
from .findings import Finding, Status


def examine(device: torch.device) -> list[Finding]:
    findings = [_without_gpu()]
    if device.type == "cuda":
        findings = [_gpu(device), _driver()]
        if findings[0].status == "ok":
            findings += [_compiler(device), _folder("cache", settings.cache_dir(), "CACHE")]
    return [*findings, _folder("dumps", dumps.folder(), "DUMP"), _nvshmem()]


def peer_access(
    device: torch.device, own_uuid: str, neighbours: Mapping[int, str]
) -> list[Finding]:
    """`neighbours` are the other ranks of this host, with their GPUs' UUIDs."""
    problems: dict[str, list[int]] = {}
    for rank, uuid in neighbours.items():
        if problem := peers.link_problem(device.index, own_uuid, uuid):
            problems.setdefault(problem, []).append(rank)
    remedy = (
        "Those ranks count as separate nodes, and talk through the network. `nvidia-smi topo -m` "
        "shows the links. With NVSwitch, see that nvidia-fabricmanager runs."
    )
    warnings = [
        Finding("peer access", "warning", f"toward {some_ranks(ranks)}, {problem}", remedy)
        for problem, ranks in problems.items()
    ]
    shares = own_uuid in neighbours.values()
    detail = "ranks share a GPU, so no link is tested" if shares else "to all GPUs of the host"
    return warnings or [Finding("peer access", "note" if shares else "ok", detail)]


def _without_gpu() -> Finding:
    status: Status = "failed" if settings.backend(None) in ("fast", "check") else "warning"
    if torch.version.cuda is None:
        detail = f"torch {torch.__version__} is built without CUDA"
        return Finding("GPU", status, detail, "For the fast path, install a CUDA build of torch.")
    remedy = "See whether nvidia-smi works here, and look at CUDA_VISIBLE_DEVICES."
    return Finding("GPU", status, "torch sees no CUDA GPU", remedy)


def _gpu(device: torch.device) -> Finding:
    gpu, architecture = torch.cuda.get_device_properties(device), architecture_of(device)
    detail = f"{gpu.name}, sm_{architecture}, {gpu.total_memory / 2**30:.0f} GiB"
    if architecture >= compiler.OLDEST_ARCHITECTURE:
        return Finding("GPU", "ok", detail)
    remedy = (
        f"The kernels need sm_{compiler.OLDEST_ARCHITECTURE} (A100) or later. On this GPU, set "
        "DEEP_EP_FAST_BACKEND=reference."
    )
    return Finding("GPU", "failed", detail, remedy)


def _driver() -> Finding:
    remedy = "Install a newer NVIDIA driver, or a torch that is built for this one."
    try:
        major, minor = divmod(_native.driver_version() // 10, 100)
    except EPError as error:
        return Finding("driver", "failed", str(error), remedy)
    detail = f"for CUDA {major}.{minor}; torch {torch.__version__} has CUDA {torch.version.cuda}"
    if major < int(str(torch.version.cuda).partition(".")[0]):
        return Finding("driver", "failed", detail, remedy)
    return Finding("driver", "ok", detail)


def _compiler(device: torch.device) -> Finding:
    architecture = architecture_of(device)
    try:
        compiler.cubins_for(architecture)
    except EPError as error:
        return Finding("compiler", "failed", str(error), compiler.how_to_install())
    return Finding("compiler", "ok", f"NVRTC builds the kernels for sm_{architecture}")


def _folder(check: str, folder: Path, variable: str) -> Finding:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        is_ours = not folder.is_symlink() and folder.stat().st_uid == os.getuid()
        if variable == "DUMP" and settings.dump_dir() is None and not is_ours:
            raise PermissionError(0, "not a folder of this user's")  # As the dumps' writer finds.
    except OSError as error:
        remedy = f"Set DEEP_EP_FAST_{variable}_DIR to a folder that can be written."
        return Finding(check, "warning", f"{folder}: {error.strerror}", remedy)
    return Finding(check, "ok", str(folder))


def _nvshmem() -> Finding:
    """Only loads the library. The exchange on the fast path tests it."""
    try:
        return Finding("NVSHMEM", "ok", f"{library().version}; used between nodes only")
    except EPError as error:
        return Finding("NVSHMEM", "note", str(error))
