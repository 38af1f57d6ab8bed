"""Moves a call to the communication stream, and orders its work and memory with the caller's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError

from ..cuda import torch_calls
from ..cuda.torch_calls import StreamId
from ..interface import Result
from ..routes import Routes
from ..runtime.result_keeper import NOW, Position, present_position
from ..runtime.session import Session
from .events import EventHandle, EventOverlap

Dependency = tuple[torch.cuda.Event, Position]


def dependency_on(previous_event: object) -> Dependency | None:
    event = previous_event.event if isinstance(previous_event, EventOverlap) else previous_event
    if isinstance(event, EventHandle):
        return None if event.cuda_event is None else (event.cuda_event, event._position)
    if event is None or isinstance(event, torch.cuda.Event):
        return None if event is None else (event, (None, 0))
    raise ArgumentError(
        f"previous_event must be an EventOverlap or EventHandle, not {type(event).__name__}."
    )


class OnCommStream:
    """Until `end`, the communication stream is current, and so owns the call's new tensors.

    The caller's stream could hand out memory that its work after `previous_event` still uses.
    """

    def __init__(
        self,
        session: Session,
        caller: StreamId,
        previous: Dependency | None,
        before_results: Dependency | None,
        is_captured: bool,
    ) -> None:
        self._session, self._caller, self._is_captured = session, caller, is_captured
        self._comm = comm = session.comm_stream(caller[1])
        self.stream = comm.id
        if previous is None:
            comm.event.record(torch_calls.stream_of(caller))
        event, position = previous or (comm.event, (caller, NOW))
        event.wait(comm.stream)
        if before_results is not None:
            before_results[0].wait(comm.stream)
        if session.results.held and not is_captured:
            session.results.release(position, comm.id)
        self._position = position if previous else present_position(caller)
        torch_calls.set_stream(*comm.id)

    def end(
        self, inputs: Sequence[object], results: Sequence[Tensor | None], leaves_wait: bool
    ) -> EventHandle | None:
        caller, comm = self._caller, self._comm
        torch_calls.set_stream(*caller)
        # A caller who allocates on this stream too could be handed what the keeper releases.
        keeper = self._session.results
        if self._is_captured or self._session.shares_stream:
            torch_calls.record_stream(keeper.others(results, caller), caller)
        else:
            keeper.keep(results, caller, comm.id)
        # Held inputs are freed behind the caller's wait, which is enough if they are that stream's.
        # Torch then ignores the record. An event from elsewhere suggests that they are not.
        holds_inputs = self._position[0] == caller and not self._is_captured
        if holds_inputs:
            torch_calls.record_stream(keeper.others(inputs, caller), caller)
        else:
            torch_calls.record_stream(inputs, comm.id)
        event = torch.cuda.Event() if leaves_wait else comm.event
        event.record(comm.stream)
        if not leaves_wait:
            event.wait(torch_calls.stream_of(caller))
            return None
        end = EventHandle.__new__(EventHandle)
        end.cuda_event, end._position = event, self._position
        end._inputs = (inputs, comm.id, caller) if holds_inputs else None
        return end


def lend_to_current_stream(result: Result, others: Sequence[object], user: StreamId | None) -> None:
    """Their memory is safe only for `user`, and must not be reused while another stream has it."""
    if user is not None and (current := torch_calls.current_stream(user[1])) != user:
        torch_calls.record_stream([*tensors_of(result), *others], current)


def tensors_of(result: Result) -> list[Tensor]:
    """All that a call has written, the handle's too."""
    routes = result.routes
    words = (routes.sent, routes.received) if type(routes) is Routes else (routes and routes.words,)
    return [one for one in (*result[:4], *words, result.counts) if isinstance(one, Tensor)]
