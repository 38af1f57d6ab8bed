"""The hook that ends a low-latency call which has only sent."""

from deep_ep_reference import ArgumentError

from ..cuda.torch_calls import StreamId
from ..interface import Request, Result
from ..runtime.hooks import PendingReceive
from ..runtime.session import Session, is_capturing
from .compiling import outside_compiled_code
from .streams import lend_to_current_stream


@outside_compiled_code
class Hook:
    """Receives, on the stream that is current when it is called. Further calls do nothing."""

    __slots__ = ("_session", "pending")

    def __init__(
        self, session: Session, name: str, request: Request, result: Result, stream: StreamId | None
    ) -> None:
        """`stream` is the one that has sent."""
        out, stats = request.out, request.stats  # The hook must not keep the rows that were sent.

        def receive() -> None:
            assert result.receive is not None
            result.receive()
            if out is not None and out is not result.rows:  # It is not dense.
                out.detach().copy_(result.rows)
            lend_to_current_stream(result, (out, *stats), stream)

        self._session, self.pending = session, PendingReceive(name, receive, is_capturing())
        session.hooks.append(self.pending)

    def __call__(self) -> None:
        pending = self.pending
        with self._session:
            if pending.receive is not None and not self._session.is_released:
                if pending.is_captured != is_capturing():
                    raise ArgumentError(
                        f"a {pending.operation} and its hook must both be captured in CUDA graphs, "
                        "or neither."
                    )
                self._session.catch_up()
                pending.finish()  # Also after a failure, since it marks the results as bad.
            self._session.raise_if_failed()
