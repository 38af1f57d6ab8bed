"""Dispatch and combine by the decode protocol alone, as prepared steps.

Every line of a `__call__` counts toward a call's host time.
"""

import itertools
from typing import Any

import torch
from torch.nn.functional import pad

from deep_ep_reference import Call, Cast, ExpertPlan, ExpertShape, Receive, expert_plan, fp4, fp8

from ..interface import Form, Request, Result, Step
from ..routes import Routes, layout_for
from . import _native, torch_calls
from .launcher import Launcher
from .throughput import column_major, combined_types, result_shapes
from .torch_calls import allocate, row_shapes

# In the order of `PlanLayout` in csrc/protocol.h.
_PLAN_PARTS = (
    *("stamp", "ranges", "routes", "num_routes", "source_tokens", "sent_ids", "own_rows"),
    *("sent_routes", "sent_starts", "return_starts"),
)


def plan_layout(shape: ExpertShape) -> list[int]:
    return [expert_plan.parts(shape)[name].start for name in _PLAN_PARTS]


def cast_of(call: Call) -> _native.Cast:
    """Rows that are cast already need none."""
    casts = list(Cast)[: list(Cast).index(Cast.FP4)]
    return _native.Cast(casts.index(cast) if (cast := call.signature.cast) in casts else 0)


class HookCells:
    """A cell carries a call's state on the GPU from its sending half to its hook.

    A captured hook keeps its cell for good, so eager calls take theirs from the other half.
    """

    def __init__(self) -> None:
        half = _native.HOOK_CELLS // 2
        self._halves = [itertools.cycle(range(first, first + half)) for first in (0, half)]

    def take(self, is_captured: bool) -> int:
        return next(self._halves[is_captured])


class _PaddedStep:
    """Low-latency mode's."""

    def __init__(
        self,
        call: Call,
        shape: ExpertShape,
        launcher: Launcher,
        native: _native.DecodeCall,
        cells: HookCells,
    ) -> None:
        self._shape, self._launcher, self._native, self._cells = shape, launcher, native, cells
        self._row_type: Any = call.signature.row_type

    def _launch(
        self, request: Request, results: tuple[Any, ...], tokens: int, row_scales: int = 0
    ) -> Receive | None:
        """The results are rows, scales, counts and the plan. `row_scales` is an address."""
        launcher, launch, ids = self._launcher, self._native.launch_padded, request.topk_idx
        assert ids is not None
        tag, words = launcher.tag, None
        rest = results, *request.stats, tokens, ids.element_size(), row_scales
        if (signals := request.signals) is not None:
            num_routes = self._shape.num_ranks * self._shape.max_tokens * self._shape.topk
            scratch = torch_calls.allocator()((num_routes,), (1,), torch.int64)
            words = signals.words.data_ptr(), *signals[1:], scratch.data_ptr()
        if not request.defers:
            launch(launcher.current_stream(), tag, True, True, 0, request, *rest, words)
            return None
        cell = self._cells.take(launcher.is_capturing)
        launch(launcher.current_stream(), tag, True, False, cell, request, *rest, words)

        def receive() -> None:
            launch(launcher.current_stream(), tag, False, True, cell, (), *rest, None)

        return receive


