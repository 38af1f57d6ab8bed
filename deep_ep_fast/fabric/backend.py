"""The backend interface between nodes."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    CapacityError,
    Dispatched,
    Layout,
    Payload,
    Plan,
    RollCall,
    Routing,
    Signature,
)
from deep_ep_reference.tensors import allocate_fields

from ..cuda import _native
from ..cuda.base import GATHER_KERNELS, KernelBackend
from ..cuda.geometry import warp_buffer_bytes
from ..cuda.launcher import Launcher, addresses
from .geometry import Chunks, Geometry, warps_per_block
from .low_latency import FabricLowLatency
from .network import Network

_THREADS = _native.FABRIC_THREADS


class FabricBackend(KernelBackend):
    """Implements `Transport`. All rows pass through the staging, so results are plain tensors."""

    low_latency: FabricLowLatency

    def __init__(
        self,
        launcher: Launcher[_native.FabricEndpoint],
        network: Network,
        geometry: Geometry,
        device: torch.device,
        max_blocks: int,
        shared_bytes: int,
    ) -> None:
        low_latency = FabricLowLatency(launcher, network, geometry, device, max_blocks)
        super().__init__(
            geometry.topology, launcher, low_latency, device, max_blocks, shared_bytes > 0
        )
        self.network, self._geometry, self._max_blocks = network, geometry, max_blocks
        self._shared_bytes = shared_bytes
        self._chunks: dict[tuple[object, ...], Chunks] = {}

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        args, per_node = (
            _native.FabricLayoutArgs(),
            self._new(torch.int32, len(self.topology.nodes)),
        )
        args.layout, layout = self._layout_args(topk_idx, num_experts)
        args.tokens_per_node, args.index_bytes = per_node.data_ptr(), topk_idx.element_size()
        self.launcher.launch("layout", args, 1, _THREADS)
        return layout._replace(tokens_per_node=per_node)

    def dispatch(
        self, call: Call, routing: Routing, payload: Payload, args: _native.PlanArgs | None = None
    ) -> Dispatched:
        routes, question = self._launch_plan(call, routing, _THREADS, args)
        num_rows, counts = routing.fixed_rows, []
        if not num_rows:
            self.launcher.await_answer(question, call.timeout)
            report = self.launcher.report
            num_rows = report.arriving_rows(self.topology.rank)
            counts = report.expert_counts(call.signature.num_experts // self.topology.num_ranks)
        plan = Plan(self.topology, num_rows, *routes)
        return Dispatched(plan, counts, self.scatter(call, plan, payload))

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        args, types = self._move_args(call, plan.tensors, payload)
        results = allocate_fields(plan.num_rows, types, self.device)
        args.tokens, args.rows = addresses(payload), addresses(results)
        args.experts_per_rank = call.signature.num_experts // self.topology.num_ranks
        self._move("scatter", call, plan, args)
        return Payload.of(results)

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
        args.tokens, args.rows, args.biases = map(addresses, (results, payload, biases))
        self._move(GATHER_KERNELS[payload.rows.dtype], call, plan, args)
        return Payload.of(results)

    def reset(self, roll: RollCall, generation: int, timeout: float) -> None:
        self.network.start_afresh(roll)
        salt = roll.series << 36  # Stamps must differ from those of earlier sessions.
        self.launcher.reset(partial(self.launcher.endpoint.reset, generation, salt), timeout)

    def recover(self, roll: RollCall, operation: str, timeout: float, resumes: bool) -> None:
        self.drain(timeout)
        ours = self.launcher.endpoint.generation, self.low_latency.num_inboxes
        # A peer's last kernel may have to run into its own timeout first.
        generations, inboxes = zip(*roll.gather(operation, ours, 2 * timeout), strict=True)
        self.low_latency.keep_inboxes(min(inboxes))
        self.reset(roll, max(generations) + 1, timeout)
        roll.gather(operation, "reset", timeout)
        if resumes:
            # Old flags may land after a reset. A greeting is fenced behind them all.
            self.forget_failure()
            self.announce(Call(Signature("start-up", self.name), timeout, syncs=True), None)
            roll.gather(operation, "greeted", timeout)
            self.reset(roll, max(generations) + 2, timeout)
            roll.gather(operation, "reset", timeout)

    def restart(self) -> None:
        if self.launcher.endpoint.generation + 1 == _native.MAX_GENERATIONS:
            raise CapacityError(
                f"the masks have been cleaned {_native.MAX_GENERATIONS - 1} times. Call "
                "recover() on all ranks instead, which starts that count again."
            )
        self.low_latency.restart()
        self.launcher.forget_failure()

    def release(self) -> None:
        self.launcher.release()
        self.network.release(self.launcher.endpoint.has_ended)

    def _move(self, kernel: str, call: Call, plan: Plan, args: _native.MoveArgs) -> None:
        field_bytes, is_gather = args.field_bytes, kernel != "scatter"
        blocks = min(call.num_sms, self._max_blocks)
        warps = warps_per_block(blocks, is_gather)
        args.num_rows = plan.num_rows
        args.buffer_bytes = warp_buffer_bytes(self._shared_bytes, warps)
        key = (*field_bytes, is_gather)
        if key not in self._chunks:
            self._chunks[key] = self._geometry.chunks(field_bytes, is_gather)
        whole = _native.FabricMoveArgs(args, self._chunks[key], is_gather)
        self.launcher.launch("open_move", whole, 1, _THREADS)
        self.launcher.launch(kernel, whole, blocks, 32 * warps, warps * args.buffer_bytes)
        self.launcher.launch("close_move", whole, blocks, _THREADS)
