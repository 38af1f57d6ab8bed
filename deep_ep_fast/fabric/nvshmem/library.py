"""NVSHMEM's host library, through its public C interface."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from deep_ep_reference import BackendUnavailable

_WITH_UNIQUE_ID = 1 << 3
_MAJOR_VERSION = 3
_ID_BYTES, _ATTRIBUTE_BYTES = 128, 144
# The versioned structs nested in nvshmemx_init_attr_t: their offsets and sizes.
_ATTRIBUTE_STRUCTS = ((0, _ATTRIBUTE_BYTES), (16, 128), (24, 24))


def how_to_install() -> str:
    extra = f"cu{str(torch.version.cuda or 13).partition('.')[0]}"
    return f'Install it with: pip install "deep-ep-fast[{extra}]"'


def load_library(name: str) -> Path:
    """The copy that is loaded already, as torch's may be, or else the wheel's."""
    try:
        from cuda import pathfinder

        return Path(str(pathfinder.load_nvidia_dynamic_lib(name).abs_path))
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailable(
            f"a group that spans nodes needs NVIDIA's {name} library "
            f"({str(error).strip().splitlines()[0][:200]}). {how_to_install()}"
        ) from error


class Library:
    """Calls release the GIL. Those that are collective have no deadline."""

    def __init__(self) -> None:
        path = load_library("nvshmem_host")
        self._c = ctypes.CDLL(str(path))
        self.folder = path.resolve().parents[1]
        self._c.nvshmem_malloc.restype = self._c.nvshmem_ptr.restype = c_void_p
        numbers = c_int(), c_int(), c_int()
        self._c.nvshmemx_vendor_get_version_info(*map(ctypes.byref, numbers))
        self.version = ".".join(str(number.value) for number in numbers)
        if numbers[0].value != _MAJOR_VERSION:
            raise BackendUnavailable(
                f"NVSHMEM {_MAJOR_VERSION} is needed, but {path} is {self.version}."
            )

    def has_started(self) -> bool:
        return bool(self._c.nvshmemx_init_status())

    def new_id(self) -> bytes:
        unique = ctypes.create_string_buffer(_version_word(_ID_BYTES), _ID_BYTES)
        _check("nvshmemx_get_uniqueid", self._c.nvshmemx_get_uniqueid(unique))
        return unique.raw

    def join(self, unique_id: bytes, pe: int, num_pes: int) -> None:
        self._id = ctypes.create_string_buffer(unique_id, _ID_BYTES)
        attributes = ctypes.create_string_buffer(_ATTRIBUTE_BYTES)
        for offset, size in _ATTRIBUTE_STRUCTS:
            ctypes.memmove(ctypes.addressof(attributes) + offset, _version_word(size), 4)
        status = self._c.nvshmemx_set_attr_uniqueid_args(pe, num_pes, self._id, attributes)
        _check("nvshmemx_set_attr_uniqueid_args", status)
        status = self._c.nvshmemx_hostlib_init_attr(_WITH_UNIQUE_ID, attributes)
        _check("nvshmemx_hostlib_init_attr", status)

    def register(self, module: int) -> None:
        _check("nvshmemx_cumodule_init", self._c.nvshmemx_cumodule_init(c_void_p(module)))

    def allocate(self, num_bytes: int) -> int:
        """0 if there is no memory."""
        return int(self._c.nvshmem_malloc(c_size_t(num_bytes)) or 0)

    def address_on(self, pe: int, address: int) -> int:
        """0 if that PE's memory is not mapped."""
        return int(self._c.nvshmem_ptr(c_void_p(address), pe) or 0)


@cache
def library() -> Library:
    return Library()


def _version_word(size: int) -> bytes:
    return ((1 << 16) + size).to_bytes(4, "little")


def _check(function: str, status: int) -> None:
    if status != 0:
        raise BackendUnavailable(
            f"{function} failed with status {status}. NVSHMEM has printed why, and prints more "
            "with NVSHMEM_DEBUG=INFO."
        )
