"""The arguments and results of a backend's calls.

Sizes are named as in `spec`: R ranks, E experts and L on each rank, top-k K, hidden size H,
T tokens on this rank, at most M tokens on any, and N rows that this rank receives.
Front ends check the arguments, so a backend gets contiguous, detached tensors on one device.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from .expert_plan import ExpertPlan
from .plan import ElasticPlan, Plan

LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE = "low_latency_dispatch", "low_latency_combine"
LOW_LATENCY_BARRIER = "clean_low_latency_buffer"
LOW_LATENCY_OPERATIONS = {LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE, LOW_LATENCY_BARRIER}
COMPACT_DISPATCH, EXPANDED_DISPATCH = "elastic dispatch", "expanded dispatch"
CACHED_ELASTIC_DISPATCH, BARRIER = "cached elastic dispatch", "barrier"
# Before a value of `Sums`: a combine that keeps its terms, and adds them once the biases are there.
DEFERRED_BIAS = "deferred-bias "
# In a signature's `backend`, before the method, pass and name of a layer that makes the call.
CALLED_BY = ", called by "


class Sums(str, Enum):
    """The order of summation of an `ElasticBuffer`'s combine. The value is the operation's name.

    Attributes:
        BY_NODE: Partial sums on each rank if the layout is expanded, and in each node of several.
        BY_RANK: Only the partial sums on each rank, as with `allow_hybrid_mode=False`.
        UNROUNDED: No partial sums, as with `allow_multiple_reduction=False`.
    """

    BY_NODE = "elastic combine"
    BY_RANK = "elastic combine without node sums"
    UNROUNDED = "elastic combine without partial sums"


class Cast(str, Enum):
    """The cast of a low-latency dispatch. The value is the argument that asks for it.

    Attributes:
        NONE: Rows keep their type.
        FP8: e4m3fn, with a float32 scale for each 128 channels.
        POWER_OF_TWO: The same, with scales rounded up to a power of two.
        UE8M0: The same again, with only the scales' exponent bytes, four in an int32.
        NVFP4: Four bits a value, with an FP8 scale for each 16 channels, swizzled.
        FP4, SWIZZLED_FP4: Rows are in that format already, and come with their scales.
    """

    NONE = "use_fp8=False"
    FP8 = "use_fp8=True"
    POWER_OF_TWO = "round_scale=True"
    UE8M0 = "use_ue8m0=True"
    NVFP4 = "use_nvfp4=True"
    FP4 = "FP4 with swizzle_scales=False"
    SWIZZLED_FP4 = "FP4 with swizzle_scales=True"

    @property
    def is_fp4(self) -> bool:
        """Whether the rows travel with four bits a value."""
        return self in (Cast.NVFP4, Cast.FP4, Cast.SWIZZLED_FP4)

    def __str__(self) -> str:
        return self.value


class Signature(NamedTuple):
    """What must be equal on all ranks of one call. Any difference raises `RankMismatch`.

    Attributes:
        operation: The call's name in errors and counters, such as "dispatch".
        backend: The name of the backend that runs it, and after `CALLED_BY` any layer's call.
        hidden, row_type: H, and the type of the rows.
        num_scales, scale_type: The scales of each token, and their type or None.
        topk: K.
        index_type, weight_type: The types of `topk_idx` and `topk_weights`, or None if absent.
        num_experts: E.
        max_tokens: M, or 0 if the size of the results does not depend on it.
        cast: The cast of a low-latency dispatch.
    """

    operation: str
    backend: str
    hidden: int = 0
    row_type: torch.dtype | None = None
    num_scales: int = 0
    scale_type: torch.dtype | None = None
    topk: int = 0
    index_type: torch.dtype | None = None
    weight_type: torch.dtype | None = None
    num_experts: int = 0
    max_tokens: int = 0
    cast: Cast = Cast.NONE

    @property
    def title(self) -> str:
        """What the user has called: a layer's method, or else the operation."""
        return self.backend.partition(CALLED_BY)[2].partition(" ")[0] or self.operation


class Call(NamedTuple):
    """One collective call: its signature, and the settings that may differ between ranks.

    Attributes:
        signature: What all ranks must agree on.
        timeout: The seconds that any one wait may last.
        syncs: Whether the host waits until the call is validated. If it does on all ranks, a bad
            call raises at once and leaves the backend usable.
        num_sms: The most SMs that the call's kernels may use.
        max_staged_rows: A hint: the most rows in flight between two ranks, or 0 for no bound.
        masks: Whether the call masks a rank that times out, and goes on without it.
        is_counted: Whether the call is added to the `Counters`.
        may_use_all_sms: Whether a small call may ignore `num_sms`.
    """

    signature: Signature
    timeout: float
    syncs: bool = False
    num_sms: int = 1
    max_staged_rows: int = 0
    masks: bool = False
    is_counted: bool = True
    may_use_all_sms: bool = False

    @property
    def kind(self) -> str:
        """The operation, without any `DEFERRED_BIAS`. The `Counters` go by this."""
        return self.signature.operation.removeprefix(DEFERRED_BIAS)

    @property
    def defers_biases(self) -> bool:
        """Whether this is a combine whose sum is left for later."""
        return self.signature.operation.startswith(DEFERRED_BIAS)

    @property
    def is_low_latency(self) -> bool:
        """Whether this is a call of low-latency mode."""
        return self.signature.operation in LOW_LATENCY_OPERATIONS

    @property
    def heeds_masks(self) -> bool:
        """Whether masked ranks take no part in it."""
        return self.masks or self.is_low_latency


