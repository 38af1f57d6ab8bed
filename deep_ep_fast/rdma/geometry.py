"""Where rows enter each node, and how the staging is divided. The same on all ranks."""

import itertools
from collections.abc import Sequence
from functools import cached_property

from deep_ep_reference import Call, Topology

from ..cuda import _native
from ..cuda.geometry import MAX_TOKEN_BYTES, Geometry, MoveGrid, round_up, warp_buffer_bytes

_SMALLEST_STAGING_BYTES, _STAGING_BYTES_PER_NODE = 160 << 20, 16 << 20
_MAX_SUMMED_TOKEN_BYTES = 257 << 10  # The widest float32 row, and its weights.
_PUT_BYTES = 128 << 10  # A chunk's worth, if each token goes to the node.
_USUAL_NODES_PER_TOKEN = 4
_FEW_SLOTS, _MOST_SLOTS = 4, _native.MAX_CHUNK_SLOTS
# How far behind the first each stage runs, as a share of the slots. Most goes to the put.
_SCATTER_LAGS = (0, 0.45, 0.85, 0.95)
_GATHER_LAGS = (0, 0.04, 0.14, 0.16, 0.84)
_GATHER_WARPS, _FEWEST_WARPS = 128, 6  # In all, and in a block.


class RdmaGeometry:
    def __init__(self, topology: Topology) -> None:
        self.topology, self._nodes = topology, topology.nodes
        self._node_of, self._local = zip(*topology.places, strict=True)

    def gateway(self, source: int, node: int) -> int:
        members = self._nodes[node]
        return members[self.topology.places[source][1] % len(members)]

    @cached_property
    def channel_sources(self) -> dict[int, list[int]]:
        """The sources whose rows each rank takes into its node, beginning with itself."""
        channel_sources = {rank: [rank] for node in self._nodes for rank in node}
        for source, node in itertools.product(sorted(channel_sources), range(len(self._nodes))):
            if node != self._node_of[source]:
                channel_sources[self.gateway(source, node)].append(source)
        return channel_sources

    def topology_table(self, pes: Sequence[int]) -> _native.TopologyTable:
        rank, ranks = self.topology.rank, range(self.topology.num_ranks)
        home, sources = self._node_of[rank], self.channel_sources
        neighbours = sorted(ranks, key=lambda other: self._node_of[other] != home)
        gateways = [self.gateway(source, home) for source in ranks]
        own_gateways = [self.gateway(rank, node) for node in range(len(self._nodes))]
        return _native.TopologyTable(
            pe=pes,
            node=[self._node_of[other] for other in ranks],
            local=[self._local[other] for other in ranks],
            place=[neighbours.index(other) for other in ranks],
            gateway=gateways,
            channel=[sources[gateway].index(source) for source, gateway in enumerate(gateways)],
            own_gateway=own_gateways,
            own_channel=[sources[gateway].index(rank) for gateway in own_gateways],
            first_member=[0, *itertools.accumulate(map(len, self._nodes))],
            members=list(itertools.chain(*self._nodes)),
            neighbours=neighbours,
            channel_sources=sources[rank],
        )

    @cached_property
    def staging_bytes(self) -> int:
        """Whatever the number of tokens. Two slots of the widest token always fit."""
        widest = (
            self._slot_bytes([MAX_TOKEN_BYTES], 1, is_gather=False),
            self._slot_bytes([_MAX_SUMMED_TOKEN_BYTES], 1, is_gather=True),
        )
        usual = max(_SMALLEST_STAGING_BYTES, len(self._nodes) * _STAGING_BYTES_PER_NODE)
        return max(usual, 2 * max(widest))

    @property
    def region_bytes(self) -> int:
        offset = _native.staging_offset(self.topology.num_ranks, True)
        return offset + _native.CHUNK_FLAGS_BYTES + self.staging_bytes

    def chunks(self, field_bytes: Sequence[int], is_gather: bool) -> _native.ChunkLayout:
        num_nodes = len(self._nodes)
        wanted = _PUT_BYTES * max(1, num_nodes // _USUAL_NODES_PER_TOKEN) // sum(field_bytes)
        for tokens in range(min(max(wanted, 1), _native.MAX_CHUNK_TOKENS), 0, -1):
            slots = self.staging_bytes // self._slot_bytes(field_bytes, tokens, is_gather)
            if slots >= _FEW_SLOTS:
                break
        slots = min(
            slots, _MOST_SLOTS, _native.MAX_LINK_SLOTS // max(num_nodes, self._most_channels)
        )
        rows, send_buffer, recv_buffer = self._areas(field_bytes, tokens, is_gather)
        recv_buffer_offset = slots * num_nodes * send_buffer
        return _native.ChunkLayout(
            tokens=tokens,
            slots=slots,
            lags=[int(slots * share) for share in (_GATHER_LAGS if is_gather else _SCATTER_LAGS)],
            rows_bytes=rows,
            send_buffer_bytes=send_buffer,
            recv_buffer_bytes=recv_buffer,
            recv_buffer_offset=recv_buffer_offset,
            sums_offset=recv_buffer_offset + slots * self._most_channels * recv_buffer,
        )

    @cached_property
    def _most_channels(self) -> int:
        return max(map(len, self.channel_sources.values()))

    def _areas(
        self, field_bytes: Sequence[int], tokens: int, is_gather: bool
    ) -> tuple[int, int, int]:
        rows = round_up(sum(round_up(tokens * size, 16) for size in field_bytes))
        if not is_gather:
            return rows, _native.MANIFEST_BYTES + rows, _native.MANIFEST_BYTES + rows
        recv_buffer = _native.REQUEST_BYTES + (1 + max(map(len, self._nodes))) * rows
        return rows, _native.REQUEST_BYTES, recv_buffer

    def _slot_bytes(self, field_bytes: Sequence[int], tokens: int, is_gather: bool) -> int:
        """Of one slot of every link."""
        rows, send_buffer, recv_buffer = self._areas(field_bytes, tokens, is_gather)
        return (
            len(self._nodes) * (send_buffer + rows * is_gather) + self._most_channels * recv_buffer
        )


def chunk_grid(geometry: Geometry, call: Call, is_gather: bool) -> MoveGrid:
    blocks, warps = min(call.num_sms, geometry.max_blocks), _native.RDMA_THREADS // 32
    if is_gather:  # With more warps, so many chunks are under way that their stages collide.
        warps = min(warps, max(_FEWEST_WARPS, _GATHER_WARPS // blocks))
    buffer_bytes = warp_buffer_bytes(geometry.shared_bytes, warps)
    return MoveGrid(blocks, 32 * warps, warps * buffer_bytes, buffer_bytes)
