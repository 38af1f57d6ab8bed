"""What DDP, FSDP2, optimizers and clipping need in order to treat an `MoE`'s experts rightly."""

import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deep_ep_reference import ArgumentError

_Model = TypeVar("_Model", bound=nn.Module)
_checked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def hide_experts_from_ddp(model: _Model) -> _Model:
    """Keeps DDP from broadcasting and averaging the experts of each `MoE`, which differ by rank.

    Args:
        model: The module that `DistributedDataParallel` is about to wrap.

    Returns:
        `model`.
    """
    names = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ())}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ExpertOwner):
            names |= {name for name, _ in module.named_parameters(prefix)}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))
    return model


def parameter_groups(parameters: Iterable[Tensor] | Tensor) -> list[dict[str, Any]]:
    """Groups parameters by their mesh, since torch's `foreach` and `fused` kernels take only one.

    Args:
        parameters: Plain tensors and DTensors, in the same order on all ranks.

    Returns:
        A list of `{"params": [...]}`, for an optimizer.
    """
    by_mesh: dict[object, list[Tensor]] = {}
    for parameter in _each(parameters):
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [{"params": group} for group in by_mesh.values()]


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """As torch's, which refuses parameters on different meshes. All ranks must call it.

    Args:
        parameters: Plain tensors, which count as equal on all ranks, and DTensors.
        max_norm: The gradients are scaled down to this Euclidean norm.

    Returns:
        float32 `[]`: the norm of all gradients before clipping, equal on all ranks.
    """
    groups = parameter_groups(one for one in _each(parameters) if one.grad is not None)
    if not groups:
        return torch.zeros(())
    norms: list[Any] = [
        nn.utils.get_total_norm([one.grad for one in group["params"]]) for group in groups
    ]
    norms = [one.full_tensor() if hasattr(one, "placements") else one for one in norms]
    total: Tensor = torch.stack([one.to(norms[0].device, torch.float32) for one in norms]).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group["params"], max_norm, total)
    return total


def _each(parameters: Iterable[Tensor] | Tensor) -> Iterable[Tensor]:
    """Iterating over a single tensor would give its rows."""
    return [parameters] if isinstance(parameters, Tensor) else parameters


class WatchedByFsdp(nn.Module):
    """Learns over which ranks its parameters lie. FSDP assigns them through `__setattr__`."""

    ranks: tuple[int, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        mesh = getattr(value, "device_mesh", None) if isinstance(value, Tensor) else None
        if mesh is not None and mesh.size() > len(self.ranks):
            self.ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
        super().__setattr__(name, value)


class ExpertOwner(WatchedByFsdp):
    """Its gradients are means over `ranks`, so the other parameters' must be too."""

    def check_fsdp(self, router: WatchedByFsdp) -> None:
        if router.ranks and router.ranks != self.ranks:
            raise ArgumentError(
                f"FSDP averages the router over ranks {list(router.ranks)}, but the experts are "
                f"averaged over ranks {list(self.ranks)}. Every rank has its own tokens, so call "
                "fully_shard on `moe.experts` with the mesh of their replicas, and then on the "
                "model with a mesh of all ranks."
            )


def check_ddp() -> None:
    """Checks the DDP whose forward pass is running, if there is one."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or ddp in _checked:
        return
    ranks = sorted(dist.get_process_group_ranks(ddp.process_group))
    for prefix, module in ddp.module.named_modules():
        if not isinstance(module, ExpertOwner):
            continue
        if ranks != list(module.ranks):
            raise ArgumentError(
                f"DDP averages over ranks {ranks}, but the mesh of {prefix} has ranks "
                f"{list(module.ranks)}. Every rank has its own tokens, so give DDP all ranks, and "
                "the MoE a mesh of all ranks: (replicas, experts)."
            )
        if any(name not in ddp.parameters_to_ignore for name, _ in module.named_parameters(prefix)):
            raise ArgumentError(
                f"DDP treats {prefix} as equal on all ranks, but each has other experts. Wrap "
                "deep_ep_fast.hide_experts_from_ddp(model) instead."
            )
    _checked.add(ddp)


# As `torch.compiler.assume_constant_result`, without its import: it runs once, during tracing.
vars(check_ddp)["_dynamo_marked_constant"] = True
