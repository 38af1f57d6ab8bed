"""One expert-parallel layer on real tokens, checked against a dense computation.

granite_slice.npz holds the inputs and the router's choices in layer 12 of IBM's
granite-3.1-1b-a400m-instruct (Apache 2.0), for 384 tokens. The experts here are small and random.
"""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor

from deep_ep_reference.rendezvous import meet_group

from .. import Buffer, CheckFailed, settings
from . import mps
from .timing import time_calls

NUM_EXPERTS = 32
_EXPERT_WIDTH = 32
_TOLERANCE = 2.0**-7  # Each rank's sum and the total are rounded to bfloat16, at 2**-8 each.
_TIMED_CALLS = 20


class _Outcome(NamedTuple):
    tokens: int
    rows: int
    slots: int
    dispatch_us: float
    combine_us: float
    error: float
    equals_reference: bool
    gpu: str | None


def main(device: torch.device) -> None:
    rank, num_ranks = dist.get_rank(), dist.get_world_size()
    x, topk_idx, topk_weights = (
        tensor.tensor_split(num_ranks)[rank].to(device) for tensor in _load_tokens()
    )
    experts_per_rank = -(-NUM_EXPERTS // num_ranks)  # Any experts past the model's get no tokens.
    shape = experts_per_rank * num_ranks, 2, x.shape[1], _EXPERT_WIDTH
    experts = torch.randn(shape, generator=torch.Generator().manual_seed(0))  # Equal on all ranks.
    experts = experts.to(device) / x.shape[1] ** 0.5

    def dispatch(buffer: Buffer) -> Any:
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, len(experts))
        return buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, topk_idx, topk_weights)

    buffer = Buffer(dist.group.WORLD)
    rows, local_ids, weights, counts, handle, _ = dispatch(buffer)
    outputs = _run_experts(experts[rank * experts_per_rank :], rows, local_ids, weights)
    with buffer.memory():  # The peers can read tensors from this pool in place.
        outputs = outputs.bfloat16()
    combined = buffer.combine(outputs, handle)[0]

    dense = _run_experts(experts, x, topk_idx, topk_weights)
    reference = Buffer(dist.group.WORLD, backend="reference")
    *expected, _, reference_handle, _ = dispatch(reference)
    expected.append(reference.combine(outputs, reference_handle)[0])
    outcome = _Outcome(
        tokens=len(x),
        rows=len(rows),
        slots=sum(counts),
        dispatch_us=_median_us(lambda: dispatch(buffer), buffer),
        combine_us=_median_us(lambda: buffer.combine(outputs, handle), buffer),
        error=float(((combined - dense).norm(dim=1) / dense.norm(dim=1)).max()),
        equals_reference=all(map(torch.equal, (rows, local_ids, weights, combined), expected)),
        gpu=str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
    )
    group, timeout = dist.group.WORLD, settings.timeout(None)
    assert group is not None
    gathered = meet_group(group, "demo", timeout).gather("demo", outcome, timeout)
    outcomes = [_Outcome(*fields) for fields in gathered]
    _verify(outcomes)
    if rank == 0:
        _print(outcomes, buffer.backend, device)


def _run_experts(experts: Tensor, rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each row's weighted sum over its top-k slots. An expert is a two-layer perceptron."""
    rows, total = rows.float(), torch.zeros(rows.shape, device=rows.device)
    for expert in ids[ids >= 0].unique().tolist():
        up, down = experts[expert]
        gate = (weights * (ids == expert)).sum(1, keepdim=True)
        total += gate * (torch.nn.functional.silu(rows @ up) @ down.T)
    return total


def _load_tokens() -> tuple[Tensor, Tensor, Tensor]:
    with np.load(Path(__file__).with_name("granite_slice.npz")) as data:
        return (
            torch.from_numpy(data["hidden_bf16_bits"]).view(torch.bfloat16),
            torch.from_numpy(data["topk_idx"]).long(),
            torch.from_numpy(data["topk_weights"]).float(),
        )


def _median_us(call: Callable[[], object], buffer: Buffer) -> float:
    return statistics.median(time_calls(buffer, call, _TIMED_CALLS)) * 1e6


def _verify(outcomes: list[_Outcome]) -> None:
    for rank, outcome in enumerate(outcomes):
        if not outcome.error <= _TOLERANCE:
            raise CheckFailed(f"rank {rank} is off the dense computation by {outcome.error:.2g}.")
        if not outcome.equals_reference:
            raise CheckFailed(f"rank {rank}'s results differ from the reference's.")


def _print(outcomes: list[_Outcome], backend: str, device: torch.device) -> None:
    place = "the CPU"
    if device.type == "cuda":
        num_gpus = len({outcome.gpu for outcome in outcomes})
        place = f"{num_gpus} x {torch.cuda.get_device_name(device)}"
        if num_gpus < len(outcomes):
            place += ", shared under MPS" if mps.is_active() else ", taking turns (no MPS)"
    console = Console(highlight=False, soft_wrap=True)
    num_tokens = sum(outcome.tokens for outcome in outcomes)
    console.print(f"{num_tokens} tokens of granite-3.1-1b-a400m, top-8 of {NUM_EXPERTS} experts")
    console.print(f"Backend: {backend}, with {len(outcomes)} ranks on {place}")

    table = Table()
    for title in ("rank", "tokens", "rows in", "expert load", "dispatch µs", "combine µs"):
        table.add_column(title, justify="right")
    mean_slots = statistics.mean(outcome.slots for outcome in outcomes)
    for rank, (tokens, rows, slots, dispatch_us, combine_us, *_) in enumerate(outcomes):
        load = f"{slots} ({slots / mean_slots:.2f}x)"
        table.add_row(*map(str, (rank, tokens, rows, load, round(dispatch_us), round(combine_us))))
    console.print(table)

    error = max(outcome.error for outcome in outcomes)
    console.print(f"OK: every token is within {error:.1e} of the dense computation.")
    if backend == "fast":
        console.print("OK: the fast path equals the reference, bit for bit.")
