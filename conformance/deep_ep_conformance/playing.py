"""Runs a whole case, whose steps may be of any mode: on the module under test, or on a judge."""

from collections import ChainMap
from contextlib import nullcontext
from typing import Any

from deep_ep_reference import ReferenceBackend

from .buffers import Buffers
from .cases import Case, Step
from .elastic import driver as elastic_driver
from .elastic import expected as elastic_expected
from .elastic import hybrid
from .elastic import oracle as elastic_oracle
from .elastic.inputs import CaseInputs
from .low_latency import driver as low_latency_driver
from .low_latency import expected as low_latency_expected
from .low_latency import oracle as low_latency_oracle
from .placement import InputGuard, poisoned_allocations
from .pool import Rank
from .results import SUMS, Results
from .throughput import driver, expected, oracle


def play(buffers: Buffers, case: Case, rank: Rank) -> list[Results]:
    """Makes all calls back to back, and reads the results only after the last."""
    place = case, rank.index, rank.device
    buffer = buffers.classic(case) if any(step.mode != "elastic" for step in case.steps) else None
    low_latency = low_latency_driver.Driver(buffer, *place)
    elastic = elastic_driver.Driver(buffers.elastic, low_latency, *place)
    by_mode: dict[str, Any] = {
        "throughput": driver.Driver(buffers.module, buffer, *place),
        "low latency": low_latency,
        "elastic": elastic,
    }
    drivers, guard = [by_mode[step.mode] for step in case.steps], InputGuard(rank.device)
    given = [
        guard.place_on_device(drivers[index].inputs.of(index, rank.index), step.form)
        for index, step in enumerate(case.steps)
    ]
    # DeepEP allocates after it has forked its own stream, so the fill would race with its kernels.
    with nullcontext() if case.is_plain and rank.device.type == "cuda" else poisoned_allocations():
        for index, step_driver in enumerate(drivers):
            low_latency.call_hooks_due(index)
            elastic.wait_for_those_due(index)
            step_driver.call(index, given)
        elastic.wait_for_all()
        low_latency.call_all_hooks()
    guard.check_unchanged()
    buffers.check()
    return _promised(case, [step_driver.read(index) for index, step_driver in enumerate(drivers)])


def solve_by_reference(reference: ReferenceBackend, case: Case, rank: int) -> list[Results]:
    """Collective. This rank's results."""
    judges = expected, low_latency_expected, elastic_expected
    return _in_order(case, rank, *(judge.solve(reference, case, rank) for judge in judges))


def solve_by_oracle(case: Case) -> list[list[Results]]:
    """The results of every rank."""
    judges = oracle, low_latency_oracle, elastic_oracle
    by_rank = zip(*(judge.solve(case) for judge in judges), strict=True)
    return [_in_order(case, rank, *parts) for rank, parts in enumerate(by_rank)]


def _in_order(case: Case, rank: int, *parts: dict[int, Results]) -> list[Results]:
    results = [one for _, one in sorted(ChainMap(*parts).items())]
    if indices := [i for i, step in enumerate(case.steps) if step.front == "HybridEPBuffer"]:
        inputs = CaseInputs(case)
        for index in indices:
            results[index] = hybrid.translated(case, inputs, index, rank, results[index])
    return _promised(case, results)


def _promised(case: Case, results: list[Results]) -> list[Results]:
    if not case.is_plain:
        return results
    return [_as_deepep_promises(*pair) for pair in zip(case.steps, results, strict=True)]


def _as_deepep_promises(step: Step, results: Results) -> Results:
    """Without what DeepEP leaves open."""
    results = dict(results)
    for name in SUMS:  # Not all of its sums start from +0, so some end in -0.
        if (sums := results.get(name)) is not None:
            results[name] = sums.masked_fill(sums == 0, 0)
    # In unused rows, V1 writes the ids but not the weights, and V2 writes neither.
    unwritten = "recv_topk_idx" if step.mode == "elastic" else "recv_topk_weights"
    if results.get(unwritten) is not None:
        results[unwritten] = results[unwritten][: len(results["recv_x"])]
    if (slots := results.get("recv_src_metadata[:, 2:]")) is not None:
        # In the expanded layout, it lists the tokens in the order of their arrival.
        tokens, order = results["recv_src_metadata[:, 0]"].sort()
        results |= {"recv_src_metadata[:, 0]": tokens, "recv_src_metadata[:, 2:]": slots[order]}
    return results
