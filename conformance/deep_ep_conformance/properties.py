"""The property: on every case, a module returns exactly what its judge does."""

import shlex
from collections import Counter
from collections.abc import Sequence

import hypothesis
import torch
from hypothesis import HealthCheck, Phase

from deep_ep_reference import ReferenceBackend, RollCall, Topology

from . import playing
from .buffers import Buffers, Target
from .cases import Case
from .pool import Rank, RankPool
from .results import Results, first_difference
from .strategies import Mode, cases

_JUDGE_TIMEOUT = 60


class Mismatch(AssertionError):
    """The module and its judge differ."""


def check_case(pool: RankPool, target: Target, case: Case) -> None:
    key = (target.to_json(), tuple(case.node_of_rank))
    if target.judge == "oracle":
        got = pool.run(_play, target, case, num_ranks=case.num_ranks, group_key=key)
        differences = list(map(first_difference, got, playing.solve_by_oracle(case)))
    else:
        differences = pool.run(_compare, target, case, num_ranks=case.num_ranks, group_key=key)
    for rank, difference in enumerate(differences):
        if difference is not None:
            raise Mismatch(f"On rank {rank}, {difference}, says the {target.judge}.")


def check_random_cases(
    pool: RankPool,
    target: Target,
    count: int,
    seed: int = 0,
    max_tokens: int = 300,
    max_elements: int = 1 << 17,
    several_nodes: bool = False,
    shrinks: bool = True,
    mode: Mode = "throughput",
    topologies: Sequence[list[int]] = (),
) -> Counter[int]:
    """Returns how many cases ran, by number of ranks. A failure says how to replay it.

    Each of `topologies`, if there are any, gives the node of each rank.
    """
    ran: Counter[int] = Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
    )
    @hypothesis.given(cases(pool.size, max_tokens, max_elements, several_nodes, mode, topologies))
    def agrees(case: Case) -> None:
        command = ["python", "-m", __package__, target.to_json(), case.to_json()]
        hypothesis.note(f"Replay with: {shlex.join(command)}")
        check_case(pool, target, case)
        ran[case.num_ranks] += 1

    agrees()
    return ran


def _play(rank: Rank, target: Target, case: Case) -> list[Results]:
    if "buffers" not in rank.state:
        rank.state["buffers"] = Buffers(target, case, rank)
    results = playing.play(rank.state["buffers"], case, rank)
    if any(step.graph is not None for step in case.steps):
        torch.cuda.empty_cache()  # Each graph leaves a pool of its own behind.
    return results


def _compare(rank: Rank, target: Target, case: Case) -> str | None:
    got = _play(rank, target, case)
    if "reference" not in rank.state:
        roll = RollCall(rank.group, "the judge", _JUDGE_TIMEOUT)
        rank.state["reference"] = ReferenceBackend(
            rank.group, Topology(rank.index, case.nodes), roll
        )
    return first_difference(
        got, playing.solve_by_reference(rank.state["reference"], case, rank.index)
    )
