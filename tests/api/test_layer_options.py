"""`ExpertParallel`'s meshes, uneven experts, row budget, names, FP8, overlap and compilation."""

import inspect
import os
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

import deep_ep_fast as ep
import stub_cuda
from deep_ep_fast.layer import fp8 as wire_format
from deep_ep_reference.spec import fp8
from dense_moe import HIDDEN, DenseMoE
from support import SHORT, assert_same, on_ranks, options_for, raises_promptly, times_out

busy = pytest.mark.busy


def new_layer(rank, num_experts, **options):
    if "STUB_DRIVER" not in os.environ:
        return ep.ExpertParallel(rank.group, num_experts, **options_for(rank) | options)
    stub_cuda.ElasticBuffer(rank.group)
    return ep.ExpertParallel(
        rank.group, num_experts, **{"backend": "fast", "timeout": 30} | options
    )


def tokens(rank, ids, hidden=8):
    """Token t of rank r holds 10 r + t + 1, and all weights are 1."""
    ids = torch.tensor(ids, device=rank.device)
    values = torch.arange(len(ids), device=rank.device) + 10.0 * rank.index + 1
    return values[:, None].repeat(1, hidden), ids, torch.ones_like(ids, dtype=torch.float32)


def moe(parallel, x, router, up, down, weighs_early=False):
    rows, _, route = parallel.dispatch(x, *reversed(DenseMoE.route(x, router)))
    rows = silu(parallel.grouped_mm(rows, up, route))
    if weighs_early:
        rows = (rows * route.weights[:, None]).to(rows.dtype)
    rows = parallel.grouped_mm(rows, down, route)
    return parallel.combine(rows, route, apply_weights=not weighs_early)


def assert_trains(dense, forward, counts):
    leaves = dense.leaves(counts)
    dense.assert_matches(counts, forward(*leaves), leaves)


@busy
@pytest.mark.parametrize(("num_experts", "max_tokens"), [(3, None), (5, None), (5, 20), (7, 20)])
@on_ranks(4, fresh=False)
def test_experts_are_split_as_by_chunk_also_if_a_rank_gets_none(rank, num_experts, max_tokens):
    dense = DenseMoE(rank, torch.bfloat16, num_experts)
    parallel = new_layer(rank, num_experts, max_tokens=max_tokens)
    chunks = [*torch.arange(num_experts).chunk(4), torch.arange(0)]
    assert list(range(num_experts)[parallel.local_experts]) == chunks[rank.index].tolist()
    for counts in ([19, 7, 0, 12], [0, 0, 0, 0]):
        assert_trains(dense, partial(moe, parallel), counts)


@pytest.mark.parametrize("max_tokens", [None, 4])
@on_ranks(2)
def test_an_id_of_an_expert_that_only_pads_is_every_ranks_error(anywhere, max_tokens):
    parallel = new_layer(anywhere, 3, max_tokens=max_tokens)
    with raises_promptly(ep.ArgumentError, "rank 1", "topk_idx[0, 1] is 3", "3 experts"):
        parallel.dispatch(*tokens(anywhere, [[0, 2 + anywhere.index]]))
        parallel.buffer.check()


@busy
@on_ranks(2, fresh=False)
def test_a_mesh_and_its_dtensors_are_taken(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, dense = DeviceMesh.from_group(rank.group, rank.device.type), DenseMoE(rank, num_experts=5)
    parallel = ep.ExpertParallel(mesh, 5, **options_for(rank))
    leaves = dense.leaves([9, 4])
    up, down = (
        distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).requires_grad_()
        for whole in dense.weights[1:]
    )
    for leaf, sharded in zip(leaves[2:], (up, down), strict=True):
        sharded.register_hook(lambda got, leaf=leaf: setattr(leaf, "grad", got.to_local().clone()))
    dense.assert_matches([9, 4], moe(parallel, *leaves[:2], up, down), leaves)


@on_ranks(2)
def test_a_dtensor_that_is_not_sharded_by_expert_is_refused(cpu):
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, parallel = DeviceMesh.from_group(cpu.group, "cpu"), new_layer(cpu, 2)
    rows, _, route = parallel.dispatch(*tokens(cpu, [[0, 1]]))
    weight = distribute_tensor(torch.ones(2, 8, 8), mesh, [Shard(2)], src_data_rank=None)
    with raises_promptly(ep.ArgumentError, "Shard(0)", "Shard(dim=2)"):
        parallel.grouped_mm(rows, weight, route)


