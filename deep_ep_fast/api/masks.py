"""The ranks that decoding goes on without. docs/low-latency.md describes masks."""

import torch
from torch import Tensor

from deep_ep_reference import ArgumentError

from ..runtime.session import Session, is_capturing
from . import arguments
from .arguments import TensorChecks, whole_number
from .base import BufferBase
from .compiling import outside_compiled_code


@outside_compiled_code
class Masks(BufferBase):
    """Masks are local to this rank, and shared by the group's buffers."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank for this rank's decoding, or takes it back.

        Args:
            rank_to_mask: From 0 to R - 1.
            mask: A masked rank is not sent to or waited for, and its experts add nothing.

        Raises:
            ArgumentError: There is no such rank, or a CUDA graph is being captured.
        """
        rank = whole_number("rank_to_mask", rank_to_mask, 0)
        if rank >= self.group_size:
            raise ArgumentError(f"rank_to_mask is {rank}, but there are {self.group_size} ranks.")
        session = self._session_for_masks()
        with session:
            session.set_masked(rank, bool(mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks, and clear any failure. The ranks that call this fall into step."""
        self._session_for_masks().restart()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Tells which ranks are masked, be it by the caller or by a timeout.

        Args:
            mask_status: Integer `[R]`. It gets 1 for each masked rank, and 0 for the others.
        """
        session, name = self._session, "mask_status"
        checks = TensorChecks(getattr(mask_status, "device", None))
        device = checks.tensor(name, mask_status, (self.group_size,)).device
        arguments.check_writable(name, mask_status)
        with session:
            # Each backend knows whom its own timeouts have masked.
            fast = None if self._backend == "reference" else session.fast_for(self._policy)
            device = device if fast is None else fast.device
            status = mask_status
            if (status.dtype, status.device) != (torch.int32, device) or not status.is_contiguous():
                status = torch.empty(self.group_size, dtype=torch.int32, device=device)
            (fast or session.reference).query_masked(status)
            if status is not mask_status:
                mask_status.copy_(status)
            session.monitor.log_masked_ranks()

    def _session_for_masks(self) -> Session:
        if is_capturing():
            raise ArgumentError(
                "a change of masks cannot be captured in a CUDA graph. Make it between replays, "
                "which then follow it."
            )
        return self._session
