"""examples/granite.py against the same model in one process."""

import importlib.util
import os

import pytest
import torch

from support import on_ranks, options_for

pytestmark = [
    pytest.mark.busy,
    pytest.mark.skipif(
        importlib.util.find_spec("transformers") is None, reason="transformers is not installed"
    ),
]


def assert_generates_alike(rank, model, prompts, tolerance):
    """`prompts` has this rank's token ids, each with the number of tokens to add."""
    import granite

    def generate():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return [model.generate(ids, max_new_tokens=count, **options) for ids, count in prompts]

    with torch.no_grad():
        wanted = generate()
        granite.split_experts(model, rank.group, **options_for(rank) | {"timeout": 300})
        with granite.in_step(model, rank.group):
            got = generate()
    experts = granite.experts_of(model)
    assert len(experts[0].down_proj) * rank.count == model.config.num_local_experts
    for ours, theirs in zip(got, wanted, strict=True):
        assert torch.equal(ours.sequences, theirs.sequences)
        logits = torch.stack(theirs.logits)
        assert (torch.stack(ours.logits) - logits).abs().max() <= tolerance * logits.abs().max()
    return got, experts[0].parallel.buffer.backend


@on_ranks(2, timeout=300)
def test_a_small_random_model_whose_ranks_finish_at_different_steps(rank):
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    torch.manual_seed(0)
    config = GraniteMoeConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_local_experts=8,
        num_experts_per_tok=3,
        initializer_range=0.2,
        eos_token_id=None,
        experts_implementation="eager",
    )
    whole = GraniteMoeForCausalLM(config).to(rank.device).eval()
    lengths = [[(9, 3)], [(4, 8), (13, 2)]][rank.index]
    prompts = [(torch.randint(200, (1, size)).to(rank.device), more) for size, more in lengths]
    got, backend = assert_generates_alike(rank, whole, prompts, 1e-4)
    assert [len(one.logits) for one in got] == [more for _, more in lengths]
    assert backend == options_for(rank)["backend"]


@pytest.mark.skipif("TEST_GRANITE" not in os.environ, reason="set TEST_GRANITE=1: it takes 14 GB")
@on_ranks(2, timeout=590)
def test_the_real_model(cpu):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import granite

    tokenizer = AutoTokenizer.from_pretrained(granite.MODEL)
    whole = AutoModelForCausalLM.from_pretrained(
        granite.MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    chat = [{"role": "user", "content": granite.PROMPTS[cpu.index]}]
    ids = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    (got,), _ = assert_generates_alike(cpu, whole, [(ids, 32)], 1e-4)
    assert ["Paris", "expert"][cpu.index] in tokenizer.decode(got.sequences[0, ids.shape[1] :])
