"""Hypothesis strategies for cases. Each shrinks toward two ranks, few tokens and plain calls."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from hypothesis import strategies as st

from .cases import (
    CACHED_ELASTIC_DISPATCH,
    CAST_ALREADY,
    CASTS,
    ELASTIC_COMBINE,
    ELASTIC_DISPATCH,
    FORMS,
    FRONTS,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    PLACES,
    ROUTES_BY,
    ROUTINGS,
    Case,
    Step,
)

SUMMED_TYPES = ("bfloat16", "float16", "float32")
BYTE_TYPES = ("float8_e4m3fn", "float8_e5m2", "uint8", "float4_e2m1fn_x2")
SCALE_TYPES = ("float32", "int32", "bfloat16", "float8_e8m0fnu", "float64")
MODEL_WIDTHS = (128, 1024, 2048, 2880, 7168, 8192, 16384)

Mode = Literal["throughput", "low latency", "elastic", "ep", "hybrid", "mixed"]

_REPLAY, _ELASTIC_REPLAY = "replay", "elastic replay"
_THROUGHPUT = ("combine", "cached dispatch", "dispatch")
_LOW_LATENCY = (LOW_LATENCY_COMBINE, LOW_LATENCY_DISPATCH)
_ELASTIC = (ELASTIC_COMBINE, CACHED_ELASTIC_DISPATCH, _ELASTIC_REPLAY, ELASTIC_DISPATCH)
_PADDED_ELEMENTS_FACTOR = 8  # A low-latency result is mostly padding, which costs little.


@st.composite
def cases(
    draw: st.DrawFn,
    max_ranks: int,
    max_tokens: int,
    max_elements: int,
    several_nodes: bool,
    mode: Mode,
    topologies: Sequence[list[int]] = (),
) -> Case:
    """`max_elements` bounds tokens times hidden size on a rank, and so the time of a case."""
    if topologies:
        node_of_rank = draw(st.sampled_from(topologies))
    else:
        node_of_rank = [0] * draw(st.sampled_from([*range(2, max_ranks + 1), max_ranks, 1]))
        if several_nodes:
            node_of_rank = draw(st.sampled_from(divisions(len(node_of_rank))))
    num_ranks = len(node_of_rank)
    history = _History(draw, num_ranks, max_tokens, max_elements, FRONTS.get(mode, "ElasticBuffer"))
    if mode == "mixed":
        anything = (*_LOW_LATENCY, _REPLAY, *_THROUGHPUT, *_LOW_LATENCY, _REPLAY, *_ELASTIC)
        operations = draw(st.lists(st.sampled_from(anything), min_size=6, max_size=20))
    else:
        kinds, most = {
            "throughput": (_THROUGHPUT, 4),
            "low latency": (_LOW_LATENCY, 2),
            "elastic": (_ELASTIC, 2),
            "ep": (_ELASTIC, 4),
            "hybrid": (_ELASTIC, 2),
        }[mode]
        operations = [kinds[-1], *draw(st.lists(st.sampled_from(kinds), max_size=most)), kinds[0]]
    for operation in operations:
        history.add(operation)
    return Case(node_of_rank, draw(st.integers(0, 2**16)), history.steps)


class _History:
    """The state of a buffer's user: the handles and graphs that the calls so far have left."""

    def __init__(
        self, draw: st.DrawFn, num_ranks: int, max_tokens: int, max_elements: int, front: str
    ) -> None:
        self._draw, self._num_ranks, self._front = draw, num_ranks, front
        self._max_tokens, self._max_elements = max_tokens, max_elements
        self.steps: list[Step] = []

    def add(self, operation: str) -> None:
        if operation in (_REPLAY, _ELASTIC_REPLAY):
            self._replay(LOW_LATENCY_DISPATCH if operation == _REPLAY else ELASTIC_DISPATCH)
        elif operation == ELASTIC_DISPATCH:
            self._elastic_dispatch()
        elif operation in _ELASTIC:
            self._with_elastic_handle(operation, self._handle_of(ELASTIC_DISPATCH))
        elif operation == LOW_LATENCY_DISPATCH:
            self._low_latency_dispatch()
        elif operation == LOW_LATENCY_COMBINE:
            self._low_latency_combine(self._handle_of(LOW_LATENCY_DISPATCH))
        else:
            self._throughput(operation)

    def _handle_of(self, operation: str) -> int:
        """A replay overwrites its graph's handle, so only eager calls leave one."""
        made = [i for i, s in enumerate(self.steps) if s.operation == operation and s.graph is None]
        if made:
            return self._draw(st.sampled_from(made))
        self.add(operation)
        return len(self.steps) - 1

    def _throughput(self, operation: str) -> None:
        draw, steps = self._draw, self.steps
        fields = draw(_call_options(self._num_ranks))
        if operation == "dispatch":
            fields |= draw(_routing(self._num_ranks, self._max_tokens)) | draw(_LAYOUT_OPTIONS)
            tokens = fields["num_tokens"]
        else:
            fields["source"] = self._handle_of("dispatch")
            tokens = steps[fields["source"]].num_tokens
        fields["hidden"] = draw(_widths(self._max_elements // max(*tokens, 1)))
        if operation == "combine":
            fields |= draw(_sums(self._num_ranks, steps[fields["source"]]))
        else:
            fields |= draw(_PAYLOADS)
        steps.append(Step(operation, **fields))

    def _low_latency_dispatch(self, graph: int | None = None) -> None:
        draw, num_ranks = self._draw, self._num_ranks
        fields = draw(_low_latency_call_options(num_ranks)) | draw(
            _routing(num_ranks, self._max_tokens)
        )
        most = max(*fields["num_tokens"], 1)
        max_tokens = most + draw(st.sampled_from([0, 1, 30]))
        widest = min(
            self._max_elements // (most * -(-fields["topk"] // 8)),
            _PADDED_ELEMENTS_FACTOR
            * self._max_elements
            // (max_tokens * num_ranks * fields["experts_per_rank"]),
        )
        fields |= {
            "max_tokens": max_tokens,
            "hidden": draw(_widths(widest)),
            "row_type": draw(st.just("bfloat16") | st.sampled_from(SUMMED_TYPES)),
            "cast": draw(st.sampled_from(CASTS)),
            "has_statistics": draw(st.booleans()),
        }
        self.steps.append(with_cast(Step(LOW_LATENCY_DISPATCH, graph=graph, **fields)))

    def _low_latency_combine(self, source: int) -> None:
        draw, dispatch = self._draw, self.steps[source]
        row_type = draw(st.just("bfloat16") | st.sampled_from(SUMMED_TYPES))
        fields: dict[str, Any] = draw(_low_latency_call_options(self._num_ranks)) | {
            "source": source,
            "graph": dispatch.graph,
            "index_type": draw(_INDEX_TYPES),
            "clears_slots": draw(st.booleans()),
            "zero_copy": row_type == "bfloat16" and draw(st.booleans()),
            "out_form": draw(st.none() | st.sampled_from(FORMS[:-1])),
        }
        if fields["form"] == "contiguous":
            fields["signal_rows"] = draw(st.sampled_from([None, None, 0, 1, 64]))
        self.steps.append(Step(LOW_LATENCY_COMBINE, dispatch.hidden, row_type, **fields))

    def _elastic_dispatch(self, graph: int | None = None) -> None:
        draw, num_ranks = self._draw, self._num_ranks
        fields = draw(_call_options(num_ranks)) | draw(_routing(num_ranks, self._max_tokens))
        fields |= draw(_PAYLOADS) | draw(_ELASTIC_OPTIONS) | draw(_ELASTIC_STYLES)
        tokens, syncs = fields["num_tokens"], graph is None and draw(st.booleans())
        # With an M above 512, a call without a sync chooses its protocol on the GPU.
        spare = draw(st.sampled_from([0, 1, 30] if syncs else [0, 1, 30, 520]))
        limits = [count + spare for count in (tokens if syncs else [max(tokens)] * num_ranks)]
        if fields["experts_per_rank"] > 32:
            fields["expert_alignment"] = min(fields["expert_alignment"], 3)
        budgets = st.integers(1, 1 + 2 * sum(tokens))
        if self._front == "HybridEPBuffer":
            fields |= _HYBRID_OPTIONS | {"routes_by": draw(st.sampled_from(ROUTES_BY))}
            fields["max_rows"] = None if syncs else draw(budgets)
        elif fields["expands"] and not syncs:
            fields["max_rows"] = draw(st.none() | budgets)
        fields |= self._ways_of_the_front()
        step = Step(ELASTIC_DISPATCH, 1, graph=graph, syncs=syncs, token_limits=limits, **fields)
        self.steps.append(replace(step, hidden=draw(self._elastic_widths(step))))

    def _with_elastic_handle(self, operation: str, source: int) -> None:
        draw, dispatch = self._draw, self.steps[source]
        fields = draw(_call_options(self._num_ranks))
        fields["hidden"] = draw(self._elastic_widths(dispatch))
        if operation == ELASTIC_COMBINE:
            fields |= draw(_sums(self._num_ranks, replace(dispatch, row_type="")))
        else:
            fields |= draw(_PAYLOADS) | draw(_ELASTIC_STYLES)
        fields |= self._ways_of_the_front()
        self.steps.append(Step(operation, source=source, graph=dispatch.graph, **fields))

    def _ways_of_the_front(self) -> dict[str, Any]:
        ways: dict[str, Any] = {"front": self._front}
        if self._front == "HybridEPBuffer":
            ways |= {"zeroes_gaps": True, "has_column_major_scales": False, "num_biases": 0}
        elif self._front == "EPBuffer":
            delays = _per_rank(st.integers(0, 3), self._num_ranks)
            ways["wait_delays"] = self._draw(st.one_of(delays, delays, st.none()))
        return ways

    def _elastic_widths(self, dispatch: Step) -> st.SearchStrategy[int]:
        num_local, most = dispatch.experts_per_rank, self._max_elements
        copies = min(dispatch.topk, num_local) if dispatch.expands else 1
        rows = self._num_ranks * max(dispatch.token_limits) * copies
        rows += dispatch.expands * dispatch.expert_alignment * num_local
        filled = max(*dispatch.num_tokens, 1) * -(-copies // 4)
        return _widths(min(most // filled, _PADDED_ELEMENTS_FACTOR * most // max(rows, 1)))

    def _replay(self, operation: str) -> None:
        """A round trip in a new graph or an earlier one, whose shapes it then has."""
        index = len(self.steps)
        graphs = [i for i, s in enumerate(self.steps) if (s.graph, s.operation) == (i, operation)]
        graph = self._draw(st.sampled_from([*graphs, *graphs, index]))
        if graph == index and operation == ELASTIC_DISPATCH:
            self._elastic_dispatch(graph)
            self._with_elastic_handle(ELASTIC_COMBINE, graph)
        elif graph == index:
            self._low_latency_dispatch(graph)
            self._low_latency_combine(graph)
        else:
            self.steps.append(
                replace(self.steps[graph], routing=self._draw(st.sampled_from(ROUTINGS)))
            )
            self.steps.append(replace(self.steps[graph + 1], source=index))


_INDEX_TYPES = st.sampled_from(["int64", "int32"])
_FORMS = st.just("contiguous") | st.sampled_from(FORMS)
_TOPK = st.integers(1, 8) | st.sampled_from([12, 16, 33, 64])
_LAYOUT_OPTIONS = st.fixed_dictionaries(
    {
        "has_ids": st.sampled_from([True, True, False]),
        "has_weights": st.booleans(),
        "drops_tokens": st.sampled_from([False, False, True]),
        "expert_alignment": st.sampled_from([1, 3, 128]),
        "spare_rows": st.none() | st.integers(0, 20),
    }
)
_ELASTIC_OPTIONS = st.fixed_dictionaries(
    {
        "expands": st.booleans(),
        "expert_alignment": st.sampled_from([1, 3, 128]),
        "has_statistics": st.booleans(),
        "is_hybrid": st.sampled_from([True, True, False]),
        "rounds_partial_sums": st.sampled_from([True, True, False]),
    }
)
_HYBRID_OPTIONS = {
    "expands": True,
    "has_statistics": False,
    "is_hybrid": True,
    "rounds_partial_sums": True,
}
_ELASTIC_STYLES = st.fixed_dictionaries(
    dict.fromkeys(("has_weights", "zeroes_gaps", "has_column_major_scales"), st.booleans())
)
_PAYLOADS = st.one_of(
    st.fixed_dictionaries({"row_type": st.sampled_from(SUMMED_TYPES + BYTE_TYPES[:1])}),
    st.fixed_dictionaries(
        {
            "row_type": st.sampled_from(BYTE_TYPES),
            "scale_type": st.sampled_from(SCALE_TYPES),
            "num_scales": st.integers(1, 9) | st.sampled_from([56, 224, 0]),
        }
    ),
)


def with_cast(step: Step) -> Step:
    """Fits a low-latency dispatch to its cast. Rows that are cast already have no statistics."""
    if step.cast not in CAST_ALREADY:
        return step
    hidden = step.hidden + step.hidden % 2
    return replace(step, hidden=hidden, has_statistics=False, has_weights=step.has_statistics)


def divisions(num_ranks: int) -> Sequence[list[int]]:
    """One node, then even, interleaved, lopsided and single-rank nodes."""
    ranks = range(num_ranks)
    return [
        [0] * num_ranks,
        [rank // 2 for rank in ranks],
        [(rank + 1) % 2 for rank in ranks],
        [int(rank == 1) for rank in ranks],
        list(ranks),
    ]


def _per_rank(elements: st.SearchStrategy[Any], num_ranks: int) -> st.SearchStrategy[list[Any]]:
    alike = elements.map(lambda element: [element] * num_ranks)
    return alike | st.lists(elements, min_size=num_ranks, max_size=num_ranks)


@cache  # Hypothesis validates each new strategy, which takes longer than drawing from it.
def _widths(widest: int) -> st.SearchStrategy[int]:
    aligned = st.integers(1, 64).map(lambda units: 16 * units)
    widths = st.integers(1, 300) | aligned | st.sampled_from(MODEL_WIDTHS)
    return widths.map(lambda width: min(width, max(widest // 16 * 16, 1)))


@cache
def _call_options(num_ranks: int) -> st.SearchStrategy[dict[str, Any]]:
    return st.fixed_dictionaries(
        {
            "form": _FORMS,
            "num_sms": st.none() | _per_rank(st.sampled_from([1, 2, 3, 8, 24, 1000]), num_ranks),
            "chunk_rows": st.sampled_from([256, 1, 4, 64]),
            "previous_event": st.booleans(),
            "async_finish": st.booleans(),
            "allocate_on_comm_stream": st.booleans(),
        }
    )


@cache
def _low_latency_call_options(num_ranks: int) -> st.SearchStrategy[dict[str, Any]]:
    hooks = {
        "hook_delays": _per_rank(st.integers(0, 5), num_ranks),
        "hook_on_other_stream": st.booleans(),
    }
    ways: list[dict[str, Any]] = [{}, hooks, {"async_finish": st.just(True)}]
    return st.one_of([st.fixed_dictionaries({"form": _FORMS, **way}) for way in (*ways, hooks)])


@cache
def _routing(num_ranks: int, max_tokens: int) -> st.SearchStrategy[dict[str, Any]]:
    tokens = st.integers(0, min(12, max_tokens)) | st.sampled_from(range(max_tokens + 1))
    return st.fixed_dictionaries(
        {
            "num_tokens": _per_rank(tokens, num_ranks),
            "experts_per_rank": st.integers(1, 5) | st.sampled_from([32, 4096 // num_ranks]),
            "topk": _TOPK,
            "routing": st.sampled_from(ROUTINGS),
            "index_type": _INDEX_TYPES,
        }
    )


@st.composite
def _sums(draw: st.DrawFn, num_ranks: int, source: Step) -> dict[str, Any]:
    fields = {
        "row_type": draw(st.sampled_from(SUMMED_TYPES)),
        "topk": draw(_TOPK),
        "has_weights": draw(st.booleans()),
        "num_biases": draw(st.integers(0, 2)),
    }
    is_in_place = source.row_type in SUMMED_TYPES and draw(st.booleans())
    if is_in_place:
        fields |= {"row_type": source.row_type, "hidden": source.hidden}
    places = st.sampled_from(PLACES if is_in_place else PLACES[:-1])
    return fields | {"places": draw(_per_rank(places, num_ranks))}
