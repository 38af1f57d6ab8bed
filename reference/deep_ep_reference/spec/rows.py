"""The two things that happen to rows: dispatch copies them, and combine sums them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Nodes = Sequence[Sequence[int]]  # The ranks of each node.

# Where a dispatch puts what one rank receives. A key starts with the source rank and the source
# token, and its value is a row of the result.
RowOf = Mapping[tuple[int, ...], int]

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Combined(NamedTuple):
    """What a combine returns on one rank."""

    combined_x: Tensor  # [T, H], of the type of `x`.
    combined_topk_weights: Tensor | None  # float32 [T, K], if weights were given.


def copy_rows(tensors: Sequence[Tensor], row_of: RowOf, num_rows: int) -> Tensor:
    """Build what one rank receives. Rows are copied bit for bit, whatever their type.

    Args:
        tensors: [T, ...] of each rank, all of one type.
        row_of: The row of the result for each token that arrives.
        num_rows: N.

    Returns:
        [N, ...] of the same type, with zeros in the rows that get no token.

    >>> copy_rows([torch.tensor([[5], [6]]), torch.tensor([[7]])], {(0, 1): 0, (1, 0): 2}, 4)
    tensor([[6],
            [0],
            [7],
            [0]])
    """
    bits = [tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]).numpy() for tensor in tensors]
    result = np.zeros((num_rows, *bits[0].shape[1:]), dtype=bits[0].dtype)
    for (source, token, *_), row in row_of.items():
        result[row] = bits[source][token]
    return torch.from_numpy(result).view(tensors[0].dtype)


def as_float32(tensor: Tensor) -> np.ndarray:
    """The values of a BF16, FP16 or FP32 tensor, which float32 holds exactly."""
    return tensor.float().numpy()


def add_up(terms: Iterable[np.ndarray], width: int) -> np.ndarray:
    """Start from +0, and add float32 [width] terms from left to right. Denormals are kept.

    Each addition rounds to float32, so the order matters:

    >>> big, one = np.float32([2**24]), np.float32([1])
    >>> add_up([big, one, -big], 1).tolist(), add_up([big, -big, one], 1).tolist()
    ([0.0], [1.0])
    """
    total = np.zeros(width, dtype=np.float32)
    with np.errstate(all="ignore"):  # Infinity and NaN are results like any other.
        for term in terms:
            total += term
    return total


def partial_sum(terms: Sequence[np.ndarray], dtype: torch.dtype) -> np.ndarray:
    """A sum that travels on as a row of `dtype`, and so is rounded to it: to nearest, ties to even.

    Args:
        terms: At least one float32 [H].
        dtype: BF16, FP16 or FP32.

    Returns:
        float32 [H], with values that `dtype` can hold.

    BF16 has 256 and 258, but not 257:

    >>> partial_sum([np.float32([256]), np.float32([1])], torch.bfloat16).tolist()
    [256.0]
    """
    return as_float32(torch.from_numpy(add_up(terms, len(terms[0]))).to(dtype))


def final_sums(terms: Sequence[Iterable[np.ndarray]], width: int, dtype: torch.dtype) -> Tensor:
    """Sum the float32 [width] terms of each of T tokens, and round to a `dtype` [T, width].

    The sign and payload of a NaN in the result are unspecified.
    """
    totals = np.zeros((len(terms), width), dtype=np.float32)
    for token, token_terms in enumerate(terms):
        totals[token] = add_up(token_terms, width)
    return torch.from_numpy(totals).to(dtype)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
