"""Sends rows from every rank to every other and back, in both modes, and checks each pair's."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Buffer, EPError
from ...diagnosis.report import some_ranks
from .findings import Finding

_HIDDEN = 2048
_ROWS_PER_PAIR = (4, 1, 64)  # In turn, so that the rounds' chunks end in different places.
# A flag that overtakes its payload shows only now and then. The reference has no flags.
_ROUNDS = {"reference": 1, "fast": 200}

_REMEDIES = {
    "reference": "The process group itself fails. Look at GLOO_SOCKET_IFNAME and at firewalls.",
    "fast": "Look for Xid errors in dmesg and for link errors in `nvidia-smi nvlink -e`. "
    "Between nodes, run again with NVSHMEM_DEBUG=INFO. "
    "Until that is fixed, set DEEP_EP_FAST_BACKEND=reference.",
}


def try_backend(
    backend: str,
    device: torch.device,
    timeout: float,
    then: Callable[[Buffer], None] = lambda buffer: None,
) -> Finding:
    """Collective. Builds a buffer on that backend, and checks the rows of every pair of ranks.

    `then` gets the buffer before it is destroyed.
    """
    check, num_ranks = "fast path" if backend == "fast" else backend, dist.get_world_size()
    rounds = _ROUNDS[backend]
    try:
        buffer = Buffer(dist.group.WORLD, backend=backend, timeout=timeout, on_timeout="raise")
        try:
            wrong, nodes = _exchange(buffer, device, rounds), buffer._session.topology.nodes
            is_rail_only = buffer._session.is_rail_only
            then(buffer)
        finally:
            buffer.destroy()
    except EPError as error:
        return Finding(check, "failed", f"{type(error).__name__}: {error}", _REMEDIES[backend])
    if wrong.any():
        peers = some_ranks(wrong.any(0).nonzero().flatten().tolist())
        detail = f"the rows exchanged with {peers} are wrong"
        detail += f" in {int(wrong.any(1).sum())} of {rounds} rounds" * (rounds > 1)
        return Finding(check, "failed", detail, _REMEDIES[backend])
    pairs = num_ranks * (num_ranks - 1) // 2
    modes = "rail-only throughput mode is" if is_rail_only else "both modes are"
    detail = f"{modes} exact between all ranks ({pairs} pair{'s' * (pairs != 1)})"
    detail += f", on {len(nodes)} nodes" * (len(nodes) > 1) + f", in {rounds} rounds" * (rounds > 1)
    return Finding(check, "ok", detail)


def _exchange(buffer: Buffer, device: torch.device, rounds: int) -> Tensor:
    """bool `[rounds, R]`: whether that rank's rows were wrong. Each rank holds one expert."""
    rank, num_ranks = buffer.rank, buffer.group_size
    most_rows = max(_ROWS_PER_PAIR[:rounds])
    sent = torch.stack([_rows(rank, target, most_rows) for target in range(num_ranks)]).to(device)
    due = torch.stack([_rows(source, rank, most_rows) for source in range(num_ranks)]).to(device)
    targets, weights = torch.arange(num_ranks, device=device), sent.new_ones(num_ranks, 1).float()
    wrong = torch.zeros(rounds, num_ranks, dtype=torch.bool, device=device)

    for number in range(rounds):
        # Rotating the channels makes whatever an earlier round has left in a buffer wrong.
        count = _ROWS_PER_PAIR[number % len(_ROWS_PER_PAIR)]
        x, expected = (rows[:, :count].roll(number, 2).flatten(0, 1) for rows in (sent, due))
        ids = targets.repeat_interleave(count)[:, None]
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_ranks)
        rows, *_, handle, _ = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids)
        assert isinstance(rows, Tensor) and handle is not None
        results = [(rows, expected), (buffer.combine(rows, handle)[0], x)]

        if not buffer._session.is_rail_only:
            # One token for each pair, since this mode's memory grows with the square of the ranks.
            x, expected, ids = x[::count].contiguous(), expected[::count], targets[:, None]
            padded, _, routes, _, _ = buffer.low_latency_dispatch(
                x, ids, num_ranks, num_ranks, use_fp8=False
            )
            assert isinstance(padded, Tensor)
            sums = buffer.low_latency_combine(padded, ids, weights, routes)[0]
            results += [(padded[0, :num_ranks], expected), (sums, x)]
        for got, wanted in results:
            fits = got.shape == wanted.shape
            wrong[number] |= (got != wanted).reshape(num_ranks, -1).any(1) if fits else True
    buffer.check()
    return wrong.cpu()


def _rows(source: int, target: int, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(source << 16 | target)
    return torch.randn(count, _HIDDEN, generator=generator).bfloat16()
