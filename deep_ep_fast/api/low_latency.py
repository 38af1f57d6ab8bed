"""`Buffer`'s low-latency mode. docs/low-latency.md is its manual."""

from collections.abc import Collection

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
from ..interface import NO_STATS, Form, Request
from ..runtime.session import Session, is_capturing
from . import arguments
from .arguments import INDEX_TYPES, SUMMED_TYPES, TensorChecks, whole_number, within_limit
from .base import BufferBase
from .compiling import outside_compiled_code
from .events import EventOverlap
from .handle import LowLatencyHandle, low_latency_handle_of
from .hooks import Hook
from .operation import Operation

_USUAL_TOPK = 8
_MAX_TOKENS = "num_max_dispatch_tokens_per_rank"
_MAX_PIECES = (1 << 31) - 1  # Kernels count rows in pieces of this many channels, in 32 bits.
_PIECE_CHANNELS = 1024


@outside_compiled_code
class LowLatencyMode(BufferBase):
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
        **unknown: object,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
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

        Returns:
            recv_x: `[L, R * M, H]`, with each expert's rows at the front. With `use_fp8`, a pair of
                those and their column-major scales: float32 `[L, R * M, H / 128]`, or if packed
                int32 `[L, R * M, H / 512]`.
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
            stats_kinds = has_stats and tuple(map(arguments.written_kind, (counted, waited)))
            key = kinds(num_tokens, x, topk_idx), stats_kinds, options
            if checks := operation.checks_for(key, num_tokens, (x, topk_idx, counted, waited)):
                hidden = checks.tensor("x", x, ("tokens", "hidden"), SUMMED_TYPES).shape[1]
                topk = checks.tensor("topk_idx", topk_idx, (len(x), "top-k"), INDEX_TYPES).shape[1]
                shape = _checked_shape(self.group_size, max_tokens, hidden, num_experts, topk)
                if num_tokens > shape.max_tokens:
                    raise CapacityError(
                        f"x has {num_tokens} tokens, but {_MAX_TOKENS} is {shape.max_tokens}. "
                        "Raise it on all ranks, or split the batch."
                    )
                cast = _cast_of(use_fp8, round_scale, use_ue8m0)
                checks.stats("cumulative_local_expert_recv_stats", counted, shape.rows[:1])
                self._check_waited(checks, "dispatch_wait_recv_cost_stats", waited)
                _prepare(operation, LOW_LATENCY_DISPATCH, shape, x.dtype, cast)
            stats = CallerStats(counted, self._own_row(waited)) if has_stats else NO_STATS
            request = Request(x, None, topk_idx, None, None, (), stats, 0, None, return_recv_hook)
            rows, scales, _, _, plan, counts, _, _, _ = operation.run(request)
        pending = None if (hook := operation.hook) is None else hook.pending
        handle = LowLatencyHandle(plan, self._topology, operation.stream, pending)
        return rows if scales is None else (rows, scales), counts, handle, operation.event, hook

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
            key = (
                (shape, kinds(shape.experts_per_rank, x)),
                kinds(num_tokens, topk_idx, topk_weights, out),
                waited is not None and arguments.written_kind(waited),
            )
            if checks := operation.checks_for(key, 0, (x, topk_idx, topk_weights, out, waited)):
                hidden = checks.tensor("x", x, (*shape.rows[:2], "hidden"), SUMMED_TYPES).shape[2]
                num_ranks, max_tokens, _, num_local, topk = shape
                shape = _checked_shape(num_ranks, max_tokens, hidden, num_ranks * num_local, topk)
                slots = num_tokens, topk
                checks.tensor("topk_idx", topk_idx, slots, INDEX_TYPES)
                checks.tensor("topk_weights", topk_weights, slots, arguments.WEIGHT_TYPES)
                if out is not None:
                    checks.tensor("out", out, (num_tokens, hidden), [x.dtype])
                self._check_waited(checks, "combine_wait_recv_cost_stats", waited)
                _prepare(operation, LOW_LATENCY_COMBINE, shape, x.dtype, Cast.NONE)
            if words.device != operation.device:
                plan = plan._replace(words=words.to(x.device))
            elif handle.stream != operation.stream and operation.stream is not None:
                torch_calls.record_stream([words], operation.stream)
            stats = NO_STATS if waited is None else CallerStats(None, self._own_row(waited))
            sent = x, None, topk_idx, topk_weights
            sums = operation.run(Request(*sent, plan, (), stats, 0, out, return_recv_hook)).rows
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

    # ---- Masks. They are local to this rank, and shared by the group's buffers.

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank for this rank's low-latency calls, or takes it back.

        Args:
            rank_to_mask: From 0 to R - 1.
            mask: A masked rank is not sent to or waited for, and its experts add nothing.

        Raises:
            ArgumentError: There is no such rank, or a CUDA graph is being captured.
        """
        rank = whole_number("rank_to_mask", rank_to_mask, 0)
        if rank >= self.group_size:
            raise ArgumentError(f"rank_to_mask is {rank}, but there are {self.group_size} ranks.")
        session = self._session_for_masks()
        with session:
            session.set_masked(rank, bool(mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks, and clear any failure. The ranks that call this fall into step."""
        self._session_for_masks().restart()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Tells which ranks are masked, be it by the caller or by a timeout.

        Args:
            mask_status: Integer `[R]`. It gets 1 for each masked rank, and 0 for the others.
        """
        session, name = self._session, "mask_status"
        checks = TensorChecks(getattr(mask_status, "device", None))
        device = checks.tensor(name, mask_status, (self.group_size,)).device
        arguments.check_writable(name, mask_status)
        with session:
            # Each backend knows whom its own timeouts have masked.
            fast = None if self._backend == "reference" else session.fast_for(self._policy)
            device = device if fast is None else fast.device
            status = mask_status
            if (status.dtype, status.device) != (torch.int32, device) or not status.is_contiguous():
                status = torch.empty(self.group_size, dtype=torch.int32, device=device)
            (fast or session.reference).query_masked(status)
            if status is not mask_status:
                mask_status.copy_(status)
            session.monitor.log_masked_ranks()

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

    def _session_for_masks(self) -> Session:
        if is_capturing():
            raise ArgumentError(
                "a change of masks cannot be captured in a CUDA graph. Make it between replays, "
                "which then follow it."
            )
        return self._session


def _unknown_arguments(names: Collection[str]) -> ArgumentError:
    """Forks of DeepEP have added arguments, and ignoring one could give wrong results."""
    return ArgumentError(
        f"there is no argument {', '.join(map(repr, names))}. Only forks of DeepEP have it: "
        "turn off the framework's option that passes it."
    )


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
    operation: Operation, name: str, shape: ExpertShape, row_type: torch.dtype, cast: Cast
) -> None:
    num_ranks, max_tokens, hidden, num_local, topk = shape
    signature = Signature(name, "", hidden, row_type, topk=topk, num_experts=num_ranks * num_local)
    operation.prepare(signature._replace(max_tokens=max_tokens, cast=cast), Form())
