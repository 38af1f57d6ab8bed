"""Grids, rings and shared memory for the kernels that move rows. None of it changes a result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deep_ep_reference import Call

from . import _native

_STAGING_BYTES = 32 << 20
MAX_TOKEN_BYTES = 1 << 20  # All fields of one token, with room for padding, fit in this.
_RING_PADDING_BYTES = 512
_SLOT_BYTES = 15 << 10  # About one warp's buffer on sm_90. Must be the same on all ranks.
_MAX_SLOT_ROWS = 32
_WARP_LOAD_BYTES = 32 * 16
_LINE_BYTES = 128

# From measurements on an H100; docs/performance.md explains them.
_LARGE_WINDOW_BYTES = 8 << 20
_SATURATING_BYTES = 512 << 10  # More than this in flight only makes stores queue.
_FEW_WORKERS = 8
FEW_BLOCKS = 5  # These are bound by their SMs, and not by memory.
_WINDOW_FOR_WHOLE_ROWS = 2 << 20  # Per block, as is the next.
_WINDOW_FOR_PARTS = 384 << 10
_PART_BYTES = 2560


class MoveGrid(NamedTuple):
    """As in csrc/host/queue.h. `MoveArgs` in csrc/protocol.h describes the last five."""

    blocks: int
    threads: int
    shared_bytes: int
    buffer_bytes: int
    stream_warps: int = 0
    ring_slots: int = 0
    ring_slot_rows: int = 0
    part_bytes: int = 0


def round_up(value: int, multiple: int = _LINE_BYTES) -> int:
    return value + -value % multiple


def staging_bytes_per_peer(num_ranks: int) -> int:
    return max(_STAGING_BYTES // num_ranks // 1024 * 1024, MAX_TOKEN_BYTES)


def staging_bytes(num_ranks: int) -> int:
    return num_ranks * staging_bytes_per_peer(num_ranks)


def warp_buffer_bytes(shared_bytes: int, num_warps: int) -> int:
    """Each warp's part of a block's shared memory, in whole warp-wide loads."""
    return shared_bytes // num_warps // _WARP_LOAD_BYTES * _WARP_LOAD_BYTES


@dataclass(frozen=True)
class Geometry:
    num_ranks: int
    max_blocks: int  # This rank's share of the GPU's SMs.
    cache_bytes: int  # And of its L2 cache.
    shared_bytes: int  # For a block's buffers; 0 without bulk copies.
    local_shared_bytes: int  # The same, in the kernels that wait for no peer.
    programmatic_launch: bool  # Whether a decode kernel may start while the last one ends.

    def scatter(self, field_bytes: Sequence[int], call: Call) -> MoveGrid:
        blocks = min(call.num_sms, self.max_blocks)
        saturates = blocks * _FEW_WORKERS * field_bytes[0] >= _SATURATING_BYTES
        workers = _FEW_WORKERS if saturates else _native.MAX_WORKER_WARPS
        window = max(_LARGE_WINDOW_BYTES, self.cache_bytes // 2)
        return self._configure(field_bytes, call, blocks, workers, window)

    def gathers(self, field_bytes: Sequence[int], call: Call) -> list[MoveGrid]:
        """Through the rings; in place; and with sums, whose uneven times need large rings."""
        staged = self._gather(field_bytes, call, in_place=self.num_ranks == 1)
        in_place = self._gather(field_bytes, call, in_place=True)
        return [staged, in_place, in_place._replace(blocks=staged.blocks)]

    def _gather(self, field_bytes: Sequence[int], call: Call, in_place: bool) -> MoveGrid:
        """Rings that stay in the L2 cache halve the traffic to memory, but feed fewer warps."""
        blocks, window = min(call.num_sms, self.max_blocks), self.cache_bytes // 2
        if in_place or blocks <= FEW_BLOCKS:
            window = max(window, _LARGE_WINDOW_BYTES, blocks * _WINDOW_FOR_WHOLE_ROWS)
        else:
            blocks = min(blocks, max(FEW_BLOCKS, window // _WINDOW_FOR_PARTS))
        part_bytes = _SLOT_BYTES if window >= blocks * _WINDOW_FOR_WHOLE_ROWS else _PART_BYTES
        grid = self._configure(field_bytes, call, blocks, _native.MAX_WORKER_WARPS, window)
        return grid._replace(part_bytes=part_bytes)

    def _configure(
        self, field_bytes: Sequence[int], call: Call, blocks: int, workers: int, window_bytes: int
    ) -> MoveGrid:
        """`window_bytes` is the part of the staging that this call's rings use."""
        buffer_bytes = warp_buffer_bytes(self.shared_bytes, workers)
        token_bytes = sum(field_bytes)
        capacity = (staging_bytes_per_peer(self.num_ranks) - _RING_PADDING_BYTES) // token_bytes
        ring_slot_rows = max(1, min(_SLOT_BYTES // field_bytes[0], _MAX_SLOT_ROWS, capacity))
        window = window_bytes // max(self.num_ranks - 1, 1) // token_bytes
        ring_rows = min(capacity, window, call.max_staged_rows or window)
        ring_slots = max(1, min(ring_rows // ring_slot_rows, _native.MAX_RING_SLOTS))
        launch = blocks, (workers + 1) * 32, workers * buffer_bytes
        return MoveGrid(*launch, buffer_bytes, workers // 2, ring_slots, ring_slot_rows)
