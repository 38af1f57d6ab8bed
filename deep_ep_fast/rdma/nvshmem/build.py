"""Compiles the kernels against NVSHMEM's headers, and links them with its device library."""

from functools import partial
from pathlib import Path

from deep_ep_reference import BackendUnavailable
from deep_ep_reference.validation import first_line

from ...cuda import compiler
from .library import library


def cubins_for(architecture: int, num_ranks: int) -> dict[str, bytes]:
    nvshmem = library()
    archive, headers = nvshmem.folder / "lib" / "libnvshmem_device.a", nvshmem.folder / "include"
    if not (archive.is_file() and (headers / "nvshmem.h").is_file()):
        raise BackendUnavailable(
            f"the NVSHMEM in {nvshmem.folder} lacks its headers or libnvshmem_device.a. "
            + compiler.how_to_install()
        )
    transport = compiler.source_folder() / "kernels" / "transport"
    return compiler.cubins_for(
        architecture,
        compiler.Variant.between_nodes(num_ranks),
        flags=["-rdc=true", "--maxrregcount=128"],
        includes=[transport, headers, *_cuda_headers()],
        link=partial(_link, architecture, archive),
        version=f"NVSHMEM {nvshmem.version}",
    )


def _cuda_headers() -> list[Path]:
    """NVSHMEM's headers include libcu++, which is part of CCCL, and the CUDA runtime's."""
    from cuda import pathfinder

    found = {name: pathfinder.find_nvidia_header_directory(name) for name in ("cccl", "cudart")}
    if missing := [name for name, folder in found.items() if folder is None]:
        raise BackendUnavailable(
            f"a group that spans nodes needs CUDA's {' and '.join(missing)} headers. "
            + compiler.how_to_install()
        )
    return [Path(folder) for folder in found.values()]


def _link(architecture: int, archive: Path, cubin: bytes) -> bytes:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()  # Loads the library.
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailable(
            "a group that spans nodes needs cuda-bindings and nvJitLink "
            f"({first_line(error)[:200]}). {compiler.how_to_install()}"
        ) from error

    linker = 0
    try:
        linker = nvjitlink.create(1, [f"-arch=sm_{architecture}"])
        nvjitlink.add_data(linker, nvjitlink.InputType.CUBIN, cubin, len(cubin), "kernels")
        nvjitlink.add_file(linker, nvjitlink.InputType.LIBRARY, str(archive))
        nvjitlink.complete(linker)
        linked = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, linked)
        return bytes(linked)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker) if linker else 0)
        if log:
            nvjitlink.get_error_log(linker, log)
        cause = log.rstrip(b"\0").decode(errors="replace").strip()[:600] or error
        raise BackendUnavailable(
            f"the kernels do not link with NVSHMEM for sm_{architecture} ({cause}). "
            "nvJitLink must be no older than NVRTC, and NVSHMEM must know this GPU."
        ) from error
    finally:
        if linker:
            nvjitlink.destroy(linker)
