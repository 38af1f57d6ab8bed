"""Low-latency mode within a node: where its calls put their data, and its masks."""

import logging

import torch
from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_DISPATCH,
    Call,
    CapacityError,
    ExpertShape,
    Topology,
)

from . import _native, inbox
from .geometry import Geometry
from .launcher import Launcher, describe
from .low_latency_calls import LowLatencyCalls, native_shape

logger = logging.getLogger("deep_ep_fast")

_TILE_WORDS = 4096  # Of shared memory, for all experts.
_MAX_TILE_WORDS_PER_EXPERT = 16
_EPOCHS = 1 << 48
_RESTART_EPOCHS = 1 << 40  # More calls than any job makes, since a restart must not go back.


def first_epoch(series: int) -> int:
    """Epochs stamp plans, so each start has its own."""
    return (series << 32) % _EPOCHS


class LowLatency(LowLatencyCalls):
    def __init__(
        self,
        launcher: Launcher[_native.Endpoint],
        topology: Topology,
        geometry: Geometry,
        device: torch.device,
    ) -> None:
        super().__init__(launcher, topology, device)
        self._geometry, self.inboxes = geometry, inbox.Inboxes(launcher, topology)
        self._masked: frozenset[int] = frozenset()  # As far as the host knows. Timeouts mask too.
        self._first_epoch = 0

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

    def set_masked(self, rank: int, is_masked: bool) -> None:
        self._masked = self._masked | {rank} if is_masked else self._masked - {rank}
        self._forget_calls()  # Their inbox may lack a rank that is no longer masked.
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

    def _launch_for(self, call: Call, shape: ExpertShape, element_bytes: int) -> _native.Exchange:
        operation, num_experts = call.signature.operation, call.signature.num_experts
        is_dispatch, sources = (
            operation == LOW_LATENCY_DISPATCH,
            1 if call.masks else shape.num_ranks,
        )
        layout = (
            inbox.dispatch_layout(shape, element_bytes, call.signature.cast, sources)
            if is_dispatch
            else inbox.combine_layout(shape, element_bytes)
        )
        wanted = inbox.round_trip_bytes(shape, element_bytes, sources)
        memory = self.inboxes.provide(call, layout.num_bytes, wanted, self._masked, call.masks)
        self._masked |= memory.absent

        native = native_shape(_native.ExchangeShape, call, shape)
        memory.place(native, layout)
        native.tile_words = min(
            _TILE_WORDS // num_experts, -(-shape.max_tokens // 32), _MAX_TILE_WORDS_PER_EXPERT
        )
        return _native.Exchange(
            self._launcher.endpoint,
            self._launcher.kernels[operation],
            describe(call, 0),
            native,
            self._geometry.max_blocks,
            4 * num_experts * (1 + native.tile_words) if is_dispatch else 0,
            self._geometry.starts_early,
        )
