"""deep_ep_fast with a test transport in NVSHMEM's place: a module that conformance can load.

Puts read their source late, and land late and out of order. Links are counted, and can be cut.
With LATE_NETWORK_FAULT, the kernels are compiled with one of `FAULTS` planted in them. With
LATE_NETWORK_RAILS, the links between ranks of different local indices are cut from the start.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch

import deep_ep_fast as ep
from deep_ep_fast import Config, EventHandle, EventOverlap  # noqa: F401
from deep_ep_fast.cuda import _native, compiler, peers, startup
from deep_ep_fast.cuda.launcher import load_kernels
from deep_ep_fast.cuda.stages import COMPILE_SECONDS

FAULTS = {  # A file, and what is replaced in it.
    "a header that counts as the whole call": (
        "decode/exchange.cuh",
        "kWholeCall - operation.num_puts(peer)",
        "kWholeCall",
    ),
    "a send buffer used again too early": (
        "rdma/chunk.cuh",
        "staging() + cell(node_idx) * layout.send_buffer_bytes",
        "staging() + (cell(node_idx) - slot) * layout.send_buffer_bytes",
    ),
}
PAYLOAD_WORD = 0x3F5A3F5A
COUNTERS = ("is_cut", "puts", "signals", "bytes", "payload_bytes", "refused", "tail", "head")

_MAX_PES, _MAX_WINDOWS, _LINK_WORDS = 80, 64, 16 + 8192 * 8


def cubins_for(architecture, num_ranks, fault=None):
    with planted(*FAULTS[fault]) if fault else nullcontext():
        variant = compiler.Variant.between_nodes(num_ranks)
        return compiler.cubins_for(architecture, variant, includes=[Path(__file__).parent])


@contextmanager
def planted(name, right, wrong):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(compiler.source_folder(), Path(folder, "csrc"))
        file = copy / "kernels" / name
        assert file.read_text().count(right) == 1
        file.write_text(file.read_text().replace(right, wrong))
        with mock.patch.object(compiler, "source_folder", return_value=copy):
            yield


class LateNetwork:
    """Implements `Network`."""

    def __init__(self, stages):
        self._stages, self._store_group = stages, stages.store_group
        device, self._size = stages.device, stages.topology.num_ranks
        self.pes = list(range(self._size))
        stages.stage("compiling the kernels", self._compile, COMPILE_SECONDS)
        # Only for its memory, which it can share and frees in the background.
        self._memory = _native.Endpoint(
            device.index, 0, 1, stages.raw_stream, _native.Arena(device.index, 0)
        )
        num_words = 1 + _MAX_PES + _MAX_WINDOWS * (1 + _MAX_PES)
        self.state, self._num_windows = self._memory.add_recv_buffer(8 * num_words)[0], 0
        self._state_words = words_at(self.state, num_words, device).zero_()
        torch.cuda.synchronize()
        links = self._share(8 * self._size * _LINK_WORDS, "start-up", stages.timeout)
        self._write(1, links)
        words = words_at(links[self._store_group.rank], self._size * _LINK_WORDS, device)
        self._links = words.view(self._size, _LINK_WORDS).zero_()
        torch.cuda.synchronize()
        for target in self.off_rail() if "LATE_NETWORK_RAILS" in os.environ else ():
            self.set_cut(target, True)

    def load(self, endpoint):
        return load_kernels(endpoint, self._cubins, compiler.Variant.between_nodes(self._size))[0]

    def allocate(self, num_bytes, operation, timeout):
        bases, topology = self._share(num_bytes, operation, timeout), self._stages.topology
        assert self._num_windows < _MAX_WINDOWS
        self._write(1 + _MAX_PES + self._num_windows * (1 + _MAX_PES), [num_bytes, *bases])
        self._num_windows += 1
        self._write(0, [self._num_windows])
        own_node = topology.nodes[topology.places[topology.rank][0]]
        return [base * (rank in own_node) for rank, base in enumerate(bases)]

    def start_afresh(self, store_group):
        self._store_group = store_group

    def release(self, has_ended):
        self._memory.release()

    def counts(self):
        """Of each link from this rank."""
        return dict(zip(COUNTERS, self._links[:, : len(COUNTERS)].T.tolist(), strict=True))

    def off_rail(self):
        places, rank = self._stages.topology.places, self._store_group.rank
        return [other for other in range(self._size) if places[other][1] != places[rank][1]]

    def set_cut(self, target, is_cut):
        self._links[target, 0] = int(is_cut)
        torch.cuda.synchronize()

    def _compile(self):
        fault = os.environ.get("LATE_NETWORK_FAULT")
        self._cubins = cubins_for(self._stages.architecture, self._size, fault)

    def _share(self, num_bytes, operation, timeout):
        own, handle = self._memory.add_recv_buffer(num_bytes)
        handles = self._store_group.gather(operation, handle.hex(), timeout)
        return [
            own
            if rank == self._store_group.rank
            else peers.mapped(self._memory.map, bytes.fromhex(theirs), timeout=timeout)
            for rank, theirs in enumerate(handles)
        ]

    def _write(self, first, words):
        write_now(self._state_words[first : first + len(words)], torch.tensor(words, device="cpu"))


def words_at(address, count, device):
    import cupy

    memory = cupy.cuda.UnownedMemory(address, 8 * count, None, device.index)
    words = cupy.ndarray(count, cupy.int64, cupy.cuda.MemoryPointer(memory, 0))
    return torch.as_tensor(words, device=device)


def write_now(target, values):
    with torch.cuda.stream(torch.cuda.Stream()):
        target.copy_(values)
        torch.cuda.current_stream().synchronize()


def in_place():
    return mock.patch.object(startup, "start_network", LateNetwork)


def ElasticBuffer(*arguments, **options):
    with in_place():
        return ep.ElasticBuffer(*arguments, **options)


def Buffer(*arguments, **options):
    with in_place():
        return ep.Buffer(*arguments, **options)
