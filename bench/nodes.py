"""Prints a rank's memory and messages between nodes, from the layout's formulas. Needs no GPU."""

from deep_ep_fast.rdma.geometry import Geometry, round_trip_bytes
from deep_ep_reference import ExpertShape, Topology

TOKENS, DECODED_TOKENS, HIDDEN, EXPERTS, TOPK, RANKS_PER_NODE = 4096, 128, 7168, 256, 8, 8
HEADINGS = (
    "Ranks",
    "Window, MiB",
    "Tokens a chunk",
    "Dispatch: puts, flags",
    "Combine: puts, flags",
    "Receive buffer, MiB",
    "Low latency: puts, flags",
)


def row_for(num_ranks: int) -> list[str]:
    firsts = range(0, num_ranks, RANKS_PER_NODE)
    nodes = tuple(tuple(range(first, first + RANKS_PER_NODE)) for first in firsts)
    geometry, remote_ranks = Geometry(Topology(0, nodes)), num_ranks - RANKS_PER_NODE
    sent = geometry.chunks([2 * HIDDEN, 0, 8 * TOPK, 4 * TOPK], is_gather=False).tokens
    summed = geometry.chunks([2 * HIDDEN, 0, 0, 0], is_gather=True).tokens
    out, back = (-(-TOKENS // tokens) * (len(nodes) - 1) for tokens in (sent, summed))
    shape = ExpertShape(num_ranks, DECODED_TOKENS, HIDDEN, EXPERTS // num_ranks, TOPK)
    # A handshake takes a put and a flag for each remote rank, and a dispatch has two.
    return [
        str(num_ranks),
        f"{geometry.window_bytes >> 20:,}",
        f"{sent}, {summed}",
        f"{out + 2 * remote_ranks:,}, {2 * out + 2 * remote_ranks:,}",
        f"{2 * back + remote_ranks:,}, {2 * back + remote_ranks:,}",
        f"{geometry.recv_buffer_bytes(*round_trip_bytes(shape, 2)) >> 20:,}",
        f"{2 * remote_ranks}, {2 * remote_ranks}",
    ]


if __name__ == "__main__":
    print("| " + " | ".join(HEADINGS) + " |")
    print("|---" * len(HEADINGS) + "|")
    for num_ranks in (16, 32, 64, 128, 256):
        print("| " + " | ".join(row_for(num_ranks)) + " |")
