"""The `HybridEPBuffer` of DeepEP's branch hybrid-ep. docs/hybrid.md is its manual."""

import operator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import ArgumentError

from ..cuda._native import kinds
from ..interface import RoutingMaps
from ..runtime.session import is_capturing
from . import arguments, routing_maps
from .arguments import (
    MARK_TYPES,
    MAX_TOKENS,
    MAX_TOPK,
    WEIGHT_TYPES,
    TensorChecks,
    dense,
    length,
    whole_number,
)
from .base import Options
from .compiling import outside_compiled_code
from .elastic_core import ELASTIC_COMBINE, MAX_ROWS, ElasticCore, dispatch_kind, received
from .hybrid_handle import HybridHandle
from .operation import Operation

_SMALL_INDEX_TYPES = (torch.int16, torch.int8, torch.uint8)
_PLAIN = (int, type(None))  # A number may also be a tensor, whose value can change.


@outside_compiled_code
class HybridEPBuffer(ElasticCore):
    """Routes tokens by a map of their experts, and gives each expert its rows side by side.

    All ranks build a group's first buffer together. Later ones, of any class, are local.
    There are R ranks and E experts, L on each rank. This rank has T tokens of H channels, and a
    dispatch gives it N rows.

    Args:
        group: A gloo or NCCL process group, or a wrapper around one.
        hidden_dim, num_local_experts: Only shown in `configurer.buffer_config`.
        max_num_of_tokens_per_rank: The most tokens that a rank is expected to send. It may send
            more. With a row budget, the larger of this and T must be the same on all ranks.
        num_sms_dispatch_api, num_sms_combine_api: The most SMs that work with peers. By default 20.
        use_fp8, num_sms_preprocessing_api, num_blocks_permute, num_blocks_unpermute,
            load_cached_kernels, use_shared_buffer, enable_custom_allgather,
            num_of_hybrid_ep_ranks_per_nvlink_domain, use_mnnvl: No effect.
        backend: `auto`, `fast`, `reference` or `check`. The same on all ranks.
        timeout: The seconds that a call may wait for a peer.
        on_timeout: `raise`, `fallback`, `mask` or `abort`. The same on all ranks.
        node_id: Ranks with equal values form a node. By default, nodes are found by host.
        startup_timeout: The seconds that building the group's first buffer may wait.

    Raises:
        ArgumentError: Some rank has a wrong argument or DEEP_EP_FAST_* variable.
        RankMismatch: The ranks' settings differ.
        PeerTimeout: Some rank has not built its first buffer in time.
        BackendUnavailable: `fast` or `check` is demanded, and the fast path cannot start.
    """

    _ARGUMENT_NAMES = {"x": "hidden", "x[0]": "hidden", "x[1]": "scaling_factor"}  # noqa: RUF012

    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
        on_timeout: str | None = None,
        node_id: int | str | None = None,
        startup_timeout: float | None = None,
    ) -> None:
        def read_sizes() -> int:
            self.num_max_tokens_per_rank = whole_number(
                "max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0, MAX_TOKENS
            )
            self._dispatch_sms = whole_number("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0)
            self._combine_sms = whole_number("num_sms_combine_api", num_sms_combine_api or 0, 0)
            return 0

        self._join(
            group, Options(backend, timeout, startup_timeout, on_timeout, node_id), read_sizes
        )
        self._dense_routings: dict[object, tuple[int, int]] = {}  # K and E.
        self.group, self.num_of_nodes = group, self.num_rdma_ranks
        self.node_rank, self.local_rank = self._topology.places[self.rank]
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = self.num_nvlink_ranks
        sizes = SimpleNamespace(
            hidden_dim=hidden_dim,
            max_num_of_tokens_per_rank=self.num_max_tokens_per_rank,
            num_of_experts_per_rank=num_local_experts,
        )
        self.configurer = SimpleNamespace(buffer_config=sizes)

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]:
        """Gives each local expert a row for each of its tokens. All ranks must call it.

        Args:
            hidden: `[T, H]` in BF16, FP16, FP32 or a one-byte type such as FP8.
            topk_idx: Integers `[T, K]`: each slot's expert, or -1. Read if there is no map.
            topk_weights: Floating-point `[T, K]`, for `topk_idx`. Without them, `probs` is read.
            num_of_experts_per_rank: L. If it is given, it must be E / R.
            num_of_experts: E, a multiple of R. Only `topk_idx` needs it.
            routing_map: bool `[T, E]`, with at most 64 experts for a token.
            probs: Floating-point `[T, E]`, or None. Only the routed entries are read.
            scaling_factor: `[T, S]` or `[T]` of any type, for one-byte rows; or None.
            num_permuted_tokens: The row budget: N is this, and rows that would lie past it are
                dropped. By default, N is what arrives.
            pad_multiple: Each expert's rows are padded with zeros to a multiple of this.
            handle: That of an earlier dispatch, whose routes, budget and padding then hold.
            non_blocking: The host does not wait, and the call can be captured in a CUDA graph.
                It needs a row budget.
            use_host_meta: The opposite of `non_blocking`, by its old name.
            use_fp8, fuse_permute_dispatch, num_dispatched_tokens: No effect.

        Returns:
            rows: `[N, H]`, ordered by expert, then source rank, then token.
            row_probs: float32 `[N]`, or None if none were given.
            scales: As `scaling_factor` with N rows, or None.
            tokens_per_expert: int64 `[L]`, with the padding and within the budget. It is on the
                host, unless the handle's dispatch was `non_blocking`.
            handle: A `HybridHandle`, whose last entry tells of dropped rows.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        is_blocking = not non_blocking if use_host_meta is None else use_host_meta
        syncs = is_blocking and num_permuted_tokens is None
        with Operation(self, *dispatch_kind(handle, syncs, True, None)) as operation:
            budget = None
            if handle is None and not syncs:
                if num_permuted_tokens is None:
                    raise ArgumentError(
                        "non_blocking needs a row budget. Pass num_permuted_tokens."
                    )
                if is_blocking and is_capturing():
                    raise ArgumentError(
                        "the host waits for tokens_per_expert, which cannot be captured in a CUDA "
                        "graph. Pass non_blocking=True."
                    )
                budget = whole_number("num_permuted_tokens", num_permuted_tokens, 0, MAX_ROWS)
            alignment = max(whole_number("pad_multiple", pad_multiple or 0), 1)
            routing = routing_map, topk_idx, num_of_experts, num_of_experts_per_rank
            given = hidden, scaling_factor, probs, topk_weights
            *tensors, made = self._send(operation, given, routing, handle, alignment, budget)
        if handle is None and is_blocking and not syncs:
            self.check()
            vars(made)["_tokens_per_expert"] = made._tokens_per_expert.cpu()
        if made._budget == 0:
            tensors = [None if one is None else one[:0] for one in tensors]
        rows, row_probs, scales = tensors
        return rows, row_probs, scales, made._tokens_per_expert, made

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridHandle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums each token's rows, and applies no weights. All ranks must call it.

        Args:
            hidden: `[N, H]` in BF16, FP16 or FP32, in the order of the dispatch's rows.
            probs: Floating-point `[N]`, or None.
            handle: That of `dispatch_with_permute`.
            pad_multiple, fuse_unpermute_combine, num_dispatched_tokens: No effect.

        Returns:
            combined: `[T, H]`, summed in float32 and rounded to the type of `hidden`.
            combined_probs: float32 `[T, E]`: each row's value at its token and expert, and 0
                elsewhere. None if none were given.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type or handle.
            CapacityError: Some rank has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        with Operation(self, ELASTIC_COMBINE) as operation:
            handle = _checked(handle, True)
            inner = handle._inner
            if probs is not None:
                self._checks(hidden).tensor("probs", probs, (length(hidden),), WEIGHT_TYPES)
            if handle._budget == 0:  # The core has a row all the same.
                self._checks(hidden).combined(hidden, 0, (), 0)
                hidden = hidden.new_zeros(1, hidden.shape[1])
                probs = None if probs is None else probs.new_zeros(1)
            operation.start(hidden)
            result = self._combine(operation, hidden, inner, probs, (), self._combine_sms)
        if (weights := result.topk_weights) is not None:
            weights = routing_maps.map_of_combined(weights, inner.topk_idx, inner.num_experts)
        return result.rows, weights

    def dispatch(
        self,
        hidden: Tensor,
        scaling_factor: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts: int | None = None,
        probs: Tensor | None = None,
        routing_map: Tensor | None = None,
        num_dispatched_tokens_tensor: Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: HybridHandle | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, HybridHandle]:
        """Sends each token once to each rank with one of its experts. All ranks must call it.

        The host waits for the counts, unless there is a handle.

        Args:
            hidden: `[T, H]` in BF16, FP16, FP32 or a one-byte type such as FP8.
            scaling_factor: `[T, S]` or `[T]` of any type, for one-byte rows; or None.
            topk_idx: Integers `[T, K]`: each slot's expert, or -1. Read if there is no map.
            topk_weights: Floating-point `[T, K]`, for `topk_idx`. Without them, `probs` is read.
            num_of_experts: E, a multiple of R. Only `topk_idx` needs it.
            probs: Floating-point `[T, E]`, or None.
            routing_map: bool `[T, E]`, with at most 64 experts for a token.
            num_dispatched_tokens_tensor, num_dispatched_tokens: No effect.
            handle: That of an earlier dispatch, whose routes this one then follows.

        Returns:
            rows: `[N, H]`, ordered by source rank and then by token.
            probs: float32 `[N, L * ranks of this node]`, for those ranks' experts; or None.
            scales: As `scaling_factor` with N rows, or None.
            handle: A `HybridHandle` for `combine`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        with Operation(self, *dispatch_kind(handle, True, False, None)) as operation:
            routing = routing_map, topk_idx, num_of_experts, None
            given = hidden, scaling_factor, probs, topk_weights
            rows, weights, scales, made = self._send(operation, given, routing, handle, None, None)
        if weights is None:
            return rows, None, scales, made
        # A row of probs is wider than top-k slots can be, so it follows as a row of its own.
        inner = made._inner
        if topk_weights is not None and routing_map is None:
            probs = routing_maps.map_of(topk_weights.detach(), inner.topk_idx, inner.num_experts)
        assert probs is not None
        by_rank = self.dispatch(probs.float(), handle=made)[0].unflatten(1, (self.num_ranks, -1))
        return rows, torch.cat([by_rank[:, rank] for rank in self._node], 1), scales, made

    def combine(
        self, hidden: Tensor, probs: Tensor | None = None, handle: HybridHandle | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Sums each token's rows, and applies no weights. All ranks must call it.

        Args:
            hidden: `[N, H]` in BF16, FP16 or FP32, in the order of the dispatch's rows.
            probs: Floating-point `[N, L * ranks of this node]`, or None.
            handle: That of `dispatch`.

        Returns:
            combined: `[T, H]`, summed in float32 and rounded to the type of `hidden`.
            combined_probs: float32 `[T, E]`, summed in the same way. None if none were given.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type or handle.
            CapacityError: Some rank has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        with Operation(self, ELASTIC_COMBINE) as operation:
            inner = _checked(handle, False)._inner
            num_local, weights = inner.num_experts // self.num_ranks, None
            if probs is not None:
                shape = inner.num_recv_tokens, num_local * len(self._node)
                self._checks(hidden).tensor("probs", probs, shape, WEIGHT_TYPES)
                # Only so that ranks which would not make the second call differ in this one.
                weights = probs.new_zeros(len(probs), inner.topk_idx.shape[1])
            operation.start(hidden)
            rows = self._combine(operation, hidden, inner, weights, (), self._combine_sms).rows
        if probs is None:
            return rows, None
        by_rank = probs.new_zeros(len(probs), self.num_ranks, num_local, dtype=torch.float32)
        for rank, columns in zip(self._node, probs.detach().split(num_local, 1), strict=True):
            by_rank[:, rank] = columns
        return rows, self.combine(by_rank.flatten(1), handle=handle)[0]

    def empty_jit_cache(self) -> None:
        """No effect: kernels are cached by their source, so none is ever stale."""

    @property
    def _node(self) -> tuple[int, ...]:
        return self._topology.own_node

    def _checks(self, hidden: Any) -> TensorChecks:
        checks = TensorChecks(getattr(hidden, "device", None), self._ARGUMENT_NAMES)
        checks.tensor("hidden", hidden, ("tokens", "hidden"))
        return checks

    def _send(
        self,
        operation: Operation,
        given: tuple[Any, Any, Any, Any],
        routing: tuple[Any, Any, Any, Any],
        handle: HybridHandle | None,
        alignment: int | None,
        budget: int | None,
    ) -> tuple[Any, Any, Any, HybridHandle]:
        """The rows, weights, scales and handle. Only permuted rows have an `alignment`."""
        (hidden, scales, probs, weights), permutes = given, alignment is not None
        operation.start(hidden)
        if routing[0] is not None:
            weights = None
        elif weights is not None:
            probs = None
        inner = None if handle is None else _checked(handle, permutes)._inner
        if inner is not None:
            routing = None, None if probs is None else inner.topk_idx, inner.num_experts, None
        ids: Any = None
        options: Any = None, None, False, None
        if inner is None or probs is not None:
            maps, num_experts = self._maps(hidden, probs, *routing)
            ids = maps.topk_idx
            if probs is not None:
                ids, weights = operation.slots(maps)
            elif maps.routing_map is not None:
                ids = operation.slots(maps)[0]
        if inner is None:  # To the core, 0 rows would mean that there is no budget.
            options = num_experts, alignment, permutes, budget if budget != 0 else 1
        else:
            ids = None
        x, limit = hidden if scales is None else (hidden, scales), self.num_max_tokens_per_rank
        sent, style = (hidden, scales, ids, weights), (permutes, False)
        limit, num_sms = max(limit, length(hidden)), self._dispatch_sms
        result = self._dispatch(operation, x, sent, inner, None, limit, options, style, num_sms)
        if handle is None:
            handle = HybridHandle(received(operation, result, None, None, 0)[3], budget)
        return result.rows, result.topk_weights, result.scales, handle

    def _maps(
        self, hidden: Any, probs: Any, routing_map: Any, ids: Any, num_experts: Any, num_local: Any
    ) -> tuple[RoutingMaps, int]:
        """The checked routing, and E. Like a prepared call, each kind is checked only once."""
        if routing_map is not None:
            ids, num_experts = routing_maps.made_from(routing_map), None
        key = kinds(length(hidden), hidden, routing_map, ids, probs), num_experts, num_local
        is_plain = type(num_experts) in _PLAIN and type(num_local) in _PLAIN
        if is_plain and (known := self._dense_routings.get(key)):
            return RoutingMaps(routing_map, ids, probs, known[0]), known[1]
        checks, given = self._checks(hidden), (routing_map, ids, probs)
        if getattr(ids, "dtype", None) in _SMALL_INDEX_TYPES:
            ids = ids.int()
        if routing_map is not None:
            checks.tensor("routing_map", routing_map, (len(hidden), "experts"), MARK_TYPES)
            num_experts = routing_map.shape[1]
        elif ids is None or num_experts is None:
            raise ArgumentError("pass routing_map, or topk_idx and num_of_experts, or a handle.")
        num_experts = arguments.expert_count(num_experts, self.num_ranks)
        if num_local is not None and num_local != num_experts // self.num_ranks:
            raise ArgumentError(
                f"num_of_experts_per_rank is {num_local}, but the routing has {num_experts} "
                f"experts for {self.num_ranks} ranks."
            )
        # All ranks need the same K, and none may wait to learn how many experts their tokens have.
        topk = min(MAX_TOPK, num_experts)
        if ids is not None:
            topk = checks.expert_ids(ids, len(hidden)).shape[1]
        if probs is not None:
            checks.tensor("probs", probs, (len(hidden), num_experts), WEIGHT_TYPES)
        made = dense(routing_map, torch.bool), dense(ids), dense(probs, torch.float32)
        if is_plain and all(map(operator.is_, made, given)):
            self._dense_routings[key] = topk, num_experts
        return RoutingMaps(*made, topk), num_experts


def _checked(handle: Any, is_permuted: bool) -> HybridHandle:
    maker = "dispatch_with_permute" if is_permuted else "dispatch"
    arguments.check_handle(handle, HybridHandle, f"a HybridEPBuffer's {maker}")
    if handle._inner.do_expand != is_permuted:
        raise ArgumentError(f"handle must be what {maker} returned, not the other dispatch.")
    return handle
