"""The kernels' source, run on a CPU, equals the reference. Only a GPU can show their races."""

import pytest

from deep_ep_conformance import Target, check_random_cases

pytestmark = pytest.mark.busy

SIZES = {"max_tokens": 40, "max_elements": 1 << 13, "shrinks": False}
UNUSUAL = {
    "DEEP_EP_FAST_ARENA_BYTES": ["0", "1e9", "4194304"],
    "DEEP_EP_FAST_COPIES": ["plain", "bulk"],
    "DEEP_EP_FAST_COMBINE": ["pull", "pull", "push"],
}


@pytest.mark.parametrize("mode", ["throughput", "elastic", "low latency"])
@pytest.mark.parametrize("variables", [{}, UNUSUAL], ids=["defaults", "unusual settings"])
def test_within_a_node(stub_ranks, mode, variables):
    target = Target("stub_cuda", variables=variables)
    assert check_random_cases(stub_ranks, target, 15, mode=mode, **SIZES).total() == 15


@pytest.mark.parametrize("mode", ["throughput", "elastic", "low latency"])
def test_between_nodes(stub_ranks, mode):
    nodes = {"topologies": [[0, 1, 0]], **SIZES}
    assert check_random_cases(stub_ranks, Target("stub_cuda"), 6, mode=mode, **nodes).total() == 6
