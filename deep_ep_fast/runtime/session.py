"""The resources of one process group in this process, shared by all its buffers."""

import copy
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deep_ep_reference import ArgumentError, BackendUnavailable, EPError, PeerTimeout, StoreGroup
from deep_ep_reference.rendezvous import meet_again
from deep_ep_reference.waiting import Overdue, within

from .. import settings
from ..cuda import _native, torch_calls
from ..cuda.backend import FastBackend
from ..cuda.peers import isolation
from ..cuda.startup import start_cuda_backend
from ..diagnosis import contexts, processes
from ..diagnosis.monitor import Monitor
from ..diagnosis.records import RECOVERY
from ..interface import Backend
from ..policy import Policy
from ..rdma.network import needs_all_links
from ..rdma.nvshmem.network import NvshmemNetwork
from . import discovery
from .hooks import HookWindow
from .reference import Reference
from .result_keeper import ResultKeeper
from .supervision import CheckBackend, FallbackBackend

logger = logging.getLogger("deep_ep_fast")

_RELEASE = "release_memory()"
_EMPTYING_SECONDS = 1.0


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_not_capturing() -> None:
    """Starting or resetting the fast path would ruin a graph capture, and fail."""
    if is_capturing():
        raise EPError(
            "a CUDA graph is being captured. Build the group's first buffer, and call recover() or "
            "release_memory(), before capturing."
        )


class CommStream(NamedTuple):
    stream: torch.cuda.Stream
    id: torch_calls.StreamId
    event: torch.cuda.Event  # For waits that are issued at once, so that it can be used again.


