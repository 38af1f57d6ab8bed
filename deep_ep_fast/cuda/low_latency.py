"""Low-latency mode within a node: where its calls put their data, and its masks."""

import logging

from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_DISPATCH,
    Call,
    CapacityError,
    ExpertShape,
)

from . import _native, recv_buffer
from .geometry import Geometry
from .launcher import Launcher, describe
from .low_latency_steps import native_shape

logger = logging.getLogger("deep_ep_fast")

_TILE_WORDS = 4096  # Of shared memory, for all experts.
_MAX_TILE_WORDS_PER_EXPERT = 16
_EPOCHS = 1 << 48
_RESTART_EPOCHS = 1 << 40  # More calls than any job makes, since a restart must not go back.


def first_epoch(rendezvous_id: int) -> int:
    """Epochs are the plans' ids, so each start has its own."""
    return (rendezvous_id << 32) % _EPOCHS


class LowLatency:
    def __init__(self, launcher: Launcher[_native.Endpoint], geometry: Geometry) -> None:
        self._launcher, self._topology, self._geometry = launcher, launcher.topology, geometry
        self.recv_buffers = recv_buffer.RecvBuffers(launcher, launcher.topology)
        self._masked: frozenset[int] = frozenset()  # As far as the host knows. Timeouts mask too.
        self._first_epoch = 0

    def reserve(self, hint: int, call: Call, isolates: bool) -> None:
        """Collective. A hint that cannot be met is no error: calls then take what they need."""
        if slot_bytes := recv_buffer.slot_bytes_within(hint, self._topology.num_ranks):
            try:
                self.recv_buffers.provide(call, slot_bytes, slot_bytes, frozenset(), isolates)
            except CapacityError as error:
                logger.info("num_rdma_bytes is not reserved: %s", error)

    def start_afresh(self, rendezvous_id: int) -> int:
        """Forget the masks, as the device is about to. Returns the epoch for it to start from."""
        self._masked, self._first_epoch = frozenset(), first_epoch(rendezvous_id)
        return self._first_epoch

    def set_masked(self, rank: int, is_masked: bool) -> None:
        self._masked = self._masked | {rank} if is_masked else self._masked - {rank}
        self._launch_mask(to_mask=is_masked << rank, to_unmask=(not is_masked) << rank)

    def restart(self, handshake_epoch: int) -> None:
        slots = _native.RECV_SLOTS
        self._first_epoch = (self._first_epoch // slots * slots + _RESTART_EPOCHS) % _EPOCHS
        self._masked = frozenset()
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
        launcher.endpoint.launch_mask(status, to_mask, to_unmask, epochs, launcher.current_stream())

    def prepare(self, call: Call, shape: ExpertShape, element_bytes: int) -> _native.DecodeCall:
        """Collective, if it needs a larger receive buffer."""
        operation, num_experts = call.signature.operation, call.signature.num_experts
        is_dispatch, sources = (
            operation == LOW_LATENCY_DISPATCH,
            1 if call.masks else shape.num_ranks,
        )
        layout = (
            recv_buffer.dispatch_layout(shape, element_bytes, call.signature.cast, sources)
            if is_dispatch
            else recv_buffer.combine_layout(shape, element_bytes)
        )
        wanted = recv_buffer.round_trip_bytes(shape, element_bytes, sources)
        memory = self.recv_buffers.provide(call, layout.num_bytes, wanted, self._masked, call.masks)
        self._masked |= memory.absent

        native = native_shape(_native.ExchangeShape, call, shape)
        memory.place(native, layout)
        native.tile_words = min(
            _TILE_WORDS // num_experts, -(-shape.max_tokens // 32), _MAX_TILE_WORDS_PER_EXPERT
        )
        return _native.DecodeCall(
            self._launcher.endpoint,
            operation,
            self._geometry.max_blocks,
            4 * num_experts * (1 + native.tile_words) if is_dispatch else 0,
            self._geometry.programmatic_launch,
            describe(call),
            native,
            None,
        )
