"""Generated cases: the reference against the oracle, and the fast path against the reference."""

import shlex
from contextlib import nullcontext

import pytest

from deep_ep_conformance import Case, Mismatch, RankPool, Target, check_case, check_random_cases
from deep_ep_conformance.cases import ELASTIC_COMBINE, ELASTIC_DISPATCH, Step
from support import (
    Batch,
    few_decode_tokens,
    is_reachable,
    new_buffer,
    settle_arena,
    without_peer_atomics,
)

pytestmark = pytest.mark.busy

FAST = {"backend": "fast", "timeout": 30}


def fast(**variables):
    named = {f"DEEP_EP_FAST_{name.upper()}": values for name, values in variables.items()}
    return Target("deep_ep_fast", "cuda", options=FAST, variables=named)


def test_the_reference_equals_the_oracle(cpu_pool):
    target = Target("deep_ep_fast", judge="oracle")
    ran = check_random_cases(
        cpu_pool, target, 130, max_tokens=60, max_elements=1 << 15, several_nodes=True
    )
    assert sorted(ran) == list(range(1, 9))


@pytest.mark.parametrize(
    ("mode", "count"),
    [("low latency", 50), ("elastic", 40), ("ep", 15), ("hybrid", 15), ("mixed", 6)],
)
def test_the_reference_equals_the_oracle_in_the_other_modes(cpu_pool, mode, count):
    target, sizes = (
        Target("deep_ep_fast", judge="oracle"),
        {"max_tokens": 40, "max_elements": 1 << 14},
    )
    ran = check_random_cases(cpu_pool, target, count, several_nodes=True, mode=mode, **sizes)
    assert ran.total() == count


def test_the_front_end_equals_the_bare_reference(cpu_pool):
    ran = check_random_cases(
        cpu_pool, Target("deep_ep_fast"), 6, 1, several_nodes=True, mode="mixed"
    )
    assert ran.total() == 6


def test_a_failure_shrinks_and_says_how_to_replay_it():
    target = Target("planted", variables={"PLANTED": ["reversed sums"]})
    with RankPool(2) as pool:
        with pytest.raises(Mismatch, match="combined_x differs") as caught:
            check_random_cases(pool, target, 50, max_tokens=12, max_elements=256)
        (note,) = [note for note in caught.value.__notes__ if note.startswith("Replay with: ")]
        case = Case.from_json(shlex.split(note)[-1])
        assert len(case.steps) == 2
        assert max(case.steps[0].num_tokens) == 3
        with pytest.raises(Mismatch, match="combined_x differs"):
            check_case(pool, target, case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "count", "seed"),
    [
        pytest.param(fast(), 1000, 0, id="defaults"),
        pytest.param(fast(arena_bytes=["0", "1e9", "4194304"]), 500, 1, id="some arenas full"),
        pytest.param(fast(arena_bytes=["0"]), 200, 2, id="no arena"),
        pytest.param(fast(handles=["fd", "fd", "ipc"]), 60, 4, id="virtual memory handles"),
        pytest.param(
            fast(copies=["plain", "bulk", "plain"], combine=["pull", "push"]),
            300,
            3,
            id="plain copies and pushing",
        ),
    ],
)
def test_the_fast_path_equals_the_reference(gpu_pool, target, count, seed):
    ran = check_random_cases(gpu_pool, target, count, seed)
    assert ran.total() == count
    assert sorted(ran) == list(range(1, 9)) if count >= 200 else max(ran) == 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "count", "mode"),
    [
        pytest.param(fast(), 1800, "low latency", id="defaults"),
        pytest.param(fast(copies=["plain", "bulk"]), 200, "low latency", id="no early launches"),
        pytest.param(fast(), 120, "mixed", id="all modes, hooks and replays"),
    ],
)
def test_the_fast_path_equals_the_reference_in_low_latency_mode(gpu_pool, target, count, mode):
    ran = check_random_cases(gpu_pool, target, count, seed=count, max_tokens=140, mode=mode)
    assert ran.total() == count
    assert set(ran) >= (set(range(1, 9)) if count > 1000 else {2, 8})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "count", "seed"),
    [
        pytest.param(fast(), 800, 0, id="defaults"),
        pytest.param(fast(), 400, 1, id="defaults again"),
        pytest.param(fast(combine=["push"]), 400, 3, id="sums into the rings"),
        pytest.param(fast(copies=["plain", "bulk"], arena_bytes=["0", "1e9"]), 400, 2, id="plain"),
    ],
)
def test_the_fast_elastic_buffer_equals_the_reference(gpu_pool, target, count, seed):
    ran = check_random_cases(gpu_pool, target, count, seed, max_tokens=140, mode="elastic")
    assert ran.total() == count
    assert {2, 8} <= set(ran)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["ep", "hybrid"])
