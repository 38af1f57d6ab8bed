"""`EPBuffer`'s `lb_` calls against their specification, on generated cases."""

import random

import pytest
import torch

import deep_ep_fast as ep
import stub_cuda
from deep_ep_reference.spec import balancing
from faults import Link
from support import SHORT, assert_same, new, on_ranks, raises_promptly, times_out

WIDTHS = [1, 3, 4, 40, 1001, 3584 * 3, 4100]  # Of floats. The last two take several pieces.


def on_device(rank, tensor, chance):
    """Now and then strided, or misaligned."""
    room = torch.zeros(2 * tensor.numel() + 1, dtype=tensor.dtype, device=rank.device)
    start, step = chance.choice([(0, 1), (0, 1), (1, 1), (0, 2)])
    return room[start::step][: tensor.numel()].view(tensor.shape).copy_(tensor)


def play(rank, buffer, node, seed):
    """Any mapping: it may repeat an expert on a rank, or put one on its owner."""
    chance, drawn = random.Random(seed), {"generator": torch.Generator().manual_seed(seed)}
    num_own, num_spares, width = chance.randint(1, 3), chance.randint(1, 4), WIDTHS[seed % 7]
    index, shape = node.index(rank.index), (len(node), num_spares)
    mapping = torch.randint(-2, len(node) * num_own, shape, **drawn).clamp(min=-1).int()
    # Of many sizes, so that another order of the sum gives other bits.
    slots, experts = (
        torch.randn(size, **drawn) * 4.0 ** torch.randint(-6, 6, size, **drawn)
        for size in ((*shape, width), (len(node), num_own, width))
    )
    experts[:, :, 0] = -0.0
    ours, grads, given = (
        on_device(rank, x, chance) for x in (slots[index], experts[index], mapping)
    )
    buffer.lb_reduce_grads(ours, grads, given, num_sms=chance.choice([0, 1, 3])).wait()
    wanted = balancing.reduce(slots, experts, mapping)[index]
    assert_same(grads.cpu().view(torch.int32), wanted.view(torch.int32))
    assert_same(ours.cpu(), slots[index])

    pairs = [(slots, experts), [one.view(torch.uint8)[:, :, 1:4] for one in (slots, experts)]]
    filled, weights = ([on_device(rank, pair[i][index], chance) for pair in pairs] for i in (0, 1))
    buffer.lb_prefetch_weights(filled, weights, given, previous_event=buffer.capture()).wait()
    for got, pair in zip(filled, pairs, strict=True):
        wanted = balancing.prefetch(*(one.view(torch.uint8) for one in pair), mapping)[index]
        assert_same(got.cpu().view(-1).clone().view(torch.uint8), wanted.flatten())


@pytest.mark.busy
@on_ranks(3, fresh=False)
def test_generated_calls_match_the_specification(anywhere):
    buffer = new(anywhere, "EPBuffer")
    for seed in range(7):
        play(anywhere, buffer, [0, 1, 2], seed)
    if buffer.backend == "fast":
        play(anywhere, new(anywhere, "EPBuffer", backend="check"), [0, 1, 2], 10)
    buffer.check()


@pytest.mark.busy
@on_ranks(4)
def test_each_node_has_a_mapping_of_its_own(cpu):
    buffer = new(cpu, "EPBuffer", node_id=cpu.index == 1)
    for seed in range(4):
        play(cpu, buffer, [1] if cpu.index == 1 else [0, 2, 3], seed)


def small_call(rank):
    """Rank 1 borrows rank 0's second expert."""
    mapping = torch.tensor([[-1], [1]], dtype=torch.int32, device=rank.device)
    experts = torch.arange(8.0, device=rank.device).view(2, 4) + 10 * rank.index
    return [torch.ones(1, 4, device=rank.device), experts, mapping]


@pytest.mark.busy
@on_ranks(2, fresh=False)
def test_an_allocators_tensors_become_real_slots(rank):
    plan = ep.BufferAllocator()
    slots = plan.allocate((1, 2, 4), torch.bfloat16)
    assert slots.is_meta and plan.num_bytes == 16
    buffer = new(rank, "EPBuffer", lb_allocation_plan_or_num_bytes=plan)
    _, experts, mapping = small_call(rank)
    buffer.lb_prefetch_weights(slots, experts, mapping, buffer.lb_get_theoretical_num_sms()).wait()
    assert slots.view(torch.float32).flatten().tolist() == [[0] * 4, [4, 5, 6, 7]][rank.index]
    with raises_promptly(ep.ArgumentError, "has taken this BufferAllocator"):
        plan.allocate(1, torch.float32)
    num_buffers = buffer._session._num_undestroyed
    with raises_promptly(ep.ArgumentError, "has taken this BufferAllocator"):
        new(rank, "EPBuffer", lb_allocation_plan_or_num_bytes=plan)
    assert buffer._session._num_undestroyed == num_buffers


WRONG = {  # Which argument rank 1 spoils, and how.
    "neither -1 nor an expert": (2, lambda mapping: mapping + 3),
    "redundancy_mapping must have the shape [2, 1]": (2, lambda mapping: mapping[:1]),
    "expert_grads must be float32": (1, lambda experts: experts.half()),
    "12 bytes for each slot": (0, lambda slots: slots[:, :3]),
    "must be a dense tensor, not NoneType": (0, lambda _: None),
}


@on_ranks(2)
def test_one_ranks_wrong_argument_is_every_ranks_error(anywhere):
    buffer = new(anywhere, "EPBuffer")
    for said, (place, spoil) in WRONG.items():
        given = small_call(anywhere)
        given[place] = spoil(given[place]) if anywhere.index else given[place]
        with raises_promptly(ep.ArgumentError, "lb_reduce_grads", "rank 1", said):
            buffer.lb_reduce_grads(*given).wait()
            buffer.check()
        buffer.recover()
    call = buffer.lb_reduce_grads if anywhere.index else buffer.lb_prefetch_weights
    with raises_promptly(ep.RankMismatch, "lb_prefetch_weights", "lb_reduce_grads"):
        call(*small_call(anywhere)).wait()
        buffer.check()


@on_ranks(2)
def test_a_reduce_without_its_peer_times_out_and_marks_its_sums(anywhere):
    patient, (slots, grads, mapping) = new(anywhere, "EPBuffer"), small_call(anywhere)
    patient.lb_reduce_grads(slots, grads, mapping).wait()
    patient.check()
    if anywhere.index == 0:
        buffer = new(anywhere, "EPBuffer", timeout=SHORT)
        with times_out("lb_reduce_grads"):
            buffer.lb_reduce_grads(slots, grads, mapping).wait()
            buffer.check()
        is_marked = patient.backend == "fast"  # The reference raises before it writes.
        assert grads.isnan().tolist() == [[False] * 4, [is_marked] * 4]


@on_ranks(2)
def test_a_reduce_that_falls_back_adds_once(stub):
    link = Link(stub, 1, 0, build=stub_cuda.EPBuffer)
    buffer = new(stub, "EPBuffer", on_timeout="fallback", timeout=SHORT)
    slots, grads, mapping = small_call(stub)
    link.cut()
    buffer.lb_reduce_grads(slots, grads, mapping).wait()
    assert buffer.backend == "reference"
    assert grads[1].tolist() == [[5, 6, 7, 8], [14, 15, 16, 17]][stub.index]
