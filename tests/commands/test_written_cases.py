"""The suite's directed and large cases: what they cover, and which planted faults they catch."""

from dataclasses import asdict, replace

import pytest
import torch

import mutants
from deep_ep_conformance import Mismatch, RankPool, Target, check_case
from deep_ep_conformance.cases import CASTS, FORMS, PLACES, ROUTES_BY, ROUTINGS, Step
from deep_ep_conformance.low_latency.inputs import CaseInputs
from deep_ep_conformance.suite.cells import (
    ANY_SHAPE,
    DEEPEP,
    DIRECTED,
    LARGE,
    ONE_NODE,
    PROFILES,
    SEVERAL_NODES,
    all_cells,
)
from deep_ep_conformance.suite.running import Options, run_cells, written_cases
from deep_ep_conformance.suite.shapes import Shape
from mutants import changes, edits, ignores

pytestmark = pytest.mark.busy

QUICK, TARGET = PROFILES["quick"], Target("mutants", judge="oracle")
NODES = {ONE_NODE: [0, 0, 0, 0], SEVERAL_NODES: [0, 0, 1, 1]}
STATISTICS = "cumulative_local_expert_recv_stats"

# By the cells and the method: the fault, words of the case's name, and the result that shows it.
FAULTS = {
    (DEEPEP, "throughput", "Buffer.dispatch"): [
        ((ignores, "expert_alignment", 1), "aligned counts", "num_recv_tokens_per_expert_list"),
        ((edits, mutants.zero_ids_of_padding), "num_worst_tokens", "recv_topk_idx"),
        ((edits, mutants.unmask_weights), "empty slots", "recv_topk_weights"),
    ],
    (DEEPEP, "throughput", "Buffer.combine"): [
        ((changes, "bias", mutants.first_bias), "biases", "combined_x"),
        ((changes, "x", mutants.flushed), "order of sums", "combined_x"),
        ((changes, "topk_weights", mutants.through_bf16), "order of sums", "combined_topk_weights"),
    ],
    (ANY_SHAPE, "throughput", "Buffer.dispatch"): [
        ((changes, "x", mutants.scales_read_as_dense), "strides", "recv_scales"),
        ((edits, mutants.dirty_weights_of_padding), "num_worst_tokens", "recv_topk_weights"),
        ((mutants.keeps_is_token_in_rank,), "is_token_in_rank", "recv_x"),
    ],
    (ANY_SHAPE, "throughput", "Buffer.combine"): [
        ((changes, "x", mutants.through_bf16), "FP32", "combined_x"),
    ],
    (DEEPEP, "low latency", "Buffer.low_latency_dispatch"): [
        ((mutants.row_major_scales,), "FP8", "shape of the scales"),
        ((ignores, "round_scale", False), "round_scale", "recv_x"),
        ((ignores, "use_ue8m0", False), "use_ue8m0", "shape of the scales"),
        ((ignores, STATISTICS, None), "statistics", "statistics"),
        ((edits, mutants.shift_source_tokens), "one expert", "handle"),
    ],
    (DEEPEP, "low latency", "Buffer.low_latency_combine"): [
        ((ignores, "zero_copy", False), "zero_copy", "combined_x"),
        ((changes, "topk_weights", mutants.through_bf16), "weighted sums", "combined_x"),
    ],
    (ANY_SHAPE, "low latency", "Buffer.low_latency_combine"): [
        ((changes, "topk_idx", mutants.without_repeats), "repeated experts", "combined_x"),
    ],
    (ANY_SHAPE, "low latency", "Buffer.low_latency_dispatch_fp4"): [
        ((ignores, "swizzle_scales", False), "FP4", "shape of the scales"),
        ((ignores, "per_token_scale", None), "FP4", "per_token_scale"),
    ],
    (DEEPEP, "elastic", "ElasticBuffer.__init__"): [
        ((ignores, "allow_multiple_reduction", True), "allow_multiple_reduction", "combined_x"),
        ((ignores, "allow_multiple_reduction", False), "expanded rows", "combined_x"),
        ((ignores, "allow_hybrid_mode", True), "allow_hybrid_mode", "psum_num_recv_tokens_per_sc"),
    ],
    (DEEPEP, "elastic", "ElasticBuffer.dispatch"): [
        ((ignores, "use_tma_aligned_col_major_sf", False), "column-major", "the scales' strides"),
        ((ignores, STATISTICS, None), "statistics", "statistics"),
        ((ignores, "expert_alignment", 1), "compact rows", "psum_num_recv_tokens_per_expert"),
        ((edits, mutants.fill_gaps), "zeroed gaps", "recv_x"),
    ],
    (DEEPEP, "elastic", "ElasticBuffer.combine"): [
        ((changes, "bias", mutants.first_bias), "biases", "combined_x"),
        ((ignores, "topk_weights", None), "expanded rows", "combined_topk_weights"),
    ],
    (ANY_SHAPE, "elastic", "ElasticBuffer.dispatch"): [
        ((edits, mutants.hide_overflow), "row budget", "overflowed"),
        ((edits, mutants.zero_ids_of_padding), "no host sync", "recv_topk_idx"),
    ],
    (DEEPEP, "ep", "EPBuffer.__init__"): [
        ((ignores, "allow_multiple_reduction", True), "allow_multiple_reduction", "combined_x"),
    ],
    (DEEPEP, "ep", "EPBuffer.combine"): [
        ((changes, "bias", mutants.early_bias), "defer_epilogue", "combined_x"),
    ],
    (ANY_SHAPE, "hybrid", "HybridEPBuffer.dispatch_with_permute"): [
        ((changes, "probs", mutants.through_bf16), "a map", "recv_topk_weights"),
    ],
    (ANY_SHAPE, "hybrid", "HybridEPBuffer.combine_with_unpermute"): [
        ((changes, "hidden", mutants.flushed), "ids and probs", "combined_x"),
    ],
}


