"""Runs a layer's call on a stream of its own. Autograd then runs its backward pass there too."""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from deep_ep_reference import ArgumentError

_Result = TypeVar("_Result")


class Pending(Generic[_Result]):
    """A call of an `ExpertParallel` that runs beside whatever is queued before its `wait()`."""

    def __init__(self, call: Callable[..., _Result], *arguments: Any, **keywords: Any) -> None:
        self._done: Any = None
        self._hooks = _saved_tensor_hooks()
        first = arguments[0]
        if torch.compiler.is_compiling() or not (isinstance(first, Tensor) and first.is_cuda):
            self._result = call(*arguments, **keywords)
            return
        self._device, stream = first.device, _side_stream(first.device)
        stream.wait_stream(torch.cuda.current_stream(first.device))
        for tensor in _on_gpu(arguments):
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            self._result = call(*arguments, **keywords)
        self._done = stream.record_event()

    def wait(self) -> _Result:
        """Makes the current stream wait for the call. The host does not wait.

        Returns:
            What `dispatch` or `combine` returns.

        Raises:
            ArgumentError: The call was started inside an activation checkpoint that has ended.
        """
        # `_OnThisStream` guards only the checkpoint that it runs in.
        if self._hooks is not None and self._hooks != _saved_tensor_hooks():
            raise ArgumentError(
                "wait() must be inside the activation checkpoint (or saved_tensors_hooks) that"
                " started the call, or the backward pass would recompute on the call's stream"
            )
        result: Any = self._result
        if self._done is None:
            return self._result
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._done)
        for tensor in _on_gpu(result):
            tensor.record_stream(stream)
        mark = _OnThisStream.apply
        return cast(
            _Result, mark(result) if isinstance(result, Tensor) else (mark(result[0]), *result[1:])
        )


class _OnThisStream(torch.autograd.Function):
    """Changes nothing, but is the first of the backward pass to ask for a saved tensor.

    An activation checkpoint recomputes on the stream of whoever asks first. On the side stream,
    its activations would be freed for that stream while the caller's still reads them.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor.new_empty(0))
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return gradient


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Of high priority, since peers wait for its kernels."""
    return torch.cuda.Stream(device, priority=-1)


def _saved_tensor_hooks() -> object:
    """Each activation checkpoint has its own."""
    if torch.compiler.is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _on_gpu(values: object) -> list[Tensor]:
    """A DTensor has no `record_stream`. It is left for the call to refuse."""
    tensors = [one for one in tree_leaves(values) if isinstance(one, Tensor)]
    return [one for one in tensors if one.is_cuda and not hasattr(one, "placements")]
