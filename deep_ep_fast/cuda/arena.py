"""Ordinary tensors in memory that peers have mapped, through `torch.cuda.MemPool`."""

import ctypes
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from . import _native, torch_calls
from ._native import OnMiss
from .torch_calls import RowShape, StreamId

logger = logging.getLogger("deep_ep_fast")

_LARGE_BYTES = 1 << 20  # Torch keeps smaller tensors apart, in pages of their own.
_BYTES: list[RowShape | None] = [((), (1,), torch.uint8)]
_PAGE_BYTES, _SMALL_TENSORS = 2 << 20, 8
_FIRST_PAUSE = 16  # Blocks of `scope`.

PoolId = tuple[int, int]


class _Route(NamedTuple):
    """Where a thread's new tensors come from."""

    device: int
    pool: PoolId
    memory: _native.Arena
    on_miss: OnMiss

    def begin(self) -> None:
        torch_calls.begin_pool(self.device, self.pool)
        _native.serve_this_thread(self.memory, self.on_miss)

    def end(self) -> None:
        _native.serve_this_thread(None, OnMiss.REFUSE)
        torch_calls.end_pool(self.device, self.pool)
        torch_calls.release_pool(self.device, self.pool)


class _ThisThread(threading.local):
    # That of the innermost `scope`. Torch lets a pool be entered only once, and its versions differ
    # in which of two nested pools wins. So whoever enters another suspends this one.
    route: _Route | None = None


_thread = _ThisThread()


