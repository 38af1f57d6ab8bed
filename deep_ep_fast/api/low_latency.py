"""`Buffer`'s low-latency mode. docs/low-latency.md is its manual."""

from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    ArgumentError,
    CallerStats,
    CapacityError,
    Cast,
    ExpertShape,
    Signature,
)

from ..cuda import torch_calls
from ..cuda._native import kinds
from ..cuda.slot_layout import size_hint
from ..interface import NO_STATS, Form, Request, Result
from ..runtime.session import is_capturing
from . import arguments, row_signals
from .arguments import (
    INDEX_TYPES,
    SUMMED_TYPES,
    WEIGHT_TYPES,
    TensorChecks,
    whole_number,
    within_limit,
)
from .compiling import outside_compiled_code
from .events import EventOverlap
from .handle import LowLatencyHandle, low_latency_handle_of
from .hooks import Hook
from .masks import Masks
from .operation import Operation

_USUAL_TOPK = 8
_MAX_TOKENS = "num_max_dispatch_tokens_per_rank"
_MAX_PIECES = (1 << 31) - 1  # Kernels count rows in pieces of this many channels, in 32 bits.
_PIECE_CHANNELS = 1024
_BYTE_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2)

_Rows = TypeVar("_Rows")
_Dispatched = tuple[_Rows, Tensor, LowLatencyHandle, EventOverlap, Hook | None]


