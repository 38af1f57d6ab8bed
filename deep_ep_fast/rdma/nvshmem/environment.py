"""NVSHMEM's settings, and the checks for what would make it fail or end the process."""

import ctypes
import os
import re
import shutil
import socket
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from deep_ep_reference import BackendUnavailable

from .library import library

ADVICE = (
    "Look at NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME, which must name an interface that joins the hosts, "
    "at NVSHMEM_HCA_LIST, NVSHMEM_IB_GID_INDEX and NVSHMEM_REMOTE_TRANSPORT, and at firewalls. "
    "NVSHMEM_DEBUG=INFO shows how far it gets."
)

_INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
_TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
_HEAP_SIZE, _MPS_CONTROL = "NVSHMEM_SYMMETRIC_SIZE", "nvidia-cuda-mps-control"
_FROM_NCCL = {
    "NCCL_SOCKET_IFNAME": _INTERFACE,
    "NCCL_IB_GID_INDEX": "NVSHMEM_IB_GID_INDEX",
    "NCCL_IB_TC": "NVSHMEM_IB_TRAFFIC_CLASS",
    "NCCL_IB_SL": "NVSHMEM_IB_SL",
}
_RDMA_DEVICES = Path("/sys/class/infiniband")
_GDRCOPY_DEVICE, _GDRCOPY_LIBRARY = Path("/dev/gdrdrv"), "libgdrapi.so.2"
_NEEDS_NO_GDRCOPY, _ALLOWS_UNEQUAL_HOSTS = (3, 8), (3, 9)  # From these versions on.


def defaults(is_one_host: bool, all_can_map: bool) -> dict[str, str]:
    """Values for the variables that the user has not set. Raises if NVSHMEM could not start."""
    # NCCL and NVLS only speed up NVSHMEM's collectives, which the kernels do not use. NVLink
    # between hosts needs an IMEX channel, without which NVSHMEM fails instead of using the cards.
    chosen = {f"NVSHMEM_DISABLE_{feature}": "1" for feature in ("NCCL", "NVLS", "MNNVL")}
    for theirs, ours in _FROM_NCCL.items():
        if os.environ.get(theirs, "") not in ("", "-1"):  # To NCCL, -1 means the default.
            chosen[ours] = os.environ[theirs]
    if is_one_host:
        chosen[_INTERFACE] = "lo"
    drivers = {card.name: _driver_of(card) for card in sorted(_RDMA_DEVICES.glob("*"))}
    mellanox = [card for card, driver in drivers.items() if driver.startswith("mlx5")]
    if all_can_map:
        chosen[_TRANSPORT] = "none"
    elif "efa" in drivers.values():
        chosen |= {_TRANSPORT: "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": "efa"}
        chosen["FI_EFA_ENABLE_SHM_TRANSFER"] = "0"
    elif mellanox:
        chosen["NVSHMEM_IB_ENABLE_IBGDA"] = "1"  # Where it cannot start, NVSHMEM uses its proxy.
        # IBGDA skips the cards whose names lack this, and udev may call them ibp* or roce*.
        chosen["NVSHMEM_HCA_PREFIX"] = os.path.commonprefix(mellanox)  # noqa: RUF071
    # A list would override the user's mapping.
    if "NVSHMEM_HCA_PE_MAPPING" not in os.environ and (listed := _nccl_cards(drivers)):
        chosen["NVSHMEM_HCA_LIST"] = listed
    chosen = {name: value for name, value in chosen.items() if name not in os.environ}
    _check({**os.environ, **chosen}, bool(drivers), all_can_map)
    return chosen


def fixed_heap_bytes(default: int) -> int:
    """What NVSHMEM takes at its start if the heap cannot grow."""
    size = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)([kmgt]?)"  # NVSHMEM reads it with scanf.
    if not (given := re.match(size, os.environ.get(_HEAP_SIZE, "").lower())):
        return default
    return int(float(given[1]) * (1 << 10 * " kmgt".index(given[2] or " ")))


def for_rails(heap_bytes: int, shares_gpu: bool) -> dict[str, str]:
    """More defaults, for a world of one rail."""
    if shares_gpu and not _finds_mps():
        raise BackendUnavailable(
            f"under DEEP_EP_FAST_RAIL_ONLY, ranks that share a GPU need MPS, and {_MPS_CONTROL} on "
            "the PATH. NVSHMEM could otherwise end the process."
        )
    chosen = {
        # A node's ranks are then in different worlds, and map each other's heaps with CUDA IPC.
        # That takes a heap from cudaMalloc, which cannot grow.
        "NVSHMEM_DISABLE_CUDA_VMM": "1",
        _HEAP_SIZE: str(heap_bytes),
        # Otherwise ranks that share a GPU meet in a file that has the same name in every world.
        "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
    }
    return {name: value for name, value in chosen.items() if name not in os.environ}


