"""Throughput dispatch and combine as prepared steps, for either class of buffer and any topology.

A step only allocates, and passes its tensors to csrc/host/prepared.cpp. Every line of a `__call__`
counts toward a call's host time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import CACHED_ELASTIC_DISPATCH, Call, Sums
from deep_ep_reference.tensors import Fields, RowType

from ..interface import CACHED_DISPATCH, Form, Request, Result
from ..routes import Routes, layout_for
from . import _native, torch_calls
from .arena import Arena
from .geometry import FEW_BLOCKS
from .launcher import ELEMENT_TYPES, Launcher
from .torch_calls import Empty, RowShape, allocate, row_shapes

_INT, _BYTE, _UNIT = torch.int32, torch.uint8, (1,)
_LANES = 32
_WORTH_A_LAUNCH = 8 << 20  # Bytes of rows.

# From the constant arguments, the types of the rows that travel, and the kernel that moves them.
MakeNative = Callable[[_native.Constants, Fields, str], _native.ThroughputCall]


def constants(call: Call, form: Form, launcher: Launcher[Any], **more: int) -> _native.Constants:
    (rows, scales, ids, _), elastic, args = form.types, form.elastic, _native.ElasticArgs()
    assert rows is not None
    layout = layout_for(launcher.topology, elastic)
    args.topk, args.row_bytes = call.signature.topk, rows.num_bytes
    args.experts_per_rank = call.signature.num_experts // layout.num_ranks
    args.index_bytes = 0 if ids is None else ids.dtype.itemsize
    if elastic is not None:
        args.index_bytes, args.alignment = elastic.index_type.itemsize, elastic.alignment
        args.is_expanded, args.heeds_nodes = elastic.is_expanded, elastic.heeds_nodes
        args.num_rank_sums = layout.num_rank_sums
        args.zeroes_gaps, args.scales_pitch = form.style
        args.returns_each_slot = call.signature.operation == Sums.UNROUNDED
    if rows.dtype in ELEMENT_TYPES:
        args.set_element(ELEMENT_TYPES.index(rows.dtype))
    if scales is not None:
        args.scale_bytes = scales.dtype.itemsize
        args.num_scales = scales.num_bytes // scales.dtype.itemsize
    for name, value in more.items():
        setattr(args, name, value)
    return _native.Constants(args, layout.places())


def result_shapes(form: Form) -> list[RowShape | None]:
    """Of what an `ElasticBuffer`'s dispatch returns."""
    (rows, scales, _, weights), elastic = form.types, form.elastic
    assert elastic is not None
    slots = () if elastic.is_expanded else (elastic.topk,)
    ids = None if elastic.is_expanded else RowType(slots, elastic.index_type)
    return row_shapes([rows, scales, ids, weights and RowType(slots, torch.float32)])


def column_major(num_rows: int, shape: RowShape) -> tuple[Any, ...]:
    """The arguments of `empty` for scales as TMA wants them."""
    width, _, dtype = shape
    return (num_rows, *width), (1, num_rows + -num_rows % 4)[: 1 + len(width)], dtype


def combined_types(call: Call, form: Form) -> Fields:
    rows, _, _, weights = form.types
    return rows, None, None, weights and RowType((call.signature.topk,), torch.float32)


class _Step:
    def __init__(self, launcher: Launcher[Any], arena: Arena | None) -> None:
        self._launcher, self._arena = launcher, arena

    def _borrow(
        self, new: Empty, num_rows: int, shapes: Sequence[RowShape | None], num_expanded: int = 0
    ) -> list[Any] | None:
        """Tensors that peers reach in place, as `Arena.allocate` gives them."""
        # A graph's tensors must come from its own pool, which keeps them for its replays.
        if self._arena is None or self._launcher.is_capturing:
            return None
        tensors = self._arena.allocate(num_rows, shapes, num_expanded)
        if new is not torch_calls.empty and tensors is not None:
            # Our last call may still use that memory, on another stream.
            self._launcher.endpoint.include(self._launcher.current_stream())
            return [None if tensor is None else torch_calls.fill(tensor) for tensor in tensors]
        return tensors