@outside_compiled_code
class LowLatencyMode(Masks):
    """Calls that never wait on the host, and so can be captured in CUDA graphs."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        **unknown: object,
    ) -> _Dispatched[Tensor | tuple[Tensor, Tensor]]:
        """Gives each token to each of its experts, without a host sync. All ranks must call it.

        Args:
            x: `[T, H]` in BF16, FP16 or FP32.
            topk_idx: int64 or int32 `[T, K]`: each slot's expert, or -1.
            num_max_dispatch_tokens_per_rank: M, at least T. The same on all ranks.
            num_experts: E, a multiple of R.
            cumulative_local_expert_recv_stats: int32 or int64 `[L]`. The counts are added to it.
            dispatch_wait_recv_cost_stats: int32 or int64 `[R]`, or `[R, R]` of which this rank's
                row is used. The nanoseconds waited for each peer are added to it.
            use_fp8: Casts the rows to FP8 (e4m3fn), with a scale for each 128 channels.
            round_scale: Rounds the scales up to powers of two.
            use_ue8m0: Packs the exponents of four such scales into an int32.
            async_finish: Runs on the communication stream, and leaves waiting to the caller.
            return_recv_hook: Only sends. The results are valid once the hook has been called.
            use_nvfp4: Casts the rows to NVFP4, and not to FP8.
            x_global_scale: Floating-point, on the device of `x`. Only `use_nvfp4` reads it, and
                only its first element.

        Returns:
            recv_x: `[L, R * M, H]`, with each expert's rows at the front. With `use_fp8`, a pair of
                those and their column-major scales: float32 `[L, R * M, H / 128]`, or if packed
                int32 `[L, R * M, H / 512]`. With `use_nvfp4`, uint8 `[R * M, H / 2, L]`, which is
                a permuted `[L, R * M, H / 2]`, and float8_e4m3fn scales in tiles:
                `[32, 4, R * M / 128, 4, H / 64, L]`.
            recv_count: int32 `[L]`: each expert's number of rows.
            handle: A `LowLatencyHandle` for `low_latency_combine`.
            event: An `EventOverlap`.
            hook: A function without arguments, or None.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        max_tokens = num_max_dispatch_tokens_per_rank
        counted, waited = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        with Operation(self, LOW_LATENCY_DISPATCH) as operation:
            if unknown:
                raise _unknown_arguments(unknown)
            operation.start(x, async_finish)
            num_tokens, has_stats = arguments.length(x), counted is not None or waited is not None
            options = max_tokens, num_experts, use_fp8, round_scale, use_ue8m0
            scale = x_global_scale if use_nvfp4 else None
            stats_kinds = has_stats and tuple(map(arguments.written_kind, (counted, waited)))
            key: tuple[object, ...] = kinds(num_tokens, x, topk_idx), stats_kinds, options
            key += (True, arguments.written_kind(scale)) if use_nvfp4 else ()
            inputs = x, topk_idx, counted, waited, scale
            if checks := operation.checks_for(key, num_tokens, inputs):
                hidden = checks.tensor("x", x, ("tokens", "hidden"), SUMMED_TYPES).shape[1]
                shape = self._shape_of(checks, len(x), hidden, topk_idx, max_tokens, num_experts)
                cast = Cast.NVFP4 if use_nvfp4 else _cast_of(use_fp8, round_scale, use_ue8m0)
                if use_nvfp4:
                    _check_global_scale(checks, scale)
                checks.stats("cumulative_local_expert_recv_stats", counted, shape.rows[:1])
                self._check_waited(checks, "dispatch_wait_recv_cost_stats", waited)
                _prepare(operation, LOW_LATENCY_DISPATCH, shape, x.dtype, cast)
            stats = CallerStats(counted, self._own_row(waited)) if has_stats else NO_STATS
            request = Request(x, None, topk_idx, scale, None, (), stats, 0, None, return_recv_hook)
            result = operation.run(request)
        rows, scales = result.rows.permute(1, 2, 0) if use_nvfp4 else result.rows, result.scales
        return self._dispatched(operation, rows if scales is None else (rows, scales), result)

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> _Dispatched[tuple[Tensor, Tensor | None, Tensor | None]]:
        """As `low_latency_dispatch`, for rows that are cast to FP4 already.

        Args:
            x: `[T, H / 2]`, of uint8 or another one-byte type.
            x_scales: `[T, H / 16]`, of uint8 or another one-byte type.
            topk_idx: int64 or int32 `[T, K]`: each slot's expert, or -1.
            num_max_dispatch_tokens_per_rank: M, at least T. The same on all ranks.
            num_experts: E, a multiple of R.
            per_token_scale: Floating-point `[T]`, or None.
            async_finish: Runs on the communication stream, and leaves waiting to the caller.
            return_recv_hook: Only sends. The results are valid once the hook has been called.
            swizzle_scales: Lays the scales out in tiles, as `use_nvfp4` does.

        Returns:
            recv_x: The rows `[L, R * M, H / 2]`; their scales, `[L, R * M, H / 16]` or in tiles;
                and their `per_token_scale`, float32 `[L, R * M]` or None.
            recv_count, handle, event, hook: As from `low_latency_dispatch`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type or expert id.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes or types.
            PeerTimeout: Some rank has not taken part in time.
        """
        max_tokens = num_max_dispatch_tokens_per_rank
        sent, num_tokens = (x, x_scales, topk_idx, per_token_scale), arguments.length(x)
        with Operation(self, LOW_LATENCY_DISPATCH) as operation:
            operation.start(x, async_finish)
            cast = Cast.SWIZZLED_FP4 if swizzle_scales else Cast.FP4
            key = kinds(num_tokens, *sent), max_tokens, num_experts, cast
            if checks := operation.checks_for(key, num_tokens, sent):
                hidden = 2 * checks.tensor("x", x, ("tokens", "hidden / 2"), _BYTE_TYPES).shape[1]
                shape = self._shape_of(checks, len(x), hidden, topk_idx, max_tokens, num_experts)
                checks.tensor("x_scales", x_scales, (len(x), -(-hidden // 16)), _BYTE_TYPES)
                types = {"scale_type": x_scales.dtype}
                if per_token_scale is not None:
                    checks.tensor("per_token_scale", per_token_scale, (len(x),), WEIGHT_TYPES)
                    types["weight_type"] = torch.float32
                _prepare(operation, LOW_LATENCY_DISPATCH, shape, x.dtype, cast, **types)
            result = operation.run(Request(*sent, defers=return_recv_hook))
        received = result.rows, result.scales, result.topk_weights
        return self._dispatched(operation, received, result)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        **unknown: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sums each token's rows, times their weights, in slot order. All ranks must call it.

        Args:
            x: `[L, R * M, H]` in BF16, FP16 or FP32, laid out as the dispatch's rows. H may differ.
            topk_idx: int64 or int32 `[T, K]`: the dispatch's ids, in any order. -1 leaves one out.
            topk_weights: Floating-point `[T, K]`.
            handle: The dispatch's.
            use_logfmt: No effect: rows always travel exactly.
            zero_copy: Reads `get_next_low_latency_combine_buffer(handle)` in place of `x`.
            async_finish: Runs on the communication stream, and leaves waiting to the caller.
            return_recv_hook: Only sends. The results are valid once the hook has been called.
            out: `[T, H]` of the type of `x`, to write the sums to. By default, a new tensor.
            combine_wait_recv_cost_stats: As `dispatch_wait_recv_cost_stats`.
            overlap: Starts beside the GEMM that writes `x`, which must be contiguous, and sends
                rows as it signals them. Without it, the arguments below have no effect.
            src_signals: int32 or uint32 `[L]`. An expert's rows are sent once its entry equals
                `src_signal_expect_value`.
            src_signal_expect_value: From 0 to 2^31 - 1.
            packed_recv_count: No effect: the handle has the counts.
            comp_signal: In place of `src_signals`, `[L * ceil(R * M / block_m)]` or longer. Each
                `block_m` rows of an expert are sent once their entry equals `threshold`.
            block_m: At least 1.
            threshold: From 0 to 2^31 - 1.
            num_sms: The most SMs beside the GEMM: by default 32 with `src_signals`, or else 3.

        Returns:
            combined_x: `[T, H]`, summed in float32 and rounded to the type of `x`.
            event: An `EventOverlap`.
            hook: A function without arguments, or None.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        waited = combine_wait_recv_cost_stats
        with Operation(self, LOW_LATENCY_COMBINE) as operation:
            if unknown:
                raise _unknown_arguments(unknown)
            if type(handle) is not LowLatencyHandle or handle.topology is not self._topology:
                handle = self._own_handle(handle)
            if handle.pending is not None and handle.pending.receive is not None:
                raise ArgumentError("the handle's dispatch has not received. Call its hook first.")
            if zero_copy:
                if handle.combine_buffer is None:
                    raise ArgumentError(
                        "zero_copy reads get_next_low_latency_combine_buffer(handle), which has "
                        "not been called with this handle. Write the experts' rows there first."
                    )
                x = handle.combine_buffer
            operation.start(x, async_finish)
            shape, num_tokens, words = plan = handle.plan
            signals = None
            if overlap:
                by_block = comp_signal, threshold, block_m, num_sms
                signals = row_signals.checked(
                    x, shape, src_signals, src_signal_expect_value, *by_block
                )
            key = (
                (shape, kinds(shape.experts_per_rank, x)),
                kinds(num_tokens, topk_idx, topk_weights, out),
                waited is not None and arguments.written_kind(waited),
            )
            inputs = x, topk_idx, topk_weights, out, waited, signals and signals.words
            if checks := operation.checks_for(key, 0, inputs):
                hidden = checks.tensor("x", x, (*shape.rows[:2], "hidden"), SUMMED_TYPES).shape[2]
                num_ranks, max_tokens, _, num_local, topk = shape
                shape = _checked_shape(num_ranks, max_tokens, hidden, num_ranks * num_local, topk)
                slots = num_tokens, topk
                checks.tensor("topk_idx", topk_idx, slots, INDEX_TYPES)
                checks.tensor("topk_weights", topk_weights, slots, WEIGHT_TYPES)
                if out is not None:
                    checks.tensor("out", out, (num_tokens, hidden), [x.dtype])
                self._check_waited(checks, "combine_wait_recv_cost_stats", waited)
                _prepare(operation, LOW_LATENCY_COMBINE, shape, x.dtype, Cast.NONE)
            if words.device != operation.device:
                plan = plan._replace(words=words.to(x.device))
            elif handle.stream != operation.stream and operation.stream is not None:
                torch_calls.record_stream([words], operation.stream)
            stats = NO_STATS if waited is None else CallerStats(None, self._own_row(waited))
            sent = x, None, topk_idx, topk_weights, plan
            sums = operation.run(Request(*sent, (), stats, 0, out, return_recv_hook, signals)).rows
        return sums if out is None else out, operation.event, operation.hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The rows that a `zero_copy` combine reads.

        Args:
            handle: That of the dispatch which the combine will follow.

        Returns:
            BF16 `[L, R * M, H]`, uninitialized. It is made on the first call for that handle.
        """
        handle = self._own_handle(handle)
        if handle.combine_buffer is None:
            plan = handle.plan
            handle.combine_buffer = plan.words.new_empty(plan.shape.rows, dtype=torch.bfloat16)
        return handle.combine_buffer

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning, and the arguments have no effect.

        Under `on_timeout="mask"` it is a barrier that masks the ranks which stay silent.
        """
        if self._policy.masks and not is_capturing():
            with Operation(self, LOW_LATENCY_BARRIER) as operation:
                operation.barrier()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes of GPU memory that a rank takes beyond its results, for BF16 and up to top-8.

        It assumes nodes of 8 ranks, or of DEEP_EP_FAST_RANKS_PER_NODE. Between nodes most of it is
        send buffers.

        Args:
            num_max_dispatch_tokens_per_rank: M.
            hidden: H.
            num_ranks: R.
            num_experts: E, a multiple of R.
        """
        num_ranks = whole_number("num_ranks", num_ranks, 1)
        within_limit("the number of ranks", num_ranks, arguments.MAX_RANKS)
        topk = min(arguments.expert_count(num_experts, num_ranks), _USUAL_TOPK)
        max_tokens = num_max_dispatch_tokens_per_rank
        return size_hint(_checked_shape(num_ranks, max_tokens, hidden, num_experts, topk))

    def _shape_of(
        self,
        checks: TensorChecks,
        num_tokens: int,
        hidden: int,
        topk_idx: object,
        max_tokens: object,
        num_experts: object,
    ) -> ExpertShape:
        topk = checks.tensor("topk_idx", topk_idx, (num_tokens, "top-k"), INDEX_TYPES).shape[1]
        shape = _checked_shape(self.group_size, max_tokens, hidden, num_experts, topk)
        if num_tokens > shape.max_tokens:
            raise CapacityError(
                f"x has {num_tokens} tokens, but {_MAX_TOKENS} is {shape.max_tokens}. "
                "Raise it on all ranks, or split the batch."
            )
        return shape

    def _dispatched(self, operation: Operation, rows: _Rows, result: Result) -> _Dispatched[_Rows]:
        pending = None if (hook := operation.hook) is None else hook.pending
        handle = LowLatencyHandle(result.routes, self._topology, operation.stream, pending)
        return rows, result.counts, handle, operation.event, hook

    def _own_handle(self, given: object) -> LowLatencyHandle:
        handle = low_latency_handle_of(given)
        arguments.check_handle(handle, LowLatencyHandle, LOW_LATENCY_DISPATCH)
        self._check_group(handle.topology)
        return handle

    def _check_waited(self, checks: TensorChecks, name: str, given: object) -> None:
        is_matrix = isinstance(given, Tensor) and given.dim() == 2
        checks.stats(name, given, (self.group_size,) * (1 + is_matrix))

    def _own_row(self, waited: Tensor | None) -> Tensor | None:
        return waited[self.rank] if waited is not None and waited.dim() == 2 else waited


def _unknown_arguments(names: Collection[str]) -> ArgumentError:
    """Forks of DeepEP have added arguments, and ignoring one could give wrong results."""
    return ArgumentError(
        f"there is no argument {', '.join(map(repr, names))}. Only forks of DeepEP have it: "
        "turn off the framework's option that passes it."
    )


def _check_global_scale(checks: TensorChecks, given: object) -> None:
    if given is None or (isinstance(given, Tensor) and given.numel() == 0):
        raise ArgumentError("use_nvfp4 needs x_global_scale, a tensor with the global scale.")
    checks.tensor("x_global_scale", given, getattr(given, "shape", ()), WEIGHT_TYPES)


def _cast_of(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> Cast:
    if not use_fp8:
        return Cast.NONE
    if not round_scale:
        if use_ue8m0:
            raise ArgumentError("use_ue8m0 keeps only the scales' exponents. Pass round_scale too.")
        return Cast.FP8
    return Cast.UE8M0 if use_ue8m0 else Cast.POWER_OF_TWO


def _checked_shape(
    num_ranks: int, max_tokens: object, hidden: object, num_experts: object, topk: int
) -> ExpertShape:
    max_tokens = whole_number(_MAX_TOKENS, max_tokens, 1, arguments.MAX_TOKENS)
    hidden = whole_number("hidden", hidden, 1)
    within_limit("the hidden size", hidden, arguments.MAX_HIDDEN)
    num_experts = arguments.expert_count(num_experts, num_ranks)
    within_limit("top-k", topk, arguments.MAX_TOPK)
    pieces = max(num_experts, num_ranks * topk) * max_tokens * -(-hidden // _PIECE_CHANNELS)
    formula = f"max(experts, ranks * top-k) * {_MAX_TOKENS} * hidden / 1024"
    within_limit(formula, pieces, _MAX_PIECES)
    return ExpertShape(num_ranks, max_tokens, hidden, num_experts // num_ranks, topk)


def _prepare(
    operation: Operation,
    name: str,
    shape: ExpertShape,
    row_type: torch.dtype,
    cast: Cast,
    **types: Any,
) -> None:
    num_ranks, max_tokens, hidden, num_local, topk = shape
    signature = Signature(name, "", hidden, row_type, topk=topk, num_experts=num_ranks * num_local)
    operation.prepare(signature._replace(max_tokens=max_tokens, cast=cast, **types), Form())
