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
    CapacityError,
    Payload,
    RowStyle,
    SlotForm,
    SlotPlan,
    Sums,
)

from .. import settings
from ..cuda.geometry import staging_bytes_per_peer
from . import arguments
from .arguments import dense, dense_payload, whole_number, within_limit
from .elastic_handle import EPHandle
from .events import EventHandle, EventOverlap
from .low_latency_checks import received_tally
from .member import Member, Options, PreviousEvent, Rows, process_group, rows_of
from .operation import Operation, Overlap

_OVERLAPPING_SMS, _EXCLUSIVE_SMS = 20, 64
_MAX_ROWS = (1 << 31) - 1
_MAX_RETURNED_ROWS = (1 << 21) - 1  # They travel as the tokens of a dispatch.


class ElasticBuffer(Member):
    """Routes tokens by their expert ids alone, and can give each expert its rows side by side.

    All ranks build a group's first buffer together. Later ones, of either class, are local.
    The sizes and network options need no tuning, and results are always deterministic.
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
    ) -> None:
        def read_sizes() -> int:
            hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden)
            self.num_bytes = (
                hint if num_bytes is None else whole_number("num_bytes", num_bytes, None)
            )
            self.num_max_tokens_per_rank = _token_limit(num_max_tokens_per_rank)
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
        options = Options(backend, timeout, on_timeout, node_id, default_timeout=default_timeout)
        self._join(group, options, read_sizes)

        topology = self._session.topology
        self.rank_idx, self.num_ranks = self.rank, self.group_size
        node, index = topology.places[self.rank]
        self.num_rdma_ranks, self.num_nvlink_ranks = len(topology.nodes), len(topology.nodes[node])
        self.num_scaleout_ranks, self.num_scaleup_ranks = (
            self.get_physical_domain_size() if allow_hybrid_mode else (1, self.num_ranks)
        )
        self.scaleout_rank_idx, self.scaleup_rank_idx = (
            (node, index) if allow_hybrid_mode else (0, self.rank)
        )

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
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Send each token once to each rank that has one of its experts, or along `handle`.

        Returns rows, local expert ids, weights, a handle and an event. There is a row for each
        token, or with `do_expand` one for each slot, grouped by expert.
        """
        overlap = Overlap(
            previous_event,
            async_with_compute_stream,
            allocate_on_comm_stream,
            previous_event_before_epilogue,
        )
        style = RowStyle(bool(do_zero_padding), bool(use_tma_aligned_col_major_sf))
        if handle is not None:
            with self._operation(CACHED_ELASTIC_DISPATCH) as operation:
                checks = operation.start(arguments.device_of(x), overlap)
                routes = self._routes_of(handle)
                _check_repeat(routes.form, topk_idx, num_experts, expert_alignment, do_expand)
                rows, scales, _, weights = checks.dispatched(x, routes.sent_ids.shape[0])
                if topk_weights is not None:
                    weights = checks.weights(topk_weights, *routes.sent_ids.shape)
                payload = dense_payload(rows, scales, None, weights)
                self._declare(operation, payload, routes.form, num_sms or handle._asked_sms)
                routes = operation.adopt(routes, payload.rows.device)
                received = operation.scatter_slots(routes, payload, style)
        else:
            syncs = do_cpu_sync is None or bool(do_cpu_sync)
            name = EXPANDED_DISPATCH if do_expand else COMPACT_DISPATCH
            with self._operation(name, syncs) as operation:
                checks = operation.start(arguments.device_of(x), overlap)
                rows, scales, _, weights = checks.dispatched(x, "tokens")
                ids = checks.expert_ids(topk_idx, rows.shape[0])
                if topk_weights is not None:
                    weights = checks.weights(topk_weights, *ids.shape)
                form = self._form(
                    ids, num_experts, num_max_tokens_per_rank, expert_alignment, syncs, do_expand
                )
                tally = received_tally(
                    rows.device,
                    cumulative_local_expert_recv_stats,
                    form.num_experts // self.num_ranks,
                )
                if tally is not None:
                    checks.seen.append(tally)
                payload = dense_payload(rows, scales, ids, weights)
                used_sms = self._declare(operation, payload, form, num_sms)
                delivery = operation.dispatch_slots(form, payload, style, tally)
            received = delivery.received
            handle = EPHandle(delivery, None if do_handle_copy else topk_idx, used_sms, num_sms)
        self._backend = operation.ran_on
        return rows_of(received), received.topk_idx, received.topk_weights, handle, operation.event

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
        """Sum, for each token, the biases and then its rows in the order of its slots.

        `topk_weights` are summed alike. They are not applied to the rows.
        """
        overlap = Overlap(
            previous_event,
            async_with_compute_stream,
            allocate_on_comm_stream,
            previous_event_before_epilogue,
        )
        with self._operation(Sums.BY_NODE.value) as operation:
            checks = operation.start(arguments.device_of(x), overlap)
            routes = self._routes_of(handle)
            form, rows = routes.form, checks.summed(x, routes.num_rows)
            biases, weights = checks.biases(bias, routes.sent_ids.shape[0], rows), None
            if topk_weights is not None:
                width = None if form.is_expanded else form.topk
                weights = checks.weights(topk_weights, routes.num_rows, width)
            sums = self._sums(routes)
            payload, biases = dense_payload(rows, topk_weights=weights), list(map(dense, biases))
            self._declare(operation, payload, form, num_sms or handle._asked_sms, sums)
            combined = operation.gather_slots(operation.adopt(routes, rows.device), payload, biases)
        self._backend = operation.ran_on
        return combined.rows, combined.topk_weights, operation.event

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream waits until all ranks' have got here. The host may wait too."""
        fast = self._session.fast_for(self._policy)
        with self._operation(BARRIER, bool(with_cpu_sync)) as operation:
            device = torch.device("cpu") if fast is None else fast.device
            operation.start(device, Overlap(None, False, False))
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
        """The staging that a rank reserves within a node, whatever the shapes."""
        num_ranks = process_group(group).size()
        return num_ranks * staging_bytes_per_peer(num_ranks)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """What a call without `num_sms` uses, unless it is small and has no host sync."""
        return _OVERLAPPING_SMS if self.prefer_overlap_with_compute else _EXCLUSIVE_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """No call depends on it."""
        return 1

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks of this one."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    # ---- Internals

    def _form(
        self,
        ids: Tensor,
        num_experts: object,
        max_tokens: object,
        alignment: object,
        syncs: bool,
        do_expand: bool,
    ) -> SlotForm:
        num_tokens, topk = ids.shape
        limit = self.num_max_tokens_per_rank if max_tokens is None else _token_limit(max_tokens)
        if limit == 0 and syncs:
            limit = num_tokens
        if num_tokens > limit:
            raise CapacityError(
                f"x has {num_tokens} tokens, but num_max_tokens_per_rank is {limit}. Raise it, on "
                "all ranks if there is no host sync, or split the batch."
            )
        form = SlotForm(
            arguments.expert_count(num_experts, self.num_ranks),
            topk,
            ids.dtype,
            limit,
            is_fixed=not syncs,
            is_expanded=bool(do_expand),
            alignment=1 if alignment is None else whole_number("expert_alignment", alignment, 1),
            heeds_nodes=bool(self.allow_hybrid_mode),
        )
        # A compact call counts the gaps too, in its handle.
        counted = form._replace(is_expanded=True, max_tokens=limit if do_expand else 0)
        most_rows = counted.fixed_rows(self.num_ranks)[1]
        within_limit("the most expanded rows, with expert_alignment,", most_rows, _MAX_ROWS)
        return form

    def _routes_of(self, handle: object) -> SlotPlan:
        if not isinstance(handle, EPHandle):
            raise ArgumentError(
                f"handle must be what an ElasticBuffer's dispatch returned, not "
                f"{type(handle).__name__}."
            )
        arguments.check_group(handle._routes.compact.topology, self._session.topology)
        return handle._routes

    def _sums(self, routes: SlotPlan) -> Sums:
        """Of the choices that give the same bits here, the one that moves the fewest rows."""
        if routes.form.is_expanded and not self.allow_multiple_reduction:
            sums, num_rows = Sums.UNROUNDED, routes.num_rows
        elif self.num_rdma_ranks == 1 or (self.allow_multiple_reduction and self.allow_hybrid_mode):
            return Sums.BY_NODE
        else:
            sums, num_rows = Sums.BY_RANK, routes.compact.num_rows
        within_limit(f"the number of rows of an {sums.value}", num_rows, _MAX_RETURNED_ROWS)
        return sums

    def _declare(
        self,
        operation: Operation,
        payload: Payload,
        form: SlotForm,
        asked_sms: object,
        sums: Sums | None = None,
    ) -> int:
        """Returns the SM count."""
        asked = whole_number("num_sms", asked_sms or 0, 0)
        num_sms = asked or self.get_theoretical_num_sms(form.num_experts, form.topk)
        operation.declare_slots(payload, form, num_sms, asked == 0, sums)
        return num_sms


def _token_limit(value: object) -> int:
    name = "num_max_tokens_per_rank"
    return within_limit(name, whole_number(name, value, 0), arguments.MAX_TOKENS)


def _check_repeat(
    form: SlotForm, topk_idx: object, num_experts: object, alignment: object, do_expand: bool
) -> None:
    if topk_idx is not None:
        raise ArgumentError("with a handle the routes are the handle's. Omit topk_idx.")
    for name, given, theirs in (
        ("num_experts", num_experts, form.num_experts),
        ("expert_alignment", alignment, form.alignment),
        ("do_expand", bool(do_expand) or None, form.is_expanded),
    ):
        if given is not None and given != theirs:
            raise ArgumentError(f"{name} is {given}, but the handle's is {theirs}. Omit it.")