@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 250), ({"on_timeout": "fallback"}, 15), ({"backend": "check"}, 15)],
    ids=["fast", "fallback", "check"],
)
def test_so_do_the_other_two_classes(gpu_pool, mode, options, count):
    target = Target("deep_ep_fast", "cuda", options=FAST | options)
    assert check_random_cases(gpu_pool, target, count, max_tokens=140, mode=mode).total() == count


@pytest.mark.gpu
def test_the_tokens_decide_which_protocol_a_large_call_takes(gpu_pool):
    with few_decode_tokens(gpu_pool, 10):
        ran = check_random_cases(gpu_pool, fast(), 200, 5, max_tokens=40, mode="elastic")
    assert ran.total() == 200


def wide_expanded_case(row_type, tokens):
    """A token has 1 to 11 experts on a rank, and a row ends within a warp-wide load."""
    shape = {"hidden": 2888, "row_type": row_type, "topk": 12, "has_weights": True}
    dispatch = Step(
        ELASTIC_DISPATCH,
        **shape,
        num_tokens=[tokens, tokens - 1],
        token_limits=[tokens] * 2,
        experts_per_rank=64,
        has_distinct_ids=True,
        syncs=False,
        expands=True,
    )
    return Case([0, 0], tokens, [dispatch, Step(ELASTIC_COMBINE, **shape, places=["ordinary"] * 2)])


@pytest.mark.gpu
@pytest.mark.parametrize("row_type", ["bfloat16", "float16", "float32"])
def test_a_small_expanded_combine_in_which_warps_sum_long_spans(gpu_pool, row_type):
    for tokens in (100, 200, 400):
        check_case(gpu_pool, fast(), wide_expanded_case(row_type, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "count"),
    [({"on_timeout": "mask"}, 60), ({"on_timeout": "fallback"}, 20), ({"backend": "check"}, 20)],
    ids=["mask", "fallback", "check"],
)
def test_no_setting_for_trouble_changes_a_result(gpu_pool, options, count):
    target = Target("deep_ep_fast", "cuda", options=FAST | options)
    assert (
        check_random_cases(gpu_pool, target, count, 7, max_tokens=60, mode="mixed").total() == count
    )


@pytest.mark.gpu
def test_the_reference_on_a_gpu_equals_the_oracle(gpu_pool):
    target = Target("deep_ep_fast", "cuda", "oracle", options={"backend": "reference"})
    assert check_random_cases(gpu_pool, target, 15, max_tokens=40, mode="mixed").total() == 15


@pytest.mark.gpu
def test_the_fast_path_without_mps(tmp_path):
    with RankPool(3, "cuda", environment={"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}) as pool:
        assert check_random_cases(pool, fast(), 10, max_tokens=20, mode="mixed").total() == 10
        assert check_random_cases(pool, fast(), 20, max_tokens=20).total() == 20


@pytest.mark.gpu
def test_both_backends_on_an_nccl_group(shared_gpu):
    with RankPool(3, "cuda", backend="nccl") as pool:
        assert check_random_cases(pool, fast(), 10, mode="mixed").total() == 10
        reference = Target("deep_ep_fast", "cuda", "oracle", options={"backend": "reference"})
        assert check_random_cases(pool, reference, 5, max_tokens=20, mode="mixed").total() == 5


@pytest.mark.gpu
def test_the_fast_path_with_expandable_segments(shared_gpu):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with RankPool(3, "cuda", environment=environment) as pool:
        assert check_random_cases(pool, fast(), 15, seed=1, mode="mixed").total() == 15
        assert all(pool.run(results_are_written_in_place))


def results_are_written_in_place(rank):
    buffer, batch = new_buffer(rank), Batch(rank, tokens=512)
    settle_arena(buffer, batch)
    return is_reachable(buffer, batch.dispatch(buffer)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["throughput", "elastic", "low latency"])
def test_so_do_the_kernels_without_atomics_on_peers(gpu_pool, mode):
    gpu_pool.dissolve_groups()
    with without_peer_atomics(gpu_pool):
        ran = check_random_cases(gpu_pool, fast(arena_bytes=["0", "0", "1e9"]), 80, 5, mode=mode)
    gpu_pool.dissolve_groups()
    assert ran.total() == 80


@pytest.mark.gpu
@pytest.mark.parametrize("has_atomics", [True, False])
def test_so_does_a_slow_link(gpu_pool, has_atomics):
    """All that ranks share lies in the host's memory, microseconds away."""
    target = fast(handles=["host"], arena_bytes=["0", "1e8"])
    sizes = {"max_tokens": 60, "max_elements": 1 << 18, "topologies": [[0] * 3]}
    gpu_pool.dissolve_groups()
    with nullcontext() if has_atomics else without_peer_atomics(gpu_pool):
        assert check_random_cases(gpu_pool, target, 12, 6, mode="mixed", **sizes).total() == 12
    gpu_pool.dissolve_groups()
