"""NVSHMEM's settings, and the checks for what would make it end the process."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from deep_ep_reference import BackendUnavailable

ADVICE = (
    "Look at NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME, which must name an interface that joins the hosts, "
    "at NVSHMEM_HCA_LIST, NVSHMEM_IB_GID_INDEX and NVSHMEM_REMOTE_TRANSPORT, and at firewalls. "
    "NVSHMEM_DEBUG=INFO shows how far it gets."
)

_INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
_TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
_RDMA_DEVICES = Path("/sys/class/infiniband")


def defaults(is_one_host: bool, all_can_map: bool) -> dict[str, str]:
    """Values for the variables that the user has not set. Raises if NVSHMEM could not start."""
    # These two only speed up NVSHMEM's collectives, which the kernels do not use.
    chosen = {"NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_DISABLE_NVLS": "1"}
    if interface := "lo" if is_one_host else os.environ.get("NCCL_SOCKET_IFNAME"):
        chosen[_INTERFACE] = interface
    cards = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if all_can_map:
        chosen[_TRANSPORT] = "none"
    elif any(card.startswith(("efa", "rdmap")) for card in cards):
        chosen |= {_TRANSPORT: "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": "efa"}
    elif any(card.startswith("mlx5") for card in cards):
        chosen["NVSHMEM_IB_ENABLE_IBGDA"] = "1"  # Where it cannot start, NVSHMEM uses its proxy.
    chosen = {name: value for name, value in chosen.items() if name not in os.environ}
    _check({**os.environ, **chosen}, bool(cards), all_can_map)
    return chosen


@contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables only while NVSHMEM starts, which is when it reads them."""
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)


def _check(variables: Mapping[str, str], has_cards: bool, all_can_map: bool) -> None:
    def is_on(name: str) -> bool:
        return variables.get(name, "0").lower() not in ("", "0", "false", "no", "n", "f")

    if is_on("NVSHMEM_DISABLE_P2P"):
        raise BackendUnavailable("NVSHMEM_DISABLE_P2P is set, but the ranks of a node need it off.")
    transport = variables.get(_TRANSPORT, "ibrc").lower()
    if not all_can_map and transport == "none" and not is_on("NVSHMEM_IB_ENABLE_IBGDA"):
        raise BackendUnavailable(f"{_TRANSPORT} is none, but not all GPUs can map each other.")
    if not all_can_map and transport in ("ibrc", "ibdevx", "none") and not has_cards:
        raise BackendUnavailable(
            f"it has no RDMA network card ({_RDMA_DEVICES} is empty), and NVSHMEM needs one "
            "between nodes. In a container, pass /dev/infiniband in."
        )
    wanted = variables.get(_INTERFACE, "")
    prefixes = tuple(name.partition(":")[0] for name in wanted.removeprefix("=").split(","))
    interfaces = [name for _, name in socket.if_nameindex()]
    if not wanted.startswith("^") and not any(name.startswith(prefixes) for name in interfaces):
        raise BackendUnavailable(
            f"{_INTERFACE} is {wanted!r}, but the interfaces are {', '.join(interfaces)}."
        )
