"""Dispatch and combine by the decode protocol alone, as prepared steps.

Every line of a `__call__` counts toward a call's host time.
"""

import itertools
from typing import Any

import torch

from deep_ep_reference import Call, Cast, ExpertPlan, ExpertShape, Receive, expert_plan, fp8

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
    return _native.Cast(list(Cast).index(call.signature.cast))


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
        cast, (num_local, capacity, hidden) = call.signature.cast, shape.rows
        words = fp8.scale_words(hidden, cast)
        scales = (num_local, capacity, words), (words * capacity, 1, capacity), fp8.scale_type(cast)
        self._scales = None if cast is Cast.NONE else scales
        received_type: Any = self._row_type if cast is Cast.NONE else torch.float8_e4m3fn
        self._rows = shape.rows, (capacity * hidden, hidden, 1), received_type
        self._counts = (num_local,), (1,), torch.int32
        self._plan = (expert_plan.num_words(shape),), (1,), torch.int32

    def _launch(self, request: Request, results: tuple[Any, ...], tokens: int) -> Receive | None:
        """The results are rows, scales, counts and the plan."""
        launcher, launch, ids = self._launcher, self._native.launch_padded, request.topk_idx
        assert ids is not None
        tag, rest = launcher.tag, (results, *request.stats, tokens, ids.element_size())
        if not request.defers:
            launch(launcher.current_stream(), tag, True, True, 0, request, *rest)
            return None
        cell = self._cells.take(launcher.is_capturing)
        launch(launcher.current_stream(), tag, True, False, cell, request, *rest)
        return lambda: launch(launcher.current_stream(), tag, False, True, cell, (), *rest)


class PaddedDispatch(_PaddedStep):
    def __call__(self, request: Request) -> Result:
        new, num_tokens = torch_calls.allocator(), request.rows.shape[0]
        rows, counts, words = new(*self._rows), new(*self._counts), new(*self._plan)
        scales = self._scales and new(*self._scales)
        receive = self._launch(request, (rows, scales, counts, words), num_tokens)
        plan = ExpertPlan(self._shape, num_tokens, words)
        return Result(rows, scales, None, None, plan, counts, receive)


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
