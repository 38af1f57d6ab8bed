"""Throughput steps worked out by the reference backend, on the CPU, with no front end between."""

from deep_ep_reference import Call, Payload, Plan, ReferenceBackend, Routing, Signature

from ..cases import Case, Step
from ..results import Results
from ..values import Inputs
from .inputs import CaseInputs

_TIMEOUT = 120.0


def solve(reference: ReferenceBackend, case: Case, rank: int) -> dict[int, Results]:
    """Collective. This rank's results, by step."""
    inputs = CaseInputs(case)
    plans: dict[int, Plan] = {}
    results = {}
    for index, step in case.steps_of("throughput"):
        given, count = inputs.of(index, rank), inputs.num_arriving(index, rank)
        num_experts = case.num_ranks * step.experts_per_rank
        signature = Signature(step.operation, reference.name, num_experts=num_experts)
        call = Call(signature, _TIMEOUT, syncs=given.num_worst_tokens == 0)
        if step.operation == "dispatch":
            plans[index], result = _dispatch(reference, call, step, given, count)
        elif step.operation == "cached dispatch":
            payload = Payload(given.x, given.scales)
            result = _rows(reference.scatter(call, plans[step.source], payload), count)
        else:
            payload = Payload(given.x, topk_weights=given.weights)
            sums = reference.gather(call, plans[step.source], payload, given.biases)
            result = {"combined_x": sums.rows, "combined_topk_weights": sums.topk_weights}
        results[index] = result
    return results


def _dispatch(
    reference: ReferenceBackend, call: Call, step: Step, given: Inputs, count: int
) -> tuple[Plan, Results]:
    assert given.topk_idx is not None and given.kept is not None
    per_rank, per_node, per_expert, in_rank = reference.layout(
        given.topk_idx, call.signature.num_experts
    )
    ids = given.topk_idx if step.has_ids else None
    routing = Routing(in_rank & given.kept, per_expert, ids, given.num_worst_tokens)
    payload = Payload(given.x, given.scales, ids, given.weights)
    plan, counts, received = reference.dispatch(call, routing, payload)
    return plan, _rows(received, count) | {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
        "recv_topk_idx": received.topk_idx,
        "recv_topk_weights": received.topk_weights,
        "num_recv_tokens_per_expert_list": [n + -n % step.expert_alignment for n in counts],
        "rank_prefix": plan.rank_prefix[:, plan.topology.rank],
    }


def _rows(received: Payload, count: int) -> Results:
    return {
        "num_rows": len(received.rows),
        "recv_x": received.rows[:count],
        "recv_scales": None if received.scales is None else received.scales[:count],
    }
