"""The backend interface. Throughput mode is made of three steps: plan, scatter and gather.

R ranks, T tokens on this rank, N rows received by it, K slots a token, E experts.
In low-latency mode, L experts a rank and at most M tokens.
Front ends check the arguments: a backend gets contiguous, detached tensors on one device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .errors import EPError
from .expert_plan import ExpertPlan

LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE = "low_latency_dispatch", "low_latency_combine"
LOW_LATENCY_BARRIER = "clean_low_latency_buffer"
_LOW_LATENCY = (LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE, LOW_LATENCY_BARRIER)


@dataclass(frozen=True)
class Topology:
    """This rank's place in its group. Nodes are ordered by their lowest rank."""

    rank: int
    nodes: tuple[tuple[int, ...], ...]

    @cached_property
    def num_ranks(self) -> int:
        return sum(map(len, self.nodes))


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


@dataclass(frozen=True, eq=False)
class Plan:
    """The routes of one dispatch as plain tensors, so that either backend can follow them."""

    topology: Topology
    num_rows: int  # Rows of the result, padding included.
    send_index: Tensor  # int32 [T, R]: the token's place among those sent to that rank, or -1.
    rank_prefix: Tensor  # int32 [R, R]: [i, j] counts the rows that ranks 0..i send to rank j.
    stamp: Tensor  # int64 [1]: equal on all ranks, different for each dispatch, 0 if it failed.

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.send_index, self.rank_prefix, self.stamp

    def to(self, device: torch.device) -> "Plan":
        if self.stamp.device == device:
            return self
        send_index, rank_prefix, stamp = (tensor.to(device) for tensor in self.tensors)
        return replace(self, send_index=send_index, rank_prefix=rank_prefix, stamp=stamp)


class Dispatched(NamedTuple):
    plan: Plan
    slots_per_local_expert: list[int]  # Empty unless the call syncs.
    received: Payload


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
        """Take part in a call without moving data. Raises on all ranks if any of them refuses."""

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
