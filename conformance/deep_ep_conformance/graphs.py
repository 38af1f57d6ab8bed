"""A dispatch and its combine in a CUDA graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .results import bits_of
from .values import Inputs


class RoundTrip:
    """A captured dispatch and combine. All slots are empty then, so any replay has new routing."""

    def __init__(self, given: tuple[Inputs, Inputs], call: Callable[[int, Inputs], None]) -> None:
        """`call` makes the dispatch (0) or the combine (1)."""
        self._inputs, self._graph = [_blank(inputs) for inputs in given], torch.cuda.CUDAGraph()

        def round_trip() -> None:
            for number, inputs in enumerate(self._inputs):
                call(number, inputs)

        round_trip()
        # `torch.cuda.graph()` is avoided, since it waits for the GPU and collects garbage.
        with torch.cuda.stream(stream_for(given[0].x.device, "capture")):
            self._graph.capture_begin()
            round_trip()
            self._graph.capture_end()

    def replay(self, given: tuple[Inputs, Inputs]) -> None:
        for static, fresh in zip(self._inputs, given, strict=True):
            for target, source in zip(static.tensors(), fresh.tensors(), strict=True):
                bits_of(target).copy_(bits_of(source))
        self._graph.replay()


def can_capture(buffer: Any, device: torch.device) -> bool:
    backend, on_timeout = getattr(buffer, "backend", "fast"), getattr(buffer, "on_timeout", "")
    return device.type == "cuda" and backend == "fast" and on_timeout != "fallback"


def copy_of(results: Any) -> Any:
    """Copy a named tuple of results before the next replay overwrites it, keeping the strides."""

    def copy(tensor: Tensor) -> Tensor:
        bits = bits_of(tensor)
        return bits.new_empty_strided(bits.shape, bits.stride()).copy_(bits).view(tensor.dtype)

    return results._make(copy(value) if isinstance(value, Tensor) else value for value in results)


@cache
def stream_for(device: torch.device, _purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _blank(given: Inputs) -> Inputs:
    def zeros(tensor: Tensor) -> Tensor:
        return torch.zeros_like(bits_of(tensor)).view(tensor.dtype)

    return replace(
        given,
        x=zeros(given.x),
        scales=None if given.scales is None else zeros(given.scales),
        weights=None if given.weights is None else zeros(given.weights),
        biases=list(map(zeros, given.biases)),
        topk_idx=None if given.topk_idx is None else torch.full_like(given.topk_idx, -1),
    )
