"""The memory into which peers write decode calls: sharing it, and letting it grow."""

import zlib
from collections.abc import Collection
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from deep_ep_reference import Call, CapacityError, EPError, PeerTimeout, validation

from ..rdma.network import Network
from . import _native, peers, torch_calls
from .geometry import round_up, staging_bytes
from .launcher import Launcher
from .slot_layout import SLOT_GRAIN, SlotLayout, hint_for, most_remote_ranks

_Shared = tuple[frozenset[int], list[int], int]  # The last three fields of a `RecvBuffer`.


class RecvBuffer(NamedTuple):
    room: int  # For one call's layout.
    places: int  # The sources, if it isolates them as `Sharing` says; otherwise 0.
    slot_bytes: int
    absent: frozenset[int]  # The ranks that were masked when it was made.
    addresses: list[int]  # Of each rank's on this node.
    name: int  # The same on the ranks that made it together.

    def place(self, layout: SlotLayout) -> list[int]:
        """The call's `RecvLayout`."""
        offsets, pitches = layout.offsets, layout.pitches
        if self.places:
            offsets, pitches = [*layout.offsets[:3], self.places * self.room], [self.room] * 4
        return [*chain(*zip(offsets, pitches, strict=True)), *layout[2:5], self.slot_bytes]


class RecvBuffers:
    """Each is kept when a larger one is added, since graphs and pending hooks point into it."""

    def __init__(self, launcher: Launcher, network: Network | None) -> None:
        self._launcher, self._topology, self._network = launcher, launcher.topology, network
        self._buffers: list[RecvBuffer] = []
        self.num_bytes = 0  # Of all that were ever added.

    def find(
        self, needed: int, masked: frozenset[int] = frozenset(), isolates: bool = False
    ) -> RecvBuffer | None:
        """The oldest with room for `needed` bytes."""
        return next((one for one in self._usable(masked, isolates) if one.room >= needed), None)

    def provide(
        self, call: Call, needed: int, wanted: int, masked: frozenset[int], isolates: bool
    ) -> RecvBuffer:
        """Adds one if none is found, which is collective, and waits."""
        if found := self.find(needed, masked, isolates):
            return found
        if torch_calls.is_capturing():
            hint = hint_for(wanted, self._topology.num_ranks, isolates)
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
        grown = (one.room * 3 // 2 for one in self._usable(masked, isolates))
        room = round_up(max([1, wanted, *grown]), SLOT_GRAIN)
        places = self._topology.num_ranks * isolates
        slot_bytes = room * (places + most_remote_ranks(self._topology)) if isolates else room
        add = self._add if self._network is None else partial(self._add_to, self._network)
        added = RecvBuffer(room, places, slot_bytes, *add(call._replace(syncs=True), slot_bytes))
        self._buffers.append(added)
        self.num_bytes += _native.RECV_SLOTS * added.slot_bytes
        return added

    def in_staging(self) -> RecvBuffer:
        num_ranks = self._topology.num_ranks
        room = staging_bytes(num_ranks) // _native.RECV_SLOTS
        return RecvBuffer(room, 0, room, frozenset(), self._launcher.endpoint.staging(), 0)

    def whole(self) -> list[int]:
        """The names of those that this rank believes all ranks to have."""
        return [one.name for one in self._buffers if not one.absent]

    def keep_only(self, names: Collection[int]) -> None:
        """For new calls. A timeout in the midst of adding one can leave ranks in disagreement."""
        self._buffers = [one for one in self._buffers if one.absent or one.name in names]

    def _usable(self, masked: frozenset[int], isolates: bool) -> list[RecvBuffer]:
        absent = masked - {self._topology.rank}
        kind = [one for one in self._buffers if bool(one.places) == isolates]
        return [one for one in kind if one.absent <= absent]

    def _add(self, call: Call, slot_bytes: int) -> _Shared:
        launcher, rank = self._launcher, self._topology.rank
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

        handles = {peer: launcher.report.reason(peer) for peer in launcher.report.members()}
        problem = None
        for peer in handles.keys() - {rank}:
            try:
                theirs = bytes.fromhex(handles[peer].decode())
                addresses[peer] = peers.mapped(launcher.endpoint.map, theirs, timeout=call.timeout)
            except _native.CudaError as error:
                problem = CapacityError(
                    f"it cannot map the receive buffer of rank {peer}: {error}."
                )
                break
        try:
            launcher.exchange_headers(call, problem, slot_bytes)
        except CapacityError:
            for _ in range(sum(map(bool, addresses)) - 1):
                launcher.endpoint.unmap_last()
            launcher.exchange_headers(call, None, slot_bytes)  # Then no peer maps ours.
            launcher.endpoint.drop_last_recv_buffer()
            raise
        return self._absent(), addresses, zlib.crc32(b"".join(handles.values()))

    def _add_to(self, network: Network, call: Call, slot_bytes: int) -> _Shared:
        launcher, operation = self._launcher, call.signature.operation
        launcher.exchange_headers(call, None, slot_bytes)
        if absent := self._absent():
            raise CapacityError(
                f"{operation} needs more memory, which a group that spans nodes cannot add while "
                f"{validation.name_ranks(absent)} is masked. Make the largest call at the start."
            )
        launcher.drain_network(call.timeout)  # The memory may have been another group's.
        try:
            addresses = network.allocate(_native.RECV_SLOTS * slot_bytes, operation, call.timeout)
        except PeerTimeout as error:
            launcher.abandon(error)
            raise
        return absent, list(filter(None, addresses)), slot_bytes

    def _absent(self) -> frozenset[int]:
        """From the last handshake."""
        return frozenset(range(self._topology.num_ranks)) - set(self._launcher.report.members())
