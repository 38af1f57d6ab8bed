"""The cells of the matrix, and how a drawn case is narrowed to one of them."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from ..cases import FP4_CASTS, LOW_LATENCY_DISPATCH, Case, Step
from ..strategies import Mode, with_cast
from .shapes import Shape

# A promise is a class of guarantees. DeepEP makes the first too, and only this library the rest.
DEEPEP, ROW_ORDER, ANY_SHAPE, ERRORS = PROMISES = ("deepep", "row order", "any shape", "errors")
OWN_SHAPE = "your shape"  # The calls of the first promise, at sizes that the user has named.
ONE_NODE, SEVERAL_NODES = TOPOLOGIES = ("one node", "several nodes")
MODES: tuple[Mode, ...] = ("throughput", "low latency", "elastic", "ep", "hybrid", "mixed")
# The kinds of the cells whose cases are written out, and so are the same for every seed.
DIRECTED, LARGE = "directed", "large"

DEEPEP_HIDDEN, DEEPEP_EXPERTS_PER_RANK = 2048, 4


class Profile(NamedTuple):
    num_ranks: int
    cases_per_cell: int
    max_tokens: int  # A multiple of 4, as DeepEP's low-latency mode wants.
    max_elements: int
    shrink_seconds: float
    shapes: tuple[Shape, ...] = ()  # Of the large cases.
    low_latency_shapes: tuple[Shape, ...] = ()


# Many rows and wide rows are cheap apart. Only `full` has both at once. Odd sizes are written as
# sums in this folder: Hypothesis draws from the source's literals, so a new one changes the cases.
_LONG_AND_WIDE = Shape(1024 + 76, 2048, 8, 32), Shape(48, 7168, 8, 256)
_PREFILL = Shape(4096, 7168, 8, 256)
_DECODE = Shape(32, 7168, 8, 32), Shape(128, 7168, 8, 64)
PROFILES = {
    "quick": Profile(4, 8, 12, 1 << 12, 15, _LONG_AND_WIDE, _DECODE[:1]),
    "full": Profile(8, 64, 128, 1 << 17, 120, (*_LONG_AND_WIDE, _PREFILL), _DECODE),
}


class Cell(NamedTuple):
    promise: str
    mode: Mode
    kind: str  # The rows of generated cases: "BF16", "FP8", "FP4" or "any". Or DIRECTED or LARGE.
    topk: tuple[int, int] | None  # The least and the most of generated cases.
    topology: str
    shape: Shape | None = None  # The user's, in place of the profile's.

    @property
    def labels(self) -> tuple[str, ...]:
        if self.topk is None:
            return self.promise, self.mode, str(self.shape or self.kind), self.topology
        least, most = self.topk
        topk = f"top-{least}" if least == most else f"top-{least}..{most}"
        return self.promise, self.mode, self.kind, topk, self.topology

    @property
    def is_generated(self) -> bool:
        return self.topk is not None

    @property
    def is_plain(self) -> bool:
        """It keeps to the shapes, types and calls that DeepEP accepts."""
        return self.promise != ANY_SHAPE

    def narrow(self, case: Case, profile: Profile) -> Case:
        assert self.topk is not None
        steps: list[Step] = []
        least, most = self.topk
        for step in case.steps:
            step = replace(step, topk=least + (step.topk - 1) % (most - least + 1))
            if self.is_plain:
                step = _plain(step, steps, case, profile)
                step = replace(step, cast="none") if self.kind == "BF16" else _in_fp8(step)
            elif self.kind == "FP4":
                step = _in_fp4(step, steps)
            steps.append(step)
        return replace(
            case, steps=steps, is_plain=self.is_plain, ignores_row_order=self.promise == DEEPEP
        )


def all_cells(shape: Shape | None = None) -> list[Cell]:
    kinds, few, many, product = ("BF16", "FP8"), (2, 8), (9, 64), itertools.product
    rows: list[tuple[Any, ...]] = [
        *product([DEEPEP], MODES[:3], kinds, [(1, 1), few], TOPOLOGIES),
        *product([DEEPEP], ["ep"], kinds, [few], TOPOLOGIES),
        *product([ROW_ORDER], ["low latency"], kinds, [few], TOPOLOGIES),
        *product([ANY_SHAPE], MODES, ["any"], [(1, 8), many], TOPOLOGIES),
        *product([ANY_SHAPE], ["low latency"], ["FP4"], [(1, 8)], TOPOLOGIES),
        *product([ERRORS], MODES[:-1], ["BF16"], [(2, 2)], TOPOLOGIES),
        *product([DEEPEP], MODES[:4], [DIRECTED], [None], TOPOLOGIES),
        *product([ANY_SHAPE], MODES, [DIRECTED], [None], TOPOLOGIES),
        *product([DEEPEP], MODES[:4], [LARGE], [None], TOPOLOGIES),
        *product([ANY_SHAPE], ["hybrid"], [LARGE], [None], TOPOLOGIES),
    ]
    if shape is not None:
        rows += product([OWN_SHAPE], MODES[:-1], [LARGE], [None], TOPOLOGIES, [shape])
    return [Cell(*row) for row in rows]


def _plain(step: Step, earlier: list[Step], case: Case, profile: Profile) -> Step:
    makes_handle = bool(step.num_tokens)
    is_overlapped = step.previous_event and step.async_finish
    if step.mode == "elastic":
        step = _plain_elastic(step, step if makes_handle else earlier[step.source])
    return replace(
        step,
        hidden=DEEPEP_HIDDEN,
        row_type="bfloat16",
        scale_type=None,
        num_scales=0,
        topk=step.topk if makes_handle else earlier[step.source].topk,
        has_weights=makes_handle or (step.has_weights and "combine" in step.operation),
        num_tokens=[max(count, 1) for count in step.num_tokens],
        experts_per_rank=DEEPEP_EXPERTS_PER_RANK,
        index_type="int64",
        has_ids=True,
        has_distinct_ids=True,
        drops_tokens=False,
        spare_rows=step.spare_rows if len(case.nodes) == 1 else None,
        places=["ordinary"] * len(step.places),
        max_tokens=profile.max_tokens if step.max_tokens else 0,
        token_limits=[profile.max_tokens] * len(step.token_limits),
        clears_slots=False,
        max_rows=None,
        form="contiguous",
        num_sms=None,
        allocate_on_comm_stream=step.allocate_on_comm_stream and is_overlapped,
        hook_delays=step.hook_delays and [0] * case.num_ranks,
        wait_delays=step.wait_delays and step.wait_delays[:1] * case.num_ranks,
        out_form=step.out_form and "contiguous",
        signal_rows=None,
    )


def _plain_elastic(step: Step, source: Step) -> Step:
    """Leaves out the three combinations that DeepEP V2 refuses."""
    allocates = step.allocate_on_comm_stream and step.async_finish
    return replace(
        step,
        previous_event=step.previous_event and allocates,
        has_weights=step.has_weights and (source.rounds_partial_sums or not source.expands),
        graph=None if source.expands else step.graph,  # Its sort of such rows waits for the GPU.
    )


def _in_fp4(step: Step, earlier: list[Step]) -> Step:
    if step.operation != LOW_LATENCY_DISPATCH:
        return replace(step, hidden=earlier[step.source].hidden)
    if step.cast in FP4_CASTS:
        return step
    return with_cast(replace(step, cast="swizzled fp4" if step.cast == "ue8m0" else "nvfp4"))


def _in_fp8(step: Step) -> Step:
    if step.operation == LOW_LATENCY_DISPATCH:
        return replace(step, cast="fp8" if step.cast in ("none", *FP4_CASTS) else step.cast)
    if "combine" in step.operation:
        return step
    return replace(
        step, row_type="float8_e4m3fn", scale_type="float32", num_scales=step.hidden // 128
    )
