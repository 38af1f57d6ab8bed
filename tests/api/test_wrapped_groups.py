"""Trainers wrap their groups, so that they can destroy and remake them between steps."""

from dataclasses import replace
from datetime import timedelta

import pytest
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_conformance import RankPool
from faults import in_own_group, meet
from support import Batch, new_buffer, new_elastic_buffer, on_ranks, raises_promptly


class Forwarding:
    def rank(self):
        return self.inner.rank()

    def size(self):
        return self.inner.size()

    def allgather(self, *arguments, **options):
        return self.inner.allgather(*arguments, **options)

    def alltoall_base(self, *arguments, **options):
        return self.inner.alltoall_base(*arguments, **options)


class Reloadable(Forwarding, dist.ProcessGroup):
    def __init__(self, inner):
        dist.ProcessGroup.__init__(self, inner.rank(), inner.size())
        self.inner = inner


class Proxy(Forwarding):
    def __init__(self, inner):
        self.inner = inner


def train(rank, wrap, make_inner, end_inner=lambda inner: None, **options):
    wrapper = wrap(make_inner(0))
    wrapped = replace(rank, group=wrapper)
    buffer, batch = new_buffer(wrapped, **options), Batch(rank)
    for step in (1, 2):
        batch.round_trip(buffer)
        end_inner(wrapper.inner)
        wrapper.inner = make_inner(step)
    buffer.recover()
    batch.round_trip(buffer)
    buffer.destroy()
    new_elastic_buffer(wrapped, **options).barrier()
    meet(rank, f"trained {options}", range(rank.count))


@pytest.mark.parametrize("wrap", [Reloadable, Proxy])
@on_ranks(2)
def test_a_wrapper_without_a_store_works_while_its_group_is_remade(rank, wrap):
    train(rank, wrap, lambda step: in_own_group(rank, f"step {step}").group)


def train_on_nccl(rank, backend):
    """The pool's group is NCCL, and spans all its processes, so each may make further ones."""
    train(rank, Reloadable, lambda _: dist.new_group(), dist.destroy_process_group, backend=backend)


@pytest.mark.gpu
def test_a_wrapper_around_nccl_works_on_both_backends(shared_gpu):
    with RankPool(2, "cuda", backend="nccl") as pool:
        for backend in ("fast", "reference"):
            pool.run(train_on_nccl, backend)


@on_ranks(2)
def test_a_bare_gloo_backend_is_a_group(rank):
    store = dist.PrefixStore("bare", rank.group.get_group_store())
    gloo = dist.ProcessGroupGloo(store, rank.index, rank.count, timedelta(seconds=30))
    Batch(rank).round_trip(new_buffer(replace(rank, group=gloo)))
    meet(rank, "done", range(2))


@on_ranks(3)
def test_without_a_store_only_the_first_meeting_cannot_name_who_is_late(rank):
    wrapped = replace(rank, group=Reloadable(in_own_group(rank, "inner").group))
    if rank.index != 2:
        with raises_promptly(ep.PeerTimeout, "cannot tell which are missing"):
            new_buffer(wrapped, startup_timeout=0.3)
    meet(rank, "late", range(3))
    buffer = new_buffer(wrapped, timeout=0.5, startup_timeout=30)
    if rank.index != 2:
        with raises_promptly(ep.PeerTimeout, "rank 2", "never made the call"):
            Batch(rank).round_trip(buffer)
    meet(rank, "done", range(3))
