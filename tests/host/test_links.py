"""Failures, masks and restarts on each kind of link. The kernels run on a CPU."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
import stub_cuda
from decoding import Decoding, masks
from deep_ep_fast.cuda.stages import Stages
from support import assert_same, on_ranks, raises_promptly, with_id

pytestmark = pytest.mark.busy

on_each_link = pytest.mark.parametrize("link", ["NVLink", "PCIe", "network"])


def buffers(rank, link, **options):
    """An impatient one and a patient one. In a network, the last rank is a node of its own."""
    node = {"node_id": rank.index == rank.count - 1} if link == "network" else {}
    lacks_atomics = mock.patch.object(Stages, "has_atomics", return_value=False)
    with lacks_atomics if link == "PCIe" else nullcontext():
        patient = stub_cuda.Buffer(rank.group, **node, **options)
    return stub_cuda.Buffer(rank.group, timeout=1.5, **options), patient


def batch_of(rank, **options):
    return Decoding(rank, 3, 128, topk=3, **options)


@on_each_link
@on_ranks(3, fresh=True)
def test_one_ranks_mistake_is_every_ranks_error(stub, link):
    (_, buffer), batch = buffers(stub, link), batch_of(stub)
    batch.decode(buffer)
    for bad, error_class, said in (
        ({"topk_idx": with_id(batch, 6)}, ep.ArgumentError, "rank 2: topk_idx[2, 1] is 6"),
        ({"x": None}, ep.ArgumentError, "rank 2: x must be"),
        ({"x": batch.x[:, :64]}, ep.RankMismatch, "but 64 on rank 2"),
    ):
        with raises_promptly(error_class, said, within=20):
            batch.send(buffer, **bad if stub.index == 2 else {})
            buffer.check()
        buffer.recover()
    batch.round_trip(buffer)
    batch.decode(buffer)


@on_each_link
@on_ranks(3, fresh=True)
def test_a_late_rank_fails_too_and_a_restart_mends_all(stub, link):
    (buffer, patient), batch = buffers(stub, link), batch_of(stub)
    batch.decode(patient)
    rows, *_, handle, _ = batch.dispatch(patient)
    if stub.index == 2:
        dist.barrier(stub.group)
        time.sleep(0.05)  # The test transport delays a message for up to 20 ms.
    with pytest.raises(ep.PeerTimeout) as caught:
        batch.decode(buffer)
    if stub.index != 2:
        dist.barrier(stub.group)
    assert caught.value.missing_ranks == [2]
    patient.low_latency_clean_mask_buffer()
    assert_same(patient.combine(rows, handle)[0], batch.dense())
    for _ in range(3):
        batch.decode(patient)


@on_each_link
@pytest.mark.parametrize("way_back", ["recover", "low_latency_clean_mask_buffer"])
@on_ranks(3, fresh=True)
def test_a_silent_rank_is_masked_and_readmitted(stub, link, way_back):
    (buffer, patient), batch = buffers(stub, link, enable_shrink=True), batch_of(stub)
    batch.decode(patient)
    dist.barrier(stub.group)
    if stub.index != 2:
        for _ in range(3):
            batch.decode(buffer if _ == 0 else patient, masked=[2])
        assert masks(buffer, stub) == [0, 0, 1]
    dist.barrier(stub.group)
    getattr(patient, way_back)()
    for _ in range(3):
        batch.decode(patient)


@on_each_link
@on_ranks(3, fresh=True)
def test_ranks_that_mask_each_other_can_unmask_each_other(stub, link):
    (_, buffer), batch = buffers(stub, link, enable_shrink=True), batch_of(stub)
    others = [0, 1] if stub.index == 2 else [2]
    for masked in ([], others, []):
        dist.barrier(stub.group)
        for other in others:
            buffer.low_latency_update_mask_buffer(other, bool(masked))
        dist.barrier(stub.group)
        for _ in range(3):
            batch.decode(buffer, masked=masked)


@pytest.mark.parametrize("step", ["round_trip", "decode"])
@on_ranks(3, fresh=True)
def test_a_cut_link_is_named(stub, step):
    (buffer, patient), batch = buffers(stub, "network"), batch_of(stub)
    getattr(batch, step)(patient)
    dist.barrier(stub.group)
    network = buffer._session.fast.network
    network.set_cut(0, stub.index == 2)
    with pytest.raises(ep.PeerTimeout, match="its data did not arrive at rank 0") as caught:
        getattr(batch, step)(buffer)
    assert caught.value.missing_ranks == [2]
    network.set_cut(0, False)
    patient.recover()
    getattr(batch, step)(patient)


@pytest.mark.parametrize("enable_shrink", [False, True], ids=["shared", "isolated"])
@on_ranks(3, fresh=True)
def test_between_nodes_either_backend_follows_the_others_plan(stub, enable_shrink):
    _, fast = buffers(stub, "network", enable_shrink=enable_shrink)
    both = fast, ep.Buffer(stub.group, backend="reference")
    batch = Decoding(stub, 8, 128, topk=5)
    batch.ids[::2, 3:] = batch.ids[::2, :2]  # More slots than a rank has experts.
    batch.ids[1] = torch.tensor([5, 5, 4, 5, 4])
    for first, second in (both, both[::-1]):
        rows, _, handle, _, _ = batch.send(first)
        assert_same(batch.collect(second, rows, handle)[0], batch.weighted())
