"""Ways to make a rank or a link fail. The library has no hook for any of them."""

import os
import signal
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deep_ep_conformance import RankFailure, RankPool
from deep_ep_fast.cli.stand_in import StandIn
from deep_ep_fast.cuda import _native, geometry, startup
from deep_ep_fast.runtime import discovery
from deep_ep_fast.runtime.mpi import unregistered_gloo_group
from support import new_buffer


def brief(rank):
    """A timeout that ranks which start together do not reach."""
    return 0.3 if rank.device.type == "cuda" else 0.5


def hasty_buffer(rank, **options):
    """Only the first buffer has to wait for start-up."""
    new_buffer(rank, **options)
    return new_buffer(rank, timeout=brief(rank), **options)


def in_own_group(rank, name, store=None):
    store = dist.PrefixStore(name, store or rank.group.get_group_store())
    group = unregistered_gloo_group(store, rank.index, rank.count, timedelta(seconds=30))
    return replace(rank, group=group)


def from_all(rank, value):
    values = [None] * rank.count
    dist.all_gather_object(values, value, rank.group)
    return values


def meet(rank, name, members):
    """A barrier among the ranks that are left."""
    store = rank.group.get_group_store()
    store.set(f"{name}/{rank.index}", "")
    store.wait([f"{name}/{member}" for member in members], timedelta(seconds=60))


def die(how=signal.SIGKILL):
    """Only between kernels: under MPS, a kill in mid-kernel can take the other ranks along."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    os.kill(os.getpid(), how)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def run_losing(device, dead, function, *arguments, num_ranks=3):
    """In `function(rank, ...)` the `dead` ranks end, and all others must get through it."""
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with RankPool(num_ranks, device, environment=environment) as doomed:
        patient = mock.patch("deep_ep_conformance.pool._AFTER_FAILURE_SECONDS", 120)
        with patient, pytest.raises(RankFailure) as caught:
            doomed.run(function, *arguments)
    problems = sorted(filter(None, f"\n{caught.value}".split("\n--- ")))
    assert problems == [f"process {rank}\nIt died." for rank in dead], caught.value


class Link:
    """Builds the group's first buffer. Once cut, what `source` signals to `target` is lost."""

    def __init__(self, rank, source, target, build=None, **options):
        """`build` makes a buffer on the stub driver."""
        self._rank, self._source, self._target = rank, source, target
        if build or rank.device.type == "cuda":
            spy = mock.patch.object(startup, "_connect", wraps=startup._connect)
            with spy as connect:
                self._first = build(rank.group) if build else new_buffer(rank, **options)
            self._region = bytes.fromhex(connect.call_args.args[2][target])
            self._decoy = from_all(rank, self._make_decoy() if rank.index == target else None)[
                target
            ]
        else:
            with stand_in_for_the_fast_path(rank):
                self._first = new_buffer(rank, **{"backend": "fast", **options})

    def cut(self):
        self._lead(is_cut=True)

    def mend(self):
        self._lead(is_cut=False)

    def _lead(self, is_cut):
        fast, index = self._first._session.fast, self._rank.index
        if isinstance(fast, StandIn):
            fast.deaf_to = self._source if is_cut and index == self._target else None
        elif index == self._source:
            torch.cuda.synchronize()
            fast.launcher.endpoint.connect(self._target, self._decoy if is_cut else self._region)
            torch.cuda.synchronize()

    def _make_decoy(self):
        """A region that nobody reads."""
        index, count = self._first._session.fast.index, self._rank.count
        stream = self._first.get_comm_stream().cuda_stream
        endpoint = _native.Endpoint(index, self._target, count, stream, _native.Arena(index, 0))
        region = endpoint.allocate_region(geometry.staging_bytes_per_peer(count))
        torch.cuda.synchronize()
        return region


@contextmanager
def stand_in_for_the_fast_path(rank):
    def start(_store_group, topology, *_):
        return StandIn(rank.group, topology)

    real = discovery.meet
    with (
        mock.patch("deep_ep_fast.runtime.session.start_cuda_backend", start),
        mock.patch.object(discovery, "meet", lambda *given: real(*given)._replace(has_gpu=True)),
    ):
        yield
