"""A test case: a sequence of calls, small enough to print. Its tensors follow from its seed."""

import json
from dataclasses import asdict, dataclass, field

ROUTINGS = ("uniform", "group-limited", "one expert", "empty slots", "repeated experts")
FORMS = ("contiguous", "strided", "column-major", "misaligned", "broadcast")
PLACES = ("ordinary", "buffer.memory()", "received")
ROUTES_BY = ("a map", "ids and probs", "ids and weights")
CAST_ALREADY = ("fp4", "swizzled fp4")  # Such rows go by low_latency_dispatch_fp4.
FP4_CASTS = ("nvfp4", *CAST_ALREADY)
CASTS = ("none", "fp8", "power of two", "ue8m0", *FP4_CASTS)

LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE = "low_latency_dispatch", "low_latency_combine"
ELASTIC_DISPATCH, ELASTIC_COMBINE = "elastic dispatch", "elastic combine"
CACHED_ELASTIC_DISPATCH = "cached elastic dispatch"
# The classes that make those three calls, by the name of their mode.
FRONTS = {"elastic": "ElasticBuffer", "ep": "EPBuffer", "hybrid": "HybridEPBuffer"}


@dataclass(frozen=True)
class Step:
    """One call on all ranks. Lists have one entry a rank, and types are torch's names."""

    operation: str  # "dispatch", "cached dispatch", "combine", or one of those above
    hidden: int
    row_type: str
    scale_type: str | None = None
    num_scales: int = 0
    topk: int = 1
    has_weights: bool = False

    # For a dispatch that makes a handle.
    num_tokens: list[int] = field(default_factory=list)
    experts_per_rank: int = 1
    routing: str = "uniform"
    index_type: str = "int64"
    has_ids: bool = True
    has_distinct_ids: bool = False  # Slots that would repeat an expert are empty.
    drops_tokens: bool = False  # The caller clears some entries of is_token_in_rank.
    expert_alignment: int = 1
    spare_rows: int | None = None  # num_worst_tokens is the most that any rank gets, plus this.

    # For a call that takes a handle.
    source: int = 0  # The step whose handle is used.
    num_biases: int = 0
    places: list[str] = field(default_factory=list)  # Where combine's input lies.

    # Low-latency mode.
    max_tokens: int = 0
    cast: str = "none"
    has_statistics: bool = False
    clears_slots: bool = False  # The caller has set some slots to -1 since the dispatch.

    # ElasticBuffer, EPBuffer and HybridEPBuffer.
    front: str = "ElasticBuffer"
    routes_by: str = "ids and weights"  # Only a HybridEPBuffer has a choice.
    token_limits: list[int] = field(default_factory=list)  # num_max_tokens_per_rank
    syncs: bool = True  # do_cpu_sync
    expands: bool = False  # do_expand
    max_rows: int | None = None  # The row budget. DeepEP has none.
    zeroes_gaps: bool = False  # do_zero_padding
    has_column_major_scales: bool = False
    # These are options of the buffer, so they hold for all calls with this step's handle.
    is_hybrid: bool = True  # allow_hybrid_mode
    rounds_partial_sums: bool = True  # allow_multiple_reduction

    # How the call is made, which must not change its results.
    form: str = "contiguous"  # The memory layout of the inputs.
    num_sms: list[int] | None = None
    chunk_rows: int = 256
    previous_event: bool = False
    async_finish: bool = False
    allocate_on_comm_stream: bool = False
    # How many steps pass before each rank calls the hook, unless the hook is needed sooner.
    hook_delays: list[int] | None = None
    wait_delays: list[int] | None = None  # The same for the wait of a call with defer_epilogue.
    hook_on_other_stream: bool = False
    zero_copy: bool = False
    signal_rows: int | None = None  # An overlapped combine's block_m, or 0 for src_signals.
    out_form: str | None = None
    # This dispatch and the combine after it are a replay of the graph captured at that step.
    graph: int | None = None

    @property
    def mode(self) -> str:
        if self.operation in (LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE):
            return "low latency"
        return "elastic" if "elastic" in self.operation else "throughput"


@dataclass(frozen=True)
class Case:
    """A sequence of calls that all ranks make on one group.

    Attributes:
        node_of_rank: For each rank, a number that names its node.
        seed: Determines all tensors of the steps.
        steps: The calls, in order.
        is_plain: Whether the case keeps to what DeepEP accepts, and builds buffers as DeepEP asks.
        ignores_row_order: Whether an expert's low-latency rows may arrive in any order.
    """

    node_of_rank: list[int]
    seed: int
    steps: list[Step]
    is_plain: bool = False
    ignores_row_order: bool = False

    @property
    def num_ranks(self) -> int:
        """The size of the group."""
        return len(self.node_of_rank)

    @property
    def nodes(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each node, ordered by their lowest rank."""
        return tuple(
            tuple(rank for rank, own in enumerate(self.node_of_rank) if own == node)
            for node in dict.fromkeys(self.node_of_rank)
        )

    def steps_of(self, mode: str) -> list[tuple[int, Step]]:
        """The steps of "throughput", "low latency" or "elastic" mode, each after its index."""
        return [(index, step) for index, step in enumerate(self.steps) if step.mode == mode]

    def to_json(self) -> str:
        """The case as one line of JSON, without the fields of steps that have their defaults."""
        defaults = asdict(Step("", -1, ""))
        steps = [
            {name: value for name, value in asdict(step).items() if value != defaults[name]}
            for step in self.steps
        ]
        return json.dumps({**asdict(self), "steps": steps})

    @staticmethod
    def from_json(text: str) -> "Case":
        """The case for which `to_json` gave `text`.

        Raises `ValueError` if the text is not JSON, and `KeyError` or `TypeError` if it is no case.
        """
        fields = json.loads(text)
        return Case(**{**fields, "steps": [Step(**step) for step in fields["steps"]]})
