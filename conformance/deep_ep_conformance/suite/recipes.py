"""A short way to write a case down, so that it fits any number of ranks and several modes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..cases import (
    CACHED_ELASTIC_DISPATCH,
    ELASTIC_COMBINE,
    ELASTIC_DISPATCH,
    FRONTS,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    Case,
    Step,
)
from .cells import DEEPEP_EXPERTS_PER_RANK, DEEPEP_HIDDEN, Cell

_SEED = 1  # Not the run's, so that what a written case catches does not depend on luck.
_TOKENS, _TOPK = [12, 7, 9, 5], 6
_ODD_HIDDEN = 128 + 48  # Cheap, and its last group of 128 channels is short.
_ELASTIC = {
    "dispatch": ELASTIC_DISPATCH,
    "cached dispatch": CACHED_ELASTIC_DISPATCH,
    "combine": ELASTIC_COMBINE,
}
_LOW_LATENCY = {"dispatch": LOW_LATENCY_DISPATCH, "combine": LOW_LATENCY_COMBINE}


class Call(NamedTuple):
    """A step by the fields in which it is special. A list is repeated until each rank has an entry.

    Without `source`, a call takes the handle of the latest dispatch. A mixed case names the `mode`
    of each dispatch.
    """

    operation: str
    fields: dict[str, Any]


Recipes = dict[str, list[Call]]  # By a name that says what they test.


def dispatch(**fields: Any) -> Call:
    return Call("dispatch", fields)


def cached_dispatch(**fields: Any) -> Call:
    return Call("cached dispatch", fields)


def combine(**fields: Any) -> Call:
    return Call("combine", fields)


def in_fp8(hidden: int = DEEPEP_HIDDEN) -> dict[str, Any]:
    """The fields of rows that the caller has cast."""
    return {"row_type": "float8_e4m3fn", "scale_type": "float32", "num_scales": -(-hidden // 128)}


def build(calls: Sequence[Call], cell: Cell, nodes: list[int]) -> Case:
    steps: list[Step] = []
    modes: dict[int, str] = {}  # Of each dispatch.
    for operation, special in calls:
        fields = dict(special)
        if operation == "dispatch":
            mode = modes[len(steps)] = fields.pop("mode", cell.mode)
            fields = _dispatch_fields(cell, mode, fields)
        else:
            source = fields.setdefault("source", max(modes))
            mode = modes[source]
            fields = _fields_from_source(operation, steps[source]) | fields
        if mode in FRONTS:
            operation, fields["front"] = _ELASTIC[operation], FRONTS[mode]
        elif mode == "low latency":
            operation = _LOW_LATENCY[operation]
        if mode == "hybrid":
            fields["zeroes_gaps"] = True
        for name, value in fields.items():
            if isinstance(value, list):
                fields[name] = list(itertools.islice(itertools.cycle(value), len(nodes)))
        steps.append(Step(operation, **fields))
    return Case(nodes, _SEED, steps, is_plain=cell.is_plain, ignores_row_order=cell.is_plain)


def _dispatch_fields(cell: Cell, mode: str, special: dict[str, Any]) -> dict[str, Any]:
    most = max(special.get("num_tokens", _TOKENS))
    fields = {
        "hidden": DEEPEP_HIDDEN if cell.is_plain else _ODD_HIDDEN,
        "row_type": "bfloat16",
        "num_tokens": _TOKENS,
        "topk": _TOPK,
        "experts_per_rank": DEEPEP_EXPERTS_PER_RANK,
        "has_weights": mode != "low latency",
        "has_distinct_ids": cell.is_plain,
    }
    if mode == "low latency":
        fields["max_tokens"] = most + -most % 4  # DeepEP wants a multiple of 4.
    elif mode in FRONTS:
        fields |= {"token_limits": [most], "expands": mode == "hybrid"}
    return fields | special


def _fields_from_source(operation: str, source: Step) -> dict[str, Any]:
    fields = {"hidden": source.hidden, "row_type": "bfloat16", "topk": source.topk}
    if operation == "combine" and source.mode != "low latency":
        fields["places"] = ["ordinary"]
    return fields
