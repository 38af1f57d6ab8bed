"""What the front ends ask of a backend: a call is prepared once, and then run as one step.

R ranks, T tokens on this rank, N rows received by it, K top-k slots a token, L experts a rank.
Front ends check the arguments, so a backend gets contiguous tensors on one device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from deep_ep_reference import (
    LOW_LATENCY_COMBINE,
    Call,
    CallerStats,
    ElasticForm,
    EPError,
    Layout,
    Receive,
    RowSignals,
    RowStyle,
    Sums,
)
from deep_ep_reference.tensors import Fields

DISPATCH, CACHED_DISPATCH, COMBINE = "dispatch", "cached dispatch", "combine"  # A `Buffer`'s.
COMBINES = (COMBINE, LOW_LATENCY_COMBINE, *(sums.value for sums in Sums))
NO_STATS = CallerStats()


class Form(NamedTuple):
    """The types of a call's tensors, and how its results are laid out. No number of rows."""

    types: Fields = ()  # Of the request's rows, scales, ids and weights.
    elastic: ElasticForm | None = None  # With a host sync, its `max_tokens` is 0.
    style: RowStyle = RowStyle()
    overlaps: bool = False  # Whether the caller's work may run beside the call.


class RoutingMaps(NamedTuple):
    """A routing in which a token has an entry for each of the E experts."""

    routing_map: Tensor | None  # bool [T, E]
    topk_idx: Tensor | None  # [T, K]: the routing, or those ids that the map was made from.
    probs: Tensor | None  # float32 [T, E]
    topk: int


class Demand(NamedTuple):
    """What a layer with spare experts plans by."""

    counts: Tensor  # int32 [R, R * L]: each rank's top-k slots for each expert.
    topk_idx: Tensor  # [T, K]
    num_experts: int  # Those past it only pad the last ranks.
    num_spares: int  # B: the spare slots of a rank.


class Arrival(NamedTuple):
    """Experts' weights or gradients that the last dispatch has brought, in pieces."""

    rows: Tensor
    mapping: Tensor  # int32 [R, B]: the expert in each spare slot, or -1.
    experts_per_rank: int
    adds: bool


class Request(NamedTuple):
    """The part of a dispatch or combine that changes from call to call."""

    rows: Tensor
    scales: Tensor | None = None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None  # In a dispatch of FP4: the global scale, or the tokens'.
    # A `Buffer`'s first dispatch has a `Routing`, and the others go by their ids alone. A call with
    # a handle has `Routes`, or in low-latency mode an `ExpertPlan`.
    routes: Any = None
    biases: Sequence[Tensor] = ()
    stats: CallerStats = NO_STATS
    max_tokens: int = 0  # Of an `ElasticBuffer`'s first dispatch.
    out: Tensor | None = None  # Of a low-latency combine.
    # Whether a low-latency call only sends, and returns a `receive`; or whether a dispatch with a
    # host sync may stop before it has the counts, and return a `finish`.
    defers: bool = False
    signals: RowSignals | None = None  # Of a low-latency combine that overlaps a GEMM.


class Result(NamedTuple):
    rows: Tensor
    scales: Tensor | None = None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None
    routes: Any = None  # Of a first dispatch: `Routes`, or in low-latency mode an `ExpertPlan`.
    # Slots per local expert. A list, empty without a host sync; in low-latency mode, int32 [L].
    counts: Any = None
    receive: Receive | None = None
    borrowed: Sequence[Tensor | None] = ()  # Those of the tensors that lie in the arena.
    # Takes the biases, and gives the results of a deferred call. The four tensors above are then
    # only what it will read. A combine's is local. A dispatch's must come before the next call.
    finish: "Callable[[Sequence[Tensor]], Result] | None" = None


Step = Callable[[Request], Result]  # Collective. It runs on the current stream.


class Backend(Protocol):
    """Methods that take a `Call` are collective, and every wait is bounded."""

    @property
    def name(self) -> str: ...

    def layout(self, topk_idx: Tensor, num_experts: int) -> Layout:
        """Count this rank's tokens per destination. Ids out of range count as empty slots."""

    def slots(self, maps: RoutingMaps) -> tuple[Tensor, Tensor | None]:
        """The ids and float32 weights [T, K] of a routing. It is local, and does not wait.

        With a map they are int64: each token's experts in ascending order, and then -1. The last is
        `TOO_MANY_EXPERTS` if some do not fit, and a given id that is out of range keeps its place,
        so that the dispatch reports it. A slot without an expert weighs 0.
        """

    def lend(self, demand: Demand) -> tuple[Tensor, Tensor]:
        """The mapping of `spec.balancing.lend`, and int64 ids [T, K]. It is local.

        These ids count L + B groups for each rank: its own experts, and right after them its spare
        slots. A given id that is out of range stays so, for the dispatch to report.
        """

    def place(self, arrival: Arrival, target: Tensor, num_sms: int) -> None:
        """Puts what has arrived into the rows of `target` that the mapping names. It is local.

        Weights come once for each expert, in ascending order, and are copied to this rank's slots.
        Gradients come in the order of the mapping, and are added to this rank's experts in it.
        """

    def prepare(self, call: Call, form: Form) -> Step:
        """The dispatch or combine that `call` names. It waits for peers only to share memory."""

    def announce(self, call: Call, refusal: EPError | None) -> None:
        """Take part in a call without moving rows. One rank's `refusal` is raised on all.

        A barrier without a host sync may return before the other ranks have come.
        """

    def abandon(self, error: EPError) -> None:
        """Leave the current call unfinished, and fail with `error`. Does not wait."""
