"""The backend interface, on the kernels in csrc/."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    Dispatched,
    EPError,
    Layout,
    Payload,
    Plan,
    RollCall,
    Routing,
    Topology,
)
from deep_ep_reference.tensors import Fields, RowType, allocate_fields, field_types

from . import _native
from .arena import Arena
from .geometry import Geometry, Grid
from .launcher import Launcher, describe
from .low_latency import LowLatency

_GATHER_KERNELS = {
    torch.bfloat16: "gather_bfloat16",
    torch.float16: "gather_float16",
    torch.float32: "gather_float32",
}


_Routes = tuple[Tensor, Tensor, Tensor]  # A plan's tensors.


class _Scatter(NamedTuple):
    """A launch that lacks only its results."""

    args: _native.MoveArgs
    grid: Grid
    types: Fields
    uses_arena: bool


def first_epoch(series: int) -> int:
    """Epochs stamp plans, so each start has its own."""
    return series << 40


class CudaBackend:
    """Implements `Transport` for one node. Only a call that syncs waits on the host."""

    name = "fast"

    def __init__(
        self, topology: Topology, launcher: Launcher, arena: Arena, geometry: Geometry, pulls: bool
    ) -> None:
        self.launcher, self.arena, self.device = launcher, arena, arena.device
        self._topology, self._geometry, self._pulls = topology, geometry, pulls
        self._last_num_rows = self._epoch = 0
        low_latency = self.low_latency = LowLatency(launcher, topology, geometry, self.device)
        self.dispatch_to_experts, self.combine_from_experts = (
            low_latency.dispatch,
            low_latency.combine,
        )
        self.set_masked, self.query_masked = low_latency.set_masked, low_latency.query_masked
        self.failure, self.drain, self.ledger = launcher.failure, launcher.drain, launcher.ledger
        self.forget_failure = launcher.forget_failure

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        num_ranks = self._topology.num_ranks
        per_rank, per_expert = (
            self._new(torch.int32, num_ranks),
            self._new(torch.int32, num_experts),
        )
        in_rank = self._new(torch.bool, len(topk_idx), num_ranks)
        args = _native.LayoutArgs()
        args.topk_idx, args.tokens_per_rank, args.slots_per_expert, args.is_token_in_rank = (
            _addresses((topk_idx, per_rank, per_expert, in_rank))
        )
        args.num_tokens, args.topk = topk_idx.shape
        args.num_experts = num_experts
        kernel = "layout_int64" if topk_idx.dtype == torch.int64 else "layout_int32"
        self.launcher.launch(kernel, args, 1, _native.COUNTING_THREADS)
        return Layout(per_rank, None, per_expert, in_rank)

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        routes, question = self._launch_plan(call, routing)
        move = self._prepare_scatter(call, routes, payload)
        if routing.fixed_rows:
            received = self._launch_scatter(move, routing.fixed_rows)
            return Dispatched(Plan(self._topology, routing.fixed_rows, *routes), [], received)

        # The GPU idles from the answer to the next launch, so little happens between the two.
        guess = self._last_num_rows * 17 // 16
        spare = self.arena.try_cached(guess, move.types) if guess else None
        self.launcher.await_answer(question, call.timeout)
        num_rows = self._last_num_rows = self.launcher.report.arriving_rows(self._topology.rank)
        if not guess * 7 // 8 <= num_rows <= guess:
            spare = None
        received = self._launch_scatter(move, num_rows, spare)
        for tensor in spare or ():
            if tensor is not None:
                tensor.resize_(num_rows, *tensor.shape[1:])
        counts = self.launcher.report.expert_counts(move.args.experts_per_rank)
        return Dispatched(Plan(self._topology, num_rows, *routes), counts, received)

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        return self._launch_scatter(
            self._prepare_scatter(call, plan.tensors, payload), plan.num_rows
        )

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        args, types = self._move_args(call, plan.tensors, payload)
        results = allocate_fields(args.num_tokens, types, self.device)
        if self._pulls:
            payload = self._with_weights_beside_rows(payload)
        args.tokens, args.rows, args.num_rows = (
            _addresses(results),
            _addresses(payload),
            plan.num_rows,
        )
        args.biases = _addresses((*biases, None, None)[:2])
        if self._pulls:
            self.launcher.endpoint.locate_rows(args)
        grid = self._geometry.gather(args, call)
        self.launcher.launch(_GATHER_KERNELS[payload.rows.dtype], args, *grid)
        return Payload.of(results)

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self.launcher.announce(call, refusal, ends_call=True)

    def abandon(self, error: EPError) -> None:
        self.launcher.abandon(error)

    def reset(self, series: int, timeout: float) -> None:
        self._epoch = first_epoch(series)
        self.launcher.reset(self._epoch, self.low_latency.start_afresh(series), timeout)

    def recover(self, roll: RollCall, operation: str, timeout: float) -> None:
        """Collective. The failure stands until `forget_failure`."""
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

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _launch_plan(self, call: Call, routing: Routing) -> tuple[_Routes, int]:
        num_tokens, num_ranks = routing.is_token_in_rank.shape
        routes = (
            self._new(torch.int32, num_tokens, num_ranks),
            self._new(torch.int32, num_ranks, num_ranks),
            self._new(torch.int64, 1),
        )
        args = _native.PlanArgs()
        args.send_index, args.rank_prefix, args.stamp = _addresses(routes)
        args.is_token_in_rank, args.slots_per_expert, args.topk_idx = _addresses(routing[:3])
        args.num_tokens, args.num_experts = num_tokens, call.signature.num_experts
        args.topk, args.fixed_rows = call.signature.topk, routing.fixed_rows
        args.index_bytes = 0 if routing.topk_idx is None else routing.topk_idx.element_size()
        if call.syncs:
            return routes, self.launcher.ask("plan", args, _native.COUNTING_THREADS, call)
        args.call = describe(call, self.launcher.tag)
        self.launcher.launch("plan", args, 1, _native.COUNTING_THREADS)
        return routes, 0

    def _move_args(
        self, call: Call, routes: _Routes, payload: Payload
    ) -> tuple[_native.MoveArgs, Fields]:
        types = field_types(payload)
        args = _native.MoveArgs()
        args.call = describe(call, self.launcher.tag)
        args.send_index, args.rank_prefix, args.stamp = _addresses(routes)
        args.field_bytes = [0 if kind is None else kind.num_bytes for kind in types]
        args.num_tokens, args.topk = routes[0].shape[0], call.signature.topk
        return args, types

    def _prepare_scatter(self, call: Call, routes: _Routes, payload: Payload) -> _Scatter:
        args, types = self._move_args(call, routes, payload)
        args.tokens = _addresses(payload)
        args.experts_per_rank = call.signature.num_experts // self._topology.num_ranks
        return _Scatter(args, self._geometry.scatter(args, call), types, _may_use_arena())

    def _launch_scatter(
        self, scatter: _Scatter, num_rows: int, results: list[Tensor | None] | None = None
    ) -> Payload:
        args, grid, types, uses_arena = scatter
        if results is None and uses_arena:
            results = self.arena.try_allocate(num_rows, types)
        results = results or allocate_fields(num_rows, types, self.device)
        args.rows, args.num_rows = _addresses(results), num_rows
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


def _addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
