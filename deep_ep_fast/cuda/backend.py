"""The backend interface within a node, on the kernels in csrc/."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    Delivery,
    Dispatched,
    Layout,
    Payload,
    Plan,
    RollCall,
    Routing,
    RowStyle,
    SlotForm,
    SlotPlan,
    Topology,
)
from deep_ep_reference.tensors import Fields, RowType, allocate_fields

from . import _native
from .arena import Arena
from .base import GATHER_KERNELS, KernelBackend, Routes
from .geometry import Geometry, Grid
from .launcher import Launcher, addresses
from .low_latency import LowLatency
from .slot_decode import SlotDecode


class _Scatter(NamedTuple):
    """A launch that lacks only its results."""

    args: _native.MoveArgs
    grid: Grid
    types: Fields
    uses_arena: bool


def first_epoch(series: int) -> int:
    """Epochs stamp plans, so each start has its own."""
    return series << 40


class CudaBackend(KernelBackend):
    """Implements `Transport` for the ranks of one node."""

    low_latency: LowLatency

    def __init__(
        self,
        topology: Topology,
        launcher: Launcher[_native.Endpoint],
        arena: Arena,
        geometry: Geometry,
        pulls: bool,
    ) -> None:
        low_latency = LowLatency(launcher, topology, geometry, arena.device)
        super().__init__(
            topology,
            launcher,
            low_latency,
            arena.device,
            geometry.max_blocks,
            geometry.shared_bytes > 0,
        )
        self.arena, self._geometry, self._pulls = arena, geometry, pulls
        self._last_num_rows = self._epoch = 0
        self._decode = SlotDecode(launcher, low_latency.inboxes, topology, geometry, arena.device)

    def memory(self) -> AbstractContextManager[None]:
        return self.arena.scope()

    def allocate_for_peers(self, num_rows: int, types: Fields) -> list[Tensor | None]:
        tensors = self.arena.try_allocate(num_rows, types) if _may_use_arena() else None
        return tensors or super().allocate_for_peers(num_rows, types)

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        args, layout = self._layout_args(topk_idx, num_experts)
        kernel = "layout_int64" if topk_idx.dtype == torch.int64 else "layout_int32"
        self.launcher.launch(kernel, args, 1, _native.COUNTING_THREADS)
        return layout

    def dispatch(
        self, call: Call, routing: Routing, payload: Payload, args: _native.PlanArgs | None = None
    ) -> Dispatched:
        routes, question = self._launch_plan(call, routing, _native.COUNTING_THREADS, args)
        move = self._prepare_scatter(call, routes, payload)
        if routing.fixed_rows:
            received = self._launch_scatter(move, routing.fixed_rows)
            return Dispatched(Plan(self.topology, routing.fixed_rows, *routes), [], received)

        # The GPU idles from the answer to the next launch, so little happens between the two.
        guess = self._last_num_rows * 17 // 16
        spare = self.arena.try_cached(guess, move.types) if guess else None
        self.launcher.await_answer(question, call.timeout)
        num_rows = self._last_num_rows = self.launcher.report.arriving_rows(self.topology.rank)
        if not guess * 7 // 8 <= num_rows <= guess:
            spare = None
        received = self._launch_scatter(move, num_rows, spare)
        for tensor in spare or ():
            if tensor is not None:
                tensor.resize_(num_rows, *tensor.shape[1:])
        counts = self.launcher.report.expert_counts(move.args.experts_per_rank)
        return Dispatched(Plan(self.topology, num_rows, *routes), counts, received)

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        return self._launch_scatter(
            self._prepare_scatter(call, plan.tensors, payload), plan.num_rows
        )

    def gather(
        self,
        call: Call,
        plan: Plan,
        payload: Payload,
        biases: Sequence[Tensor],
        orders: Tensor | None = None,
    ) -> Payload:
        args, types = self._move_args(call, plan.tensors, payload, orders)
        results = allocate_fields(args.num_tokens, types, self.device)
        if self._pulls:
            payload = self._with_weights_beside_rows(payload)
        args.tokens, args.rows, args.num_rows = (
            addresses(results),
            addresses(payload),
            plan.num_rows,
        )
        args.biases = addresses((*biases, None, None)[:2])
        if self._pulls:
            self.launcher.endpoint.locate_rows(args)
        grid = self._geometry.gather(args, call)
        self.launcher.launch(GATHER_KERNELS[payload.rows.dtype], args, *grid)
        return Payload.of(results)

    def dispatch_slots(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        way = self._decode if self._decode.serves(call) else self._slots
        return way.dispatch(call, form, payload, style, tally)

    def gather_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        way = self._decode if self._decode.serves(call) else self._slots
        return way.gather(call, routes, payload, biases)

    def reset(self, series: int, timeout: float) -> None:
        self._decode.forget_calls()
        self._epoch = first_epoch(series)
        inbox_epoch = self.low_latency.start_afresh(series)
        self.launcher.reset(
            partial(self.launcher.endpoint.reset, self._epoch, inbox_epoch), timeout
        )

    def recover(self, roll: RollCall, operation: str, timeout: float, resumes: bool) -> None:
        inboxes = self.low_latency.inboxes
        self.drain(timeout)
        # A peer's last kernel may have to run into its own timeout first.
        names = roll.gather(operation, inboxes.whole(), 2 * timeout)
        inboxes.keep_only(set.intersection(*map(set, names)))
        self.reset(roll.series, timeout)
        roll.gather(operation, "reset", timeout)

    def restart(self) -> None:
        self._epoch = (self._epoch + (1 << _native.GENERATION_BIT)) % (1 << 64)
        self.low_latency.restart(self._epoch)
        self.launcher.forget_failure()

    def release(self) -> None:
        self.launcher.release()
        self.arena.release()

    def _prepare_scatter(self, call: Call, routes: Routes, payload: Payload) -> _Scatter:
        args, types = self._move_args(call, routes, payload)
        args.tokens = addresses(payload)
        args.experts_per_rank = call.signature.num_experts // self.topology.num_ranks
        return _Scatter(args, self._geometry.scatter(args, call), types, _may_use_arena())

    def _launch_scatter(
        self, scatter: _Scatter, num_rows: int, results: list[Tensor | None] | None = None
    ) -> Payload:
        args, grid, types, uses_arena = scatter
        if results is None and uses_arena:
            results = self.arena.try_allocate(num_rows, types)
        results = results or allocate_fields(num_rows, types, self.device)
        args.rows, args.num_rows = addresses(results), num_rows
        self.launcher.endpoint.locate_rows(args)
        self.launcher.launch("scatter", args, *grid)
        return Payload.of(results)

    def _with_weights_beside_rows(self, payload: Payload) -> Payload:
        """Peers pull only if they reach both. The weights are small, so copy them to the arena."""
        weights = payload.topk_weights
        if weights is None or self._is_reachable(weights) or not self._is_reachable(payload.rows):
            return payload
        if not _may_use_arena():
            return payload
        (copy,) = self.arena.try_allocate(len(weights), [RowType.of(weights)]) or [None]
        return payload if copy is None else payload._replace(topk_weights=copy.copy_(weights))

    def _is_reachable(self, tensor: Tensor) -> bool:
        return self.launcher.endpoint.is_reachable(tensor.data_ptr(), tensor.nbytes)


def _may_use_arena() -> bool:
    """A graph's tensors must come from its own pool, which keeps them for its replays."""
    return not torch.cuda.is_current_stream_capturing()
