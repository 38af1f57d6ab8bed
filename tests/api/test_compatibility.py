"""The reference's released names, used as a program written for the first release uses them."""

import pytest
import torch

from deep_ep_reference import (
    EXPANDED_DISPATCH,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    ArgumentError,
    Backend,
    Call,
    Ledger,
    Payload,
    Progress,
    ReferenceBackend,
    RollCall,
    Routing,
    RowStyle,
    Signature,
    SlotForm,
    SlotPlan,
    Sums,
    Tallies,
    Topology,
    Transport,
)
from support import TIMEOUT, on_ranks

# Two ranks with two experts each, and two tokens on each rank.
X = torch.tensor([[[1.0], [2.0]], [[3.0], [4.0]]])
IDS = torch.tensor([[[0, 1], [1, 2]], [[3, -1], [0, 3]]])


def new_backend(rank, progress=None):
    roll = RollCall(group=rank.group, operation="start", timeout=TIMEOUT, progress=progress)
    return ReferenceBackend(group=rank.group, topology=Topology(rank.index, ((0, 1),)), roll=roll)


def call_of(operation):
    signature = Signature(operation, "reference", hidden=1, topk=2, num_experts=4, max_tokens=2)
    return Call(signature, TIMEOUT, syncs=True)


@on_ranks(2)
def test_a_roll_call_gathers_and_keeps_its_attributes(cpu):
    first, second = (RollCall(cpu.group, "start", TIMEOUT) for _ in range(2))
    assert (first.series, second.series, second.name) == (1, 2, "deep_ep_fast/2")
    assert second.gather("greeting", 10 * cpu.index, TIMEOUT) == [0, 10]
    assert (second.rank, second.members, second.round) == (cpu.index, [0, 1], 1)
    assert second.progress.last_roll == "deep_ep_fast/2/1"
    assert second.ask_store("asking", TIMEOUT, errand=lambda: 7) == 7

    alone = second.without(absent=[1 - cpu.index])
    assert alone.gather("greeting", "me", TIMEOUT) == ["me"] and alone.series == 2
    restarted = second.restarted()
    assert isinstance(restarted, RollCall)
    assert restarted.gather("greeting", cpu.index, TIMEOUT) == [0, 1]


@on_ranks(2)
def test_a_round_trip_is_counted_in_the_ledger(cpu):
    progress, ledger = Progress(2), Ledger(2)
    progress.ledger = ledger
    backend, x, ids = new_backend(cpu, progress), X[cpu.index], IDS[cpu.index]
    layout = backend.layout(ids, 4)
    routing = Routing(layout.is_token_in_rank, layout.slots_per_expert, ids, fixed_rows=0)
    plan, counts, received = backend.dispatch(call_of("dispatch"), routing, Payload(x))
    assert received.rows.flatten().tolist() == [[1, 2, 4], [2, 3, 4]][cpu.index]
    assert counts == [[2, 2], [1, 2]][cpu.index]
    plan_ids = backend.poll(call_of("poll"), note=int(plan.stamp))
    assert plan_ids[0] == plan_ids[1] != 0

    doubled = backend.scatter(call_of("cached dispatch"), plan, Payload(2 * x))
    sums = backend.gather(call_of("combine"), plan, doubled, biases=[x])
    assert sums.rows.flatten().tolist() == [[3, 10], [9, 20]][cpu.index]
    assert progress.ledger is ledger
    assert ledger.calls == {"dispatch": 1, "cached dispatch": 1, "combine": 1}


@on_ranks(2)
def test_an_expanded_round_trip_adds_to_the_tally(cpu):
    backend, x, tally = new_backend(cpu), X[cpu.index], torch.tensor([10, 10])
    form = SlotForm(
        4, 2, torch.int64, 2, is_fixed=False, is_expanded=True, alignment=1, heeds_nodes=True
    )
    payload, call = Payload(x, topk_idx=IDS[cpu.index]), call_of(EXPANDED_DISPATCH)
    routes, _, received, _ = backend.dispatch_slots(call, form, payload, RowStyle(), tally=tally)
    assert isinstance(routes, SlotPlan)
    assert received.rows.flatten().tolist() == [[1, 4, 1, 2], [2, 3, 4]][cpu.index]
    assert tally.tolist() == [[12, 12], [11, 12]][cpu.index]

    doubled = backend.scatter_slots(call, routes, Payload(2 * x), RowStyle())
    sums = backend.gather_slots(call_of(Sums.BY_NODE.value), routes, doubled, [])
    assert sums.rows.flatten().tolist() == [[4, 8], [6, 16]][cpu.index]


@on_ranks(2)
def test_a_low_latency_round_trip_adds_to_the_tallies(cpu):
    backend, x, ids = new_backend(cpu), X[cpu.index], IDS[cpu.index]
    tallies = Tallies(received=torch.tensor([10, 10]))
    got, _ = backend.dispatch_to_experts(
        call_of(LOW_LATENCY_DISPATCH), x, ids, tallies=tallies, defers=False
    )
    assert tallies.received.tolist() == [[12, 12], [11, 12]][cpu.index]
    assert int(got.plan.part("stamp")) != 0

    call, weights, out = call_of(LOW_LATENCY_COMBINE), torch.full((2, 2), 0.5), torch.empty(2, 1)
    receive = backend.combine_from_experts(
        call, got.plan, got.rows, ids, weights, out, tallies=Tallies(), defers=True
    )
    receive()
    assert out.flatten().tolist() == [[1, 2], [1.5, 4]][cpu.index]


@on_ranks(2)
def test_one_ranks_refusal_is_raised_on_all(cpu):
    refusal = ArgumentError("no tokens") if cpu.index == 1 else None
    with pytest.raises(ArgumentError, match="dispatch on rank 1: no tokens"):
        new_backend(cpu).announce(call_of("dispatch"), refusal=refusal)


def test_the_reference_has_every_member_of_the_protocols():
    members = {name for name in dir(Transport) if not name.startswith("_")}
    assert Backend in Transport.__mro__ and {"gather_slots", "restart"} <= members
    assert members <= set(dir(ReferenceBackend))
