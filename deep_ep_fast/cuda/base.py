"""What the backends with kernels share, be their peers on one node or on several."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import Call, EPError, Layout, Payload, RollCall, Routing, Topology
from deep_ep_reference.tensors import Fields, field_types

from . import _native
from .launcher import Launcher, describe
from .low_latency_calls import LowLatencyCalls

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
    ) -> None:
        self._topology, self.launcher, self.device = topology, launcher, device
        self.low_latency = low_latency
        self.dispatch_to_experts = low_latency.dispatch
        self.combine_from_experts = low_latency.combine
        self.set_masked, self.query_masked = low_latency.set_masked, low_latency.query_masked
        self.failure, self.drain, self.ledger = launcher.failure, launcher.drain, launcher.ledger
        self.forget_failure = launcher.forget_failure

    @abstractmethod
    def recover(self, roll: RollCall, operation: str, timeout: float, resumes: bool) -> None:
        """Collective, and followed by `forget_failure`. Unless it `resumes`, it may be broken."""

    def memory(self) -> AbstractContextManager[None]:
        """Inside, new tensors lie where they spare a combine its copy, if there is such a place."""
        return nullcontext()

    def announce(self, call: Call, refusal: EPError | None) -> None:
        self.launcher.announce(call, refusal, ends_call=True)

    def abandon(self, error: EPError) -> None:
        self.launcher.abandon(error)

    def _layout_args(self, topk_idx: Tensor, num_experts: int) -> tuple[_native.LayoutArgs, Layout]:
        num_ranks = self._topology.num_ranks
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

    def _launch_plan(self, call: Call, routing: Routing, threads: int) -> tuple[Routes, int]:
        num_tokens, num_ranks = routing.is_token_in_rank.shape
        routes = (
            self._new(torch.int32, num_tokens, num_ranks),
            self._new(torch.int32, num_ranks, num_ranks),
            self._new(torch.int64, 1),
        )
        args = _native.PlanArgs()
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
        self, call: Call, routes: Routes, payload: Payload
    ) -> tuple[_native.MoveArgs, Fields]:
        types = field_types(payload)
        args = _native.MoveArgs()
        args.call = describe(call, self.launcher.tag)
        args.send_index, args.rank_prefix, args.stamp = addresses(routes)
        args.field_bytes = [0 if kind is None else kind.num_bytes for kind in types]
        args.num_tokens, args.topk = routes[0].shape[0], call.signature.topk
        return args, types


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
