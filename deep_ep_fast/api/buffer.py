"""DeepEP's `Buffer`, and its throughput mode. docs/api.md and docs/semantics.md are its manual."""

import logging
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import ArgumentError, CapacityError, Routing, Signature

from ..cuda._native import kinds
from ..interface import CACHED_DISPATCH, COMBINE, DISPATCH, Form, Request
from ..routes import Routes
from . import arguments
from .arguments import INDEX_TYPES, MARK_TYPES, dense, length, whole_number
from .base import Options, PreviousEvent, Rows
from .compiling import outside_compiled_code
from .config import Config
from .events import EventHandle, EventOverlap
from .handle import Handle, routes_in
from .low_latency import LowLatencyMode
from .operation import Operation

logger = logging.getLogger("deep_ep_fast")

_SCRATCH_BYTES = 1 << 20
_MAX_FIXED_ROWS = arguments.MAX_RANKS * arguments.MAX_TOKENS


@outside_compiled_code
class Buffer(LowLatencyMode):
    """Dispatches tokens to the ranks that hold their experts, and combines the results.

    All ranks build a group's first buffer together. Later ones are local and share its resources.
    There are R ranks and E experts, L on each rank. This rank has T tokens of H channels, each with
    K top-k slots, and receives N rows.

    Args:
        group: A gloo or NCCL process group, or a wrapper around one. None, to use `comm`.
        num_nvl_bytes: Only bounds `get_local_buffer_tensor`. Memory is taken as needed.
        num_rdma_bytes: With `low_latency_mode`, reserves memory, to spare the first call a wait.
        low_latency_mode: See `num_rdma_bytes`. Both modes work on any buffer.
        num_qps_per_rank: No effect.
        allow_nvlink_for_low_latency_mode: No effect.
        allow_mnnvl: Hosts that NVLink joins are one node with or without it. It logs a warning if
            the group has several nodes.
        use_fabric: The same.
        explicitly_destroy: No effect: `destroy` is always optional.
        enable_shrink: The same as `on_timeout="mask"`.
        comm: An mpi4py communicator, if `group` is None.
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

    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
        on_timeout: str | None = None,
        node_id: int | str | None = None,
        startup_timeout: float | None = None,
    ) -> None:
        def read_sizes() -> int:
            self.num_nvl_bytes = whole_number("num_nvl_bytes", num_nvl_bytes)
            self.num_rdma_bytes = whole_number("num_rdma_bytes", num_rdma_bytes)
            return self.num_rdma_bytes if low_latency_mode else 0

        self.group = comm if group is None else group
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        options = Options(backend, timeout, startup_timeout, on_timeout, node_id, enable_shrink)
        self._join(group, options, read_sizes, comm)
        self._scratch: dict[bool, Tensor] = {}
        if (allow_mnnvl or use_fabric) and len(self._topology.nodes) > 1 and self.rank == 0:
            logger.warning(
                "allow_mnnvl or use_fabric is set, but the ranks are not one NVLink domain of up "
                "to 72, or `node_id` divides them. Nodes use the network path."
            )

    # ---- Operations

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Counts where this rank's tokens go. It involves no other rank.

        Args:
            topk_idx: int64 or int32 `[T, K]`: each slot's expert, or -1.
            num_experts: E, a multiple of R.
            previous_event: The call waits for this `EventOverlap`, and not for the current stream.
            async_finish: Leaves waiting for the results to the caller, through `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.

        Returns:
            num_tokens_per_rank: int32 `[R]`.
            num_tokens_per_rdma_rank: int32 `[nodes]`, or None on one node.
            num_tokens_per_expert: int32 `[E]`.
            is_token_in_rank: bool `[T, R]`.
            event: An `EventOverlap`.

        Raises:
            ArgumentError: A wrong shape or type.
            CapacityError: Too many tokens, slots or experts.
        """
        with Operation(self, None) as operation:
            operation.start(topk_idx, async_finish, allocate_on_comm_stream, previous_event)
            num_tokens = length(topk_idx)
            key = kinds(num_tokens, topk_idx), num_experts
            if checks := operation.checks_for(key, num_tokens, (topk_idx,)):
                arguments.expert_count(num_experts, self.group_size)
                checks.expert_ids(topk_idx, "tokens")
                operation.prepare(Signature("", ""), Form())
            layout = operation.layout(dense(topk_idx), int(num_experts))
        return *layout, operation.event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends each token once to each of its ranks. All ranks must call it.

        Args:
            x: `[T, H]` in BF16, FP16, FP32 or a one-byte type. Or a pair: one-byte `[T, H]`, such
                as FP8, and its scales `[T, S]` or `[T]` of any type.
            handle: That of an earlier dispatch, whose routes only `x` then follows.
            num_tokens_per_rank: Not read: the tokens are counted anew.
            num_tokens_per_rdma_rank: Not read.
            is_token_in_rank: bool `[T, R]`. This alone decides where rows go.
            num_tokens_per_expert: int32 or int64 `[E]`.
            topk_idx: int64 or int32 `[T, K]`, or None.
            topk_weights: Floating-point `[T, K]`, or None.
            expert_alignment: Each of the returned counts is rounded up to a multiple of this.
            num_worst_tokens: If not 0, N is this, and the host does not wait for the counts.
            config: A `Config` that bounds the SMs. By default, `Buffer.num_sms` does.
            previous_event: The call waits for this `EventOverlap`, and not for the current stream.
            async_finish: Leaves waiting for the results to the caller, through `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.

        Returns:
            recv_x: As `x`, with N rows, ordered by source rank and then by token.
            recv_topk_idx: `[N, K]`: local expert ids, and -1 for other ranks' slots and in padding.
            recv_topk_weights: float32 `[N, K]`, with 0 where the id is -1.
            num_recv_tokens_per_expert_list: L counts, or none with `num_worst_tokens`.
            handle: A `Handle` for `combine`. With `handle` given, this and the last three are None.
            event: An `EventOverlap`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        first, scales = arguments.split(x)
        if handle is not None:
            with Operation(self, CACHED_DISPATCH) as operation:
                operation.start(first, async_finish, allocate_on_comm_stream, previous_event)
                if topk_idx is not None or topk_weights is not None:
                    raise ArgumentError(
                        "with a handle only rows travel. Omit topk_idx and topk_weights."
                    )
                routes = handle._routes if type(handle) is Handle else self._routes_of(handle)
                tensors = kinds(routes.num_tokens, first, scales)
                key: Any = tensors, first is x, routes.layout, config, Buffer.num_sms
                if checks := operation.checks_for(key, 0, (first, scales)):
                    self._check_group(routes.layout.topology)
                    checks.dispatched(x, routes.num_tokens)
                    _prepare(operation, CACHED_DISPATCH, (first, scales, None, None), config)
                result = operation.run(Request(first, scales, None, None, routes))
            rows: Any = result.rows if scales is None else result[:2]
            return rows, None, None, None, None, operation.event

        syncs = not _is_positive(num_worst_tokens)
        with Operation(self, DISPATCH, syncs) as operation:
            operation.start(first, async_finish, allocate_on_comm_stream, previous_event)
            alignment = whole_number("expert_alignment", expert_alignment, 1)
            fixed_rows = whole_number("num_worst_tokens", num_worst_tokens, 0, _MAX_FIXED_ROWS)
            in_rank, per_expert, num_tokens = is_token_in_rank, num_tokens_per_expert, length(first)
            sent, num_experts = (first, scales, topk_idx, topk_weights), length(per_expert)
            key = (
                (kinds(num_tokens, *sent, in_rank), kinds(0, per_expert), num_experts),
                (first is x, syncs, config, Buffer.num_sms),
            )
            if checks := operation.checks_for(key, num_tokens, (*sent, in_rank, per_expert)):
                checks.dispatched(x, "tokens")
                checks.tensor(
                    "is_token_in_rank", in_rank, (num_tokens, self.group_size), MARK_TYPES
                )
                checks.tensor("num_tokens_per_expert", per_expert, ("experts",), INDEX_TYPES)
                arguments.expert_count(num_experts, self.group_size)
                ids = None if topk_idx is None else checks.expert_ids(topk_idx, num_tokens)
                checks.weights(topk_weights, (num_tokens, "top-k" if ids is None else ids.shape[1]))
                _prepare(operation, DISPATCH, sent, config, num_experts)
            routing = Routing._make((in_rank, per_expert, topk_idx, fixed_rows))
            rows, scales, ids, weights, routes, counts = operation.run(Request(*sent, routing))[:6]
        if alignment != 1:
            counts = [count + -count % alignment for count in counts]
        rows = rows if scales is None else (rows, scales)
        return rows, ids, weights, counts, Handle(routes), operation.event

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: PreviousEvent = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums for each token its biases, and then its rows in rank order. All ranks must call it.

        Args:
            x: `[N, H]` in BF16, FP16 or FP32, in the order of the dispatch's rows.
            handle: The dispatch's.
            topk_weights: Floating-point `[N, K]`, or None. They are summed, and not applied to `x`.
            bias: One tensor `[T, H]` of the type of `x`, two of them, or None.
            config: A `Config` that bounds the SMs. By default, `Buffer.num_sms` does.
            previous_event: The call waits for this `EventOverlap`, and not for the current stream.
            async_finish: Leaves waiting for the results to the caller, through `event`.
            allocate_on_comm_stream: The results' memory then belongs to the communication stream.

        Returns:
            combined_x: `[T, H]`, summed in float32 and rounded to the type of `x`.
            combined_topk_weights: float32 `[T, K]`, or None.
            event: An `EventOverlap`.

        Raises:
            ArgumentError: Some rank has passed a wrong shape, type, expert id or handle.
            CapacityError: Some rank has passed a limit, or has run out of memory.
            RankMismatch: The ranks differ in their call, or in its shapes, types or handle.
            PeerTimeout: Some rank has not taken part in time.
        """
        with Operation(self, COMBINE) as operation:
            operation.start(x, async_finish, allocate_on_comm_stream, previous_event)
            routes = handle._routes if type(handle) is Handle else self._routes_of(handle)
            biases = arguments.biases_in(bias)
            tensors = kinds(routes.num_rows, x, topk_weights)
            bias_kinds = biases and kinds(routes.num_tokens, *biases)
            key = tensors, bias_kinds, routes.layout, config, Buffer.num_sms
            if checks := operation.checks_for(key, 0, (x, topk_weights, *biases)):
                self._check_group(routes.layout.topology)
                checks.combined(x, routes.num_rows, biases, routes.num_tokens)
                checks.weights(topk_weights, (routes.num_rows, "top-k"))
                _prepare(operation, COMBINE, (x, None, None, topk_weights), config)
            result = operation.run(Request(x, None, None, topk_weights, routes, biases))
        return result.rows, result.topk_weights, operation.event

    internode_dispatch = dispatch
    internode_combine = combine

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: tuple[int, ...] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Scratch memory that no call uses. It holds 1 MiB, and grows for a `size` that needs more.

        Args:
            dtype: That of the result.
            size: Its shape. By default it is flat, and reaches to the end of the memory.
            offset: Its first element.
            use_rdma_buffer: Takes the other of two such memories.

        Returns:
            A view. After the memory has grown, older views keep their own.

        Raises:
            CapacityError: It would pass both 1 MiB and `num_nvl_bytes`, or `num_rdma_bytes`.
        """
        start = whole_number("offset", offset, 0) * dtype.itemsize
        end = start + (0 if size is None else torch.Size(size).numel() * dtype.itemsize)
        scratch = self._scratch.get(use_rdma_buffer)
        if scratch is None or len(scratch) < end:
            asked = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            if end > max(asked, _SCRATCH_BYTES):
                raise CapacityError(f"that takes {end:,} bytes, and the buffer has {asked:,}.")
            device = self._session.stream().device if torch.cuda.is_available() else "cpu"
            length = max(end + -end % 16, _SCRATCH_BYTES)
            scratch = torch.zeros(length, dtype=torch.uint8, device=device)
            self._scratch[use_rdma_buffer] = scratch
        if size is None:
            return scratch[start:].view(dtype)
        return scratch[start:end].view(dtype).view(size)

    # ---- Static helpers

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the most SMs that a call without a `config` may use, for all buffers.

        Args:
            new_num_sms: At least 1. Ranks may differ.
        """
        Buffer.num_sms = whole_number("num_sms", new_num_sms, 1)

    @staticmethod
    def capture() -> EventOverlap:
        """Marks the work that the current stream holds now, for a call's `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """A `Config` with `Buffer.num_sms`.

        Args:
            num_ranks: No effect.
        """
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 rows can be dispatched, which they can on every GPU and on the CPU."""
        return True

    def _routes_of(self, handle: Any) -> Routes:
        if type(handle) in (tuple, list):
            return routes_in(handle, self._topology)
        arguments.check_handle(handle, Handle, "dispatch")
        return handle._routes


def _prepare(
    operation: Operation, name: str, checked: tuple[Any, ...], config: object, num_experts: int = 0
) -> None:
    if config is None:
        num_sms, staged_rows = whole_number("Buffer.num_sms", Buffer.num_sms, 1), 0
    elif isinstance(config, Config):
        # As in DeepEP, the chunk is that of each channel, and two SMs make a channel.
        num_sms, chunk = config.num_sms, max(config.num_max_nvl_chunked_recv_tokens, 0)
        staged_rows = chunk * max(num_sms // 2, 1)
    else:
        raise ArgumentError(f"config must be a Config, not {type(config).__name__}.")
    signature, form = arguments.describe(name, checked, num_experts)
    operation.prepare(signature, form, num_sms=num_sms, max_staged_rows=staged_rows)


def _is_positive(value: object) -> bool:
    try:
        return whole_number("", value) > 0
    except ArgumentError:
        return False
