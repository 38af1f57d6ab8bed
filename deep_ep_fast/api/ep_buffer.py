"""DeepEP 2.5's `EPBuffer`: an `ElasticBuffer` whose calls can be deferred. See docs/elastic.md."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import BARRIER, ArgumentError

from . import arguments
from .allocator import BufferAllocator
from .base import Options, PreviousEvent, Rows
from .compiling import outside_compiled_code
from .deferred import DeferredDispatch, finish_combine
from .elastic_core import ELASTIC_COMBINE, dispatch_kind, received
from .elastic_handle import EPHandle
from .events import EventOverlap
from .operation import Operation
from .spare_slots import SpareSlots

_NEEDS_ASYNC = "defer_epilogue leaves the wait to the event. Pass async_with_compute_stream=True."


@outside_compiled_code
class EPBuffer(SpareSlots):
    """Routes tokens by their expert ids. A call can leave its second half to its event's wait.

    All ranks build a group's first buffer together. Later ones, of any class, are local.
    There are R ranks and E experts, L on each rank. This rank has T tokens of H channels, at most
    M, each with K top-k slots. A dispatch gives it N rows: one for each token that it receives
    (*compact*), or one for each slot, grouped by expert (*expanded*).

    Args:
        group: A gloo or NCCL process group, or a wrapper around one.
        num_bytes, hidden, num_topk, use_fp8_dispatch: No effect. Memory is taken as needed.
        lb_allocation_plan_or_num_bytes: A `BufferAllocator`, whose tensors become real ones on the
            buffer's GPU. A number has no effect.
        num_max_tokens_per_rank: The default M. With 0, a call with a host sync has no limit.
        deterministic: No effect: results are always deterministic.
        allow_hybrid_mode: Lets a combine sum within each node first.
        allow_multiple_reduction: Lets it round partial sums. Otherwise each row travels back on its
            own, and is added only on the token's rank.
        prefer_overlap_with_compute: A call without `num_sms` then uses 20 SMs, and otherwise 64.
        sl_idx, num_allocated_qps, explicitly_destroy: No effect.
        num_cpu_timeout_secs, num_gpu_timeout_secs: The smaller is the default `timeout`.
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

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: BufferAllocator | int = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        backend: str | None = None,
        timeout: float | None = None,
        on_timeout: str | None = None,
        node_id: int | str | None = None,
        startup_timeout: float | None = None,
    ) -> None:
        self.hidden, self.num_topk, self.use_fp8_dispatch = hidden, num_topk, use_fp8_dispatch
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.sl_idx, self.num_allocated_qps = sl_idx, num_allocated_qps
        self.num_cpu_timeout_secs = num_cpu_timeout_secs
        self.num_gpu_timeout_secs = num_gpu_timeout_secs
        self.explicitly_destroy = explicitly_destroy
        options = Options(backend, timeout, startup_timeout, on_timeout, node_id)
        plan = lb_allocation_plan_or_num_bytes
        allocator = plan if isinstance(plan, BufferAllocator) else BufferAllocator()
        self._start(group, num_bytes, num_max_tokens_per_rank, options, allocator._check_unused)
        fast, usual = self._session.fast, "cuda" if torch.cuda.is_available() else "cpu"
        allocator._materialize(torch.device(usual) if fast is None else fast.device)

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: PreviousEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
        *,
        max_rows: int | None = None,
    ) -> Any:
        """Sends each token once to each rank with one of its experts. All ranks must call it.

        Args:
            x: `[T, H]` in BF16, FP16, FP32 or a one-byte type. Or a pair: one-byte `[T, H]`, such
                as FP8, and its scales `[T, S]` or `[T]` of any type.
            topk_idx: int64 or int32 `[T, K]`: each slot's expert, or -1. None with a `handle`.
            topk_weights: Floating-point `[T, K]`, or None.
            cumulative_local_expert_recv_stats: int32 or int64 `[L]`. The counts are added to it.
            num_experts: E, a multiple of R.
            num_max_tokens_per_rank: M. Without a host sync, the same on all ranks.
            expert_alignment: Each expert's rows begin at a multiple of this.
            num_sms: The most SMs that work with peers. 0 leaves the choice to the buffer, or to the
                handle. Local steps use all SMs, unless the call is asynchronous or has an event.
            num_qps: No effect.
            previous_event: The call waits for this event, and not for the current stream.
            async_with_compute_stream: Leaves the wait for the results to the caller's `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.
            handle: That of an earlier dispatch, whose routes and layout this one then follows.
            do_handle_copy: Whether the handle's `topk_idx` is a copy.
            do_cpu_sync: By default the host waits for the counts, and N is exact. With False, N is
                the most that can arrive, and the call can be captured in a CUDA graph.
            do_expand: Gives the expanded layout. A token may then name an expert only once.
            do_zero_padding: Zeroes the rows that align the experts.
            use_tma_aligned_col_major_sf: Makes the scales column-major, with N rounded up to 4.
            defer_epilogue: Returns only the event, without waiting for the counts. Its first
                `wait()` returns the other four results, or raises what the call would have. It
                needs `async_with_compute_stream`, and the inputs must not change until then.
            max_rows: The row budget of an expanded dispatch: N is this, and the host does not wait.
                Rows that would lie past it are dropped, and `handle.overflowed` tells of them.

        Returns:
            recv_x: As `x`, with N rows, ordered by any expert, then source rank, then token.
            recv_topk_idx: `[N, K]`: local expert ids, and -1 for others. None if expanded.
            recv_topk_weights: float32 `[N, K]`, or `[N]` if expanded. None if none were given.
            handle: An `EPHandle` for `combine`.
            event: An `EventOverlap`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        first, scales = arguments.split(x)
        shown_ids = None if do_handle_copy else topk_idx
        with Operation(self, *dispatch_kind(handle, do_cpu_sync, do_expand, max_rows)) as operation:
            if defer_epilogue and not async_with_compute_stream:
                raise ArgumentError(_NEEDS_ASYNC)
            operation.start(
                first, async_with_compute_stream, allocate_on_comm_stream, previous_event
            )
            result = self._dispatch(
                operation,
                x,
                (first, scales, topk_idx, topk_weights),
                handle,
                cumulative_local_expert_recv_stats,
                num_max_tokens_per_rank,
                (num_experts, expert_alignment, do_expand, max_rows),
                (do_zero_padding, use_tma_aligned_col_major_sf),
                num_sms,
                # A graph's replay, of which we learn nothing, could come between the two halves.
                bool(defer_epilogue) and not self._session.has_graphs,
            )
            deferred = defer_epilogue and DeferredDispatch(self._session, operation, result)
        if not deferred:
            return *received(operation, result, handle, shown_ids, num_sms), operation.event
        return _event(
            operation, lambda: received(operation, deferred.wait(), handle, shown_ids, num_sms)
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: PreviousEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Sums each token's biases, and then its rows in slot order. All ranks must call it.

        Args:
            x: `[N, H]` in BF16, FP16 or FP32, in the order of the dispatch's rows.
            handle: The dispatch's.
            topk_weights: Floating-point `[N, K]`, or `[N]` if expanded; or None. They are not
                applied to `x`.
            bias: One tensor `[T, H]` of the type of `x`, two of them, or None.
            num_sms: The most SMs that work with peers. 0 leaves the choice to the buffer, or to the
                handle. Local steps use all SMs, unless the call is asynchronous or has an event.
            num_qps: No effect.
            previous_event: The call waits for this event, and not for the current stream.
            async_with_compute_stream: Leaves the wait for the results to the caller's `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.
            defer_epilogue: Returns only the event, whose first `wait()` reads `bias` and returns
                the other two results. It needs `async_with_compute_stream`. If one rank defers a
                combine with a bias, all must.

        Returns:
            combined_x: `[T, H]`, summed in float32 and rounded to the type of `x`.
            combined_topk_weights: float32 `[T, K]`: each slot's weight from the rank that owns the
                slot, and 0 for an empty slot. None if none were given.
            event: An `EventOverlap`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        with Operation(self, ELASTIC_COMBINE) as operation:
            if defer_epilogue and not async_with_compute_stream:
                raise ArgumentError(_NEEDS_ASYNC)
            operation.start(x, async_with_compute_stream, allocate_on_comm_stream, previous_event)
            biases, session = arguments.biases_in(bias), self._session
            is_late = bool(defer_epilogue and biases)
            result = self._combine(operation, x, handle, topk_weights, biases, num_sms, is_late)
        if not defer_epilogue:
            return result.rows, result.topk_weights, operation.event

        def finish() -> tuple[Tensor, Tensor | None]:
            sums = finish_combine(session, operation, result, biases)
            return sums.rows, sums.topk_weights

        return _event(operation, finish)

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Makes the current stream wait until all ranks' have got here. All ranks must call it.

        Args:
            wait_comm_stream: No effect: it always follows this rank's earlier calls.
            with_cpu_sync: The host waits too.
            sequential: No effect.

        Raises:
            PeerTimeout: Some rank has not called it in time.
        """
        with Operation(self, BARRIER, bool(with_cpu_sync)) as operation:
            self._barrier(operation)


def _event(operation: Operation, results: Callable[[], object]) -> EventOverlap:
    """Not the operation's own, since the hook holds that, and a cycle would hold their tensors."""
    event = EventOverlap(operation.event.event)
    event.register_hook_after_wait(results)
    return event
