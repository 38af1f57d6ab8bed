"""Finds out on which node each of a group's ranks runs, and whether their settings agree."""

import logging
from typing import Any, NamedTuple

import torch

from deep_ep_reference import EPError, RankMismatch, StoreGroup, Topology, validation

from .. import settings
from ..cuda import _native, fabric, peers
from ..diagnosis.processes import gpu_uuid, host_identity
from ..diagnosis.records import Identity
from ..policy import Policy

logger = logging.getLogger("deep_ep_fast")

OPERATION = "Buffer()"

_warned: set[str] = set()


class _RankConfig(NamedTuple):
    """What each rank sends to all others."""

    node: str
    settings: dict[str, str]
    has_gpu: bool
    gpu: str  # Its UUID, if that can be had.
    domain: str  # As `fabric.domain` gives it, unless the caller has chosen the nodes.
    local_error: tuple[int, str] | None
    identity: list[Any]
    misspelt: list[str]  # Warnings about its environment variables.


class Meeting(NamedTuple):
    """What the ranks have learnt of each other."""

    topology: Topology
    has_gpu: bool  # Whether any rank has a GPU.
    identities: list[Identity]
    is_rail_only: bool  # Never for one node, which needs no network.


def meet(
    operation: str,
    store_group: StoreGroup,
    identity: Identity,
    node_id: object,
    policy: Policy,
    timeout: float,
    local_error: EPError | None = None,
) -> Meeting:
    """Collective. If any rank has a `local_error`, all ranks raise it."""
    # Ranks may differ in whether they raise or abort, since neither involves a peer.
    action = "raise" if policy.on_timeout == "abort" else policy.on_timeout
    rail_only = local_error is None and settings.rail_only()  # A bad value is such an error.
    ours = _RankConfig(
        host_identity() if node_id is None else f"node_id {node_id}",
        {"backend": policy.backend, "on_timeout": action, "rail_only": f"{rail_only:d}"},
        torch.cuda.is_available(),
        gpu := gpu_uuid(),
        fabric.domain(gpu) if gpu and node_id is None else "",
        None if local_error is None else validation.pack_error(local_error),
        list(identity),
        settings.misspelt_variables(),
    )
    ranks = [_RankConfig(*theirs) for theirs in store_group.gather(operation, ours, timeout)]
    for other, theirs in enumerate(ranks):
        for warning in sorted(set(theirs.misspelt) - _warned):
            _warned.add(warning)
            logger.warning("On rank %d, %s", other, warning)
    for other, theirs in enumerate(ranks):
        if theirs.local_error is not None:
            raise validation.unpack_error(operation, other, theirs.local_error) from local_error
    for other, theirs in enumerate(ranks):
        for name, first in ranks[0].settings.items():
            if (value := theirs.settings[name]) != first:
                keyword = f"`{name}` or " if hasattr(policy, name) else ""
                raise RankMismatch(
                    f"{operation}: {name} is {first} on rank 0, but {value} on rank {other}. "
                    f"Give all ranks the same {keyword}DEEP_EP_FAST_{name.upper()}."
                )
    unreached: list[list[int]] = [[] for _ in ranks]
    if all(theirs.gpu for theirs in ranks) and len({theirs.gpu for theirs in ranks}) > 1:
        from_here = _unreached(ranks, identity.rank) if node_id is None else []
        unreached = store_group.gather(operation, from_here, timeout)
    hosts = [theirs.node for theirs in ranks]
    if len(set(hosts)) > 1 and _is_one_rack(operation, store_group, ranks, timeout):
        hosts = [hosts[0]] * len(hosts)
    topology = Topology(identity.rank, _find_nodes(hosts, unreached))
    identities = [Identity(*theirs.identity) for theirs in ranks]
    has_gpu = any(theirs.has_gpu for theirs in ranks)
    return Meeting(topology, has_gpu, identities, rail_only and len(topology.nodes) > 1)


def _is_one_rack(
    operation: str, store_group: StoreGroup, ranks: list[_RankConfig], timeout: float
) -> bool:
    """Collective. Whether NVLink joins all ranks, and all may share memory through it."""
    domains = {theirs.domain for theirs in ranks}
    if len(domains) > 1 or "" in domains or len(ranks) > _native.MAX_PEERS:
        return False
    problems = fabric.problems(store_group, [theirs.node for theirs in ranks], operation, timeout)
    if any(problems) and store_group.rank == 0:
        rank, problem = next(pair for pair in enumerate(problems) if pair[1])
        logger.warning(
            "NVLink joins these hosts, but rows take the network. On rank %d, %s", rank, problem
        )
    return not any(problems)


def _unreached(ranks: list[_RankConfig], rank: int) -> list[int]:
    """The ranks of this host whose GPUs this one cannot work with directly."""
    ours, device = ranks[rank], torch.cuda.current_device()
    return [
        other
        for other, theirs in enumerate(ranks)
        if theirs.node == ours.node and peers.link_problem(device, ours.gpu, theirs.gpu)
    ]


def _find_nodes(hosts: list[str], unreached: list[list[int]]) -> tuple[tuple[int, ...], ...]:
    """Each rank joins the first node of its host in which all can reach each other."""
    nodes: list[list[int]] = []
    for rank, host in enumerate(hosts):
        for node in (node for node in nodes if hosts[node[0]] == host):
            if not any(rank in unreached[other] or other in unreached[rank] for other in node):
                node.append(rank)
                break
        else:
            nodes.append([rank])
    return tuple(map(tuple, nodes))
