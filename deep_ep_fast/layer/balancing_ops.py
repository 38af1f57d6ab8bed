"""The custom ops of a layer with spare experts. ops.py explains `sizes` and `key`.

`lends` is a bool on the CPU. It is false, on all ranks alike, if the host knows that no slot is in
use. Matrices are fetched again for the backward pass, so no layer holds on to a spare slot.
"""

from typing import Any, cast

import torch
from torch import Tensor

from . import ops
from .balancing import BalancedLayer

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
    lends = on_host is None or max(on_host.flatten().tolist()) >= 0
    return rows, weights, words, summary, mapping, torch.tensor([lends], device="cpu")


@dispatch.register_fake
def _(x: Tensor, topk_idx: Tensor, weights: Tensor, sizes: str, key: Tensor) -> tuple[Tensor, ...]:
    found = ops.SIZES[sizes]
    return (
        *ops.fake_dispatch(x, topk_idx, weights, sizes, key),
        x.new_empty(found.topology.num_ranks, found.num_spares, dtype=torch.int32),
        key.new_empty(1, dtype=torch.bool),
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
    return _product(rows, _find(key).fetch(weight, mapping, False) if lends else weight, offsets)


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
    of_rows, of_weight = grad.new_empty(0), grad.new_empty(0)
    if needs_rows:
        of_rows = _product(
            grad, (layer.fetch(weight, mapping, True) if is_lending else weight).mT, offsets
        )
    if rows is not None:
        num_groups = len(offsets if is_lending else weight)
        if num_groups == 0 or len(rows) == 0:
            of_weight = weight.new_zeros(num_groups, *weight.shape[1:])
        else:
            of_weight = torch._grouped_mm(rows.contiguous().T, grad, offs=offsets[:num_groups])
        of_weight = layer.give_back(of_weight, mapping) if is_lending else of_weight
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
