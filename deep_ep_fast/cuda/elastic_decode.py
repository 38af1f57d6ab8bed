"""An `ElasticBuffer`'s small calls without a host sync, within a node: one kernel each.

They go through the receive buffers of low-latency mode. Whether a call does follows from its
signature alone, so that ranks which agree on a call also agree on its way.
"""

import torch

from deep_ep_reference import Call, ExpertShape, Signature
from deep_ep_reference.low_latency import expert_shape

from ..interface import COMBINES, Form, Request, Result, Step
from ..routes import MAX_DECODE_TOKENS, Routes, layout_for
from . import _native, recv_buffer, torch_calls
from .geometry import Geometry
from .launcher import ELEMENT_TYPES, Launcher, describe
from .throughput import column_major, combined_types, constants, result_shapes
from .torch_calls import allocate, row_shapes

_MAX_TOPK = 32
_MAX_SLOT_BYTES = 64 << 20
_MAX_SHARED_BYTES = 64 << 10


def prepare(
    call: Call,
    form: Form,
    launcher: Launcher[_native.Endpoint],
    recv_buffers: recv_buffer.RecvBuffers,
    geometry: Geometry,
) -> Step | None:
    """None for a call that is not small. Collective, if it needs a larger receive buffer."""
    agreed, shape = call.signature, expert_shape(call, geometry.num_ranks)
    if (layout := _layout(agreed, shape)) is None:
        return None
    # With room for a BF16 combine too, so that a warm-up adds one buffer and not two.
    wanted = max(layout.num_bytes, min(_combine(shape, 2).num_bytes, _MAX_SLOT_BYTES))
    memory = recv_buffers.provide(call, layout.num_bytes, wanted, frozenset(), False)

    is_combine = agreed.operation in COMBINES
    element = ELEMENT_TYPES.index(agreed.row_type) if is_combine else 0
    sizes = _native.ExchangeShape([0] * 7, element, 0)
    _, sizes.max_tokens, sizes.hidden, sizes.experts_per_rank, sizes.topk = shape
    memory.place(sizes, layout)
    is_usual = agreed.row_type is torch.bfloat16 and layout.row_bytes % 16 == 0
    combine_kernel = "decode_combine" if is_usual else "decode_any_combine"
    native = _native.DecodeCall(
        launcher.endpoint,
        combine_kernel if is_combine else "decode_dispatch",
        geometry.max_blocks if call.may_use_all_sms else min(call.num_sms, geometry.max_blocks),
        0 if is_combine else _shared_bytes(shape),
        geometry.programmatic_launch,
        describe(call),
        sizes,
        constants(call, form, launcher),
    )
    return (_combine_step if is_combine else _dispatch_step)(call, form, launcher, native)


def _dispatch_step(
    call: Call, form: Form, launcher: Launcher[_native.Endpoint], native: _native.DecodeCall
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
        native.launch_elastic(stream, launcher.tag, routes, request, results, (), stats)
        return Result._make((*results, routes, [], None, ()))

    return dispatch


def _combine_step(
    call: Call, form: Form, launcher: Launcher[_native.Endpoint], native: _native.DecodeCall
) -> Step:
    shapes = row_shapes(combined_types(call, form))

    def combine(request: Request) -> Result:
        routes, stream = request.routes, launcher.current_stream()
        results = allocate(torch_calls.allocator(), routes.num_tokens, shapes)
        native.launch_elastic(stream, launcher.tag, routes, request, results, request.biases, None)
        return Result(*results)

    return combine


def _layout(agreed: Signature, shape: ExpertShape) -> recv_buffer.SlotLayout | None:
    num_ranks = shape.num_ranks
    if not (0 < shape.max_tokens <= MAX_DECODE_TOKENS and 0 < shape.topk <= _MAX_TOPK):
        return None
    assert agreed.row_type is not None
    if agreed.operation in COMBINES:
        layout = _combine(shape, agreed.row_type.itemsize)
    elif _shared_bytes(shape) <= _MAX_SHARED_BYTES:
        scale_bytes = agreed.num_scales * (agreed.scale_type.itemsize if agreed.scale_type else 0)
        num_counts = num_ranks + shape.experts_per_rank + shape.max_tokens
        row_bytes = shape.hidden * agreed.row_type.itemsize
        layout = recv_buffer.by_source(shape, row_bytes, scale_bytes, num_counts, num_ranks)
    else:
        return None
    return layout if layout.num_bytes <= _MAX_SLOT_BYTES else None


def _combine(shape: ExpertShape, element_bytes: int) -> recv_buffer.SlotLayout:
    return recv_buffer.combine_layout(shape, element_bytes, 4 * shape.topk)


def _shared_bytes(shape: ExpertShape) -> int:
    """As csrc/kernels/elastic/ uses it: to send, or to receive."""
    num_ranks, max_tokens, _, num_local, _ = shape
    bits = -(-max_tokens // 32) * num_ranks * (num_local + 1)
    return 4 * (num_ranks * num_local + max(bits, 2 * num_local))
