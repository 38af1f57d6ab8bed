"""Two faults on CPU ranks, with the messages that a real job would get."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import Buffer, CheckFailed, PeerTimeout
from ..cuda.backend import FastBackend
from ..diagnosis import flight_recorder
from .stand_in import StandIn

_TOKENS, _HIDDEN, _EXPERTS_PER_RANK, _TOPK = 32, 256, 2, 2
# What the faulty rank sleeps past the timeout, so that its peers' report finds it asleep.
_REPORT_SECONDS = 3


def main(timeout: float, _device: torch.device) -> None:
    """The last rank is at fault. Rank 0 prints, and shows its log."""
    logger, is_first = logging.getLogger("deep_ep_fast"), dist.get_rank() == 0
    logger.addHandler(_Quoting() if is_first else logging.NullHandler())
    logger.propagate = False
    # Reports skip the package's own lines. This folder plays the user's program, so they give its.
    here, (_, *others) = Path(__file__).parent, flight_recorder._OUR_FILES
    library = (str(part) for part in here.parent.iterdir() if part != here)
    vars(flight_recorder)["_OUR_FILES"] = (*library, *others)
    say = _print if is_first else lambda _: None
    for rehearse in (_late_rank, _cut_link):
        rehearse(timeout, say)


def _late_rank(timeout: float, say: Callable[[str], None]) -> None:
    culprit = dist.get_world_size() - 1
    say(f"1. Rank {culprit} is stuck while it loads a batch. The timeout is {timeout:g} s.")
    patient = timeout + 10 * _REPORT_SECONDS
    first = Buffer(dist.group.WORLD, backend="reference", on_timeout="raise", timeout=patient)
    # The first wait to run out ends all of them. That should be rank 0's, whose report is shown.
    own = timeout if dist.get_rank() == 0 else timeout + _REPORT_SECONDS
    buffer = Buffer(dist.group.WORLD, backend="reference", on_timeout="raise", timeout=own)
    wanted = _step(first)
    if dist.get_rank() == culprit:
        _load_batch(timeout + _REPORT_SECONDS)
    try:
        _step(buffer)
    except PeerTimeout as error:
        _expect(error.missing_ranks == [culprit], f"the report names {error.missing_ranks}")
        say(f"The call raised that PeerTimeout, with missing_ranks == {error.missing_ranks}.")
    else:
        _expect(False, "no call timed out")
    first.recover()
    _expect(torch.equal(_step(first), wanted), "the step after recover() is wrong")
    say("OK: all ranks called recover(), and the next step was right.\n")
    buffer.destroy()
    first.destroy()


def _cut_link(timeout: float, say: Callable[[str], None]) -> None:
    culprit, group = dist.get_world_size() - 1, dist.group.WORLD
    assert group is not None
    say(f'2. The link from rank {culprit} to rank 0 fails, under on_timeout="fallback".')
    say("A second reference stands in for the fast path.")
    first = Buffer(group, backend="reference", on_timeout="fallback")
    wanted, stand_in = _step(first), StandIn(group, first._session.topology)
    first._session.fast = cast(FastBackend, stand_in)
    first._session.monitor.rank_state.kernel_status = stand_in.launcher.kernel_status
    buffer = Buffer(group, backend="fast", on_timeout="fallback", timeout=timeout)

    def step_runs_on(backend: str) -> None:
        _expect(torch.equal(_step(buffer), wanted), f"a step on the backend {backend} is wrong")
        _expect(buffer.backend == backend, f"the backend is {buffer.backend}, not {backend}")

    step_runs_on("fast")
    stand_in.deaf_to = culprit if dist.get_rank() == 0 else None
    step_runs_on("reference")
    say(f"OK: nothing was raised, and the step gave the same bits. The backend: {buffer.backend}.")
    stand_in.deaf_to = None
    buffer.recover()
    step_runs_on("fast")
    say(f"OK: the link was mended, and all ranks called recover(). The backend: {buffer.backend}.")
    buffer.destroy()
    first.destroy()


def _load_batch(seconds: float) -> None:
    time.sleep(seconds)


def _step(buffer: Buffer) -> Tensor:
    """Always the same tokens, through experts that double them."""
    random = torch.Generator().manual_seed(dist.get_rank())
    num_experts = _EXPERTS_PER_RANK * dist.get_world_size()
    x = torch.randn(_TOKENS, _HIDDEN, generator=random).bfloat16()
    weights, ids = torch.rand(_TOKENS, num_experts, generator=random).topk(_TOPK)
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
    rows, *_, handle, _ = buffer.dispatch(
        x, None, per_rank, per_node, in_rank, per_expert, ids, weights
    )
    assert isinstance(rows, Tensor) and handle is not None
    return buffer.combine(2 * rows, handle)[0]


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(f"on rank {dist.get_rank()}, {otherwise}.")


def _print(text: str) -> None:
    print(text, flush=True)


class _Quoting(logging.Handler):
    """Sets the library's messages apart from the rehearsal's own."""

    def emit(self, record: logging.LogRecord) -> None:
        _print("".join(f"  | {line}\n" for line in record.getMessage().splitlines()).rstrip())
