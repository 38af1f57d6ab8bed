"""`ExpertParallel` with spare experts: its plan, its gradients, graphs and compilation."""

import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

import deep_ep_fast as ep
import stub_cuda
from deep_ep_reference.spec import balancing
from dense_moe import DenseMoE
from support import assert_same, new, on_ranks, options_for, raises_promptly

pytestmark = pytest.mark.busy


def new_layer(rank, num_experts, **options):
    if "STUB_DRIVER" not in os.environ:
        return ep.ExpertParallel(rank.group, num_experts, **options_for(rank) | options)
    stub_cuda.ElasticBuffer(rank.group)
    return ep.ExpertParallel(rank.group, num_experts, **{"backend": "fast"} | options)


def assert_plans(rank, seed, nodes=None, **options):
    """Each row says which token it is, and expert e multiplies by e + 1."""
    chance, drawn = random.Random(seed), {"generator": torch.Generator().manual_seed(seed)}
    num_experts, num_spares = chance.randint(2, 11), chance.randint(1, 3)
    topk, skew = chance.randint(1, 2), 2 * torch.rand(num_experts, **drawn) ** 3
    sizes = [chance.choice([0, 5, 40, 600 if seed % 4 == 0 else 33]) for _ in range(rank.count)]
    all_ids = [(torch.rand(size, num_experts, **drawn) + skew).topk(topk)[1] for size in sizes]
    all_ids = [ids.masked_fill(torch.rand(ids.shape, **drawn) < 0.1, -1) for ids in all_ids]
    wanted = balancing.lend(all_ids, num_experts, num_spares, nodes)

    options |= {"spare_experts": num_spares, "max_tokens": chance.choice([None, 600])}
    parallel = new_layer(rank, num_experts, **options)
    ids = all_ids[rank.index].to(rank.device, chance.choice([torch.int32, torch.int64]))
    x = torch.tensor([[rank.index, token, 1.0, 0] for token in range(len(ids))]).view(-1, 4)
    x = x.to(rank.device)
    rows, offsets, route = parallel.dispatch(x, ids, torch.ones_like(ids, dtype=torch.float32))
    assert route.mapping.tolist() == wanted.mapping
    groups = zip([0, *offsets.tolist()], route.counts.tolist(), strict=False)
    got = [[*map(tuple, rows[start : start + count, :2].tolist())] for start, count in groups]
    assert got == wanted.groups[rank.index]

    factors = torch.arange(1.0, num_experts + 1)[parallel.local_experts, None, None]
    weight = (factors * torch.eye(4)).to(rank.device).requires_grad_()
    y = parallel.combine(parallel.grouped_mm(rows, weight, route), route)
    assert_same(y, x * (ids + 1).sum(1, keepdim=True))
    y.backward(torch.ones_like(y))
    counts = (torch.cat(all_ids).flatten() + 1).bincount(minlength=num_experts + 1)[1:]
    assert weight.grad[:, 2, 0].tolist() == counts[parallel.local_experts].tolist()
    parallel.buffer.check()
    return sum(expert >= 0 for slots in wanted.mapping for expert in slots)


@on_ranks(4, fresh=False)
def test_generated_plans_match_the_specification(anywhere):
    assert sum(assert_plans(anywhere, seed) for seed in range(4)) > 8
    if new(anywhere, "EPBuffer").backend == "fast":
        assert assert_plans(anywhere, 1, backend="check")


def plans_on_two_nodes(rank):
    first = new(rank, "EPBuffer", node_id=rank.index % 2)
    nodes, node_id = [[0, 2], [1, 3]], rank.index % 2
    assert sum(assert_plans(rank, seed, nodes, node_id=node_id) for seed in (1, 2)) > 1
    first.destroy()


@pytest.mark.parametrize("ranks", ["cpu_pool", "stub_ranks"])
def test_experts_are_lent_only_within_their_node(ranks, request):
    request.getfixturevalue(ranks).run(plans_on_two_nodes, num_ranks=4)


def moe(parallel, x, router, up, down):
    rows, _, route = parallel.dispatch(x, *reversed(DenseMoE.route(x, router)))
    rows = parallel.grouped_mm(silu(parallel.grouped_mm(rows, up, route)), down, route)
    return parallel.combine(rows, route)


def lopsided(rank, dtype, **options):
    """Of four ranks with five experts the last has none, so it always borrows."""
    return DenseMoE(rank, dtype, 5), new_layer(rank, 5, spare_experts=2, **options)


def assert_trains(dense, forward, counts=(19, 7, 0, 12)):
    leaves = dense.leaves(counts)
    dense.assert_matches(counts, forward(*leaves), leaves)


@on_ranks(4, fresh=False)
def test_gradients_match_a_dense_layer(rank):
    for max_tokens in (None, 20):
        dense, parallel = lopsided(rank, torch.bfloat16, max_tokens=max_tokens)
        assert_trains(dense, partial(checkpoint, moe, parallel, use_reentrant=False))
        assert_trains(dense, partial(moe, parallel), [0] * 4)


