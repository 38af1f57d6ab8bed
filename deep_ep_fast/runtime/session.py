"""The resources of one process group in this process, shared by all its buffers."""

import copy
import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from deep_ep_reference import (
    Backend,
    BackendUnavailable,
    EPError,
    Ledger,
    PeerTimeout,
    ReferenceBackend,
    RollCall,
    Signature,
    Transport,
)

from ..cuda.startup import FastBackend, start_cuda_backend
from ..diagnosis import contexts
from ..diagnosis.monitor import Monitor
from ..diagnosis.records import RECOVERY, State
from ..policy import Policy
from . import discovery
from .hooks import HookWindow
from .supervision import Comparing, Confirming

logger = logging.getLogger("deep_ep_fast")


class Session:
    """Holds no strong reference to its group, so that it can be released with it.

    An error that leaves `with session:` is replaced by its explanation, if it needs one.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        roll: RollCall,
        meeting: discovery.Meeting,
        node_id: object,
        monitor: Monitor,
    ) -> None:
        self.topology, self.node_id = meeting.topology, node_id
        self.monitor, self.journal = monitor, monitor.recorder.journal
        self._lock = threading.RLock()
        self._num_calls = 0
        self.num_buffers = 0
        self.is_released = False
        self.reference = ReferenceBackend(group, self.topology, roll)
        self.fast: FastBackend | None = None
        self.has_fallen_back = False
        self.may_fall_back = False  # In the call that is being made, which then sees to a stall.
        self.aborts = False
        self.hooks = HookWindow()
        self._masked: set[int] = set()  # By the caller.
        self._has_gpu = meeting.has_gpu
        self._why_not_fast: str | None = None
        self._has_warned = False
        self._streams: dict[int, torch.cuda.Stream] = {}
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
            if self.num_buffers == 0:
                self._release_if_unused()

    def stream(self, device: torch.device | None = None) -> torch.cuda.Stream:
        """The communication stream. One for all buffers, since their kernels share one region."""
        if device is None and self.fast is not None:
            device = self.fast.device
        index = torch.cuda.current_device() if device is None else device.index
        if index not in self._streams:
            self._streams[index] = torch.cuda.Stream(index, priority=-1)
        return self._streams[index]

    # ---- Backends

    def provide(self, group: dist.ProcessGroup, policy: Policy, low_latency_bytes: int = 0) -> None:
        """Start the fast path if `policy` calls for it and it has not been tried."""
        if policy.backend == "reference" or self.fast is not None:
            return
        if self._why_not_fast is None and not self._has_gpu:
            self._why_not_fast = "torch sees no CUDA GPU."
        if self._why_not_fast is None:
            try:
                with self.journaled("start-up"):
                    roll = self._new_roll(group, "start-up", policy.timeout)
                    self.fast = fast = start_cuda_backend(
                        roll, self.topology, self.stream, policy, low_latency_bytes
                    )
                self.monitor.recorder.gauges = fast.launcher.gauges
                for rank in self._masked:
                    fast.set_masked(rank, True)
                return
            except BackendUnavailable as error:
                self._why_not_fast = str(error)
        if policy.backend != "auto":
            raise BackendUnavailable(f"The fast path cannot start: {self._why_not_fast}")
        if self._has_gpu and not self._has_warned:
            self._has_warned = True
            # Every rank knows the reason, and one saying it is enough.
            level = logging.WARNING if self.topology.rank == 0 else logging.INFO
            message = "All ranks use the reference, since the fast path cannot start: %s"
            logger.log(level, message, self._why_not_fast)

    def fast_for(self, policy: Policy) -> FastBackend | None:
        return None if policy.backend == "reference" or self.has_fallen_back else self.fast

    def backend_for(self, policy: Policy) -> Backend:
        if (fast := self.fast_for(policy)) is None:
            return self.reference
        backend: Backend = fast
        if policy.on_timeout == "fallback":
            backend = Confirming(fast, self.reference, self._drain, self._inquire, self._fall_back)
        if policy.backend == "check":
            backend = Comparing(backend, self.reference, self._drain)
        return backend

    def is_ready(self) -> bool:
        """Whether a low-latency call may go straight to the fast path."""
        fast = self.fast
        return (
            fast is not None
            and self.hooks.has_room()
            and not (self.has_fallen_back or self.reference.failure() or fast.failure())
        )

    def set_masked(self, rank: int, is_masked: bool) -> None:
        (self._masked.add if is_masked else self._masked.discard)(rank)
        for transport in self._transports():
            transport.set_masked(rank, is_masked)

    def ledgers(self) -> list[Ledger]:
        fast = self.fast
        return [self.monitor.recorder.progress.ledger, *([fast.ledger()] if fast else [])]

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
            ends_process = self.aborts and (isinstance(found, PeerTimeout) or is_unseen)
            return self.monitor.settle(found, ends_process)

    def raise_if_failed(self) -> None:
        if self.is_released:  # By another thread, while this one waited for its turn.
            raise EPError("this buffer was destroyed. Build a new one.")
        if failure := self.failure():
            raise copy.copy(failure)  # The original would collect tracebacks, and their tensors.

    def check(self, timeout: float) -> None:
        with self:
            if self.fast is not None and not self.has_fallen_back:
                self.fast.drain(timeout)
            self.monitor.log_masked_ranks()
            self.raise_if_failed()

    def restart(self) -> None:
        """Local: forget the masks and any failure, and fall into step with ranks that do so too."""
        with self, self.journaled("low_latency_clean_mask_buffer"):
            self.hooks.finish_all()
            with self.monitor.starting_afresh():
                self._masked.clear()
                for transport in self._transports():
                    transport.restart()

    def recover(self, group: dist.ProcessGroup, policy: Policy) -> None:
        with self, self.journaled(RECOVERY):
            self.hooks.finish_all()
            roll, fast = self._meet_again(group, policy), self.fast
            if fast is not None:
                fast.recover(roll, RECOVERY, policy.timeout, resumes=policy.backend != "reference")
            with self.monitor.starting_afresh(roll.series):
                if fast is not None:
                    fast.forget_failure()
                    self.monitor.recorder.gauges = fast.launcher.gauges
                self.reference = ReferenceBackend(group, self.topology, roll)
                self.has_fallen_back = False
                self._masked.clear()
            self.provide(group, policy)

    @contextmanager
    def journaled(self, operation: str) -> Iterator[None]:
        journal, number = self.journal, self.journal.count + 1
        journal.write(number, journal.site(Signature(operation, "")), -1, State.ENTERED)
        state = State.RAISED
        try:
            yield
            state = State.FINISHED
        finally:
            journal.set_state(number, state)

    # ---- Lifetime

    def leave(self) -> None:
        """A buffer is destroyed. Never waits, not even for the lock."""
        self.num_buffers -= 1
        self._release_if_unused()

    def _release_if_unused(self) -> None:
        if self.num_buffers == 0 and self._lock.acquire(blocking=False):
            # Holding the lock proves nothing to a signal handler, which may interrupt a call.
            if self._num_calls == 0:
                self._finalizer()
            self._lock.release()

    def _release(self) -> None:
        self.is_released = True
        self.monitor.close()
        fast, self.fast, self.hooks = self.fast, None, HookWindow()
        if fast is not None:
            fast.release()

    # ---- Internals

    def _transports(self) -> list[Transport]:
        return [self.reference] if self.fast is None else [self.reference, self.fast]

    def _raw_failure(self) -> EPError | None:
        fast = None if self.has_fallen_back else self.fast
        return (fast and fast.failure()) or self.reference.failure()

    def _look_for_failure(self) -> None:
        # In this order: a call that has found its failure is over before the flag is lowered.
        if self._raw_failure() is not None and not self.may_fall_back:
            self.failure()

    def _new_roll(self, group: dist.ProcessGroup, operation: str, timeout: float) -> RollCall:
        return RollCall(group, operation, timeout, self.monitor.recorder.progress)

    def _meet_again(self, group: dist.ProcessGroup, policy: Policy) -> RollCall:
        """A rank that has missed earlier attempts passes over them."""
        while True:
            roll = self._new_roll(group, RECOVERY, policy.timeout)
            try:
                discovery.meet(RECOVERY, roll, self.monitor.recorder.identity, self.node_id, policy)
                return roll
            except PeerTimeout as error:
                if self.topology.rank not in error.missing_ranks:
                    raise

    def _explain(self, error: BaseException) -> None:
        if self.is_released:
            return
        if contexts.is_broken_by(error):
            self.reference.abandon(contexts.explain(error, self.monitor.recorder.testify()))
            self.has_fallen_back = True  # Whatever the fast path has noted, this is the cause.
            raise copy.copy(self.failure() or error) from error
        failure = self.failure()
        if isinstance(error, PeerTimeout) and error.needs_inquiry:
            if not any(error is transport.failure() for transport in self._transports()):
                # Of start-up or of a recovery, which can be tried again.
                text, culprits, _ = self.monitor.inquire(error, is_shared=False)
                self.monitor.recorder.progress.wait = None
                raise PeerTimeout(text, culprits) from None
            raise copy.copy(failure or error) from None

    def _drain(self, timeout: float) -> None:
        if (fast := self.fast) is not None and not self.has_fallen_back:
            fast.drain(timeout)
            if (failure := fast.failure()) is not None:
                raise failure

    def _inquire(self, stall: PeerTimeout) -> tuple[str, bool]:
        text, _, all_alive = self.monitor.inquire(stall)
        return text, all_alive

    def _fall_back(self, report: str) -> None:
        with self.monitor.starting_afresh():
            self.has_fallen_back, self.monitor.recorder.gauges = True, None
        logger.warning(
            "The fast path has stalled. All ranks redo the call on the reference, and stay there "
            "until recover().\n%s",
            report,
        )
