"""The host's side of the transport between nodes. transport.cuh is the kernels' side."""

from collections.abc import Callable
from typing import Protocol

from deep_ep_reference import StoreGroup

from ..cuda import _native

KERNELS = (
    *("exchange_headers", "layout", "plan", "mask", "open_move", "scatter", "close_move"),
    *("gather_bfloat16", "gather_float16", "gather_float32", "send", "release"),
    *(
        f"{stage}_{operation}"
        for stage in ("route", "pack", "collect", "deliver")
        for operation in ("dispatch", "combine")
    ),
)


class Network(Protocol):
    """Built from the `Stages` of a start-up, to which it adds its own."""

    pes: list[int]  # What the kernels call each rank.
    state: int  # An address, for the kernels' side.

    def load(self, endpoint: _native.RdmaEndpoint) -> dict[str, _native.Kernel]: ...

    def allocate(self, num_bytes: int, operation: str, timeout: float) -> _native.Window:
        """Collective and bounded. Raises `CapacityError` on all ranks if one has no memory."""

    def start_afresh(self, store_group: StoreGroup) -> None:
        """No rank has a kernel running. Later collectives use this store group."""

    def release(self, has_ended: Callable[[], bool]) -> None:
        """Never waits. The windows are in use until `has_ended()`."""
