"""What a throughput dispatch leaves in its handle, in a form that either backend can follow.

Each allocation costs a call microseconds, so the parts of a `Plan`, an `ElasticPlan` and a
`Summary` share one int32 tensor, `sent`. If the number of compact rows is known only once the
counts have come, the parts that have a row for each are in a second one, `received`.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import ElasticForm, ElasticPlan, Plan, Summary, Topology

MAX_DECODE_TOKENS = 512  # The most that a rank sends by the decode protocol, unless padded.
MAX_DECODE_TOPK = 32  # Likewise.

_PLAN = ("send_index", "rank_prefix", "plan_id", "sent_ids", "orders", "tokens", "slots", "ends")
# In the order of `ElasticRoutes` and `ElasticSummary` in csrc/elastic.h.
_PARTS = (*_PLAN, "send_rows", *Summary._fields, "overflowed")
_SENT, _RECEIVED, _ABSENT = 0, 1, -1
_TOKENS, _COMPACT = -1, -2  # In a shape, for the numbers that change from call to call.


class _Place(NamedTuple):
    """A word of a tensor: `start`, plus `step` for each token of `sent` or row of `received`."""

    tensor: int
    start: int
    step: int

    def word(self, num_rows: int) -> int:
        return self.start + self.step * num_rows


class RouteLayout:
    """Where the parts lie. There is one for each topology and form, so it is hashed by identity."""

    def __init__(self, topology: Topology, form: ElasticForm | None) -> None:
        self.topology, self.form, self.num_ranks = topology, form, topology.num_ranks
        self.parts: dict[str, tuple[_Place, tuple[int, ...], torch.dtype]] = {}
        self.ends = [_Place(_SENT, 0, 0), _Place(_RECEIVED, 0, 0)]
        ranks = self.num_ranks
        self._add("plan_id", (1,), torch.int64)
        self._add("send_index", (_TOKENS, ranks))
        self._add("rank_prefix", (ranks, ranks))
        if form is not None:
            self._add_elastic_parts(form)

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_for, (self.topology, self.form)

    def places(self) -> list[_Place]:
        """The `Constants::parts` of csrc/host/prepared.h."""
        absent = _Place(_ABSENT, 0, 0)
        known = [self.parts[name][0] if name in self.parts else absent for name in _PARTS]
        return [*known, self.ends[_SENT]]

    def _add_elastic_parts(self, form: ElasticForm) -> None:
        ranks, topk, nodes = self.num_ranks, form.topk, self.topology.nodes
        local = (form.num_experts // ranks,)
        compact, self.num_fixed_expanded = form._replace(is_expanded=True).fixed_rows(ranks)
        compact = compact if form.is_fixed else _COMPACT
        self.num_rank_sums = max(map(len, nodes)) if form.heeds_nodes else ranks
        self._add("sent_ids", (_TOKENS, topk))
        self._add("orders", (2, _TOKENS, topk))
        self._add("tokens", (compact,))
        self._add("slots", (compact, topk))
        self._add("ends", local)
        # Only the plan kernel within a node learns where a token's rows lie on other ranks.
        may_decode = form.is_fixed and form.max_tokens <= MAX_DECODE_TOKENS
        if form.is_expanded and len(nodes) == 1 and not may_decode:
            self._add("send_rows", (_TOKENS, ranks))
        self.plan_ends = self.ends.copy()
        for name, shape, dtype in (
            ("counts", local, torch.int32),
            ("rank_sums", (self.num_rank_sums,), torch.int32),
            ("expert_sums", local, torch.int32),
            ("overflowed", (1,), torch.int32),
            ("metadata", (compact, 2 + topk), torch.int32),
            ("topk_idx", (_TOKENS, topk), form.index_type),
        ):
            # Callers' kernels may read these with 16-byte loads.
            self.ends = [_Place(one, a + -a % 4, b + -b % 4) for one, a, b in self.ends]
            self._add(name, shape, dtype)

    def _add(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.int32) -> None:
        tensor, start, step = place = self.ends[_COMPACT in shape]
        words = math.prod(size for size in shape if size >= 0) * dtype.itemsize // 4
        more = (0, words) if min(shape) < 0 else (words, 0)
        self.ends[tensor] = _Place(tensor, start + more[0], step + more[1])
        self.parts[name] = place, shape, dtype


@lru_cache(1024)
def layout_for(topology: Topology, form: ElasticForm | None) -> RouteLayout:
    return RouteLayout(topology, form)


@dataclass(slots=True, eq=False)
class Routes:
    """csrc/host/tensors.h reads these. A `Buffer`'s have as many rows as compact rows."""

    layout: RouteLayout
    num_tokens: int
    num_compact: int
    num_rows: int
    max_tokens: int
    sent: Tensor
    received: Tensor | None = None
    stream: object = None  # The one that owns the tensors' memory, if that is known.

    def __reduce__(self) -> tuple[Any, ...]:
        return Routes, (self.layout, *self._sizes(), self.sent, self.received)

    @staticmethod
    def of(plan: Plan | ElasticPlan, summary: Summary | None = None) -> "Routes":
        """A copy of the reference's."""
        compact, form, max_tokens = plan, None, 0
        parts: dict[str, Any] = dict(zip(_PLAN, plan.tensors, strict=False))
        if isinstance(plan, ElasticPlan):
            compact, max_tokens = plan.compact, plan.form.max_tokens
            form = plan.form._replace(max_tokens=max_tokens * plan.form.is_fixed)
            overflowed = (plan.slots >= plan.num_rows).any() & form.is_expanded
            parts |= {"send_rows": plan.send_rows, "overflowed": overflowed}
            parts |= {} if summary is None else summary._asdict()
        assert isinstance(compact, Plan)
        layout, new = layout_for(compact.topology, form), compact.send_index.new_empty
        sizes = len(compact.send_index), compact.num_rows
        sent, received = (end.word(size) for end, size in zip(layout.ends, sizes, strict=True))
        second = None if form is None or form.is_fixed else new(received)
        routes = Routes(layout, *sizes, plan.num_rows, max_tokens, new(sent), second)
        for name in parts.keys() & layout.parts.keys():
            routes.part(name).copy_(parts[name])
        return routes

    @staticmethod
    def unpack(layout: RouteLayout, words: Tensor, num_tokens: int, num_rows: int) -> "Routes":
        """Of what `pack` has made."""
        assert layout.form is not None
        if layout.form.is_fixed:
            num_compact = layout.form.fixed_rows(layout.num_ranks)[0]
            return Routes(layout, num_tokens, num_compact, num_rows, layout.form.max_tokens, words)
        first = layout.plan_ends[_SENT].word(num_tokens)
        num_compact = (len(words) - first) // layout.plan_ends[_RECEIVED].step
        return Routes(layout, num_tokens, num_compact, num_rows, 0, words[:first], words[first:])

    def pack(self) -> Tensor:
        """An `ElasticBuffer`'s routes without their summary, as one tensor for autograd."""
        sent, received = map(_Place.word, self.layout.plan_ends, self._sizes())
        second = [] if self.received is None else [self.received[:received]]
        return torch.cat([self.sent[:sent], *second])

    def to(self, device: torch.device) -> "Routes":
        received = None if self.received is None else self.received.to(device)
        return Routes(self.layout, *self._sizes(), self.sent.to(device), received)

    def part(self, name: str) -> Tensor:
        """A view, by its name in `Plan`, `ElasticPlan` or `Summary`."""
        place, shape, dtype = self.layout.parts[name]
        words = self.sent if place.tensor == _SENT else self.received
        assert words is not None
        num_rows = self._sizes()[place.tensor]
        shape, start = tuple(num_rows if size < 0 else size for size in shape), place.word(num_rows)
        part = words[start : start + math.prod(shape) * dtype.itemsize // 4]
        return (part if dtype is torch.int32 else part.view(dtype)).view(shape)

    @property
    def compact(self) -> Plan:
        return Plan(self.layout.topology, self.num_compact, *map(self.part, _PLAN[:3]))

    @property
    def elastic(self) -> ElasticPlan:
        assert self.layout.form is not None
        form = self.layout.form._replace(max_tokens=self.max_tokens)
        return ElasticPlan(self.compact, form, self.num_rows, *map(self.part, _PLAN[3:]))

    def _sizes(self) -> tuple[int, int, int, int]:
        return self.num_tokens, self.num_compact, self.num_rows, self.max_tokens
