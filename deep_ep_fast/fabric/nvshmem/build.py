"""Compiles the kernels against NVSHMEM's headers, and links them with its device library."""

import ctypes
import importlib.util
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import partial
from pathlib import Path

from deep_ep_reference import BackendUnavailable

from ...cuda import compiler
from .library import how_to_install, library, load_library

_CUBIN, _HOST_LIBRARY = 1, 6  # Kinds of input to nvJitLink.


def cubin_for(architecture: int) -> bytes:
    nvshmem = library()
    archive, headers = nvshmem.folder / "lib" / "libnvshmem_device.a", nvshmem.folder / "include"
    if not (archive.is_file() and (headers / "nvshmem.h").is_file()):
        raise BackendUnavailable(
            f"the NVSHMEM in {nvshmem.folder} lacks its headers or libnvshmem_device.a. "
            + how_to_install()
        )
    transport = compiler.source_folder() / "kernels" / "fabric" / "transport"
    return compiler.cubin_for(
        architecture,
        "fabric",
        flags=["-rdc=true", "--maxrregcount=128"],
        includes=[transport, headers, *_cuda_headers()],
        link=partial(_link, architecture, archive),
        version=f"NVSHMEM {nvshmem.version}",
    )


def _cuda_headers() -> list[Path]:
    """NVSHMEM's include CUDA's runtime headers and libcu++, of which CuPy has a copy."""
    from cuda import pathfinder

    runtime, cupy = (
        pathfinder.find_nvidia_header_directory("cudart"),
        importlib.util.find_spec("cupy"),
    )
    if runtime is None or cupy is None or cupy.origin is None:
        raise BackendUnavailable(f"CUDA's runtime headers are not found. {how_to_install()}")
    return [Path(cupy.origin).parent / "_core/include/cupy/_cccl/libcudacxx", Path(runtime)]


def _link(architecture: int, archive: Path, cubin: bytes) -> bytes:
    linker, handle = ctypes.CDLL(str(load_library("nvJitLink"))), c_void_p()

    def read(what: str) -> bytes:
        size = c_size_t()
        getattr(linker, f"nvJitLinkGet{what}Size")(handle, byref(size))
        data = ctypes.create_string_buffer(size.value + 1)
        getattr(linker, f"nvJitLinkGet{what}")(handle, data)
        return data.raw

    options = (c_char_p * 1)(f"-arch=sm_{architecture}".encode())
    try:
        status = (
            linker.nvJitLinkCreate(byref(handle), len(options), options)
            or linker.nvJitLinkAddData(handle, _CUBIN, cubin, c_size_t(len(cubin)), b"kernels")
            or linker.nvJitLinkAddFile(handle, _HOST_LIBRARY, bytes(archive))
            or linker.nvJitLinkComplete(handle)
        )
        if status != 0:
            log = read("ErrorLog").rstrip(b"\0").decode(errors="replace").strip()[:600]
            raise BackendUnavailable(
                f"the kernels do not link with NVSHMEM for sm_{architecture} ({log or status}). "
                "nvJitLink must be no older than NVRTC, and NVSHMEM must know this GPU."
            )
        return read("LinkedCubin")
    finally:
        linker.nvJitLinkDestroy(byref(handle))
