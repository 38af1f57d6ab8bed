"""DeepEP 2.5's functions that belong to no buffer."""

import torch.distributed as dist

from deep_ep_reference import Topology

from ..runtime import registry
from .base import process_group
from .elastic_core import V2Buffer
from .ep_buffer import EPBuffer


def get_physical_domain_size(group: dist.ProcessGroup | V2Buffer) -> tuple[int, int]:
    """The number of nodes, and of ranks on this one.

    Args:
        group: A buffer, or a process group. All ranks must ask, if the group has no buffer yet.
    """
    return get_logical_domain_size(group, True)


def get_logical_domain_size(
    group: dist.ProcessGroup | V2Buffer, allow_hybrid_mode: bool | None = None
) -> tuple[int, int]:
    """As `get_physical_domain_size`, but without `allow_hybrid_mode` one node of all ranks.

    Args:
        group: A buffer, or a process group. All ranks must ask, if the group has no buffer yet.
        allow_hybrid_mode: By default the buffer's, or for a group True.
    """
    if isinstance(group, V2Buffer):
        topology, default = group._topology, group.allow_hybrid_mode
    else:
        topology, default = _topology_of(group), True
    if default if allow_hybrid_mode is None else allow_hybrid_mode:
        return len(topology.nodes), len(topology.own_node)
    return 1, topology.num_ranks


def _topology_of(group: dist.ProcessGroup) -> Topology:
    """Destroying a buffer could end a running session, and on this rank alone."""
    session = registry.sessions.get(process_group(group))
    if session is not None and not session.is_released:
        return session.topology
    (buffer := EPBuffer(group, backend="reference")).destroy()
    return buffer._topology


def get_num_allocation_alignment() -> int:
    """The bytes to which DeepEP's callers round a buffer's size. Any size will do here."""
    return 2 << 20


def get_num_tma_alignment() -> int:
    """The bytes to which DeepEP's callers align rows for bulk copies. Any will do here."""
    return 32


def get_num_rdma_alignment() -> int:
    """The bytes to which DeepEP's callers align rows for the network. Any will do here."""
    return 64


def destroy_all_managed_nccl_comm() -> None:
    """No effect: this library makes no NCCL communicator of its own."""
