"""Generated cases on groups that span nodes, over NVSHMEM and over the test transport."""

import pytest

from deep_ep_conformance import Mismatch, RankFailure, RankPool, Target, check_random_cases

pytestmark = pytest.mark.gpu

FAST = {"backend": "fast", "timeout": 30}
NVSHMEM, LATE = (
    Target(module, "cuda", options=FAST) for module in ("deep_ep_fast", "late_network")
)
MODES = {"throughput": 0.6, "low latency": 0.4, "elastic": 0.15, "mixed": 0.03}  # Of each count.

TOPOLOGIES = {
    "2x1": ([[0, 1]], 300),
    "3+2 interleaved": ([[0, 1, 0, 1, 0]], 300),
    "2x4 and other eights": (
        [[0] * 4 + [1] * 4, [0] * 7 + [1], [2, 1, 0, 2, 1, 0, 3, 2], [*range(8)]],
        300,
    ),
    "2x8": ([[0] * 8 + [1] * 8], 100),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_both_transports_equal_the_reference(shared_gpu, name):
    """NVSHMEM has one world a process, so each size has its own pool."""
    topologies, count = TOPOLOGIES[name]
    with RankPool(len(topologies[0]), "cuda") as pool:
        for mode, share in MODES.items():
            for target in (NVSHMEM, LATE):
                cases = round(count * share)
                ran = check_random_cases(
                    pool, target, cases, count, max_tokens=140, mode=mode, topologies=topologies
                )
                assert ran.total() == cases


@pytest.mark.parametrize("fault", ["no fence", "a send buffer used again too early"])
def test_the_test_transport_exposes_a_planted_fault(shared_gpu, fault):
    target = Target(
        "late_network",
        "cuda",
        options=FAST | {"timeout": 2},
        variables={"LATE_NETWORK_FAULT": [fault]},
    )
    with RankPool(2, "cuda") as pool, pytest.raises((Mismatch, RankFailure)) as caught:
        check_random_cases(pool, target, 60, shrinks=False, topologies=[[0, 1]])
    # Without a fence even the headers come too late.
    assert any(sign in str(caught.value) for sign in (" differs", "RankMismatch")), caught.value
