"""Launches kernels, waits for them on the host, and notices when they fail."""

import atexit
import copy
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch

from deep_ep_reference import Call, Counters, EPError, Signature, Topology, validation
from deep_ep_reference.waiting import Stopwatch

from . import _native, reports, torch_calls
from ._native import ErrorCode
from .compiler import Variant
from .kernel_status import ReportStatus

_SLICE_SECONDS = 0.05  # Between looks at Ctrl-C.
_GRACE_SECONDS = 2.0  # Lets a kernel's own timeout come first: it knows who is missing.

_ELEMENT_TYPES = (torch.bfloat16, torch.float16, torch.float32)  # As in csrc/protocol.h.

atexit.register(_native.prepare_for_exit)


def load_kernels(
    endpoint: _native.Queue, cubins: Mapping[str, bytes], variant: Variant
) -> tuple[dict[str, _native.Kernel], dict[str, int]]:
    """And each program's module."""
    kernels: dict[str, _native.Kernel] = {}
    modules = {}
    for program, cubin in cubins.items():
        names = variant.kernels(program)
        loaded, modules[program] = endpoint.load(cubin, [f"deep_ep_{name}" for name in names])
        kernels.update(zip(names, loaded, strict=True))
    return kernels, modules


class Launcher:
    def __init__(self, endpoint: _native.Endpoint, topology: Topology, index: int) -> None:
        """`index` is that of the device."""
        self.endpoint, self.topology, self.index = endpoint, topology, index
        self.current_stream = partial(torch_calls.current_raw_stream, index)
        self.request_ids = itertools.count(1)
        self._failure: EPError | None = None
        self.kernel_status = ReportStatus(endpoint, topology.num_ranks)
        self.has_failed_in_replay = False
        # Of the call that is being made. The tag names its entry in the flight recorder.
        self.tag, self.is_capturing = 0, False

    @property
    def report(self) -> _native.Report:
        assert self.kernel_status.report is not None, "used after release"
        return self.kernel_status.report

    def exchange_headers(
        self,
        call: Call,
        error: EPError | None,
        plan_id: int = 0,
        text: str = "",
        ends_call: bool = False,
        waits: bool = True,
    ) -> None:
        """A handshake that moves no rows. With a plan id, `report.reason` has each rank's text."""
        code, error_class = ErrorCode.NONE, 0
        if error is not None:
            code, (error_class, text) = ErrorCode.HOST_ERROR, validation.pack_error(error)
        request_id = next(self.request_ids) if waits else 0
        self.endpoint.exchange_headers(
            *(self.current_stream(), self.tag, request_id, describe(call), call.syncs and waits),
            *(plan_id, code, error_class, text.encode(errors="replace"), ends_call),
        )
        if waits:
            self.await_request(request_id, call.timeout)

    def await_request(self, request_id: int, timeout: float) -> _native.Report:
        """Wait until a kernel has heard from all ranks. Raises if they do not agree on the call."""
        endpoint = self.endpoint
        if not endpoint.await_request(request_id, _SLICE_SECONDS):
            self._wait(lambda: endpoint.await_request(request_id, _SLICE_SECONDS), timeout)
        report = self.report
        if report.rejection or endpoint.has_failed():
            raise copy.copy(self.failure()) or reports.rejection(report)
        return report

    def launch_mask(self, **args: int) -> None:
        self.endpoint.launch_mask(_native.MaskArgs(**args), self.current_stream())

    def drain_network(self, timeout: float) -> None:
        """As `drain`, and until all that this rank has sent has landed."""
        self.launch_mask(drains=True)
        self.drain(timeout)

    def drain(self, timeout: float) -> None:
        """Wait for all our kernels, those of graph replays included."""
        self.endpoint.include_replays_on(self.current_stream())
        self._wait(lambda: self.endpoint.await_idle(_SLICE_SECONDS), timeout)

    def reset(self, epoch: int, recv_buffer_epoch: int, timeout: float) -> None:
        """Start afresh. No rank may have a kernel running, or launch one before all are reset."""
        with self.kernel_status.lock:
            self.endpoint.reset(epoch, recv_buffer_epoch)
        self.drain(timeout)

    def forget_failure(self) -> None:
        with self.kernel_status.lock:
            self._failure, self.has_failed_in_replay = None, False

    def counters(self) -> Counters:
        num_ranks, raw = self.topology.num_ranks, self.endpoint.counters()
        counters = Counters(num_ranks)
        counters.calls.update(dict(zip(reports.OPERATIONS, raw.calls, strict=False)))
        counters.bytes_sent, counters.waited_ns = (
            raw.bytes_sent[:num_ranks],
            raw.waited_ns[:num_ranks],
        )
        return counters

    def failure(self) -> EPError | None:
        """Raise only copies: a raised error's frames would keep the group from ever ending."""
        if self._failure is None and self.endpoint.has_failed():
            with self.kernel_status.lock:
                report = self.kernel_status.report
                if report is not None and self._failure is None and self.endpoint.has_failed():
                    self.has_failed_in_replay = report.failed_tag >> _native.SITE_BITS == 0
                    self._failure = reports.lasting_error(
                        report, self.kernel_status.has_rebuilding_peer
                    )
        return self._failure

    def abandon(self, error: EPError) -> None:
        with self.kernel_status.lock:
            self._failure = self._failure or copy.copy(error)
        self.endpoint.set_abort()  # For a kernel that waits. If none does, another tells the peers.
        with suppress(RuntimeError):  # The context may be broken.
            if not torch_calls.is_capturing():
                self.tell_peers_of_leaving()

    def tell_peers_of_leaving(self) -> None:
        """Behind our earlier kernels. It fails all ranks, and waits for none."""
        nothing = describe(Call(Signature(reports.OPERATIONS[0], ""), 0))
        self.endpoint.exchange_headers(
            self.current_stream(), 0, 0, nothing, False, 0, ErrorCode.LEAVING, 0, b"", False
        )

    def release(self) -> None:
        with self.kernel_status.lock:
            self.kernel_status.report = None
        self.endpoint.release()

    def _wait(self, is_done: Callable[[], bool], timeout: float) -> None:
        """A waiting kernel has its own deadline. This one is for a GPU that never gets to it."""
        heartbeat, stopwatch = self.report.heartbeat, Stopwatch()
        while not is_done():
            if self.report.heartbeat != heartbeat:
                heartbeat, stopwatch = self.report.heartbeat, Stopwatch()
            elif stopwatch.read(_SLICE_SECONDS) > timeout + _GRACE_SECONDS:
                stuck = validation.stuck_gpu(self.topology.rank, timeout)
                self.abandon(stuck)
                raise stuck


def describe(call: Call) -> _native.Call:
    return _native.Call(
        signature=reports.encode(call.signature),
        timeout_ns=int(call.timeout * 1e9),
        is_low_latency=call.heeds_masks,
        masks=call.masks,
        operation=reports.OPERATIONS.index(call.kind),
    )


def element_of(dtype: torch.dtype | None) -> _native.ElementType:
    """Only sums and casts read it, and other types are never summed or cast."""
    return _native.ElementType(_ELEMENT_TYPES.index(dtype) if dtype in _ELEMENT_TYPES else 0)
