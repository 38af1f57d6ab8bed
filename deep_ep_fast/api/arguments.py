"""Checks arguments, and brings ordinary variation into the one form that backends take."""

import math
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError, CapacityError, Payload, Routing, Signature, Topology
from deep_ep_reference.tensors import field_types

from ..interface import Form, Request

MAX_RANKS = 512
MAX_EXPERTS = 4096
MAX_TOPK = 64
MAX_HIDDEN = 65536
MAX_TOKENS = 1 << 20
MAX_SCALE_BYTES = 1 << 19

SUMMED_TYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_TYPES = (torch.int64, torch.int32)
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MARK_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)

Shape = tuple[int | str, ...]  # A string names a size that may be anything.


def whole_number(name: str, value: Any, smallest: int | None) -> int:
    if type(value) is int and (smallest is None or value >= smallest):
        return value
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        number = operator.index(number)
    except TypeError:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}.") from None
    if smallest is not None and number < smallest:
        raise ArgumentError(f"{name} must be at least {smallest}, not {number}.")
    return number


def within_limit(what: str, value: int, limit: int) -> int:
    if value > limit:
        raise CapacityError(f"{what} is {value:,}, and the limit is {limit:,}.")
    return value


def expert_count(value: object, num_ranks: int) -> int:
    count = within_limit(
        "the number of experts", whole_number("num_experts", value, 1), MAX_EXPERTS
    )
    if count % num_ranks != 0:
        raise ArgumentError(
            f"{count} experts cannot be divided evenly among {num_ranks} ranks. Pad them to "
            f"{count + -count % num_ranks} with experts that get no tokens."
        )
    return count


def check_group(theirs: Topology, ours: Topology) -> None:
    if theirs is not ours and theirs != ours:
        raise ArgumentError(
            f"the handle is that of rank {theirs.rank} in a group with nodes {theirs.nodes}, "
            f"and this is rank {ours.rank} in one with {ours.nodes}."
        )


# ---- With `_native.kinds`, the parts of a prepared call's key. They leave faults to the checks.


def split(x: Any) -> tuple[Any, Any]:
    """Rows, and their scales."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)


def length(tensor: Any) -> int:
    try:
        num_rows: int = tensor.shape[0]
    except (AttributeError, IndexError, TypeError):
        return -1
    return num_rows


def written_kind(tensor: Any) -> Hashable:
    """Of a caller's statistics, which must be no broadcast view."""
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    except (AttributeError, RuntimeError):
        return "no dense tensor"


def biases_in(bias: Any) -> Sequence[Any]:
    return () if bias is None else bias if isinstance(bias, (tuple, list)) else (bias,)


# ---- The checks


