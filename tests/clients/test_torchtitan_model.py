"""A model of torchtitan's own `MoE` layers trains, unedited, with each of its dispatchers."""

import importlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._library import opaque_object

import deep_ep_fast as ep
from frameworks import VOCABULARY, fresh_ranks, source_of, texts
from support import options_for, variables

pytestmark = pytest.mark.busy

EXPERTS, TOPK, HIDDEN, BATCH, LENGTH = 8, 2, 64, 4, 16
SIZES = {"hidden_dim": HIDDEN, "num_max_tokens_per_rank": BATCH * LENGTH}
DISPATCHERS = {
    "DeepEP": ("DeepEP", SIZES),
    "HybridEP": ("HybridEP", SIZES),
    "HybridEP without a sync": ("HybridEP", SIZES | {"non_blocking_capacity_factor": 1.0}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fresh_pool(request):
    with fresh_ranks(request, "nccl") as pool:
        yield pool


def make_up_for_an_older_torch():
    """What torchtitan imports of a later one, and uses only when it compiles."""
    vars(opaque_object).setdefault("CustomClassBase", opaque_object.OpaqueBase)
    if torch.__version__ >= "2.13":
        return
    schemas = importlib.import_module("torch._library.infer_schema")
    register, compile_ = opaque_object.register_opaque_type, torch.compile

    def register_as_a_result_too(kind, **options):
        register(kind, **options)
        schemas.SUPPORTED_RETURN_TYPES[kind] = opaque_object.get_opaque_type_name(kind)

    opaque_object.register_opaque_type = register_as_a_result_too
    torch.compile = lambda *given, recompile_limit=None, **options: compile_(*given, **options)
    torch.compiler._is_non_strict_tracing = lambda: False
    sys.modules["torch.cuda._graph_annotations"] = mock.Mock()


def start(rank):
    ep.install_alias()
    make_up_for_an_older_torch()
    from torchtitan.distributed.deepep import deepep, hybridep
    from torchtitan.distributed.spmd_types import set_spmd_meshes

    mesh = dist.DeviceMesh.from_group(rank.group, rank.device.type, mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    if rank.device.type == "cpu":  # The ops are registered for CUDA alone.
        deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
        deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
        for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
            op = getattr(hybridep, f"_{name}_impl")
            op.register_kernel("cpu", op._init_fn)
        dist.all_to_all = uneven_all_to_all


def uneven_all_to_all(outputs, inputs, group):
    """Gloo's own takes only parts of one size."""
    rows, sizes = torch.cat(outputs), [*map(len, outputs)]
    dist.all_to_all_single(rows, torch.cat(inputs), sizes, [*map(len, inputs)], group)
    torch._foreach_copy_(outputs, rows.split(sizes))


def moe_layer(rank, kind, options):
    from torchtitan.models.common import config_utils
    from torchtitan.models.common.activation import Softmax
    from torchtitan.models.common.moe import token_dispatcher

    sizes = {"num_experts": EXPERTS, "top_k": TOPK}
    experts = config_utils.make_routed_experts_config(
        dim=HIDDEN, hidden_dim=32, param_init={}, enable_ep=True, **sizes
    )
    dispatcher = getattr(token_dispatcher, f"{kind}TokenDispatcher")
    experts.token_dispatcher = dispatcher.Config(**sizes, **options)
    router = config_utils.make_router_config(
        dim=HIDDEN, gate_param_init={}, score_func=Softmax.Config(), **sizes
    )
    layer = config_utils.make_moe_config(
        num_experts=EXPERTS, router=router, routed_experts=experts, enable_sp=False
    ).build()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.2)
    for linear in (layer.routed_experts.w13, layer.routed_experts.w2):
        linear.weight = nn.Parameter(linear.weight.chunk(rank.count)[rank.index].clone())
    with variables(**options_for(rank)):
        layer.routed_experts.token_dispatcher.init_buffer()
    return layer


def train(rank, kind, options, num_steps):
    """Each step's loss. Only the experts are shared: each rank trains its own copy of the rest."""
    from torchtitan.distributed.deepep import deepep, hybridep

    torch.manual_seed(0)
    layers = [moe_layer(rank, kind, options) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), *layers, nn.Linear(HIDDEN, VOCABULARY))
    optimizer = torch.optim.SGD(model.to(rank.device).parameters(), lr=0.1)
    batches = texts(rank, BATCH, LENGTH)
    text = next(batches)

    def step():
        x = model[0](text[:, :-1].flatten())
        for layer in layers:
            x = x + layer(nn.functional.rms_norm(x, [HIDDEN]).bfloat16())
        loss = nn.functional.cross_entropy(model[-1](x), text[:, 1:].flatten())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.detach()

    losses, graph, is_captured = [], None, "non_blocking_capacity_factor" in options
    for number in range(num_steps):
        if number == 2 and is_captured and rank.device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loss = step()
        text.copy_(next(batches))
        graph.replay() if graph else (loss := step())
        losses.append(float(loss))
    assert not hybridep.check_hybridep_over_budget()
    buffer = {"DeepEP": deepep._buffer, "HybridEP": hybridep._buffer}.get(kind)
    return losses, buffer and buffer.backend


def compare(rank):
    start(rank)
    num_steps = 20 if rank.device.type == "cuda" else 8
    wanted, _ = train(rank, "AllToAll", {}, num_steps)
    assert wanted[-1] < wanted[0] - 0.5
    runs = {name: train(rank, *dispatcher, num_steps) for name, dispatcher in DISPATCHERS.items()}
    # These round the router's weights to BF16, and AllToAll does not. A token has two rows, and a
    # sum of two has only one order, so among themselves they agree.
    losses, _ = runs["DeepEP"]
    assert losses == pytest.approx(wanted, abs=0.02)
    assert runs == dict.fromkeys(runs, (losses, options_for(rank)["backend"]))


def test_each_dispatcher_gives_the_losses_of_all_to_all(fresh_pool):
    source_of("torchtitan", "distributed/deepep/hybridep.py")
    fresh_pool.run(compare, timeout=300)
