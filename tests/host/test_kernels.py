"""The kernels' source, run on a CPU, equals the reference. Only a GPU can show their races."""

import pytest

from deep_ep_conformance import Case, Target, check_case, check_random_cases
from deep_ep_conformance.cases import ELASTIC_DISPATCH, Step
from support import few_decode_tokens, without_peer_atomics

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


@pytest.mark.parametrize("mode", ["ep", "hybrid"])
@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 12), ({"on_timeout": "fallback"}, 3), ({"backend": "check"}, 3)],
    ids=["fast", "fallback", "check"],
)
def test_the_other_two_classes(stub_ranks, mode, options, count):
    target = Target("stub_cuda", options=options)
    assert check_random_cases(stub_ranks, target, count, count, mode=mode, **SIZES).total() == count


def test_the_tokens_decide_which_protocol_a_large_call_takes(stub_ranks):
    with few_decode_tokens(stub_ranks, 10):
        ran = check_random_cases(stub_ranks, Target("stub_cuda"), 25, 1, mode="elastic", **SIZES)
    assert ran.total() == 25


def test_check_accepts_the_decode_kernels_handle_in_a_large_call(stub_ranks):
    sizes = {"num_tokens": [3, 3], "token_limits": [600, 600], "syncs": False, "expands": True}
    case = Case([0, 0], 0, [Step(ELASTIC_DISPATCH, 16, "bfloat16", **sizes)])
    assert check_case(stub_ranks, Target("stub_cuda", options={"backend": "check"}), case) == {
        "check"
    }


@pytest.mark.parametrize("syncs", [True, False])
def test_a_rank_without_tokens_has_room_to_count_many_experts(stub_ranks, syncs):
    sizes = {"num_tokens": [0, 3], "token_limits": [3, 3], "experts_per_rank": 200, "topk": 4}
    options = {"has_distinct_ids": True, "expands": True, "syncs": syncs}
    step = Step(ELASTIC_DISPATCH, 16, "bfloat16", **sizes, **options)
    check_case(stub_ranks, Target("stub_cuda"), Case([0, 0], 0, [step]))


@pytest.mark.parametrize("mode", ["throughput", "elastic", "low latency", "ep"])
def test_between_nodes(stub_ranks, mode):
    nodes = {"topologies": [[0, 1, 0]], **SIZES}
    assert check_random_cases(stub_ranks, Target("stub_cuda"), 6, mode=mode, **nodes).total() == 6


@pytest.mark.parametrize("mode", ["throughput", "elastic", "low latency"])
def test_without_atomics_on_peers(stub_ranks, mode):
    target = Target("stub_cuda", variables={"DEEP_EP_FAST_ARENA_BYTES": ["0", "0", "1e9"]})
    with without_peer_atomics(stub_ranks):
        assert check_random_cases(stub_ranks, target, 5, mode=mode, **SIZES).total() == 5
