"""Runs one rank's kernels on NVSHMEM's real IBGDA device code, against queues in plain memory.

Nothing reads the queues, so no peer ever answers. What was posted can be looked at afterwards.
"""

import ctypes
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver

from deep_ep_fast.cuda import _native, compiler, stages
from deep_ep_fast.cuda.launcher import Launcher, load_kernels
from deep_ep_fast.rdma.geometry import RdmaGeometry
from deep_ep_fast.rdma.nvshmem import build
from deep_ep_fast.rdma.nvshmem.library import library
from deep_ep_reference import Topology

_HERE = Path(__file__).parent
_HEAP_BYTES, _RING_BYTES = 2 << 30, 256 * 64
_KINDS = {0x08: "write", 0x14: "set", 0x15: "add"}  # By mlx5's opcode. 0 is a no-op.
_SYMBOLS = b"nvshmemi_ibgda_device_state_d", b"nvshmemi_device_state_d"


class Posted(NamedTuple):
    kind: str
    pe: int  # By its key.
    target: int  # An offset in the heap, as is a write's source.
    value: int  # Or a write's bytes.
    source: int = 0


def compile_state(folder):
    includes = [_HERE, library().folder / "include", *build._cuda_headers()]
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", *(f"-I{one}" for one in includes)]
    subprocess.check_call(["c++", *flags, _HERE / "state.cpp", "-o", folder / "state.so"])
    return ctypes.CDLL(folder / "state.so")


class LoneRank:
    """Rank 0, which is a node of its own. `free` is the first byte that its region leaves."""

    def __init__(self, state, num_ranks):
        ranks = tuple(range(1, num_ranks))
        topology = Topology(0, ((0,), *(ranks[i : i + 8] for i in range(0, len(ranks), 8))))
        geometry = RdmaGeometry(topology)
        self.heap = torch.zeros(_HEAP_BYTES, dtype=torch.uint8, device="cuda")
        self.free, self._num_ranks = -(-geometry.region_bytes // 1024) * 1024, num_ranks
        index, base = self.heap.device.index, self.heap.data_ptr()
        endpoint = _native.Endpoint(index, 0, num_ranks, 0, _native.Arena(index, 0))
        table = geometry.topology_table((0, *ranks))
        endpoint.adopt_regions([base] + [0] * len(ranks), table, 0, False)
        cubins = build.cubins_for(stages.architecture_of(self.heap.device), num_ranks)
        kernels, modules = load_kernels(endpoint, cubins, compiler.Variant.between_nodes(num_ranks))
        endpoint.set_kernels(kernels)
        self.launcher = Launcher(endpoint, topology, index)
        self.launcher.reset(2, 0, 10)

        sizes = (ctypes.c_size_t * 3).in_dll(state, "sizes")
        image, *states = (torch.zeros(size, dtype=torch.uint8) for size in sizes)
        self._image = image.cuda()
        pointers = [ctypes.c_void_p(one.data_ptr()) for one in (image, *states, self._image)]
        state.fill(*pointers, num_ranks, ctypes.c_void_p(base), ctypes.c_size_t(_HEAP_BYTES))
        self._image.copy_(image)
        for program in ("throughput", "decode"):
            for symbol, value in zip(_SYMBOLS, states, strict=True):
                _, address, size = driver.cuModuleGetGlobal(modules[program], symbol)
                assert size == len(value), symbol
                driver.cuMemcpyHtoD(address, value.data_ptr(), size)
        torch.cuda.synchronize()

    def queues(self):
        """What each PE's queue pair holds."""
        rings = self._image[: self._num_ranks * _RING_BYTES].cpu().view(-1, _RING_BYTES)
        return [list(self._parse(ring.numpy().tobytes())) for ring in rings]

    def _parse(self, ring):
        at = 0
        while num_segments := ring[at + 7]:  # Of 16 bytes, in slots of 64.
            target, pe = struct.unpack_from(">QI", ring, at + 16)
            if (kind := _KINDS.get(ring[at + 3])) == "write" and ring[at + 32] & 0x80:
                yield Posted("set", pe, target, *struct.unpack_from("<Q", ring, at + 36))  # Inline.
            elif kind == "write":
                num_bytes, source = struct.unpack_from(">I4xQ", ring, at + 32)
                yield Posted(kind, pe, target, num_bytes, source - self.heap.data_ptr())
            elif kind is not None:
                yield Posted(kind, pe, target, *struct.unpack_from(">Q", ring, at + 32))
            at += -(-num_segments // 4) * 64
