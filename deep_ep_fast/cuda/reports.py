"""Translates between the kernels' words and the signatures and errors of the backend interface."""

import zlib

import torch

from deep_ep_reference import (
    BARRIER,
    CACHED_ELASTIC_DISPATCH,
    COMPACT_DISPATCH,
    DEFERRED_BIAS,
    EXPANDED_DISPATCH,
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    ArgumentError,
    CapacityError,
    Cast,
    EPError,
    Signature,
    Sums,
    validation,
)

from ..interface import CACHED_DISPATCH, COMBINE, DISPATCH
from ..policy import LABELS
from ..routes import MAX_DECODE_TOKENS
from . import _native
from ._native import ErrorCode, FailureKind

OPERATIONS = (
    "start-up",
    DISPATCH,
    CACHED_DISPATCH,
    COMBINE,
    LOW_LATENCY_DISPATCH,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_BARRIER,
    COMPACT_DISPATCH,
    EXPANDED_DISPATCH,
    CACHED_ELASTIC_DISPATCH,
    *(sums.value for sums in Sums),
    BARRIER,
)
_MASKS_RANKS = (
    "it has masked ranks, but this call needs all of them. Call recover() on all ranks, or use "
    f"on_timeout='mask' with a num_max_tokens_per_rank of at most {MAX_DECODE_TOKENS}."
)


def _code(name: object) -> int:
    return zlib.crc32(str(name).encode())


_TYPES = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
_DEFERRED = [DEFERRED_BIAS + sums.value for sums in Sums]
_NAMES = {_code(name): name for name in (None, *LABELS, *OPERATIONS, *_DEFERRED, *Cast, *_TYPES)}


def learn_name(name: str) -> None:
    """So that an error can give it, and not its code."""
    _NAMES[_code(name)] = name


def encode(signature: Signature) -> tuple[int, ...]:
    """Sizes stand for themselves. The limits keep them far below the codes of names."""
    return tuple(value if isinstance(value, int) else _code(value) for value in signature)


def lasting_error(report: _native.Report, has_rebuilding_peer: bool) -> EPError:
    kind, declarer, missing = report.blame()
    operation = str(_NAMES.get(report.operation))
    if kind == FailureKind.REJECTED:
        return rejection(report)
    # With a rebuilding peer, some rank's host has cut short a wait that could only time out.
    if kind == FailureKind.INTERRUPTED and not has_rebuilding_peer:
        return validation.interrupted(operation, declarer)
    if kind == FailureKind.OVERRUN:
        return CapacityError(
            f"{operation} on rank {declarer}: graph replays left a hook outstanding for more than "
            f"{_native.RECV_SLOTS} calls, or ran one without its call. Replay each captured hook "
            "once after its call."
        )
    if kind == FailureKind.UNMAPPED:
        return CapacityError(
            f"{operation} on rank {declarer}: the graph uses memory that was shared while "
            f"{validation.name_ranks(missing)} was masked. Warm up and capture it again."
        )
    return validation.timed_out(operation, missing, report.timeout_ns / 1e9, declarer)


def rejection(report: _native.Report) -> EPError:
    """Validates the reported headers as the reference does, so that both give the same error."""
    members = report.members()
    error = validation.validate({rank: _header(report, rank, False) for rank in members})
    # Rows are counted only once the ranks agree.
    error = error or validation.validate({rank: _header(report, rank, True) for rank in members})
    return error or EPError("a kernel rejected a call without a reason. Please report this.")


def _header(report: _native.Report, rank: int, has_counts: bool) -> validation.Header:
    raw = report.header(rank)
    signature = validation.describe(_NAMES.get(word, word) for word in raw.signature)
    refusal = None
    if raw.error_code == ErrorCode.HOST_ERROR:
        refusal = raw.details[0], report.reason(rank).decode(errors="ignore")
    elif raw.error_code == ErrorCode.BAD_EXPERT_ID:
        token, slot, value = raw.details
        num_experts = raw.signature[Signature._fields.index("num_experts")]
        refusal = validation.pack_error(
            validation.bad_expert_id(token, slot, value, num_experts, signature[0])
        )
    elif raw.error_code == ErrorCode.MASKS_RANKS:
        refusal = validation.pack_error(ArgumentError(_MASKS_RANKS))
    elif raw.error_code == ErrorCode.BAD_PLAN:
        refusal = validation.pack_error(validation.empty_plan())
    elif has_counts and 0 < raw.fixed_rows < report.arriving_rows(rank):
        overflow = validation.too_few_rows(report.arriving_rows(rank), raw.fixed_rows)
        refusal = validation.pack_error(overflow)
    return validation.Header(signature, bool(raw.syncs), raw.plan_id, refusal)
