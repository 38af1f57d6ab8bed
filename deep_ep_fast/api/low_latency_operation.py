"""One low-latency call. Unless it is asynchronous it stays on the caller's stream."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError, Call, ExpertPlan, Receive, Signature

from ..policy import Policy
from ..runtime.hooks import PendingReceive
from ..runtime.session import Session
from .arguments import tensor_on
from .handle import LowLatencyHandle
from .operation import Operation
from .streams import StreamOrder, is_capturing


class LowLatencyOperation(Operation):
    """`begin`, `commit` and `conclude` are called in this order, around the backend's step."""

    def __init__(self, session: Session, name: str, policy: Policy) -> None:
        super().__init__(session, name, policy, syncs=True)
        self._call = self._call._replace(masks=policy.masks)

    def meet(self) -> None:
        """A barrier, in place of all three."""
        call = self._call._replace(signature=Signature(self._call.signature.operation, self.label))
        self.commit(call, -1)
        self.backend.announce(call, None)

    def begin(self, name: str, first: object, async_finish: bool) -> torch.device:
        """Choose the backend and the stream by the call's first tensor. Returns its device."""
        device = self._device = (
            first if isinstance(first, Tensor) else tensor_on(None, name, first)
        ).device
        session = self._session
        fast = session.fast
        self.stream: int | None = None
        if fast is not None and self.backend is fast and device == fast.device:
            self.stream = fast.launcher.current_stream()
        else:
            self._choose_backend(device)
            if device.type == "cuda":
                self._refuse_capture()
                self.stream = torch.cuda.current_stream(device).cuda_stream
        session.hooks.check_room()
        if async_finish:
            self._leaves_wait = True
            if self.stream is not None:
                self._streams = StreamOrder(session.stream(device), None, on_comm=True)
                self.stream = session.stream(device).cuda_stream
        return device

    def adopt_routes(self, handle: LowLatencyHandle, device: torch.device) -> ExpertPlan:
        plan = handle.plan
        if plan.words.device != device:
            return plan._replace(words=plan.words.to(device))
        if handle.stream != self.stream:
            plan.words.record_stream(torch.cuda.current_stream(device))
        return plan

    def commit(self, call: Call, num_tokens: int) -> None:
        self._record(call.signature, num_tokens)
        if self.backend is not self._channel:
            self._change_channel(call)
        self._in_step = True

    def conclude(
        self,
        inputs: Sequence[Tensor | None],
        results: Sequence[Tensor | None],
        receive: Receive | None,
    ) -> "Hook | None":
        """`results` are all the tensors that `receive` writes."""
        if self._streams is not None:
            self._inputs = [tensor for tensor in (*inputs, *results) if tensor is not None]
            self._results = tuple(results)
        if receive is None:
            self._session.hooks.append(None)
            return None
        return defer(self._session, self._call, receive, results, self._device, self.stream)


class Hook:
    """Receives, on the stream that is current when it is called. Further calls do nothing."""

    __slots__ = ("_session", "pending")

    def __init__(self, session: Session, pending: PendingReceive) -> None:
        self._session, self.pending = session, pending

    def __call__(self) -> None:
        pending = self.pending
        with self._session:
            if pending.receive is not None and not self._session.is_released:
                if pending.is_captured != is_capturing():
                    raise ArgumentError(
                        f"a {pending.operation} and its hook must both be captured in CUDA graphs, "
                        "or neither."
                    )
                pending.finish()  # Also after a failure, since it marks the results as bad.
            self._session.raise_if_failed()


def defer(
    session: Session,
    call: Call,
    receive: Receive,
    results: Sequence[Tensor | None],
    device: torch.device,
    stream: int | None,
) -> Hook:
    """`stream` is the one on which the call has sent."""
    if stream is not None:
        receive = partial(_receive_and_keep, receive, results, device, stream)
    pending = PendingReceive(call.signature.operation, receive, is_capturing())
    session.hooks.append(pending)
    return Hook(session, pending)


def _receive_and_keep(
    receive: Receive, results: Sequence[Tensor | None], device: torch.device, sent_on: int
) -> None:
    """The results' memory must not be reused while another stream may still write it."""
    receive()
    if torch._C._cuda_getCurrentRawStream(device.index) != sent_on:
        stream = torch.cuda.current_stream(device)
        for tensor in results:
            if tensor is not None:
                tensor.record_stream(stream)