@pytest.fixture(scope="module")
def ranks():
    with RankPool(QUICK.num_ranks, environment={"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


def cells_with(*labels):
    return [cell for cell in all_cells() if set(labels) <= set(cell.labels)]


def directed_cases(*labels):
    """Those that `quick` runs. No seed goes into them."""
    for cell in cells_with(DIRECTED, *labels):
        yield from written_cases(cell, QUICK, NODES[cell.topology]).items()


def name_of(fault):
    return " ".join(str(getattr(part, "__name__", part)) for part in fault)


@pytest.mark.parametrize(
    ("promise", "mode", "method", "fault", "words", "result"),
    [
        pytest.param(*where, *one, id=f"{where[2]} {name_of(one[0])}")
        for where, faults in FAULTS.items()
        for one in faults
    ],
)
def test_a_directed_case_catches_a_fault(ranks, promise, mode, method, fault, words, result):
    topology = SEVERAL_NODES if "hybrid_mode" in words else ONE_NODE
    (case,) = [case for name, case in directed_cases(promise, mode, topology) if words in name]
    target = TARGET
    if method.endswith("__init__"):  # Another target gets buffers of its own.
        target = replace(TARGET, variables={"FAULT": [name_of(fault)]})
    ranks.run(mutants.plant, method, *fault, group_key="planting")
    with pytest.raises(Mismatch, match=rf"step \d+: {result}"):
        check_case(ranks, target, case)


@pytest.mark.parametrize(
    ("mode", "method", "edit", "said"),
    [
        ("throughput", "Buffer.dispatch", mutants.zero_late_rows, "(rows 1024.."),
        ("throughput", "Buffer.combine", mutants.zero_late_rows, "(rows 1024..1099,"),
        ("throughput", "Buffer.dispatch", mutants.zero_late_columns, "columns 4096..7167"),
        ("elastic", "ElasticBuffer.dispatch", mutants.zero_late_rows, "(rows 1024.."),
        ("elastic", "ElasticBuffer.dispatch", mutants.zero_late_columns, "columns 4096..7167"),
        ("low latency", "Buffer.low_latency_dispatch", mutants.zero_late_rows, "(rows 1024.."),
        ("low latency", "Buffer.low_latency_dispatch", mutants.zero_late_columns, "4096..7167"),
    ],
)
def test_quick_catches_a_fault_of_large_sizes(ranks, mode, method, edit, said):
    ranks.run(mutants.plant, method, edits, edit, group_key="planting")
    options = Options("mutants", QUICK, [DEEPEP])
    (outcome,) = run_cells(ranks, options, cells_with(mode, LARGE, ONE_NODE))
    assert said in outcome.failures[0].text


def negative_zeros(*sums):
    for one in sums[:2]:
        if one is not None:
            one.masked_fill_(one == 0, -0.0)


def dispatches_as_deepep_v2(call, arguments):
    assert arguments.get("num_experts")
    assert arguments.get("allocate_on_comm_stream") or not arguments.get("previous_event")
    return edits(call, arguments, mutants.zero_ids_of_padding)


def combines_as_deepep_v2(call, arguments):
    is_unreduced = arguments["handle"].do_expand and not arguments["self"].allow_multiple_reduction
    assert not is_unreduced or arguments.get("topk_weights") is None
    return edits(call, arguments, negative_zeros)


@pytest.mark.parametrize(
    ("mode", "method", "trait"),
    [
        ("throughput", "Buffer.dispatch", (mutants.keeps_is_token_in_rank,)),
        ("throughput", "Buffer.dispatch", (edits, mutants.dirty_weights_of_padding)),
        ("elastic", "ElasticBuffer.dispatch", (mutants.is_as_strict_as_deepep,)),
        ("elastic", "ElasticBuffer.dispatch", (dispatches_as_deepep_v2,)),
        ("elastic", "ElasticBuffer.combine", (combines_as_deepep_v2,)),
    ],
    ids=["is_token_in_rank", "weights of padding", "do_expand", "V2's dispatch", "V2's combine"],
)
def test_what_deepep_does_keeps_its_promise(ranks, mode, method, trait):
    ranks.run(mutants.plant, method, *trait, group_key="planting")
    *_, generated, directed, _ = cells_with(DEEPEP, mode, ONE_NODE)
    options = Options("mutants", QUICK, [DEEPEP])
    for outcome in run_cells(ranks, options, [generated, directed]):
        assert outcome.passed and not outcome.failures, outcome.failures


def test_in_deepeps_promise_a_fused_multiply_add_changes_no_sum():
    named = dict(directed_cases(DEEPEP, "low latency", ONE_NODE))
    given = CaseInputs(named["statistics, and the order of weighted sums"]).of(1, 0)
    values = torch.arange(1 << 15, dtype=torch.int16).view(torch.bfloat16)
    values, weights = values[values.isfinite(), None], given.weights[given.topk_idx >= 0]
    assert torch.equal((values.float() * weights).double(), values.double() * weights.double())


def test_without_a_fault_the_directed_cases_pass(ranks):
    ranks.run(mutants.plant, group_key="planting")
    for name, case in directed_cases(SEVERAL_NODES):
        assert check_case(ranks, TARGET, case) == {"reference"}, name


def test_a_users_odd_shape_passes_in_every_mode(ranks):
    ranks.run(mutants.plant, group_key="planting")
    cells = [cell for cell in all_cells(Shape(5, 200, 3, 12)) if cell.shape]
    outcomes = list(run_cells(ranks, Options("mutants", QUICK, [DEEPEP]), cells))
    assert len(outcomes) == 10 and all(one.passed and not one.failures for one in outcomes)


def test_directed_cases_use_every_option_of_a_step():
    steps = [asdict(step) for _, case in directed_cases() for step in case.steps]
    for name, default in asdict(Step("", 0, "")).items():
        assert any(step[name] != default for step in steps), name
    choices = {"routing": ROUTINGS, "form": FORMS, "cast": CASTS, "routes_by": ROUTES_BY}
    for name, values in choices.items():
        assert {step[name] for step in steps} == set(values)
    assert {place for step in steps for place in step["places"]} == set(PLACES)
