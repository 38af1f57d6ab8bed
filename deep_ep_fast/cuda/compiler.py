"""Compiles the kernels with NVRTC, through CuPy's binding, and caches the result on disk."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deep_ep_reference import BackendUnavailable

from .. import settings

logger = logging.getLogger("deep_ep_fast")

PROGRAMS = {  # Source files, and the kernels that every variant has.
    "throughput": (
        *("exchange_headers", "layout_int32", "layout_int64", "plan", "scatter"),
        *("gather_bfloat16", "gather_float16", "gather_float32"),
    ),
    "decode": (
        *("decode_dispatch", "decode_combine", "padded_dispatch", "padded_combine"),
        *("fp4_dispatch", "head_start", "mask"),
    ),
    "local": (
        *("expand", "reduce", "address_returns", "index_returns", "sum_nodes", "sum_returns"),
        "balance",
    ),
}
OLDEST_ARCHITECTURE = 80
# Stated in full, since exact sums depend on them. CuPy's own RawModule would flush denormals.
_FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "-default-device")
_LOG_LINES = 12
_DIGEST_BYTES = hashlib.sha256().digest_size


class Variant(NamedTuple):
    """The kind of group that kernels are compiled for. csrc/kernels/common/ranks.cuh reads it."""

    rank_words: int = 1
    has_network: bool = False
    peer_atomics: bool = True

    @staticmethod
    def one_node(num_ranks: int, peer_atomics: bool = True) -> "Variant":
        return Variant((num_ranks + 31) // 32, False, peer_atomics)

    @staticmethod
    def between_nodes(num_ranks: int) -> "Variant":
        return Variant(1 << ((num_ranks - 1) // 32).bit_length(), True, False)

    def flags(self) -> list[str]:
        return [f"-D{name.upper()}={value:d}" for name, value in self._asdict().items()]

    def kernels(self, program: str) -> tuple[str, ...]:
        own = ("open_move", "close_move") if self.has_network else ("gather_expanded",)
        return PROGRAMS[program] + own * (program == "throughput")


ONE_NODE = Variant()


def how_to_install() -> str:
    """Advice that names the extra for torch's version of CUDA."""
    extra = f"cu{str(torch.version.cuda or 13).partition('.')[0]}"
    return f'Install what is missing with: pip install "deep-ep-fast[{extra}]"'


def source_folder() -> Path:
    """csrc/: inside the package once installed, and beside it in a checkout."""
    here = Path(__file__).resolve().parent
    return here / "csrc" if (here / "csrc").is_dir() else here.parents[1] / "csrc"


def cubins_for(architecture: int, variant: Variant = ONE_NODE, **options: Any) -> dict[str, bytes]:
    """Compiles the programs in parallel. `architecture` is such as 90, for sm_90.

    The options are those of `cubin_for`. The local kernels reach no peer, and are always the same.
    """

    def compile_one(program: str) -> bytes:
        if program == "local":
            return cubin_for(architecture, program)
        return cubin_for(architecture, program, variant, **options)

    with ThreadPoolExecutor(len(PROGRAMS)) as threads:
        return dict(zip(PROGRAMS, threads.map(compile_one, PROGRAMS), strict=True))


def cubin_for(
    architecture: int,
    program: str,
    variant: Variant = ONE_NODE,
    flags: Sequence[str] = (),
    includes: Sequence[Path] = (),
    link: Callable[[bytes], bytes] | None = None,
    version: str = "",
) -> bytes:
    """Compiles kernels/`program`.cu and passes it through `link`, unless the result is cached.

    The cache key covers the flags, NVRTC's version, csrc/ and the headers in `includes[0]`.
    `version` must identify the other includes, and whatever `link` adds.
    """
    if architecture < OLDEST_ARCHITECTURE:
        raise BackendUnavailable(
            f"this GPU is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} (A100) "
            'or later. backend="reference" runs on any GPU.'
        )
    nvrtc, root = _nvrtc(), source_folder()
    flags = (f"--gpu-architecture=sm_{architecture}", *_FLAGS, *variant.flags(), *flags)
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
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailable(
            f"CuPy and NVRTC are needed to compile the kernels ({error}). {how_to_install()}"
        ) from error
    return cupy.cuda.nvrtc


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
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, a NUL.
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
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        os.replace(temporary, path)
    except OSError as error:
        logger.warning("Kernels are not cached (%s). Set DEEP_EP_FAST_CACHE_DIR.", error)
        with suppress(OSError):
            temporary.unlink()
