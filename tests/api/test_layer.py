"""`ExpertParallel` against a dense mixture of experts, forward and backward."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch.nn.functional import grouped_mm, silu
from torch.utils.checkpoint import checkpoint

import deep_ep_fast as ep
from dense_moe import DenseMoE
from support import assert_same, on_ranks, options_for, raises_promptly

pytestmark = pytest.mark.busy

UNEVEN = [[19, 7], [5, 40], [0, 9]]


def new_layer(rank, dtype, **options):
    dense = DenseMoE(rank, dtype)
    return dense, ep.ExpertParallel(rank.group, dense.num_experts, **options_for(rank) | options)


def moe(parallel, x, router, up, down):
    weights, ids = DenseMoE.route(x, router)
    rows, offsets, route = parallel.dispatch(x, ids, weights)
    rows = grouped_mm(silu(grouped_mm(rows, up, offs=offsets)), down, offs=offsets)
    return parallel.combine(rows, route)


def assert_trains(dense, forward, batches=UNEVEN):
    for counts in batches:
        leaves = dense.leaves(counts)
        dense.assert_matches(counts, forward(*leaves), leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("max_tokens", [None, 40, 600])
@on_ranks(2, fresh=False)
def test_gradients_match_a_dense_layer(rank, max_tokens, dtype):
    dense, parallel = new_layer(rank, dtype, max_tokens=max_tokens)
    assert_trains(dense, partial(moe, parallel))


@pytest.mark.parametrize("use_reentrant", [False, True])
@on_ranks(2, fresh=False)
def test_activations_can_be_recomputed(rank, use_reentrant):
    dense, parallel = new_layer(rank, torch.float32)
    before = parallel.buffer.stats()["calls"].get("expanded dispatch", 0)
    assert_trains(dense, partial(checkpoint, moe, parallel, use_reentrant=use_reentrant))
    parallel.buffer.check()
    assert parallel.buffer.stats()["calls"]["expanded dispatch"] - before == 2 * len(UNEVEN)


@pytest.mark.parametrize(("max_tokens", "recomputes"), [(None, False), (None, True), (40, False)])
@on_ranks(2, fresh=False, timeout=300)
def test_it_compiles_into_one_graph(rank, max_tokens, recomputes):
    dense, parallel = new_layer(rank, torch.bfloat16, max_tokens=max_tokens, timeout=200)

    def forward(*leaves):
        if recomputes:
            return checkpoint(moe, parallel, *leaves, use_reentrant=False)
        return moe(parallel, *leaves)

    torch.compiler.reset()
    # Inductor takes most of a minute, so one case stands for all.
    backend = "inductor" if max_tokens is None and not recomputes else "aot_eager"
    assert_trains(dense, torch.compile(forward, fullgraph=True, backend=backend), UNEVEN[:2])


@on_ranks(2)
def test_a_step_with_max_tokens_can_be_captured(gpu):
    dense, parallel = new_layer(gpu, torch.bfloat16, max_tokens=16)
    x, *weights = (leaf.detach() for leaf in dense.leaves([16, 9]))
    wanted, graph, static = moe(parallel, x, *weights), torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        got = moe(parallel, static, *weights)
    static.copy_(x)
    graph.replay()
    assert_same(got, wanted)


@on_ranks(2)
def test_groups_end_at_the_offsets_and_are_padded_with_zeros(rank):
    parallel = ep.ExpertParallel(rank.group, 4, alignment=4, **options_for(rank))
    x = torch.tensor([[1.0], [2.0], [3.0]], device=rank.device) + 10 * rank.index
    ids = torch.tensor([[0, 3], [0, -1], [0, 2]], device=rank.device)
    rows, offsets, route = parallel.dispatch(x, ids, torch.full_like(ids, 2, dtype=torch.bfloat16))
    wanted = [[1, 2, 3, 11, 12, 13, 0, 0], [3, 13, 0, 0, 1, 11, 0, 0]][rank.index]
    assert rows.flatten().tolist() == wanted
    assert offsets.tolist() == [[8, 8], [4, 8]][rank.index]
    assert_same(parallel.combine(rows, route), 2 * x * (ids >= 0).sum(1, keepdim=True))
    assert copy.deepcopy(parallel) is parallel


@on_ranks(2)
def test_wrong_rows_on_one_rank_are_every_ranks_error(rank):
    dense, parallel = new_layer(rank, torch.float32)
    x, router, *_ = dense.leaves([6, 6])
    rows, _, route = parallel.dispatch(x, *reversed(dense.route(x, router)))
    with raises_promptly(ep.ArgumentError, "rank 1", "x must have the shape"):
        parallel.combine(rows[rank.index :], route)
        parallel.buffer.check()


@on_ranks(1)
def test_a_backward_pass_without_its_layer_says_so(cpu):
    dense, parallel = new_layer(cpu, torch.float32)
    y = moe(parallel, *dense.leaves([3]))
    del parallel
    gc.collect()
    with raises_promptly(ep.EPError, "ExpertParallel is gone"):
        y.sum().backward()