class Arena:
    """Results and callers' tensors come from separate pools.

    After a timeout a late peer may still write where a result was. That memory can only have gone
    to another result, and a failed buffer has no valid ones until all ranks have recovered.

    Torch reuses a block only on the stream that it was allocated on. So that all streams share the
    arena, results belong to a stream that runs nothing, and a `ResultKeeper` delays their reuse.

    A graph's replays write where its results were, so it takes the results' pool for itself, with
    the memory that the warm-up has left there.
    """

    def __init__(
        self, index: int, max_bytes: int, kind: _native.HandleKind, is_fixed: bool = False
    ) -> None:
        """One that `is_fixed` takes all of `max_bytes` when it first grows."""
        self._index, self.max_bytes, self._is_fixed = index, max_bytes, is_fixed
        self.memory = _native.Arena(index, max_bytes, kind)
        self._results_pool: PoolId | None = None
        self._graph_pools: dict[int, tuple[_native.Graph, PoolId]] = {}
        self.before_graph_allocates: Callable[[StreamId | None], None] = lambda _: None
        self._idle_caller_pools: list[PoolId] = []
        self._slab_bytes = self._checked_bytes = self._blocks_to_skip = self._pause = 0
        self._is_usable = max_bytes > 0 and self._pools_work()

    def allocate(
        self, num_rows: int, shapes: Sequence[RowShape | None], num_expanded: int = 0
    ) -> list[Any] | None:
        """A tensor for each shape, all in the arena, or None if there is no room.

        If there is room for it too, one more follows: `num_expanded` rows of the first shape.
        """
        if not self._is_usable:
            return None
        if (tensors := self._allocate(num_rows, shapes, OnMiss.REFUSE, num_expanded)) is not None:
            return tensors
        # Torch takes back what other streams have finished with only outside a pool.
        torch_calls.empty((1,), (1,), torch.uint8)
        tensors = self._allocate_or_grow(num_rows, shapes)
        if tensors is not None and num_expanded:
            tensors += self._allocate_or_grow(num_expanded, shapes[:1]) or ()
        return tensors

    def allocate_for_graph(
        self, num_rows: int, shapes: Sequence[RowShape | None], num_expanded: int = 0
    ) -> list[Any] | None:
        """As `allocate`, during a capture. Peers could not map new memory before a replay."""
        graph = _native.Graph(torch_calls.current_raw_stream(self._index))
        if graph.id not in self._graph_pools and self._results_pool is not None:
            self._graph_pools[graph.id] = graph, self._results_pool
            self._results_pool, self._slab_bytes = None, 0
            self.before_graph_allocates(None)
        if graph.id not in self._graph_pools:
            return None
        self.before_graph_allocates(torch_calls.current_stream(self._index))
        allocate = partial(self._allocate, num_rows, shapes, pool=self._graph_pools[graph.id][1])
        return allocate(OnMiss.REFUSE, num_expanded) or allocate(OnMiss.REFUSE)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """New tensors of this thread lie in the arena, as far as there is room."""
        if self._blocks_to_skip > 0 or not self._is_usable:
            self._blocks_to_skip -= self._is_usable
            yield
            return
        outer, memory, idle_pools = _thread.route, self.memory, self._idle_caller_pools
        if outer is None:
            self._make_way()
        pool = idle_pools.pop() if idle_pools else _new_pool(self._index)
        route = _Route(self._index, pool, memory, OnMiss.CLAIM_OR_SPILL)
        _switch(outer, route)
        try:
            yield
        finally:
            _switch(route, outer)
            has_spilled = memory.take_spill()
            if has_spilled:
                # A pool would cache what did not fit for ever, beyond the cap. Each try costs an
                # allocation and `empty_cache`, so tensors stay ordinary for ever longer pauses.
                self._blocks_to_skip = self._pause = max(_FIRST_PAUSE, 4 * self._pause)
                self._checked_bytes = -1
            if has_spilled or idle_pools is not self._idle_caller_pools:
                torch_calls.release_pool(self._index, pool)
            else:
                idle_pools.append(pool)

    def give_up_pools(self) -> None:
        """Torch then frees their memory like its own: on `empty_cache()`, or when it runs short."""
        pools, self._idle_caller_pools = [self._results_pool, *self._idle_caller_pools], []
        self._give_up_dead_graphs_pools()
        self._results_pool = None
        self._slab_bytes = self._checked_bytes = self._blocks_to_skip = self._pause = 0
        for pool in filter(None, pools):
            torch_calls.release_pool(self._index, pool)

    def release(self) -> None:
        self._idle_caller_pools += [pool for _, pool in self._graph_pools.values()]
        self._graph_pools.clear()
        self.give_up_pools()
        self._is_usable, self.memory = False, _native.Arena(self._index, 0)

    def _allocate(
        self,
        num_rows: int,
        shapes: Sequence[RowShape | None],
        on_miss: OnMiss,
        num_expanded: int = 0,
        pool: PoolId | None = None,
    ) -> list[Any] | None:
        index, outer = self._index, _thread.route
        if (pool := pool or self._results_pool) is None:
            self._give_up_dead_graphs_pools()
            pool = self._results_pool = _new_pool(index)
        stream = torch_calls.current_stream(index)
        if outer is not None:
            outer.end()
        # As a `_Route` does it, but this is on the path of each call.
        torch_calls.begin_pool(index, pool)
        try:
            torch_calls.set_stream(*_idle_stream(index))
            if on_miss is not OnMiss.REFUSE:
                _native.serve_this_thread(self.memory, on_miss)
            tensors = torch_calls.allocate(torch_calls.empty, num_rows, shapes)
            if num_expanded and (shape := shapes[0]):
                tensors.append(torch_calls.empty((num_expanded, *shape[0]), shape[1], shape[2]))
            return tensors
        except RuntimeError:  # Our allocator's refusal.
            return None
        finally:
            if on_miss is not OnMiss.REFUSE:
                _native.serve_this_thread(None, OnMiss.REFUSE)
            torch_calls.end_pool(index, pool)
            torch_calls.release_pool(index, pool)
            torch_calls.set_stream(*stream)
            if outer is not None:
                outer.begin()

    def _give_up_dead_graphs_pools(self) -> None:
        """They cannot serve other results, since the streams that read a replay's are unknown."""
        for key in [key for key, (graph, _) in self._graph_pools.items() if not graph.is_alive()]:
            torch_calls.release_pool(self._index, self._graph_pools.pop(key)[1])

    def _allocate_or_grow(
        self, num_rows: int, shapes: Sequence[RowShape | None]
    ) -> list[Any] | None:
        if self._is_fixed and self._untaken_bytes() > 0:
            # Small tensors first, since torch keeps them in pages of their own.
            self._allocate(_LARGE_BYTES, _BYTES * _SMALL_TENSORS, OnMiss.CLAIM_OR_REFUSE)
            if (rest := self._untaken_bytes()) > 0:  # Torch rounds it up to whole pages.
                self._allocate(rest - _PAGE_BYTES // 2, _BYTES, OnMiss.CLAIM_OR_REFUSE)
        if self.memory.room > 0:
            for shape in filter(None, shapes):
                self._make_room(num_rows, shape)
        return self._allocate(num_rows, shapes, OnMiss.CLAIM_OR_REFUSE)

    def _untaken_bytes(self) -> int:
        return (self.max_bytes - self.memory.bytes) // _PAGE_BYTES * _PAGE_BYTES

    def _make_room(self, num_rows: int, shape: RowShape) -> None:
        """Let torch cache a slab with room to spare, which it then splits and joins again.

        It never joins separate claims, so exact ones would pile up while batches grow.
        """
        needed = num_rows * math.prod(shape[0]) * shape[2].itemsize
        if needed <= _LARGE_BYTES or self._allocate(num_rows, [shape], OnMiss.REFUSE):
            return
        slab = max(needed + needed // 4, self._slab_bytes // 2)
        if self._allocate(slab, _BYTES, OnMiss.CLAIM_OR_REFUSE):
            self._slab_bytes += slab

    def _make_way(self) -> None:
        """Inside a pool, torch does not empty its cache when the GPU is full. So do that before.

        Only when the caller's tensors are likely to need new memory, since asking takes time.
        """
        checked, self._checked_bytes = self._checked_bytes, self._slab_bytes + 1
        if checked != self._checked_bytes and (
            checked < 0 or torch.cuda.mem_get_info(self._index)[0] < self.max_bytes
        ):
            torch.cuda.empty_cache()

    def _pools_work(self) -> bool:
        """Some settings of torch's allocator rule pools out, or make it pass ours by."""
        try:
            self._allocate(1, _BYTES, OnMiss.CLAIM_OR_REFUSE)
            problem = "" if self.memory.bytes > 0 else "torch does not use the pool's allocator"
        except RuntimeError as error:
            problem = str(error)
        if problem:
            logger.warning("There is no arena, so rows take the slower staged path: %s", problem)
        return not problem


def _switch(old: _Route | None, new: _Route | None) -> None:
    if old is not None:
        old.end()
    if new is not None:
        new.begin()
    _thread.route = new


@cache
def _idle_stream(index: int) -> StreamId:
    """Not one of torch's, which it hands to others too. `record_stream` would ignore those."""
    return torch_calls.id_of(torch.cuda.ExternalStream(_native.new_stream(index), index))


@cache
def _allocator() -> Any:
    functions = "deep_ep_fast_allocate", "deep_ep_fast_free"
    return _immortal(torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, *functions))


def _new_pool(index: int) -> PoolId:
    with torch.cuda.device(index):
        pool: PoolId = _immortal(torch.cuda.MemPool(_allocator().allocator())).id
        return pool


def _immortal(thing: object) -> Any:
    """A pool's destructor waits for the GPU, and aborts the process during a graph capture."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
