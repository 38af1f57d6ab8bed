"""One call of a buffer, from its checks to its event. Front ends run their steps through this."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from deep_ep_reference import (
    CACHED_ELASTIC_DISPATCH,
    ArgumentError,
    BackendUnavailable,
    Call,
    CapacityError,
    Delivery,
    Dispatched,
    EPError,
    Layout,
    Payload,
    PeerTimeout,
    Plan,
    Routing,
    RowStyle,
    Signature,
    SlotForm,
    SlotPlan,
    Sums,
    verdict,
)

from ..cuda._native import CudaError
from ..diagnosis import contexts
from ..diagnosis.journal import SITE_BITS
from ..diagnosis.records import State
from ..policy import Policy
from ..runtime.session import Session
from .arguments import TensorChecks
from .events import EventHandle, EventOverlap
from .streams import StreamOrder, cuda_event_of, is_capturing

logger = logging.getLogger("deep_ep_fast")

_AnyOperation = TypeVar("_AnyOperation", bound="Operation")
_AnyPlan = TypeVar("_AnyPlan", Plan, SlotPlan)


class Overlap(NamedTuple):
    previous_event: object
    async_finish: bool
    allocate_on_comm_stream: bool
    before_results: object = None  # Another event to wait for.


class Operation:
    """A context in which any error of this rank reaches the peers, in place of its next step.

    `name` is None for a local operation. `start` must be the first thing called inside.
    """

    _streams: StreamOrder | None = None
    _leaves_wait = _in_step = _takes_turn = False
    _inputs: Sequence[Tensor] = ()
    _results: tuple[Tensor | None, ...] = ()
    _number = 0  # In the journal, which leaves out local operations and captures.

    def __init__(
        self, session: Session, name: str | None, policy: Policy, syncs: bool = False
    ) -> None:
        self._session, self._name, self._policy = session, name, policy
        self._call = Call(Signature(name or "", ""), policy.timeout, syncs)
        self.event = EventOverlap()

    def __enter__(self: _AnyOperation) -> _AnyOperation:
        session = self._session
        session.__enter__()
        try:
            session.raise_if_failed()
            # Peers listen on the fast path if there is one, wherever this rank's tensors are.
            self._channel = self.backend = session.backend_for(self._policy)
            if self._name is not None:
                self._number = 0 if is_capturing() else session.journal.count + 1
                self._record(self._call.signature, -1)
        except BaseException as error:
            session.__exit__(None, error, None)
            raise
        session.may_fall_back = self._policy.on_timeout == "fallback"
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        session, state = self._session, State.RAISED
        try:
            try:
                if error is not None and self._name is not None:
                    self._tell_peers(self._name, error)
            finally:
                if self._streams is not None or self._leaves_wait:
                    self._finish(has_failed=error is not None)
            if error is None:
                if self._takes_turn:
                    session.hooks.append(None)
                state = State.LAUNCHED if self.backend is session.fast else State.FINISHED
        except BaseException as later:
            error = later
            raise
        finally:
            if self._number:
                session.journal.set_state(self._number, state)
            session.may_fall_back = False
            session.__exit__(None, error, None)

    @property
    def label(self) -> str:
        return self._policy.label(self.backend.name)

    @property
    def ran_on(self) -> str:
        return "reference" if self._session.has_fallen_back else self.backend.name

    def start(self, device: torch.device | None, overlap: Overlap) -> TensorChecks:
        """Choose the backend, and order the streams before the checks copy anything."""
        previous_event, before_results = map(
            cuda_event_of, (overlap.previous_event, overlap.before_results)
        )
        checks = TensorChecks(device)
        self._inputs = checks.seen
        self._leaves_wait = bool(overlap.async_finish)
        if device is None:
            return checks  # The first check will name what is wrong.
        self._choose_backend(device)
        if device.type == "cuda":
            self._refuse_capture()
            uses_reference = self.backend is not self._session.fast
            on_comm = uses_reference or self._leaves_wait or bool(overlap.allocate_on_comm_stream)
            self._streams = StreamOrder(self._session.stream(device), previous_event, on_comm)
            if before_results is not None:
                torch.cuda.current_stream(device).wait_event(before_results)
        return checks

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        layout = self.backend.layout(topk_idx, num_experts)
        self._results += layout
        return layout

    def declare(self, payload: Payload, num_experts: int, num_sms: int, staged_rows: int) -> None:
        """Say what this call moves, which all ranks must agree on."""
        signature, (_, timeout, syncs, *_) = self._signature(payload, num_experts), self._call
        self._settle(Call(signature, timeout, syncs, num_sms, staged_rows), payload)

    def declare_slots(
        self, payload: Payload, form: SlotForm, num_sms: int, may_use_all: bool, sums: Sums | None
    ) -> None:
        """As that, for an `ElasticBuffer`."""
        signature, (_, timeout, syncs, *_) = self._signature(payload, form.num_experts), self._call
        signature = signature._replace(
            operation=signature.operation if sums is None else sums.value,
            topk=form.topk,
            max_tokens=form.max_tokens if form.is_fixed else 0,
        )
        # On every backend, since on the fast path it may take a slot of the inbox.
        self._takes_turn = form.is_fixed and signature.operation != CACHED_ELASTIC_DISPATCH
        if self._takes_turn:
            self._session.hooks.check_room()
        self._settle(Call(signature, timeout, syncs, num_sms, may_use_all_sms=may_use_all), payload)

    def adopt(self, plan: _AnyPlan, device: torch.device) -> _AnyPlan:
        """A handle's plan, where this call can use it."""
        if self._streams is not None:
            # It may have been made on any stream.
            for tensor in plan.tensors:
                if tensor.is_cuda:
                    tensor.record_stream(self._session.stream(device))
                    tensor.record_stream(torch.cuda.current_stream(device))
        return plan.to(device)

    def dispatch(self, routing: Routing, payload: Payload) -> Dispatched:
        self._in_step = True
        dispatched = self.backend.dispatch(self._call, routing, payload)
        self._results += (*dispatched.plan.tensors, *dispatched.received)
        return dispatched

    def scatter(self, plan: Plan, payload: Payload) -> Payload:
        self._in_step = True
        received = self.backend.scatter(self._call, plan, payload)
        self._results += received
        return received

    def gather(self, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        self._in_step = True
        combined = self.backend.gather(self._call, plan, payload, biases)
        self._results += combined
        return combined

    def dispatch_slots(
        self, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        self._in_step = True
        delivery = self.backend.dispatch_slots(self._call, form, payload, style, tally)
        self._results += (*delivery.routes.tensors, *delivery.received, *delivery.summary, tally)
        return delivery

    def scatter_slots(self, routes: SlotPlan, payload: Payload, style: RowStyle) -> Payload:
        self._in_step = True
        received = self.backend.scatter_slots(self._call, routes, payload, style)
        self._results += received
        return received

    def gather_slots(self, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        self._in_step = True
        combined = self.backend.gather_slots(self._call, routes, payload, biases)
        self._results += combined
        return combined

    def barrier(self) -> None:
        signature = self._call.signature._replace(backend=self.label)
        self._in_step = True
        self.backend.announce(self._call._replace(signature=signature), None)

    def _signature(self, payload: Payload, num_experts: int) -> Signature:
        rows, scales, ids, weights = payload
        slots = weights if ids is None else ids
        return Signature(
            self._call.signature.operation,
            self.label,
            rows.shape[1],
            rows.dtype,
            0 if scales is None else scales.shape[1:].numel(),
            None if scales is None else scales.dtype,
            0 if slots is None else slots.shape[-1],
            None if ids is None else ids.dtype,
            None if weights is None else weights.dtype,
            num_experts,
        )

    def _settle(self, call: Call, payload: Payload) -> None:
        self._call = call
        self._record(call.signature, payload.rows.shape[0])
        if self.backend is not self._channel:
            self._change_channel(call)

    def _record(self, signature: Signature, num_tokens: int) -> None:
        session = self._session
        site = session.journal.site(signature)
        if self._number:
            session.journal.write(self._number, site, num_tokens, State.ENTERED)
        if session.fast is not None:
            session.fast.launcher.tag = self._number << SITE_BITS | site.index

    def _change_channel(self, call: Call) -> None:
        """Peers that listen on the fast path must hear that this rank is on the reference."""
        self._in_step = True
        self._channel.announce(call, None)
        self._in_step = False
        self._channel = self.backend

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

    def _refuse_capture(self) -> None:
        session = self._session
        uses_reference = self.backend is not session.fast
        if not (uses_reference or self._call.syncs) or not is_capturing():
            return
        if uses_reference:
            what = "backend='check'" if self.backend.name == "check" else "on_timeout='fallback'"
            raise BackendUnavailable(
                f"{'the reference' if self.backend is session.reference else what} cannot be "
                "captured in a CUDA graph. Run eagerly: --enforce-eager in vLLM, "
                "--disable-cuda-graph in SGLang."
            )
        raise ArgumentError(
            "a dispatch that sizes its result waits on the host, so it cannot be captured in a "
            "CUDA graph. Pass num_worst_tokens, or to an ElasticBuffer do_cpu_sync=False."
        )

    def _tell_peers(self, name: str, error: BaseException) -> None:
        if not isinstance(error, Exception):
            self._channel.abandon(verdict.interrupted(name, self._session.topology.rank))
            return
        if contexts.is_broken_by(error):
            return  # No kernel could tell them.
        if isinstance(error, CudaError):
            self._channel.abandon(error)
            return
        is_verdict = self._in_step and isinstance(error, EPError)
        if is_verdict or is_capturing():  # During a capture nothing runs, so nobody waits.
            return
        refusal = _as_refusal(error)
        # Peers may be long in coming, and the cause should not have to wait for them.
        logger.warning("%s on rank %d: %s", name, self._session.topology.rank, refusal)
        try:
            self._channel.announce(self._call, refusal)
        except PeerTimeout as silence:
            raise refusal from silence
        except EPError as agreed:
            raise agreed from (None if refusal is error else error)

    def _finish(self, has_failed: bool) -> None:
        leaves_wait = self._leaves_wait and not has_failed
        if self._streams is None:
            self.event.event = EventHandle() if leaves_wait else None
        else:
            self.event.event = self._streams.finish(self._inputs, self._results, leaves_wait)


def _as_refusal(error: Exception) -> EPError:
    if isinstance(error, EPError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return CapacityError(str(error))
    return EPError(f"{type(error).__name__}: {error}")
