"""Allocates what an `ElasticBuffer`'s dispatch returns, and describes it to the kernels."""

import torch
from torch import Tensor

from deep_ep_reference import Payload, Plan, RowStyle, SlotForm, SlotPlan, Summary, Topology
from deep_ep_reference.tensors import RowType, column_major

from . import _native
from .launcher import addresses
from .low_latency_calls import ELEMENT_TYPES

Sent = tuple[Tensor, Tensor, Tensor]  # A plan's `sent_ids` and `orders`, and the summary's ids.


class SlotTensors:
    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._topology, self._device = topology, device
        self._largest_node = max(map(len, topology.nodes))

    def ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._device)

    def sent(self, topk_idx: Tensor) -> Sent:
        return self.ints(*topk_idx.shape), self.ints(2, *topk_idx.shape), torch.empty_like(topk_idx)

    def routes(
        self, compact: Plan, form: SlotForm, num_rows: int, sent: Sent
    ) -> tuple[SlotPlan, Summary]:
        ints, num_ranks, (sent_ids, orders, ids) = self.ints, self._topology.num_ranks, sent
        num_compact, num_local = compact.num_rows, form.num_experts // num_ranks
        received = ints(num_compact), ints(num_compact, form.topk), ints(num_local)
        rank_sums = ints(self._largest_node if form.heeds_nodes else num_ranks)
        metadata = ints(num_compact, 2 + form.topk)
        return (
            SlotPlan(compact, form, num_rows, sent_ids, orders, *received),
            Summary(ids, ints(num_local), rank_sums, ints(num_local), metadata),
        )

    def results(
        self, routes: SlotPlan, given: Payload, style: RowStyle, ready: Payload | None = None
    ) -> Payload:
        """A compact tensor in `ready` is returned as it is, if the caller wants it so."""
        form, num_rows, device = routes.form, routes.num_rows, self._device
        rows, scales, ids, weights = (None,) * 4 if ready is None or form.is_expanded else ready
        if rows is None:
            rows = RowType.of(given.rows).allocate(num_rows, device)
        if given.scales is not None and style.has_column_major_scales:
            scales = column_major(RowType.of(given.scales), num_rows, device)
        elif given.scales is not None and scales is None:
            scales = RowType.of(given.scales).allocate(num_rows, device)
        if not form.is_expanded:
            ids = RowType((form.topk,), form.index_type).allocate(num_rows, device)
        if given.topk_weights is not None and weights is None:
            shape = () if form.is_expanded else (form.topk,)
            weights = RowType(shape, torch.float32).allocate(num_rows, device)
        return Payload(rows, scales, ids, weights)

    def form_args(self, form: SlotForm, num_tokens: int) -> _native.SlotArgs:
        args = _native.SlotArgs()
        args.num_tokens, args.max_tokens, args.topk = num_tokens, form.max_tokens, form.topk
        args.index_bytes, args.alignment = form.index_type.itemsize, form.alignment
        args.experts_per_rank = form.num_experts // self._topology.num_ranks
        args.is_expanded, args.heeds_nodes = form.is_expanded, form.heeds_nodes
        return args

    def args(self, routes: SlotPlan, given: Payload) -> _native.SlotArgs:
        args = self.form_args(routes.form, routes.sent_ids.shape[0])
        args.set_routes(addresses(routes.tensors))
        args.num_compact, args.num_rows = routes.compact.num_rows, routes.num_rows
        args.given, args.row_bytes = addresses(given), RowType.of(given.rows).num_bytes
        if given.rows.dtype in ELEMENT_TYPES:
            args.set_element(ELEMENT_TYPES.index(given.rows.dtype))
        if given.scales is not None:
            args.num_scales = given.scales.shape[1:].numel()
            args.scale_bytes = given.scales.element_size()
        return args


def set_summary(args: _native.SlotArgs, summary: Summary, tally: Tensor | None) -> None:
    args.set_summary(addresses(summary))
    args.num_rank_sums = summary.rank_sums.shape[0]
    if tally is not None:
        args.set_tally(tally.data_ptr(), tally.stride(0), tally.element_size())


def set_style(args: _native.SlotArgs, style: RowStyle, results: Payload) -> None:
    args.zeroes_gaps = style.zeroes_gaps
    if style.has_column_major_scales and results.scales is not None:
        args.scales_pitch = results.scales.stride(-1)