class Dispatch(_Step):
    """Rows arrive in `staged` tensors. An `ElasticBuffer` makes its other results from those."""

    def __init__(
        self, call: Call, form: Form, launcher: Launcher[Any], arena: Arena | None, make: MakeNative
    ) -> None:
        super().__init__(launcher, arena)
        self._call, self._form = call, (elastic := form.elastic)
        self._layout = layout_for(launcher.topology, elastic)
        self._is_cached = call.signature.operation in (CACHED_DISPATCH, CACHED_ELASTIC_DISPATCH)
        self._num_local = call.signature.num_experts // launcher.topology.num_ranks
        self._is_direct = "send_rows" in self._layout.parts  # Peers can write expanded rows.
        staged, meta_words = list(form.types), 0
        self._others: list[tuple[int, RowShape]] = []  # By field.
        self._kept = list(range(4))  # The staged fields that are results.
        self._column_major = form.style.has_column_major_scales
        if elastic is not None:
            is_compact, has_weights = not elastic.is_expanded, staged[3] is not None
            self._fixed_rows = elastic.fixed_rows(launcher.topology.num_ranks)
            if not self._is_cached:
                meta_words = 1 + elastic.topk * (1 + has_weights + elastic.is_expanded)
                staged[2:] = None, RowType((meta_words,), torch.float32)
            is_staged = True, not self._column_major, False, self._is_cached
            self._others = [
                (field, shape)
                for field, shape in enumerate(result_shapes(form))
                if shape is not None and not (is_compact and is_staged[field])
            ]
            self._kept = [field for field in range(4) if is_compact and is_staged[field]]
        self._staged = row_shapes(staged)
        args = constants(call, form, launcher, token_meta_words=meta_words)
        self._native = make(args, staged, "scatter")

    def __call__(self, request: Request) -> Result:
        launcher, new, native = self._launcher, torch_calls.allocator(), self._native
        stream, routes = launcher.current_stream(), request.routes
        counts, planned, routing, plans = None, None, (), False
        if not self._is_cached:
            num_tokens, counts, plans = request.rows.shape[0], [], not self._call.syncs
            if self._form is None:
                routing, sizes = routes[:2], (routes.fixed_rows,) * 2
            else:
                sizes = self._fixed_rows
            sent = new((native.sent_words(num_tokens),), _UNIT, _INT)
            routes = planned = Routes(self._layout, num_tokens, *sizes, request.max_tokens, sent)
            if not plans:
                counts = self._count(request, routing, routes, new, stream)

        num_compact, num_rows = routes.num_compact, routes.num_rows
        borrowed = self._borrow(new, num_compact, self._staged, num_rows * self._is_direct)
        staged = borrowed or allocate(new, num_compact, self._staged)
        results: list[Any] = [None] * 4
        for field, shape in self._others:
            if field == 0 and len(staged) > 4:
                tensor = staged[4]
            elif field == 1 and self._column_major:
                tensor = new(*column_major(num_rows, shape))
            else:
                tensor = new((num_rows, *shape[0]), shape[1], shape[2])
            results[field] = tensor
        # What only our kernels use needs no keeping, since they run in order.
        kept, common = staged[4:], (stream, launcher.tag, routes, request, routing, plans, staged)
        native.dispatch(*common, results, request.stats.received, bool(borrowed) + len(kept))
        for field in self._kept:
            results[field] = staged[field]
            kept.append(staged[field])
        return Result._make((*results, planned, counts, None, kept if borrowed else ()))

    def _count(
        self, request: Request, routing: Sequence[Tensor], routes: Routes, new: Empty, stream: int
    ) -> list[int]:
        """Waits for the counts, and completes `routes` with them."""
        launcher, form, layout = self._launcher, self._form, self._layout
        request_id = next(launcher.request_ids)
        self._native.plan(stream, launcher.tag, request_id, routes, request, routing)
        report = launcher.await_request(request_id, self._call.timeout)
        routes.num_compact = routes.num_rows = report.arriving_rows(layout.topology.rank)
        counts = report.expert_counts(self._num_local)
        if form is not None:
            routes.received = new((layout.ends[1].word(routes.num_compact),), _UNIT, _INT)
            if form.is_expanded:
                step = form.alignment
                routes.num_rows = sum(counts if step == 1 else [n + -n % step for n in counts])
        return counts


