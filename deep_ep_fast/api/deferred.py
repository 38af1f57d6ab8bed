"""The second half of a call with `defer_epilogue`. The first wait for its event runs it."""

import copy
import logging
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from deep_ep_reference import EPError

from ..interface import Result
from ..runtime.session import Session
from .arguments import dense
from .operation import Operation

logger = logging.getLogger("deep_ep_fast")

_DESTROYED = "the buffer was destroyed before the wait for this call. Wait first."


class DeferredDispatch:
    """If only the counts are on their way, the rows follow at the wait, or before another call.

    They then go on the communication stream, beside the work that the caller has queued since.
    """

    _error: BaseException | None = None

    def __init__(self, session: Session, operation: Operation, first_half: Result) -> None:
        """It is built inside the `operation`, so that no other call can come between."""
        self._session, self._operation, self._result = session, operation, first_half
        self._is_awaited = False
        if first_half.finish is not None:
            session.second_half = self._send_rows

    def wait(self) -> Result:
        session, operation, self._is_awaited = self._session, self._operation, True
        with session:
            if session.second_half == self._send_rows:
                session.catch_up()
        if self._error is not None:
            raise copy.copy(self._error) from self._error.__cause__
        if self._result.finish is not None:
            raise EPError(_DESTROYED)
        operation.hand_over(self._result)
        return self._result

    def _send_rows(self) -> None:
        assert self._result.finish is not None
        try:
            self._result = self._operation.resume(self._result.finish)
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
            if not self._is_awaited:  # The error is not that of the call which has got us here.
                logger.warning("A deferred dispatch has failed, and its wait will raise: %s", error)


def finish_combine(
    session: Session, operation: Operation, first_half: Result, biases: Sequence[Tensor]
) -> Result:
    """The sum is local, and runs on the current stream of the rows' device."""
    rows = first_half.rows
    with session, torch.cuda.device(rows.device) if rows.is_cuda else nullcontext():
        operation.hand_over(first_half, *biases)
        if first_half.finish is None:
            return first_half
        if session.is_released:
            raise EPError(_DESTROYED)
        return first_half.finish([dense(bias.detach()) for bias in biases])
