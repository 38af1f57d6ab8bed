"""Launches kernels, waits for them on the host, and notices when they fail."""

import atexit
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from deep_ep_reference import Call, EPError, Ledger, Topology, verdict

from . import _native, reports
from .compiler import PROGRAMS
from .gauges import ReportGauges

_SLICE_SECONDS = 0.05  # Between looks at Ctrl-C.
_GRACE_SECONDS = 2.0  # Lets a kernel's own timeout come first: it knows who is missing.

KernelArgs = (
    _native.LayoutArgs
    | _native.AnnounceArgs
    | _native.PlanArgs
    | _native.MoveArgs
    | _native.FabricLayoutArgs
    | _native.FabricMoveArgs
)

# A thread inside the driver while the process ends can crash it.
atexit.register(_native.await_background_releases, 2.0)


_Endpoint = TypeVar("_Endpoint", bound="_native._Queue")


def load_kernels(
    endpoint: "_native._Queue", cubin: bytes, names: Sequence[str]
) -> tuple[dict[str, _native.Kernel], int]:
    """And their module."""
    kernels, module = endpoint.load(cubin, [f"deep_ep_{name}" for name in names])
    return dict(zip(names, kernels, strict=True)), module


def load_programs(
    endpoint: "_native._Queue", cubins: Mapping[str, bytes]
) -> dict[str, _native.Kernel]:
    return {
        name: kernel
        for program, cubin in cubins.items()
        for name, kernel in load_kernels(endpoint, cubin, PROGRAMS[program])[0].items()
    }


class Launcher(Generic[_Endpoint]):
    def __init__(
        self,
        endpoint: _Endpoint,
        kernels: Mapping[str, _native.Kernel],
        topology: Topology,
        device: torch.device,
    ) -> None:
        self.endpoint, self.kernels = endpoint, kernels
        self._topology = topology
        self.current_stream = partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._questions = itertools.count(1)
        self._failure: EPError | None = None
        self.gauges = ReportGauges(endpoint, topology.num_ranks)
        self.tag = 0  # The journal's, for the call that is being made.
        self.has_failed_in_replay = False

    @property
    def report(self) -> _native.Report:
        assert self.gauges.report is not None, "used after release"
        return self.gauges.report

    def launch(
        self, kernel: str, args: KernelArgs, blocks: int, threads: int, shared_bytes: int = 0
    ) -> None:
        """On the communication stream, behind the current one, where the tensors were made."""
        stream = self.current_stream()
        self.endpoint.launch(self.kernels[kernel], args, blocks, threads, shared_bytes, stream)

    def join(self) -> None:
        """Make the current stream wait for those launches."""
        self.endpoint.join(self.current_stream())

    def announce(
        self,
        call: Call,
        refusal: EPError | None,
        stamp: int = 0,
        note: str = "",
        ends_call: bool = False,
    ) -> None:
        """With a stamp, `report.reason(rank)` then holds each rank's note."""
        args = _native.AnnounceArgs()
        args.stamp, args.ends_call = stamp, ends_call
        if refusal is None:
            args.tell(note.encode())
        else:
            error_class, reason = verdict.pack_refusal(refusal)
            args.refuse(error_class, reason.encode(errors="replace"))
        self.await_answer(self.ask("announce", args, 32, call), call.timeout)

    def ask(
        self, kernel: str, args: _native.AnnounceArgs | _native.PlanArgs, threads: int, call: Call
    ) -> int:
        """Launch a kernel of one block that answers the host. Returns what `await_answer` takes."""
        question = next(self._questions)
        args.call = describe(call, self.tag, question)
        self.launch(kernel, args, 1, threads)
        return question

    def await_answer(self, question: int, timeout: float) -> None:
        """Wait for the kernel's verdict, which is raised if it is bad."""
        if not self.endpoint.await_answer(question, _SLICE_SECONDS):
            self._wait(lambda: self.endpoint.await_answer(question, _SLICE_SECONDS), timeout)
        report = self.report
        if report.rejection or self.endpoint.has_failed():
            raise self.failure() or reports.rejection(report)

    def drain(self, timeout: float) -> None:
        """Wait for all our kernels, those of graph replays included."""
        self.endpoint.include_replays_on(self.current_stream())
        self._wait(lambda: self.endpoint.await_idle(_SLICE_SECONDS), timeout)

    def reset(self, reset_endpoint: Callable[[], None], timeout: float) -> None:
        """Start afresh. No rank may have a kernel running, or launch one before all are reset."""
        with self.gauges.lock:
            reset_endpoint()
        self.drain(timeout)

    def forget_failure(self) -> None:
        with self.gauges.lock:
            self._failure, self.has_failed_in_replay = None, False

    def ledger(self) -> Ledger:
        num_ranks, raw = self._topology.num_ranks, self.endpoint.ledger()
        ledger = Ledger(num_ranks)
        ledger.calls.update(dict(zip(reports.OPERATIONS, raw.calls, strict=False)))
        ledger.bytes_sent, ledger.waited_ns = raw.bytes_sent[:num_ranks], raw.waited_ns[:num_ranks]
        return ledger

    def failure(self) -> EPError | None:
        if self._failure is None and self.endpoint.has_failed():
            with self.gauges.lock:
                report = self.gauges.report
                if report is not None and self._failure is None and self.endpoint.has_failed():
                    self.has_failed_in_replay = report.failed_tag >> _native.SITE_BITS == 0
                    self._failure = reports.lasting_error(report)
        return self._failure

    def abandon(self, error: EPError) -> None:
        with self.gauges.lock:
            self._failure = self._failure or error
        self.endpoint.set_abort()  # For a kernel that waits. If none does, another tells the peers.
        if not torch.cuda.is_current_stream_capturing():
            args = _native.AnnounceArgs()
            args.leave()
            with suppress(_native.CudaError):
                self.launch("announce", args, 1, 32)

    def release(self) -> None:
        with self.gauges.lock:
            self.gauges.report = None
        self.endpoint.release()

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> None:
        """A waiting kernel has its own deadline. This one is for a GPU that never gets to it."""
        heartbeat, since = self.report.heartbeat, time.monotonic()
        while not is_done():
            if self.report.heartbeat != heartbeat:
                heartbeat, since = self.report.heartbeat, time.monotonic()
            elif time.monotonic() - since > timeout + _GRACE_SECONDS:
                stuck = verdict.stuck_gpu(self._topology.rank, timeout)
                self.abandon(stuck)
                raise stuck


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def describe(call: Call, tag: int, question: int = 0) -> _native.Call:
    signature = reports.encode(call.signature)
    syncs = call.syncs and question != 0
    timeout_ns, operation = int(call.timeout * 1e9), reports.OPERATIONS.index(call.signature[0])
    return _native.Call(
        signature, timeout_ns, question, tag, syncs, call.is_low_latency, call.masks, operation
    )
