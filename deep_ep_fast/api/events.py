"""DeepEP's event classes. Without a GPU they work, and do nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..cuda import torch_calls
from ..cuda.torch_calls import StreamId
from ..runtime.result_keeper import Position, position_in
from .compiling import outside_compiled_code


@outside_compiled_code
class EventHandle:
    """Marks the work that a stream holds now.

    Args:
        stream: By default, the current one.

    Attributes:
        cuda_event: The `torch.cuda.Event`, or None without a GPU.
    """

    cuda_event: torch.cuda.Event | None = None
    _position: Position = (None, 0)  # How far in a caller's stream this event lies, at least.
    # A call's inputs, its communication stream, and the caller's. Their memory must not be reused
    # before the caller's stream has waited. Holding them until then spares `record_stream`, which
    # would keep that memory from a host that runs ahead.
    _inputs: tuple[Sequence[object], StreamId, StreamId] | None = None

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        if torch.cuda.is_initialized():
            stream = stream or torch.cuda.current_stream()
            self._position = position_in(torch_calls.id_of(stream))
            self.cuda_event = torch.cuda.Event()
            self.cuda_event.record(stream)

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the marked work. The host does not wait."""
        if self.cuda_event is not None:
            current = torch_calls.current_stream(torch_calls.current_device())
            self.cuda_event.wait(torch_calls.stream_of(current))
            if (inputs := self._inputs) is not None and current == inputs[2]:
                self._inputs = None

    def __del__(self) -> None:
        if self._inputs is not None:
            torch_calls.record_stream(*self._inputs[:2])


@outside_compiled_code
class EventOverlap:
    """The end of a call. As a context manager it waits on exit, so that the work inside overlaps.

    Args:
        event: None if the current stream has waited already.
        extra_tensors: Kept alive for as long as the event is.
    """

    _releases_on_exit = False
    _hooks: tuple[Callable[[], Any], ...] = ()

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[object] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait for the call. The first wait also runs any hooks.

        The host waits only for the counts of a dispatch with `defer_epilogue`.

        Args:
            release_handle: Then drops `event` and `extra_tensors`.

        Returns:
            The result of the first hook, which is that of a call with `defer_epilogue`; or None.
        """
        if self.event is not None:
            self.event.current_stream_wait()
        result = None
        if self._hooks:
            result = self._run_next_hook()
            while self._hooks:
                self._run_next_hook()
            if self.event is not None:  # Other streams must wait for the hooks' work too.
                self.event = EventHandle()
        if release_handle:
            self.event = self.extra_tensors = None
        return result

    def wait(self) -> Any:
        """As `current_stream_wait()`."""
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        """Has the first wait call a function, after those that were registered earlier.

        Args:
            hook_after_wait: It takes no argument, and runs on the stream that waits.
        """
        self._hooks += (hook_after_wait,)

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        """For `with event(release_handle=True):`."""
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        self.current_stream_wait(releases)

    def _run_next_hook(self) -> Any:
        """If it raises, the next wait runs the others."""
        hook, self._hooks = self._hooks[0], self._hooks[1:]
        return hook()
