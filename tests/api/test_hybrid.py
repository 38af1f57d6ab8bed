"""`HybridEPBuffer` against its specification, and what generated cases leave out."""

import pytest
import torch

import deep_ep_fast as ep
from decoding import captured
from deep_ep_reference.spec import hybrid as spec
from support import Batch, assert_same, new, on_ranks, raises_promptly

HIDDEN, LOCAL = 48, 3


def new_hybrid(rank, **options):
    return new(rank, "HybridEPBuffer", HIDDEN, 16, LOCAL, **options)


def of_all_ranks(rank, experts=None, density=0.4):
    """Rows, maps and probs on the CPU. The last rank has no tokens."""
    random, experts = torch.Generator().manual_seed(0), experts or LOCAL * rank.count
    counts = [9 + index for index in range(rank.count - 1)] + [0]
    return (
        [torch.randn(count, HIDDEN, generator=random).bfloat16() for count in counts],
        [torch.rand(count, experts, generator=random) < density for count in counts],
        [torch.randn(count, experts, generator=random) for count in counts],
    )


def own(rank, *lists):
    return [tensors[rank.index].to(rank.device) for tensors in lists]


def assert_all_same(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert_same(ours.cpu(), theirs)


@pytest.mark.parametrize(
    ("budget", "non_blocking"), [(None, False), (64, True), (12, True), (10, False)]
)
@on_ranks(3, fresh=False)
def test_permuted_rows_are_those_of_the_specification(rank, budget, non_blocking):
    buffer, (xs, maps, probs) = new_hybrid(rank), of_all_ranks(rank)
    x, routing_map, own_probs = own(rank, xs, maps, probs)
    sizes = {"pad_multiple": 4, "num_permuted_tokens": budget}
    rows, row_probs, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=x, routing_map=routing_map, probs=own_probs, non_blocking=non_blocking, **sizes
    )
    received = spec.dispatch_with_permute(xs, maps, probs=probs, **sizes)
    wanted, used = received[rank.index], int(counts.sum())
    assert scales is None and len(rows) == len(wanted.rows) and len(handle) == 11
    assert counts.device.type == (rank.device.type if non_blocking else "cpu")
    assert_all_same((rows[:used], row_probs[:used]), (wanted.rows[:used], wanted.probs[:used]))
    assert_all_same((counts, handle[-1]), wanted[3:])
    assert bool(handle[-1]) == (budget in (10, 12)) and handle[7] is counts

    # Megatron passes the sum of the counts here, as a tensor.
    again = buffer.dispatch_with_permute(hidden=x, handle=handle, num_permuted_tokens=counts.sum())
    assert_same(again[0][:used], rows[:used])
    back = [one.rows for one in received], maps
    sums = spec.combine_with_unpermute(*back, probs=[one.probs for one in received], **sizes)
    got = buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle)
    assert_all_same(got, sums[rank.index])


@pytest.mark.parametrize("nodes", [None, [[0, 2], [1]]], ids=["one node", "two nodes"])
@on_ranks(3)
def test_so_are_rows_that_are_not_permuted(cpu, nodes):
    buffer = new_hybrid(cpu, node_id=cpu.index % 2 if nodes else None)
    xs, maps, probs = of_all_ranks(cpu)
    x, routing_map, own_probs = own(cpu, xs, maps, probs)
    rows, row_probs, _, handle = buffer.dispatch(x, routing_map=routing_map, probs=own_probs)
    received = spec.dispatch(xs, maps, probs, nodes)
    assert_all_same((rows, row_probs), received[cpu.index])
    local = torch.cat(maps)[:, LOCAL * cpu.index :][:, :LOCAL]
    assert len(handle) == 7 and handle[3].tolist() == [len(rows)]
    assert_same(handle[4], local[local.any(1)])
    assert_same(buffer.dispatch(x, handle=handle)[0], rows)
    back_rows, back_probs = zip(*received, strict=True)
    sums = spec.combine(back_rows, maps, back_probs, nodes)
    assert_all_same(buffer.combine(rows, row_probs, handle), sums[cpu.index])


@on_ranks(2)
def test_all_ways_to_give_a_routing_agree(anywhere):
    buffer, batch = new_hybrid(anywhere), Batch(anywhere, 7, HIDDEN, experts=200)
    batch.ids[2, 0] = -1
    routing_map, probs = ep.indices_to_map(batch.ids, batch.weights, 7, 200)
    assert routing_map.sum() == 13 and ep.indices_to_map(batch.ids, None, 7, 200)[1] is None
    ids = {"topk_idx": batch.ids.short(), "num_of_experts": 200}
    results = []
    for routing in (
        {"routing_map": routing_map, "probs": probs},
        {"routing_map": routing_map.T.contiguous().T.int(), "probs": probs.double()},
        ids | {"probs": probs + ~routing_map},
        ids | {"topk_weights": batch.weights},
    ):
        rows, row_probs, _, counts, handle = buffer.dispatch_with_permute(hidden=batch.x, **routing)
        sums = buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle)
        assert_same(sums[0], batch.x * routing_map.sum(1, keepdim=True))
        assert_same(sums[1], probs)
        assert_same(handle[4].sum(0).cpu(), counts)
        results.append((rows.cpu(), row_probs.cpu(), counts))
    for other in results[1:]:
        assert_all_same(other, results[0])
    flat = buffer.dispatch(batch.x, **ids, topk_weights=batch.weights)
    assert_same(flat[1], buffer.dispatch(batch.x, routing_map=routing_map, probs=probs)[1])


