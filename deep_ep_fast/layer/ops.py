"""The layer's custom ops, their shapes and their gradients. Each is one step of a `Layer`.

An op can take no Python object, so `key` names the layer. It is a tensor, whose value no compiled
graph depends on: like layers then share one graph. For the same reason shapes follow only from
`sizes`, which is part of the graph, and so of its key in torch's disk cache.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import EPError

from .calls import Layer, Sizes

# Inductor's own CUDA graphs would replay the step of whichever layer they were recorded with.
TAGS = (torch.Tag.cudagraph_unsafe,)
_keys = itertools.count()
_LAYERS: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()
SIZES: dict[str, Sizes] = {}


def register(layer: Layer) -> tuple[str, Tensor]:
    """The ops' `sizes` and `key`."""
    number, sizes = next(_keys), str(layer.sizes)
    _LAYERS[number], SIZES[sizes] = layer, layer.sizes
    with torch.inference_mode(False):  # It is saved for backward passes.
        return sizes, torch.tensor([number], device="cpu")


def find(key: Tensor) -> Layer:
    if (found := _LAYERS.get(key.tolist()[0])) is None:
        raise EPError("this graph's ExpertParallel is gone. Keep it for as long as the model.")
    return found


@torch.library.custom_op("deep_ep_fast::dispatch", mutates_args=(), tags=TAGS)
def dispatch(
    x: Tensor, topk_idx: Tensor, topk_weights: Tensor, sizes: str, key: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, weights, words, summary = find(key).dispatch(x, topk_idx, topk_weights)
    return rows, weights, words, summary


def fake_dispatch(
    x: Tensor, topk_idx: Tensor, _: Tensor, sizes: str, key: Tensor
) -> tuple[Tensor, ...]:
    found, (num_tokens, topk) = SIZES[sizes], topk_idx.shape
    if found.max_tokens is not None:
        layout = found.layout(topk)
        num_words, num_rows = layout.plan_ends[0].word(num_tokens), layout.num_fixed_expanded
    else:
        context: Any = torch.library.get_ctx()
        num_words, num_rows = context.new_dynamic_size(), context.new_dynamic_size()
    return (
        x.new_empty(num_rows, x.shape[1]),
        x.new_empty(num_rows, dtype=torch.float32),
        x.new_empty(num_words, dtype=torch.int32),
        x.new_empty(2 * found.num_groups + 1, dtype=torch.int32),
    )


@torch.library.custom_op("deep_ep_fast::dispatch_backward", mutates_args=(), tags=TAGS)
def _dispatch_backward(
    rows: Tensor, weights: Tensor, words: Tensor, key: Tensor, num_tokens: int, topk: int
) -> tuple[Tensor, Tensor]:
    layer = find(key)
    return layer.dispatch_backward(rows, weights, layer.handle(words, num_tokens, topk, len(rows)))


@_dispatch_backward.register_fake
def _(
    rows: Tensor, weights: Tensor, words: Tensor, key: Tensor, num_tokens: int, topk: int
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(num_tokens, rows.shape[1]), weights.new_empty(num_tokens, topk)


def remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.shape = inputs[1].shape
    ctx.save_for_backward(output[2], inputs[-1])


def differentiate_dispatch(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Any, ...]:
    tokens, topk_weights = _dispatch_backward(rows, weights, *ctx.saved_tensors, *ctx.shape)
    return tokens, None, topk_weights, None, None


dispatch.register_fake(fake_dispatch)
dispatch.register_autograd(differentiate_dispatch, setup_context=remember_dispatch)


@torch.library.custom_op("deep_ep_fast::combine", mutates_args=(), tags=TAGS)
def combine(
    rows: Tensor,
    weights: Tensor | None,
    words: Tensor,
    key: Tensor,
    num_tokens: int,
    topk: int,
    num_rows: int,
) -> Tensor:
    layer = find(key)
    return layer.combine(rows, weights, layer.handle(words, num_tokens, topk, num_rows))


@combine.register_fake
def _(rows: Tensor, weights: Any, words: Tensor, key: Tensor, num_tokens: int, *_: int) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[1])


@torch.library.custom_op("deep_ep_fast::combine_backward", mutates_args=(), tags=TAGS)
def _combine_backward(
    tokens: Tensor, words: Tensor, key: Tensor, topk: int, num_rows: int
) -> Tensor:
    layer = find(key)
    return layer.combine_backward(tokens, layer.handle(words, len(tokens), topk, num_rows))


@_combine_backward.register_fake
def _(tokens: Tensor, words: Tensor, key: Tensor, topk: int, num_rows: int) -> Tensor:
    return tokens.new_empty(num_rows, tokens.shape[1])


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, words, key, _, ctx.topk, ctx.num_rows = inputs
    # Only the weights' gradient needs the experts' output.
    needs_rows = weights is not None and weights.requires_grad
    ctx.save_for_backward(rows if needs_rows else None, weights, words, key)


def _differentiate_combine(ctx: Any, tokens: Tensor) -> tuple[Any, ...]:
    rows, weights, words, key = ctx.saved_tensors
    spread = _combine_backward(tokens, words, key, ctx.topk, ctx.num_rows)
    of_weights = None if rows is None else (spread * rows).sum(1, dtype=torch.float32)
    if weights is not None:
        spread.mul_(weights[:, None])
    return spread, of_weights, None, None, None, None, None


combine.register_autograd(_differentiate_combine, setup_context=_remember_combine)
