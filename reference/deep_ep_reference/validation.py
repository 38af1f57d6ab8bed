"""How the headers that ranks exchange before a step become one error, the same on every rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .errors import (
    ArgumentError,
    BackendUnavailable,
    CapacityError,
    EPError,
    PeerTimeout,
    RankMismatch,
)
from .interface import CALLED_BY, EXPANDED_DISPATCH, Signature

TOO_MANY_EXPERTS = -0x70000001  # The id that stands for those experts of a map which fit no slot.
BAD_MAPPING = -0x70000002  # The id by which an `lb_` call reports a mapping that is out of range.
# A layer pads its experts to a multiple of the ranks, and adds this to ids that are past its own.
PAST_THE_EXPERTS = -0x60000000
SHIFTED_IDS = 1 << 24  # Larger ones are out of every range as they are, and stay.

_LOCAL_ERROR_CLASSES = (EPError, ArgumentError, CapacityError, BackendUnavailable)

_FIELD_LABELS = {
    "hidden": "hidden size",
    "row_type": "the type of x",
    "num_scales": "scales per token",
    "scale_type": "the type of the scales",
    "topk": "top-k",
    "index_type": "the type of topk_idx",
    "weight_type": "the type of topk_weights",
    "num_experts": "the number of experts",
    "max_tokens": "num_max_dispatch_tokens_per_rank",
}


class Header(NamedTuple):
    """What a rank tells its peers about a call. It holds only what JSON can carry."""

    signature: Sequence[str]
    syncs: bool
    plan_id: int = 0
    error: tuple[int, str] | None = None  # The rank's local error, from `pack_error`.


def describe(signature: Iterable[object]) -> list[str]:
    return [str(value).removeprefix("torch.") for value in signature]


def pack_error(error: EPError) -> tuple[int, str]:
    """A local error, which keeps a rank from making a call, as a class number and a text."""
    known = type(error) in _LOCAL_ERROR_CLASSES
    return _LOCAL_ERROR_CLASSES.index(type(error)) if known else 0, str(error)


def unpack_error(operation: str, rank: int, packed: tuple[int, str]) -> EPError:
    """The error that all ranks raise for the local error of `rank`."""
    error_class, reason = packed
    return _LOCAL_ERROR_CLASSES[error_class](f"{operation} on rank {rank}: {reason}")


def validate(headers: Mapping[int, Header]) -> EPError | None:
    """The local error of the lowest rank that has one, else the first mismatch, else None."""
    for rank, header in headers.items():
        if header.error is not None:
            return unpack_error(_caller(header) or header.signature[0], rank, header.error)
    lowest, first = next(iter(headers.items()))
    operation = _caller(first) or first.signature[0]
    for rank, header in headers.items():
        if (called := _caller(header) or header.signature[0]) != operation:
            return RankMismatch(
                f"rank {lowest} called {operation}, but rank {rank} called {called}. "
                "All ranks must make the same calls in the same order, also ranks without tokens."
            )
    for rank, header in headers.items():
        fields = zip(Signature._fields, first.signature, header.signature, strict=True)
        for field, ours, theirs in fields:
            if ours != theirs:
                ours, theirs = (text.partition(CALLED_BY)[0] for text in (ours, theirs))
                return RankMismatch(
                    f"{operation}: {_label(field, operation)} is {ours} on rank "
                    f"{lowest}, but {theirs} on rank {rank}. It must be the same on all ranks."
                )
    for rank, header in headers.items():
        if header.plan_id != first.plan_id:
            return RankMismatch(
                f"{operation}: rank {lowest} and rank {rank} passed handles of different "
                "dispatches. All ranks must pass the handle that one and the same dispatch gave "
                "them. If it went on without a rank, so must this call."
            )
    return None


def _caller(header: Header) -> str:
    """Kernels carry only a hash of it, which stays a number if this rank has no such layer."""
    backend = header.signature[1]
    if backend.isdigit() and backend != "0":  # That is the empty label of a refused call.
        return f"a layer whose name or number of experts this rank does not know (hash {backend})"
    return backend.partition(CALLED_BY)[2]


def _label(field: str, operation: str) -> str:
    if field == "weight_type" and operation.startswith("low_latency"):
        return "the type of per_token_scale"
    if field == "max_tokens" and not operation.startswith("low_latency"):
        return "num_max_tokens_per_rank (0 with do_cpu_sync)"
    return _FIELD_LABELS.get(field, f"the {field}")


def find_bad_id(
    topk_idx: Tensor | None, num_experts: int, is_bad: Tensor | None = None, operation: str = ""
) -> EPError | None:
    """The first id that `is_bad` marks; by default, the first out of range."""
    if topk_idx is None:
        return None
    bad = ((topk_idx < -1) | (topk_idx >= num_experts) if is_bad is None else is_bad).nonzero()
    if len(bad) == 0:
        return None
    token, slot = bad[0].tolist()
    return bad_expert_id(token, slot, int(topk_idx[token, slot]), num_experts, operation)


def bad_expert_id(
    token: int, slot: int, value: int, num_experts: int, operation: str
) -> ArgumentError:
    if value == TOO_MANY_EXPERTS:
        return ArgumentError(
            f"routing_map[{token}] names more than {slot + 1} experts. The limit is 64, or for a "
            "map from indices_to_map the K of its ids."
        )
    if value == BAD_MAPPING:
        return ArgumentError(
            "redundancy_mapping has an entry that is neither -1 nor an expert of the node."
        )
    if 0 <= (given := value - PAST_THE_EXPERTS) < SHIFTED_IDS:
        return ArgumentError(
            f"topk_idx[{token}, {slot}] is {given}, but an id must be below the layer's number of "
            "experts, or -1 for an empty slot."
        )
    found = f"topk_idx[{token}, {slot}] is {value}"
    if 0 <= value < num_experts and operation == EXPANDED_DISPATCH:
        return ArgumentError(
            f"{found}, as is an earlier slot of that token. With do_expand a token may name an "
            "expert only once: set the other slots to -1."
        )
    if 0 <= value < num_experts:
        return ArgumentError(
            f"{found}, but the handle's dispatch did not send that token to that expert. "
            "Pass the ids that were dispatched, with -1 in the slots to leave out."
        )
    return ArgumentError(
        f"{found}, but with {num_experts} experts an id must be 0..{num_experts - 1}, or -1 for "
        "an empty slot."
    )


def empty_plan() -> ArgumentError:
    return ArgumentError(
        "the handle holds no routes: its dispatch failed, or was captured in a graph that has not "
        "been replayed."
    )


def too_few_rows(num_arriving: int, fixed_rows: int) -> CapacityError:
    return CapacityError(
        f"{num_arriving} rows arrive, but num_worst_tokens is {fixed_rows}. "
        "Raise it: the sum of all ranks' token counts is always enough."
    )


def name_ranks(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


def timed_out(operation: str, missing: Sequence[int], seconds: float, waiter: int) -> PeerTimeout:
    return unexplained(
        f"{operation}: rank {waiter} waited {seconds:g} s for {name_ranks(missing)}.", missing
    )


def lost_store(operation: str, rank: int, cause: Exception) -> PeerTimeout:
    return unexplained(
        f"{operation}: rank {rank} lost the process group's store ({first_line(cause)}). "
        "The process that hosts it, usually global rank 0, has probably ended or stopped.",
        [],
    )


def unexplained(message: str, missing: Sequence[int]) -> PeerTimeout:
    """A timeout whose root cause is still to be found from the snapshots of the other ranks."""
    error = PeerTimeout(message, missing)
    error.needs_inquiry = True
    return error


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def stuck_gpu(rank: int, seconds: float) -> PeerTimeout:
    return PeerTimeout(
        f"rank {rank} waited {seconds:g} s for its own GPU, which is busy with earlier work. "
        "Look for a collective that not all ranks have joined.",
        [rank],
    )


def interrupted(operation: str, rank: int) -> PeerTimeout:
    return PeerTimeout(
        f"{operation}: rank {rank} was interrupted, has exited or has lost its GPU, and so left "
        "the call. Look at that rank's log.",
        [rank],
    )
