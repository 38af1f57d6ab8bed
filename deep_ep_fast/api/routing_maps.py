"""Between top-k slots `[T, K]` and maps of all experts `[T, E]`. Nothing here waits for the GPU."""

import torch
from torch import Tensor

from .arguments import MAX_TOPK


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Turns top-k slots into the routing that a `HybridEPBuffer` takes.

    Args:
        topk_idx: Integers `[T, K]`: each slot's expert, or -1. A token may name an expert once.
        topk_weights: Floating-point `[T, K]`, or None.
        num_of_tokens: No effect.
        num_of_experts: E.

    Returns:
        routing_map: bool `[T, E]`. It remembers the ids. Their K makes its dispatch faster, and
            that reports any id out of range.
        probs: float32 `[T, E]`, with 0 for the other experts. None without weights.
    """
    routing_map = map_of(topk_idx >= 0, topk_idx, num_of_experts)
    vars(routing_map)["_made_from"] = topk_idx
    if topk_weights is None:
        return routing_map, None
    return routing_map, map_of(topk_weights.float(), topk_idx, num_of_experts)


def made_from(routing_map: object) -> Tensor | None:
    """The ids that `indices_to_map` was given, if a dispatch can have as many slots."""
    ids: Tensor | None = getattr(routing_map, "_made_from", None)
    return ids if ids is not None and 0 < ids.shape[1] <= MAX_TOPK else None


def map_of_combined(weights: Tensor, ids: Tensor, num_experts: int) -> Tensor:
    """`map_of` in fewer steps, for slots of which the empty ones hold 0 and no others repeat."""
    # As integers, since a GPU's atomic addition of floats flushes denormals.
    wide = weights.new_zeros(len(ids), num_experts, dtype=torch.int32)
    wide.scatter_add_(1, ids.clamp(0, num_experts - 1).long(), weights.view(torch.int32))
    return wide.view(torch.float32)


def map_of(slots: Tensor, ids: Tensor, num_experts: int) -> Tensor:
    """`[T, E]` from `[T, K]`, with 0 for the other experts."""
    # Empty slots go to a last column, which is cut off.
    columns = ids.long().clamp(-1, num_experts) % (num_experts + 1)
    wide = slots.new_zeros(len(ids), num_experts + 1)
    return wide.scatter_(1, columns, slots)[:, :-1].contiguous()
