"""Generates text with IBM's granite-3.1-1b-a400m-instruct, its experts split over the ranks.

pip install "transformers>=5.27" accelerate
torchrun --nproc-per-node=2 examples/granite.py "Name three rivers." "What is a GPU?"
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import deep_ep_fast

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["What is the capital of France?", "Explain a mixture of experts in two sentences."]


def load(name: str, num_ranks: int) -> Any:
    """All ranks get the same prompts, and with an empty `tp_plan` all of the dense layers."""
    deep_ep_fast.register_with_transformers()
    split = DistributedConfig(
        tp_size=num_ranks, tp_plan={}, ep_size=num_ranks, ep_implementation="deep_ep_fast"
    )
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, distributed_config=split)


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

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = load(options.model, int(os.environ["WORLD_SIZE"]))
    for prompt in options.prompts:
        text = answer(model, tokenizer, prompt, options.max_new_tokens)
        if os.environ["RANK"] == "0":
            print(f"{prompt}\n{text}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
