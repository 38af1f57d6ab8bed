"""What low-latency calls with one signature share. All that is left is to allocate and to launch.

Every line here counts toward a call's host time.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import Call, Cast, ExpertPlan, ExpertShape, Receive, expert_plan, fp8

from ..diagnosis.journal import KnownSite
from . import _native

Vectors = tuple[int, ...] | None  # The address, stride and element size of each tally.

_bindings: Any = torch._C
# How torch.compile allocates, in half the time of torch.empty. It knows only the current device,
# and does not fill new tensors in deterministic mode.
_quick_empty = getattr(_bindings._dynamo.guards, "_empty_strided_cuda", None)


class HookCells:
    """A captured hook keeps its cell for good, so eager calls take theirs from the other half."""

    def __init__(self) -> None:
        half = _native.HOOK_CELLS // 2
        self._halves = [itertools.cycle(range(first, first + half)) for first in (0, half)]

    def take(self) -> int:
        return next(self._halves[torch.cuda.is_current_stream_capturing()])


class Prepared:
    """Its methods take the addresses of dense tensors, the current stream and the journal's tag."""

    def __init__(
        self,
        call: Call,
        shape: ExpertShape,
        exchange: "_native._LowLatencyLaunch",
        cells: HookCells,
        device: torch.device,
    ) -> None:
        self.call, self._shape, self._launch, self._cells = call, shape, exchange.launch, cells
        self.sites: dict[tuple[int, int], KnownSite] = {}  # For front ends to look up quickly.
        self.was_captured = False  # Of the last call.
        self._device, self._index = device, device.index
        self._row_type, cast = call.signature.row_type, call.signature.cast
        num_local, capacity, hidden = shape.rows
        words = fp8.scale_words(hidden, cast)
        scales = (num_local, capacity, words), (words * capacity, 1, capacity), fp8.scale_type(cast)
        self._scales = None if cast is Cast.NONE else scales
        received_type = self._row_type if cast is Cast.NONE else torch.float8_e4m3fn
        self._rows = shape.rows, (capacity * hidden, hidden, 1), received_type
        self._counts = (num_local,), (1,), torch.int32
        self._plan = (expert_plan.num_words(shape),), (1,), torch.int32

    def dispatch(
        self,
        stream: int,
        tag: int,
        x: int,
        topk_idx: int,
        num_tokens: int,
        index_bytes: int,
        vectors: Vectors,
        defers: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor, ExpertPlan, Receive | None]:
        new = self._allocator()
        rows, counts, words = new(*self._rows), new(*self._counts), new(*self._plan)
        scales = self._scales and new(*self._scales)
        tensors = (
            x,
            topk_idx,
            0,
            words.data_ptr(),
            rows.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            counts.data_ptr(),
            num_tokens,
            index_bytes,
        )
        plan = ExpertPlan(self._shape, num_tokens, words)
        if defers:
            return rows, scales, counts, plan, self._send(stream, tag, tensors, vectors)
        self.was_captured = self._launch(stream, True, True, 0, tag, tensors, vectors)
        return rows, scales, counts, plan, None

    def combine(
        self,
        stream: int,
        tag: int,
        x: int,
        topk_idx: int,
        topk_weights: int,
        plan: ExpertPlan,
        out: int,
        index_bytes: int,
        vectors: Vectors,
        defers: bool,
    ) -> Receive | None:
        words = plan.words.data_ptr()
        tensors = (x, topk_idx, topk_weights, words, out, 0, 0, plan.num_tokens, index_bytes)
        if defers:
            return self._send(stream, tag, tensors, vectors)
        self.was_captured = self._launch(stream, True, True, 0, tag, tensors, vectors)
        return None

    def new_sums(self, num_tokens: int) -> Tensor:
        hidden = self._shape.hidden
        sums: Tensor = self._allocator()((num_tokens, hidden), (hidden, 1), self._row_type)
        return sums

    def _allocator(self) -> Any:
        if (
            _quick_empty is None
            or _bindings._cuda_getDevice() != self._index
            or _bindings._get_deterministic_algorithms()
        ):
            return self._empty
        return _quick_empty

    def _empty(self, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, strides, dtype=dtype, device=self._device)

    def _send(self, stream: int, tag: int, tensors: tuple[int, ...], vectors: Vectors) -> Receive:
        cell = self._cells.take()
        self.was_captured = self._launch(stream, True, False, cell, tag, tensors, vectors)

        def receive() -> None:
            current = _bindings._cuda_getCurrentRawStream(self._index)
            self._launch(current, False, True, cell, tag, tensors, vectors)

        return receive
