"""Generates text with IBM's granite-3.1-1b-a400m-instruct, its experts split over the ranks.

    pip install transformers
    torchrun --nproc-per-node=2 examples/granite.py "Name three rivers." "What is a GPU?"

Each rank answers its own share of the prompts, and serves its experts until all have finished.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.moe import ExpertsInterface

import deep_ep_fast

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["What is the capital of France?", "Explain a mixture of experts in two sentences."]


def run_experts(experts: Any, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    rows, offsets, route = experts.parallel.dispatch(x, topk_idx, topk_weights)
    gate, up = grouped_mm(rows, experts.gate_up_proj.mT, offs=offsets).chunk(2, dim=-1)
    rows = grouped_mm(experts.act_fn(gate) * up, experts.down_proj.mT, offs=offsets)
    return experts.parallel.combine(rows, route)


ExpertsInterface.register("deep_ep_fast", run_experts)


def experts_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "gate_up_proj")]


def split_experts(model: Any, group: dist.ProcessGroup, **options: Any) -> None:
    """Keeps only this rank's experts."""
    parallel = deep_ep_fast.ExpertParallel(group, model.config.num_local_experts, **options)
    for experts in experts_of(model):
        experts.parallel = parallel
        for name in ("gate_up_proj", "down_proj"):
            ours = getattr(experts, name).detach()[parallel.local_experts]
            setattr(experts, name, nn.Parameter(ours.clone()))
    model.set_experts_implementation("deep_ep_fast")


@contextmanager
def in_step(model: Any, group: dist.ProcessGroup) -> Iterator[None]:
    """Inside, ranks may run the model any number of times. On leaving, a rank serves the others."""

    def is_any_busy(is_busy: bool) -> bool:
        busy = torch.tensor(int(is_busy))
        dist.all_reduce(busy, group=group)
        return bool(busy)

    def announce(*_: object) -> None:
        is_any_busy(True)

    with model.register_forward_pre_hook(announce):
        yield
    x = torch.empty(0, model.config.hidden_size, dtype=model.dtype, device=model.device)
    weights = x.new_empty(0, model.config.num_experts_per_tok)
    while is_any_busy(False):
        for experts in experts_of(model):
            run_experts(experts, x, weights.long(), weights)


def answer(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int) -> str:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(
        **inputs.to(model.device), max_new_tokens=max_new_tokens, do_sample=False
    )
    return str(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    group, device = dist.group.WORLD, torch.device("cpu")
    assert group is not None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    split_experts(model, group)
    model.to(device, dtype)

    with torch.no_grad(), in_step(model, group):
        for prompt in options.prompts[group.rank() :: group.size()]:
            text = answer(model, tokenizer, prompt, options.max_new_tokens)
            print(f"[rank {group.rank()}] {prompt}\n{text}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
