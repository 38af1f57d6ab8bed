"""The first meeting of a group's ranks: who runs where, and whether their settings agree."""

import socket
from typing import Any, NamedTuple

import torch

from deep_ep_reference import EPError, RankMismatch, RollCall, Topology, verdict

from ..diagnosis.processes import boot_id
from ..diagnosis.records import Identity
from ..policy import Policy

OPERATION = "Buffer()"


class Introduction(NamedTuple):
    node: str
    settings: dict[str, str]
    has_gpu: bool
    refusal: tuple[int, str] | None
    identity: list[Any]


class Meeting(NamedTuple):
    topology: Topology
    has_gpu: bool  # On any rank.
    members: list[Identity]


def host_identity() -> str:
    """The boot id tells apart machines that bear one name, as cloned images do."""
    return f"{socket.gethostname()} {boot_id()}"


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
    return Meeting(
        Topology(identity.rank, tuple(map(tuple, nodes.values()))),
        any(told.has_gpu for told in ranks),
        [Identity(*told.identity) for told in ranks],
    )
