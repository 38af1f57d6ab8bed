"""The memory into which peers write low-latency calls: its layout, its size and its growth."""

import zlib
from collections.abc import Collection
from typing import NamedTuple

import torch

from deep_ep_reference import Call, CapacityError, Cast, EPError, ExpertShape, Topology, fp8

from . import _native, peers, torch_calls
from .geometry import staging_bytes_per_peer
from .launcher import Launcher

_PAGE_BYTES = 2 << 20
_SLOT_GRAIN = _PAGE_BYTES // _native.RECV_SLOTS
_LINE_BYTES = 128
_OVERHEAD_BYTES = 16 << 20  # Control words, the arena's first page, and the kernels' code.
_ROUTE_BYTES, _TERM_BYTES = 8, 16


class SlotLayout(NamedTuple):
    """Where one call's data lies in a slot. csrc/protocol.h describes the fields."""

    row_bytes: int
    row_stride: int
    routes_offset: int
    rows_offset: int
    pitches: tuple[int, int, int]  # Of counts, routes and rows.
    num_bytes: int


def by_source(
    shape: ExpertShape, row_bytes: int, scale_bytes: int, num_counts: int, sources: int
) -> SlotLayout:
    """With the data of this many sources side by side."""
    stride = _stride(row_bytes, scale_bytes)
    pitches = (
        4 * num_counts,
        _ROUTE_BYTES * shape.max_tokens * shape.topk,
        shape.max_tokens * stride,
    )
    routes = _round_up(sources * pitches[0], _LINE_BYTES)
    rows = _round_up(routes + sources * pitches[1], _LINE_BYTES)
    return SlotLayout(row_bytes, stride, routes, rows, pitches, rows + sources * pitches[2])


def dispatch_layout(shape: ExpertShape, element_bytes: int, cast: Cast, sources: int) -> SlotLayout:
    row_bytes = shape.hidden * (element_bytes if cast is Cast.NONE else 1)
    scale_bytes = 4 * fp8.scale_words(shape.hidden, cast)
    return by_source(shape, row_bytes, scale_bytes, shape.experts_per_rank, sources)


def combine_layout(shape: ExpertShape, element_bytes: int, weight_bytes: int = 0) -> SlotLayout:
    num_slots, row_bytes = shape.max_tokens * shape.topk, shape.hidden * element_bytes
    stride, rows = _stride(row_bytes, weight_bytes), _round_up(_TERM_BYTES * num_slots, _LINE_BYTES)
    return SlotLayout(row_bytes, stride, 0, rows, (0, 0, 0), rows + num_slots * stride)


def round_trip_bytes(shape: ExpertShape, element_bytes: int, sources: int) -> int:
    """A slot that serves every call of this shape, so that one warm-up call is enough."""
    layouts = [dispatch_layout(shape, element_bytes, cast, sources) for cast in Cast]
    return max(layout.num_bytes for layout in (*layouts, combine_layout(shape, element_bytes)))


def size_hint(shape: ExpertShape) -> int:
    return _hint_for(
        round_trip_bytes(shape, torch.bfloat16.itemsize, shape.num_ranks), shape.num_ranks
    )


def slot_bytes_within(hint: int, num_ranks: int) -> int:
    return max(hint - _bytes_beside_recv_buffer(num_ranks), 0) // _native.RECV_SLOTS


class RecvBuffer(NamedTuple):
    """One that isolates has room for a call from each source, at a place that no shape moves.

    Whenever a masked rank's writes land, they then cannot reach what is read.
    """

    room: int  # For one call's layout.
    isolates: bool
    slot_bytes: int
    absent: frozenset[int]  # The ranks that were masked when it was made.
    addresses: list[int]  # Of each rank's.
    name: int  # The same on the ranks that made it together.

    def place(self, shape: _native.ExchangeShape, layout: SlotLayout) -> None:
        """Tell a kernel where its call's data lies."""
        shape.recv_buffers, shape.slot_bytes = self.addresses, self.slot_bytes
        shape.row_bytes, shape.row_stride, shape.routes_offset, shape.rows_offset = layout[:4]
        pitches = (self.room,) * 3 if self.isolates else layout.pitches
        shape.counts_pitch, shape.routes_pitch, shape.rows_pitch = pitches


