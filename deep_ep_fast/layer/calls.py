"""The layer's four collective steps, each one call of the core. Nothing here knows of autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from deep_ep_reference import (
    CACHED_ELASTIC_DISPATCH,
    EXPANDED_DISPATCH,
    ArgumentError,
    ElasticForm,
    Topology,
)
from deep_ep_reference.validation import PAST_THE_EXPERTS, SHIFTED_IDS

from ..api.arguments import INDEX_TYPES, SUMMED_TYPES
from ..api.compiling import outside_compiled_code
from ..api.elastic import ElasticBuffer
from ..api.elastic_core import ELASTIC_COMBINE
from ..api.elastic_handle import EPHandle
from ..routes import RouteLayout, Routes, layout_for
from . import fp8
from .naming import LayerStep, Names

_ZEROED_GAPS = True, False  # A `RowStyle`.


class LayerBuffer(ElasticBuffer):
    """Runs `check` with the buffer's own checks, so that a group's first tells all ranks."""

    def __init__(self, group: Any, check: Callable[[], None], **options: Any) -> None:
        self._check_layer: Any = check
        super().__init__(group, **options)

    def _join(
        self, group: object, options: Any, read_sizes: Callable[[], int], _: Any = None
    ) -> None:
        check = vars(self).pop("_check_layer")
        super()._join(group, options, lambda: check() or read_sizes())


@dataclass(frozen=True)
class Sizes:
    """All that decides the shapes of a dispatch's results, beside those of its arguments."""

    topology: Topology
    slots_per_rank: int  # The experts that the core takes each rank to have.
    num_groups: int  # The first of those, which this rank shows.
    alignment: int
    max_tokens: int | None
    max_rows: int | None
    num_spares: int = 0  # The last of the groups.

    @property
    def num_slots(self) -> int:
        return self.slots_per_rank * self.topology.num_ranks

    def layout(self, topk: int) -> RouteLayout:
        sizes = self.num_slots, int(topk), torch.int64, self.max_tokens or 0
        is_fixed, budget = self.max_tokens is not None, self.max_rows or 0
        form = ElasticForm(*sizes, is_fixed, True, self.alignment, True, budget)
        return layout_for(self.topology, form)

    def __str__(self) -> str:
        """Equal for sizes that give equal shapes, on whichever rank."""
        topology, *numbers = vars(self).values()
        return str([topology.num_ranks, len(topology.nodes), *numbers])


@outside_compiled_code
class Layer:
    """Ids below `num_ids` are valid. Any other slots only pad the last ranks."""

    def __init__(
        self,
        buffer: ElasticBuffer,
        sizes: Sizes,
        num_ids: int,
        name: str | None,
        num_sms: int,
        sends_fp8: bool,
    ) -> None:
        self.buffer, self.sizes, self.num_ids = buffer, sizes, num_ids
        self.num_sms, self.sends_fp8, self.syncs = num_sms, sends_fp8, sizes.max_tokens is None
        layer = "an unnamed layer" if name is None else f"layer {name!r}"
        if num_ids != sizes.num_slots:  # The ranks would otherwise compare only the padded number.
            layer += f" with {num_ids} experts"
        self.names = Names(buffer, layer, ("dispatch", "grouped_mm", "combine"))

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Rows, their weights, the routes, and in one tensor offsets, counts and overflow flag."""
        sizes = self.sizes
        with self.names.operation(
            LayerStep("dispatch"), EXPANDED_DISPATCH, self.syncs
        ) as operation:
            if self.num_ids != sizes.num_slots and ids.dtype in INDEX_TYPES:
                ids = torch.where(ids < self.num_ids, ids, _past_the_experts(ids))
            is_cast = self.sends_fp8 and x.dim() == 2 and x.dtype in SUMMED_TYPES
            data, scales = fp8.compress(x) if is_cast else (x, None)
            operation.start(x)
            result = self.buffer._dispatch(
                operation,
                data if scales is None else (data, scales),
                (data, scales, ids, weights),
                None,
                None,
                sizes.max_tokens,
                (sizes.num_slots, sizes.alignment, True, sizes.max_rows),
                _ZEROED_GAPS,
                self.num_sms,
            )
        rows, scales, _, row_weights = result[:4]
        assert row_weights is not None
        routes, shown = result.routes, slice(sizes.num_groups)
        ends, counts = routes.part("expert_sums")[shown], routes.part("counts")[shown]
        summary = torch.cat([ends + -ends % sizes.alignment, counts, routes.part("overflowed")])
        rows = rows if scales is None else fp8.restore(rows, scales, x.dtype)
        return rows, row_weights, routes.pack(), summary

    def dispatch_backward(
        self, rows: Tensor, weights: Tensor, handle: EPHandle
    ) -> tuple[Tensor, Tensor]:
        with self.names.operation(LayerStep("dispatch", True), ELASTIC_COMBINE) as operation:
            operation.start(rows)
            result = self.buffer._combine(operation, rows, handle, weights, (), 0)
        assert result.topk_weights is not None
        return result.rows, result.topk_weights

    def combine(self, rows: Tensor, weights: Tensor | None, handle: EPHandle) -> Tensor:
        with self.names.operation(LayerStep("combine"), ELASTIC_COMBINE) as operation:
            # Wrong rows go on as they are, for the core to name their fault.
            if (
                weights is not None
                and rows.shape[:-1] == weights.shape
                and rows.dtype in SUMMED_TYPES
            ):
                if rows.device != weights.device:
                    raise ArgumentError(f"rows is on {rows.device}, but not its route.")
                rows = torch.mul(rows, weights[:, None], out=rows.new_empty(rows.shape))
            operation.start(rows)
            return self.buffer._combine(operation, rows, handle, None, (), 0).rows

    def combine_backward(self, tokens: Tensor, handle: EPHandle) -> Tensor:
        """Each row gets its token's gradient."""
        with self.names.operation(LayerStep("combine", True), CACHED_ELASTIC_DISPATCH) as operation:
            operation.start(tokens)
            sent, options = (tokens, None, None, None), (None, None, False, None)
            return self.buffer._dispatch(
                operation, tokens, sent, handle, None, None, options, _ZEROED_GAPS, 0
            ).rows

    def refuse(self, method: str, reason: str) -> NoReturn:
        """Raises an `ArgumentError` here, and on the peers in their next step."""
        name, syncs = (
            (EXPANDED_DISPATCH, self.syncs) if method == "dispatch" else (ELASTIC_COMBINE, False)
        )
        with self.names.operation(LayerStep(method), name, syncs):
            raise ArgumentError(reason)

    def handle(self, words: Tensor, num_tokens: int, topk: int, num_rows: int) -> EPHandle:
        routes = Routes.unpack(self.sizes.layout(topk), words, num_tokens, num_rows)
        return EPHandle._following(routes, self.num_sms)


def _past_the_experts(ids: Tensor) -> Tensor:
    """Out of the core's range too. Huge ids are so already, and must not wrap into it."""
    return torch.where(ids < SHIFTED_IDS, ids + PAST_THE_EXPERTS, ids)