class Combine(_Step):
    """Rows go straight from where they lie, unless a local kernel stages them first."""

    def __init__(
        self,
        call: Call,
        form: Form,
        launcher: Launcher[Any],
        arena: Arena | None,
        make: MakeNative,
        pulls: bool,
        has_spare_sms: bool,
    ) -> None:
        """With `has_spare_sms`, a local copy is faster than passing the rows through the rings."""
        super().__init__(launcher, arena)
        types, elastic, signature = combined_types(call, form), form.elastic, call.signature
        kernel = f"gather_{signature.row_type}".replace("torch.", "")
        self._shapes, self._is_elastic = row_shapes(types), elastic is not None
        self._is_expanded = elastic is not None and elastic.is_expanded
        self._weights: list[RowShape | None] = [None, None, None, self._shapes[3]]
        self._is_each_slot = signature.operation == Sums.UNROUNDED
        self._returns = self._is_each_slot or signature.operation == Sums.BY_RANK
        # Summing expanded rows into the rings needs no staged tensor, but has only one kernel, and
        # is slow on few SMs. Where peers can pull, that is faster still.
        is_usual = arena is not None and kernel == "gather_bfloat16" and signature.topk <= _LANES
        is_alone = launcher.topology.num_ranks == 1
        may_sum = is_usual and not self._returns and (call.num_sms > FEW_BLOCKS or is_alone)
        self._must_stage = self._is_expanded and not self._is_each_slot and not may_sum
        self._staged_from = math.inf  # The bytes of rows from which staging them pays.
        if pulls and not is_alone and self._is_expanded:
            self._staged_from = 0
        elif pulls and not is_alone and self._is_elastic and has_spare_sms:
            self._staged_from = _WORTH_A_LAUNCH
        meta_words = 0
        if self._returns:
            meta_words, kernel = 1 + signature.topk * (types[3] is not None), "scatter"
            types = types[0], None, None, RowType((meta_words,), torch.float32)
            most = signature.topk if self._is_each_slot else launcher.topology.num_ranks
            self._returned, self._terms = row_shapes(types), min(signature.topk, most)
        args = constants(
            call, form, launcher, token_meta_words=meta_words, returns_rows=self._returns
        )
        self._native = make(args, types, kernel)

    def __call__(self, request: Request) -> Result:
        launcher, new, routes = self._launcher, torch_calls.allocator(), request.routes
        results = allocate(new, routes.num_tokens, self._shapes)
        staged = self._stage(new, request.rows, request.topk_weights, routes.num_compact) or ()
        common = launcher.current_stream(), launcher.tag, routes, request, staged, results
        if not self._returns:
            self._native.combine(*common, request.biases)
        else:
            room, shapes = max(1, routes.num_tokens * self._terms), self._returned
            borrowed = self._borrow(new, room, shapes)
            returned = borrowed or allocate(new, room, shapes)
            num_sent = routes.num_rows if self._is_each_slot else routes.num_compact
            num_bytes = self._native.return_scratch_bytes(routes.num_tokens, num_sent)
            scratch = new((num_bytes,), _UNIT, _BYTE)
            self._native.return_rows(
                *common, request.biases, returned, scratch.data_ptr(), room, bool(borrowed)
            )
        return Result(results[0], None, None, results[3])

    def _stage(
        self, new: Empty, rows: Tensor, weights: Tensor | None, count: int
    ) -> list[Any] | None:
        """Compact tensors for what cannot be sent as it is, or is faster from the arena."""
        if self._must_stage:
            return self._borrow(new, count, self._shapes) or allocate(new, count, self._shapes)
        if self._returns:
            return None
        is_worth_it = rows.nbytes >= self._staged_from
        if weights is None and not is_worth_it:
            return None
        is_in_place = not self._is_expanded and self._is_reachable(rows)
        if is_worth_it and not is_in_place and (staged := self._borrow(new, count, self._shapes)):
            return staged
        # Peers read in place only if they reach the weights too. An `ElasticBuffer` masks those.
        if weights is None or (not self._is_elastic and self._is_reachable(weights)):
            return None
        staged = self._borrow(new, count, self._weights) if is_in_place else None
        return staged or (allocate(new, count, self._weights) if self._is_elastic else None)

    def _is_reachable(self, tensor: Tensor) -> bool:
        endpoint = self._launcher.endpoint
        return self._arena is not None and endpoint.is_reachable(tensor.data_ptr(), tensor.nbytes)
