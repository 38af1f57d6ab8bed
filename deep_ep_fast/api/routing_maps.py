"""Between top-k slots `[T, K]` and maps of all experts `[T, E]`. Nothing here waits for the GPU."""

import torch
from torch import Tensor

from deep_ep_reference.validation import TOO_MANY_EXPERTS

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


def ids_of(routing_map: Tensor) -> Tensor:
    """int32 `[T, K]`: each token's experts in ascending order, and then -1."""
    num_tokens, num_experts = routing_map.shape
    # All ranks need the same K, and none may wait to learn how many experts their tokens have.
    given = getattr(routing_map, "_made_from", None)
    given = given if given is not None and 0 < given.shape[1] <= MAX_TOPK else None
    topk = min(MAX_TOPK, num_experts) if given is None else given.shape[1]
    counts = routing_map.bool().cumsum(1, dtype=torch.int32)
    numbers = torch.arange(1, topk + 1, dtype=torch.int32, device=counts.device)
    ids = torch.searchsorted(
        counts.contiguous(), numbers.expand(num_tokens, -1).contiguous(), out_int32=True
    )
    ids.masked_fill_(ids == num_experts, -1)
    if topk < num_experts:  # The dispatch finds this id, and tells all ranks.
        ids[:, -1].masked_fill_(counts[:, -1] > topk, TOO_MANY_EXPERTS)
    if given is not None:  # The map has no place for an id out of range.
        given = given.int()
        ids = ids.where(given.clamp(-1, num_experts - 1) == given, given)
    return ids


def slots_of(probs: Tensor, ids: Tensor) -> Tensor:
    """`[T, K]`. An id out of range must not end the process here: the dispatch reports it."""
    return probs.detach().gather(1, ids.long().clamp(0, probs.shape[1] - 1))


def map_of(slots: Tensor, ids: Tensor, num_experts: int) -> Tensor:
    """`[T, E]` from `[T, K]`, with 0 for the other experts."""
    # Empty slots go to a last column, which is cut off.
    columns = ids.long().clamp(-1, num_experts) % (num_experts + 1)
    wide = slots.new_zeros(len(ids), num_experts + 1)
    return wide.scatter_(1, columns, slots)[:, :-1].contiguous()
