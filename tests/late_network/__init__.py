"""deep_ep_fast with a test transport in NVSHMEM's place: a module that conformance can load.

Puts read their source late, and land late and out of order. Links are counted, and can be cut.
With LATE_NETWORK_FAULT, the kernels are compiled with one of `FAULTS` planted in them.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import cupy
import torch

import deep_ep_fast as ep
from deep_ep_fast import Config, EventHandle, EventOverlap  # noqa: F401
from deep_ep_fast.cuda import _native, compiler, peers
from deep_ep_fast.cuda.launcher import load_kernels
from deep_ep_fast.cuda.stages import COMPILE_SECONDS
from deep_ep_fast.fabric import startup
from deep_ep_fast.fabric.network import KERNELS

FAULTS = {  # A file, and what is replaced in it.
    "no fence": ("net.cuh", "if (crosses_nodes && lane_id() == 0) transport::fence(fabric);", ""),
    "an outbox used again too early": (
        "chunk.cuh",
        "staging() + cell(node) * layout.outbox_bytes",
        "staging() + (cell(node) - slot) * layout.outbox_bytes",
    ),
}
PAYLOAD_WORD = 0x3F5A3F5A
COUNTERS = ("is_cut", "puts", "sets", "bytes", "payload_bytes", "refused", "tail", "head")

_MAX_PES, _MAX_WINDOWS, _LINK_WORDS = 64, 64, 16 + 8192 * 8


def cubin_for(architecture, fault=None):
    with planted(*FAULTS[fault]) if fault else nullcontext():
        return compiler.cubin_for(architecture, "fabric", includes=[Path(__file__).parent])


@contextmanager
def planted(name, right, wrong):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(compiler.source_folder(), Path(folder, "csrc"))
        file = copy / "kernels" / "fabric" / name
        assert file.read_text().count(right) == 1
        file.write_text(file.read_text().replace(right, wrong))
        with mock.patch.object(compiler, "source_folder", return_value=copy):
            yield


class LateNetwork:
    """Implements `Network`."""

    def __init__(self, stages, geometry):
        self._stages, self._roll, self._mates = stages, stages.roll, geometry.mates
        device, self._size = stages.device, stages.topology.num_ranks
        self.pes = list(range(self._size))
        stages.stage("compiling the kernels", self._compile, COMPILE_SECONDS)
        # Only for its memory, which it can share and frees in the background.
        self._memory = _native.Endpoint(
            device.index, 0, 1, stages.raw_stream, _native.Arena(device.index, 0)
        )
        self._office = torch.zeros(
            2 + _MAX_PES + _MAX_WINDOWS * (1 + _MAX_PES), dtype=torch.int64, device=device
        )
        self.state, self._num_windows = self._office.data_ptr(), 0
        links = self._share(8 * self._size * _LINK_WORDS, "start-up", stages.timeout)
        self._write(2, links)
        memory = cupy.cuda.UnownedMemory(
            links[self._roll.rank], 8 * self._size * _LINK_WORDS, None, device.index
        )
        words = cupy.ndarray(
            (self._size, _LINK_WORDS), cupy.int64, cupy.cuda.MemoryPointer(memory, 0)
        )
        self._links = torch.as_tensor(words, device=device).zero_()
        torch.cuda.synchronize()

    def load(self, endpoint):
        return load_kernels(endpoint, self._cubin, KERNELS)[0]

    def allocate(self, num_bytes, operation, timeout):
        bases, window = self._share(num_bytes, operation, timeout), _native.Window()
        assert self._num_windows < _MAX_WINDOWS
        self._write(2 + _MAX_PES + self._num_windows * (1 + _MAX_PES), [num_bytes, *bases])
        self._num_windows += 1
        self._write(1, [self._num_windows])
        window.own, window.mates = bases[self._roll.rank], [bases[mate] for mate in self._mates]
        return window

    def start_afresh(self, roll):
        """What is still queued stays so, and may land after the recovery."""
        self._roll = roll

    def release(self, has_ended):
        self._memory.release()

    def counts(self):
        """Of each link from this rank."""
        return dict(zip(COUNTERS, self._links[:, : len(COUNTERS)].T.tolist(), strict=True))

    def set_cut(self, target, is_cut):
        self._links[target, 0] = int(is_cut)
        torch.cuda.synchronize()

    def _compile(self):
        self._cubin = cubin_for(self._stages.architecture, os.environ.get("LATE_NETWORK_FAULT"))

    def _share(self, num_bytes, operation, timeout):
        own, handle = self._memory.add_inbox(num_bytes)
        handles = self._roll.gather(operation, handle.hex(), timeout)
        return [
            own
            if rank == self._roll.rank
            else peers.mapped(self._memory.map, bytes.fromhex(theirs), timeout=timeout)
            for rank, theirs in enumerate(handles)
        ]

    def _write(self, first, words):
        with torch.cuda.stream(torch.cuda.Stream()):
            self._office[first : first + len(words)] = torch.tensor(words, device="cpu")
            torch.cuda.current_stream().synchronize()


def in_place():
    return mock.patch.object(startup, "start_network", LateNetwork)


def ElasticBuffer(*arguments, **options):
    with in_place():
        return ep.ElasticBuffer(*arguments, **options)


def Buffer(*arguments, **options):
    with in_place():
        return ep.Buffer(*arguments, **options)
