"""NVSHMEM's host library, through its public C interface.

This uses ctypes, because NVIDIA's nvshmem4py (0.1.1 to 0.4.1) holds the GIL in `nvshmem_malloc`.
That call is a barrier, so a dead peer would freeze every Python thread here, including the one that
keeps the deadline. ctypes releases the GIL in every call.
"""

import ctypes
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint8, c_void_p
from functools import cache
from pathlib import Path

from deep_ep_reference import BackendUnavailable
from deep_ep_reference.validation import first_line

from ...cuda._native import NETWORK_PAGE_BYTES
from ...cuda.compiler import how_to_install

_INIT_WITH_UNIQUEID = 1 << 3
_MAJOR_VERSION = 3
_STATUS_INITIALIZED = 2  # Below it: not started, and bootstrapped only. Above it: on a shared GPU.
_NO_INTERFACE = 73  # An exit status that Python itself does not use.
_MAKE_AN_ID = f"""
import ctypes, os, sys
unique_id = ctypes.create_string_buffer(bytes.fromhex(sys.argv[2]))
os._exit({_NO_INTERFACE} if ctypes.CDLL(sys.argv[1]).nvshmemx_get_uniqueid(unique_id) else 0)
"""


class _Versioned(ctypes.Structure):
    """NVSHMEM's structs begin with their version, here 1, and their size."""

    def __init__(self, **fields: object) -> None:
        super().__init__(version=(1 << 16) + ctypes.sizeof(self), **fields)


class _UniqueId(_Versioned):  # nvshmemx_uniqueid_v1
    _fields_ = (("version", c_int), ("internal", c_uint8 * 124))


class _UniqueIdArgs(_Versioned):  # nvshmemx_uniqueid_args_v1
    _fields_ = (("version", c_int), ("id", c_void_p), ("myrank", c_int), ("nranks", c_int))


class _InitArgs(_Versioned):  # nvshmemx_init_args_v1
    _fields_ = (("version", c_int), ("uid_args", _UniqueIdArgs), ("content", c_uint8 * 96))


class _InitAttr(_Versioned):  # nvshmemx_init_attr_v1
    _fields_ = (("version", c_int), ("mpi_comm", c_void_p), ("args", _InitArgs))


class Library:
    """`join`, `allocate` and `finalize` are collective, and have no deadline of their own."""

    def __init__(self) -> None:
        self._path = path = _find_library()
        self._modules: list[int] = []
        self._c = ctypes.CDLL(str(path))
        self.folder = path.resolve().parents[1]
        self._c.nvshmem_align.restype = self._c.nvshmem_ptr.restype = c_void_p
        numbers = c_int(), c_int(), c_int()
        self._c.nvshmemx_vendor_get_version_info(*map(byref, numbers))
        self.version = ".".join(str(number.value) for number in numbers)
        self.release = numbers[0].value, numbers[1].value
        if self.release[0] != _MAJOR_VERSION:
            raise BackendUnavailable(
                f"NVSHMEM {_MAJOR_VERSION} is needed, but {path} is {self.version}."
            )

    def has_started(self) -> bool:
        return bool(self._c.nvshmemx_init_status())

    def finds_an_interface(self, variables: Mapping[str, str]) -> bool:
        """Whether the bootstrap does, under these variables. If not, `join` would crash.

        Making an id shows it, but in a child: a process that has made one can join no other.
        """
        arguments = str(self._path), bytes(_UniqueId()).hex()
        command = [sys.executable, "-I", "-S", "-c", _MAKE_AN_ID, *arguments]
        with suppress(OSError, subprocess.TimeoutExpired):  # Then only `join` will tell.
            child = subprocess.run(command, env=variables, capture_output=True, timeout=10)
            return child.returncode != _NO_INTERFACE
        return True

    def new_id(self) -> bytes:
        unique_id = _UniqueId()
        self._call("nvshmemx_get_uniqueid", byref(unique_id))
        return bytes(unique_id)

    def join(self, unique_id: bytes, pe: int, num_pes: int) -> None:
        self._id = _UniqueId.from_buffer_copy(unique_id)  # NVSHMEM is given only a pointer to it.
        attr = _InitAttr(args=_InitArgs(uid_args=_UniqueIdArgs()))
        self._call("nvshmemx_set_attr_uniqueid_args", pe, num_pes, byref(self._id), byref(attr))
        self._call("nvshmemx_hostlib_init_attr", _INIT_WITH_UNIQUEID, byref(attr))
        # That call also succeeds if only the bootstrap has. The next would try again, and exit.
        if self._c.nvshmemx_init_status() < _STATUS_INITIALIZED:
            raise BackendUnavailable(
                "NVSHMEM has met the other ranks, but cannot set up the GPU or the network. Look "
                "at NVSHMEM_HCA_LIST and NVSHMEM_IB_GID_INDEX, and for a GPUDirect driver "
                "(nvidia-peermem or DMA-BUF). NVSHMEM_DEBUG=INFO shows why."
            )

    def finalize(self) -> None:
        """Frees the heap, and lets this process join another world. No kernel may be running."""
        while self._modules:
            self._call("nvshmemx_cumodule_finalize", c_void_p(self._modules.pop()))
        self._c.nvshmemx_hostlib_finalize()

    def register(self, module: int) -> None:
        """Lets the kernels of a loaded CUmodule call NVSHMEM."""
        self._call("nvshmemx_cumodule_init", c_void_p(module))
        self._modules.append(module)

    def allocate(self, num_bytes: int) -> int:
        """The address of a page in the symmetric heap, or 0 if there is no memory.

        NVSHMEM aligns the address, not the offset in the heap. A heap is known to start on a page
        and no more, so a larger alignment could give each PE another offset.
        """
        return int(self._c.nvshmem_align(c_size_t(NETWORK_PAGE_BYTES), c_size_t(num_bytes)) or 0)

    def address_on(self, pe: int, address: int) -> int:
        """Where this process sees that PE's copy of `address`, or 0 if it is not mapped."""
        return int(self._c.nvshmem_ptr(c_void_p(address), pe) or 0)

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._c, function)(*arguments)) != 0:
            raise BackendUnavailable(
                f"{function} failed with status {status}. NVSHMEM has printed why, and prints more "
                "with NVSHMEM_DEBUG=INFO."
            )


def transports() -> set[str]:
    """The network transports that have started, as "ibgda". NVSHMEM unloads one that fails to."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return set(re.findall(r"/nvshmem_transport_(\w+)\.so", mapped))


@cache
def library() -> Library:
    return Library()


def _find_library() -> Path:
    """The copy that is loaded already, as torch's may be, or else the wheel's."""
    try:
        from cuda import pathfinder

        return Path(str(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path))
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendUnavailable(
            f"a group that spans nodes needs NVSHMEM ({first_line(error)[:200]}). "
            + how_to_install()
        ) from error