class Session:
    """Holds no strong reference to its group, so that it can be released with it.

    An error that leaves `with session:` is replaced by its explanation, if it needs one.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        store_group: StoreGroup,
        meeting: discovery.Meeting,
        node_id: object,
        monitor: Monitor,
    ) -> None:
        self.topology, self.node_id = meeting.topology, node_id
        self.is_rail_only = meeting.is_rail_only
        self.monitor, self.flight_recorder = monitor, monitor.rank_state.flight_recorder
        self._lock = threading.RLock()
        self._num_calls = 0
        # Weak, since a buffer that was dropped will never be destroyed.
        self._buffers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._num_undestroyed = 0
        self._is_unwanted = self.is_released = False
        self.has_graphs = False  # Whether a call has been captured.
        self.has_ended: Callable[[], bool] = lambda: True  # After the release: our kernels have.
        self._first_group = store_group
        self.reference = Reference(group, self.topology, store_group)
        self.fast: FastBackend | None = None
        self.has_fallen_back = False
        self.may_fall_back = False  # In the call that is being made, which then sees to a stall.
        self.aborting_buffers: set[int] = set()  # The ids of those with on_timeout="abort".
        self.hooks, self.results = HookWindow(), ResultKeeper()
        # The second half of a deferred dispatch, which sends its rows. It raises nothing.
        self.second_half: Callable[[], None] | None = None
        self.prepared: dict[Hashable, Any] = {}  # Of `Operation`. Any change of backend clears it.
        self.shares_stream = False  # Whether the caller has asked for the communication stream.
        self.has_nvtx = settings.nvtx() and torch.cuda.is_available()
        self._masked: set[int] = set()  # By the caller.
        self._why_not_fast = None if meeting.has_gpu else "torch sees no CUDA GPU."
        self._owes_warning = meeting.has_gpu  # If the fast path cannot start.
        self._streams: dict[int, CommStream] = {}
        self._finalizer = weakref.finalize(group, self._release)
        self._finalizer.atexit = False
        monitor.look_for_failure = self._look_for_failure

    def __enter__(self) -> None:
        """Calls take turns, and nothing is released under one."""
        self._lock.acquire()
        self._num_calls += 1

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                self._explain(error)
        finally:
            self._num_calls -= 1
            self._lock.release()
            if self._is_unwanted:
                self._release_if_unused()

    def catch_up(self) -> None:
        """Before any other kernel: peers expect a dispatch's rows right after its counts."""
        if self.second_half is not None:
            if is_capturing():
                raise ArgumentError(
                    "a CUDA graph is being captured, but a dispatch with defer_epilogue from "
                    "before has not been waited for. Wait for it before capturing."
                )
            second_half, self.second_half = self.second_half, None
            second_half()

    def stream(self) -> torch.cuda.Stream:
        """The communication stream. All the group's buffers share it."""
        index = torch.cuda.current_device() if self.fast is None else self.fast.launcher.index
        return self.comm_stream(index).stream

    def comm_stream(self, index: int) -> CommStream:
        if index not in self._streams:
            stream = torch.cuda.Stream(index, priority=-1)
            self._streams[index] = CommStream(stream, torch_calls.id_of(stream), torch.cuda.Event())
        return self._streams[index]

    def share_stream(self) -> torch.cuda.Stream:
        """The caller may order its work by that stream, so it must cover the calls made so far."""
        stream = self.stream()
        if not self.shares_stream:
            with self:
                self.shares_stream = True
                if self.fast is not None and not torch_calls.is_capturing():
                    self.fast.launcher.endpoint.include(stream.cuda_stream)
                    self.results.release_owned()
        return stream

    # ---- Backends

    def provide(self, policy: Policy, low_latency_bytes: int = 0) -> None:
        """Start the fast path if `policy` calls for it and it has not been tried."""
        if policy.masks:
            self._refuse_on_rails('on_timeout="mask", or enable_shrink,')
        if policy.backend == "reference" or self.fast is not None:
            return
        if self._why_not_fast is None:
            check_not_capturing()
            try:
                return self._start_fast(policy, low_latency_bytes)
            except BackendUnavailable as error:
                self._why_not_fast = str(error)
                rank, identities = self.topology.rank, self.monitor.rank_state.identities
                node = self.topology.own_node
                for problem, remedy in isolation(identities[rank], [identities[r] for r in node]):
                    self._why_not_fast += f" Note that {problem}. {remedy}"
        if policy.backend != "auto":
            raise BackendUnavailable(f"The fast path cannot start: {self._why_not_fast}")
        if self._owes_warning:
            self._owes_warning = False
            # Every rank knows the reason, and one saying it is enough.
            level = logging.WARNING if self.topology.rank == 0 else logging.INFO
            message = "All ranks use the reference, since the fast path cannot start: %s"
            logger.log(level, message, self._why_not_fast)

    def _start_fast(self, policy: Policy, low_latency_bytes: int) -> None:
        identities = self.monitor.rank_state.identities.values()
        pids = [one.pid if processes.is_neighbour(one) else 0 for one in identities]
        with self.flight_recorder.recording("start-up"):
            peers = meet_again(self._first_group, "start-up", policy.startup_timeout)
            self.fast = fast = start_cuda_backend(
                peers,
                self.topology,
                self.stream,
                policy,
                low_latency_bytes,
                pids,
                self.is_rail_only,
            )
        self.monitor.rank_state.kernel_status = fast.launcher.kernel_status
        self.prepared.clear()
        if fast.arena is not None:
            fast.arena.before_graph_allocates = self.results.release_for_graph
        for rank in self._masked:
            fast.set_masked(rank, True)

    def fast_for(self, policy: Policy) -> FastBackend | None:
        return None if policy.backend == "reference" or self.has_fallen_back else self.fast

    def backend_for(self, policy: Policy) -> Backend:
        if (fast := self.fast) is None or self.has_fallen_back or policy.backend == "reference":
            return self.reference
        backend: Backend = fast
        if policy.on_timeout == "fallback":
            callbacks = self._drain, self.monitor.inquire, self._fall_back
            backend = FallbackBackend(fast, self.reference, *callbacks)
        if policy.backend == "check":
            backend = CheckBackend(backend, self.reference, self._drain)
        return backend

    def set_masked(self, rank: int, is_masked: bool) -> None:
        self._refuse_on_rails("low_latency_update_mask_buffer")
        (self._masked.add if is_masked else self._masked.discard)(rank)
        self.prepared.clear()  # Their receive buffer may lack a rank that is no longer masked.
        for transport in self._transports():
            transport.set_masked(rank, is_masked)

    # ---- Failure and recovery

    def failure(self) -> EPError | None:
        """The first to ask for a new one has it explained and logged, which takes a moment."""
        if self._raw_failure() is None:
            return None
        with self.monitor.lock:  # Another thread may be starting afresh.
            if (found := self._raw_failure()) is None:
                return None
            # No exception can tell a server that only replays graphs.
            is_unseen = self.fast is not None and self.fast.launcher.has_failed_in_replay
            is_fatal = isinstance(found, PeerTimeout) or is_unseen
            return self.monitor.settle(found, is_fatal and bool(self.aborting_buffers))

    def raise_if_failed(self) -> None:
        if self.is_released:  # By another thread, while this one waited for its turn.
            raise EPError("this buffer was destroyed. Build a new one.")
        if self._raw_failure() is not None and (failure := self.failure()):
            raise copy.copy(failure)  # The original would collect tracebacks, and their tensors.

    def check(self, timeout: float) -> None:
        with self:
            self.catch_up()
            if self.fast is not None and not self.has_fallen_back:
                self.fast.drain(timeout)
            self.monitor.log_masked_ranks()
            self.raise_if_failed()

    def restart(self) -> None:
        """Local: forget the masks and any failure, and fall into step with ranks that do so too."""
        self._refuse_on_rails("low_latency_clean_mask_buffer, unlike recover(),")
        with self._recording("low_latency_clean_mask_buffer"):
            self.hooks.finish_all()
            with self.monitor.starting_afresh():
                self._masked.clear()
                self.prepared.clear()
                for transport in self._transports():
                    transport.restart()

    def recover(self, group: dist.ProcessGroup, policy: Policy) -> None:
        check_not_capturing()
        with self._recording(RECOVERY):
            self.hooks.finish_all()
            store_group = meet_again(self._first_group, RECOVERY, policy.timeout)
            identity = self.monitor.rank_state.identity
            discovery.meet(RECOVERY, store_group, identity, self.node_id, policy, policy.timeout)
            if (fast := self.fast) is not None:
                resumes = policy.backend != "reference"
                fast.recover(store_group, RECOVERY, policy.timeout, resumes)
            with self.monitor.starting_afresh(store_group.rendezvous_id):
                if fast is not None:
                    fast.forget_failure()
                    self.monitor.rank_state.kernel_status = fast.launcher.kernel_status
                self.reference = Reference(group, self.topology, store_group)
                self.has_fallen_back = False
                self._masked.clear()
                self.prepared.clear()
            self.provide(policy)

    def release_memory(self, timeout: float) -> None:
        check_not_capturing()
        with self._recording(_RELEASE):
            if (fast := self.fast) is not None:
                fast.drain(timeout)
            self.raise_if_failed()
            if fast is not None and fast.arena is not None:
                peers = meet_again(self._first_group, _RELEASE, timeout)
                self.results.release_all()
                fast.release_memory(peers, _RELEASE, timeout)
                _native.await_background_releases(_EMPTYING_SECONDS)
            else:
                self.results.release_all()

    # ---- Lifetime

    def admit(self, buffer: object) -> None:
        self._buffers[id(buffer)], self._is_unwanted = buffer, False
        self._num_undestroyed += 1

    def leave(self, buffer: object) -> None:
        """A buffer is destroyed. Never waits, not even for the lock."""
        self._buffers.pop(id(buffer), None)
        self._num_undestroyed -= 1
        # A graph may outlive the buffer that it was captured on, and still needs its `abort` and
        # the session.
        if not self.has_graphs:
            self.aborting_buffers.discard(id(buffer))
        self._is_unwanted = not (self._num_undestroyed if self.has_graphs else self._buffers)
        self._release_if_unused()

    def destroy(self, buffer: object) -> None:
        """As `leave`. Torch returns the arena only in `empty_cache`, so an idle rank calls it."""
        fast, is_idle = self.fast, False
        with suppress(RuntimeError):  # The context may be broken.
            if fast and fast.arena and len(self._buffers) == 1 and not is_capturing():
                is_idle = (
                    fast.launcher.endpoint.await_idle(0) and torch.cuda.current_stream().query()
                )
        self.leave(buffer)
        network = getattr(fast, "network", None)
        if isinstance(network, NvshmemNetwork) and self.is_released and not is_capturing():
            network.finalize()
        if fast is not None and is_idle and self.is_released:
            # Another stream may be stuck. `empty_cache` would wait for it, and hold torch's lock.
            with suppress(RuntimeError, Overdue):
                within(_EMPTYING_SECONDS, partial(torch.cuda.synchronize, fast.device))
                torch.cuda.empty_cache()

    def release_if_deserted(self) -> None:
        """Only a new session can bring back a rank that has destroyed its buffers."""
        is_doomed = self.monitor.rank_state.progress.is_deserted or self._raw_failure() is not None
        if self.monitor.has_rebuilding_peer and is_doomed:
            with self:
                self._is_unwanted = True

    def _release_if_unused(self) -> None:
        if self._is_unwanted and self._lock.acquire(blocking=False):
            # Holding the lock proves nothing to a signal handler, which may interrupt a call.
            if self._num_calls == 0:
                self._finalizer()
            self._lock.release()

    def _release(self) -> None:
        self.is_released = True
        self.monitor.close()
        fast, self.fast, self.hooks, self.second_half = self.fast, None, HookWindow(), None
        self.prepared.clear()
        with suppress(RuntimeError):  # The context may be broken.
            self.results.release_all()
        if fast is not None:
            self.has_ended = fast.launcher.endpoint.has_ended
            fast.release()

    # ---- Internals

    @contextmanager
    def _recording(self, operation: str) -> Iterator[None]:
        with self:
            self.catch_up()
            with self.flight_recorder.recording(operation):
                yield

    def _refuse_on_rails(self, what: str) -> None:
        """On any backend, since all of a group's buffers share its masks."""
        if self.is_rail_only:
            raise needs_all_links(what)

    def _transports(self) -> list[Reference | FastBackend]:
        return [self.reference] if self.fast is None else [self.reference, self.fast]

    def _raw_failure(self) -> EPError | None:
        fast = None if self.has_fallen_back else self.fast
        return (fast and fast.failure()) or self.reference.failure()

    def _look_for_failure(self) -> None:
        # In this order: a call that has found its failure is over before the flag is lowered.
        if self._raw_failure() is not None and not self.may_fall_back:
            self.failure()

    def _explain(self, error: BaseException) -> None:
        if self.is_released:
            return
        if contexts.is_broken_by(error):
            self.reference.abandon(contexts.explain(error, self.monitor.rank_state.snapshot()))
            self.prepared.clear()
            self.has_fallen_back = True  # Whatever the fast path has noted, this is the cause.
            raise copy.copy(self.failure() or error) from error
        failure = self.failure()
        if isinstance(error, PeerTimeout) and error.needs_inquiry:
            if not any(str(error) == str(transport.failure()) for transport in self._transports()):
                # Of start-up or of a recovery, which can be tried again.
                text, culprits, _ = self.monitor.inquire(error, is_shared=False)
                self.monitor.rank_state.progress.wait = None
                raise PeerTimeout(text, culprits) from None
            raise copy.copy(failure or error) from None

    def _drain(self, timeout: float) -> None:
        if (fast := self.fast) is not None and not self.has_fallen_back:
            fast.drain(timeout)
            if (failure := fast.failure()) is not None:
                raise copy.copy(failure)

    def _fall_back(self, report: str) -> None:
        with self.monitor.starting_afresh():
            self.prepared.clear()
            self.has_fallen_back, self.monitor.rank_state.kernel_status = True, None
        logger.warning(
            "The fast path has stalled. All ranks redo the call on the reference, and stay there "
            "until recover().\n%s",
            report,
        )