@busy
@on_ranks(2, fresh=False)
def test_the_route_has_true_counts_and_unpacks_to_four(anywhere):
    parallel = new_layer(anywhere, 4, alignment=4)
    x, *routing = tokens(anywhere, [[0, 3], [0, -1], [0, 2]])
    rows, _, route = parallel.dispatch(x, *routing)
    assert route.counts.tolist() == [[6, 0], [2, 2]][anywhere.index]
    assert route.overflowed.tolist() == [0]
    weights, words, num_tokens, topk = route._replace(weights=route._asdict()["weights"])
    assert (route[0] is weights, num_tokens, topk) == (True, 3, 2)
    y = parallel.combine(rows, ep.Route(weights, words, num_tokens, topk))
    assert_same(y, x * x.new_tensor([[2], [1], [2]]))


@busy
@on_ranks(2, fresh=False)
def test_rows_past_the_budget_are_dropped_in_both_passes(anywhere):
    parallel = new_layer(anywhere, 4, alignment=4, max_tokens=3, max_rows=8)
    x, ids, weights = tokens(anywhere, [[0, 1], [1, 2], [0, 1]])
    rows, offsets, route = parallel.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
    assert (len(rows), offsets.tolist()) == (8, [[4, 8], [4, 4]][anywhere.index])
    assert route.counts.tolist() == [[4, 4], [2, 0]][anywhere.index]
    assert route.overflowed.tolist() == [1 - anywhere.index]
    y = parallel.combine(rows, route)
    y.backward(torch.ones_like(y))
    # Expert 1 has room for four of its six rows, so rank 1's last two tokens lose it.
    kept = x.new_tensor([[[1, 1]] * 3, [[1, 1], [0, 1], [1, 0]]][anywhere.index])
    assert_same(y, x * kept.sum(1, keepdim=True))
    assert_same(x.grad, kept.sum(1, keepdim=True).expand_as(x))
    assert_same(weights.grad, kept * x.sum(1, keepdim=True))


@pytest.mark.parametrize("wrong", [{"max_rows": 16}, {"max_tokens": 4, "max_rows": 9}, {"name": 3}])
@on_ranks(2)
def test_one_ranks_wrong_option_is_every_ranks_error(cpu, wrong):
    with raises_promptly(ep.ArgumentError, "rank 1", [*wrong][-1]):
        new_layer(cpu, 4, **wrong if cpu.index else {})


@pytest.mark.parametrize("max_tokens", [None, 4])
@on_ranks(2)
def test_ranks_that_skip_different_layers_are_told_both_names(anywhere, max_tokens):
    layers = [new_layer(anywhere, 4, name=name, max_tokens=max_tokens) for name in ("a.0", "a.1")]
    said = "rank {0} called ExpertParallel.dispatch in the forward pass of layer 'a.{0}'"
    with raises_promptly(ep.RankMismatch, said.format(0), said.format(1)):
        layers[anywhere.index].dispatch(*tokens(anywhere, [[0, 3]]))
        layers[0].buffer.check()


@on_ranks(2)
def test_a_layer_that_only_the_peer_has_is_told_from_a_plain_buffer(anywhere):
    parallel = new_layer(anywhere, 4, name=f"only on {anywhere.index}")
    x, ids, weights = tokens(anywhere, [[0, 3]])
    with raises_promptly(ep.RankMismatch, f"layer 'only on {anywhere.index}'"):
        parallel.dispatch(x, ids, weights)
    with raises_promptly(ep.ArgumentError, "elastic dispatch on rank 1: x must"):
        parallel.buffer.dispatch(x[0] if anywhere.index else x, ids, num_experts=4)


@on_ranks(2)
def test_a_rank_that_skips_a_backward_pass_is_told_both_passes(anywhere):
    parallel, (x, *routing) = new_layer(anywhere, 4, name="b"), tokens(anywhere, [[0, 3]])
    rows, _, route = parallel.dispatch(x.requires_grad_(), *routing)
    y = parallel.combine(rows, route)
    with raises_promptly(
        ep.RankMismatch,
        "rank 0 called ExpertParallel.combine in the backward pass of layer 'b'",
        "rank 1 called ExpertParallel.dispatch in the forward pass of layer 'b'",
    ):
        parallel.dispatch(x, *routing) if anywhere.index else y.backward(y.detach())
        parallel.buffer.check()


