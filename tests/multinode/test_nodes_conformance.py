"""Generated cases on groups that span nodes, over NVSHMEM and over the test transport."""

import math

import pytest

from deep_ep_conformance import Mismatch, RankFailure, RankPool, Target, check_random_cases

pytestmark = pytest.mark.gpu

FAST = {"backend": "fast", "timeout": 30}
NVSHMEM, LATE = (
    Target(module, "cuda", options=FAST) for module in ("deep_ep_fast", "late_network")
)
MODES = {"throughput": 0.35, "low latency": 0.3, "elastic": 0.3, "mixed": 0.03}  # Of each count.

TOPOLOGIES = {
    "2x1": ([[0, 1]], 200),
    "3+2 interleaved": ([[0, 1, 0, 1, 0]], 200),
    "2x4 and other eights": (
        [[0] * 4 + [1] * 4, [0] * 7 + [1], [2, 1, 0, 2, 1, 0, 3, 2], [*range(8)]],
        200,
    ),
    "2x8": ([[0] * 8 + [1] * 8], 60),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_both_transports_equal_the_reference(shared_gpu, name):
    """NVSHMEM has one world a process, so each size has its own pool."""
    topologies, count = TOPOLOGIES[name]
    with RankPool(len(topologies[0]), "cuda") as pool:
        for mode, share in MODES.items():
            for target in (NVSHMEM, LATE):
                cases = math.ceil(count * share)
                ran = check_random_cases(
                    pool, target, cases, count, max_tokens=140, mode=mode, topologies=topologies
                )
                assert ran.total() == cases


@pytest.mark.parametrize(
    ("fault", "mode"),
    [
        ("a header that counts as the whole call", "low latency"),
        ("a send buffer used again too early", "throughput"),
    ],
)
def test_the_test_transport_exposes_a_planted_fault(shared_gpu, fault, mode):
    target = Target(
        "late_network",
        "cuda",
        options=FAST | {"timeout": 2},
        variables={"LATE_NETWORK_FAULT": [fault]},
    )
    with RankPool(2, "cuda") as pool, pytest.raises((Mismatch, RankFailure)) as caught:
        check_random_cases(pool, target, 60, shrinks=False, mode=mode, topologies=[[0, 1]])
    assert " differs" in str(caught.value), caught.value


def test_forty_ranks_as_one_node_and_as_five(shared_gpu):
    arenas = {"DEEP_EP_FAST_ARENA_BYTES": ["0", "1e8", "1e8"]}
    sizes = {"max_tokens": 40, "max_elements": 1 << 16, "shrinks": False}
    with RankPool(40, "cuda") as pool:
        for ranks_per_node in (40, 8):
            target = Target("deep_ep_fast", "cuda", options=FAST, variables=arenas)
            nodes = [[rank // ranks_per_node for rank in range(40)]]
            for mode in ("throughput", "low latency", "elastic"):
                ran = check_random_cases(pool, target, 8, mode=mode, topologies=nodes, **sizes)
                assert ran == {40: 8}
