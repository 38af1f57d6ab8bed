"""The layer's public class. docs/layer.md is its manual."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from deep_ep_reference import ArgumentError

from ..api.arguments import MAX_EXPERTS, MAX_TOKENS, whole_number, within_limit
from ..api.base import process_group
from ..api.elastic_core import MAX_ROWS
from . import balancing_ops, ops
from .balancing import BalancedLayer
from .calls import Layer, LayerBuffer, Sizes
from .overlap import Pending
from .route import Route


class ExpertParallel:
    """Sends tokens to the ranks that hold their experts, and back.

    It is differentiable, and can be compiled. All ranks build a group's first one together. Later
    ones share its memory, so each layer can have its own, or one can serve all.

    Args:
        group: The R ranks among which the experts are divided: a process group, or a
            one-dimensional `DeviceMesh`.
        num_experts: E. They are split as by `torch.chunk`, so the last ranks may have fewer or
            none. This rank has L.
        alignment: Each expert's rows are padded with zeros to a multiple of this.
        max_tokens: If given, the most tokens of any rank, and the same on all. Results then have a
            fixed size, and the host never waits.
        max_rows: With `max_tokens`, that size: a multiple of `alignment`. Rows that would lie past
            it are dropped, and `route.overflowed` tells of them.
        spare_experts: B, the same on all ranks. Each call may then lend the busiest ranks' experts
            to B slots on each other rank of their node. See docs/balancing.md.
        name: Ranks compare it in every call, and reports give it.
        fp8: Whether dispatch sends tokens as FP8, with a scale for each 128 channels. The rows keep
            the tokens' type, and gradients pass as if nothing were rounded.
        num_sms: The most SMs that a call uses. 0 leaves the choice to the buffer.
        options: Keywords of `ElasticBuffer`, whose errors it raises.

    Attributes:
        local_experts: This rank's slice of all experts.
        num_local_experts: L.
        buffer: The `ElasticBuffer`, for `check()`, `recover()` and `stats()`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | DeviceMesh,
        num_experts: int,
        *,
        alignment: int = 16,
        max_tokens: int | None = None,
        max_rows: int | None = None,
        spare_experts: int = 0,
        name: str | None = None,
        fp8: bool = False,
        num_sms: int = 0,
        **options: Any,
    ) -> None:
        def check() -> None:
            nonlocal num_experts, alignment, max_tokens, max_rows, spare_experts, num_sms
            num_experts = whole_number("num_experts", num_experts, 1, MAX_EXPERTS)
            alignment = whole_number("alignment", alignment, 1)
            num_sms = whole_number("num_sms", num_sms, 0)
            spare_experts = whole_number("spare_experts", spare_experts, 0, MAX_EXPERTS)
            if spare_experts:
                num_ranks = process_group(_group_of(group)).size()
                num_slots = num_experts + -num_experts % num_ranks + num_ranks * spare_experts
                within_limit("the number of experts and spare experts", num_slots, MAX_EXPERTS)
            if max_tokens is not None:
                max_tokens = whole_number("max_tokens", max_tokens, 0, MAX_TOKENS)
            if max_rows is not None:
                max_rows = whole_number("max_rows", max_rows, 1, MAX_ROWS)
                if max_tokens is None or max_rows % alignment:
                    raise ArgumentError(
                        f"max_rows is {max_rows}. It needs max_tokens, and must be a multiple of "
                        f"alignment, which is {alignment}."
                    )
            if not isinstance(name, str | None):
                raise ArgumentError(f"name must be a string or None, not {name!r}.")

        self.buffer = buffer = LayerBuffer(_group_of(group), check, **options)
        self.num_experts, self.name, self._rank = num_experts, name, buffer.rank
        per_rank = -(-num_experts // buffer.num_ranks)
        first, end = (min((buffer.rank + step) * per_rank, num_experts) for step in (0, 1))
        self.local_experts, self.num_local_experts = slice(first, end), end - first
        self._num_groups, self.spare_experts = self.num_local_experts + spare_experts, spare_experts
        groups = per_rank + spare_experts, self._num_groups
        sizes = Sizes(buffer._topology, *groups, alignment, max_tokens, max_rows, spare_experts)
        kind = BalancedLayer if spare_experts else Layer
        self._layer = kind(buffer, sizes, num_experts, name, num_sms, bool(fp8))
        self._sizes, self._key = ops.register(self._layer)

    def __deepcopy__(self, _memo: object) -> "ExpertParallel":
        """A copy of a model shares it."""
        return self

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
    ) -> tuple[Tensor, Tensor, Route]:
        """Sends each token to its experts. All ranks must call it.

        Args:
            x: `[T, H]` in BF16, FP16 or FP32.
            topk_idx: int64 or int32 `[T, K]`: each slot's expert, or -1. No expert twice a token.
            topk_weights: Floating-point `[T, K]`, which `combine` applies.

        Returns:
            rows: `[N, H]`, grouped by local expert.
            offsets: int32 `[L]`: where each expert's rows end, as torch's `grouped_mm` takes them.
                B more follow with spare experts, whose rows only our `grouped_mm` can multiply.
            route: A `Route` for `grouped_mm` and `combine`.

        Raises:
            EPError: As `ElasticBuffer.dispatch`.
        """
        self._require_tensors("dispatch", x=x, topk_idx=topk_idx, topk_weights=topk_weights)
        op = balancing_ops.dispatch if self.spare_experts else ops.dispatch
        rows, weights, words, summary, *plan = op(
            x, topk_idx, topk_weights.float(), self._sizes, self._key
        )
        offsets, counts, overflowed = summary.split([self._num_groups, self._num_groups, 1])
        num_tokens, topk = topk_idx.shape
        route = Route(weights, words, num_tokens, topk, offsets, counts, overflowed, *plan)
        return rows, offsets, route

    def grouped_mm(self, rows: Tensor, weight: Tensor, route: Route) -> Tensor:
        """Multiplies each group of rows by its expert's matrix, under autocast in its type.

        With spare experts all ranks must call it, since it fetches the matrices that are lent.

        Args:
            rows: `[N, in]`, in the order of the dispatch's rows.
            weight: `[L, in, out]` of the type of `rows`, or a DTensor `[E, in, out]` that is
                `Shard(0)` over the layer's ranks. `in` and `out` take multiples of 16 bytes.
            route: The dispatch's.

        Returns:
            `[N, out]`. Rows past the last offset hold anything.

        Raises:
            ArgumentError: A wrong shape, type or sharding. The peers raise it in their next call.
        """
        if (
            not isinstance(route, Route)
            or route.offsets is None
            or route.offsets.shape[0] != self._num_groups
        ):
            self._layer.refuse("grouped_mm", "route must be the Route that dispatch returned.")
        if hasattr(weight, "placements"):
            weight = self._local_shard(weight)
        self._require_tensors("grouped_mm", rows=rows, weight=weight)
        if torch.is_autocast_enabled(rows.device.type):
            dtype = torch.get_autocast_dtype(rows.device.type)
            rows, weight = rows.to(dtype), weight.to(dtype)
        self._check_factors(rows, weight)
        offsets = route.offsets
        if self.spare_experts:
            if torch.compiler.is_compiling() or route.lends:
                plan = offsets, route.mapping, route.lends, self._key
                product: Tensor = balancing_ops.grouped_mm(rows, weight, *plan)
                return product
            offsets = offsets[: self.num_local_experts]
        # Torch's kernels need a group and a row. This product has the same gradients, all zero.
        if weight.shape[0] == 0 or (not torch.compiler.is_compiling() and rows.shape[0] == 0):
            return rows @ weight[:1].sum(0, dtype=weight.dtype)
        return torch._grouped_mm(rows, weight, offs=offsets)

    def combine(self, rows: Tensor, route: Route, *, apply_weights: bool = True) -> Tensor:
        """Sums each token's rows, times their router weights. All ranks must call it.

        Args:
            rows: `[N, width]` in BF16, FP16 or FP32: the experts' outputs.
            route: The dispatch's.
            apply_weights: False if the caller has multiplied by `route.weights` already, as before
                the experts' last matrix. `rows` is then not kept for the backward pass.

        Returns:
            `[T, width]`, of the type of `rows`.

        Raises:
            EPError: As `ElasticBuffer.combine`.
        """
        if not isinstance(route, Route) and not (isinstance(route, tuple) and len(route) == 4):
            self._layer.refuse("combine", "route must be the Route that dispatch returned.")
        weights, words, num_tokens, topk = route
        self._require_tensors("combine", rows=rows, route=weights)
        applied, sizes = weights if apply_weights else None, (num_tokens, topk, weights.shape[0])
        combined: Tensor = ops.combine(rows, applied, words, self._key, *sizes)
        return combined

    def start_dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
    ) -> Pending[tuple[Tensor, Tensor, Route]]:
        """As `dispatch`, but the rows travel beside the caller's next work, in both passes.

        Args:
            x, topk_idx, topk_weights: As for `dispatch`. They must not change before the wait.

        Returns:
            A `Pending`, whose `wait()` gives the results of `dispatch`.
        """
        return Pending(self.dispatch, x, topk_idx, topk_weights)

    def start_combine(
        self, rows: Tensor, route: Route, *, apply_weights: bool = True
    ) -> Pending[Tensor]:
        """As `combine`, but the rows travel beside the caller's next work, in both passes.

        Args:
            rows, route, apply_weights: As for `combine`. They must not change before the wait.

        Returns:
            A `Pending`, whose `wait()` gives the result of `combine`.
        """
        return Pending(self.combine, rows, route, apply_weights=apply_weights)

    def _require_tensors(self, method: str, **given: Any) -> None:
        """Torch would refuse anything else on this rank alone, before the op could tell peers."""
        for name, value in given.items():
            if not isinstance(value, Tensor) or hasattr(value, "placements"):
                found = type(value).__name__
                self._layer.refuse(method, f"{name} must be a plain tensor, not {found}.")

    def _local_shard(self, weight: Any) -> Tensor:
        mesh, placements = weight.device_mesh, weight.placements
        if not (
            mesh.ndim == 1
            and placements[0].is_shard(0)
            and mesh.size() == self.buffer.num_ranks
            and mesh.get_local_rank() == self._rank
            and weight.shape[0] == self.num_experts
        ):
            self._layer.refuse(
                "grouped_mm",
                f"weight must be {self.num_experts} experts, placed as Shard(0) on a mesh of the "
                f"layer's ranks alone, not {weight.shape[0]} as {placements} on {mesh}.",
            )
        local: Tensor = weight.to_local()
        return local

    def _check_factors(self, rows: Tensor, weight: Tensor) -> None:
        if (
            (rows.dim(), weight.dim()) != (2, 3)
            or weight.shape[:2] != (self.num_local_experts, rows.shape[1])
            or (weight.dtype, weight.device) != (rows.dtype, rows.device)
        ):
            found = (f"{one.dtype} {list(one.shape)} on {one.device}" for one in (rows, weight))
            self._layer.refuse(
                "grouped_mm",
                f"rows and weight must be [N, in] and [{self.num_local_experts}, in, out], of one "
                f"type and device, not {' and '.join(found)}.",
            )
        step = 16 // rows.element_size()
        if weight.shape[1] % step or weight.shape[2] % step:
            self._layer.refuse(
                "grouped_mm",
                f"torch multiplies {rows.dtype} in groups only if `in` and `out` are multiples of "
                f"{step}, but weight is {list(weight.shape)}.",
            )


def _group_of(group: dist.ProcessGroup | DeviceMesh) -> dist.ProcessGroup:
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise ArgumentError(
            f"the mesh has {group.ndim} dimensions. Pass the one over which the experts are "
            "split, as in mesh['ep']."
        )
    return group.get_group()
