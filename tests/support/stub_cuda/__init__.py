"""Runs the real host path and the real kernels on a CPU, with torch's streams and pools faked.

It is also a module that the conformance suite can load. `install` changes its process for good.
"""

import ctypes
import itertools
import json
import os
import re
import shutil
import subprocess
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import deep_ep_fast as ep
import late_network
from deep_ep_fast import Config, EventHandle, EventOverlap  # noqa: F401
from deep_ep_fast.cuda import _native, compiler, torch_calls

PAGE_BYTES, NUM_SMS = 2 << 20, 17
_HERE, _empty_on_cpu = Path(__file__).parent, torch._C._dynamo.guards._empty_strided_cpu
_FENCE = b"\xa5" * 64  # It follows each tensor, and no kernel may write there.


VARIANTS = (
    compiler.ONE_NODE,
    compiler.Variant(peer_atomics=False),
    compiler.Variant.between_nodes(2),
)


def _library(folder, program, variant=compiler.ONE_NODE):
    return "".join([f"{folder}/{program}", *variant.flags()])


def build(folder, variants=VARIANTS):
    """Returns the variables that a process needs for `install`."""
    csrc = shutil.copytree(compiler.source_folder(), folder / "csrc", dirs_exist_ok=True)
    shutil.copy(_HERE / "ptx.cuh", csrc / "kernels" / "common")
    for path in csrc.glob("kernels/**/*.cu*"):  # All kernels then have the same signature.
        path.write_text(re.sub(r"__grid_constant__ (\w+)", r"\1&", path.read_text()))
    compile_ = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{csrc}"]
    driver = [_HERE / "driver.cpp", _HERE / "warps.cpp", "-O2", "-Wl,-soname,libcuda.so.1"]
    options = ["-Og", "-ffp-contract=off", "-fwrapv", "-include", _HERE / "kernels.h", "-xc++"]
    options += [f"-I{csrc / 'kernels'}", f"-I{Path(late_network.__file__).parent}"]
    programs = [
        ("local", compiler.ONE_NODE),
        *itertools.product(("decode", "throughput"), variants),
    ]
    commands = [
        [
            *compile_,
            *options,
            *variant.flags(),
            csrc / "kernels" / f"{name}.cu",
            "-o",
            _library(folder, name, variant),
        ]
        for name, variant in programs
    ]
    with ThreadPoolExecutor(2) as threads:
        commands.append([*compile_, *driver, "-ldl", "-o", folder / "libcuda.so.1"])
        list(threads.map(subprocess.check_call, commands))
    return {"STUB_DRIVER": str(folder)}


class Stream:
    """Its id is its raw handle too."""

    device, device_index, device_type = torch.device("cuda", 0), 0, 1
    _ids = itertools.count(16, 16)

    def __init__(self, index=0, priority=0, stream_id=None, **_):
        self.stream_id = self.cuda_stream = next(self._ids) if stream_id is None else stream_id

    def wait_stream(self, other):
        (event := Event()).record(other)
        event.wait(self)

    def query(self):
        return True


class Event:
    def record(self, stream):
        self._stream = stream.stream_id

    def wait(self, stream):
        install().log({"name": "wait", "stream": stream.stream_id, "for": self._stream})


