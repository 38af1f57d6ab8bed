"""DeepEP's `ElasticBuffer`, its V2 interface. docs/elastic.md is its manual."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import (
    BARRIER,
    CACHED_ELASTIC_DISPATCH,
    COMPACT_DISPATCH,
    EXPANDED_DISPATCH,
    ArgumentError,
    CallerStats,
    CapacityError,
    ElasticForm,
    RowStyle,
    Sums,
)

from .. import settings
from ..cuda._native import kinds
from ..cuda.geometry import staging_bytes_per_peer
from ..interface import NO_STATS, Request
from ..routes import Routes
from . import arguments
from .arguments import MAX_TOKENS, length, whole_number, within_limit
from .base import BufferBase, Options, PreviousEvent, Rows, process_group
from .compiling import outside_compiled_code
from .elastic_handle import EPHandle
from .events import EventHandle, EventOverlap
from .operation import Operation

_OVERLAPPING_SMS, _EXCLUSIVE_SMS = 20, 64
_MAX_ROWS = (1 << 31) - 1
_MAX_RETURNED_ROWS = (1 << 21) - 1  # They travel as the tokens of a dispatch.
_COMBINE = Sums.BY_NODE.value
_TOKEN_LIMIT = "num_max_tokens_per_rank"
_MAKER = "an ElasticBuffer's dispatch"

# A dispatch's num_experts, expert_alignment, do_expand and max_rows, as the caller gave them.
_Options = tuple[object, object, bool, object]


@outside_compiled_code
class ElasticBuffer(BufferBase):
    """Routes tokens by their expert ids alone, and can give each expert its rows side by side.

    All ranks build a group's first buffer together. Later ones, of either class, are local.
    There are R ranks and E experts, L on each rank. This rank has T tokens of H channels, at most
    M, each with K top-k slots. A dispatch gives it N rows: one for each token that it receives
    (*compact*), or one for each slot, grouped by expert (*expanded*).

    Args:
        group: A gloo or NCCL process group, or a wrapper around one.
        num_bytes, num_cpu_bytes, hidden, num_topk, use_fp8_dispatch: No effect. Memory is taken as
            needed.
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
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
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
        def read_sizes() -> int:
            hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden)
            self.num_bytes = hint if num_bytes is None else whole_number("num_bytes", num_bytes)
            limit = whole_number(_TOKEN_LIMIT, num_max_tokens_per_rank, 0, MAX_TOKENS)
            self.num_max_tokens_per_rank = limit
            return 0

        def default_timeout() -> float:
            return min(
                settings.seconds("num_cpu_timeout_secs", num_cpu_timeout_secs),
                settings.seconds("num_gpu_timeout_secs", num_gpu_timeout_secs),
            )

        self.group, self.num_cpu_bytes = group, num_cpu_bytes
        self.hidden, self.num_topk, self.use_fp8_dispatch = hidden, num_topk, use_fp8_dispatch
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.sl_idx, self.num_allocated_qps = sl_idx, num_allocated_qps
        self.num_cpu_timeout_secs = num_cpu_timeout_secs
        self.num_gpu_timeout_secs = num_gpu_timeout_secs
        self.explicitly_destroy = explicitly_destroy
        options = Options(
            backend, timeout, startup_timeout, on_timeout, node_id, default_timeout=default_timeout
        )
        self._join(group, options, read_sizes)

        self.rank_idx, self.num_ranks = self.rank, self.group_size
        node, index = self._topology.places[self.rank]
        nodes = self._topology.nodes
        self.num_rdma_ranks, self.num_nvlink_ranks = len(nodes), len(nodes[node])
        if not allow_hybrid_mode:  # All ranks then count as one node.
            nodes, node, index = (tuple(range(self.num_ranks)),), 0, self.rank
        self.num_scaleout_ranks, self.num_scaleup_ranks = len(nodes), len(nodes[node])
        self.scaleout_rank_idx, self.scaleup_rank_idx = node, index

    # ---- Operations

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
        previous_event_before_epilogue: PreviousEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        max_rows: int | None = None,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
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
            previous_event_before_epilogue: It waits for this one too.
            async_with_compute_stream: Leaves the wait for the results to the caller's `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.
            handle: That of an earlier dispatch, whose routes and layout this one then follows.
            do_handle_copy: Whether the handle's `topk_idx` is a copy.
            do_cpu_sync: By default the host waits for the counts, and N is exact. With False, N is
                the most that can arrive, and the call can be captured in a CUDA graph.
            do_expand: Gives the expanded layout. A token may then name an expert only once.
            do_zero_padding: Zeroes the rows that align the experts.
            use_tma_aligned_col_major_sf: Makes the scales column-major, with N rounded up to 4.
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
        syncs = handle is None and (max_rows is None if do_cpu_sync is None else bool(do_cpu_sync))
        name = EXPANDED_DISPATCH if do_expand else COMPACT_DISPATCH
        name = name if handle is None else CACHED_ELASTIC_DISPATCH
        with Operation(self, name, syncs) as operation:
            events = previous_event, previous_event_before_epilogue
            operation.start(first, async_with_compute_stream, allocate_on_comm_stream, *events)
            counted, routes, max_tokens = None, None, 0
            if handle is None:
                counted, num_tokens = cumulative_local_expert_recv_stats, length(first)
                max_tokens = self._max_tokens(num_max_tokens_per_rank, num_tokens, syncs)
                # With a host sync M sizes nothing, so it may change from call to call.
                way: object = -1 if syncs else max_tokens, self.allow_hybrid_mode
            else:
                arguments.check_handle(handle, EPHandle, _MAKER)
                routes, num_sms = handle._routes, num_sms or handle._asked_sms
                num_tokens, way = routes.num_tokens, routes.layout
            sent = first, scales, topk_idx, topk_weights
            options = num_experts, expert_alignment, do_expand, max_rows
            style = do_zero_padding, use_tma_aligned_col_major_sf
            stats_kind = counted is not None and arguments.written_kind(counted)
            tensors = kinds(num_tokens, *sent), first is x, stats_kind
            key = tensors, way, options, style, num_sms, self.prefer_overlap_with_compute
            if checks := operation.checks_for(key, max_tokens, (*sent, counted)):
                if routes is None:
                    checks.dispatched(x, "tokens")
                    slots = checks.expert_ids(topk_idx, num_tokens)
                    form = self._form(slots, max_tokens, syncs, options)
                    num_local = form.num_experts // self.num_ranks
                    checks.stats("cumulative_local_expert_recv_stats", counted, (num_local,))
                else:
                    form = self._form_of(routes)
                    _check_repeat(form, topk_idx, options)
                    checks.dispatched(x, num_tokens)
                checks.weights(topk_weights, (num_tokens, form.topk))
                self._prepare(operation, name, sent, form, num_sms, RowStyle(*map(bool, style)))
            stats = NO_STATS if counted is None else CallerStats(counted)
            result = operation.run(Request(*sent, routes, (), stats, max_tokens))
        if handle is None:
            shared_ids = None if do_handle_copy else topk_idx
            handle = EPHandle(result, shared_ids, operation.prepared.call.num_sms, num_sms)
        rows, scales, ids, weights = result[:4]
        return rows if scales is None else (rows, scales), ids, weights, handle, operation.event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: PreviousEvent = None,
        previous_event_before_epilogue: PreviousEvent = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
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
            previous_event_before_epilogue: It waits for this one too.
            async_with_compute_stream: Leaves the wait for the results to the caller's `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.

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
        with Operation(self, _COMBINE) as operation:
            events = previous_event, previous_event_before_epilogue
            operation.start(x, async_with_compute_stream, allocate_on_comm_stream, *events)
            arguments.check_handle(handle, EPHandle, _MAKER)
            routes, biases = handle._routes, arguments.biases_in(bias)
            num_sms, sums = num_sms or handle._asked_sms, self._sums(routes)
            tensors = kinds(routes.num_rows, x, topk_weights)
            bias_kinds = biases and kinds(routes.num_tokens, *biases)
            options = sums, num_sms, self.prefer_overlap_with_compute
            key = tensors, bias_kinds, routes.layout, options
            if checks := operation.checks_for(key, 0, (x, topk_weights, *biases)):
                form, num_rows = self._form_of(routes), routes.num_rows
                checks.combined(x, num_rows, biases, routes.num_tokens)
                slots = () if form.is_expanded else (form.topk,)
                checks.weights(topk_weights, (num_rows, *slots))
                sent = x, None, None, topk_weights
                self._prepare(operation, sums, sent, form, num_sms, RowStyle())
            result = operation.run(Request(x, None, None, topk_weights, routes, biases))
        return result.rows, result.topk_weights, operation.event

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Makes the current stream wait until all ranks' have got here. All ranks must call it.

        Args:
            use_comm_stream: No effect.
            with_cpu_sync: The host waits too.
            sequential: No effect.

        Raises:
            PeerTimeout: Some rank has not called it in time.
        """
        with Operation(self, BARRIER, bool(with_cpu_sync)) as operation:
            fast = self._session.fast_for(self._policy)
            operation.start(torch.device("cpu") if fast is None else fast.device)
            operation.barrier()

    # ---- Helpers

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The bytes of staging that a rank reserves within a node.

        Args:
            group: Only its size counts. The other arguments have no effect.
        """
        num_ranks = process_group(group).size()
        return num_ranks * staging_bytes_per_peer(num_ranks)

    @staticmethod
    def capture() -> EventHandle:
        """Marks the work that the current stream holds now, for a call's `previous_event`."""
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """The SMs of a call without `num_sms`, unless it is small. No argument has an effect."""
        return _OVERLAPPING_SMS if self.prefer_overlap_with_compute else _EXCLUSIVE_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Always 1, whatever `num_sms`, since no call depends on a number of queue pairs."""
        return 1

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and of ranks on this one."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """As `get_physical_domain_size`, but without `allow_hybrid_mode` one node of all ranks."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    # ---- Internals

    def _max_tokens(self, given: object, num_tokens: int, syncs: bool) -> int:
        limit = self.num_max_tokens_per_rank if given is None else given
        limit = whole_number(_TOKEN_LIMIT, limit, 0, MAX_TOKENS)
        if limit == 0 and syncs:
            return num_tokens
        if num_tokens > limit:
            within_limit("the number of tokens", num_tokens, MAX_TOKENS)
            raise CapacityError(
                f"x has {num_tokens} tokens, but num_max_tokens_per_rank is {limit}. Raise it, on "
                "all ranks if there is no host sync, or split the batch."
            )
        return limit

    def _form(self, ids: Tensor, max_tokens: int, syncs: bool, asked: _Options) -> ElasticForm:
        num_experts, alignment, do_expand, max_rows = asked
        if max_rows is not None and (syncs or not do_expand):
            raise ArgumentError(
                "max_rows fixes the size of an expanded result. Pass do_expand=True, and omit "
                "do_cpu_sync."
            )
        form = ElasticForm(
            arguments.expert_count(num_experts, self.num_ranks),
            ids.shape[1],
            ids.dtype,
            0 if syncs else max_tokens,
            is_fixed=not syncs,
            is_expanded=bool(do_expand),
            alignment=1 if alignment is None else whole_number("expert_alignment", alignment, 1),
            heeds_nodes=bool(self.allow_hybrid_mode),
        )
        # A compact call counts the gaps too, in its handle.
        counted = form._replace(is_expanded=True, max_tokens=max_tokens if do_expand else 0)
        most_rows = counted.fixed_rows(self.num_ranks)[1]
        within_limit("the most expanded rows, with expert_alignment,", most_rows, _MAX_ROWS)
        budget = 0 if max_rows is None else whole_number("max_rows", max_rows, 1, _MAX_ROWS)
        return form._replace(max_rows=budget)

    def _form_of(self, routes: Routes) -> ElasticForm:
        self._check_group(routes.layout.topology)
        assert routes.layout.form is not None
        return routes.layout.form

    def _sums(self, routes: Routes) -> str:
        """Of the choices that give the same bits here, the one that moves the fewest rows."""
        form = routes.layout.form
        if not self.allow_multiple_reduction and form is not None and form.is_expanded:
            sums, num_rows = Sums.UNROUNDED, routes.num_rows
        elif self.num_rdma_ranks == 1 or (self.allow_multiple_reduction and self.allow_hybrid_mode):
            return _COMBINE
        else:
            sums, num_rows = Sums.BY_RANK, routes.num_compact
        within_limit(f"the number of rows of an {sums.value}", num_rows, _MAX_RETURNED_ROWS)
        return sums.value

    def _prepare(
        self,
        operation: Operation,
        name: str,
        checked: tuple[Any, ...],
        elastic: ElasticForm,
        asked_sms: object,
        style: RowStyle,
    ) -> None:
        asked = whole_number("num_sms", asked_sms or 0, 0)
        signature, form = arguments.describe(name, checked, elastic.num_experts)
        operation.prepare(
            signature._replace(topk=elastic.topk, max_tokens=elastic.max_tokens),
            form._replace(elastic=elastic, style=style),
            num_sms=asked or self.get_theoretical_num_sms(elastic.num_experts, elastic.topk),
            may_use_all_sms=asked == 0,
        )


def _check_repeat(form: ElasticForm, topk_idx: object, asked: _Options) -> None:
    num_experts, alignment, do_expand, max_rows = asked
    if topk_idx is not None:
        raise ArgumentError("with a handle the routes are the handle's. Omit topk_idx.")
    for name, given, theirs in (
        ("num_experts", num_experts, form.num_experts),
        ("expert_alignment", alignment, form.alignment),
        ("do_expand", bool(do_expand) or None, form.is_expanded),
        ("max_rows", max_rows, form.max_rows or None),
    ):
        if given is not None and given != theirs:
            raise ArgumentError(f"{name} is {given}, but the handle's is {theirs}. Omit it.")