class Layout(NamedTuple):
    """Where this rank's tokens go.

    Attributes:
        tokens_per_rank: int32 [R].
        tokens_per_node: int32 [nodes], or None on one node.
        slots_per_expert: int32 [E], the entries of `topk_idx` that name each expert.
        is_token_in_rank: bool [T, R].
    """

    tokens_per_rank: Tensor
    tokens_per_node: Tensor | None
    slots_per_expert: Tensor
    is_token_in_rank: Tensor


class Routing(NamedTuple):
    """What a throughput dispatch is routed by.

    Attributes:
        is_token_in_rank: bool [T, R]. It alone decides where rows go.
        slots_per_expert: int32 [E]. Its sum over the ranks gives the returned counts.
        topk_idx: int64 or int32 [T, K], or None. It is only checked for ids out of range.
        fixed_rows: N, as `num_worst_tokens` gives it, or 0 to fit the results to what arrives.
    """

    is_token_in_rank: Tensor
    slots_per_expert: Tensor
    topk_idx: Tensor | None
    fixed_rows: int


class Payload(NamedTuple):
    """The tensors that travel together. Each has n rows: T before a dispatch, and N after it.

    Attributes:
        rows: [n, H] of any type.
        scales: [n] or [n, S] of any type, or None.
        topk_idx: int64 or int32 [n, K], or None.
        topk_weights: float32 [n, K], or [n] in the expanded layout, or None.
    """

    rows: Tensor
    scales: Tensor | None = None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None

    @staticmethod
    def of(fields: Sequence[Tensor | None]) -> "Payload":
        """Build a payload from up to four fields in their order. The first must not be None."""
        rows, *others = fields
        assert rows is not None
        return Payload(rows, *others)


class Dispatched(NamedTuple):
    """The result of a throughput dispatch.

    Attributes:
        plan: The routes, for later calls.
        slots_per_local_expert: L unaligned counts. Empty unless the call syncs.
        received: N rows of each tensor that was sent.
    """

    plan: Plan
    slots_per_local_expert: list[int]
    received: Payload


class RowStyle(NamedTuple):
    """How an `ElasticBuffer`'s dispatch stores its results.

    Attributes:
        zeroes_gaps: Whether the rows that align the experts of an expanded result must be zero.
        has_column_major_scales: Whether the scales get the strides (1, N rounded up to 4).
    """

    zeroes_gaps: bool = False
    has_column_major_scales: bool = False


class Summary(NamedTuple):
    """The tensors that an `EPHandle` shows. No route depends on them, so callers may edit them.

    Attributes:
        topk_idx: [T, K], a copy of the dispatched ids.
        counts: int32 [L], the slots that name each local expert.
        rank_sums: int32, the running sum of received tokens by the source's index in its node.
        expert_sums: int32 [L]. Compact: the running sum of aligned counts. Expanded: each
            expert's start plus its count.
        metadata: int32 [compact rows, 2 + K]: source rank * M + source token, the source rank,
            and each slot's expanded row or -1.
    """

    topk_idx: Tensor
    counts: Tensor
    rank_sums: Tensor
    expert_sums: Tensor
    metadata: Tensor


class Delivery(NamedTuple):
    """The result of an `ElasticBuffer`'s dispatch.

    Attributes:
        routes: The plan, for later calls.
        slots_per_local_expert: L unaligned counts. Empty unless the call syncs.
        received: N rows of each tensor that was sent, compact or expanded.
        summary: The handle's tensors.
    """

    routes: ElasticPlan
    slots_per_local_expert: list[int]
    received: Payload
    summary: Summary


class ExpertRows(NamedTuple):
    """The result of a low-latency dispatch.

    Attributes:
        rows: [L, R * M, H], with each expert's rows at the front.
        scales: [L, R * M, S] with the last two dimensions transposed in memory, or None.
        counts: int32 [L], the rows of each expert.
        plan: The routes, for a combine.
    """

    rows: Tensor
    scales: Tensor | None
    counts: Tensor
    plan: ExpertPlan


class CallerStats(NamedTuple):
    """A caller's statistics, which a low-latency call adds to: int32 or int64, of any stride.

    Attributes:
        received: [L], the rows that each local expert has received, or None.
        waited: [R], the nanoseconds spent waiting for each rank, or None.
    """

    received: Tensor | None = None
    waited: Tensor | None = None


class RowSignals(NamedTuple):
    """How a GEMM tells an overlapped combine which of its rows are written.

    Attributes:
        words: int32 or uint32 [L * ceil(R * M / block_rows)] or more: one for each block of rows.
        value: What a block's word holds once its rows are written.
        block_rows: The rows of a block.
        num_sms: The most SMs that send beside the GEMM.
    """

    words: Tensor
    value: int
    block_rows: int
    num_sms: int


# A low-latency call's receive hook. It is called once, and finishes the call on the current stream.
Receive = Callable[[], None]
