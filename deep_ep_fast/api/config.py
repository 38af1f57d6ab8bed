"""DeepEP's tuning object."""

from dataclasses import dataclass

from ..cuda.geometry import staging_bytes
from .arguments import whole_number


@dataclass(frozen=True)
class Config:
    """Tunes a `Buffer`'s dispatch or combine. No value changes a result.

    Args:
        num_sms: The most SMs that the call uses.
        num_max_nvl_chunked_send_tokens: No effect.
        num_max_nvl_chunked_recv_tokens: The most rows that are staged between two ranks of a node,
            for each two SMs.
        num_max_rdma_chunked_send_tokens: No effect.
        num_max_rdma_chunked_recv_tokens: No effect.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        whole_number("num_sms", self.num_sms, 1)
        for name, value in vars(self).items():
            object.__setattr__(self, name, whole_number(name, value))

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The bytes of staging that each of `num_ranks` ranks reserves, whatever `hidden_bytes`."""
        return staging_bytes(whole_number("num_ranks", num_ranks, 1))

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Always 0, since memory between nodes is taken as needed."""
        return 0
