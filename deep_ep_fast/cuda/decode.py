"""The decode protocol: which calls take it, where their data lies, and its masks.

Low-latency calls always take it. So do an `ElasticBuffer`'s calls without a host sync, as far as
their tokens fit. That follows from the signature alone, so ranks that agree on a call also agree
on its way.
"""

import bisect
import logging
from functools import partial

from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_DISPATCH,
    Call,
    CapacityError,
    Cast,
    ExpertShape,
    Signature,
    Sums,
    fp4,
    fp8,
)
from deep_ep_reference.low_latency import expert_shape

from ..interface import COMBINES, Form
from ..rdma.network import Network
from ..routes import MAX_DECODE_TOKENS, MAX_DECODE_TOPK, layout_for
from . import _native, slot_layout, torch_calls
from .decode_steps import cast_of, plan_layout
from .geometry import Geometry
from .launcher import Launcher, describe, element_of
from .recv_buffer import RecvBuffer, RecvBuffers
from .slot_layout import Sharing, SlotLayout
from .throughput import constants

logger = logging.getLogger("deep_ep_fast")

_MAX_SLOT_BYTES = 64 << 20  # Of a receive buffer that only they need.
_MAX_SLOT_BYTES_BETWEEN_NODES = 512 << 20  # There it holds the send buffers too.
_EPOCHS = 1 << 48
_RESTART_EPOCHS = 1 << 40  # More calls than any job makes, since a restart must not go back.


def first_epoch(rendezvous_id: int) -> int:
    """Epochs are the plans' ids, so each start has its own."""
    return (rendezvous_id << 32) % _EPOCHS