@on_ranks(2)
def test_a_timeout_gives_the_users_line_the_layer_and_the_pass(anywhere):
    patient, (x, *routing) = new_layer(anywhere, 4), tokens(anywhere, [[0, 3]])
    rows, _, route = patient.dispatch(x.requires_grad_(), *routing)
    patient.combine(rows, route).sum().backward()  # A process's first backward pass is slow.
    parallel = new_layer(anywhere, 4, name="late", timeout=SHORT)
    patient.buffer.barrier(with_cpu_sync=True)
    rows, _, route = parallel.dispatch(x, *routing)
    y, line = parallel.combine(rows, route), inspect.currentframe().f_lineno
    parallel.buffer.check()
    time.sleep(2 * SHORT * anywhere.index)
    place = f"test_layer_options.py:{line}, in the backward pass of layer 'late'"
    with times_out(*[] if anywhere.index else ["ExpertParallel.combine (call", place]) as caught:
        y.backward(y.detach())
        parallel.buffer.check()
    assert "custom_ops.py" not in str(caught.value).partition("stack")[0]


@pytest.mark.parametrize("place", range(3))
@on_ranks(2)
def test_none_on_one_rank_is_every_ranks_error(anywhere, place):
    parallel, given = new_layer(anywhere, 4), tokens(anywhere, [[0, 3]])
    wrong = [None if (index, anywhere.index) == (place, 1) else x for index, x in enumerate(given)]
    name = ("x", "topk_idx", "topk_weights")[place]
    with raises_promptly(ep.ArgumentError, "rank 1", f"{name} must be a plain tensor, not None"):
        parallel.dispatch(*wrong)
    rows, _, route = parallel.dispatch(*given)
    assert_same(parallel.combine(rows, route), 2 * given[0])


@on_ranks(2)
def test_one_ranks_wrong_matrices_are_every_ranks_error(anywhere):
    parallel = new_layer(anywhere, 4)
    rows, _, route = parallel.dispatch(*tokens(anywhere, [[0, 3]]))
    weight = rows.new_ones(2 + 2 * anywhere.index, 8, 8)
    with raises_promptly(ep.ArgumentError, "grouped_mm", "rank 1", "[2, in, out]", "[4, 8, 8]"):
        parallel.combine(parallel.grouped_mm(rows, weight, route), route)
        parallel.buffer.check()


@busy
@pytest.mark.parametrize("max_tokens", [None, 20])
@on_ranks(2, fresh=False)
def test_weights_that_are_applied_early_spare_the_experts_output(rank, max_tokens):
    dense, parallel = DenseMoE(rank), new_layer(rank, 8, max_tokens=max_tokens)
    assert_trains(dense, partial(moe, parallel, weighs_early=True), [19, 7])

    x, router, *_ = dense.leaves([5, 6])
    rows, _, route = parallel.dispatch(x, *reversed(dense.route(x, router)))
    for applies in (True, False):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            parallel.combine(rows, route, apply_weights=applies)
        assert any(one.shape == rows.shape for one in saved) == applies


@busy
@pytest.mark.parametrize(("hidden", "max_tokens"), [(256, None), (200, 4), (8, None)])
@on_ranks(2, fresh=False)
def test_fp8_halves_the_bytes_and_rounds_as_specified(anywhere, hidden, max_tokens):
    parallel = new_layer(anywhere, 2, fp8=True, max_tokens=max_tokens)
    _, ids, weights = tokens(anywhere, [[1 - anywhere.index]] * 3)
    x = torch.randn(3, hidden, generator=torch.Generator().manual_seed(anywhere.index))
    x = (x * torch.logspace(-2, 2, hidden)).bfloat16()
    data, scales = fp8.cast(x, round_scale=True)
    wanted = (data.float() * scales.repeat_interleave(128, 1)[:, :hidden]).bfloat16()
    assert not torch.equal(wanted, x)

    def bytes_sent():
        parallel.buffer.check()
        return parallel.buffer.stats()["bytes_sent"][1 - anywhere.index]

    before, x = bytes_sent(), x.to(anywhere.device).requires_grad_()
    rows, _, route = parallel.dispatch(x, ids, weights)
    assert 0 < bytes_sent() - before <= 3 * (hidden + 64)
    y = parallel.combine(rows, route)
    assert_same(y.cpu(), wanted)
    y.backward(x.detach())
    assert_same(x.grad, x.detach())


def two_micro_batches(parallel, x, router, up, down):
    """Each one's rows travel while the other's experts run."""
    started = [
        parallel.start_dispatch(half, *reversed(DenseMoE.route(half, router)))
        for half in x.tensor_split(2)
    ]
    returning = []
    for pending in started:
        rows, _, route = pending.wait()
        if x.is_cuda:  # A combine that did not wait for the experts would then read too early.
            torch.cuda._sleep(20_000_000)
        rows = parallel.grouped_mm(silu(parallel.grouped_mm(rows, up, route)), down, route)
        returning.append(parallel.start_combine(rows, route))
    return torch.cat([pending.wait() for pending in returning])