def check_hosts(host_names: Sequence[str]) -> None:
    """`host_names` has each rank's, which is how NVSHMEM tells hosts apart."""
    counts = Counter(host_names).most_common()
    (fullest, most), (emptiest, fewest) = counts[0], counts[-1]
    if most != fewest and library().release < _ALLOWS_UNEQUAL_HOSTS:
        raise BackendUnavailable(
            f"NVSHMEM {library().version} needs the same number of ranks on every host, but "
            f"{fullest} has {most} and {emptiest} has {fewest}. Even them out, or install NVSHMEM "
            "3.9 or later."
        )


@contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables only while NVSHMEM starts, which is when it reads them."""
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)


def _finds_mps() -> bool:
    """NVSHMEM asks its daemon, through that program."""
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return (pipes / "control").exists() and shutil.which(_MPS_CONTROL) is not None


def _driver_of(card: Path) -> str:
    """Its kernel driver. Where sysfs does not show that, a name such as efa_0 still tells."""
    link = card / "device" / "driver"
    return link.resolve().name if link.exists() else card.name.partition("_")[0]


def _nccl_cards(cards: Collection[str]) -> str:
    """NCCL_IB_HCA, `[^][=]name[:port],...`, in whole names. Without `=`, NCCL's are prefixes."""
    wanted = os.environ.get("NCCL_IB_HCA", "")
    is_exact, listed = wanted.removeprefix("^").startswith("="), []
    for entry in filter(None, wanted.lstrip("^=").split(",")):
        name, *port = entry.split(":")[:2]
        matches = (card for card in cards if (card == name if is_exact else card.startswith(name)))
        listed += [":".join(filter(None, [card, *port])) for card in matches]
    return "^" * bool(listed and wanted.startswith("^")) + ",".join(dict.fromkeys(listed))


def _check(variables: Mapping[str, str], has_cards: bool, all_can_map: bool) -> None:
    def is_on(name: str) -> bool:
        return variables.get(name, "0").lower() not in ("", "0", "false", "no", "n", "f")

    if is_on("NVSHMEM_DISABLE_P2P"):
        raise BackendUnavailable("NVSHMEM_DISABLE_P2P is set, but the ranks of a node need it off.")
    if variables.get("NVSHMEM_HEAP_KIND", "").upper() == "SYSMEM":  # It starts on no whole page.
        raise BackendUnavailable("NVSHMEM_HEAP_KIND is SYSMEM, but the heap must be on the GPU.")
    if not library().finds_an_interface(variables):
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        raise BackendUnavailable(
            f"NVSHMEM finds no interface with an IP address to start on. {_INTERFACE} is "
            f"{variables.get(_INTERFACE, '')!r}, and the interfaces are {interfaces}."
        )
    if all_can_map or not is_on("NVSHMEM_DISABLE_MNNVL"):  # No card may be needed.
        return
    transport = variables.get(_TRANSPORT, "ibrc").lower()
    if transport == "none" and not is_on("NVSHMEM_IB_ENABLE_IBGDA"):
        raise BackendUnavailable(f"{_TRANSPORT} is none, but not all GPUs can map each other.")
    if transport in ("ibrc", "ibdevx", "none") and not has_cards:
        raise BackendUnavailable(
            f"it has no RDMA network card ({_RDMA_DEVICES} is empty), and NVSHMEM needs one "
            "between nodes. In a container, pass /dev/infiniband in."
        )
    is_efa = transport == "libfabric" and variables.get("NVSHMEM_LIBFABRIC_PROVIDER") == "efa"
    needs_gdrcopy = is_efa and library().release < _NEEDS_NO_GDRCOPY
    if needs_gdrcopy and (is_on("NVSHMEM_DISABLE_GDRCOPY") or not _has_gdrcopy()):
        raise BackendUnavailable(
            f"on EFA, NVSHMEM before 3.8 needs GDRCopy: {_GDRCOPY_LIBRARY} and {_GDRCOPY_DEVICE}, "
            "with NVSHMEM_DISABLE_GDRCOPY unset. In a container, pass that device in."
        )


def _has_gdrcopy() -> bool:
    try:
        ctypes.CDLL(_GDRCOPY_LIBRARY)
    except OSError:
        return False
    return _GDRCOPY_DEVICE.exists()
