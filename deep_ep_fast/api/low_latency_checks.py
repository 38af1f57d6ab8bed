"""Checks the arguments of low-latency calls. Host time counts, so verdicts on shapes are cached."""

from functools import lru_cache

import torch
from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    ArgumentError,
    Call,
    CapacityError,
    Cast,
    ExpertShape,
    Signature,
    Tallies,
    Topology,
)

from ..policy import Policy
from . import arguments
from .arguments import check_shape, check_type, tensor_on, whole_number, within_limit

_MAX_PIECES = (1 << 31) - 1  # Kernels count rows in pieces of this many channels, in 32 bits.
_PIECE_CHANNELS = 1024
_CACHED_SHAPES = 8192

NO_TALLIES = Tallies()

Kind = tuple[torch.Size, torch.dtype]


def _cast_of(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Cast:
    if not use_fp8:
        return Cast.NONE
    if not round_scale:
        if use_ue8m0:
            raise ArgumentError("use_ue8m0 keeps only the scales' exponents. Pass round_scale too.")
        return Cast.FP8
    return Cast.UE8M0 if use_ue8m0 else Cast.POWER_OF_TWO


def checked_shape(
    num_ranks: int, max_tokens: object, hidden: object, num_experts: object, topk: int
) -> ExpertShape:
    name = "num_max_dispatch_tokens_per_rank"
    max_tokens = within_limit(name, whole_number(name, max_tokens, 1), arguments.MAX_TOKENS)
    hidden = within_limit(
        "the hidden size", whole_number("hidden", hidden, 1), arguments.MAX_HIDDEN
    )
    num_experts = arguments.expert_count(num_experts, num_ranks)
    within_limit("top-k", topk, arguments.MAX_TOPK)
    pieces = max(num_experts, num_ranks * topk) * max_tokens * -(-hidden // _PIECE_CHANNELS)
    within_limit(f"max(experts, ranks * top-k) * {name} * hidden / 1024", pieces, _MAX_PIECES)
    return ExpertShape(num_ranks, max_tokens, hidden, num_experts // num_ranks, topk)


@lru_cache(_CACHED_SHAPES)
def dispatch_call(
    x: Kind,
    topk_idx: Kind,
    max_tokens: int,
    num_experts: int,
    cast_flags: tuple[bool, bool, bool],
    num_ranks: int,
    backend: str,
    policy: Policy,
) -> Call:
    _check_kind("x", x, ("tokens", "hidden"), arguments.SUMMED_TYPES)
    (num_tokens, hidden), row_type = x
    _check_kind("topk_idx", topk_idx, (num_tokens, "top-k"), arguments.INDEX_TYPES)
    shape = checked_shape(num_ranks, max_tokens, hidden, num_experts, topk_idx[0][1])
    if num_tokens > max_tokens:
        raise CapacityError(
            f"x has {num_tokens} tokens, but num_max_dispatch_tokens_per_rank is {max_tokens}. "
            "Raise it on all ranks, or split the batch."
        )
    cast = _cast_of(*cast_flags)
    return _call(LOW_LATENCY_DISPATCH, backend, policy, shape, row_type, cast)


@lru_cache(_CACHED_SHAPES)
def combine_call(
    shape: ExpertShape,
    num_tokens: int,
    x: Kind,
    topk_idx: Kind,
    topk_weights: Kind,
    out: Kind | None,
    backend: str,
    policy: Policy,
) -> Call:
    _check_kind("x", x, shape.rows, arguments.SUMMED_TYPES)
    _check_kind("topk_idx", topk_idx, (num_tokens, shape.topk), arguments.INDEX_TYPES)
    _check_kind("topk_weights", topk_weights, (num_tokens, shape.topk), arguments.WEIGHT_TYPES)
    if out is not None:
        _check_kind("out", out, (num_tokens, shape.hidden), (x[1],))
    return _call(LOW_LATENCY_COMBINE, backend, policy, shape, x[1], Cast.NONE)


def received_tally(device: torch.device, given: object, num_local: int) -> Tensor | None:
    if given is None:
        return None
    return _tally(device, "cumulative_local_expert_recv_stats", given, (num_local,))


def waited_tally(device: torch.device, name: str, given: object, group: Topology) -> Tensor | None:
    """Of a matrix, this rank's row."""
    if given is None:
        return None
    if isinstance(given, Tensor) and given.dim() == 2:
        return _tally(device, name, given, (group.num_ranks, group.num_ranks))[group.rank]
    return _tally(device, name, given, (group.num_ranks,))


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ArgumentError(f"{name} is written to, so it cannot be a broadcast view.")


def _tally(device: torch.device, name: str, given: object, shape: tuple[int, ...]) -> Tensor:
    tally = tensor_on(device, name, given)
    _check_kind(name, (tally.shape, tally.dtype), shape, arguments.INDEX_TYPES)
    check_writable(name, tally)
    return tally


def _check_kind(
    name: str, kind: Kind, shape: arguments.Shape, types: tuple[torch.dtype, ...]
) -> None:
    check_shape(name, kind[0], shape)
    check_type(name, kind[1], types)


def _call(
    operation: str,
    backend: str,
    policy: Policy,
    shape: ExpertShape,
    row_type: torch.dtype,
    cast: Cast,
) -> Call:
    signature = Signature(
        operation,
        policy.label(backend),
        shape.hidden,
        row_type,
        topk=shape.topk,
        num_experts=shape.experts_per_rank * shape.num_ranks,
        max_tokens=shape.max_tokens,
        cast=cast,
    )
    return Call(signature, policy.timeout, masks=policy.masks)
