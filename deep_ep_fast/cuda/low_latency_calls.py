"""The low-latency steps of a backend with kernels. A call is a few allocations and one launch."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    Cast,
    ExpertPlan,
    ExpertRows,
    ExpertShape,
    Receive,
    Tallies,
    Topology,
    expert_plan,
    fp8,
)
from deep_ep_reference.low_latency import expert_shape

from . import _native
from .launcher import Launcher
from .prepared import HookCells, Prepared, Vectors

# In the order of their counterparts in csrc/protocol.h.
ELEMENT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAN_PARTS = ("stamp", "ranges", "routes", "num_routes", "source_tokens", "sent_ids", "own_rows")

_Shape = TypeVar("_Shape", bound="_native._Shape")


class LowLatencyCalls(ABC):
    def __init__(self, launcher: Launcher[Any], topology: Topology, device: torch.device) -> None:
        self._launcher, self._topology, self._device = launcher, topology, device
        self.prepared: dict[Call, Prepared] = {}
        self.repeats: dict[object, Prepared] = {}  # The same, by whatever a front end finds faster.
        self._cells = HookCells()

    def dispatch(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: Tallies, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        prepared = self.prepared.get(call) or self._prepare(call)
        rows, scales, counts, plan, receive = prepared.dispatch(
            self._launcher.current_stream(),
            self._launcher.tag,
            x.data_ptr(),
            topk_idx.data_ptr(),
            x.shape[0],
            topk_idx.element_size(),
            _vectors(tallies),
            defers,
        )
        return ExpertRows(rows, scales, counts, plan), receive

    def combine(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: Tallies,
        defers: bool,
    ) -> Receive | None:
        prepared = self.prepared.get(call) or self._prepare(call)
        return prepared.combine(
            self._launcher.current_stream(),
            self._launcher.tag,
            x.data_ptr(),
            topk_idx.data_ptr(),
            topk_weights.data_ptr(),
            plan,
            out.data_ptr(),
            topk_idx.element_size(),
            _vectors(tallies),
            defers,
        )

    @abstractmethod
    def set_masked(self, rank: int, is_masked: bool) -> None: ...

    @abstractmethod
    def query_masked(self, status: Tensor) -> None: ...

    @abstractmethod
    def _launch_for(
        self, call: Call, shape: ExpertShape, element_bytes: int
    ) -> "_native._LowLatencyLaunch":
        """Collective, if the inbox has to grow."""

    def _prepare(self, call: Call) -> Prepared:
        shape, row_type = expert_shape(call, self._topology.num_ranks), call.signature.row_type
        assert row_type is not None
        launch = self._launch_for(call, shape, row_type.itemsize)
        prepared = self.prepared[call] = Prepared(call, shape, launch, self._cells, self._device)
        return prepared

    def _forget_calls(self) -> None:
        self.prepared.clear()
        self.repeats.clear()


def native_shape(kind: type[_Shape], call: Call, shape: ExpertShape) -> _Shape:
    """All but where the call's data lies."""
    parts, cast, row_type = expert_plan.parts(shape), call.signature.cast, call.signature.row_type
    starts = [parts[name].start for name in _PLAN_PARTS]
    native = kind(starts, ELEMENT_TYPES.index(row_type), list(Cast).index(cast))
    _, native.max_tokens, native.hidden, native.experts_per_rank, native.topk = shape
    native.scale_words = fp8.scale_words(shape.hidden, cast)
    return native


def _vectors(tallies: Tallies) -> Vectors:
    def describe_one(tally: Tensor | None) -> tuple[int, int, int]:
        return (
            (0, 0, 0)
            if tally is None
            else (tally.data_ptr(), tally.stride(0), tally.element_size())
        )

    received, waited = tallies
    if received is None and waited is None:
        return None
    return *describe_one(received), *describe_one(waited)
