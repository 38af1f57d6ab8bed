"""What a dispatch returns, for `combine` and for later dispatches along the same routes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.utils.weak import WeakTensorKeyDictionary

from deep_ep_reference import ArgumentError, ExpertPlan, Plan, Topology

from ..cuda.torch_calls import StreamId
from ..routes import Routes, layout_for
from ..runtime.hooks import PendingReceive
from .arguments import dense, length
from .compiling import outside_compiled_code

_WORDS, _SEND_INDEX = 1, -1  # Entries of a `Handle`.
_low_latency_handles = WeakTensorKeyDictionary()  # By their first entries.


@outside_compiled_code
class Handle:
    """The routes of a `Buffer`'s dispatch, which returns it.

    It is reusable, and valid on either backend and on any buffer of the same group. As DeepEP's,
    it unpacks to 6 int32 tensors on one node and to 10 on several. A tuple of those, or of copies,
    is a handle again. They must not be edited, but the next two are copies if indexed.

    `handle[0]` is `[R, R]`, and `[i, j]` counts the rows that ranks 0..i send to rank j.
    `handle[-4]` is this rank's column of that matrix. `handle[3]`, or on several nodes `handle[7]`,
    is `[N]` and holds -1: a row's source token is not kept. The other entries are opaque.
    """

    __slots__ = ("__weakref__", "_routes")

    def __init__(self, plan: Routes | Plan) -> None:
        self._routes = plan if isinstance(plan, Routes) else Routes.of(plan)

    @property
    def plan(self) -> Plan:
        """The routes in the form that `deep_ep_reference.ReferenceBackend` takes."""
        return self._routes.compact

    # Trainers check `isinstance(handle, tuple)`. A real one would cost each dispatch its views, and
    # could not be referenced weakly. `torch.compile` must not be told so: it would read it as one.
    __class__: Any = property(lambda _: tuple if CompileContext.try_get() is None else Handle)

    def __new__(cls, plan: Routes | Plan | Iterable[Tensor]) -> Any:
        """Code that maps over tuples builds `type(handle)(entries)`, and gets a plain one."""
        return object.__new__(cls) if isinstance(plan, Routes | Plan) else tuple(plan)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return Handle, (self._routes,)

    def __len__(self) -> int:
        return _sizes(self._routes.layout.topology)[0]

    def __iter__(self) -> Iterator[Tensor]:
        """Views, since callers unpack the handle before they wait for the dispatch."""
        routes, plan = self._routes, self.plan
        size, rows = _sizes(plan.topology)
        entries = [plan.send_index] * size
        entries[0], entries[-4] = plan.rank_prefix, plan.rank_prefix[:, plan.topology.rank]
        entries[_WORDS], entries[rows] = routes.sent, routes.sent.new_full((routes.num_rows,), -1)
        return iter(entries)

    def __getitem__(self, index: int | slice) -> Any:
        size, rank = len(self), self._routes.layout.topology.rank
        # No others are copied: the dispatch may have yet to write them, and routes are read there.
        if index in (0, -size):
            return self.plan.rank_prefix.clone()
        if index in (-4, size - 4):
            return self.plan.rank_prefix[:, rank].clone()
        return tuple(self)[index]


def routes_in(entries: Sequence[Any], topology: Topology) -> Routes:
    """Of a `Handle` that was unpacked."""
    (size, rows), layout = _sizes(topology), layout_for(topology, None)
    if len(entries) == size and all(isinstance(one, Tensor) for one in entries):
        words, num_rows = entries[_WORDS], length(entries[rows])
        num_tokens = length(entries[_SEND_INDEX])
        if (
            (words.dtype, words.dim()) == (torch.int32, 1)
            and entries[0].shape == (topology.num_ranks,) * 2
            and min(num_rows, num_tokens) >= 0
            and len(words) >= layout.ends[0].word(num_tokens)
        ):
            return Routes(layout, num_tokens, num_rows, num_rows, 0, dense(words))
    raise ArgumentError(
        f"handle must be what dispatch returned, or a tuple of its {size} tensors in their order."
    )


def _sizes(topology: Topology) -> tuple[int, int]:
    """A handle's length, and the entry that has N rows."""
    return (6, 3) if len(topology.nodes) == 1 else (10, 7)


class LowLatencyHandle:
    """The routes of a `low_latency_dispatch`, which returns it. It is valid where a `Handle` is."""

    __slots__ = ("__weakref__", "combine_buffer", "pending", "plan", "stream", "topology")

    def __init__(
        self,
        plan: ExpertPlan,
        topology: Topology,
        stream: StreamId | None,
        pending: PendingReceive | None,
    ) -> None:
        self.plan, self.topology, self.pending = plan, topology, pending
        self.stream = stream  # The one that owns the plan's memory.
        self.combine_buffer: Tensor | None = None

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Tensor | int:
        """DeepEP's five entries. Combine reads neither tensor, so editing them changes no route.

        They are each row's source token as int32 `[L, R * M]`, `first_row << 32 | count` by expert
        and source rank as int64 `[L, R]`, and the numbers M, H and E. A tuple of all five is a
        handle again.
        """
        part, shape = self.plan.part, self.plan.shape
        sizes = shape.max_tokens, shape.hidden, shape.experts_per_rank * shape.num_ranks
        _low_latency_handles[tokens := part("source_tokens")] = self
        return (tokens, part("ranges"), *sizes)[index]


def low_latency_handle_of(given: Any) -> Any:
    """The `LowLatencyHandle` whose entries are given. Anything else stays what it is."""
    is_unpacked = type(given) in (tuple, list) and len(given) == 5 and isinstance(given[0], Tensor)
    return _low_latency_handles.get(given[0], given) if is_unpacked else given
