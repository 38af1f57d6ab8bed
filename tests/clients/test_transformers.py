"""Models of transformers through the plug-in, and examples/granite.py, against one process."""

import os
import sys
from importlib import metadata
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

import deep_ep_fast as ep
from deep_ep_conformance import RankPool
from support import on_ranks, raises_promptly

pytestmark = pytest.mark.busy

needs_the_interface = pytest.mark.skipif(
    not find_spec("transformers") or Version(metadata.version("transformers")) < Version("5.27"),
    reason="needs transformers 5.27 or later",
)

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
    "bos_token_id": None,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    | {"n_group": 2, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
    "granitemoe": {"num_local_experts": 8},
}
OWN_TOKENS = {"fsdp_size": 4, "ep_size": 2}
SAME_TOKENS = {"tp_size": 4, "tp_plan": {}, "ep_size": 4}


def saved_model(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return model


def split_model(folder, layout, **options):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    ep.register_with_transformers("under test", **options)
    config = DistributedConfig(ep_implementation="under test", **layout)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def assert_close(got, wanted):
    got = got.full_tensor() if hasattr(got, "placements") else got
    assert (got - wanted).norm() <= 1e-4 * wanted.norm(), (got - wanted).norm() / wanted.norm()


def last_call(model):
    buffer = ep.ElasticBuffer(model._mesh_manager.get_mesh("ep").get_group())
    return buffer._session.flight_recorder.entries({})[-1].site


@needs_the_interface
@pytest.mark.parametrize(
    ("kind", "layout", "length", "options"),
    [
        ("qwen3_moe", OWN_TOKENS, 9, {}),
        ("mixtral", SAME_TOKENS, 9, {"max_tokens": 8}),
        ("deepseek_v3", {"tp_size": 2, "tp_plan": {}, "fsdp_size": 2, "ep_size": 4}, 9, {}),
        ("gpt_oss", OWN_TOKENS, 9, {}),
        ("gpt_oss", SAME_TOKENS, 1, {}),  # Some ranks then send no token, and some get none.
    ],
)
@on_ranks(4, fresh=False, timeout=300)
def test_logits_and_gradients_are_those_of_one_process(
    world, kind, layout, length, options, tmp_path
):
    whole, model = saved_model(kind, tmp_path), split_model(tmp_path, layout, **options)
    num_batches = layout.get("fsdp_size", 1)
    tokens = torch.randint(96, (num_batches, length), generator=torch.Generator().manual_seed(1))
    ours = world.index * num_batches // 4
    wanted, got = whole(tokens).logits, model(tokens[ours, None]).logits
    assert_close(got[0], wanted[ours])
    assert last_call(model).place.endswith("forward pass of layer 'MoE 1'")
    wanted.square().mean().backward(), got.square().mean().backward()
    gradients = {name: one.grad for name, one in model.named_parameters()}
    for name, parameter in whole.named_parameters():
        if length > 1 or ".mlp." in name:  # With one token, queries and keys get only noise.
            assert_close(gradients[name], parameter.grad)


@needs_the_interface
@on_ranks(4, fresh=False, timeout=300)
def test_max_tokens_is_refused_for_experts_with_biases(world, tmp_path):
    saved_model("gpt_oss", tmp_path)
    with raises_promptly(ep.ArgumentError, "max_tokens needs", "GptOssExperts"):
        split_model(tmp_path, SAME_TOKENS, max_tokens=8)(torch.tensor([[1, 2]]))


def test_an_old_transformers_is_named():
    missing = {"transformers.distributed.expert_parallel": None}
    with mock.patch.dict(sys.modules, missing), pytest.raises(ImportError, match=r"5\.27"):
        ep.register_with_transformers()


def generated(model, ids, count):
    """Greedy tokens, and their logits."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([ids]), max_new_tokens=count, **options)
    return result.sequences[0, len(ids) :].tolist(), torch.stack(result.logits).numpy()


def assert_generates_alike(rank, name, prompts, wanted):
    import granite

    model = granite.load(name, rank.count)
    for ids, (tokens, logits) in zip(prompts, wanted, strict=True):
        got, got_logits = generated(model, ids, len(tokens))
        assert got == tokens
        assert abs(got_logits - logits).max() <= 1e-4 * abs(logits).max()
    assert last_call(model).operation == "ExpertParallel.combine"


@needs_the_interface
@on_ranks(4, fresh=False, timeout=300)
def test_the_example_generates_as_a_small_granite_does(world, tmp_path):
    whole, ids = saved_model("granitemoe", tmp_path).eval(), [5, 80, 3, 41, 7]
    assert_generates_alike(world, tmp_path, [ids], [generated(whole, ids, 4)])


@needs_the_interface
@pytest.mark.skipif("TEST_GRANITE" not in os.environ, reason="set TEST_GRANITE=1: it takes 10 GB")
def test_the_real_granite_gives_the_same_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import granite

    tokenizer = AutoTokenizer.from_pretrained(granite.MODEL)
    whole = AutoModelForCausalLM.from_pretrained(
        granite.MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in granite.PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    wanted = [generated(whole, ids, 32) for ids in prompts]
    del whole
    for (tokens, _), word in zip(wanted, ["Paris", "expert"], strict=True):
        assert word in tokenizer.decode(tokens)
    with RankPool(2, environment={"CUDA_VISIBLE_DEVICES": ""}) as pool:
        pool.run(assert_generates_alike, granite.MODEL, prompts, wanted, timeout=500)
