"""The backend interface. Throughput mode is made of three steps: plan, scatter and gather.

R ranks, T tokens on this rank, N rows received by it, K slots a token, E experts.
In low-latency mode, L experts a rank and at most M tokens.
Front ends check the arguments: a backend gets contiguous, detached tensors on one device.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .errors import EPError
from .expert_plan import ExpertPlan
from .plan import Plan, SlotForm, SlotPlan

LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE = "low_latency_dispatch", "low_latency_combine"
LOW_LATENCY_BARRIER = "clean_low_latency_buffer"
_LOW_LATENCY = (LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE, LOW_LATENCY_BARRIER)
COMPACT_DISPATCH, EXPANDED_DISPATCH = "elastic dispatch", "expanded dispatch"
CACHED_ELASTIC_DISPATCH, BARRIER = "cached elastic dispatch", "barrier"


class Sums(str, Enum):
    """Where an `ElasticBuffer`'s combine rounds before the end. The values name the operation."""

    BY_NODE = "elastic combine"  # On each rank if expanded, and then in each node of several.
    BY_RANK = "elastic combine without node sums"
    UNROUNDED = "elastic combine without partial sums"


class Cast(str, Enum):
    """What a low-latency dispatch makes of its rows, named by the arguments that ask for it."""

    NONE = "use_fp8=False"
    FP8 = "use_fp8=True"
    POWER_OF_TWO = "round_scale=True"
    UE8M0 = "use_ue8m0=True"

    def __str__(self) -> str:
        return self.value


class Signature(NamedTuple):
    """What all ranks of one call must agree on. An absent tensor has the type None."""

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


class Call(NamedTuple):
    """One collective call: its signature, and the settings that may differ between ranks."""

    signature: Signature
    timeout: float
    syncs: bool = False  # The host waits for the verdict, so a bad call need not fail the buffer.
    num_sms: int = 1
    max_staged_rows: int = 0  # A hint: the most rows in flight between two ranks; 0 is no bound.
    masks: bool = False  # A low-latency call masks a rank that stays silent, and goes on.
    is_counted: bool = True  # In the ledger.
    may_use_all_sms: bool = False  # If it is small, whatever `num_sms` says.

    @property
    def is_low_latency(self) -> bool:
        return self.signature.operation in _LOW_LATENCY


class Layout(NamedTuple):
    tokens_per_rank: Tensor  # int32 [R]
    tokens_per_node: Tensor | None  # int32 [nodes]; None on one node
    slots_per_expert: Tensor  # int32 [E]
    is_token_in_rank: Tensor  # bool [T, R]


class Routing(NamedTuple):
    is_token_in_rank: Tensor  # bool [T, R]; this alone decides where rows go
    slots_per_expert: Tensor  # int32 [E]
    topk_idx: Tensor | None  # [T, K]; only checked
    fixed_rows: int  # The size of the result, or 0 to size it to what arrives.


class Payload(NamedTuple):
    """What travels with each token. All tensors have one row per token."""

    rows: Tensor
    scales: Tensor | None = None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None

    @staticmethod
    def of(fields: Sequence[Tensor | None]) -> "Payload":
        rows, *others = fields
        assert rows is not None
        return Payload(rows, *others)


class Dispatched(NamedTuple):
    plan: Plan
    slots_per_local_expert: list[int]  # Empty unless the call syncs.
    received: Payload


class RowStyle(NamedTuple):
    zeroes_gaps: bool = False  # Those that align the experts of an expanded result.
    has_column_major_scales: bool = False


class Summary(NamedTuple):
    """What an `EPHandle` shows. No route depends on these tensors."""

    topk_idx: Tensor  # A copy.
    counts: Tensor  # int32 [L]
    rank_sums: Tensor  # int32: the running sum of tokens, by the source's index in its node.
    expert_sums: Tensor  # int32 [L]: that of aligned counts, or if expanded each expert's end.
    metadata: Tensor  # int32 [N, 2 + K]: source * M + token, the source, and each slot's row.


class Delivery(NamedTuple):
    routes: SlotPlan
    slots_per_local_expert: list[int]  # Empty unless the call syncs.
    received: Payload
    summary: Summary


class ExpertRows(NamedTuple):
    rows: Tensor  # [L, R * M, H]; each expert's rows are at the front.
    scales: Tensor | None  # [L, R * M, words], with the last two dimensions transposed in memory.
    counts: Tensor  # int32 [L]
    plan: ExpertPlan


class Tallies(NamedTuple):
    """A caller's statistics, which a call adds to: int32 or int64 vectors of any stride."""

    received: Tensor | None = None  # [L] rows.
    waited: Tensor | None = None  # [R] nanoseconds.


Receive = Callable[[], None]  # Ends a deferred call, on the current stream. Called once.


class Backend(Protocol):
    """Methods that take a `Call` are collective, and every wait is bounded."""

    @property
    def name(self) -> str: ...

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        """Count this rank's tokens per destination. Ids out of range count as empty slots."""

    def dispatch(self, call: Call, routing: Routing, payload: Payload) -> Dispatched:
        """Plan every token's row, then scatter. One method, since the GPU idles between the two."""

    def scatter(self, call: Call, plan: Plan, payload: Payload) -> Payload:
        """Send each token once to each of its ranks: [T, ...] becomes [N, ...]."""

    def gather(self, call: Call, plan: Plan, payload: Payload, biases: Sequence[Tensor]) -> Payload:
        """Bring rows and weights back and sum them: [N, ...] becomes [T, ...]."""

    def dispatch_slots(
        self, call: Call, form: SlotForm, payload: Payload, style: RowStyle, tally: Tensor | None
    ) -> Delivery:
        """Route by the payload's ids, and add the experts' counts to `tally`."""

    def scatter_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, style: RowStyle
    ) -> Payload:
        """As that, along known routes."""

    def gather_slots(
        self, call: Call, routes: SlotPlan, payload: Payload, biases: Sequence[Tensor]
    ) -> Payload:
        """Sum in the order of slots. The operation is one of `Sums`."""

    def dispatch_to_experts(
        self, call: Call, x: Tensor, topk_idx: Tensor, tallies: Tallies, defers: bool
    ) -> tuple[ExpertRows, Receive | None]:
        """Cast each token, and give it to each of its experts. Runs on the current stream."""

    def combine_from_experts(
        self,
        call: Call,
        plan: ExpertPlan,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        out: Tensor,
        tallies: Tallies,
        defers: bool,
    ) -> Receive | None:
        """Fill `out` with the weighted sums of each token's rows. Runs on the current stream."""

    def announce(self, call: Call, refusal: EPError | None) -> None:
        """Take part in a call without moving data. Raises on all ranks if any of them refuses.

        A `BARRIER` that does not sync may return before the others have come.
        """

    def abandon(self, error: EPError) -> None:
        """Leave the current call unfinished, and fail with `error`. Does not wait."""


class Transport(Backend, Protocol):
    """A backend with a state of its own, rather than one that runs others. No method waits."""

    def set_masked(self, rank: int, is_masked: bool) -> None:
        """Leave a rank out of low-latency calls, or take it back."""

    def query_masked(self, status: Tensor) -> None:
        """Fill int32 [R] with 1 for each masked rank, and 0 for the others."""

    def restart(self) -> None:
        """Forget the masks and any failure. The ranks that do so fall into step again."""

    def failure(self) -> EPError | None:
        """The error that keeps this backend from running, if one is known."""
