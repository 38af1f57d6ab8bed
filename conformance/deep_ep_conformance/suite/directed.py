"""Directed cases: each option of a step, and the rules of the specification that it brings out."""

from typing import Any

from ..cases import CAST_ALREADY, FORMS, ROUTES_BY
from .cells import ONE_NODE, Cell
from .recipes import Call, Recipes, cached_dispatch, combine, dispatch, in_fp8

_Fields = dict[str, Any]

_OVERLAPPED: _Fields = dict.fromkeys(
    ("previous_event", "async_finish", "allocate_on_comm_stream"), True
)
_EXPANDED: _Fields = {"expands": True, "expert_alignment": 8}
_PACKED_FP4: _Fields = {"row_type": "float4_e2m1fn_x2", "scale_type": "float8_e8m0fnu"}
_IDLE_RANKS = [0, 9, 1, 0]


def directed_recipes(cell: Cell) -> Recipes:
    """Those of a plain cell keep to what DeepEP accepts. The others add what it does not."""
    match cell.mode:
        case "throughput":
            return _plain_throughput(cell) if cell.is_plain else _throughput()
        case "low latency":
            return _plain_low_latency() if cell.is_plain else _low_latency()
        case "elastic":
            return _plain_elastic() if cell.is_plain else _elastic()
        case "ep":
            if cell.is_plain:
                return _plain_elastic() | _deferred([1])
            return _elastic() | _deferred([0, 2, 1])
        case "hybrid":
            return _hybrid()
    return _mixed()


def _plain_routings(**sums: Any) -> Recipes:
    return {
        f"routing: {routing}": [dispatch(routing=routing), combine(**sums)]
        for routing in ("one expert", "empty slots")
    }


def _plain_throughput(cell: Cell) -> Recipes:
    recipes = _plain_routings(has_weights=True) | {
        "aligned counts, and the order of sums with and without biases": [
            dispatch(expert_alignment=128),
            combine(has_weights=True),
            combine(num_biases=1),
            combine(num_biases=2),
        ],
        "FP8 scales, also with a handle": [dispatch(**in_fp8()), cached_dispatch(**in_fp8())],
        "an older handle, on the communication stream": [
            dispatch(**_OVERLAPPED),
            dispatch(routing="group-limited"),
            cached_dispatch(source=0, **_OVERLAPPED),
            combine(source=0, **_OVERLAPPED),
        ],
    }
    if cell.topology == ONE_NODE:
        recipes["num_worst_tokens"] = [dispatch(spare_rows=5), cached_dispatch(), combine()]
    return recipes


def _with_handles() -> Recipes:
    """What throughput and elastic mode have in common."""
    return {
        "FP16, FP32, int32 ids and new widths": [
            dispatch(row_type="float16", index_type="int32", hidden=33),
            cached_dispatch(hidden=7, num_scales=3, **_PACKED_FP4),
            combine(row_type="float16", num_biases=2),
            combine(row_type="float32", hidden=50, num_biases=2, has_weights=True),
        ],
        "idle ranks, and top-33 with repeated experts": [
            dispatch(num_tokens=_IDLE_RANKS, topk=33, routing="repeated experts"),
            combine(has_weights=True, num_biases=1),
        ],
        "inputs of any strides": [
            call
            for form in FORMS[1:]
            for call in (
                dispatch(form=form, **in_fp8(512)),
                combine(form=form, has_weights=True, num_biases=1),
            )
        ],
        "ranks that differ in SMs and in where rows lie": [
            dispatch(num_sms=[1, 8], chunk_rows=4),
            combine(num_sms=[3, 2], chunk_rows=1, places=["buffer.memory()", "ordinary"]),
        ],
    }


def _throughput() -> Recipes:
    return _with_handles() | {
        "is_token_in_rank alone decides, and may be edited afterwards": [
            dispatch(drops_tokens=True),
            cached_dispatch(),
            combine(places=["received"]),
        ],
        "weights without ids": [dispatch(has_ids=False), combine(has_weights=True, topk=3)],
        "ids without weights": [dispatch(has_weights=False, expert_alignment=3)],
        "the padding of num_worst_tokens": [dispatch(spare_rows=5), combine(has_weights=True)],
    }


def _plain_low_latency() -> Recipes:
    return _plain_routings() | {
        "statistics, and the order of weighted sums": [dispatch(has_statistics=True), combine()],
        "FP8 with hooks": [dispatch(cast="fp8", hook_delays=[0]), combine(hook_delays=[0])],
        "round_scale and zero_copy": [dispatch(cast="power of two"), combine(zero_copy=True)],
        "use_ue8m0 and out, on the communication stream": [
            dispatch(cast="ue8m0", async_finish=True),
            combine(out_form="contiguous", async_finish=True),
        ],
    }


