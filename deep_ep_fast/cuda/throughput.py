"""Throughput dispatch and combine as prepared steps, for either class of buffer and any topology.

A step only allocates, and passes its tensors to csrc/host/prepared.cpp. Every line of a `__call__`
counts toward a call's host time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import (
    CACHED_ELASTIC_DISPATCH,
    COMPACT_DISPATCH,
    EXPANDED_DISPATCH,
    Call,
    Sums,
)
from deep_ep_reference.tensors import Fields, RowType

from ..interface import CACHED_DISPATCH, Form, Request, Result
from ..routes import MAX_DECODE_TOKENS, Routes, layout_for
from . import _native, torch_calls
from .arena import Arena
from .geometry import FEW_BLOCKS
from .launcher import Launcher, element_of
from .torch_calls import Empty, RowShape, allocate, row_shapes

_INT, _BYTE, _UNIT = torch.int32, torch.uint8, (1,)
_LANES = 32
_WORTH_A_LAUNCH = 8 << 20  # Bytes of rows.

# From the words of token metadata, the types of the rows that travel, and the name of their kernel.
MakeNative = Callable[[int, Fields, str], _native.ThroughputCall]


def constants(call: Call, form: Form, launcher: Launcher, **more: int) -> _native.Constants:
    (rows, scales, ids, _), elastic, signature = form.types, form.elastic, call.signature
    assert rows is not None
    layout = layout_for(launcher.topology, elastic)
    index_type = elastic.index_type if elastic else ids and ids.dtype
    if elastic is not None:
        more |= {
            "alignment": elastic.alignment,
            "is_expanded": elastic.is_expanded,
            "heeds_nodes": elastic.heeds_nodes,
            "num_rank_sums": layout.num_rank_sums,
        }
    args = _native.ElasticArgs(
        element=element_of(rows.dtype),
        row_bytes=rows.num_bytes,
        topk=signature.topk,
        experts_per_rank=signature.num_experts // layout.num_ranks,
        index_bytes=index_type.itemsize if index_type else 0,
        num_scales=signature.num_scales,
        scale_bytes=scales.dtype.itemsize if scales else 0,
        zeroes_gaps=form.style.zeroes_gaps,
        scales_pitch=form.style.has_column_major_scales,
        returns_each_slot=call.kind == Sums.UNROUNDED,
        **more,
    )
    routes_by_ids = signature.operation in (COMPACT_DISPATCH, EXPANDED_DISPATCH)
    return _native.Constants(args, layout.places(), layout.num_ranks, routes_by_ids)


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
    def __init__(self, launcher: Launcher, arena: Arena | None) -> None:
        self._launcher, self._arena = launcher, arena

    def _borrow(
        self,
        new: Empty,
        routes: Routes,
        num_rows: int,
        shapes: Sequence[RowShape | None],
        num_expanded: int = 0,
    ) -> list[Any] | None:
        """Tensors that peers reach in place, as `Arena.allocate` gives them."""
        if self._arena is None:
            return None
        if self._launcher.is_capturing:
            # A server has many graphs of few tokens, and each would hold a pool of its own.
            pays = routes.num_tokens > MAX_DECODE_TOKENS and new is torch_calls.empty
            return self._arena.allocate_for_graph(num_rows, shapes, num_expanded) if pays else None
        tensors = self._arena.allocate(num_rows, shapes, num_expanded)
        if new is not torch_calls.empty and tensors is not None:
            # Our last call may still use that memory, on another stream.
            self._launcher.endpoint.include(self._launcher.current_stream())
            return [None if tensor is None else torch_calls.fill(tensor) for tensor in tensors]
        return tensors


class Dispatch(_Step):
    """Rows arrive in `staged` tensors. An `ElasticBuffer` makes its other results from those."""

    def __init__(
        self, call: Call, form: Form, launcher: Launcher, arena: Arena | None, make: MakeNative
    ) -> None:
        super().__init__(launcher, arena)
        self._call, self._form = call, (elastic := form.elastic)
        self._layout = layout_for(launcher.topology, elastic)
        self._is_cached = call.signature.operation in (CACHED_DISPATCH, CACHED_ELASTIC_DISPATCH)
        self._num_local = call.signature.num_experts // launcher.topology.num_ranks
        # The fewest tokens of ours with which peers can write expanded rows. With only a few, the
        # handle may be the decode kernel's, which does not say where they lie.
        self._direct_from = 0 if "send_rows" in self._layout.parts else math.inf
        if self._is_cached and elastic is not None and elastic.is_fixed:
            self._direct_from += MAX_DECODE_TOKENS + 1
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
        self._native = make(meta_words, staged, "scatter")

    def __call__(self, request: Request) -> Result:
        new, routes, routing = torch_calls.allocator(), request.routes, ()
        if self._is_cached:
            return self._move(request, new, routes, routing, 0)
        launcher, native, num_tokens = self._launcher, self._native, request.rows.shape[0]
        if self._form is None:
            routing, sizes = routes[:2], (routes.fixed_rows,) * 2
        else:
            sizes = self._fixed_rows
        sent = new((native.sent_words(num_tokens),), _UNIT, _INT)
        routes = Routes(self._layout, num_tokens, *sizes, request.max_tokens, sent)
        if not self._call.syncs:
            return self._move(request, new, routes, routing, 0)
        request_id = next(launcher.request_ids)
        native.plan(launcher.current_stream(), launcher.tag, request_id, routes, request, routing)
        if request.defers:
            return Result(sent, finish=lambda _: self._move(request, new, routes, (), request_id))
        return self._move(request, new, routes, routing, request_id)

    def _move(
        self,
        request: Request,
        new: Empty,
        routes: Routes,
        routing: Sequence[Tensor],
        request_id: int,
    ) -> Result:
        """`request_id` is that of a plan whose counts the host needs, or 0."""
        launcher, planned, counts = self._launcher, None, None
        if not self._is_cached:
            planned, counts = routes, self._count(routes, new, request_id) if request_id else []
        num_compact, num_rows = routes.num_compact, routes.num_rows
        is_direct = routes.num_tokens >= self._direct_from
        borrowed = self._borrow(new, routes, num_compact, self._staged, num_rows * is_direct)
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
        kept, num_borrowed = staged[4:], len(borrowed or ())
        for field in self._kept:
            results[field] = staged[field]
            kept.append(staged[field])
        stream, plans = launcher.current_stream(), not (self._is_cached or request_id)
        common = stream, launcher.tag, routes, request, routing, plans, staged, results
        self._native.dispatch(*common, request.stats.received, num_borrowed)
        return Result._make((*results, planned, counts, None, kept if borrowed else (), None))

    def _count(self, routes: Routes, new: Empty, request_id: int) -> list[int]:
        """Waits for the counts, and completes `routes` with them."""
        launcher, form, layout = self._launcher, self._form, self._layout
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
        launcher: Launcher,
        arena: Arena | None,
        make: MakeNative,
        pulls: bool,
        has_spare_sms: bool,
        max_blocks: int,
    ) -> None:
        """With `has_spare_sms`, a local copy is faster than passing the rows through the rings."""
        super().__init__(launcher, arena)
        types, elastic, signature = combined_types(call, form), form.elastic, call.signature
        kernel = f"gather_{signature.row_type}".replace("torch.", "")
        self._shapes, self._is_elastic = row_shapes(types), elastic is not None
        self._is_expanded = elastic is not None and elastic.is_expanded
        self._weights: list[RowShape | None] = [None, None, None, self._shapes[3]]
        self._is_each_slot, self._defers = call.kind == Sums.UNROUNDED, call.defers_biases
        self._returns = self._is_each_slot or call.kind == Sums.BY_RANK or self._defers
        self._sums_nodes = call.kind == Sums.BY_NODE and len(launcher.topology.nodes) > 1
        self._max_blocks = max_blocks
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
        self._native = make(meta_words, types, kernel)

    def __call__(self, request: Request) -> Result:
        launcher, new, routes = self._launcher, torch_calls.allocator(), request.routes
        results = [] if self._defers else allocate(new, routes.num_tokens, self._shapes)
        staged = self._stage(new, request.rows, request.topk_weights, routes) or ()
        common = launcher.current_stream(), launcher.tag, routes, request, staged, results
        if not self._returns:
            self._native.combine(*common, request.biases)
        else:
            room, shapes = max(1, routes.num_tokens * self._terms), self._returned
            borrowed = self._borrow(new, routes, room, shapes)
            returned = borrowed or allocate(new, room, shapes)
            scratch = new((self._native.return_scratch_bytes(routes),), _UNIT, _BYTE)
            terms = returned, scratch.data_ptr(), room
            self._native.return_rows(
                *common, request.biases, *terms, bool(borrowed), self._sums_nodes
            )
            if self._defers:
                finish = partial(self._sum, routes, returned, scratch)
                read = returned[0], scratch, None, returned[3]
                return Result(*read, borrowed=borrowed or (), finish=finish)
        return Result(results[0], None, None, results[3])

    def _sum(
        self, routes: Routes, returned: list[Any], scratch: Tensor, biases: Sequence[Tensor]
    ) -> Result:
        """It runs where the caller waits, so it may take all SMs."""
        results = allocate(torch_calls.allocator(), routes.num_tokens, self._shapes)
        terms = returned, scratch.data_ptr(), len(returned[0])
        stream = self._launcher.current_stream()
        self._native.sum_later(stream, routes, results, biases, *terms, self._max_blocks)
        return Result(*results)

    def _stage(
        self, new: Empty, rows: Tensor, weights: Tensor | None, routes: Routes
    ) -> list[Any] | None:
        """Compact tensors for what cannot be sent as it is, or is faster from the arena."""
        count = routes.num_compact
        if self._must_stage:
            return self._borrow(new, routes, count, self._shapes) or allocate(
                new, count, self._shapes
            )
        if self._returns:
            return None
        is_worth_it = rows.nbytes >= self._staged_from
        if weights is None and not is_worth_it:
            return None
        is_in_place = not self._is_expanded and self._is_reachable(rows)
        if (
            is_worth_it
            and not is_in_place
            and (staged := self._borrow(new, routes, count, self._shapes))
        ):
            return staged
        # Peers read in place only if they reach the weights too. An `ElasticBuffer` masks those.
        if weights is None or (not self._is_elastic and self._is_reachable(weights)):
            return None
        staged = self._borrow(new, routes, count, self._weights) if is_in_place else None
        return staged or (allocate(new, count, self._weights) if self._is_elastic else None)

    def _is_reachable(self, tensor: Tensor) -> bool:
        endpoint = self._launcher.endpoint
        return self._arena is not None and endpoint.is_reachable(tensor.data_ptr(), tensor.nbytes)
