"""An `ElasticBuffer`'s calls at any size and topology: local kernels around a backend's steps.

Those kernels run on the current stream, which is made to wait for each step. Until then, no tensor
that a step touches may be freed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deep_ep_reference import Call, Delivery, Payload, Routing, RowStyle, SlotForm, SlotPlan, Sums
from deep_ep_reference.tensors import RowType, allocate_fields

from . import _native
from .geometry import warp_buffer_bytes
from .launcher import addresses
from .slot_tensors import SlotTensors, set_style, set_summary

if TYPE_CHECKING:
    from .base import KernelBackend

_WARPS = _native.SLOT_THREADS // 32
_TILE_WORDS = 8192  # Of shared memory, for all experts.
_MAX_TILE_WORDS_PER_EXPERT = 16


class Slots:
    def __init__(self, backend: "KernelBackend", max_blocks: int, has_bulk_copies: bool) -> None:
        self._backend, self._launcher, self._max_blocks = backend, backend.launcher, max_blocks
        self._topology, self._device = backend.topology, backend.device
        self._tensors = SlotTensors(backend.topology, backend.device)
        names = ("arrange_slots", "sum_expanded", "sum_returns")
        shared_bytes = min(backend.launcher.kernels[name].max_shared_bytes for name in names)
        self._buffer_bytes = warp_buffer_bytes(shared_bytes, _WARPS) if has_bulk_copies else 0

    def dispatch(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        tensors, (rows, scales, topk_idx, weights) = self._tensors, payload
        assert topk_idx is not None
        num_ranks, num_tokens = self._topology.num_ranks, rows.shape[0]
        num_local = form.num_experts // num_ranks

        sent, note_words = tensors.sent(topk_idx), 1 + form.topk * (1 if weights is None else 2)
        notes = RowType((note_words,), torch.float32).allocate(num_tokens, self._device)
        args = tensors.form_args(form, num_tokens)
        args.set_routes(addresses((None, None, None, *sent[:2], None, None, None)))
        args.set_summary(addresses((sent[2], None, None, None, None)))
        args.given, args.notes, args.note_words = addresses(payload), notes.data_ptr(), note_words
        scratch = tensors.ints(_native.SCRATCH_HEAD_WORDS + self._blocks(call) * num_local)
        args.scratch = scratch.data_ptr()
        self._launch("describe_slots", call, args)

        layout = self._backend.layout(topk_idx, form.num_experts)
        plan_args = _native.PlanArgs()
        plan_args.refuses_repeats, plan_args.max_tokens = form.is_expanded, form.max_tokens
        plan_args.most_tokens = scratch.data_ptr()
        num_compact, num_rows = form.fixed_rows(num_ranks)
        # Room for no rows would mean that they are counted.
        routing = Routing(
            layout.is_token_in_rank,
            layout.slots_per_expert,
            topk_idx,
            max(num_compact, 1) * form.is_fixed,
        )
        plan, counts, compact = self._backend.dispatch(
            call, routing, Payload(rows, scales, None, notes), plan_args
        )
        self._launcher.join()
        if form.is_fixed and num_compact == 0:
            plan = replace(plan, num_rows=0)
            compact = Payload.of([None if field is None else field[:0] for field in compact])
        if not form.is_fixed:
            expanded_rows = sum(count + -count % form.alignment for count in counts)
            num_rows = expanded_rows if form.is_expanded else plan.num_rows

        assert compact.topk_weights is not None
        arrived, compact = compact.topk_weights, compact._replace(topk_weights=None)
        routes, summary = tensors.routes(plan, form, num_rows, sent)
        results = tensors.results(routes, payload, style, compact)
        args = self._arranging(routes, style, compact, results)
        set_summary(args, summary, tally)
        args.notes, args.note_words = arrived.data_ptr(), note_words
        args.scratch = scratch.data_ptr()
        args.tile_words = min(_TILE_WORDS // num_local, _MAX_TILE_WORDS_PER_EXPERT)
        self._launch("count_slots", call, args, 8 * num_local)
        if form.is_expanded:
            self._launch("number_slots", call, args, 4 * num_local * (1 + args.tile_words))
        if form.is_expanded or results.scales is not compact.scales:
            self._arrange(call, args)
        return Delivery(routes, counts, results, summary)

    def scatter(self, call: Call, routes: SlotPlan, payload: Payload, style: RowStyle) -> Payload:
        compact = self._backend.scatter(call, routes.compact, payload)
        self._launcher.join()
        results = self._tensors.results(routes, payload, style, compact)
        self._arrange(call, self._arranging(routes, style, compact, results))
        return results

    def gather(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        sums = Sums(call.signature.operation)
        if routes.form.is_expanded and sums is not Sums.UNROUNDED:
            payload = self._sum_expanded(call, routes, payload)
        if sums is not Sums.BY_NODE:
            return self._return_rows(call, routes, payload, biases, sums is Sums.UNROUNDED)
        combined = self._backend.gather(call, routes.compact, payload, biases, routes.orders)
        self._launcher.join()  # Before the compact rows are freed.
        return combined

    def _arranging(
        self, routes: SlotPlan, style: RowStyle, compact: Payload, results: Payload
    ) -> _native.SlotArgs:
        args, pairs = self._tensors.args(routes, compact), zip(results, compact, strict=True)
        args.results = addresses(None if result is ready else result for result, ready in pairs)
        set_style(args, style, results)
        return args

    def _arrange(self, call: Call, args: _native.SlotArgs) -> None:
        self._launch("arrange_slots", call, args, None if args.is_expanded else 0)

    def _sum_expanded(self, call: Call, routes: SlotPlan, payload: Payload) -> Payload:
        types = [RowType.of(payload.rows), None, None, self._weights_type(routes, payload)]
        compact = Payload.of(self._backend.allocate_for_peers(routes.compact.num_rows, types))
        args = self._tensors.args(routes, payload)
        args.results = addresses(compact)
        self._launch("sum_expanded", call, args, None)
        return compact

    def _return_rows(
        self,
        call: Call,
        routes: SlotPlan,
        payload: Payload,
        biases: Sequence[Tensor],
        is_each_slot: bool,
    ) -> Payload:
        """A dispatch in the other direction, and then the whole sum on the token's own rank."""
        (num_tokens, topk), num_ranks = routes.sent_ids.shape, self._topology.num_ranks
        weights_type, num_rows = self._weights_type(routes, payload), payload.rows.shape[0]
        zeros = routes.slots.new_zeros
        marks = zeros((num_rows, num_ranks), dtype=torch.bool)
        note_words = 1 if weights_type is None else 1 + topk
        notes = RowType((note_words,), torch.float32).allocate(num_rows, self._device)
        args = self._tensors.args(routes, payload)
        args.notes, args.note_words, args.scratch = notes.data_ptr(), note_words, marks.data_ptr()
        args.returns_each_slot = is_each_slot
        self._launch("address_returns", call, args)

        plan_args = _native.PlanArgs()
        plan_args.earlier_stamp = routes.compact.stamp.data_ptr()
        room = max(1, num_tokens * (topk if is_each_slot else min(topk, num_ranks)))
        routing = Routing(marks, zeros(routes.form.num_experts), None, room)
        plan, _, returned = self._backend.dispatch(
            call, routing, Payload(payload.rows, topk_weights=notes), plan_args
        )
        self._launcher.join()

        terms = torch.full_like(routes.sent_ids, -1)
        types = [RowType.of(payload.rows), None, None, weights_type]
        combined = Payload.of(allocate_fields(num_tokens, types, self._device))
        args.given, args.results = addresses(returned), addresses(combined)
        args.notes, args.scratch = args.given[-1], terms.data_ptr()
        args.num_rows, args.biases = plan.num_rows, addresses(biases)
        self._launch("index_returns", call, args)
        self._launch("sum_returns", call, args, None)
        return combined

    @staticmethod
    def _weights_type(routes: SlotPlan, payload: Payload) -> RowType | None:
        return None if payload.topk_weights is None else RowType((routes.form.topk,), torch.float32)

    def _blocks(self, call: Call) -> int:
        return min(call.num_sms, self._max_blocks)

    def _launch(
        self, kernel: str, call: Call, args: _native.SlotArgs, shared_bytes: int | None = 0
    ) -> None:
        """None gives each warp a buffer for bulk copies."""
        if shared_bytes is None:
            args.buffer_bytes, shared_bytes = self._buffer_bytes, _WARPS * self._buffer_bytes
        launcher = self._launcher
        launcher.endpoint.launch_local(
            launcher.kernels[kernel],
            args,
            self._blocks(call),
            shared_bytes,
            launcher.current_stream(),
        )