@on_ranks(2)
def test_a_rank_may_have_a_budget_of_no_rows(anywhere):
    buffer, batch = new_hybrid(anywhere), Batch(anywhere, 5, HIDDEN)
    budget, routing = 64 * anywhere.index, {"topk_idx": batch.ids, "num_of_experts": 4}
    rows, probs, _, counts, handle = buffer.dispatch_with_permute(
        hidden=batch.x,
        topk_weights=batch.weights,
        num_permuted_tokens=budget,
        non_blocking=True,
        **routing,
    )
    assert len(rows) == len(probs) == budget >= counts.sum() and bool(handle[-1]) == (budget == 0)
    assert len(buffer.dispatch_with_permute(hidden=batch.x, handle=handle)[0]) == budget
    sums, back = buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)
    assert_same(sums, batch.x * (batch.ids >= 2).sum(1, keepdim=True))
    assert not back[:, :2].any() and back[:, 2:].any()


@on_ranks(2)
def test_a_map_may_name_64_experts_for_a_token_and_no_more(anywhere):
    buffer, x = new_hybrid(anywhere), torch.ones(3, HIDDEN, device=anywhere.device)
    routing_map = (torch.arange(130, device=x.device) % 2 == 0).repeat(3, 1)
    routing_map[:, 0] = False
    rows, *_, handle = buffer.dispatch_with_permute(hidden=x, routing_map=routing_map)
    assert_same(buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], 64 * x)
    routing_map[2, 0] = anywhere.index == 1
    with raises_promptly(ep.ArgumentError, "on rank 1: routing_map[2] names more than 64 experts"):
        buffer.dispatch_with_permute(hidden=x, routing_map=routing_map)


@on_ranks(2)
def test_one_ranks_mistake_is_named_on_all(anywhere):
    buffer, batch = new_hybrid(anywhere), Batch(anywhere, 5, HIDDEN)
    routing_map, probs = ep.indices_to_map(batch.ids, batch.weights, 5, 4)
    right = {"hidden": batch.x, "topk_idx": batch.ids.int(), "num_of_experts": 4, "probs": probs}
    for wrong, said in [
        ({"hidden": None}, "hidden must be a dense tensor"),
        ({"hidden": batch.x.long()}, "hidden must be bfloat16"),
        ({"scaling_factor": probs}, "hidden comes with scales"),
        ({"topk_idx": None}, "pass routing_map, or topk_idx"),
        ({"topk_idx": batch.ids + 4}, "topk_idx[0, 0] is"),
        ({"routing_map": ep.indices_to_map(batch.ids - 9, None, 5, 4)[0]}, "topk_idx[0, 0] is -"),
        ({"routing_map": routing_map[1:]}, "routing_map must have the shape [5, experts]"),
        ({"routing_map": routing_map[:, 1:]}, "3 experts cannot be divided"),
        ({"probs": probs[:, 1:]}, "probs must have the shape [5, 4]"),
        ({"num_of_experts_per_rank": 3}, "num_of_experts_per_rank is 3"),
        ({"pad_multiple": "8"}, "pad_multiple must be a whole number"),
    ]:
        with raises_promptly(ep.ArgumentError, "on rank 1", said):
            buffer.dispatch_with_permute(**right | (wrong if anywhere.index else {}))
    rows, *_, handle = buffer.dispatch_with_permute(**right)
    for call, said in [
        (lambda: buffer.dispatch_with_permute(**right, non_blocking=True), "num_permuted_tokens"),
        (lambda: buffer.combine(rows, handle=handle), "not the other dispatch"),
        (lambda: buffer.combine_with_unpermute(hidden=rows), "not NoneType"),
    ]:
        with raises_promptly(ep.ArgumentError, said):
            call()
        buffer.recover()
    rows, flat_probs, _, handle = buffer.dispatch(batch.x, routing_map=routing_map, probs=probs)
    with raises_promptly(ep.RankMismatch, "on rank 0, but"):
        buffer.combine(rows, flat_probs if anywhere.index else None, handle)
        buffer.check()


@pytest.mark.parametrize("tokens", [12, 900])
@on_ranks(2)
def test_a_graph_follows_new_maps_and_tells_of_dropped_rows(gpu, tokens):
    buffer, batch = new_hybrid(gpu), Batch(gpu, tokens, HIDDEN)

    def layer():
        routing_map, probs = ep.indices_to_map(batch.ids, batch.weights, tokens, 4)
        rows, _, _, counts, handle = buffer.dispatch_with_permute(
            hidden=batch.x,
            routing_map=routing_map,
            probs=probs,
            num_permuted_tokens=3 * tokens,
            non_blocking=True,
        )
        return buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], counts, handle[-1]

    layer()
    graph, (sums, counts, flag) = captured(layer)
    for experts, rows in [((0, 2), 2), ((0, 1), 0 if gpu.index else 3), ((3, 1), 2)]:
        batch.ids.copy_(torch.tensor(experts))
        graph.replay()
        assert (counts.sum(), flag) == (rows * tokens, rows == 3)
        assert_same(sums, batch.x * (1 if gpu.index and experts == (0, 1) else 2))
