"""Runs the checks on all ranks, and brings their findings together."""

from functools import partial

import torch
import torch.distributed as dist

from deep_ep_reference.rendezvous import meet_group

from ...cuda import peers
from ...diagnosis.processes import gpu_uuid, host_identity, identify
from ...diagnosis.records import Identity
from .. import ranks
from . import exchange, links, machine
from .findings import Diagnosis, Finding, merge

_COMPILE_SECONDS = 120  # Some ranks may have to compile, while others find their cache filled.


def examine(num_ranks: int | None, timeout: float) -> Diagnosis:
    try:
        default = max(torch.cuda.device_count(), 2)
        return ranks.run(partial(_examine_rank, timeout), num_ranks, default, timeout)
    except RuntimeError as error:
        remedy = (
            "Look at the missing ranks' logs. Between hosts, look at MASTER_ADDR, "
            "GLOO_SOCKET_IFNAME and firewalls."
        )
        return Diagnosis(
            0, [Finding("ranks", "failed", f"{type(error).__name__}: {error}", remedy)]
        )


def _examine_rank(timeout: float, device: torch.device) -> Diagnosis:
    group, findings = dist.group.WORLD, []
    assert group is not None
    store_group, rank = meet_group(group, "doctor", timeout), group.rank()

    def share(ours: list[Finding], seconds: float = 2 * timeout) -> None:
        """Gathers the findings through the store, which works even if collectives do not."""
        by_rank = store_group.gather("doctor", ours, seconds)
        findings.extend(merge([[Finding(*found) for found in theirs] for theirs in by_rank]))

    share(machine.examine(device), timeout + _COMPILE_SECONDS)
    places = store_group.gather("doctor", (host_identity(), gpu_uuid()), timeout)
    host, uuid = places[rank]
    all_have_gpus = all(uuid for _, uuid in places)
    if all_have_gpus:
        neighbours = {
            other: theirs
            for other, (their_host, theirs) in enumerate(places)
            if their_host == host and other != rank
        }
        ours = identify(rank, uses_gpu=True)
        everyone = store_group.gather("doctor", ours, timeout)
        problems = peers.isolation(ours, [Identity(*everyone[other]) for other in neighbours])
        # These are only warnings, since mapping is the real test.
        apart = [Finding("peer access", "warning", *problem) for problem in problems]
        share(apart or (machine.peer_access(device, uuid, neighbours) if neighbours else []))
    can_try_fast = all_have_gpus and not Diagnosis(len(places), findings).has_failed

    share([exchange.try_backend("reference", device, timeout)])
    if can_try_fast:
        survey = links.Survey(device, places)
        finding = exchange.try_backend("fast", device, timeout, survey.run)
        share([finding, *survey.transport], 2 * timeout + _COMPILE_SECONDS)
        findings += survey.summarize(store_group.gather("doctor", survey.figures, timeout))
    elif any(uuid for _, uuid in places):
        share([Finding("fast path", "failed", "not tried", "Fix the findings above first.")])
    return Diagnosis(len(places), findings)
