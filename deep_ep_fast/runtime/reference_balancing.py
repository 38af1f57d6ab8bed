"""The reference's local steps for spare experts. `Backend` defines them."""

import torch
from torch import Tensor

from deep_ep_reference import Topology
from deep_ep_reference.validation import PAST_THE_EXPERTS, SHIFTED_IDS

from ..interface import Arrival, Demand


def lend(topology: Topology, demand: Demand) -> tuple[Tensor, Tensor]:
    counts, ids, num_experts, num_spares = demand.counts.long().cpu(), *demand[1:]
    num_ranks, per_rank = len(counts), counts.shape[1] // len(counts)
    kept = counts.sum(0)
    mapping = kept.new_full((num_ranks, num_spares), -1)
    moved = torch.zeros_like(mapping)
    for node in topology.nodes:
        _plan_node(kept.new_tensor(node), kept.view(num_ranks, per_rank), mapping, moved)

    given = ids.flatten().long().cpu()
    groups = torch.where((given >= 0) & (given < SHIFTED_IDS), given + PAST_THE_EXPERTS, given)
    is_valid = (given >= 0) & (given < num_experts)
    groups = torch.where(is_valid, given + given // per_rank * num_spares, groups)
    for expert in set(mapping.flatten().tolist()) - {-1}:
        places, first = (given == expert).nonzero()[:, 0], int(kept[expert])
        first -= int(counts[: topology.rank, expert].sum())
        for rank, slot in (mapping == expert).nonzero().tolist():
            num_own = min(max(num_experts - rank * per_rank, 0), per_rank)
            groups[places[max(first, 0) :]] = rank * (per_rank + num_spares) + num_own + slot
            first += int(moved[rank, slot])
    return mapping.to(ids.device, torch.int32), groups.view(ids.shape).to(ids.device)


def _plan_node(ranks: Tensor, kept: Tensor, mapping: Tensor, moved: Tensor) -> None:
    mean = -(-int(kept[ranks].sum()) // len(ranks))
    while True:
        loads = kept[ranks].sum(1) + moved[ranks].sum(1)
        rooms = (mean - loads) * (mapping[ranks, -1] < 0)
        if loads.max() <= mean + mean // 32 or rooms.max() <= 0:
            return
        busy, idle = ranks[loads.argmax()], ranks[rooms.argmax()]
        hot, slot = kept[busy].argmax(), (mapping[idle] >= 0).sum()
        mapping[idle, slot] = busy * kept.shape[1] + hot
        moved[idle, slot] = min(int(kept[busy, hot]), int(loads.max()) - mean, int(rooms.max()))
        kept[busy, hot] -= moved[idle, slot]


def place(rank: int, arrival: Arrival, target: Tensor) -> None:
    rows, mapping = arrival.rows.view(-1, target.shape[1]), arrival.mapping
    if not arrival.adds:
        experts = mapping[rank].tolist()
        arrived = sorted(set(experts) - {-1})
        for slot, expert in enumerate(experts):
            if expert >= 0:
                target[slot] = rows[arrived.index(expert)]
        return
    sums: dict[int, Tensor] = {}
    ours = mapping[mapping // arrival.experts_per_rank == rank] % arrival.experts_per_rank
    for expert, row in zip(ours.tolist(), rows, strict=False):
        sums[expert] = (sums[expert] if expert in sums else 0.0 + target[expert].float()) + row
    for expert, total in sums.items():
        target[expert] = total
