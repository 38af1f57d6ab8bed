"""The results of one rank, by name, and their exact comparison."""

from typing import Any

import torch
from torch import Tensor

Results = dict[str, Any]  # Of one step: tensors, lists and None.

# Only sums compute a NaN, so only their NaNs may differ in payload. The rest is compared as bytes.
_SUMS = ("combined_x", "combined_topk_weights", "combined_probs")


def first_difference(got: list[Results], wanted: list[Results]) -> str | None:
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if ours.keys() != theirs.keys():
            return f"step {index} has the results {sorted(ours)}, not {sorted(theirs)}"
        for name in theirs:
            if difference := _difference(ours[name], theirs[name], name in _SUMS):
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
    where = tuple(differs.nonzero()[0].tolist())
    return (
        f"differs in {int(differs.sum())} of {differs.numel()} elements, first at {list(where)}: "
        f"bits {int(bits_of(got)[where]):#x}, not {int(bits_of(wanted)[where]):#x}"
    )
