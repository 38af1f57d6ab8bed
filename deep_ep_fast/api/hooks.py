"""The hook that ends a low-latency call which has only sent."""

from deep_ep_reference import ArgumentError, Call

from ..cuda import torch_calls
from ..cuda.torch_calls import StreamId
from ..interface import Request, Result
from ..runtime.hooks import PendingReceive
from ..runtime.session import Session
from .compiling import outside_compiled_code
from .streams import is_capturing


@outside_compiled_code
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
    session: Session, call: Call, request: Request, result: Result, sent_on: StreamId | None
) -> Hook:
    words = None if result.routes is None else result.routes.words
    written = result.rows, result.scales, result.counts, words, *request.stats
    receive = result.receive

    def receive_and_keep() -> None:
        """The results' memory must not be reused while another stream may still write it."""
        assert receive is not None
        receive()
        if sent_on is not None and (stream := torch_calls.current_stream(sent_on[1])) != sent_on:
            torch_calls.record_stream(written, stream)

    pending = PendingReceive(call.signature.operation, receive_and_keep, is_capturing())
    session.hooks.append(pending)
    return Hook(session, pending)
