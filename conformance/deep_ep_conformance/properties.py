"""The property: on every case, a module returns exactly what its judge does."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import hypothesis
import torch
from hypothesis import HealthCheck, Phase
from hypothesis.strategies import SearchStrategy

from deep_ep_reference import ReferenceBackend, Topology
from deep_ep_reference.rendezvous import meet_group

from . import playing
from .buffers import Buffers, Target
from .cases import Case
from .pool import Rank, RankPool
from .results import Results, first_difference
from .strategies import Mode, cases

_JUDGE_TIMEOUT = 60


class Mismatch(AssertionError):
    """A result of the module differs from the expected one. The message says where.

    Attributes:
        backends: The names of the backends that the module says it ran.
    """

    backends: set[str]


def check_case(pool: RankPool, target: Target, case: Case, timeout: float = 120) -> set[str]:
    """Run one case on the module, and compare all results with the judge's, bit for bit.

    Args:
        pool: It needs at least `case.num_ranks` processes.
        target: The module, its options and its judge.
        case: The calls to make.
        timeout: The seconds that the ranks may take.

    Returns:
        The names of the backends that the module says it ran.

    Raises:
        Mismatch: A result differs.
        RankFailure: A rank raised, died or did not finish.
    """
    key = (replace(target, judge="").to_json(), tuple(case.node_of_rank))
    job = play_on_rank if target.judge == "oracle" else compare_on_rank
    replies = pool.run(job, target, case, num_ranks=case.num_ranks, group_key=key, timeout=timeout)
    differences, backends = (
        [one for one, _ in replies],
        set().union(*(names for _, names in replies)),
    )
    if target.judge == "oracle":
        differences = list(map(first_difference, differences, playing.solve_by_oracle(case)))
    for rank, difference in enumerate(differences):
        if difference is not None:
            mismatch = Mismatch(f"On rank {rank}, {difference}, says the {target.judge}.")
            mismatch.backends = backends
            raise mismatch
    return backends


def replay_command(target: Target, case: Case) -> str:
    return shlex.join(["python", "-m", __package__, target.to_json(), case.to_json()])


def explore(
    strategy: SearchStrategy[Case],
    check: Callable[[Case], None],
    count: int,
    seed: int | str,
    shrinks: bool,
) -> None:
    """Call `check` on `count` generated cases, and raise the error of the smallest that fails."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
    )
    @hypothesis.given(strategy)
    def agrees(case: Case) -> None:
        check(case)

    agrees()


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
    """Generate cases, and run `check_case` on each.

    Args:
        pool: Its size is the most ranks of a case.
        target: The module, its options and its judge.
        count: The number of cases.
        seed: Equal seeds give equal cases.
        max_tokens: The most tokens on a rank.
        max_elements: A bound on tokens times hidden size on a rank, and so on a case's time.
        several_nodes: Whether cases may divide their ranks into nodes.
        shrinks: Whether a failing case is made as small as possible before it is reported.
        mode: "throughput", "low latency" or "elastic", or "mixed" for long sequences of all three.
            "ep" is for `EPBuffer`, and "hybrid" for `HybridEPBuffer`.
        topologies: Lists of each rank's node. If there are any, each case takes one of them.

    Returns:
        How many cases ran, by number of ranks.

    Raises:
        Mismatch, RankFailure: As `check_case` does, with a note on how to replay the case.
    """
    ran: Counter[int] = Counter()

    def check(case: Case) -> None:
        try:
            check_case(pool, target, case)
        except Exception:
            hypothesis.note(f"Replay with: {replay_command(target, case)}")
            raise
        ran[case.num_ranks] += 1

    drawn = cases(pool.size, max_tokens, max_elements, several_nodes, mode, topologies)
    explore(drawn, check, count, seed, shrinks)
    return ran


def play_on_rank(rank: Rank, target: Target, case: Case) -> tuple[list[Results], set[str]]:
    if "buffers" not in rank.state:
        rank.state["buffers"] = Buffers(target, case, rank)
    results = playing.play(rank.state["buffers"], case, rank)
    if any(step.graph is not None for step in case.steps):
        torch.cuda.empty_cache()  # Each graph leaves a pool of its own behind.
    return results, rank.state["buffers"].backends()


def compare_on_rank(rank: Rank, target: Target, case: Case) -> tuple[str | None, set[str]]:
    got, backends = play_on_rank(rank, target, case)
    if "reference" not in rank.state:
        store_group = meet_group(rank.group, "starting the reference", _JUDGE_TIMEOUT)
        rank.state["reference"] = ReferenceBackend(
            rank.group, Topology(rank.index, case.nodes), store_group
        )
    wanted = playing.solve_by_reference(rank.state["reference"], case, rank.index)
    return first_difference(got, wanted), backends