def _low_latency() -> Recipes:
    return {
        "repeated experts, and slots cleared before the combine": [
            dispatch(routing="repeated experts", topk=12, index_type="int32"),
            combine(),
            combine(clears_slots=True, index_type="int32"),
        ],
        "idle ranks, FP16, FP32 and strides": [
            dispatch(num_tokens=_IDLE_RANKS, row_type="float32", cast="fp8", form="strided"),
            combine(row_type="float16", form="column-major", out_form="strided"),
            combine(row_type="float32", form="misaligned"),
        ],
        "a short last group of scales": [dispatch(cast="power of two"), dispatch(cast="ue8m0")],
        "FP4": [
            dispatch(cast="nvfp4"),
            *(dispatch(cast=cast, has_weights=True) for cast in CAST_ALREADY),
            combine(),
        ],
        "hooks that are called late and out of order": [
            dispatch(hook_delays=[3, 1]),
            dispatch(hook_delays=[0, 2], hook_on_other_stream=True),
            combine(hook_delays=[1, 0]),
            combine(source=0),
        ],
        "a combine that overlaps the GEMM": [
            dispatch(),
            combine(signal_rows=0),
            combine(signal_rows=4),
        ],
        "a graph that is replayed with new routing": _replayed(),
    }


def _plain_elastic() -> Recipes:
    column_major = in_fp8() | {"has_column_major_scales": True}
    return _plain_routings(has_weights=True) | {
        "compact rows, statistics and biases": [
            dispatch(expert_alignment=8, has_statistics=True),
            combine(has_weights=True, num_biases=1),
            combine(num_biases=2),
        ],
        "expanded rows with zeroed gaps, also with a handle": [
            dispatch(zeroes_gaps=True, **_EXPANDED, **in_fp8()),
            cached_dispatch(zeroes_gaps=True),
            combine(has_weights=True),
        ],
        "column-major scales": [
            dispatch(**column_major),
            cached_dispatch(**column_major),
            dispatch(expands=True, **column_major),
        ],
        "allow_multiple_reduction=False": [
            dispatch(expands=True, rounds_partial_sums=False),
            combine(),
            dispatch(rounds_partial_sums=False),
            combine(),
        ],
        "allow_hybrid_mode=False": [dispatch(expands=True, is_hybrid=False), combine()],
        "no host sync, on the communication stream": [
            dispatch(syncs=False, **_OVERLAPPED),
            dispatch(syncs=False, **_EXPANDED),
            combine(source=0, **_OVERLAPPED),
            combine(),
        ],
    }


def _elastic() -> Recipes:
    return _with_handles() | {
        "a row budget that drops rows, and one that does not": [
            call
            for max_rows in (20, 1024)
            for call in (
                dispatch(syncs=False, max_rows=max_rows, has_statistics=True, **_EXPANDED),
                combine(has_weights=True),
            )
        ],
        "ranks that differ in their most tokens, and new weights with a handle": [
            dispatch(token_limits=[12, 30], expands=True),
            cached_dispatch(has_weights=True),
        ],
        "no host sync, with room for many tokens": [
            dispatch(syncs=False, token_limits=[520], hidden=32),
            combine(num_biases=1),
        ],
        "a graph that is replayed with new routing": _replayed(syncs=False, **_EXPANDED),
    }


def _deferred(delays: list[int]) -> Recipes:
    return {
        "defer_epilogue, with biases that are read at the wait": [
            dispatch(wait_delays=delays),
            dispatch(wait_delays=delays, **_EXPANDED),
            combine(wait_delays=delays, source=0, num_biases=2),
            combine(wait_delays=delays),
        ]
    }


def _hybrid() -> Recipes:
    by_routes = {
        f"routing by {way}": [dispatch(routes_by=way), combine(has_weights=True)]
        for way in ROUTES_BY
    }
    return by_routes | {
        "pad_multiple and FP8, also with a handle": [
            dispatch(expert_alignment=8, routing="empty slots", **in_fp8(512)),
            cached_dispatch(has_weights=True),
            combine(),
        ],
        "a row budget that drops rows": [
            dispatch(syncs=False, max_rows=20, expert_alignment=8),
            combine(has_weights=True),
        ],
        "idle ranks, and no probs": [
            dispatch(num_tokens=_IDLE_RANKS, routes_by="a map", has_weights=False),
            combine(),
        ],
    }


def _mixed() -> Recipes:
    return {
        "handles and hooks that outlive calls of other modes": [
            dispatch(mode="low latency", cast="fp8", hook_delays=[3, 1]),
            dispatch(mode="throughput"),
            dispatch(mode="elastic", syncs=False, **_EXPANDED),
            *(combine(source=source) for source in (1, 0, 2)),
        ]
    }


def _replayed(**fields: Any) -> list[Call]:
    return [
        call
        for routing in ("uniform", "empty slots")
        for call in (dispatch(graph=0, routing=routing, **fields), combine(graph=0))
    ]
