"""An `ElasticBuffer`'s small calls without a host sync, within a node: one kernel each.

They go through the inbox of low-latency mode. Whether a call does follows from its signature
alone, so that ranks which agree on a call also agree on its way.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    Delivery,
    ExpertShape,
    Payload,
    Plan,
    RowStyle,
    Signature,
    SlotForm,
    SlotPlan,
    Sums,
    Topology,
)
from deep_ep_reference.low_latency import expert_shape
from deep_ep_reference.tensors import RowType, allocate_fields

from . import _native, inbox
from .geometry import Geometry
from .launcher import Launcher, addresses, describe
from .low_latency_calls import ELEMENT_TYPES
from .slot_tensors import SlotTensors, set_style, set_summary

_MAX_TOKENS, _MAX_TOPK = 512, 32
_MAX_SLOT_BYTES = 64 << 20
_MAX_SHARED_BYTES = 64 << 10
_MAX_PREPARED = 1024


class SlotDecode:
    def __init__(
        self,
        launcher: Launcher[_native.Endpoint],
        inboxes: inbox.Inboxes,
        topology: Topology,
        geometry: Geometry,
        device: torch.device,
    ) -> None:
        self._launcher, self._inboxes, self._geometry = launcher, inboxes, geometry
        self._topology, self._device = topology, device
        self._tensors = SlotTensors(topology, device)
        self._prepared: dict[Call, _native.Exchange] = {}

    def serves(self, call: Call) -> bool:
        return _layout(call.signature, self._topology.num_ranks) is not None

    def forget_calls(self) -> None:
        self._prepared.clear()

    def dispatch(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        exchange, tensors, num_ranks = self._prepare(call), self._tensors, self._topology.num_ranks
        assert payload.topk_idx is not None
        num_compact, num_rows = form.fixed_rows(num_ranks)
        compact = Plan(
            self._topology,
            num_compact,
            tensors.ints(payload.rows.shape[0], num_ranks),
            tensors.ints(num_ranks, num_ranks),
            torch.empty(1, dtype=torch.int64, device=self._device),
        )
        routes, summary = tensors.routes(compact, form, num_rows, tensors.sent(payload.topk_idx))
        results, args = tensors.results(routes, payload, style), tensors.args(routes, payload)
        args.results = addresses(results)
        set_summary(args, summary, tally)
        set_style(args, style, results)
        exchange.launch_slots(args, self._launcher.tag, self._launcher.current_stream())
        return Delivery(routes, [], results, summary)

    def gather(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        exchange, args = self._prepare(call), self._tensors.args(routes, payload)
        weights = None if payload.topk_weights is None else RowType((args.topk,), torch.float32)
        types = [RowType.of(payload.rows), None, None, weights]
        combined = Payload.of(allocate_fields(args.num_tokens, types, self._device))
        args.results, args.biases = addresses(combined), addresses(biases)
        args.returns_each_slot = call.signature.operation == Sums.UNROUNDED
        exchange.launch_slots(args, self._launcher.tag, self._launcher.current_stream())
        return combined

    def _prepare(self, call: Call) -> _native.Exchange:
        """Collective, if the inbox has to grow."""
        if (exchange := self._prepared.get(call)) is not None:
            return exchange
        agreed, geometry = call.signature, self._geometry
        shape, layout = expert_shape(call, geometry.num_ranks), _layout(agreed, geometry.num_ranks)
        assert layout is not None
        # With room for a BF16 combine too, so that a warm-up adds one inbox and not two.
        wanted = max(layout.num_bytes, min(_combine(shape, 2).num_bytes, _MAX_SLOT_BYTES))
        memory = self._inboxes.provide(call, layout.num_bytes, wanted, frozenset(), False)

        is_combine = _is_combine(agreed)
        element = ELEMENT_TYPES.index(agreed.row_type) if is_combine else 0
        native = _native.ExchangeShape([0] * 7, element, 0)
        _, native.max_tokens, native.hidden, native.experts_per_rank, native.topk = shape
        memory.place(native, layout)
        is_usual = agreed.row_type is torch.bfloat16 and layout.row_bytes % 16 == 0
        kernel = "decode_combine" if is_usual else "decode_any_combine"
        blocks = min(
            geometry.max_blocks if call.may_use_all_sms else call.num_sms, geometry.max_blocks
        )
        if len(self._prepared) == _MAX_PREPARED:
            self._prepared.clear()
        exchange = self._prepared[call] = _native.Exchange(
            self._launcher.endpoint,
            self._launcher.kernels[kernel if is_combine else "decode_dispatch"],
            describe(call, 0),
            native,
            blocks,
            0 if is_combine else _shared_bytes(shape),
            geometry.starts_early,
        )
        return exchange


@lru_cache(_MAX_PREPARED)
def _layout(agreed: Signature, num_ranks: int) -> inbox.SlotLayout | None:
    """None for a call that is not small."""
    shape = expert_shape(Call(agreed, 0), num_ranks)
    if not (0 < shape.max_tokens <= _MAX_TOKENS and 0 < shape.topk <= _MAX_TOPK):
        return None
    assert agreed.row_type is not None
    if _is_combine(agreed):
        layout = _combine(shape, agreed.row_type.itemsize)
    elif _shared_bytes(shape) <= _MAX_SHARED_BYTES:
        scale_bytes = agreed.num_scales * (agreed.scale_type.itemsize if agreed.scale_type else 0)
        num_counts = num_ranks + shape.experts_per_rank + shape.max_tokens
        row_bytes = shape.hidden * agreed.row_type.itemsize
        layout = inbox.by_source(shape, row_bytes, scale_bytes, num_counts, num_ranks)
    else:
        return None
    return layout if layout.num_bytes <= _MAX_SLOT_BYTES else None


def _is_combine(agreed: Signature) -> bool:
    return agreed.operation in tuple(Sums)


def _combine(shape: ExpertShape, element_bytes: int) -> inbox.SlotLayout:
    return inbox.combine_layout(shape, element_bytes, 4 * shape.topk)


def _shared_bytes(shape: ExpertShape) -> int:
    """As csrc/kernels/slots/decode/ uses it: to send, or to receive."""
    num_ranks, max_tokens, _, num_local, _ = shape
    bits = -(-max_tokens // 32) * num_ranks * (num_local + 1)
    return 4 * (num_ranks * num_local + max(bits, 2 * num_local))
