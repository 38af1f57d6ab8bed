"""Checks arguments, and brings ordinary variation into the one form that backends take."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError, CapacityError, Payload, Plan, Topology

from .handle import Handle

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


def plan_of(handle: object, topology: Topology) -> Plan:
    if not isinstance(handle, Handle):
        raise ArgumentError(f"handle must be what dispatch returned, not {type(handle).__name__}.")
    check_group(handle.plan.topology, topology)
    return handle.plan


def check_group(theirs: Topology, ours: Topology) -> None:
    if theirs is not ours and theirs != ours:
        raise ArgumentError(
            f"the handle is that of rank {theirs.rank} in a group with nodes {theirs.nodes}, "
            f"and this is rank {ours.rank} in one with {ours.nodes}."
        )


def device_of(x: object) -> torch.device | None:
    """The device of a call, by its first argument. None if that is no tensor or pair."""
    first = x[0] if isinstance(x, tuple | list) and x else x
    return first.device if isinstance(first, Tensor) else None


class TensorChecks:
    """The checks of one call, whose tensors must all be on `device`.

    None copies, so that a refused call allocates nothing. `dense` follows the last of them.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self.seen: list[Tensor] = []  # The caller's own tensors.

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
        scales = self._tensor("x[1]", x[1], (len(rows),) if is_flat else (len(rows), "scales"))
        num_bytes = (1 if is_flat else scales.shape[1]) * scales.element_size()
        within_limit("the size of a token's scales in bytes", num_bytes, MAX_SCALE_BYTES)
        return Payload(rows, scales)

    def summed(self, x: object, num_rows: int) -> Tensor:
        return self._rows("x", x, num_rows, SUMMED_TYPES)

    def biases(self, bias: object, num_tokens: int, rows: Tensor) -> list[Tensor]:
        given = bias if isinstance(bias, tuple | list) else [bias]
        if len(given) > 2:
            raise ArgumentError(f"bias must be one tensor or two, not {len(given)}.")
        shape = (num_tokens, rows.shape[1])
        return [
            self._tensor("bias", tensor, shape, [rows.dtype])
            for tensor in given
            if tensor is not None
        ]

    def expert_ids(self, topk_idx: object, num_tokens: int | str) -> Tensor:
        ids = self._tensor("topk_idx", topk_idx, (num_tokens, "top-k"), INDEX_TYPES)
        within_limit("the number of tokens", ids.shape[0], MAX_TOKENS)
        within_limit("top-k", ids.shape[1], MAX_TOPK)
        return ids

    def weights(self, topk_weights: object, num_rows: int, topk: int | str | None) -> Tensor:
        """Without `topk`, one for each row."""
        shape = (num_rows,) if topk is None else (num_rows, topk)
        weights = self._tensor("topk_weights", topk_weights, shape, WEIGHT_TYPES)
        within_limit("top-k", weights.shape[1:].numel(), MAX_TOPK)
        return weights

    def marks(self, is_token_in_rank: object, num_tokens: int, num_ranks: int) -> Tensor:
        shape = (num_tokens, num_ranks)
        return self._tensor("is_token_in_rank", is_token_in_rank, shape, _MARK_TYPES)

    def expert_counts(self, per_expert: object, num_ranks: int) -> Tensor:
        counts = self._tensor("num_tokens_per_expert", per_expert, ("experts",), INDEX_TYPES)
        expert_count(counts.shape[0], num_ranks)
        return counts

    def _rows(
        self, name: str, value: object, count: int | str, types: Collection[torch.dtype] | None
    ) -> Tensor:
        rows = self._tensor(name, value, (count, "hidden"), types)
        if isinstance(count, str):
            within_limit("the number of tokens", rows.shape[0], MAX_TOKENS)
        if within_limit("the hidden size", rows.shape[1], MAX_HIDDEN) == 0:
            raise ArgumentError(f"{name} has a hidden size of 0.")
        return rows

    def _tensor(
        self, name: str, value: object, shape: Shape, types: Collection[torch.dtype] | None = None
    ) -> Tensor:
        tensor = tensor_on(self._device, name, value)
        check_shape(name, tensor.shape, shape)
        if types is not None:
            check_type(name, tensor.dtype, types)
        self.seen.append(tensor)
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


def is_dense(tensor: Tensor) -> bool:
    """Contiguous, aligned for 16-byte loads, and outside autograd."""
    return tensor.is_contiguous() and not (
        tensor.data_ptr() % 16 or tensor.requires_grad or tensor.is_neg()
    )


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copies only if it must."""
    if dtype is not None and tensor.dtype != dtype:
        return tensor.detach().to(dtype, memory_format=torch.contiguous_format)
    if is_dense(tensor):
        return tensor
    if tensor.requires_grad:
        return dense(tensor.detach())
    # Torch cannot copy every one-byte type.
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    copy = bits.clone(memory_format=torch.contiguous_format)
    return copy if bits is tensor else copy.view(tensor.dtype)


def dense_payload(
    rows: Tensor,
    scales: Tensor | None = None,
    topk_idx: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Payload:
    return Payload(
        dense(rows),
        None if scales is None else dense(scales),
        None if topk_idx is None else dense(topk_idx),
        None if topk_weights is None else dense(topk_weights, torch.float32),
    )
