"""Who is at fault, given what kernels have recorded. Needs no GPU."""

import pytest

from deep_ep_fast.diagnosis import records, report
from deep_ep_fast.diagnosis.blame import Cause, RankInfo, find_causes
from deep_ep_fast.diagnosis.processes import Condition
from deep_ep_fast.diagnosis.records import Entry, Group, Identity, Site, State, Wait

SITE, OTHER = Site("combine", "moe.py:1"), Site("low_latency_dispatch", "moe.py:2")
DEAD = RankInfo(Condition.DEAD, None)


def identity(rank):
    return Identity(rank, rank, f"node{rank // 8}", None, 100 + rank, "", "")


def alive(sent=0, wait=None, state=State.FINISHED, site=SITE, **more):
    entries = [Entry(5, 0, 4, state, site)]
    snapshot = records.RankSnapshot(identity(0), 1, entries, wait, {"protocol": sent}, **more)
    return RankInfo(Condition.RESPONSIVE, snapshot)


def waiting(awaited, epoch, phase=0, protocol="protocol", site=SITE):
    return alive(
        epoch if protocol == "protocol" else 0, Wait(site, 5, awaited, 9, protocol, epoch, phase)
    )


CASES = {
    "a chain of waits": ([waiting([1], 8), waiting([2], 7), DEAD], {2: Cause.SILENT}),
    "a signal lost on the way to one rank": (
        [waiting([1], 7), waiting([0], 8), waiting([0], 8)],
        {1: Cause.DATA_LOST},
    ),
    "ranks that have reached the closing barrier": (
        [waiting([1], 7, phase=4), waiting([2], 7, phase=3), waiting([1], 7, phase=4)],
        {2: Cause.DATA_LOST},
    ),
    "a replay against another mode": (
        [waiting([1], 7), waiting([0, 2], 3, protocol="other", site=OTHER), waiting([1], 7)],
        {1: Cause.OTHER_CALL},
    ),
    "an idle rank and a dead one": (
        [waiting([1, 2], 7), alive(6), DEAD],
        {1: Cause.NO_CALL, 2: Cause.SILENT},
    ),
    "a busy GPU": ([waiting([1], 7), alive(6, state=State.LAUNCHED)], {1: Cause.GPU_BEHIND}),
    "a host in another call": (
        [waiting([1], 7), alive(6, state=State.ENTERED, site=OTHER)],
        {1: Cause.OTHER_CALL},
    ),
    "a rank that came after the timeout": (
        [waiting([1], 7), alive(6, state=State.RAISED, failure="PeerTimeout: combine")],
        {1: Cause.TOO_LATE},
    ),
    "a rank that exited while its kernel waited for peers that have come since": (
        [waiting([1], 7), alive(7, Wait(SITE, 5, [0], 0.1, "protocol", 7), ending="has exited")],
        {1: Cause.LEFT},
    ),
    "no wait": ([alive(), alive()], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_root_cause_is_blamed(name):
    infos, expected = CASES[name]
    findings = find_causes(dict(enumerate(infos)))
    assert {finding.rank: finding.cause for finding in findings} == expected


def test_the_loss_of_many_ranks_makes_a_short_report():
    lost = list(range(256, 512))
    infos = {rank: DEAD if rank in lost else waiting(lost, 7) for rank in range(512)}
    written = report.write(Group("group 1", 512), {r: identity(r) for r in infos}, infos)
    assert written.culprits == lost and not written.all_alive
    assert "node32" in written.text and len(written.text) < 2000
