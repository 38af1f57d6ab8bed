"""A whole Megatron `GPTModel` trains, unedited, with its own DDP, optimizer and schedule."""

import pytest
import torch
import torch.distributed as dist

from frameworks import (
    MEGATRON_BUFFERS,
    VOCABULARY,
    fresh_ranks,
    import_megatron,
    megatron_source,
    texts,
)
from support import options_for, variables

pytestmark = pytest.mark.busy

EXPERTS, BATCH, LENGTH, HIDDEN = 8, 2, 16, 64


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fresh_pool(request):
    with fresh_ranks(request, "nccl") as pool:
        yield pool


def start(rank):
    import_megatron(rank)
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=rank.count, create_gloo_process_groups=False
    )


def let_experts_skip_padding(model):
    """In place of Transformer Engine's, without which the config takes no rank capacity."""
    model.config.moe_use_grouped_tensor = True
    for layer in model.decoder.layers:

        def forward(rows, counts, probs, plain=layer.mlp.experts.forward):
            assert counts.device == rows.device and counts.sum() < len(rows)
            places = probs[: counts.sum()].nonzero()[:, 0]
            counts = torch.repeat_interleave(counts)[places].bincount(minlength=len(counts))
            outputs, bias = plain(rows[places], counts, probs[places])
            return torch.zeros_like(rows).index_copy(0, places, outputs), bias

        layer.mlp.experts.forward = forward


def build(rank, dispatcher, capacity):
    from megatron.core import distributed, optimizer, tensor_parallel
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0), tensor_parallel.model_parallel_cuda_manual_seed(0)
    flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": dispatcher}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=32,
        moe_router_topk=2,
        moe_router_dtype="fp32",
        expert_model_parallel_size=rank.count,
        add_bias_linear=False,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **{"moe_token_dispatcher_type": "alltoall"} if dispatcher == "alltoall" else flex,
    )
    if capacity:
        config.moe_expert_rank_capacity_factor = capacity
    layers = get_gpt_layer_local_spec(EXPERTS, False, normalization="RMSNorm")
    model = GPTModel(config, layers, VOCABULARY, LENGTH).to(rank.device)
    if capacity:
        let_experts_skip_padding(model)
    model.model_type = ModelType.encoder_or_decoder
    # All ranks would begin with the same experts, and a token on the wrong rank would not show.
    random = torch.Generator().manual_seed(rank.index)
    for name, weight in model.named_parameters():
        if "local_experts" in name:
            weight.data.copy_(torch.randn(weight.shape, generator=random) / 8)
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(), model
    )
    settings = optimizer.OptimizerConfig(lr=3e-3)
    return model, optimizer.get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)


def forward_step(batches, model):
    text = next(batches)
    positions = torch.arange(LENGTH, device=text.device)
    is_hidden = (positions > positions[:, None])[None, None]
    losses = model(text[:, :-1], positions.expand(BATCH, -1), is_hidden, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def train(rank, num_steps, dispatcher, capacity=None):
    """Each step's loss and gradient norm, and the backend that has moved the tokens."""
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.moe import fused_a2a

    (model, optimizer), history = build(rank, dispatcher, capacity), []
    batches = texts(rank, BATCH, LENGTH)
    for _ in range(num_steps):
        model.zero_grad_buffer(), optimizer.zero_grad()
        with variables(**options_for(rank)):
            parts = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=[model],
                num_microbatches=2,
                seq_length=LENGTH,
                micro_batch_size=BATCH,
            )
        dist.all_reduce(loss := sum(part["loss"] for part in parts) / (2 * rank.count))
        history.append((float(loss), float(optimizer.step()[1])))
    if dispatcher == "alltoall":
        return history, None
    (buffer := getattr(fused_a2a, MEGATRON_BUFFERS[dispatcher])).check()
    return history, buffer.backend


def compare(rank, dispatchers):
    start(rank)
    num_steps = 20 if rank.device.type == "cuda" else 5
    wanted, _ = train(rank, num_steps, "alltoall")
    assert wanted[-1][0] < wanted[0][0] - 0.2
    for dispatcher in dispatchers:
        history, backend = train(rank, num_steps, *dispatcher)
        assert backend == options_for(rank)["backend"]
        # A token has two rows, and a sum of two has only one order.
        assert history == wanted, (dispatcher, history, wanted)


def test_each_dispatcher_gives_the_losses_of_alltoall(fresh_pool):
    source = megatron_source()
    dispatchers = [(name,) for name in MEGATRON_BUFFERS if f'"{name}"' in source]
    # Each expert is padded to 256 rows, so these few tokens need a large factor.
    dispatchers += [("hybridep", 20.0)] * ("rank_capacity" in source)
    fresh_pool.run(compare, dispatchers, timeout=300)
