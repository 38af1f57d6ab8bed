"""The host's side of the transport between nodes. sync/peers.cuh has the kernels' side."""

from collections.abc import Callable
from typing import Protocol

from deep_ep_reference import ArgumentError, StoreGroup

from ..cuda import _native


def needs_all_links(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} needs a link between every pair of ranks, but DEEP_EP_FAST_RAIL_ONLY is set. "
        "Keep to throughput mode or an ElasticBuffer, without masks, or unset it on all ranks."
    )


class Network(Protocol):
    """Built from the `Stages` of a start-up, to which it adds its own."""

    pes: list[int]  # What the kernels call each rank.
    state: int  # An address, for the kernels' side.

    def load(self, endpoint: _native.Endpoint) -> dict[str, _native.Kernel]: ...

    def allocate(self, num_bytes: int, operation: str, timeout: float) -> list[int]:
        """Where this rank sees each rank's, or 0 for a remote one. It starts on a page.

        Collective and bounded. Raises `CapacityError` on all ranks if one has no memory.
        """

    def start_afresh(self, store_group: StoreGroup) -> None:
        """No rank has a kernel running. Later collectives use this store group."""

    def release(self, has_ended: Callable[[], bool]) -> None:
        """Never waits. The allocations are in use until `has_ended()`."""
