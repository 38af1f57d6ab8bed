"""Trains a small MoE model with expert parallelism, under DDP or FSDP2.

    torchrun --nproc-per-node=4 examples/train.py --ep 2 --fsdp --checkpoint FOLDER

It goes on from the checkpoint if there is one, whatever `--ep` and wrapper have written it.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import deep_ep_fast

VOCABULARY, HIDDEN, WIDTH, EXPERTS, TOPK, TOKENS = 64, 32, 16, 8, 2, 48
MAX_NORM, LEARNING_RATE = 0.5, 0.01
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)  # Not by parameter group.


class Model(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(
            deep_ep_fast.MoE(mesh, HIDDEN, WIDTH, EXPERTS, TOPK, name=f"layers.{index}")
            for index in range(2)
        )
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def build(mesh: DeviceMesh, uses_fsdp: bool) -> nn.Module:
    """`mesh` has the dimensions "dp" and "ep". Each of its ranks has its own tokens."""
    if not uses_fsdp:
        model: Any = Model(mesh).to(mesh.device_type)
        return DistributedDataParallel(deep_ep_fast.hide_experts_from_ddp(model))
    model = Model(mesh["ep"]).to(mesh.device_type)
    for layer in model.layers:
        fully_shard(layer.experts, mesh=mesh["dp"])
    fully_shard(model, mesh=init_device_mesh(mesh.device_type, (mesh.size(),)))
    return model


def batch(step: int, rank: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    tokens = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
    return tokens, (tokens * tokens + 1) % VOCABULARY


def train(model: nn.Module, num_steps: int, checkpoint: str | None = None) -> list[float]:
    """Returns the mean loss of each step up to `num_steps` that the checkpoint has yet to make."""
    optimizer = torch.optim.AdamW(deep_ep_fast.parameter_groups(model.parameters()), LEARNING_RATE)
    device, first, losses = next(model.parameters()).device, 0, []

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer, options=BY_NAME)
        return {"model": weights, "optimizer": moments, "step": step}

    if checkpoint and os.path.exists(os.path.join(checkpoint, ".metadata")):
        dcp.load(saved := state(0), checkpoint_id=checkpoint)
        weights, moments, first = saved["model"], saved["optimizer"], saved["step"]
        set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=BY_NAME
        )
    for step in range(first, num_steps):
        tokens, targets = (one.to(device) for one in batch(step, dist.get_rank()))
        loss = cross_entropy(model(tokens), targets)
        loss.backward()
        deep_ep_fast.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        losses.append(float(total) / dist.get_world_size())
    if checkpoint:
        dcp.save(state(max(first, num_steps)), checkpoint_id=checkpoint)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--ep", type=int, default=2, help="the ranks that split the experts")
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", help="a folder")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = int(os.environ["WORLD_SIZE"]) // options.ep, options.ep
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "ep"))
    losses = train(build(mesh, options.fsdp), options.steps, options.checkpoint)
    if dist.get_rank() == 0:
        print("losses:", *(f"{loss:.3f}" for loss in losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
