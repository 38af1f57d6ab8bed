"""What the backends with kernels share, be their peers on one node or on several."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import (
    BARRIER,
    Call,
    Delivery,
    Dispatched,
    EPError,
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
from deep_ep_reference.tensors import Fields, allocate_fields, field_types

from . import _native
from .launcher import Launcher, addresses, describe
from .low_latency_calls import LowLatencyCalls
from .slots import Slots

GATHER_KERNELS = {
    torch.bfloat16: "gather_bfloat16",
    torch.float16: "gather_float16",
    torch.float32: "gather_float32",
}


Routes = tuple[Tensor, Tensor, Tensor]  # A plan's tensors.


class KernelBackend(ABC):
    """Only a call that syncs waits on the host."""

    name = "fast"

    def __init__(
        self,
        topology: Topology,
        launcher: Launcher[Any],
        low_latency: LowLatencyCalls,
        device: torch.device,
        max_blocks: int,
        has_bulk_copies: bool,
    ) -> None:
        self.topology, self.launcher, self.device = topology, launcher, device
        self.low_latency = low_latency
        self.dispatch_to_experts = low_latency.dispatch
        self.combine_from_experts = low_latency.combine
        self.set_masked, self.query_masked = low_latency.set_masked, low_latency.query_masked
        self.failure, self.drain, self.ledger = launcher.failure, launcher.drain, launcher.ledger
        self.forget_failure = launcher.forget_failure
        self._slots = Slots(self, max_blocks, has_bulk_copies)

    @abstractmethod
    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout: ...

    @abstractmethod
    def dispatch(
        self, call: Call, routing: Routing, payload: Payload, args: _native.PlanArgs | None = None
    ) -> Dispatched:
        """`args` has what only an `ElasticBuffer` asks of the plan."""

    @abstractmethod
    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload: ...

    @abstractmethod
    def gather(
        self,
        call: Call,
        plan: Plan,
        payload: Payload,
        biases: Sequence[Tensor],
        orders: Tensor | None = None,
    ) -> Payload:
        """With a `SlotPlan`'s `orders`, the sums follow those."""

    def dispatch_slots(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        return self._slots.dispatch(call, form, payload, style, tally)

    def scatter_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        return self._slots.scatter(call, routes, payload, style)

    def gather_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        return self._slots.gather(call, routes, payload, biases)

    @abstractmethod
    def recover(self, roll: RollCall, operation: str, timeout: float, resumes: bool) -> None:
        """Collective, and followed by `forget_failure`. Unless it `resumes`, it may be broken."""

    def memory(self) -> AbstractContextManager[None]:
        """Inside, new tensors lie where they spare a combine its copy, if there is such a place."""
        return nullcontext()

    def allocate_for_peers(self, num_rows: int, types: Fields) -> list[Tensor | None]:
        """Tensors that peers read in place, if there is such a place."""
        return allocate_fields(num_rows, types, self.device)

    def announce(self, call: Call, refusal: EPError | None) -> None:
        if call.syncs or refusal is not None or call.signature.operation != BARRIER:
            return self.launcher.announce(call, refusal, ends_call=True)
        args = _native.AnnounceArgs()
        args.call, args.ends_call = describe(call, self.launcher.tag), True
        self.launcher.launch("announce", args, 1, 32)

    def abandon(self, error: EPError) -> None:
        self.launcher.abandon(error)

    def _layout_args(self, topk_idx: Tensor, num_experts: int) -> tuple[_native.LayoutArgs, Layout]:
        num_ranks = self.topology.num_ranks
        per_rank, per_expert = (
            self._new(torch.int32, num_ranks),
            self._new(torch.int32, num_experts),
        )
        in_rank = self._new(torch.bool, len(topk_idx), num_ranks)
        args = _native.LayoutArgs()
        args.topk_idx, args.tokens_per_rank, args.slots_per_expert, args.is_token_in_rank = (
            addresses((topk_idx, per_rank, per_expert, in_rank))
        )
        args.num_tokens, args.topk = topk_idx.shape
        args.num_experts = num_experts
        return args, Layout(per_rank, None, per_expert, in_rank)

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _launch_plan(
        self, call: Call, routing: Routing, threads: int, args: _native.PlanArgs | None
    ) -> tuple[Routes, int]:
        num_tokens, num_ranks = routing.is_token_in_rank.shape
        routes = (
            self._new(torch.int32, num_tokens, num_ranks),
            self._new(torch.int32, num_ranks, num_ranks),
            self._new(torch.int64, 1),
        )
        args = args or _native.PlanArgs()
        args.send_index, args.rank_prefix, args.stamp = addresses(routes)
        args.is_token_in_rank, args.slots_per_expert, args.topk_idx = addresses(routing[:3])
        args.num_tokens, args.num_experts = num_tokens, call.signature.num_experts
        args.topk, args.fixed_rows = call.signature.topk, routing.fixed_rows
        args.index_bytes = 0 if routing.topk_idx is None else routing.topk_idx.element_size()
        if call.syncs:
            return routes, self.launcher.ask("plan", args, threads, call)
        args.call = describe(call, self.launcher.tag)
        self.launcher.launch("plan", args, 1, threads)
        return routes, 0

    def _move_args(
        self, call: Call, routes: Routes, payload: Payload, orders: Tensor | None = None
    ) -> tuple[_native.MoveArgs, Fields]:
        types = field_types(payload)
        args = _native.MoveArgs()
        args.call = describe(call, self.launcher.tag)
        args.send_index, args.rank_prefix, args.stamp = addresses(routes)
        args.field_bytes = [0 if kind is None else kind.num_bytes for kind in types]
        slots = payload.topk_weights if payload.topk_idx is None else payload.topk_idx
        args.num_tokens, args.topk = routes[0].shape[0], 0 if slots is None else slots.shape[1]
        if orders is not None:
            args.is_by_slot, args.orders, args.order_width = (
                True,
                orders.data_ptr(),
                orders.shape[2],
            )
        return args, types
