"""The steps that spare experts add to a layer. docs/balancing.md is their manual."""

import torch
from torch import Tensor

from deep_ep_reference import Routing

from ..api.arguments import TensorChecks, dense
from ..api.compiling import outside_compiled_code
from ..api.elastic import ElasticBuffer
from ..api.lending import move_experts, send
from ..api.operation import Operation
from ..interface import DISPATCH, Demand
from .calls import Layer, Sizes
from .naming import LayerStep


@outside_compiled_code
class BalancedLayer(Layer):
    """To the core, a rank's spare slots are more experts, which come right after its own."""

    def __init__(
        self,
        buffer: ElasticBuffer,
        sizes: Sizes,
        num_experts: int,
        name: str | None,
        num_sms: int,
        sends_fp8: bool,
    ) -> None:
        super().__init__(buffer, sizes, num_experts, name, num_sms, sends_fp8)
        self.num_experts, self.num_ids = num_experts, sizes.num_slots
        self._per_rank = sizes.slots_per_rank - sizes.num_spares
        self._lending_sms = num_sms or buffer.get_theoretical_num_sms(0, 0)

    def lend(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The experts in all ranks' slots, and the ids that the core takes."""
        num_ranks = self.buffer.num_ranks
        with self.names.operation(LayerStep("dispatch"), DISPATCH) as operation:
            operation.start(ids)
            checked = dense(TensorChecks(operation.device).expert_ids(ids, "tokens"))
            counts = operation.layout(checked, num_ranks * self._per_rank).slots_per_expert
            to_all = Routing(ids.new_ones(1, num_ranks, dtype=torch.bool), counts, None, num_ranks)
            rows = send(operation, counts.view(torch.uint8)[None], to_all, 1, (ids,)).rows
            sizes = self.num_experts, self.sizes.num_spares
            return operation.lend(Demand(rows.view(torch.int32), checked, *sizes))

    def fetch(self, weight: Tensor, mapping: Tensor, borrows: bool, is_backward: bool) -> Tensor:
        """This rank's matrices, and if it `borrows` its slots'. Unused slots hold anything."""
        step, num_own = LayerStep("grouped_mm", is_backward), len(weight)
        with self.names.operation(step, DISPATCH) as operation:
            if borrows:
                stacked = weight.new_empty(self.sizes.num_groups, *weight.shape[1:])
                own, slots = stacked[:num_own].copy_(weight), stacked[num_own:]
            else:
                stacked, own, slots = weight, dense(weight.detach()), self._unused_slots(weight)
            source, target = (one.flatten(1).view(torch.uint8) for one in (own, slots))
            self._move(operation, source, target, mapping, False)
        return stacked

    def give_back(self, grads: Tensor, mapping: Tensor, borrows: bool) -> Tensor:
        """From the gradients of what `fetch` gave, which it overwrites, those of our experts."""
        num_own = self.sizes.num_groups - self.sizes.num_spares
        own, slots = grads[:num_own], grads[num_own:] if borrows else self._unused_slots(grads)
        with self.names.operation(LayerStep("grouped_mm", True), DISPATCH) as operation:
            self._move(operation, slots.flatten(1), own.flatten(1), mapping, True)
        # A view would keep the slots' memory for as long as the gradient, and in every layer.
        return own.clone() if borrows and num_own < 8 * self.sizes.num_spares else own

    def _unused_slots(self, like: Tensor) -> Tensor:
        return like.new_empty(self.sizes.num_spares, *like.shape[1:])

    def _move(
        self, operation: Operation, source: Tensor, target: Tensor, mapping: Tensor, adds: bool
    ) -> None:
        operation.start(source)
        moved = source, target, mapping, self._per_rank, self.buffer.num_nvlink_ranks
        move_experts(operation, *moved, adds, self._lending_sms, inputs=(source, target, mapping))
