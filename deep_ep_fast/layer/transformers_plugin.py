"""The layer as an `ep_implementation` of transformers. docs/layer.md is its manual."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from deep_ep_reference import ArgumentError

from .expert_parallel import ExpertParallel
from .route import Route

_ONLY_FOR_PLAIN_EXPERTS = "max_tokens", "spare_experts"


def register_with_transformers(name: str = "deep_ep_fast", **options: Any) -> None:
    """Offers this library to `DistributedConfig(ep_implementation=name)`.

    Args:
        name: Its name there.
        options: Keywords of `ExpertParallel`, such as `timeout` and `fp8`, for each layer.

    Raises:
        ImportError: transformers is missing, or older than its `EPImplementationInterface`.
    """
    try:
        from transformers.distributed.expert_parallel import EPImplementationInterface
    except ImportError as error:
        raise ImportError("the plug-in needs transformers 5.27 or later.") from error
    EPImplementationInterface.register(name, partial(_Implementation, options=options))


class _Implementation:
    """An `EPImplementation`. Transformers builds one for each layer, and calls it with tokens."""

    def __init__(
        self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, options: dict[str, Any]
    ) -> None:
        self._experts, self._own_forward, self._tp_mesh = experts, experts.forward, tp_mesh
        self._demands = [key for key in _ONLY_FOR_PLAIN_EXPERTS if options.get(key)]
        # No module's name is passed, but a model's layers come in order, with one mesh object.
        index = vars(ep_mesh)["_num_moe_layers"] = vars(ep_mesh).get("_num_moe_layers", -1) + 1
        # Its `num_experts` is by now that of one rank.
        num_experts = experts.num_experts * ep_mesh.size()
        defaults: dict[str, Any] = {"alignment": 1, "name": f"MoE {index}"}
        self.parallel = ExpertParallel(ep_mesh, num_experts, **defaults | options)

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        if self._tp_mesh.size() == 1:
            return self._run(x, topk_idx, topk_weights)
        from torch.distributed.tensor import DTensor, Replicate, Shard

        # Tensor-parallel ranks hold the same tokens, so each sends a share of them.
        mesh, split = self._tp_mesh, [Shard(0)]
        given = (
            DTensor.from_local(one, mesh, [Replicate()]) for one in (x, topk_idx, topk_weights)
        )
        share = self._run(*(one.redistribute(mesh, split).to_local() for one in given))
        shape = torch.Size((len(x), share.shape[1]))
        whole = DTensor.from_local(share, mesh, split, shape=shape, stride=(shape[1], 1))
        return whole.full_tensor()

    def _run(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        is_plain = self._is_plain(x)
        if self._demands and not is_plain:
            raise ArgumentError(
                f"{self._demands[0]} needs gated experts without biases, norms or quantization, "
                f"and experts_implementation='grouped_mm' or 'auto'. Omit it for this "
                f"{type(self._experts).__name__}."
            )
        rows, offsets, route = self.parallel.dispatch(x, topk_idx, topk_weights)
        rows = self._multiply(rows, route) if is_plain else self._delegate(rows, offsets, route)
        return self.parallel.combine(rows, route, apply_weights=False)

    def _is_plain(self, x: Tensor) -> bool:
        """Whether two grouped products are all that the experts' own forward pass would compute."""
        experts = self._experts
        chosen = getattr(getattr(experts, "config", None), "_experts_implementation", None)
        return (
            chosen in ("auto", "grouped_mm")
            and experts._parameters.keys() == {"gate_up_proj", "down_proj"}
            and not getattr(experts, "has_post_expert_norm", True)
            and experts.down_proj.dtype == x.dtype
            and not any(size % 8 for size in experts.down_proj.shape[1:])
        )

    def _multiply(self, rows: Tensor, route: Route) -> Tensor:
        """The rows are grouped already, so this spares the experts' own sorting and copies."""
        experts, multiply = self._experts, self.parallel.grouped_mm
        gate_up, down = experts.gate_up_proj, experts.down_proj
        if not experts.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        inner = experts._apply_gate(multiply(rows, gate_up, route))
        return multiply(inner * route.weights[:, None].to(inner.dtype), down, route)

    def _delegate(self, rows: Tensor, offsets: Tensor, route: Route) -> Tensor:
        """To the experts, each row is a token with one slot."""
        num_rows, weights = len(rows), route.weights[:, None].to(rows.dtype)
        numbers = torch.arange(num_rows, dtype=offsets.dtype, device=rows.device)
        ids = torch.bucketize(numbers, offsets, right=True)[:, None]
        if num_rows == 0:  # They need a row, or this rank would have no backward pass.
            rows, ids, weights = (pad(one, (0, 0, 0, 1)) for one in (rows, ids, weights))
        results: Tensor = self._own_forward(rows, ids, weights)
        return results[:num_rows]
