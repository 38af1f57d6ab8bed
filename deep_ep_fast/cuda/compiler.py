"""Compiles the kernels with NVRTC, through CuPy's binding, and caches the result on disk."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from deep_ep_reference import BackendUnavailable

from .. import settings

logger = logging.getLogger("deep_ep_fast")

PROGRAMS = {  # Source files, and their kernels.
    "throughput": (
        "announce",
        "layout_int32",
        "layout_int64",
        "plan",
        "scatter",
        "gather_bfloat16",
        "gather_float16",
        "gather_float32",
    ),
    "low_latency": ("low_latency_dispatch", "low_latency_combine", "mask"),
    "slots": (
        *("describe_slots", "count_slots", "number_slots", "arrange_slots"),
        *("sum_expanded", "address_returns", "index_returns", "sum_returns"),
    ),
    "slot_decode": ("decode_dispatch", "decode_combine", "decode_any_combine"),
}
OLDEST_ARCHITECTURE = 80
# Stated in full, since exact sums depend on them. CuPy's own RawModule would flush denormals.
_FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "-default-device")
_LOG_LINES = 12
_DIGEST_BYTES = hashlib.sha256().digest_size


def source_folder() -> Path:
    """csrc/: inside the package once installed, and beside it in a checkout."""
    here = Path(__file__).resolve().parent
    return here / "csrc" if (here / "csrc").is_dir() else here.parents[1] / "csrc"


def cubins_for(architecture: int, programs: Collection[str] = PROGRAMS) -> dict[str, bytes]:
    """Each program, for a GPU of compute capability `architecture` / 10. They compile at once."""
    with ThreadPoolExecutor(len(programs)) as threads:
        cubins = threads.map(partial(cubin_for, architecture), programs)
        return dict(zip(programs, cubins, strict=True))


def cubin_for(
    architecture: int,
    program: str,
    flags: Sequence[str] = (),
    includes: Sequence[Path] = (),
    link: Callable[[bytes], bytes] | None = None,
    version: str = "",
) -> bytes:
    """`includes[0]` counts among the sources. `version` names all else that matters."""
    if architecture < OLDEST_ARCHITECTURE:
        raise BackendUnavailable(
            f"this GPU is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} (A100) "
            'or later. backend="reference" runs on any GPU.'
        )
    nvrtc, root = _nvrtc(), source_folder()
    flags = (f"--gpu-architecture=sm_{architecture}", *_FLAGS, *flags)
    key = hashlib.sha256(repr((nvrtc.getVersion(), flags, program, version)).encode())
    sources = [*sorted(root.glob("*.h")), *sorted(root.glob("kernels/**/*.cu*"))]
    for source in [*sources, *(sorted(includes[0].glob("*.cuh")) if includes else ())]:
        key.update(source.name.encode() + source.read_bytes())
    path = settings.cache_dir() / f"sm_{architecture}-{key.hexdigest()[:32]}.kernels"
    cubin = _read_cached(path)
    if cubin is None:
        cubin = _compile(nvrtc, architecture, (*flags, *(f"-I{one}" for one in includes)), program)
        cubin = cubin if link is None else link(cubin)
        _write_cached(path, cubin)
    return cubin


def _nvrtc() -> Any:
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailable(
            f"CuPy and NVRTC are needed to compile the kernels ({error}). "
            "Install this package with the extra that matches torch's CUDA: [cu12] or [cu13]."
        ) from error
    return nvrtc


def _compile(nvrtc: Any, architecture: int, flags: tuple[str, ...], name: str) -> bytes:
    if architecture not in nvrtc.getSupportedArchs():
        major, minor = nvrtc.getVersion()
        raise BackendUnavailable(
            f"NVRTC {major}.{minor} does not know sm_{architecture}. Install a newer one."
        )
    main = source_folder() / "kernels" / f"{name}.cu"
    program = nvrtc.createProgram(main.read_text(), main.name, [], [])
    try:
        nvrtc.compileProgram(program, [*flags, f"-I{main.parent}"])
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy cuts it off, as from a string.
    except nvrtc.NVRTCError as error:
        log = "\n".join(nvrtc.getProgramLog(program).splitlines()[:_LOG_LINES])
        raise BackendUnavailable(f"the kernels do not compile ({error}):\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def _read_cached(path: Path) -> bytes | None:
    """An entry starts with its own digest, because a damaged cubin can crash the driver."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    cubin = entry[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == entry[:_DIGEST_BYTES] else None


def _write_cached(path: Path, cubin: bytes) -> None:
    """Renaming is atomic, so any number of ranks may fill the cache at once, without a lock."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        os.replace(draft, path)
    except OSError as error:
        logger.warning("Kernels are not cached (%s). Set DEEP_EP_FAST_CACHE_DIR.", error)
        with suppress(OSError):
            draft.unlink()