@busy
@pytest.mark.parametrize(("max_tokens", "recomputes"), [(None, False), (None, True), (20, False)])
@on_ranks(2, fresh=False)
def test_micro_batches_can_overlap(rank, max_tokens, recomputes):
    dense = DenseMoE(rank, torch.bfloat16)
    forward = partial(two_micro_batches, new_layer(rank, 8, max_tokens=max_tokens))
    if recomputes:
        forward = partial(checkpoint, forward, use_reentrant=False)
    for counts in ([19, 7], [1, 40]):
        assert_trains(dense, forward, counts)


@on_ranks(2, fresh=False)
def test_a_call_that_a_checkpoint_started_is_not_awaited_outside_it(cpu):
    parallel, (x, *routing) = new_layer(cpu, 4), tokens(cpu, [[0, 3]])
    pending = checkpoint(parallel.start_dispatch, x.requires_grad_(), *routing, use_reentrant=False)
    with pytest.raises(ep.ArgumentError, match="inside the activation checkpoint"):
        pending.wait()


@on_ranks(2, fresh=False)
def test_the_callers_stream_runs_on_while_a_started_combine_waits_for_a_peer(gpu):
    parallel, (x, *routing) = new_layer(gpu, 4), tokens(gpu, [[0, 3]])
    for delay in (0, 0, 0, 2):  # Loading kernels and mapping memory may wait for the whole GPU.
        rows, _, route = parallel.dispatch(x, *routing)
        parallel.buffer.check()
        time.sleep(delay * gpu.index)
        start, pending = time.monotonic(), parallel.start_combine(rows, route)
        doubled = 2 * x
        torch.cuda.current_stream().synchronize()
        seconds = time.monotonic() - start
        assert_same(pending.wait(), doubled)
    assert seconds < 1


@on_ranks(2)
def test_a_step_with_a_budget_fp8_and_overlap_can_be_captured(gpu):
    dense = DenseMoE(gpu, torch.bfloat16)
    parallel = new_layer(gpu, 8, max_tokens=8, max_rows=96, fp8=True, name="captured")
    x, *weights = (leaf.detach() for leaf in dense.leaves([16, 9]))
    wanted, static = two_micro_batches(parallel, x, *weights), torch.zeros_like(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = two_micro_batches(parallel, static, *weights)
    static.copy_(x)
    graph.replay()
    parallel.buffer.check()
    assert_same(got, wanted)


class Block(nn.Module):
    def __init__(self, parallel):
        super().__init__()
        self.parallel = parallel

    def forward(self, *leaves):
        return moe(self.parallel, *leaves)


@busy
@pytest.mark.parametrize("max_tokens", [None, 20])
@on_ranks(2, fresh=False, timeout=300)
def test_twelve_named_layers_are_compiled_once(cpu, max_tokens):
    from torch._dynamo.testing import CompileCounterWithBackend

    dense, counter = DenseMoE(cpu, torch.bfloat16), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    for index in range(12):
        block = Block(new_layer(cpu, 8, name=f"block {index}", max_tokens=max_tokens, timeout=200))
        block.compile(backend=counter, fullgraph=True)
        assert_trains(dense, block, [19, 7])
        last = block.parallel.buffer._session.flight_recorder.entries({})[-1]
        assert last.site.place.endswith(f"layer 'block {index}'")
        assert last.site.place.startswith(__file__)
    assert counter.frame_count == 1


def graph_and_shapes(rank, options):
    """Torch's disk cache finds compiled code by the graph, which holds no shapes of results."""
    parallel, graphs = new_layer(rank, 4 * rank.count, timeout=200, **options), []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    dispatch = torch.compile(lambda *given: parallel.dispatch(*given), backend=backend)
    rows, *_ = dispatch(*tokens(rank, [[0, 3]], HIDDEN))
    return *graphs, rows.shape


@busy
def test_layers_whose_results_differ_in_size_share_no_cached_graph(cpu_pool):
    cases = [(2, 4, None), (2, 40, None), (2, 40, 32), (1, 40, None), (2, 4, None)]
    found = [
        cpu_pool.run(graph_and_shapes, {"max_tokens": most, "max_rows": rows}, num_ranks=size)[-1]
        for size, most, rows in cases
    ]
    graphs, shapes = zip(*found, strict=True)
    assert len(set(graphs)) == len(set(shapes)) == 4 and graphs[0] == graphs[-1]


def test_fp8_keeps_the_largest_values_of_fp16_finite():
    x = torch.tensor([[65504, -65504] * 4], dtype=torch.float16)
    assert_same(wire_format.restore(*wire_format.compress(x), x.dtype), x)
