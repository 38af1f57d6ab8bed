"""The first meeting of a group's ranks: who runs where, and whether their settings agree."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from deep_ep_reference import EPError, RankMismatch, RollCall, Topology, verdict

from ..cuda import _native, peers
from ..diagnosis.processes import host_identity
from ..diagnosis.records import Identity
from ..policy import Policy

OPERATION = "Buffer()"


class Introduction(NamedTuple):
    node: str
    settings: dict[str, str]
    has_gpu: bool
    gpu: str  # Its UUID, if that can be had.
    refusal: tuple[int, str] | None
    identity: list[Any]


class Meeting(NamedTuple):
    topology: Topology
    has_gpu: bool  # On any rank.
    members: list[Identity]


def meet(
    operation: str,
    roll: RollCall,
    identity: Identity,
    node_id: object,
    policy: Policy,
    refusal: EPError | None = None,
) -> Meeting:
    """Collective."""
    # Only its own process is concerned with whether a rank raises or aborts.
    action = "raise" if policy.on_timeout == "abort" else policy.on_timeout
    ours = Introduction(
        host_identity() if node_id is None else f"node_id {node_id}",
        {"backend": policy.backend, "on_timeout": action},
        torch.cuda.is_available(),
        _gpu_uuid(),
        None if refusal is None else verdict.pack_refusal(refusal),
        list(identity),
    )
    ranks = [Introduction(*told) for told in roll.gather(operation, ours, policy.timeout)]
    for other, told in enumerate(ranks):
        if told.refusal is not None:
            raise verdict.unpack_refusal(operation, other, told.refusal) from refusal
    nodes: dict[str, list[int]] = {}
    for other, told in enumerate(ranks):
        for name, first in ranks[0].settings.items():
            if told.settings[name] != first:
                raise RankMismatch(
                    f"{operation}: {name} is {first} on rank 0, but {told.settings[name]} on rank "
                    f"{other}. Give all ranks the same `{name}` or DEEP_EP_FAST_{name.upper()}."
                )
        nodes.setdefault(told.node, []).append(other)
    found = list(nodes.values())
    if all(told.gpu for told in ranks) and len({told.gpu for told in ranks}) > 1:
        ours_unreached = _unreached(ranks, identity.rank) if node_id is None else []
        found = _divide(found, roll.gather(operation, ours_unreached, policy.timeout))
    return Meeting(
        Topology(identity.rank, tuple(map(tuple, sorted(found)))),
        any(told.has_gpu for told in ranks),
        [Identity(*told.identity) for told in ranks],
    )


def _gpu_uuid() -> str:
    with suppress(RuntimeError):  # Start-up will say what is wrong with it.
        if torch.cuda.is_available():
            return _native.device_uuid(torch.cuda.current_device())
    return ""


def _unreached(ranks: list[Introduction], rank: int) -> list[int]:
    """The ranks of this host whose GPUs this one cannot work with directly."""
    ours, device = ranks[rank], torch.cuda.current_device()
    return [
        other
        for other, told in enumerate(ranks)
        if told.node == ours.node and peers.link_problem(device, ours.gpu, told.gpu)
    ]


def _divide(hosts: list[list[int]], unreached: list[list[int]]) -> list[list[int]]:
    """Each rank joins the first node of its host in which all can reach each other."""
    nodes: list[list[int]] = []
    for host in hosts:
        first = len(nodes)
        for rank in host:
            for node in nodes[first:]:
                if not any(rank in unreached[other] or other in unreached[rank] for other in node):
                    node.append(rank)
                    break
            else:
                nodes.append([rank])
    return nodes
