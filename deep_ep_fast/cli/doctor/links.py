"""Measures each kind of link, within a node and between nodes, and names NVSHMEM's transport."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Buffer
from ...rdma.nvshmem import library
from ..timing import time_calls
from .findings import Finding

_TOKENS, _HIDDEN, _REPEATS = 4096, 7168, 20
_WITHIN, _BETWEEN = "in a node", "across nodes"


class Survey:
    """What this rank has found. `places` has each rank's host and GPU."""

    def __init__(self, device: torch.device, places: Sequence[Sequence[str]]) -> None:
        self._device = device
        self._shares_gpus = len({gpu for _, gpu in places}) < len(places)
        self._is_one_host = len({host for host, _ in places}) == 1
        self.figures: dict[str, tuple[float, float]] = {}  # By link: bytes a second, and seconds.
        self.transport: list[Finding] = []

    def run(self, buffer: Buffer) -> None:
        """Collective. All ranks send at once, each to one other, as they load the links in use."""
        nodes, rank = list(map(list, buffer._session.topology.nodes)), buffer.rank
        node = next(node for node in nodes if rank in node)
        index = node.index(rank)
        if len(nodes) == 1:
            if len(node) > 1:
                self._measure(_WITHIN, buffer, (rank + 1) % len(node))
            return
        self.transport = [_transport()]
        following = nodes[(nodes.index(node) + 1) % len(nodes)]
        self._measure(_BETWEEN, buffer, following[index % len(following)])

        # Any call waits for the whole group, so a node's own links need a group of their own.
        # Several such groups on one GPU would each count on all of its SMs.
        nodes = [node for node in nodes if len(node) > 1][: 1 if self._shares_gpus else None]
        groups = [dist.new_group(node, timedelta(seconds=buffer.timeout)) for node in nodes]
        if node in nodes:
            group, backend, timeout = groups[nodes.index(node)], buffer.backend, buffer.timeout
            local = Buffer(group, backend=backend, timeout=timeout, on_timeout="raise", node_id=0)
            try:
                self._measure(_WITHIN, local, (index + 1) % len(node))
            finally:
                local.destroy()

    def summarize(self, by_rank: Sequence[Mapping[str, Sequence[float]]]) -> list[Finding]:
        """Takes the `figures` of all ranks."""
        findings = []
        for link in (_WITHIN, _BETWEEN):
            if not (found := {rank: one[link] for rank, one in enumerate(by_rank) if link in one}):
                continue
            speed, seconds = map(statistics.median, zip(*found.values(), strict=True))
            slowest = min(found, key=lambda rank: found[rank][0])
            detail = (
                f"{speed / 1e9:.1f} GB/s a rank (rank {slowest}: {found[slowest][0] / 1e9:.1f}), "
                f"and {seconds * 1e6:.0f} us for a token's round trip"
            )
            if self._shares_gpus:
                detail = f"ranks share a GPU, so this measures no link: {detail}"
            elif link == _BETWEEN and self._is_one_host:
                detail = f"the nodes are on one host: {detail}"
            findings.append(Finding(link, "note", detail))
        return findings

    def _measure(self, link: str, buffer: Buffer, target: int) -> None:
        num_ranks, device = buffer.group_size, self._device
        x = torch.ones(_TOKENS, _HIDDEN, dtype=torch.bfloat16, device=device)
        ids = torch.full((_TOKENS, 1), target, device=device)
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_ranks)
        handle = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)[4]
        token, expert, weight = x[:1], ids[:1], torch.ones(1, 1, device=device)

        def stream() -> None:
            for _ in range(_REPEATS):
                buffer.dispatch(x, handle)

        def decode() -> None:
            for _ in range(_REPEATS):
                rows, _, routes, _, _ = buffer.low_latency_dispatch(
                    token, expert, 1, num_ranks, use_fp8=False
                )
                assert isinstance(rows, Tensor)
                buffer.low_latency_combine(rows, expert, weight, routes)

        def in_throughput_mode() -> None:
            per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(expert, num_ranks)
            for _ in range(_REPEATS):
                rows, *_, routes, _ = buffer.dispatch(
                    token,
                    None,
                    per_rank,
                    None,
                    in_rank,
                    per_expert,
                    expert,
                    weight,
                    num_worst_tokens=1,
                )
                assert isinstance(rows, Tensor) and routes is not None
                buffer.combine(rows, routes)

        speed = x.nbytes / _seconds(buffer, stream)
        trip = in_throughput_mode if buffer._session.is_rail_only else decode
        self.figures[link] = speed, _seconds(buffer, _as_graph(trip) if x.is_cuda else trip)


def _seconds(buffer: Buffer, run: Callable[[], None]) -> float:
    """For one repeat, in the best of three runs. The first also brings the ranks into step."""
    return min(time_calls(buffer, run, 3)) / _REPEATS


def _as_graph(run: Callable[[], None]) -> Callable[[], None]:
    """Eager calls would measure Python."""
    run()  # The receive buffer cannot grow during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _transport() -> Finding:
    started = library.transports()
    if "ibgda" in started:
        return Finding("transport", "ok", "IBGDA: the kernels post to the network cards")
    if not started:
        return Finding("transport", "note", "no network: NVSHMEM stores to the peers' memory")
    detail = " and ".join(sorted(started))
    if started <= {"ibrc", "ibdevx"}:
        remedy = "On Mellanox cards IBGDA is faster. NVSHMEM_DEBUG=INFO shows why it is off."
        return Finding("transport", "warning", f"{detail}, through NVSHMEM's proxy thread", remedy)
    return Finding("transport", "ok", detail)
