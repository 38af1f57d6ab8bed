"""Dispatch and combine by expert ids. Three classes of buffer are translations onto these."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import (
    CACHED_ELASTIC_DISPATCH,
    COMPACT_DISPATCH,
    DEFERRED_BIAS,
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
from ..cuda.geometry import staging_bytes
from ..interface import NO_STATS, Request, Result
from ..routes import MAX_DECODE_TOKENS, MAX_DECODE_TOPK, Routes
from ..runtime.reference import current_device
from . import arguments
from .arguments import MAX_TOKENS, length, whole_number, within_limit
from .base import BufferBase, Options, Rows, process_group
from .compiling import outside_compiled_code
from .elastic_handle import EPHandle
from .events import EventHandle
from .masks import Masks
from .operation import Operation

ELASTIC_COMBINE = Sums.BY_NODE.value
MAX_ROWS = (1 << 31) - 1

_OVERLAPPING_SMS, _EXCLUSIVE_SMS = 20, 64
_MAX_RETURNED_ROWS = (1 << 21) - 1  # They travel as the tokens of a dispatch.
_TOKEN_LIMIT = "num_max_tokens_per_rank"
_MAKER = "the dispatch of an ElasticBuffer or EPBuffer"

# A dispatch's num_experts, expert_alignment, do_expand and max_rows, as the caller gave them.
_Options = tuple[object, object, bool, object]
Received = tuple[Rows, Tensor | None, Tensor | None, EPHandle]


def dispatch_kind(
    handle: object, do_cpu_sync: bool | None, do_expand: bool, max_rows: object
) -> tuple[str, bool]:
    """The operation's name, and whether its host waits for the counts."""
    if handle is not None:
        return CACHED_ELASTIC_DISPATCH, False
    syncs = max_rows is None if do_cpu_sync is None else bool(do_cpu_sync)
    return EXPANDED_DISPATCH if do_expand else COMPACT_DISPATCH, syncs


def received(
    operation: Operation, result: Result, handle: EPHandle | None, ids: Tensor | None, num_sms: int
) -> Received:
    """What a dispatch returns. A new handle shows `ids`, or if they are None its own copy."""
    if handle is None:
        handle = EPHandle(result, ids, operation.prepared.call.num_sms, num_sms)
    rows, scales, ids, weights = result[:4]
    return rows if scales is None else (rows, scales), ids, weights, handle


