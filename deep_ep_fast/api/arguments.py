"""Checks arguments, and brings ordinary variation into the one form that backends take."""

import math
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError, CapacityError, Routing, Signature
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
MARK_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)

Shape = tuple[int | str, ...]  # A string names a size that may be anything.
Types = Collection[torch.dtype]  # If it is empty, any type will do.


def whole_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    if type(value) is int and least <= value <= most:
        return value
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        number = operator.index(number)
    except TypeError:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}.")
    return within_limit(name, number, most)


def within_limit(what: str, value: int, limit: float) -> int:
    if value > limit:
        raise CapacityError(f"{what} is {value:,}, and the limit is {limit:,}.")
    return value


def expert_count(value: object, num_ranks: int) -> int:
    count = whole_number("num_experts", value, 1)
    within_limit("the number of experts", count, MAX_EXPERTS)
    if count % num_ranks != 0:
        raise ArgumentError(
            f"{count} experts cannot be divided evenly among {num_ranks} ranks. Pad them to "
            f"{count + -count % num_ranks} with experts that get no tokens."
        )
    return count


def check_handle(handle: object, kind: type, maker: str) -> None:
    """`kind` is the class of the handles that the method `maker` returns."""
    if not isinstance(handle, kind):
        raise ArgumentError(f"handle must be what {maker} returned, not {type(handle).__name__}.")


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
        return tensor is not None and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    except (AttributeError, RuntimeError):
        return "no dense tensor"


def biases_in(bias: Any) -> tuple[Any, ...]:
    if not isinstance(bias, (tuple, list)):
        return () if bias is None else (bias,)
    if len(bias) > 2:
        raise ArgumentError(f"bias must be one tensor or two, not {len(bias)}.")
    return tuple(one for one in bias if one is not None)


# ---- The checks


class TensorChecks:
    """The checks of one call, whose tensors must all be on `device`.

    None copies, so that a refused call allocates nothing. `dense` follows the last of them.
    """

    def __init__(self, device: torch.device | None, names: Mapping[str, str] | None = None) -> None:
        """`names` has the caller's names of the arguments, where they differ."""
        self._device, self._names = device, names or {}

    def dispatched(self, x: object, num_tokens: int | str) -> None:
        if not isinstance(x, tuple | list):
            rows = self._rows("x", x, num_tokens)
            if rows.element_size() != 1:
                name = self._names.get("x", "x")
                check_type(name, rows.dtype, SUMMED_TYPES, ", or of a one-byte type such as FP8")
            return
        if len(x) != 2:
            raise ArgumentError(f"x must be a tensor or a pair (data, scales), not {len(x)} items.")
        rows = self._rows("x[0]", x[0], num_tokens)
        if rows.element_size() != 1:
            raise ArgumentError(
                f"{self._names.get('x', 'x[0]')} comes with scales, so it must be of a one-byte "
                f"type such as FP8, not {rows.dtype}."
            )
        is_flat = isinstance(x[1], Tensor) and x[1].dim() == 1
        scales = self.tensor("x[1]", x[1], (len(rows),) if is_flat else (len(rows), "scales"))
        num_bytes = scales.shape[1:].numel() * scales.element_size()
        within_limit("the size of a token's scales in bytes", num_bytes, MAX_SCALE_BYTES)

    def combined(self, x: object, num_rows: int, biases: Sequence[object], num_tokens: int) -> None:
        rows = self._rows("x", x, num_rows, SUMMED_TYPES)
        for bias in biases:
            self.tensor("bias", bias, (num_tokens, rows.shape[1]), [rows.dtype])

    def expert_ids(self, topk_idx: object, num_tokens: int | str) -> Tensor:
        ids = self.tensor("topk_idx", topk_idx, (num_tokens, "top-k"), INDEX_TYPES)
        within_limit("the number of tokens", ids.shape[0], MAX_TOKENS)
        within_limit("top-k", ids.shape[1], MAX_TOPK)
        return ids

    def weights(self, topk_weights: object, shape: Shape) -> None:
        if topk_weights is not None:
            weights = self.tensor("topk_weights", topk_weights, shape, WEIGHT_TYPES)
            within_limit("top-k", weights.shape[1:].numel(), MAX_TOPK)

    def stats(self, name: str, given: object, shape: Shape) -> None:
        if given is not None:
            check_writable(name, self.tensor(name, given, shape, INDEX_TYPES))

    def _rows(self, name: str, value: object, count: int | str, types: Types = ()) -> Tensor:
        rows = self.tensor(name, value, (count, "hidden"), types)
        if isinstance(count, str):
            within_limit("the number of tokens", rows.shape[0], MAX_TOKENS)
        if within_limit("the hidden size", rows.shape[1], MAX_HIDDEN) == 0:
            raise ArgumentError(f"{self._names.get(name, name)} has a hidden size of 0.")
        return rows

    def tensor(self, name: str, value: object, shape: Shape, types: Types = ()) -> Tensor:
        name = self._names.get(name, name)
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            found = value.layout if isinstance(value, Tensor) else type(value).__name__
            raise ArgumentError(f"{name} must be a dense tensor, not {found}.")
        if value.device != self._device:
            raise ArgumentError(
                f"{name} is on {value.device}, but this call runs on {self._device}."
            )
        sizes = list(value.shape)
        if len(sizes) != len(shape) or not all(map(_fits, sizes, shape)):
            wanted = ", ".join(map(str, shape))
            raise ArgumentError(f"{name} must have the shape [{wanted}], not {sizes}.")
        check_type(name, value.dtype, types)
        return value


