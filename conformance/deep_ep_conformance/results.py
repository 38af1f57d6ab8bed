"""The results of one rank, by name, and their exact comparison."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Results = dict[str, Any]  # Of one step: tensors, lists and None.

# Only sums compute a NaN, so only their NaNs may differ in payload. The rest is compared as bytes.
SUMS = ("combined_x", "combined_topk_weights", "combined_probs")
_FP4_VALUES = [sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def first_difference(got: list[Results], wanted: list[Results]) -> str | None:
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if ours.keys() != theirs.keys():
            return f"step {index} has the results {sorted(ours)}, not {sorted(theirs)}"
        for name in theirs:
            if difference := _difference(ours[name], theirs[name], name in SUMS):
                return f"step {index}: {name} {difference}"
    return None


def bits_of(tensor: Tensor) -> Tensor:
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def on_cpu(tensor: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """A copy of some rows on the CPU, also of types that torch cannot index."""
    return bits_of(tensor).to("cpu", copy=True)[rows].view(tensor.dtype)


def _difference(got: Any, wanted: Any, is_sum: bool) -> str | None:
    if not isinstance(got, Tensor) or not isinstance(wanted, Tensor):
        is_same = type(got) is type(wanted) and got == wanted
        return None if is_same else f"is {got}, not {wanted}"
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}"
    differs = bits_of(got) != bits_of(wanted)
    if is_sum:
        differs &= ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return None
    where = tuple(map(int, np.unravel_index(int(differs.flatten().byte().argmax()), differs.shape)))
    ours, theirs = _value(got[where]), _value(wanted[where])
    if ours == theirs:  # Two NaNs.
        ours, theirs = (f"{ours} (bits {_bits(one[where])})" for one in (got, wanted))
    return (
        f"differs in {int(differs.sum()):,} of {differs.numel():,} elements{_region(differs)}, "
        f"first at {list(where)}: {ours}, not {theirs}"
    )


def _region(differs: Tensor) -> str:
    """The bounds of a matrix's wrong elements, which often show the cause."""
    if differs.dim() != 2 or differs.sum() == 1:
        return ""
    rows, columns = (differs.any(dim).nonzero()[:, 0].tolist() for dim in (1, 0))
    return f" (rows {rows[0]}..{rows[-1]}, columns {columns[0]}..{columns[-1]})"


def _value(element: Tensor) -> str:
    if "float4" in str(element.dtype):  # Two values in a byte, which torch cannot convert.
        byte = int(bits_of(element))
        return str(tuple(_FP4_VALUES[code] for code in (byte & 15, byte >> 4)))
    return str((element.double() if element.is_floating_point() else element).item())


def _bits(element: Tensor) -> str:
    return f"{int(bits_of(element)) % 256 ** element.element_size():#x}"
