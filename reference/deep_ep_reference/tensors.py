"""Allocating, copying and summing rows, also of types that torch has few operators for."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class RowType(NamedTuple):
    """A tensor's shape and type, but for its number of rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "RowType":
        return RowType(tensor.shape[1:], tensor.dtype)

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, num_rows: int, device: torch.device) -> Tensor:
        shape, dtype = self
        # Deterministic mode fills new tensors, which torch cannot do for every one-byte type.
        if dtype.itemsize == 1:
            return torch.empty(num_rows, *shape, dtype=torch.uint8, device=device).view(dtype)
        return torch.empty(num_rows, *shape, dtype=dtype, device=device)


Fields = Sequence[RowType | None]  # The row types of a payload's tensors.


def field_types(tensors: Iterable[Tensor | None]) -> Fields:
    return [None if tensor is None else RowType.of(tensor) for tensor in tensors]


def allocate_fields(num_rows: int, types: Fields, device: torch.device) -> list[Tensor | None]:
    return [None if kind is None else kind.allocate(num_rows, device) for kind in types]


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous [n, ...] tensor as uint8 [n, bytes a row], which every operator supports."""
    row_bytes = RowType.of(tensor).num_bytes
    if tensor.numel() == 0:
        return tensor.new_empty((len(tensor), row_bytes), dtype=torch.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).view(-1, row_bytes)


def column_major(kind: RowType, num_rows: int, device: torch.device) -> Tensor:
    """Uninitialized, with the strides (1, the rows rounded up to 4) that TMA wants of scales."""
    pitch = num_rows + -num_rows % 4
    memory = RowType((pitch,), kind.dtype).allocate(math.prod(kind.shape), device)
    return memory.as_strided((num_rows, *kind.shape), (1, pitch)[: 1 + len(kind.shape)])


def ordered_sum(
    like: Tensor, num_tokens: int, biases: Sequence[Tensor], terms: Iterable[tuple[Tensor, Tensor]]
) -> Tensor:
    """From zero, in float32: the biases, then each (tokens, rows) in turn. Rounds once."""
    total = like.new_zeros((num_tokens, like.shape[1]), dtype=torch.float32)
    for bias in biases:
        total += bias
    for tokens, rows in terms:
        # `index_add_` would not do, since on a GPU its atomics flush denormals.
        total.index_copy_(0, tokens, total.index_select(0, tokens).add_(rows))
    return total.to(like.dtype)