class StubGpu:
    def __init__(self, folder):
        self._driver = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
        self._host = ctypes.CDLL(_native.__file__)
        self.capture = ctypes.c_int.in_dll(self._driver, "capture")  # Its number, or 0.
        self._driver.take_events.restype = ctypes.c_char_p
        self._driver.claim.restype, self._driver.bytes_held.restype = (
            ctypes.c_void_p,
            ctypes.c_uint64,
        )
        self.stream, self.recorded = 0, []  # The current one, and what `record_stream` has got.
        self._events, self.destroy_graphs = [], self._driver.destroy_graphs
        self._pool, self._pool_users, self._cached = None, Counter(), defaultdict(list)

    def variable(self, name):
        """One that driver.cpp has for the tests."""
        return ctypes.c_int.in_dll(self._driver, name)

    def is_capturing(self):
        return self.capture.value != 0

    @contextmanager
    def capturing(self):
        """The kernels run all the same."""
        self.capture.value = 1
        try:
            yield
        finally:
            self.capture.value = 0

    def bytes_held(self, are_own=True):
        return self._driver.bytes_held(are_own)

    def log(self, *events):
        self._events += [*map(json.loads, self._driver.take_events().splitlines()), *events]

    def take_events(self):
        self.log()
        events, self._events = self._events, []
        return events

    def empty(self, shape, strides, dtype):
        with torch_calls.unseen():
            tensor = _empty_on_cpu(shape, strides, dtype)
            if num_bytes := tensor.untyped_storage().nbytes():
                tensor.set_(self._storage(num_bytes), 0, shape, strides)
        return tensor

    def new_pool(self, _allocator):
        pool = 0, len(self._pool_users) + 1
        self._pool_users[pool] = 1
        return SimpleNamespace(id=pool)

    def begin_pool(self, _index, pool):
        assert self._pool is None and self._pool_users[pool] > 0
        self._pool = pool
        self._pool_users[pool] += 1

    def end_pool(self, _index, pool):
        assert self._pool == pool
        self._pool = None

    def release_pool(self, _index, pool):
        assert self._pool_users[pool] > 0
        self._pool_users[pool] -= 1

    def empty_cache(self):
        for (pool, _), blocks in self._cached.items():
            while blocks and self._pool_users[pool] == 0:
                self._host.deep_ep_fast_free(ctypes.c_void_p(blocks.pop()[0]), 0, 0, None)

    def _storage(self, num_bytes):
        if self._pool is None:
            cached = []
            owner = torch.empty(num_bytes + len(_FENCE), dtype=torch.uint8)
            block = owner.data_ptr(), owner
        else:
            cached = self._cached[self._pool, self.stream]
            block = self._block(cached, num_bytes + len(_FENCE))
        memory = (ctypes.c_char * num_bytes).from_address(block[0])
        ctypes.memmove(block[0] + num_bytes, _FENCE, len(_FENCE))

        def free():
            if ctypes.string_at(block[0] + num_bytes, len(_FENCE)) != _FENCE:
                print(f"a tensor of {num_bytes} bytes was overrun", flush=True)
                os.abort()
            cached.append(block)

        weakref.finalize(memory, free).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()

    def _block(self, cached, num_bytes):
        """As torch, this caches by pool and by stream. It splits no block."""
        if fitting := [block for block in cached if block[1] >= num_bytes]:
            cached.remove(block := min(fitting, key=lambda block: block[::-1]))
            return block
        size = num_bytes + -num_bytes % PAGE_BYTES
        address = self._driver.claim(self._host.deep_ep_fast_allocate, ctypes.c_size_t(size))
        if address is None:
            raise RuntimeError("the arena has refused")
        return address, size


@cache
def install():
    gpu = StubGpu(folder := os.environ["STUB_DRIVER"])
    properties = SimpleNamespace(
        multi_processor_count=NUM_SMS, total_memory=80 << 30, L2_cache_size=50 << 20, uuid="0" * 32
    )
    fakes = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=gpu.is_capturing,
        current_device=lambda: 0,
        device=lambda _: nullcontext(),
        get_device_properties=lambda _: properties,
        get_device_capability=lambda _: (9, 0),
        mem_get_info=lambda *_: (80 << 30, 80 << 30),
        current_stream=lambda *_: Stream(stream_id=gpu.stream),
        Stream=Stream,
        Event=Event,
        synchronize=lambda *_: None,
        ExternalStream=lambda raw, _: Stream(stream_id=raw),
        MemPool=gpu.new_pool,
        empty_cache=gpu.empty_cache,
    )
    bindings = mock.patch.multiple(
        torch_calls,
        exchange_device=lambda index: 0,
        current_device=lambda: 0,
        is_capturing=gpu.is_capturing,
        current_raw_stream=lambda _: gpu.stream,
        current_stream=lambda _: (gpu.stream, 0, 1),
        set_stream=lambda stream, *_: setattr(gpu, "stream", stream),
        record_stream=lambda tensors, stream: gpu.recorded.extend(
            (one.data_ptr(), stream[0]) for one in tensors if isinstance(one, torch.Tensor)
        ),
        begin_pool=gpu.begin_pool,
        end_pool=gpu.end_pool,
        release_pool=gpu.release_pool,
        empty=gpu.empty,
    )
    fakes.start(), bindings.start()
    mock.patch.object(torch.cuda.memory, "CUDAPluggableAllocator").start()
    mock.patch.object(
        compiler, "cubin_for", lambda _, *program, **__: _library(folder, *program).encode()
    ).start()
    mock.patch.multiple(late_network, words_at=_words_at, write_now=torch.Tensor.copy_).start()
    late_network.in_place().start()
    return gpu


def _words_at(address, count, _device):
    return torch.frombuffer((ctypes.c_int64 * count).from_address(address), dtype=torch.int64)


def _build(kind, *arguments, **options):
    install()
    buffer = kind(*arguments, **{"backend": "fast", "timeout": 30} | options)
    buffer._session.fast.device = torch.device("cpu")
    return buffer


def Buffer(*arguments, **options):
    return _build(ep.Buffer, *arguments, **options)


def ElasticBuffer(*arguments, **options):
    return _build(ep.ElasticBuffer, *arguments, **options)


def EPBuffer(*arguments, **options):
    return _build(ep.EPBuffer, *arguments, **options)


def HybridEPBuffer(*arguments, **options):
    return _build(ep.HybridEPBuffer, *arguments, **options)