@outside_compiled_code
class ElasticCore(BufferBase):
    """A public method opens and starts the `Operation`, which so learns its caller's line."""

    num_max_tokens_per_rank = 0
    allow_hybrid_mode = allow_multiple_reduction = prefer_overlap_with_compute = True

    def _join(
        self, group: object, options: Options, read_sizes: Callable[[], int], comm: Any = None
    ) -> None:
        super()._join(group, options, read_sizes, comm)
        self.rank_idx, self.num_ranks = self.rank, self.group_size
        node, index = self._topology.places[self.rank]
        nodes = self._topology.nodes
        self.num_rdma_ranks, self.num_nvlink_ranks = len(nodes), len(nodes[node])
        if not self.allow_hybrid_mode:  # All ranks then count as one node.
            nodes, node, index = (tuple(range(self.num_ranks)),), 0, self.rank
        self.num_scaleout_ranks, self.num_scaleup_ranks = len(nodes), len(nodes[node])
        self.scaleout_rank_idx, self.scaleup_rank_idx = node, index

    def _dispatch(
        self,
        operation: Operation,
        x: Rows,
        sent: tuple[Any, Any, Any, Any],
        handle: EPHandle | None,
        counted: Tensor | None,
        token_limit: object,
        options: _Options,
        style: tuple[object, object],
        num_sms: int,
        defers: bool = False,
    ) -> Result:
        """`sent` has the two parts of `x`, the ids and the weights. `style` is a `RowStyle`."""
        first, _, topk_idx, topk_weights = sent
        routes, max_tokens, syncs = None, 0, operation.syncs
        if handle is None:
            num_tokens = length(first)
            max_tokens = self._max_tokens(token_limit, num_tokens, syncs, topk_idx)
            # With a host sync M sizes nothing, so it may change from call to call.
            way: object = -1 if syncs else max_tokens, self.allow_hybrid_mode
        else:
            arguments.check_handle(handle, EPHandle, _MAKER)
            routes, num_sms, counted = handle._routes, num_sms or handle._asked_sms, None
            num_tokens, way = routes.num_tokens, routes.layout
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
            name = str(operation.name)
            self._prepare(operation, name, sent, form, num_sms, RowStyle(*map(bool, style)))
        stats = NO_STATS if counted is None else CallerStats(counted)
        return operation.run(Request(*sent, routes, (), stats, max_tokens, None, defers))

    def _combine(
        self,
        operation: Operation,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None,
        biases: tuple[Any, ...],
        num_sms: int,
        defers_biases: bool = False,
    ) -> Result:
        arguments.check_handle(handle, EPHandle, _MAKER)
        routes, num_sms = handle._routes, num_sms or handle._asked_sms
        name = self._sums(routes, defers_biases)
        if self._policy.masks and (form := routes.layout.form) is not None:
            is_decoded = not defers_biases and (name != Sums.UNROUNDED or self.num_rdma_ranks == 1)
            self._note_sizes(form.max_tokens * is_decoded, form.topk)
        tensors = kinds(routes.num_rows, x, topk_weights)
        bias_kinds = biases and kinds(routes.num_tokens, *biases)
        key = tensors, bias_kinds, routes.layout, name, num_sms, self.prefer_overlap_with_compute
        read = () if defers_biases else biases
        if checks := operation.checks_for(key, 0, (x, topk_weights, *read)):
            form, num_rows = self._form_of(routes), routes.num_rows
            checks.combined(x, num_rows, biases, routes.num_tokens)
            slots = () if form.is_expanded else (form.topk,)
            checks.weights(topk_weights, (num_rows, *slots))
            self._prepare(operation, name, (x, None, None, topk_weights), form, num_sms, RowStyle())
        return operation.run(Request(x, None, None, topk_weights, routes, read))

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """The SMs of a call without `num_sms`, unless it is small. No argument has an effect."""
        return _OVERLAPPING_SMS if self.prefer_overlap_with_compute else _EXCLUSIVE_SMS

    def _note_sizes(self, max_tokens: int, topk: int) -> None:
        """Under `on_timeout="mask"`, of the current call. M is 0 if it cannot be decoded."""

    def _max_tokens(self, given: object, num_tokens: int, syncs: bool, ids: Any) -> int:
        limit = self.num_max_tokens_per_rank if given is None else given
        limit = whole_number(_TOKEN_LIMIT, limit, 0, MAX_TOKENS)
        if self._policy.masks and isinstance(ids, Tensor) and ids.dim() == 2:
            self._note_sizes(0 if syncs else limit, ids.shape[1])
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
        within_limit("the most expanded rows, with expert_alignment,", most_rows, MAX_ROWS)
        budget = 0 if max_rows is None else whole_number("max_rows", max_rows, 1, MAX_ROWS)
        return form._replace(max_rows=budget)

    def _form_of(self, routes: Routes) -> ElasticForm:
        self._check_group(routes.layout.topology)
        assert routes.layout.form is not None
        return routes.layout.form

    def _sums(self, routes: Routes, defers_biases: bool) -> str:
        """Of the choices that give the same bits here, the one that moves the fewest rows."""
        form = routes.layout.form
        if not self.allow_multiple_reduction and form is not None and form.is_expanded:
            sums, num_rows = Sums.UNROUNDED, routes.num_rows
        elif self.num_rdma_ranks == 1 or (self.allow_multiple_reduction and self.allow_hybrid_mode):
            if not defers_biases:
                return ELASTIC_COMBINE
            sums, num_rows = Sums.BY_NODE, routes.num_compact
        else:
            sums, num_rows = Sums.BY_RANK, routes.num_compact
        within_limit(f"the number of rows of an {sums.value}", num_rows, _MAX_RETURNED_ROWS)
        return DEFERRED_BIAS * defers_biases + sums.value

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


@outside_compiled_code
class V2Buffer(ElasticCore, Masks):
    """What DeepEP's `ElasticBuffer` and `EPBuffer` have in common."""

    num_cpu_timeout_secs: float
    num_gpu_timeout_secs: float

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
        return staging_bytes(process_group(group).size())

    @staticmethod
    def capture() -> EventHandle:
        """Marks the work that the current stream holds now, for a call's `previous_event`."""
        return EventHandle()

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Always 1, whatever `num_sms`, since no call depends on a number of queue pairs."""
        return 1

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and of ranks on this one."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """As `get_physical_domain_size`, but without `allow_hybrid_mode` one node of all ranks."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def _start(
        self,
        group: dist.ProcessGroup,
        num_bytes: object,
        token_limit: object,
        options: Options,
        check_more: Callable[[], None] = lambda: None,
    ) -> None:
        def read_sizes() -> int:
            check_more()
            hint = self.get_buffer_size_hint(group, 0, 0)
            self.num_bytes = hint if num_bytes is None else whole_number("num_bytes", num_bytes)
            self.num_max_tokens_per_rank = whole_number(_TOKEN_LIMIT, token_limit, 0, MAX_TOKENS)
            return 0

        def default_timeout() -> float:
            return min(
                settings.seconds("num_cpu_timeout_secs", self.num_cpu_timeout_secs),
                settings.seconds("num_gpu_timeout_secs", self.num_gpu_timeout_secs),
            )

        self.group = group
        self._join(group, options._replace(default_timeout=default_timeout), read_sizes)

    def _note_sizes(self, max_tokens: int, topk: int) -> None:
        """Only the decode protocol can go on without a rank."""
        self._is_decoding = 0 < max_tokens <= MAX_DECODE_TOKENS and 0 < topk <= MAX_DECODE_TOPK

    def _barrier(self, operation: Operation) -> None:
        fast = self._session.fast_for(self._policy)
        operation.start(current_device() if fast is None else fast.device)
        operation.barrier()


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
