"""One call of a buffer, from its checks to its event. It is the only path from a front end.

A front end describes its arguments by a key that leaves out their numbers of rows. The first call
with that key runs the checks, and is then *prepared*. Later ones only look it up, and run it.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import (
    BARRIER,
    CACHED_ELASTIC_DISPATCH,
    ArgumentError,
    BackendUnavailable,
    Call,
    CapacityError,
    EPError,
    Layout,
    PeerTimeout,
    Signature,
    validation,
)
from deep_ep_reference.interface import LOW_LATENCY_OPERATIONS

from ..cuda import torch_calls
from ..cuda._native import CudaError
from ..cuda.torch_calls import StreamId
from ..diagnosis import contexts
from ..diagnosis.flight_recorder import SITE_BITS, KnownSite
from ..diagnosis.records import State
from ..interface import DISPATCH, Arrival, Demand, Form, Request, Result, RoutingMaps, Step
from ..policy import NamedPolicy, Policy
from ..routes import Routes
from ..runtime.result_keeper import NOW
from ..runtime.session import is_capturing
from .arguments import TensorChecks, dense_request
from .base import BufferBase
from .events import EventHandle, EventOverlap
from .hooks import Hook
from .streams import OnCommStream, dependency_on, lend_to_current_stream, tensors_of

logger = logging.getLogger("deep_ep_fast")

_MAX_PREPARED = 1024
_ENTERED, _LAUNCHED = int(State.ENTERED), int(State.LAUNCHED)
_FINISHED, _RAISED = int(State.FINISHED), int(State.RAISED)


@dataclass(slots=True)
class Prepared:
    call: Call
    form: Form
    takes_recv_slot: bool  # On every backend, so that all refuse the same calls.
    most_rows: int = 0  # For which the checks have passed. All their limits are upper bounds.
    copies: bool = True  # Whether an input may need a copy. The key decides that too.
    step: Step | None = None
    sites: dict[tuple[int, int], KnownSite] = field(default_factory=dict)


class Operation:
    """A context in which any error of this rank reaches the peers, in place of its next step.

    A buffer's method builds it. `name` is None for a local operation, and `named` is a
    `NamedPolicy` to use in place of the buffer's. Inside come `start`, then `checks_for` and
    perhaps `prepare`, then `run`. Every line on that way counts toward host time.
    """

    device: torch.device | None = None
    stream: StreamId | None = None  # The one that the call runs on.
    hook: Hook | None = None
    prepared: Any = None  # A `Prepared`, once the checks have passed.
    _caller_stream: StreamId | None = None
    _on_comm: OnCommStream | None = None
    _callers_device: int | None = None  # If it is not the call's.
    _leaves_wait = _overlaps = _is_captured = _in_step = False
    _inputs: Sequence[object] = ()
    _results: Sequence[Tensor | None] = ()
    _number = 0  # In the flight recorder, which leaves out local operations and captures.

    def __init__(
        self, buffer: BufferBase, name: str | None, syncs: bool = False, named: Policy | None = None
    ) -> None:
        self._buffer, self._session, self._policy = buffer, buffer._session, named or buffer._policy
        self.name, self.syncs, self._is_low_latency = name, syncs, name in LOW_LATENCY_OPERATIONS
        try:
            caller = sys._getframe(2)
        except ValueError:  # The method is a thread's whole job, or an exit handler.
            caller = sys._getframe(1)
        self._site_key = id(caller.f_code), caller.f_lasti
        self.event = EventOverlap()

    def __enter__(self) -> "Operation":
        session = self._session
        session.__enter__()
        try:
            if session.second_half is not None:
                session.catch_up()
            session.raise_if_failed()
        except BaseException as error:
            session.__exit__(None, error, None)
            raise
        # Peers listen on the fast path if there is one, wherever this rank's tensors are.
        self._backend = self._channel = session.backend_for(self._policy)
        session.may_fall_back = self._policy.on_timeout == "fallback"
        if session.has_nvtx:
            torch.cuda.nvtx.range_push(f"deep_ep_fast {self.name or 'layout'}")
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        session, state = self._session, _RAISED
        try:
            try:
                if error is not None and self.name is not None:
                    self._tell_peers(self.name, error)
            finally:
                if self._on_comm is not None:
                    leaves_wait = self._leaves_wait and error is None
                    self.event.event = self._on_comm.end(self._inputs, self._results, leaves_wait)
                elif self._leaves_wait:
                    self.event.event = EventHandle()
            if error is None and session.second_half is not None:
                state = _ENTERED
            elif error is None:
                state = _LAUNCHED if self._backend is session.fast else _FINISHED
        except BaseException as later:
            error = later
            raise
        finally:
            if self._number:
                session.flight_recorder.set_state(self._number, state)
            if self._callers_device is not None:
                torch_calls.restore_device(self._callers_device)
            if session.has_nvtx:
                torch.cuda.nvtx.range_pop()
            session.may_fall_back = False
            session.__exit__(None, error, None)

    def start(
        self,
        first: object,
        is_async: object = False,
        allocates_on_comm: object = False,
        previous_event: object = None,
        before_results: object = None,
    ) -> None:
        """Choose the backend and the stream by the call's first tensor, or by a device."""
        self._leaves_wait = bool(is_async)
        previous = None if previous_event is None else dependency_on(previous_event)
        before = None if before_results is None else dependency_on(before_results)
        device = first.device if isinstance(first, Tensor) else first
        if not isinstance(device, torch.device):
            return  # The first check will name what is wrong.
        self.device = device
        session, fast = self._session, self._session.fast
        is_there = fast is not None and device == fast.device
        if self._backend is not fast or not is_there:
            self._choose_backend(device)
        index = fast.index if fast is not None and is_there else device.index
        if index is None:
            self._is_captured = is_capturing()
            return
        if (current := torch_calls.exchange_device(index)) != index:
            self._callers_device = current
        is_fast, is_captured = self._backend is fast, torch_calls.is_capturing()
        self._is_captured = is_captured
        if is_captured and (self.syncs or not is_fast):
            raise self._capture_error()
        self.stream = self._caller_stream = caller = torch_calls.current_stream(index)
        self._overlaps = bool(is_async or previous or before)
        # Callers that have asked for the communication stream may order their work by it.
        is_expected_there = (session.shares_stream and not is_captured) or not is_fast
        if self._overlaps or allocates_on_comm or (is_expected_there and not self._is_low_latency):
            self._on_comm = OnCommStream(session, caller, previous, before, is_captured)
            self.stream = self._on_comm.stream
        elif session.results.held and not is_captured:
            session.results.release((caller, NOW), caller)

    def checks_for(self, key: object, num_rows: int, inputs: Sequence[Any]) -> TensorChecks | None:
        """The checks that the call has yet to pass before `prepare`, or None if it is prepared.

        `inputs` are the caller's own tensors, which the call reads or writes.
        """
        self._key = self._policy, self.name, self._overlaps, key
        self._num_rows, self._inputs = num_rows, inputs
        try:
            prepared = self._session.prepared.get(self._key)
        except TypeError:  # Some option cannot be hashed.
            prepared = None
        if prepared is None or not 0 <= num_rows <= prepared.most_rows:
            return TensorChecks(self.device, self._buffer._ARGUMENT_NAMES)
        self.prepared = prepared
        return None

    def prepare(self, signature: Signature, form: Form, **settings: Any) -> None:
        """After the checks. `settings` are those of `Call`."""
        policy, known = self._policy, self._session.prepared
        signature = signature._replace(backend=policy.label(self._backend.name))
        call = Call(signature, policy.timeout, self.syncs, masks=self._masks(), **settings)
        is_fixed = form.elastic is not None and form.elastic.is_fixed
        takes_slot = self._is_low_latency or (is_fixed and self.name != CACHED_ELASTIC_DISPATCH)
        self.prepared = Prepared(call, form._replace(overlaps=self._overlaps), takes_slot)
        if _is_constant(self._key):
            if len(known) >= _MAX_PREPARED:
                known.clear()
            self.prepared = known.setdefault(self._key, self.prepared)
        self.prepared.most_rows = self._num_rows

    def run(self, given: Request) -> Result:
        session, request, routes = self._session, given, given.routes
        prepared: Prepared = self.prepared
        if prepared.copies:
            request = dense_request(given)
            prepared.copies = request is not given
        if type(routes) is Routes:  # A handle's, which may come from another device or stream.
            if self.device is not None and routes.sent.device != self.device:
                request = request._replace(routes=routes.to(self.device))
            elif routes.stream != self.stream and self.stream is not None:
                torch_calls.record_stream((routes.sent, routes.received), self.stream)
        if prepared.takes_recv_slot:
            session.hooks.check_room()
        call = prepared.call
        if (site := prepared.sites.get(self._site_key)) is None:
            site = prepared.sites[self._site_key] = self._site(call.signature)
        tokens = request.rows if request.topk_idx is None else request.topk_idx
        self._begin(site, tokens.shape[0])
        if self._backend is not self._channel:
            # Peers that listen on the fast path must hear that this rank is on the reference.
            self._channel.announce(call, None)
            self._channel = self._backend
        if prepared.step is None:
            prepared.step = self._backend.prepare(call, prepared.form)
        result = prepared.step(request)
        self._adopt(result)
        if result.receive is not None:
            self.hook = Hook(session, call.signature.operation, given, result, self.stream)
        elif prepared.takes_recv_slot:
            session.hooks.append(None)
            if given.out is not None and given.out is not result.rows:  # It is not dense.
                given.out.detach().copy_(result.rows)
        self._buffer._backend = "reference" if session.has_fallen_back else self._backend.name
        return result

    def resume(self, finish: Callable[[Sequence[Tensor]], Result]) -> Result:
        """Enters the context again, for the second half of a dispatch that has been deferred."""
        session, first_half, first_caller = self._session, self.event.event, self._caller_stream
        assert first_half is not None
        self._on_comm = self._callers_device = None
        # `__exit__` sets the state again, unless the group has failed since.
        session.flight_recorder.set_state(self._number, _RAISED)
        with self:
            session.flight_recorder.set_state(self._number, _ENTERED)
            self.start(self.device, True, previous_event=first_half)
            self._adopt(result := finish(()))
            if (caller := self._caller_stream) and caller != first_caller:
                # The first half has kept the plan's memory for its own caller.
                torch_calls.record_stream([result.routes.sent], caller)
        first_half._inputs = None  # The second half's event sees to them.
        return result

    def hand_over(self, result: Result, *others: Tensor) -> None:
        """Makes the current stream wait for the call, and lets it use these tensors."""
        self.event.current_stream_wait()
        lend_to_current_stream(result, others, self._caller_stream)

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        layout = self._results = self._backend.layout(topk_idx, num_experts)
        return layout

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        return self._backend.slots(maps)

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        made = self._backend.lend(demand)
        self._results = *self._results, *made
        return made

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        # If the dispatch has just fallen back, the fast path would take its rows for lost.
        backend = self._session.reference if self._session.has_fallen_back else self._backend
        backend.place(arrival, target, num_sms)

    def barrier(self) -> None:
        call = self._bare_call(self._policy.label(self._backend.name))
        self._begin(self._site(call.signature), -1)
        self._backend.announce(call, None)

    def _adopt(self, result: Result) -> None:
        if self._on_comm is not None:
            self._results = tensors_of(result)
        if result.borrowed and self._caller_stream is not None:
            self._session.results.keep(result.borrowed, self._caller_stream, None)
        if type(result.routes) is Routes:
            result.routes.stream = self.stream

    def _site(self, signature: Signature) -> KnownSite:
        return self._session.flight_recorder.site(signature)

    def _begin(self, site: KnownSite, num_tokens: int) -> None:
        """Enters the call in the flight recorder, and gives its kernels their tag."""
        session, self._in_step = self._session, True
        if self._is_captured:
            session.has_graphs = True
        else:
            self._number = session.flight_recorder.count + 1
            session.flight_recorder.write(self._number, site, num_tokens, _ENTERED)
        if session.fast is not None:
            session.fast.launcher.tag = self._number << SITE_BITS | site.index
            session.fast.launcher.is_capturing = self._is_captured

    def _bare_call(self, label: str = "") -> Call:
        """The hosts wait for a low-latency call that is refused, so it need not fail the buffer."""
        policy, is_low_latency = self._policy, self._is_low_latency
        if isinstance(policy, NamedPolicy):
            label = policy.label(self._backend.name)
        signature = Signature(self.name or "", label)
        return Call(signature, policy.timeout, self.syncs or is_low_latency, masks=self._masks())

    def _masks(self) -> bool:
        needs_all = self.syncs or self.name in (BARRIER, DISPATCH, CACHED_ELASTIC_DISPATCH)
        is_decoded = self._is_low_latency or (self._buffer._is_decoding and not needs_all)
        return self._policy.masks and is_decoded

    def _choose_backend(self, device: torch.device) -> None:
        fast = self._session.fast_for(self._policy)
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"tensors must be on a CPU or a CUDA GPU, not on {device}.")
        if fast is None or device == fast.device:
            return
        if device.type == "cuda" or self._policy.backend != "auto":
            raise ArgumentError(
                f"the tensors are on {device}, but the fast path runs on {fast.device}, which was "
                "the current device when the group's first buffer was built."
            )
        self._backend = self._session.reference

    def _capture_error(self) -> EPError:
        session = self._session
        if self._backend is session.fast:
            return ArgumentError(
                "a dispatch that sizes its result waits on the host, so it cannot be captured in a "
                "CUDA graph. Pass do_cpu_sync=False, to a Buffer num_worst_tokens, or to a "
                "HybridEPBuffer non_blocking=True."
            )
        what = "backend='check'" if self._backend.name == "check" else "on_timeout='fallback'"
        return BackendUnavailable(
            f"{'the reference' if self._backend is session.reference else what} cannot be captured "
            "in a CUDA graph. Run eagerly: --enforce-eager in vLLM, --disable-cuda-graph in SGLang."
        )

    def _tell_peers(self, name: str, error: BaseException) -> None:
        session, is_broken = self._session, contexts.is_broken_by(error)
        is_bare = self.prepared is None or self._is_low_latency
        call = self._bare_call() if is_bare else self.prepared.call
        is_known_to_all = self._in_step and isinstance(error, EPError)
        if not self._in_step:
            self._is_captured = not is_broken and is_capturing()
            self._begin(self._site(call.signature), -1)
        if not isinstance(error, Exception):
            self._channel.abandon(validation.interrupted(name, session.topology.rank))
            return
        if is_broken:
            return  # No kernel could tell them.
        if isinstance(error, CudaError):
            self._channel.abandon(error)
            return
        if is_known_to_all or self._is_captured:  # During a capture nothing runs, so nobody waits.
            return
        local_error = _as_ep_error(error)
        # Peers may be long in coming, and the cause should not have to wait for them.
        logger.warning("%s on rank %d: %s", name, session.topology.rank, local_error)
        try:
            self._channel.announce(call, local_error)
        except PeerTimeout as silence:
            raise local_error from silence
        except EPError as agreed:
            raise agreed from (None if local_error is error else error)


def _is_constant(key: object) -> bool:
    """An option may be a tensor, whose value can change while it stays the same object."""
    if isinstance(key, tuple):
        return all(map(_is_constant, key))
    return isinstance(key, Hashable) and not isinstance(key, Tensor)


def _as_ep_error(error: Exception) -> EPError:
    if isinstance(error, EPError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return CapacityError(str(error))
    return EPError(f"{type(error).__name__}: {error}")
