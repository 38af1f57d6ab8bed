"""Prints a rank's memory and messages between nodes, from the layout's formulas. Needs no GPU."""

from deep_ep_fast.cuda import _native, slot_layout
from deep_ep_fast.rdma.geometry import RdmaGeometry
from deep_ep_reference import ExpertShape, Topology

TOKENS, DECODED_TOKENS, HIDDEN, EXPERTS, TOPK, RANKS_PER_NODE = 4096, 128, 7168, 256, 8, 8
HEADINGS = (
    "Ranks",
    "Region, MiB",
    "Tokens a chunk",
    "Dispatch: puts, signals",
    "Combine: puts",
    "Receive buffer, MiB",
    "With masks, MiB",
)


def row_for(num_ranks: int) -> list[str]:
    firsts = range(0, num_ranks, RANKS_PER_NODE)
    nodes = tuple(tuple(range(first, first + RANKS_PER_NODE)) for first in firsts)
    geometry, remote_ranks = RdmaGeometry(Topology(0, nodes)), num_ranks - RANKS_PER_NODE
    sent = geometry.chunks([2 * HIDDEN, 0, 8 * TOPK, 4 * TOPK], is_gather=False).tokens
    summed = geometry.chunks([2 * HIDDEN, 0, 0, 0], is_gather=True).tokens
    out, back = (-(-TOKENS // tokens) * (len(nodes) - 1) for tokens in (sent, summed))
    shape = ExpertShape(num_ranks, DECODED_TOKENS, HIDDEN, EXPERTS // num_ranks, TOPK)
    shared, isolated = (
        slot_layout.round_trip_bytes(shape, 2, slot_layout.Sharing(isolates, remote_ranks))
        for isolates in (False, True)
    )
    # A handshake takes a put for each remote rank, and a dispatch has two.
    return [
        str(num_ranks),
        f"{geometry.region_bytes >> 20:,}",
        f"{sent}, {summed}",
        f"{out + 2 * remote_ranks:,}, {out:,}",
        f"{2 * back + remote_ranks:,}",
        f"{_native.RECV_SLOTS * shared >> 20:,}",
        f"{_native.RECV_SLOTS * (num_ranks + remote_ranks) * isolated >> 20:,}",
    ]


if __name__ == "__main__":
    print("| " + " | ".join(HEADINGS) + " |")
    print("|---" * len(HEADINGS) + "|")
    for num_ranks in (16, 32, 64, 128, 256):
        print("| " + " | ".join(row_for(num_ranks)) + " |")
