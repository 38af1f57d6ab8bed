"""DeepEP's `Buffer`, and its throughput mode. docs/api.md and docs/semantics.md are its manual."""

import logging
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_reference import ArgumentError, CapacityError, Payload, Routing

from . import arguments
from .arguments import dense, dense_payload, whole_number, within_limit
from .config import Config
from .events import EventHandle, EventOverlap
from .handle import Handle
from .low_latency import LowLatencyMode
from .member import Options, PreviousEvent, Rows, rows_of
from .operation import Operation, Overlap

logger = logging.getLogger("deep_ep_fast")

_SCRATCH_BYTES = 1 << 20


class Buffer(LowLatencyMode):
    """Dispatches tokens to the ranks that hold their experts, and combines the results.

    All ranks build a group's first buffer together. Later ones are local and share its resources.
    The sizes and network options are DeepEP's, and need no tuning: memory is taken as needed.
    Only `num_rdma_bytes` with `low_latency_mode` reserves any, which spares the first call a wait.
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
    ) -> None:
        def read_sizes() -> int:
            self.num_nvl_bytes = whole_number("num_nvl_bytes", num_nvl_bytes, None)
            self.num_rdma_bytes = whole_number("num_rdma_bytes", num_rdma_bytes, None)
            return self.num_rdma_bytes if low_latency_mode else 0

        self.group = comm if group is None else group
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.enable_shrink = enable_shrink
        options = Options(backend, timeout, on_timeout, node_id, bool(enable_shrink))
        self._join(group, options, read_sizes, comm)
        self._scratch: dict[bool, Tensor] = {}
        if (allow_mnnvl or use_fabric) and len(self._session.topology.nodes) > 1 and self.rank == 0:
            logger.warning(
                "allow_mnnvl and use_fabric have no effect: nodes always use the network path."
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
        """Tokens per rank, tokens per node, slots per expert, and `is_token_in_rank`. Local."""
        overlap = Overlap(previous_event, async_finish, allocate_on_comm_stream)
        with self._operation(None) as operation:
            num_experts = arguments.expert_count(num_experts, self.group_size)
            checks = operation.start(arguments.device_of(topk_idx), overlap)
            layout = operation.layout(dense(checks.expert_ids(topk_idx, "tokens")), num_experts)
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
        """Send each token once to each rank in `is_token_in_rank`, or along `handle`'s routes.

        Returns rows, local expert ids, weights, slots per local expert, a handle and an event.
        The tokens per rank and per node are counted anew, so those two arguments are not read.
        """
        overlap = Overlap(previous_event, async_finish, allocate_on_comm_stream)
        if handle is not None:
            has_slots = topk_idx is not None or topk_weights is not None
            return self._cached_dispatch(x, handle, has_slots, config, overlap)

        with self._operation("dispatch", syncs=not _is_positive(num_worst_tokens)) as operation:
            checks = operation.start(arguments.device_of(x), overlap)
            alignment = whole_number("expert_alignment", expert_alignment, 1)
            fixed_rows = whole_number("num_worst_tokens", num_worst_tokens, 0)
            within_limit("num_worst_tokens", fixed_rows, arguments.MAX_RANKS * arguments.MAX_TOKENS)
            rows, scales, _, _ = checks.dispatched(x, "tokens")
            num_tokens = rows.shape[0]
            marks = checks.marks(is_token_in_rank, num_tokens, self.group_size)
            per_expert = checks.expert_counts(num_tokens_per_expert, self.group_size)
            ids = None if topk_idx is None else checks.expert_ids(topk_idx, num_tokens)
            weights = None
            if topk_weights is not None:
                topk = "top-k" if ids is None else ids.shape[1]
                weights = checks.weights(topk_weights, num_tokens, topk)

            payload = dense_payload(rows, scales, ids, weights)
            marks, per_expert = dense(marks, torch.bool), dense(per_expert, torch.int32)
            self._declare(operation, payload, config, per_expert.shape[0])
            routing = Routing(marks, per_expert, payload.topk_idx, fixed_rows)
            plan, counts, received = operation.dispatch(routing, payload)
        self._backend = operation.ran_on
        counts = [count + -count % alignment for count in counts]
        ids, weights = received.topk_idx, received.topk_weights
        return rows_of(received), ids, weights, counts, Handle(plan), operation.event

    def _cached_dispatch(
        self, x: Rows, handle: Handle, has_slots: bool, config: Config | None, overlap: Overlap
    ) -> tuple[Rows, None, None, None, None, EventOverlap]:
        with self._operation("cached dispatch") as operation:
            checks = operation.start(arguments.device_of(x), overlap)
            if has_slots:
                raise ArgumentError(
                    "with a handle only rows travel. Omit topk_idx and topk_weights."
                )
            plan = arguments.plan_of(handle, self._session.topology)
            payload = dense_payload(*checks.dispatched(x, plan.send_index.shape[0]))
            self._declare(operation, payload, config)
            received = operation.scatter(operation.adopt(plan, payload.rows.device), payload)
        self._backend = operation.ran_on
        return rows_of(received), None, None, None, None, operation.event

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
        """Sum, for each token, the biases and then its rows in rank order.

        `topk_weights` are summed alike. They are not applied to the rows.
        """
        overlap = Overlap(previous_event, async_finish, allocate_on_comm_stream)
        with self._operation("combine") as operation:
            checks = operation.start(arguments.device_of(x), overlap)
            plan = arguments.plan_of(handle, self._session.topology)
            rows = checks.summed(x, plan.num_rows)
            biases = checks.biases(bias, plan.send_index.shape[0], rows)
            weights = None
            if topk_weights is not None:
                weights = checks.weights(topk_weights, plan.num_rows, "top-k")
            payload, biases = dense_payload(rows, topk_weights=weights), list(map(dense, biases))
            self._declare(operation, payload, config)
            combined = operation.gather(operation.adopt(plan, rows.device), payload, biases)
        self._backend = operation.ran_on
        return combined.rows, combined.topk_weights, operation.event

    internode_dispatch = dispatch
    internode_combine = combine

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: tuple[int, ...] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Scratch memory that no operation uses, from element `offset` on.

        It holds 1 MiB, and grows for a `size` that needs more; older views then keep their memory.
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
        """The most SMs that a call without a `config` may use."""
        Buffer.num_sms = whole_number("num_sms", new_num_sms, 1)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 rows can be dispatched, which they can on every GPU and on the CPU."""
        return True

    # ---- Internals

    def _declare(
        self, operation: Operation, payload: Payload, config: object, num_experts: int = 0
    ) -> None:
        if config is None:
            num_sms, staged_rows = whole_number("Buffer.num_sms", Buffer.num_sms, 1), 0
        elif isinstance(config, Config):
            num_sms, staged_rows = config.num_sms, max(config.num_max_nvl_chunked_recv_tokens, 0)
        else:
            raise ArgumentError(f"config must be a Config, not {type(config).__name__}.")
        operation.declare(payload, num_experts, num_sms, staged_rows)


def _is_positive(value: object) -> bool:
    try:
        return whole_number("", value, None) > 0
    except ArgumentError:
        return False
