"""`MoE` and examples/train.py under DDP, FSDP2, checkpoints and autocast, against one process."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.functional import cross_entropy, silu
from torch.nn.parallel import DistributedDataParallel

import deep_ep_fast as ep
from support import assert_same, on_ranks, options_for, raises_promptly

pytestmark = pytest.mark.busy

HIDDEN, WIDTH, TOPK = 32, 16, 2


@cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep")[-len(shape) :])


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "placements") else tensor).detach().clone()


def weights_of(model):
    model = getattr(model, "module", model)
    return {name: whole(one) for name, one in model.state_dict().items()}


def dense_moe(x, weights, prefix=""):
    router, gate_up, down = (
        weights[prefix + name] for name in ("router.weight", "experts.gate_up", "experts.down")
    )
    shares, ids = (x @ router.T).softmax(-1).topk(TOPK)
    gate, up = torch.einsum("th,tkhw->tkw", x, gate_up[ids]).chunk(2, -1)
    y = torch.einsum("tk,tkw,tkwh->th", shares, silu(gate) * up, down[ids])
    return y + x @ weights["shared.weight"].T if "shared.weight" in weights else y


def assert_close(got, wanted, tolerance=1e-5):
    assert got.shape == wanted.shape
    assert (got - wanted).norm() <= tolerance * wanted.norm(), (got - wanted).norm() / wanted.norm()


def dense_losses(weights, num_steps):
    import train

    weights = {name: one.double().requires_grad_() for name, one in weights.items()}
    optimizer, losses = torch.optim.AdamW(weights.values(), train.LEARNING_RATE), []
    for step in range(num_steps):
        batches = [train.batch(step, rank) for rank in range(4)]
        tokens, targets = map(torch.cat, zip(*batches, strict=True))
        x = weights["embedding.weight"][tokens]
        for index in range(2):
            x = x + dense_moe(x, weights, f"layers.{index}.")
        loss = cross_entropy(x @ weights["head.weight"].T + weights["head.bias"], targets)
        loss.backward()
        assert nn.utils.clip_grad_norm_(weights.values(), train.MAX_NORM) > train.MAX_NORM
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("uses_fsdp", [False, True])
@on_ranks(4, fresh=False)
def test_the_example_trains_as_one_process_does_also_across_a_restart(world, uses_fsdp, tmp_path):
    import train

    torch.manual_seed(world.index)
    model = train.build(mesh_of(2, 2), uses_fsdp)
    wanted = dense_losses(weights_of(model), 6)
    got = train.train(model, 4, str(tmp_path))
    got += train.train(train.build(mesh_of(1, 4), not uses_fsdp), 6, str(tmp_path))
    assert got == pytest.approx(wanted, rel=2e-6) and wanted[-1] < 0.9 * wanted[0]


def sharded(mesh, num_experts=8, **options):
    from torch.distributed.fsdp import fully_shard

    moe = ep.MoE(mesh["ep"], HIDDEN, WIDTH, num_experts, TOPK, **options)
    fully_shard(moe.experts, mesh=mesh["dp"])
    return fully_shard(moe, mesh=mesh_of(4))


@pytest.mark.parametrize("num_experts", [8, 5])
@on_ranks(4, fresh=False)
def test_a_checkpoint_of_ep_4_loads_exactly_at_ep_2_and_ep_1(world, num_experts, tmp_path):
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(0)
    saved = ep.MoE(mesh_of(4), HIDDEN, WIDTH, num_experts, TOPK)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    wanted, x = weights_of(saved), torch.randn(9, HIDDEN)
    assert len(wanted["experts.down"].unique(dim=0)) == num_experts
    shapes = (4,), (2, 2), (4, 1)
    models = [ep.MoE(mesh_of(*shape), HIDDEN, WIDTH, num_experts, TOPK) for shape in shapes]
    for moe in [*models, sharded(mesh_of(2, 2), num_experts)]:
        dcp.load(moe.state_dict(), checkpoint_id=tmp_path)
        for name, got in weights_of(moe).items():
            assert_same(got, wanted[name])
        assert_close(moe(x), dense_moe(x, wanted))


def assert_gradients_match(rank, model, weights, tolerance=1e-5, gather=whole):
    """Ranks differ in their numbers of tokens. Two backward passes accumulate."""
    generator, inner = torch.Generator().manual_seed(1), getattr(model, "module", model)
    batches = [torch.randn(7 + 9 * one, HIDDEN, generator=generator) for one in range(rank.count)]
    weights = {name: one.cpu().double().requires_grad_() for name, one in weights.items()}
    for _ in range(2):
        y = model(batches[rank.index].to(rank.device)[None]).mul_(1)[0]  # As a residual sum may.
        y.float().square().sum().backward()
        wanted = [dense_moe(x.double(), weights) for x in batches]
        (torch.cat(wanted).square().sum() / rank.count).backward()
    assert_close(y.cpu(), wanted[rank.index], tolerance)
    norm = ep.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(norm.cpu(), nn.utils.clip_grad_norm_(weights.values(), 0.1), tolerance)
    assert norm > 0.2
    for name, parameter in inner.named_parameters():
        assert_close(gather(parameter.grad).cpu(), weights[name].grad, tolerance)
    torch.optim.AdamW(ep.parameter_groups(model.parameters()), foreach=True).step()
    return y


@pytest.mark.parametrize("num_experts", [8, 5])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(4, fresh=False)
def test_gradients_are_those_of_the_mean_loss(world, wrapper, num_experts):
    torch.manual_seed(world.index)  # The replicas must be equal all the same.
    shared = nn.Linear(HIDDEN, HIDDEN, bias=False)
    if wrapper == "fsdp":
        model = sharded(mesh_of(2, 2), num_experts, shared=shared)
    else:
        moe = ep.MoE(mesh_of(2, 2), HIDDEN, WIDTH, num_experts, TOPK, shared=shared)
        model = DistributedDataParallel(ep.hide_experts_from_ddp(moe))
    assert_gradients_match(world, model, weights_of(model))


@on_ranks(4, fresh=False)
def test_it_can_be_built_on_the_meta_device(world):
    with torch.device("meta"):
        model = sharded(mesh_of(2, 2))
    model.to_empty(device="cpu")
    model.router.reset_parameters(), model.experts.reset_parameters()
    weights = weights_of(model)
    assert len(weights["experts.down"].unique(dim=0)) == 8
    assert_gradients_match(world, model, weights)


@on_ranks(4, fresh=False, timeout=300)
def test_it_compiles_into_one_graph_under_ddp(world):
    torch.manual_seed(0)
    shared = nn.Linear(HIDDEN, HIDDEN, bias=False)
    moe = ep.MoE(mesh_of(2, 2), HIDDEN, WIDTH, 8, TOPK, shared=shared, max_tokens=40)
    moe.compile(fullgraph=True, backend="aot_eager")
    assert_autocasts(world, moe, dist.group.WORLD)


def assert_autocasts(rank, moe, group):
    def gather(tensor):
        """By a sum, since gloo offers little else for CUDA tensors."""
        if not hasattr(tensor, "placements"):
            return tensor.detach()
        total = torch.zeros(tensor.shape, device=rank.device)
        total[moe.parallel.local_experts] = tensor.detach().to_local()
        dist.all_reduce(total, group=tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1))
        return total

    # A router in BF16 would choose other experts than the dense one where two are close.
    moe.router.forward = lambda x: (x[:, None] * moe.router.weight).sum(2)
    ddp = DistributedDataParallel(ep.hide_experts_from_ddp(moe), process_group=group)
    weights = {name: gather(one) for name, one in moe.named_parameters()}
    ddp.forward = torch.autocast(rank.device.type, torch.bfloat16)(ddp.forward)
    assert assert_gradients_match(rank, ddp, weights, 2e-2, gather).dtype == torch.bfloat16


@pytest.mark.parametrize("max_tokens", [None, 20])
@on_ranks(2, fresh=False)
def test_autocast_with_a_shared_expert_under_ddp(rank, max_tokens):
    torch.manual_seed(0)
    mesh = DeviceMesh.from_group(rank.group, rank.device.type)
    options = options_for(rank) | {"max_tokens": max_tokens}
    shared = nn.Linear(HIDDEN, HIDDEN, bias=False, device=rank.device)
    assert_autocasts(
        rank, ep.MoE(mesh, HIDDEN, WIDTH, 5, TOPK, shared=shared, **options), rank.group
    )


@on_ranks(4, fresh=False)
def test_one_ranks_wrong_tokens_are_every_ranks_error(world):
    moe = ep.MoE(mesh_of(4), HIDDEN, WIDTH, 8, TOPK, timeout=30)
    with raises_promptly(ep.ArgumentError, "rank 2", "[tokens, ..., 32], not [3, 8]"):
        moe(torch.zeros(3, 8 if world.index == 2 else HIDDEN))


@on_ranks(4, fresh=False)
def test_wrappers_that_would_average_over_the_wrong_ranks_are_refused(world):
    from torch.distributed.fsdp import fully_shard

    mesh, x = mesh_of(2, 2), torch.randn(3, HIDDEN)

    def new(mesh):
        return ep.MoE(mesh, HIDDEN, WIDTH, 8, TOPK)

    for group in (None, mesh.get_group("dp")):
        with raises_promptly(ep.ArgumentError, "DDP averages over ranks", "a mesh of all ranks"):
            DistributedDataParallel(ep.hide_experts_from_ddp(new(mesh["ep"])), process_group=group)(
                x
            )
    with raises_promptly(ep.ArgumentError, "FSDP averages the router over ranks"):
        fully_shard(new(mesh["ep"]), mesh=mesh["dp"])(x)
    with raises_promptly(ep.ArgumentError, "FSDP averages the router over ranks [0, 1, 2, 3]"):
        moe = new(mesh["ep"])
        fully_shard(moe, mesh=mesh_of(4), ignored_params=set(moe.experts.parameters()))(x)
    with raises_promptly(ep.ArgumentError, "DDP averages over ranks"):
        DistributedDataParallel(new(mesh["ep"]), device_mesh=mesh["dp"], init_sync=False)(x)
    with raises_promptly(ep.ArgumentError, "hide_experts_from_ddp"):
        DistributedDataParallel(new(mesh), init_sync=False)(x)


@on_ranks(4, fresh=False)
def test_torch_refuses_what_it_cannot_do_with_the_experts(world):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_of(2, 2)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        DistributedDataParallel(ep.MoE(mesh, HIDDEN, WIDTH, 8, TOPK))
    with pytest.raises((RuntimeError, AssertionError), match="overlapping"):
        fully_shard(ep.MoE(mesh["ep"], HIDDEN, WIDTH, 8, TOPK), mesh=mesh_of(4))
    for moe in (ep.MoE(mesh, HIDDEN, WIDTH, 8, TOPK), sharded(mesh)):
        moe(torch.randn(3, HIDDEN)).sum().backward()
        with pytest.raises((RuntimeError, ValueError), match=r"mixed torch\.Tensor|same mesh"):
            nn.utils.clip_grad_norm_(moe.parameters(), 1)


def test_a_single_parameter_is_clipped_too():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    assert ep.clip_grad_norm_(weight, 1) == 5
    assert weight.grad.norm() == pytest.approx(1)
    assert ep.parameter_groups(weight)[0]["params"][0] is weight
