"""DeepEP 2.5's way to declare spare slots before their buffer exists."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError


class BufferAllocator:
    """A list of tensors that the constructor of an `EPBuffer` makes real, filled with zeros.

    They are ordinary tensors then. The `lb_` calls take any others as well.

    Attributes:
        num_bytes: Of all its tensors.
        materialized: Whether a buffer has taken it.
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self.num_bytes, self.materialized = 0, False

    def allocate(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        """Adds a tensor to the list.

        Args:
            shape: Its sizes, such as `[B, in, out]`.
            dtype: Its type.

        Returns:
            A meta tensor. That same object later lies on the buffer's device. Until then, make no
            view of it.

        Raises:
            ArgumentError: A buffer has taken the list already.
        """
        self._check_unused()
        self._tensors.append(tensor := torch.empty(shape, dtype=dtype, device="meta"))
        self.num_bytes += tensor.nbytes
        return tensor

    def _materialize(self, device: torch.device) -> None:
        for tensor in self._tensors:
            real = torch.empty_like(tensor, device=device)
            real.view(-1).view(torch.uint8).zero_()  # Torch cannot fill every one-byte type.
            torch.utils.swap_tensors(tensor, real)
        self._tensors, self.materialized = [], True

    def _check_unused(self) -> None:
        if self.materialized:
            raise ArgumentError("an EPBuffer has taken this BufferAllocator. Make a new one.")
