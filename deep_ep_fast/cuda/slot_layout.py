"""Where a decode call's data lies in a receive slot, and how much memory that takes."""

from itertools import accumulate
from typing import NamedTuple

import torch

from deep_ep_reference import Cast, ExpertShape, Topology, fp4, fp8

from .. import settings
from ..rdma.geometry import RdmaGeometry
from . import _native
from .geometry import round_up, staging_bytes

SLOT_GRAIN = (2 << 20) // _native.RECV_SLOTS  # The slots together are whole pages.

_OVERHEAD_BYTES = 16 << 20  # Control words, the arena's first page, and the kernels' code.
_ENTRY_BYTES = 16  # What a top-k slot takes: a SentSlot in a dispatch, and a Term in a combine.
_USUAL_NODE = 8  # Ranks.


class Sharing(NamedTuple):
    """How a receive slot is divided among ranks.

    One that isolates has room for a call from each source, at a place that no shape moves. Whenever
    a masked rank's writes land, they then cannot reach what is read. A layout is then of one place.
    """

    isolates: bool
    num_remote: int  # Each of these ranks has a send buffer.


class SlotLayout(NamedTuple):
    """`RecvLayout` in csrc/elastic.h describes the fields."""

    offsets: list[int]  # Of the three areas and of the send buffers, as are the pitches.
    pitches: list[int]
    row_stride: int
    max_tokens: int
    returns_by_rank: bool
    num_bytes: int


def most_remote_ranks(topology: Topology) -> int:
    """All ranks have room for so many, since the transport's memory has one size on all."""
    return topology.num_ranks - min(map(len, topology.nodes))


def cast_bytes(hidden: int, element_bytes: int, cast: Cast) -> tuple[int, int]:
    """Of a padded row, and of its scales."""
    if cast.is_fp4:  # The token may have a scale too.
        return (hidden + 1) // 2, 4 * (fp4.scale_words(hidden) + 1)
    return hidden * (element_bytes if cast is Cast.NONE else 1), 4 * fp8.scale_words(hidden, cast)


def dispatch_layout(
    shape: ExpertShape, row_bytes: int, scale_bytes: int, sharing: Sharing
) -> SlotLayout:
    """A source's three areas lie side by side, as they do in a send buffer."""
    num_ranks, max_tokens, _, num_local, topk = shape
    stride = round_up(round_up(row_bytes, 16) + scale_bytes)
    num_counts = num_ranks + num_local + 2 + max_tokens
    sizes = 4 * num_counts, _ENTRY_BYTES * max_tokens * topk, max_tokens * stride
    *offsets, part = accumulate(map(round_up, sizes), initial=0)
    end = part if sharing.isolates else (num_ranks + sharing.num_remote) * part
    return SlotLayout([*offsets, num_ranks * part], [part] * 4, stride, max_tokens, False, end)


def combine_layout(
    shape: ExpertShape, row_bytes: int, has_partial_sums: bool, sharing: Sharing
) -> SlotLayout:
    """With partial sums, a token gets at most one row from each rank."""
    num_ranks, max_tokens, _, _, topk = shape
    if not has_partial_sums or (num_ranks >= topk and not any(sharing)):
        return padded_combine_layout(shape, row_bytes, sharing)
    stride = round_up(round_up(row_bytes, 16) + 4 * topk * bool(sharing.num_remote))
    offsets, part = _combine_offsets(shape), round_up(max_tokens * stride)
    sends, sent = offsets[2] + num_ranks * part, offsets[2] + part
    end = sent if sharing.isolates else sends + sharing.num_remote * sent
    return SlotLayout([*offsets, sends], [0, 0, part, sent], stride, max_tokens, True, end)


def padded_combine_layout(shape: ExpertShape, row_bytes: int, sharing: Sharing) -> SlotLayout:
    """With a row for each top-k slot. A remote rank returns one for each token and expert."""
    _, max_tokens, _, num_local, topk = shape
    offsets, stride = _combine_offsets(shape), round_up(row_bytes)
    sends, sent = (offsets[2] + max_tokens * n * stride for n in (topk, min(num_local, topk)))
    end = sent if sharing.isolates and sharing.num_remote else sends + sharing.num_remote * sent
    return SlotLayout([*offsets, sends], [0, 0, 0, sent], stride, max_tokens, False, end)


def round_trip_bytes(shape: ExpertShape, element_bytes: int, sharing: Sharing) -> int:
    """Room for all padded calls of this shape, so that one warm-up call is enough."""
    sizes = (cast_bytes(shape.hidden, element_bytes, cast) for cast in Cast)
    layouts = [dispatch_layout(shape, *size, sharing) for size in sizes]
    layouts.append(padded_combine_layout(shape, shape.hidden * element_bytes, sharing))
    return max(layout.num_bytes for layout in layouts)


def size_hint(shape: ExpertShape) -> int:
    sharing = Sharing(False, most_remote_ranks(_usual_topology(shape.num_ranks)))
    return hint_for(round_trip_bytes(shape, torch.bfloat16.itemsize, sharing), shape.num_ranks)


def hint_for(room: int, num_ranks: int, isolates: bool = False) -> int:
    slot_bytes = round_up(room, SLOT_GRAIN) * _rooms_per_hint(num_ranks, isolates)
    return _native.RECV_SLOTS * slot_bytes + _other_bytes(num_ranks)


def room_within(hint: int, num_ranks: int, isolates: bool) -> int:
    slot_bytes = max(hint - _other_bytes(num_ranks), 0) // _native.RECV_SLOTS
    return slot_bytes // _rooms_per_hint(num_ranks, isolates)


def _rooms_per_hint(num_ranks: int, isolates: bool) -> int:
    """Most of a slot between nodes is its send buffers, and a source's place is as large as one."""
    return max(most_remote_ranks(_usual_topology(num_ranks)) * isolates, 1)


def _combine_offsets(shape: ExpertShape) -> list[int]:
    num_slots = shape.max_tokens * shape.topk
    return list(accumulate(map(round_up, (_ENTRY_BYTES * num_slots, 4 * num_slots)), initial=0))


def _usual_topology(num_ranks: int) -> Topology:
    """A size hint is asked for without a group."""
    size, ranks = settings.ranks_per_node() or _USUAL_NODE, tuple(range(num_ranks))
    return Topology(0, tuple(ranks[first : first + size] for first in ranks[::size]))


def _other_bytes(num_ranks: int) -> int:
    if len((topology := _usual_topology(num_ranks)).nodes) > 1:
        return RdmaGeometry(topology).region_bytes + _OVERHEAD_BYTES
    return staging_bytes(num_ranks) + _OVERHEAD_BYTES