@on_ranks(8, fresh=False)
def test_granites_routing_is_balanced_and_changes_no_result(rank):
    with np.load(Path(__file__).parents[2] / "bench" / "granite_routing.npz") as data:
        layers = torch.from_numpy(data["topk_idx"]).long().chunk(8, 1)[rank.index].to(rank.device)
    plain, balanced = (new_layer(rank, 32, spare_experts=count) for count in (0, 2))
    drawn = {"generator": torch.Generator().manual_seed(rank.index)}
    given = [torch.randn(shape, **drawn) for shape in ((512, 8), (512, 8), (4, 8, 8))]

    def step(parallel, ids):
        x, weights, matrices = leaves = [one.to(rank.device).requires_grad_() for one in given]
        rows, _, route = parallel.dispatch(x, ids, weights)
        y = parallel.combine(parallel.grouped_mm(rows, matrices, route), route)
        return int(route.counts.sum()), y, *torch.autograd.grad(y, leaves, x.detach())

    for ids in layers:
        load, *results = step(balanced, ids)
        assert load <= 1.05 * ids.numel()
    for got, again, wanted in zip(
        results, step(balanced, ids)[1:], step(plain, ids)[1:], strict=True
    ):
        assert_same(got, again)
        assert (got - wanted).norm() <= 1e-5 * wanted.norm()


@on_ranks(2, fresh=False)
def test_no_matrix_moves_if_the_host_knows_that_the_load_is_even(anywhere):
    parallel = new_layer(anywhere, 2, spare_experts=1)
    x, weight = torch.ones(3, 4, device=anywhere.device), torch.eye(4, device=anywhere.device)
    for experts, num_dispatches in (([0, 1], 1), ([0, -1], 2)):
        parallel.buffer.check()
        before = parallel.buffer.stats()["calls"].get("dispatch", 0)
        ids = torch.tensor([experts] * 3, device=anywhere.device)
        rows, _, route = parallel.dispatch(x, ids, x[:, :2])
        y = parallel.combine(parallel.grouped_mm(rows, weight[None], route), route)
        assert_same(y, x * (ids >= 0).sum(1, keepdim=True))
        parallel.buffer.check()
        assert parallel.buffer.stats()["calls"]["dispatch"] - before == num_dispatches


@on_ranks(2)
def test_an_id_that_would_name_a_spare_slot_is_every_ranks_error(anywhere):
    parallel, x = new_layer(anywhere, 2, spare_experts=1), torch.ones(1, 4, device=anywhere.device)
    ids = torch.tensor([[3 * anywhere.index]], device=anywhere.device)
    with raises_promptly(ep.ArgumentError, "rank 1", "topk_idx[0, 0] is 3"):
        parallel.dispatch(x, ids, x[:, :1])
    rows, _, route = parallel.dispatch(x, ids * 0, x[:, :1])
    assert_same(parallel.combine(rows, route), x)


@on_ranks(2, fresh=False, timeout=300)
def test_it_compiles_into_one_graph(cpu):
    dense = DenseMoE(cpu, torch.bfloat16, 3)  # Each token names all three, so rank 1 borrows.
    for sizes in ({"max_tokens": 20, "max_rows": 64}, {}):
        parallel = new_layer(cpu, 3, spare_experts=1, timeout=200, **sizes)
        torch.compiler.reset()
        compiled = torch.compile(partial(moe, parallel), fullgraph=True, backend="aot_eager")
        assert_trains(dense, compiled, [19, 7])


@on_ranks(2)
def test_a_step_with_max_rows_is_allowed_during_a_capture(stub):
    dense = DenseMoE(stub, torch.bfloat16, 3)
    forward = partial(moe, new_layer(stub, 3, spare_experts=1, max_tokens=20, max_rows=64))
    assert_trains(dense, forward, [19, 7])
    with stub_cuda.install().capturing():
        assert_trains(dense, forward, [7, 19])


@on_ranks(4)
def test_a_captured_step_plans_anew_in_each_replay(gpu):
    dense, parallel = lopsided(gpu, torch.bfloat16, max_tokens=20, max_rows=128)
    x, _, up, down = dense.leaves([19, 7, 20, 12])
    weights = torch.ones(len(x), 2, device=gpu.device)

    def step(ids):
        leaves = [one.detach().requires_grad_() for one in (x, up, down)]
        rows, _, route = parallel.dispatch(leaves[0], ids, weights)
        rows = silu(parallel.grouped_mm(rows, leaves[1], route))
        y = parallel.combine(parallel.grouped_mm(rows, leaves[2], route), route)
        return route.mapping, y.detach(), *torch.autograd.grad(y, leaves, x.detach())

    routings = [torch.tensor([pair] * len(x), device=gpu.device) for pair in ([0, 1], [4, 2])]
    wanted, graph, static = [*map(step, routings)], torch.cuda.CUDAGraph(), routings[0].clone()
    assert not torch.equal(wanted[0][0], wanted[1][0])
    parallel.buffer.check()
    with torch.cuda.graph(graph):
        results = step(static)
    for ids, right in zip(routings, wanted, strict=True):
        static.copy_(ids)
        graph.replay()
        for got, one in zip(results, right, strict=True):
            assert_same(got, one)
    parallel.buffer.check()
