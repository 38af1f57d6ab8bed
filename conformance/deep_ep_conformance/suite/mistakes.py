"""Tests of errors: if one rank makes a mistake, all ranks raise, and none hangs."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..buffers import Buffers, Target
from ..cases import FRONTS, LOW_LATENCY_DISPATCH, Case, Step
from ..pool import Rank

BAD_ID, ABSENCE = MISTAKES = ("an expert id out of range", "a rank that makes no call")

_TOKENS, _HIDDEN, _EXPERTS_PER_RANK = 4, 2048, 4
_TIMEOUT, _GRACE = 1.0, 5.0


def make_mistake(
    rank: Rank, target: Target, nodes: list[int], mode: str, mistake: str
) -> tuple[str | None, set[str]]:
    """Run on each rank of a new group, of which the last makes the `mistake`.

    Returns what was wrong with this rank's error, or None, and the backends that ran.
    """
    step = Step(
        LOW_LATENCY_DISPATCH,
        _HIDDEN,
        "bfloat16",
        experts_per_rank=_EXPERTS_PER_RANK,
        max_tokens=_TOKENS,
    )
    case = Case(nodes, 0, [step] if mode == "low latency" else [], is_plain=True)
    ids = torch.arange(2, device=rank.device).repeat(_TOKENS, 1)
    normal = Buffers(target, case, rank)
    _dispatcher(normal, case, mode, ids)()
    normal.check()

    is_culprit, buffers = rank.index == rank.count - 1, normal
    if mistake == ABSENCE:
        with_short_timeout = replace(target, options=target.options | {"timeout": _TIMEOUT})
        buffers = Buffers(with_short_timeout, case, rank)
    dispatch = _dispatcher(buffers, case, mode, ids)
    if is_culprit:
        ids[1, 1] = rank.count * _EXPERTS_PER_RANK
    is_absent = is_culprit and mistake == ABSENCE
    logging.disable(logging.ERROR)  # The errors are wanted here.
    problem = None if is_absent else _await_error(rank, dispatch, buffers)
    dist.barrier(rank.group)
    for used in (normal, buffers):
        used.destroy()
    logging.disable(logging.NOTSET)
    return problem, normal.backends()


def _await_error(rank: Rank, dispatch: Callable[[], Any], buffers: Buffers) -> str | None:
    start = time.monotonic()
    try:
        dispatch()
        buffers.check()
    except Exception as error:
        if f"rank {rank.count - 1}" not in str(error):
            return f"the error does not name rank {rank.count - 1}: {error!r}"
        if (seconds := time.monotonic() - start) > _TIMEOUT + _GRACE:
            return f"the error came only after {seconds:.0f} s"
        return None if torch.ones(2, device=rank.device).sum() == 2 else "the device is broken"
    return "no error was raised"


def _dispatcher(buffers: Buffers, case: Case, mode: str, ids: torch.Tensor) -> Callable[[], Any]:
    x = ids.new_zeros(_TOKENS, _HIDDEN, dtype=torch.bfloat16)
    weights, num_experts = (
        torch.ones_like(ids, dtype=torch.float32),
        case.num_ranks * _EXPERTS_PER_RANK,
    )
    if mode in FRONTS:
        elastic = buffers.elastic(Step("", 0, "", front=FRONTS[mode]))
        if mode == "hybrid":
            routing = {"topk_idx": ids, "topk_weights": weights, "num_of_experts": num_experts}
            return lambda: elastic.dispatch_with_permute(hidden=x, **routing)
        dispatch = partial(elastic.dispatch, x, ids, weights, None, num_experts, _TOKENS)
        if mode == "ep":
            return lambda: dispatch(async_with_compute_stream=True, defer_epilogue=True).wait()
        return dispatch
    buffer = buffers.classic(case)
    if mode == "low latency":
        return lambda: buffer.low_latency_dispatch(x, ids, _TOKENS, num_experts)
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
    return lambda: buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, ids, weights)
