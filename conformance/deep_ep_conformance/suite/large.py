"""Cases at the sizes of real models: the profile's, or the user's."""

from typing import Any

from .cells import Cell, Profile
from .recipes import Recipes, combine, dispatch, in_fp8
from .shapes import Shape

_LOW_LATENCY_TOKENS = 128  # The results have room for E * M rows, which a prefill would not fit.
_CROWDING_TOKENS = 256 + 16  # From four ranks, one expert gets more than 1,024 rows.
_BYTES_PER_ELEMENT = 12  # Of a received row: inputs, results and the oracle's copies of them.


def large_recipes(cell: Cell, profile: Profile, num_ranks: int) -> Recipes:
    recipes: Recipes = {}
    is_low_latency = cell.mode == "low latency"
    shapes = profile.low_latency_shapes if is_low_latency else profile.shapes
    for shape in [cell.shape] if cell.shape else shapes:
        if is_low_latency:
            shape = shape._replace(num_tokens=min(shape.num_tokens, _LOW_LATENCY_TOKENS))
        tokens = [shape.num_tokens]
        if not is_low_latency and cell.shape is None:  # One full rank shows as much, far sooner.
            tokens += [shape.num_tokens // 8] * (num_ranks - 1)
        recipes |= _round_trips(cell, shape, tokens, num_ranks)
    if is_low_latency and cell.shape is None:
        crowded = {"routing": "one expert", "topk": 1, "experts_per_rank": 1}
        recipes["all tokens to one expert"] = [
            dispatch(num_tokens=[_CROWDING_TOKENS], **crowded),
            combine(),
        ]
    return recipes


def host_bytes_per_rank(shape: Shape, mode: str, num_ranks: int) -> int:
    """About the most memory that checking the user's shape takes."""
    rows = shape.num_tokens * shape.topk
    if mode == "low latency":
        rows = shape.num_experts * min(shape.num_tokens, _LOW_LATENCY_TOKENS)
    elif mode == "throughput":
        rows = min(rows, shape.num_tokens * num_ranks)
    return rows * shape.hidden * _BYTES_PER_ELEMENT


def _round_trips(cell: Cell, shape: Shape, tokens: list[int], num_ranks: int) -> Recipes:
    sizes: dict[str, Any] = {
        "num_tokens": tokens,
        "hidden": shape.hidden,
        "topk": shape.topk,
        "experts_per_rank": -(-shape.num_experts // num_ranks),
    }
    fp8 = sizes | ({"cast": "fp8"} if cell.mode == "low latency" else in_fp8(shape.hidden))
    expanded = [dispatch(expands=True, expert_alignment=8, **fp8), combine()]
    if cell.mode == "hybrid":
        return {f"{shape}, FP8": expanded}
    recipes = {f"{shape}, BF16": [dispatch(**sizes), combine()]}
    if cell.mode in ("elastic", "ep"):
        return recipes | {f"{shape}, FP8, expanded": expanded}
    return recipes | {f"{shape}, FP8": [dispatch(**fp8)]}
