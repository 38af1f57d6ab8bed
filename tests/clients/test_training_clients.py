"""Megatron-LM's and torchtitan's own code, unedited, against a dense mixture of experts.

Each test takes the version that is installed, and is skipped if that lacks what it tests.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_conformance import RankPool
from dense_moe import HIDDEN, TOPK, DenseMoE, run_experts
from frameworks import MEGATRON_BUFFERS, fresh_ranks, import_megatron, megatron_source, source_of
from support import assert_same, options_for, variables

pytestmark = pytest.mark.busy

GROWING = [[19, 7], [19, 45], [3, 45]]  # One rank's batch grows, and it alone builds a new buffer.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fresh_pool(request):
    with fresh_ranks(request) as pool:
        yield pool


def train_with_megatron(rank, backend, capacity):
    import_megatron(rank)
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import fused_a2a
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher

    dense = DenseMoE(rank)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=dense.num_experts,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        expert_model_parallel_size=rank.count,
        add_bias_linear=False,
    )
    if capacity:  # The config takes these only with Transformer Engine, which the experts need.
        config.moe_expert_rank_capacity_factor, config.moe_use_grouped_tensor = capacity, True
    alone, _ = dist.new_subgroups(1)
    groups = SimpleNamespace(ep=rank.group, expt_tp=alone, tp_ep=rank.group)
    dispatcher = MoEFlexTokenDispatcher(4, [4 * rank.index + i for i in range(4)], config, groups)

    for step, counts in enumerate([[19, 19], [45, 45], [3, 3]] if capacity else GROWING):
        x, router, up, down = leaves = dense.leaves(counts)
        weights, ids = dense.route(x, router)
        probs = weights.new_zeros(len(x), dense.num_experts).scatter(1, ids, weights)
        overlaps = [step != 2] * 2
        with variables(**options_for(rank)):
            sent = dispatcher.dispatch_preprocess(x, probs > 0, probs)
            received = dispatcher.token_dispatch(*sent, *overlaps)
        rows, per_expert, row_weights = dispatcher.dispatch_postprocess(*received)
        used, spare = int(per_expert.sum()), len(rows) - int(per_expert.sum())
        rows = run_experts(rows[:used], per_expert.tolist(), up, down) * row_weights[:used, None]
        rows = torch.nn.functional.pad(rows, (0, 0, 0, spare))
        y = dispatcher.token_combine(dispatcher.combine_preprocess(rows), *overlaps)
        dense.assert_matches(counts, dispatcher.combine_postprocess(y), leaves)
    assert not (capacity and dispatcher._comm_manager.over_budget)
    return getattr(fused_a2a, MEGATRON_BUFFERS[backend]).backend


# Each expert is padded to 256 rows, so these few tokens need a large factor.
@pytest.mark.parametrize(
    ("backend", "capacity"), [*((name, None) for name in MEGATRON_BUFFERS), ("hybridep", 128.0)]
)
def test_megatrons_flex_dispatcher(fresh_pool, backend, capacity):
    source = megatron_source()
    if backend not in source or (capacity and "rank_capacity" not in source):
        pytest.skip("this needs megatron-core 0.21")
    ran_on = fresh_pool.run(train_with_megatron, backend, capacity)
    assert ran_on == ["fast" if fresh_pool.device == "cuda" else "reference"] * 2


def train_and_decode_with_torchtitan(rank):
    ep.install_alias()
    from torchtitan.distributed.deepep import deepep

    dense, remat = DenseMoE(rank), {"remat_region_name": "experts", "recompute": False}
    with variables(**options_for(rank)):
        buffer = deepep.get_buffer(
            rank.group, hidden=HIDDEN, num_max_tokens_per_rank=64, num_topk=TOPK
        )

    def moe(x, router, experts, **options):
        weights, ids = dense.route(x, router)
        rows, counts, state = deepep.dispatch_tokens(
            x, ids, weights, 4, dense.num_experts, num_tokens_per_rank=48, **remat, **options
        )
        y = deepep.combine_tokens(experts(rows, counts), state, **remat)
        deepep.sync_combine()
        return y

    for counts in GROWING:
        x, router, *matrices = leaves = dense.leaves(counts)
        y = moe(x, router, lambda rows, sizes: run_experts(rows, sizes.tolist(), *matrices))  # noqa: B023
        dense.assert_matches(counts, y, leaves)

    def scale_by_expert(rows, counts):
        numbers = torch.arange(len(rows), device=rows.device)
        local = torch.searchsorted(counts.cumsum(0), numbers, right=True)
        return rows * (1 + local + 4 * rank.index)[:, None]

    with torch.no_grad():
        static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
        eager = moe(x, router, scale_by_expert, cuda_graph_compatible=True)
        with torch.cuda.graph(graph):
            replayed = moe(static, router, scale_by_expert, cuda_graph_compatible=True)
        static.copy_(x)
        graph.replay()
        weights, ids = dense.route(x, router)
        torch.testing.assert_close(eager, x * (weights * (1 + ids)).sum(1, keepdim=True))
        assert_same(replayed, eager)
    return buffer.backend


@pytest.mark.gpu
def test_torchtitans_deepep_module(shared_gpu):
    source_of("torchtitan", "distributed/deepep/deepep.py")
    with RankPool(2, "cuda") as pool:
        assert pool.run(train_and_decode_with_torchtitan) == ["fast"] * 2
