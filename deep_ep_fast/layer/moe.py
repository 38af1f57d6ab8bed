"""A whole MoE layer, whose experts are DTensors. docs/layer.md is its manual.

DTensor takes a second to import, so only the functions that need it do.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import silu

from deep_ep_reference import ArgumentError

from ..api.arguments import whole_number
from .data_parallel import ExpertOwner, WatchedByFsdp, check_ddp
from .expert_parallel import ExpertParallel
from .route import Route


class MoE(nn.Module):
    """A softmax top-k router, and SwiGLU experts that are split over ranks. All ranks build it.

    Each rank has its own tokens. As under DDP and FSDP, the experts' gradients are those of the
    mean of the ranks' losses. The router is an ordinary module, for DDP or FSDP to average.

    Args:
        mesh: Its last dimension splits the experts. Under DDP a first dimension may hold replicas
            of them, whose gradients this module averages.
        hidden: H, the channels of a token: a multiple of 8.
        width: The channels inside an expert: a multiple of 8.
        num_experts: E.
        topk: The experts of each token.
        shared: A module from `[T, H]` to `[T, H]`, whose output is added. It runs while the tokens
            travel.
        options: Keywords of `ExpertParallel`, such as `name`, `max_tokens` and `fp8`.

    Attributes:
        router: An `nn.Linear` from H to E. A forward hook on it gets the logits.
        experts: Has the DTensors `gate_up` `[E, H, 2 * width]` and `down` `[E, width, H]`.
        parallel: The `ExpertParallel`.

    Raises:
        ArgumentError: A wrong size or mesh.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        hidden: int,
        width: int,
        num_experts: int,
        topk: int,
        *,
        shared: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
            raise ArgumentError(
                f"mesh must be a DeviceMesh of (experts,) or (replicas, experts), not {mesh}."
            )
        self.parallel = ExpertParallel(mesh.get_group(mesh.ndim - 1), num_experts, **options)
        self.topk = whole_number("topk", topk, 1, self.parallel.num_experts)
        hidden, width = whole_number("hidden", hidden, 8), whole_number("width", width, 8)
        if hidden % 8 or width % 8:
            raise ArgumentError(f"hidden and width must be multiples of 8, not {hidden}, {width}.")
        device = "meta" if torch.get_default_device().type == "meta" else mesh.device_type
        self.router = _Router(hidden, self.parallel.num_experts, bias=False, device=device)
        self.experts = _Experts(self.parallel, mesh, hidden, width, device)
        self.hidden, self.shared = hidden, shared

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Routes the tokens. Override it for another rule.

        Args:
            x: `[T, H]`.

        Returns:
            topk_idx: int64 `[T, K]`.
            topk_weights: float32 `[T, K]`: the chosen experts' shares of a softmax over all.
        """
        weights, ids = self.router(x).softmax(-1, dtype=torch.float32).topk(self.topk)
        return ids, weights

    def forward(self, x: Tensor) -> Tensor:
        """All ranks must call it, also those without tokens.

        Args:
            x: `[T, ..., H]`, of the parameters' type or under autocast.

        Returns:
            `[T, ..., H]`, of the type of `x` or of autocast.

        Raises:
            ArgumentError: Some rank has a wrong `x`, or DDP or FSDP averages over the wrong ranks.
            EPError: As `ExpertParallel`'s calls.
        """
        check_ddp()
        self.experts.check_fsdp(self.router)
        if not isinstance(x, Tensor) or x.dim() < 2 or x.shape[-1] != self.hidden:
            found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            wanted = f"[tokens, ..., {self.hidden}]"
            self.parallel._layer.refuse("dispatch", f"x must be {wanted}, not {found}.")
        tokens = x.flatten(0, -2)
        ids, weights = self.choose(tokens)
        sent = tokens
        if torch.is_autocast_enabled(x.device.type):
            sent = tokens.to(torch.get_autocast_dtype(x.device.type))
        if self.shared is None:
            rows, _, route = self.parallel.dispatch(sent, ids, weights)
        else:
            pending = self.parallel.start_dispatch(sent, ids, weights)
            of_shared: Tensor = self.shared(tokens)
            rows, _, route = pending.wait()
        y = self.parallel.combine(self.experts(rows, route), route, apply_weights=False)
        if self.shared is not None:
            return y.view(x.shape) + of_shared.reshape(x.shape)
        # Not a view, whose FSDP hook an in-place residual sum would drop.
        return y if x.dim() == 2 else y.view(x.shape).clone()


class _Router(WatchedByFsdp, nn.Linear):
    pass


class _Experts(ExpertOwner):
    def __init__(
        self, parallel: ExpertParallel, mesh: DeviceMesh, hidden: int, width: int, device: str
    ) -> None:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        def parameter(rows: int, columns: int) -> nn.Parameter:
            local = torch.empty(parallel.num_local_experts, rows, columns, device=device)
            placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
            shape = torch.Size((parallel.num_experts, rows, columns))
            strides = rows * columns, columns, 1
            whole = DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)
            return nn.Parameter(whole)

        super().__init__()
        self.parallel = parallel
        self.gate_up, self.down = parameter(hidden, 2 * width), parameter(width, hidden)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear`'s. Whatever the ranks' seeds, shards differ and replicas are equal."""
        weight: Any
        for weight in (self.gate_up, self.down):
            if (local := weight.to_local()).is_meta:
                continue
            seed = int(torch.randint(1 << 30, (), device="cpu")) + dist.get_rank()
            bound = weight.shape[1] ** -0.5
            local.uniform_(-bound, bound, generator=torch.Generator(local.device).manual_seed(seed))
            for dim, placement in enumerate(weight.placements):
                if placement.is_replicate():
                    dist.broadcast(local, group=weight.device_mesh.get_group(dim), group_src=0)

    def forward(self, rows: Tensor, route: Route) -> Tensor:
        """The weights are applied where the rows are narrow, so combine keeps no rows."""
        gate, up = self.parallel.grouped_mm(rows, _local(self.gate_up), route).chunk(2, -1)
        inner = silu(gate) * up * route.weights[:, None].to(up.dtype)
        return self.parallel.grouped_mm(inner, _local(self.down), route)


def _local(weight: Any) -> Tensor:
    """This rank's experts. The backward pass turns the sum over the mesh's tokens into a mean."""
    from torch.distributed.tensor import Partial

    mesh = weight.device_mesh
    if mesh.ndim == 1:
        local = weight.to_local()
    else:  # The backward pass of `redistribute` sums the replicas' partial gradients.
        placements = weight.placements
        local = weight.redistribute(mesh, placements).to_local(
            grad_placements=[Partial(), placements[1]]
        )
    averaged: Tensor = _DividedGradient.apply(local, mesh.size())
    return averaged


class _DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.divisor, None
