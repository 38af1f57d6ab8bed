"""The `lb_` calls of `EPBuffer`. See docs/balancing.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError
from deep_ep_reference.interface import CALLED_BY
from deep_ep_reference.validation import BAD_MAPPING

from ..cuda import reports
from ..interface import DISPATCH
from ..policy import LABELS, named
from .arguments import MAX_EXPERTS, TensorChecks, check_writable, dense, whole_number, within_limit
from .base import PreviousEvent
from .compiling import outside_compiled_code
from .elastic_core import V2Buffer
from .events import EventOverlap
from .lending import move_experts
from .operation import Operation

_PREFETCH, _REDUCE = "EPBuffer.lb_prefetch_weights", "EPBuffer.lb_reduce_grads"
for _label in LABELS:
    for _caller in (_PREFETCH, _REDUCE):
        reports.learn_name(_label + CALLED_BY + _caller)


@outside_compiled_code
class SpareSlots(V2Buffer):
    """Each rank has L experts and B spare slots, and its node has n ranks."""

    def lb_get_theoretical_num_sms(self) -> int:
        """The SMs of an `lb_` call without `num_sms`: those of a dispatch."""
        return self.get_theoretical_num_sms(0, 0)

    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Sequence[Tensor] | Tensor,
        expert_weights: Sequence[Tensor] | Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: PreviousEvent = None,
    ) -> EventOverlap:
        """Copies experts into spare slots of their node, byte for byte. All ranks must call it.

        Args:
            redundant_expert_weights: This rank's B slots, `[B, ...]` of any type, or a list of
                such tensors. Unused slots are left alone.
            expert_weights: Its L experts, `[L, ...]` with as many bytes each, or a list as long.
            redundancy_mapping: int32 `[ranks of the node, B]`, equal on all of them: the expert in
                each slot, counted within the node, or -1.
            num_sms: The most SMs to use. 0 means `lb_get_theoretical_num_sms()`.
            previous_event: The call waits for this event, and not for the current stream.

        Returns:
            An `EventOverlap`. The slots are valid after its wait. The host never waits.

        Raises:
            EPError: As a `dispatch` without a host sync.
        """
        slots, experts = _as_list(redundant_expert_weights), _as_list(expert_weights)
        names = "redundant_expert_weights", "expert_weights"
        for index in range(max(len(slots), 1)):
            with Operation(self, DISPATCH, named=named(self._policy, _PREFETCH)) as operation:
                if not 0 < len(slots) == len(experts):
                    raise ArgumentError(
                        f"{' and '.join(names)} must have as many tensors, and at least one, not "
                        f"{len(slots)} and {len(experts)}."
                    )
                operation.start(slots[0], True, False, previous_event)
                given = slots[index], experts[index], redundancy_mapping
                self._move(operation, names, *given, False, num_sms)
        return operation.event

    def lb_reduce_grads(
        self,
        redundant_expert_grads: Tensor,
        expert_grads: Tensor,
        redundancy_mapping: Tensor,
        num_sms: int = 0,
        previous_event: PreviousEvent = None,
    ) -> EventOverlap:
        """Adds the slots' gradients to their experts', by rank and slot. All ranks must call it.

        Args:
            redundant_expert_grads: float32 `[B, ...]`: this rank's slots. They are not cleared.
            expert_grads: float32 `[L, ...]`, with as many values each. It is added to.
            redundancy_mapping, num_sms, previous_event: As for `lb_prefetch_weights`.

        Returns:
            An `EventOverlap`. The sums are valid after its wait. The host never waits.

        Raises:
            EPError: As a `dispatch` without a host sync.
        """
        with Operation(self, DISPATCH, named=named(self._policy, _REDUCE)) as operation:
            operation.start(redundant_expert_grads, True, False, previous_event)
            given = redundant_expert_grads, expert_grads, redundancy_mapping
            self._move(operation, ("redundant_expert_grads", "expert_grads"), *given, True, num_sms)
        return operation.event

    def _move(
        self,
        operation: Operation,
        names: tuple[str, str],
        slots: Tensor,
        experts: Tensor,
        mapping: Tensor,
        adds: bool,
        num_sms: int,
    ) -> None:
        checks, node_size = TensorChecks(operation.device), self.num_nvlink_ranks
        _check_experts(checks, names, slots, experts, adds)
        checks.tensor("redundancy_mapping", mapping, (node_size, len(slots)), [torch.int32])
        within_limit("the number of a node's spare slots", mapping.numel(), MAX_EXPERTS)
        within_limit("the number of experts", len(experts) * self.num_ranks, MAX_EXPERTS)
        sms = whole_number("num_sms", num_sms or 0, 0) or self.lb_get_theoretical_num_sms()
        read, written = (slots, experts) if adds else (experts, slots)
        check_writable(names[adds], written)

        source, target = dense(read.detach()), dense(whole := written.detach())
        flat = (one.view(len(one), -1) for one in (source, target))
        sent, filled = (one if adds else one.view(torch.uint8) for one in flat)
        valid = mapping.clamp(-1, node_size * len(experts) - 1)
        error_id = torch.where((valid == mapping).all(), -1, BAD_MAPPING)
        moved = sent, filled, self._in_group(valid, len(experts)), len(experts), node_size
        move_experts(
            operation, *moved, adds, sms, error_id=error_id, inputs=(slots, experts, mapping)
        )
        if target is not whole:
            bits = torch.uint8 if whole.element_size() == 1 else whole.dtype
            whole.view(bits).copy_(target.view(bits))

    def _in_group(self, mapping: Tensor, per_rank: int) -> Tensor:
        """The node's mapping as one of the whole group, in which other nodes' slots are unused."""
        if self.num_rdma_ranks == 1:
            return mapping.contiguous()
        node = self._topology.own_node
        indices, experts = mapping // per_rank, mapping
        whole = mapping.new_full((self.num_ranks, mapping.shape[1]), -1)
        # A copy of `node` to the GPU could not be captured, so each run of ranks is shifted.
        for shift in {rank - index for index, rank in enumerate(node)}:
            run = [index for index, rank in enumerate(node) if rank - index == shift]
            experts = experts.where(
                indices.clamp(run[0], run[-1]) != indices, mapping + shift * per_rank
            )
        for index, rank in enumerate(node):
            whole[rank] = experts[index]
        return whole


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _check_experts(
    checks: TensorChecks, names: tuple[str, str], slots: Any, experts: Any, are_grads: bool
) -> None:
    for name, tensor in zip(names, (slots, experts), strict=True):
        shape = ("any",) * max(getattr(tensor, "ndim", 1), 1)
        if checks.tensor(name, tensor, shape, [torch.float32] * are_grads).numel() == 0:
            raise ArgumentError(f"{name} must not be empty, but it is {list(tensor.shape)}.")
    sizes = [tensor.nbytes // len(tensor) for tensor in (slots, experts)]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"{names[0]} has {sizes[0]} bytes for each slot, but {names[1]} has {sizes[1]} for "
            "each expert."
        )
