"""The low-latency steps of the CUDA backend. A call is a few allocations and one launch."""

import logging

import torch
from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_DISPATCH,
    Call,
    CapacityError,
    Cast,
    ExpertPlan,
    ExpertRows,
    Receive,
    Tallies,
    Topology,
    expert_plan,
    fp8,
)
from deep_ep_reference.low_latency import expert_shape

from . import _native, inbox
from .geometry import Geometry
from .launcher import Launcher, describe
from .prepared import HookCells, Prepared, Vectors

logger = logging.getLogger("deep_ep_fast")

# In the order of their counterparts in csrc/protocol.h.
_ELEMENT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAN_PARTS = ("stamp", "ranges", "routes", "num_routes", "source_tokens", "sent_ids", "own_rows")

_TILE_WORDS = 4096  # Of shared memory, for all experts.
_MAX_TILE_WORDS_PER_EXPERT = 16
_EPOCHS = 1 << 48
_RESTART_EPOCHS = 1 << 40  # More calls than any job makes, since a restart must not go back.


def first_epoch(series: int) -> int:
    """Epochs stamp plans, so each start has its own."""
    return (series << 32) % _EPOCHS


class LowLatency:
    def __init__(
        self, launcher: Launcher, topology: Topology, geometry: Geometry, device: torch.device
    ) -> None:
        self._launcher, self._topology = launcher, topology
        self._geometry, self._device = geometry, device
        self.inboxes = inbox.Inboxes(launcher, topology)
        self.prepared: dict[Call, Prepared] = {}
        self.repeats: dict[object, Prepared] = {}  # The same, by whatever a front end finds faster.
        self._masked: frozenset[int] = frozenset()  # As far as the host knows. Timeouts mask too.
        self._first_epoch = 0
        self._cells = HookCells()

    def reserve(self, hint: int, call: Call, isolates: bool) -> None:
        """Collective. A hint that cannot be met is no error: calls then take what they need."""
        if slot_bytes := inbox.slot_bytes_within(hint, self._topology.num_ranks):
            try:
                self.inboxes.provide(call, slot_bytes, slot_bytes, frozenset(), isolates)
            except CapacityError as error:
                logger.info("num_rdma_bytes is not reserved: %s", error)

    def start_afresh(self, series: int) -> int:
        """Forget the masks, as the device is about to. Returns the epoch for it to start from."""
        self._masked, self._first_epoch = frozenset(), first_epoch(series)
        self._forget_calls()
        return self._first_epoch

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

    def set_masked(self, rank: int, is_masked: bool) -> None:
        self._masked = self._masked | {rank} if is_masked else self._masked - {rank}
        self._forget_calls()
        self._launch_mask(to_mask=is_masked << rank, to_unmask=(not is_masked) << rank)

    def restart(self, handshake_epoch: int) -> None:
        slots = _native.INBOX_SLOTS
        self._first_epoch = (self._first_epoch // slots * slots + _RESTART_EPOCHS) % _EPOCHS
        self._masked = frozenset()
        self._forget_calls()
        everyone = (1 << self._topology.num_ranks) - 1
        self._launch_mask(to_unmask=everyone, epochs=(handshake_epoch, self._first_epoch))

    def query_masked(self, status: Tensor) -> None:
        self._launch_mask(status.data_ptr())

    def _launch_mask(
        self,
        status: int = 0,
        to_mask: int = 0,
        to_unmask: int = 0,
        epochs: tuple[int, int] | None = None,
    ) -> None:
        launcher = self._launcher
        launcher.endpoint.launch_mask(
            launcher.kernels["mask"], status, to_mask, to_unmask, epochs, launcher.current_stream()
        )

    def _forget_calls(self) -> None:
        """Their inbox may lack a rank that is no longer masked."""
        self.prepared.clear()
        self.repeats.clear()

    def _prepare(self, call: Call) -> Prepared:
        signature = call.signature
        operation, row_type, cast = signature.operation, signature.row_type, signature.cast
        assert row_type is not None
        shape = expert_shape(call, self._topology.num_ranks)
        is_dispatch = operation == LOW_LATENCY_DISPATCH
        sources = 1 if call.masks else shape.num_ranks
        layout = (
            inbox.dispatch_layout(shape, row_type.itemsize, cast, sources)
            if is_dispatch
            else inbox.combine_layout(shape, row_type.itemsize)
        )
        wanted = inbox.round_trip_bytes(shape, row_type.itemsize, sources)
        memory = self.inboxes.provide(call, layout.num_bytes, wanted, self._masked, call.masks)
        self._masked |= memory.absent

        num_experts, parts = call.signature.num_experts, expert_plan.parts(shape)
        native = _native.ExchangeShape(
            memory.addresses,
            [parts[name].start for name in _PLAN_PARTS],
            _ELEMENT_TYPES.index(row_type),
            list(Cast).index(cast),
        )
        _, native.max_tokens, native.hidden, native.experts_per_rank, native.topk = shape
        native.row_bytes, native.row_stride, native.routes_offset, native.rows_offset = layout[:4]
        pitches = (memory.room,) * 3 if memory.isolates else layout.pitches
        native.counts_pitch, native.routes_pitch, native.rows_pitch = pitches
        native.slot_bytes = memory.slot_bytes
        native.scale_words = fp8.scale_words(shape.hidden, cast)
        native.tile_words = min(
            _TILE_WORDS // num_experts, -(-shape.max_tokens // 32), _MAX_TILE_WORDS_PER_EXPERT
        )
        exchange = _native.Exchange(
            self._launcher.endpoint,
            self._launcher.kernels[operation],
            describe(call, 0),
            native,
            self._geometry.max_blocks,
            4 * num_experts * (1 + native.tile_words) if is_dispatch else 0,
            self._geometry.starts_early,
        )
        prepared = self.prepared[call] = Prepared(call, shape, exchange, self._cells, self._device)
        return prepared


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
