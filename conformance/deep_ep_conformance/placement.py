"""Where and how a case's tensors are stored while its calls are made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .results import bits_of
from .values import Inputs


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill new tensors with NaN or the largest integer, so that an unwritten result shows."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # The public setter takes seconds to import.
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on)


class InputGuard:
    """Puts inputs on the device, and later checks that no call has changed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._placed: list[tuple[Tensor, Tensor]] = []  # Each input, and what it must still hold.

    def place_on_device(self, given: Inputs, form: str) -> Inputs:
        def place(tensor: Tensor) -> Tensor:
            placed = in_form(bits_of(tensor).to(self._device, copy=True).flatten(0, -2), form)
            self._placed.append((placed.unflatten(0, tensor.shape[:-1]).view(tensor.dtype), tensor))
            return self._placed[-1][0]

        fields: dict[str, Any] = {
            name: place(value) if isinstance(value, Tensor) else value
            for name, value in vars(given).items()
        }
        fields["biases"] = [place(bias) for bias in given.biases]
        return Inputs(**fields)

    def check_unchanged(self) -> None:
        for placed, original in self._placed:
            assert torch.equal(bits_of(placed).cpu(), bits_of(original)), "an input was modified"


def in_form(tensor: Tensor, form: str) -> Tensor:
    """The same values, laid out differently in memory."""
    rows, columns = tensor.shape
    if form == "strided":
        return tensor.new_zeros(2 * rows, 2 * columns + 1)[::2, 1::2].copy_(tensor)
    if form == "column-major":
        return tensor.new_zeros(columns, rows + 3).T[:rows].copy_(tensor)
    if form == "misaligned":
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(rows, columns).copy_(tensor)
    if form == "broadcast" and bool((tensor == tensor[:1]).all()):
        return tensor[:1].expand(rows, columns)
    return tensor