class PaddedDispatch(_PaddedStep):
    def __init__(self, call: Call, shape: ExpertShape, *others: Any) -> None:
        super().__init__(call, shape, *others)
        cast, (num_local, capacity, width) = call.signature.cast, shape.rows
        row_type: Any = {Cast.NVFP4: torch.uint8}.get(cast, self._row_type)
        self._scales: tuple[Any, ...] | None = None
        if cast.is_fp4:
            width, self._scales = (width + 1) // 2, _fp4_scales(call, shape)
        elif cast is not Cast.NONE:
            words, row_type = fp8.scale_words(width, cast), torch.float8_e4m3fn
            strides = words * capacity, 1, capacity
            self._scales = (num_local, capacity, words), strides, fp8.scale_type(cast)
        self._rows = (num_local, capacity, width), (capacity * width, width, 1), row_type
        self._row_scales = None
        if call.signature.weight_type is not None:
            self._row_scales = (num_local, capacity), (capacity, 1), torch.float32
        self._counts = (num_local,), (1,), torch.int32
        self._plan = (expert_plan.num_words(shape),), (1,), torch.int32
        self._groups = -(-shape.hidden // fp4.GROUP_CHANNELS) if cast is Cast.FP4 else 0

    def __call__(self, request: Request) -> Result:
        new, num_tokens = torch_calls.allocator(), request.rows.shape[0]
        rows, counts, words = new(*self._rows), new(*self._counts), new(*self._plan)
        scales: Any = self._scales and new(*self._scales)
        floats, address = None, 0
        if request.scales is not None:
            if missing := -request.scales.shape[1] % 4:  # The kernel moves whole words.
                request = request._replace(
                    scales=pad(request.scales.view(torch.uint8), (0, missing))
                )
            if self._groups % 4:
                scales = scales[:, :, : self._groups]
            if self._row_scales is not None:
                address = (floats := new(*self._row_scales)).data_ptr()
        receive = self._launch(request, (rows, scales, counts, words), num_tokens, address)
        plan = ExpertPlan(self._shape, num_tokens, words)
        return Result(rows, scales, None, floats, plan, counts, receive)


def _fp4_scales(call: Call, shape: ExpertShape) -> tuple[Any, ...]:
    """The arguments of `empty`. `spec.fp4.swizzle` explains the tiles."""
    (num_local, capacity, hidden), dtype = shape.rows, call.signature.scale_type
    words, tiles = fp4.scale_words(hidden), -(-capacity // fp4.TILE_ROWS)
    if call.signature.cast is Cast.FP4:
        return (num_local, capacity, 4 * words), (4 * words * capacity, 4 * words, 1), dtype
    strides = 16, 4, 512 * words, 1, 512, 512 * words * tiles
    return (32, 4, tiles, 4, words, num_local), strides, dtype or torch.float8_e4m3fn


class PaddedCombine(_PaddedStep):
    def __call__(self, request: Request) -> Result:
        (_, num_tokens, words), hidden = request.routes, self._shape.hidden
        if (out := request.out) is None:
            out = torch_calls.allocator()((num_tokens, hidden), (hidden, 1), self._row_type)
        receive = self._launch(request, (out, None, None, words), num_tokens)
        return Result(out, None, None, None, None, None, receive)


def elastic_dispatch(
    call: Call, form: Form, launcher: Launcher, native: _native.DecodeCall
) -> Step:
    assert form.elastic is not None
    layout, shapes = layout_for(launcher.topology, form.elastic), result_shapes(form)
    _, num_rows, _ = sizes = *form.elastic.fixed_rows(layout.num_ranks), form.elastic.max_tokens
    rows, scales, ids, weights = (one and ((num_rows, *one[0]), *one[1:]) for one in shapes)
    if shapes[1] and form.style.has_column_major_scales:
        scales = column_major(num_rows, shapes[1])
    (_, start, step), made = layout.ends[0], (rows, scales, ids, weights)

    def dispatch(request: Request) -> Result:
        new, num_tokens = torch_calls.allocator(), request.rows.shape[0]
        sent = new((start + step * num_tokens,), (1,), torch.int32)
        routes, results = Routes(layout, num_tokens, *sizes, sent), [a and new(*a) for a in made]
        stream, stats = launcher.current_stream(), request.stats.received
        native.launch(stream, launcher.tag, routes, request, results, (), stats)
        return Result._make((*results, routes, [], None, (), None))

    return dispatch


def elastic_combine(call: Call, form: Form, launcher: Launcher, native: _native.DecodeCall) -> Step:
    shapes = row_shapes(combined_types(call, form))

    def combine(request: Request) -> Result:
        routes, stream = request.routes, launcher.current_stream()
        results = allocate(torch_calls.allocator(), routes.num_tokens, shapes)
        native.launch(stream, launcher.tag, routes, request, results, request.biases, None)
        return Result(*results)

    return combine