class Decode:
    def __init__(self, launcher: Launcher, geometry: Geometry, network: Network | None) -> None:
        self._launcher, self._geometry = launcher, geometry
        self.recv_buffers = RecvBuffers(launcher, network)
        self._num_remote = slot_layout.most_remote_ranks(launcher.topology)
        self._without_room: set[Signature] = set()
        self._masked: frozenset[int] = frozenset()  # As far as the host knows. Timeouts mask too.
        self._first_epoch = 0

    def reserve(self, hint: int, call: Call, isolates: bool) -> None:
        """Collective. A hint that cannot be met is no error: calls then take what they need."""
        if room := slot_layout.room_within(hint, self._geometry.num_ranks, isolates):
            try:
                self.recv_buffers.provide(call, room, room, frozenset(), isolates)
            except CapacityError as error:
                logger.info("num_rdma_bytes is not reserved: %s", error)

    def prepare(self, call: Call, shape: ExpertShape, element_bytes: int) -> _native.DecodeCall:
        """For padded rows. Collective, if it needs a larger receive buffer."""
        cast, sharing = call.signature.cast, Sharing(call.masks, self._num_remote)
        row_bytes, scale_bytes = slot_layout.cast_bytes(shape.hidden, element_bytes, cast)
        if call.signature.operation == LOW_LATENCY_DISPATCH:
            layout = slot_layout.dispatch_layout(shape, row_bytes, scale_bytes, sharing)
        else:
            layout = slot_layout.padded_combine_layout(shape, row_bytes, sharing)
        wanted = slot_layout.round_trip_bytes(shape, max(element_bytes, 2), sharing)
        memory = self.recv_buffers.provide(call, layout.num_bytes, wanted, self._masked, call.masks)
        self._masked |= memory.absent
        num_local, rows_per_expert, _ = shape.rows
        num_scales, pitch = fp8.scale_words(shape.hidden, cast), rows_per_expert
        if cast.is_fp4:
            num_scales, pitch = (
                fp4.scale_words(shape.hidden),
                fp4.TILE_ROWS * (cast is not Cast.FP4),
            )
        args = _native.ElasticArgs(
            element=element_of(call.signature.row_type),
            topk=shape.topk,
            experts_per_rank=num_local,
            max_tokens=shape.max_tokens,
            num_rows=num_local * rows_per_expert,
            row_bytes=row_bytes,
            num_scales=num_scales,
            scale_bytes=4,
            scales_pitch=pitch,
        )
        no_handle = layout_for(self._launcher.topology, None).places()
        fixed = _native.Constants(args, no_handle, shape.num_ranks, True)
        padded = {"hidden": shape.hidden, "cast": cast_of(call), "plan": plan_layout(shape)}
        return self._native_call(call, fixed, memory, layout, is_fp4=cast.is_fp4, **padded)

    def prepare_elastic(self, call: Call, form: Form) -> tuple[_native.DecodeCall | None, bool]:
        """A call that has room for some tokens, if any, and whether that is for all M of them.

        Only the second kind needs a receive buffer, and is collective if that must grow.
        """
        shape = expert_shape(call, self._geometry.num_ranks)
        if shape.max_tokens == 0 or not 0 < shape.topk <= MAX_DECODE_TOPK:
            return None, False
        sharing = Sharing(call.masks, self._num_remote)
        layout_with = partial(_elastic_layout, call, form, shape, sharing)
        layout, most_bytes = layout_with(shape.max_tokens), _MAX_SLOT_BYTES
        if sharing.num_remote:
            most_bytes = _MAX_SLOT_BYTES_BETWEEN_NODES
        is_whole = shape.max_tokens <= MAX_DECODE_TOKENS and layout.num_bytes <= most_bytes
        if call.masks:  # No other protocol can go on without a rank.
            is_whole = True
        elif sharing.num_remote and not (is_whole and self._crosses_nodes(call.signature, layout)):
            return None, False
        if is_whole:
            # With room for a BF16 combine too, so that a warm-up adds one buffer and not two.
            combine = slot_layout.combine_layout(shape, 2 * shape.hidden, True, sharing)
            wanted = max(layout.num_bytes, min(combine.num_bytes, most_bytes))
            masked = self._masked if call.masks else frozenset()
            memory = self.recv_buffers.provide(call, layout.num_bytes, wanted, masked, call.masks)
            self._masked |= memory.absent
        else:
            # The rings are idle until the throughput kernels of this same call start.
            memory = self.recv_buffers.in_staging()
            counts = range(1, min(shape.max_tokens, MAX_DECODE_TOKENS) + 1)
            room = bisect.bisect(counts, memory.room, key=lambda n: layout_with(n).num_bytes)
            if room == 0:
                return None, False
            layout = layout_with(room)
        fixed = constants(call, form, self._launcher, may_be_decoded=not is_whole)
        by_node = call.signature.operation == Sums.BY_NODE
        return self._native_call(call, fixed, memory, layout, sums_by_node=by_node), is_whole

    def _crosses_nodes(self, signature: Signature, layout: SlotLayout) -> bool:
        """Whether an `ElasticBuffer`'s call of few tokens takes this protocol between nodes."""
        # A graph may be captured there with no warm-up. Later calls must then match its replays.
        if torch_calls.is_capturing() and not self.recv_buffers.find(layout.num_bytes):
            self._without_room.add(signature)
        # A put has one row for each token.
        return signature.operation != Sums.UNROUNDED and signature not in self._without_room

    def _native_call(
        self,
        call: Call,
        fixed: _native.Constants,
        memory: RecvBuffer,
        layout: SlotLayout,
        **more: object,
    ) -> _native.DecodeCall:
        blocks = self._geometry.max_blocks
        args = _native.ExchangeArgs(
            call=describe(call),
            recv_buffers=memory.addresses,
            layout=memory.place(layout),
            **more,
        )
        return _native.DecodeCall(
            self._launcher.endpoint,
            fixed,
            args,
            call.signature.operation not in COMBINES,
            blocks if call.may_use_all_sms or call.is_low_latency else min(call.num_sms, blocks),
            self._geometry.programmatic_launch,
        )

    # ---- Masks

    def start_afresh(self, rendezvous_id: int) -> int:
        """Forget the masks, as the device is about to. Returns the epoch for it to start from."""
        self._masked, self._first_epoch = frozenset(), first_epoch(rendezvous_id)
        return self._first_epoch

    def set_masked(self, rank: int, is_masked: bool) -> None:
        self._masked = self._masked | {rank} if is_masked else self._masked - {rank}
        self._launcher.launch_mask(rank=rank, is_masked=is_masked)

    def restart(self, handshake_epoch: int) -> None:
        slots = _native.RECV_SLOTS
        self._first_epoch = (self._first_epoch // slots * slots + _RESTART_EPOCHS) % _EPOCHS
        self._masked = frozenset()
        self._launcher.launch_mask(
            restarts=True, epoch=handshake_epoch, recv_buffer_epoch=self._first_epoch
        )

    def query_masked(self, status: Tensor) -> None:
        self._launcher.launch_mask(status=status.data_ptr())


def _elastic_layout(
    call: Call, form: Form, shape: ExpertShape, sharing: Sharing, max_tokens: int
) -> SlotLayout:
    shape = shape._replace(max_tokens=max_tokens)
    row_bytes, scale_bytes = (kind.num_bytes if kind else 0 for kind in form.types[:2])
    if call.signature.operation in COMBINES:
        has_partial_sums = call.signature.operation != Sums.UNROUNDED
        return slot_layout.combine_layout(shape, row_bytes, has_partial_sums, sharing)
    return slot_layout.dispatch_layout(shape, row_bytes, scale_bytes, sharing)