class TensorChecks:
    """The checks of one call, whose tensors must all be on `device`.

    None copies, so that a refused call allocates nothing. `dense` follows the last of them.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def dispatched(self, x: object, num_tokens: int | str) -> Payload:
        if not isinstance(x, tuple | list):
            rows = self._rows("x", x, num_tokens, None)
            if rows.element_size() != 1:
                check_type("x", rows.dtype, SUMMED_TYPES, ", or of a one-byte type such as FP8")
            return Payload(rows)
        if len(x) != 2:
            raise ArgumentError(f"x must be a tensor or a pair (data, scales), not {len(x)} items.")
        rows = self._rows("x[0]", x[0], num_tokens, None)
        if rows.element_size() != 1:
            raise ArgumentError(
                f"x[0] comes with scales, so it must be of a one-byte type such as FP8, not "
                f"{rows.dtype}."
            )
        is_flat = isinstance(x[1], Tensor) and x[1].dim() == 1
        scales = self.tensor("x[1]", x[1], (len(rows),) if is_flat else (len(rows), "scales"))
        num_bytes = (1 if is_flat else scales.shape[1]) * scales.element_size()
        within_limit("the size of a token's scales in bytes", num_bytes, MAX_SCALE_BYTES)
        return Payload(rows, scales)

    def summed(self, x: object, num_rows: int) -> Tensor:
        return self._rows("x", x, num_rows, SUMMED_TYPES)

    def biases(self, bias: object, num_tokens: int, rows: Tensor) -> list[Tensor]:
        given = biases_in(bias)
        if len(given) > 2:
            raise ArgumentError(f"bias must be one tensor or two, not {len(given)}.")
        shape = (num_tokens, rows.shape[1])
        return [
            self.tensor("bias", tensor, shape, [rows.dtype])
            for tensor in given
            if tensor is not None
        ]

    def expert_ids(self, topk_idx: object, num_tokens: int | str) -> Tensor:
        ids = self.tensor("topk_idx", topk_idx, (num_tokens, "top-k"), INDEX_TYPES)
        within_limit("the number of tokens", ids.shape[0], MAX_TOKENS)
        within_limit("top-k", ids.shape[1], MAX_TOPK)
        return ids

    def weights(self, topk_weights: object, num_rows: int, topk: int | str | None) -> Tensor:
        """Without `topk`, one for each row."""
        shape = (num_rows,) if topk is None else (num_rows, topk)
        weights = self.tensor("topk_weights", topk_weights, shape, WEIGHT_TYPES)
        within_limit("top-k", weights.shape[1:].numel(), MAX_TOPK)
        return weights

    def marks(self, is_token_in_rank: object, num_tokens: int, num_ranks: int) -> Tensor:
        shape = (num_tokens, num_ranks)
        return self.tensor("is_token_in_rank", is_token_in_rank, shape, _MARK_TYPES)

    def expert_counts(self, per_expert: object, num_ranks: int) -> Tensor:
        counts = self.tensor("num_tokens_per_expert", per_expert, ("experts",), INDEX_TYPES)
        expert_count(counts.shape[0], num_ranks)
        return counts

    def stats(self, name: str, given: object, shape: tuple[int, ...]) -> None:
        if given is not None:
            check_writable(name, self.tensor(name, given, shape, INDEX_TYPES))

    def _rows(
        self, name: str, value: object, count: int | str, types: Collection[torch.dtype] | None
    ) -> Tensor:
        rows = self.tensor(name, value, (count, "hidden"), types)
        if isinstance(count, str):
            within_limit("the number of tokens", rows.shape[0], MAX_TOKENS)
        if within_limit("the hidden size", rows.shape[1], MAX_HIDDEN) == 0:
            raise ArgumentError(f"{name} has a hidden size of 0.")
        return rows

    def tensor(
        self, name: str, value: object, shape: Shape, types: Collection[torch.dtype] | None = None
    ) -> Tensor:
        tensor = tensor_on(self._device, name, value)
        check_shape(name, tensor.shape, shape)
        if types is not None:
            check_type(name, tensor.dtype, types)
        return tensor


def tensor_on(device: torch.device | None, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        found = value.layout if isinstance(value, Tensor) else type(value).__name__
        raise ArgumentError(f"{name} must be a dense tensor, not {found}.")
    if value.device != device:
        raise ArgumentError(f"{name} is on {value.device}, but this call runs on {device}.")
    return value


def check_shape(name: str, actual: Sequence[int], shape: Shape) -> None:
    if len(actual) != len(shape) or any(
        size != wanted and not isinstance(wanted, str)
        for size, wanted in zip(actual, shape, strict=True)
    ):
        wanted_text = ", ".join(map(str, shape))
        raise ArgumentError(f"{name} must have the shape [{wanted_text}], not {list(actual)}.")


def check_type(
    name: str, actual: torch.dtype, types: Collection[torch.dtype], more: str = ""
) -> None:
    if actual not in types:
        accepted = " or ".join(str(dtype).removeprefix("torch.") for dtype in types)
        raise ArgumentError(f"{name} must be {accepted}{more}, not {actual}.")


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ArgumentError(f"{name} is written to, so it cannot be a broadcast view.")


def describe(operation: str, checked: Payload, num_experts: int) -> tuple[Signature, Form]:
    """Of a throughput call: what all ranks must agree on, and the types that a backend gets."""
    rows, scales, ids, weights = types = list(field_types(checked))
    assert rows is not None
    types[3] = weights and weights._replace(dtype=torch.float32)
    slots = ids or weights
    signature = Signature(
        operation,
        "",
        rows.shape[0],
        rows.dtype,
        0 if scales is None else math.prod(scales.shape),
        scales and scales.dtype,
        0 if slots is None else math.prod(slots.shape),
        ids and ids.dtype,
        weights and torch.float32,
        num_experts,
    )
    return signature, Form(types)


# ---- What backends take


def is_dense(tensor: Tensor) -> bool:
    """Contiguous, and aligned for 16-byte loads."""
    return tensor.is_contiguous() and not (tensor.data_ptr() % 16 or tensor.is_neg())


def dense_request(request: Request) -> Request:
    """The same object, if none of its tensors needs a copy."""
    routes, given = request.routes, [*request[:4], *request.biases]
    types = [None, None, None, torch.float32, *[None] * len(request.biases)]
    if isinstance(routes, Routing):
        given, types = [*given, *routes[:2]], [*types, torch.bool, torch.int32]
    made = list(map(dense, given, types))
    if all(map(operator.is_, made, given)):
        return request
    rows, scales, ids, weights, *rest = made
    if isinstance(routes, Routing):
        routes, rest = Routing(rest[0], rest[1], ids, routes.fixed_rows), []
    return Request(rows, scales, ids, weights, routes, rest, *request[6:])


def dense(tensor: Any, dtype: torch.dtype | None = None) -> Any:
    """Copies only if it must. None stays None."""
    if tensor is None:
        return None
    if dtype is not None and tensor.dtype is not dtype:
        return tensor.detach().to(dtype, memory_format=torch.contiguous_format)
    if is_dense(tensor):
        return tensor
    # Torch cannot copy every one-byte type.
    bits = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    return bits.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
