"""One call of a buffer, from its checks to its event. It is the only path from a front end.

A front end describes its arguments by a key that leaves out their numbers of rows. The first call
with that key runs the checks, and is then *prepared*. Later ones only look it up, and run it.
"""

import logging
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import (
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

from ..cuda import torch_calls
from ..cuda._native import CudaError
from ..cuda.torch_calls import StreamId
from ..diagnosis import contexts
from ..diagnosis.flight_recorder import SITE_BITS, KnownSite
from ..diagnosis.records import State
from ..interface import Backend, Form, Request, Result, Step
from ..policy import Policy
from ..routes import Routes
from ..runtime.result_keeper import NOW
from ..runtime.session import Session
from .arguments import dense_request
from .events import EventHandle, EventOverlap
from .hooks import Hook, defer
from .streams import OnCommStream, dependency_on, is_capturing

logger = logging.getLogger("deep_ep_fast")

_MAX_PREPARED = 1024
_ENTERED, _LAUNCHED = int(State.ENTERED), int(State.LAUNCHED)
_FINISHED, _RAISED = int(State.FINISHED), int(State.RAISED)


@dataclass(slots=True)
class Prepared:
    call: Call
    form: Form
    most_rows: int  # For which the checks have passed. All their limits are upper bounds.
    takes_recv_slot: bool  # On every backend, so that all refuse the same calls.
    copies: bool = True  # Whether an input may need a copy. The key decides that too.
    step: Step | None = None
    sites: dict[tuple[int, int], KnownSite] = field(default_factory=dict)


class Operation:
    """A context in which any error of this rank reaches the peers, in place of its next step.

    A buffer's method builds it. `name` is None for a local operation. Inside come `start`, then
    `find` and perhaps `prepare`, then `run`. Every line on that way counts toward host time.
    """

    device: torch.device | None = None
    stream: StreamId | None = None  # The one that the call runs on.
    hook: Hook | None = None
    _call: Call | None = None
    _caller_stream: StreamId | None = None
    _on_comm: OnCommStream | None = None
    _callers_device: int | None = None  # If it is not the call's.
    _is_captured: bool | None = None
    _leaves_wait = _overlaps = _in_step = False
    _inputs: Sequence[object] = ()
    _results: Sequence[object] = ()
    _number = 0  # In the flight recorder, which leaves out local operations and captures.

    def __init__(
        self,
        session: Session,
        policy: Policy,
        name: str | None,
        syncs: bool = False,
        is_low_latency: bool = False,
    ) -> None:
        self._session, self._policy, self._name = session, policy, name
        self._syncs, self._is_low_latency = syncs, is_low_latency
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
            session.raise_if_failed()
        except BaseException as error:
            session.__exit__(None, error, None)
            raise
        # Peers listen on the fast path if there is one, wherever this rank's tensors are.
        self.backend: Backend = session.backend_for(self._policy)
        self._channel = self.backend
        session.may_fall_back = self._policy.on_timeout == "fallback"
        if session.has_nvtx:
            torch.cuda.nvtx.range_push(f"deep_ep_fast {self._name or 'layout'}")
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        session, state = self._session, _RAISED
        try:
            try:
                if error is not None and self._name is not None:
                    self._tell_peers(self._name, error)
            finally:
                if self._on_comm is not None:
                    leaves_wait = self._leaves_wait and error is None
                    self.event.event = self._on_comm.finish(
                        self._inputs, self._results, leaves_wait
                    )
                elif self._leaves_wait:
                    self.event.event = EventHandle()
            if error is None:
                state = _LAUNCHED if self.backend is session.fast else _FINISHED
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

    @property
    def ran_on(self) -> str:
        return "reference" if self._session.has_fallen_back else self.backend.name

    def start(
        self,
        first: object,
        is_async: object = False,
        previous_event: object = None,
        allocates_on_comm: object = False,
        before_results: object = None,
    ) -> None:
        """Choose the backend and the stream by the call's first tensor, or by a device."""
        self._leaves_wait = bool(is_async)
        previous = None if previous_event is None else dependency_on(previous_event)
        before = None if before_results is None else dependency_on(before_results)
        device = self.device = first.device if isinstance(first, Tensor) else first  # type: ignore[assignment]
        if not isinstance(device, torch.device):
            self.device = None
            return  # The first check will name what is wrong.
        session, fast = self._session, self._session.fast
        is_there = fast is not None and device == fast.device
        if self.backend is not fast or not is_there:
            self._choose_backend(device)
        index = fast.index if fast is not None and is_there else device.index
        if index is None:
            return
        if (current := torch_calls.exchange_device(index)) != index:
            self._callers_device = current
        is_fast, is_captured = self.backend is fast, torch_calls.is_capturing()
        self._is_captured = is_captured
        if is_captured and (self._syncs or not is_fast):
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

    def find(self, key: Hashable, num_rows: int, inputs: Sequence[object]) -> Prepared | None:
        """`inputs` are the caller's own tensors, which the call reads or writes."""
        self._key = self._policy, self._name, self._overlaps, key
        self._num_rows, self._inputs = num_rows, inputs
        try:
            prepared: Prepared | None = self._session.prepared.get(self._key)
        except TypeError:  # Some option cannot be hashed.
            return None
        return prepared if prepared is not None and 0 <= num_rows <= prepared.most_rows else None

    def prepare(self, signature: Signature, form: Form, **settings: Any) -> Prepared:
        """After the checks of a call that `find` has not found. `settings` are those of `Call`."""
        policy, known, elastic = self._policy, self._session.prepared, form.elastic
        signature = signature._replace(backend=policy.label(self.backend.name))
        masks = self._is_low_latency and policy.masks
        call = Call(signature, policy.timeout, self._syncs, masks=masks, **settings)
        is_fixed = (
            elastic is not None and elastic.is_fixed and self._name != CACHED_ELASTIC_DISPATCH
        )
        form = form._replace(overlaps=self._overlaps)
        prepared = Prepared(call, form, self._num_rows, self._is_low_latency or is_fixed)
        if _is_constant(self._key):
            if len(known) >= _MAX_PREPARED:
                known.clear()
            if (earlier := known.get(self._key)) is not None:
                earlier.most_rows = self._num_rows
                return earlier
            known[self._key] = prepared
        return prepared

    def run(self, prepared: Prepared, request: Request) -> Result:
        session, call = self._session, prepared.call
        self._call = call
        if prepared.copies:
            given, request = request, dense_request(request)
            prepared.copies = request is not given
        if prepared.takes_recv_slot:
            session.hooks.check_room()
        if (site := prepared.sites.get(self._site_key)) is None:
            site = prepared.sites[self._site_key] = session.flight_recorder.site(call.signature)
        tokens = request.rows if request.topk_idx is None else request.topk_idx
        self._begin(call, site, tokens.shape[0])
        if prepared.step is None:
            prepared.step = self.backend.prepare(call, prepared.form)
        result = self._results = prepared.step(request)
        if result.borrowed and self._caller_stream is not None:
            session.results.keep(result.borrowed, self._caller_stream, None)
        if type(result.routes) is Routes:
            result.routes.stream = self.stream
        if result.receive is not None:
            self.hook = defer(session, call, request, result, self.stream)
        elif prepared.takes_recv_slot:
            session.hooks.append(None)
        return result

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        layout = self._results = self.backend.layout(topk_idx, num_experts)
        return layout

    def barrier(self) -> None:
        call = self._bare_call(self._policy.label(self.backend.name))
        self._begin(call, self._session.flight_recorder.site(call.signature), -1)
        self.backend.announce(call, None)

    def adopt(self, routes: Routes) -> Routes:
        """A handle's routes, where this call can use them."""
        if self.device is not None and routes.sent.device != self.device:
            return routes.to(self.device)
        if routes.stream != self.stream and self.stream is not None:
            torch_calls.record_stream((routes.sent, routes.received), self.stream)
        return routes

    def _begin(self, call: Call, site: KnownSite, num_tokens: int) -> None:
        self._record(site, num_tokens)
        self._in_step = True
        if self.backend is not self._channel:
            # Peers that listen on the fast path must hear that this rank is on the reference.
            self._channel.announce(call, None)
            self._channel = self.backend

    def _record(self, site: KnownSite, num_tokens: int) -> None:
        session, is_captured = self._session, self._is_captured
        if is_captured is None:
            is_captured = self._is_captured = is_capturing()
        if not is_captured:
            self._number = session.flight_recorder.count + 1
            session.flight_recorder.write(self._number, site, num_tokens, _ENTERED)
        else:
            session.has_graphs = True
        if session.fast is not None:
            launcher = session.fast.launcher
            launcher.tag, launcher.is_capturing = (
                self._number << SITE_BITS | site.index,
                is_captured,
            )

    def _bare_call(self, label: str = "") -> Call:
        """The hosts wait for a low-latency call that is refused, so it need not fail the buffer."""
        policy, is_low_latency = self._policy, self._is_low_latency
        signature, masks = Signature(self._name or "", label), is_low_latency and policy.masks
        return Call(signature, policy.timeout, self._syncs or is_low_latency, masks=masks)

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
        self.backend = self._session.reference

    def _capture_error(self) -> EPError:
        session = self._session
        if self.backend is session.fast:
            return ArgumentError(
                "a dispatch that sizes its result waits on the host, so it cannot be captured in a "
                "CUDA graph. Pass num_worst_tokens, or to an ElasticBuffer do_cpu_sync=False."
            )
        what = "backend='check'" if self.backend.name == "check" else "on_timeout='fallback'"
        return BackendUnavailable(
            f"{'the reference' if self.backend is session.reference else what} cannot be captured "
            "in a CUDA graph. Run eagerly: --enforce-eager in vLLM, --disable-cuda-graph in SGLang."
        )

    def _tell_peers(self, name: str, error: BaseException) -> None:
        session, is_broken = self._session, contexts.is_broken_by(error)
        call = self._bare_call() if self._call is None or self._is_low_latency else self._call
        if not self._in_step:
            self._is_captured = not is_broken and is_capturing()
            self._record(session.flight_recorder.site(call.signature), -1)
        if not isinstance(error, Exception):
            self._channel.abandon(validation.interrupted(name, session.topology.rank))
            return
        if is_broken:
            return  # No kernel could tell them.
        if isinstance(error, CudaError):
            self._channel.abandon(error)
            return
        is_known_to_all = self._in_step and isinstance(error, EPError)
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
