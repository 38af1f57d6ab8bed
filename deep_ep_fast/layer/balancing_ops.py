"""The custom ops of a layer with spare experts. ops.py explains `sizes` and `key`.

`lends` is a number on the CPU that says which slots may be in use, as far as the host knows. All
ranks agree on whether any are. Matrices are fetched again for the backward pass, so no layer holds
on to a spare slot.
"""

from typing import Any, cast

import torch
from torch import Tensor

from . import ops
from .balancing import BalancedLayer

_NO_SLOTS, _OTHERS_SLOTS, _OWN_SLOTS = range(3)
_Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _find(key: Tensor) -> BalancedLayer:
    return cast(BalancedLayer, ops.find(key))


@torch.library.custom_op("deep_ep_fast::balanced_dispatch", mutates_args=(), tags=ops.TAGS)
def dispatch(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, sizes: str, key: Tensor) -> _Six:
    layer = _find(key)
    mapping, ids = layer.lend(topk_idx)
    # The copy is through once the dispatch has its counts, so the host waits no more than before.
    on_host = mapping.to("cpu", non_blocking=True) if layer.syncs else None
    rows, weights, words, summary = layer.dispatch(x, ids, topk_weights)
    lends = _OWN_SLOTS
    if on_host is not None and not (borrows := on_host.amax(1) >= 0)[layer.buffer.rank]:
        lends = _OTHERS_SLOTS if borrows.any() else _NO_SLOTS
    return rows, weights, words, summary, mapping, torch.tensor([lends], device="cpu")


@dispatch.register_fake
def _(x: Tensor, topk_idx: Tensor, weights: Tensor, sizes: str, key: Tensor) -> tuple[Tensor, ...]:
    found = ops.SIZES[sizes]
    return (
        *ops.fake_dispatch(x, topk_idx, weights, sizes, key),
        x.new_empty(found.topology.num_ranks, found.num_spares, dtype=torch.int32),
        key.new_empty(1, dtype=torch.int64),
    )


dispatch.register_autograd(ops.differentiate_dispatch, setup_context=ops.remember_dispatch)


def _product(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Of as many groups as `weight` has matrices."""
    if weight.shape[0] == 0 or rows.shape[0] == 0:  # Torch's kernels need a group and a row.
        return rows.new_zeros(rows.shape[0], weight.shape[2])
    return torch._grouped_mm(rows.contiguous(), weight, offs=offsets[: weight.shape[0]])


@torch.library.custom_op("deep_ep_fast::grouped_mm", mutates_args=(), tags=ops.TAGS)
def grouped_mm(
    rows: Tensor, weight: Tensor, offsets: Tensor, mapping: Tensor, lends: Tensor, key: Tensor
) -> Tensor:
    if lends:
        weight = _find(key).fetch(weight, mapping, int(lends) == _OWN_SLOTS, False)
    return _product(rows, weight, offsets)


@grouped_mm.register_fake
def _(rows: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[2])


@torch.library.custom_op("deep_ep_fast::grouped_mm_backward", mutates_args=(), tags=ops.TAGS)
def _backward(
    grad: Tensor,
    needs_rows: bool,
    rows: Tensor | None,
    weight: Tensor,
    offsets: Tensor,
    mapping: Tensor,
    lends: Tensor,
    key: Tensor,
) -> tuple[Tensor, Tensor]:
    """One op, so that no compiler can reorder its two transfers. What is not needed is empty."""
    layer, grad, is_lending = _find(key), grad.contiguous(), bool(lends)
    borrows, of_rows, of_weight = int(lends) == _OWN_SLOTS, grad.new_empty(0), grad.new_empty(0)
    if needs_rows:
        matrices = layer.fetch(weight, mapping, borrows, True) if is_lending else weight
        of_rows = _product(grad, matrices.mT, offsets)
        del matrices  # Their memory can hold the gradients.
    if rows is not None:
        num_groups = len(offsets if borrows else weight)
        if num_groups == 0 or len(rows) == 0:
            of_weight = weight.new_zeros(num_groups, *weight.shape[1:])
        else:
            of_weight = torch._grouped_mm(rows.contiguous().T, grad, offs=offsets[:num_groups])
        of_weight = layer.give_back(of_weight, mapping, borrows) if is_lending else of_weight
    return of_rows, of_weight


@_backward.register_fake
def _(grad: Tensor, needs_rows: bool, rows: Any, weight: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return (
        grad.new_empty((grad.shape[0], weight.shape[1]) if needs_rows else (0,)),
        grad.new_empty((0,) if rows is None else weight.shape),
    )


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    rows, weight, *plan = inputs
    ctx.save_for_backward(rows if weight.requires_grad else None, weight, *plan)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs_rows, needs_weight = ctx.needs_input_grad[:2]
    of_rows, of_weight = _backward(grad, needs_rows, *ctx.saved_tensors)
    return of_rows if needs_rows else None, of_weight if needs_weight else None, *[None] * 4


grouped_mm.register_autograd(_differentiate, setup_context=_remember)