class RecvBuffers:
    """Each is kept when a larger one is added, since graphs and pending hooks point into it."""

    def __init__(self, launcher: Launcher[_native.Endpoint], topology: Topology) -> None:
        self._launcher, self._topology = launcher, topology
        self._recv_buffers: list[RecvBuffer] = []
        self.num_bytes = 0  # Of all that were ever added.

    def provide(
        self, call: Call, needed: int, wanted: int, masked: frozenset[int], isolates: bool
    ) -> RecvBuffer:
        """The oldest with room for `needed` bytes. Adding one is collective, and waits."""
        absent = masked - {self._topology.rank}
        usable = [
            recv_buffer
            for recv_buffer in self._recv_buffers
            if recv_buffer.absent <= absent and recv_buffer.isolates == isolates
        ]
        for recv_buffer in usable:
            if recv_buffer.room >= needed:
                return recv_buffer
        if torch_calls.is_capturing():
            hint = _hint_for(wanted, self._topology.num_ranks)
            reserve = (
                ", or build the group's first Buffer with low_latency_mode=True and a "
                f"num_rdma_bytes of {hint}"
            )
            raise CapacityError(
                f"{call.signature.operation} needs more memory, which cannot be shared during a "
                "CUDA graph capture. Make the same call once on all ranks before capturing"
                f"{reserve if call.is_low_latency else ''}."
            )
        # Growing by half at least bounds what the earlier buffers waste.
        room = max([1, wanted, *(recv_buffer.room * 3 // 2 for recv_buffer in usable)])
        recv_buffer = self._add(call._replace(syncs=True), _round_up(room, _SLOT_GRAIN), isolates)
        self._recv_buffers.append(recv_buffer)
        self.num_bytes += _native.RECV_SLOTS * recv_buffer.slot_bytes
        return recv_buffer

    def whole(self) -> list[int]:
        """The names of those that this rank believes all ranks to have."""
        return [recv_buffer.name for recv_buffer in self._recv_buffers if not recv_buffer.absent]

    def keep_only(self, names: Collection[int]) -> None:
        """For new calls. A timeout in the midst of adding one can leave ranks in disagreement."""
        self._recv_buffers = [
            recv_buffer
            for recv_buffer in self._recv_buffers
            if recv_buffer.absent or recv_buffer.name in names
        ]

    def _add(self, call: Call, room: int, isolates: bool) -> RecvBuffer:
        launcher, rank = self._launcher, self._topology.rank
        slot_bytes = room * self._topology.num_ranks if isolates else room
        addresses, num_bytes = [0] * self._topology.num_ranks, _native.RECV_SLOTS * slot_bytes
        ours = launcher.endpoint.add_recv_buffer(num_bytes)
        if ours is None:
            torch.cuda.empty_cache()
            ours = launcher.endpoint.add_recv_buffer(num_bytes)
        if ours is None:
            lack = CapacityError(
                f"there is no GPU memory for a receive buffer of {num_bytes:,} bytes. Lower "
                "num_max_dispatch_tokens_per_rank, or leave more memory free."
            )
            launcher.exchange_headers(call, lack)
            raise lack
        addresses[rank], handle = ours
        try:
            launcher.exchange_headers(call, None, slot_bytes, handle.hex())
        except EPError:
            launcher.endpoint.drop_last_recv_buffer()  # No peer has mapped it.
            raise

        problem, handles = (
            None,
            {peer: launcher.report.reason(peer) for peer in launcher.report.members()},
        )
        for peer in handles.keys() - {rank}:
            try:
                theirs = bytes.fromhex(handles[peer].decode())
                addresses[peer] = peers.mapped(launcher.endpoint.map, theirs, timeout=call.timeout)
            except _native.CudaError as error:
                problem = CapacityError(
                    f"it cannot map the receive buffer of rank {peer}: {error}."
                )
                break
        launcher.exchange_headers(call, problem, slot_bytes)
        absent = frozenset(range(len(addresses))).difference(launcher.report.members())
        name = zlib.crc32(b"".join(handles.values()))
        return RecvBuffer(room, isolates, slot_bytes, absent, addresses, name)


def _hint_for(room: int, num_ranks: int) -> int:
    return _native.RECV_SLOTS * _round_up(room, _SLOT_GRAIN) + _bytes_beside_recv_buffer(num_ranks)


def _bytes_beside_recv_buffer(num_ranks: int) -> int:
    return num_ranks * staging_bytes_per_peer(num_ranks) + _OVERHEAD_BYTES


def _stride(row_bytes: int, bytes_beside: int) -> int:
    return _round_up(_round_up(row_bytes, 16) + bytes_beside, _LINE_BYTES)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