def _fits(size: int, wanted: int | str) -> bool:
    return size == wanted or isinstance(wanted, str)


def check_type(name: str, actual: torch.dtype, types: Types, more: str = "") -> None:
    if types and actual not in types:
        accepted = " or ".join(str(dtype).removeprefix("torch.") for dtype in types)
        raise ArgumentError(f"{name} must be {accepted}{more}, not {actual}.")


def check_writable(name: str, tensor: Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if not tensor.is_contiguous() and any(size > 1 and stride == 0 for size, stride in steps):
        raise ArgumentError(f"{name} is written to, so it cannot be a broadcast view.")


def describe(name: str, checked: Sequence[Any], num_experts: int) -> tuple[Signature, Form]:
    """Of a throughput call: what all ranks must agree on, and the types that a backend gets.

    `checked` are its rows, scales, ids and weights.
    """
    rows, scales, ids, weights = types = list(field_types(checked))
    assert rows is not None
    signature = Signature(name, "", rows.shape[0], rows.dtype, num_experts=num_experts)
    if scales is not None:
        signature = signature._replace(num_scales=math.prod(scales.shape), scale_type=scales.dtype)
    if weights is not None:
        types[3] = weights._replace(dtype=torch.float32)
        signature = signature._replace(topk=math.prod(weights.shape), weight_type=torch.float32)
    if ids is not None:
        signature = signature._replace(topk=ids.shape[0], index_type=ids.dtype)
    return signature, Form(types)


# ---- What backends take


def dense_request(request: Request) -> Request:
    """The same object, if none of its tensors needs a copy. An `out` that does is left out."""
    routes, biases, out = request.routes, request.biases, request.out
    if out is not None and not _is_dense(out):
        check_writable("out", out)
        request = request._replace(out=None)
    given = [*request[:4], *biases]
    types = [None, None, None, torch.float32, *[None] * len(biases)]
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
    if _is_dense(tensor):
        return tensor
    # Torch cannot copy every one-byte type.
    bits = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    return bits.clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def _is_dense(tensor: Tensor) -> bool:
    """Contiguous, and aligned for 16-byte loads."""
    return tensor.is_contiguous() and not (tensor.data_ptr() % 16 or tensor.is_neg())
