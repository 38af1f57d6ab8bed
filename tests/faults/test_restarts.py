"""Ranks find each other, whatever they and earlier attempts have built, dropped or destroyed."""

import gc
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_fast.runtime import registry
from deep_ep_reference import Progress, loopback
from deep_ep_reference.rendezvous import rendezvous
from faults import eventually, in_own_group, meet
from support import TORCHRUN, Batch, new_buffer, on_ranks, raises_promptly, subgroup


class MortalStore:
    """A process's view of a store. Once it has died, nothing of it reaches the store."""

    def __init__(self, store):
        self._store, self.requests_left = store, float("inf")

    def __getattr__(self, name):
        self.requests_left -= 1
        if self.requests_left < 0:
            raise dist.DistNetworkError("this process has died")
        return getattr(self._store, name)


class Attempt:
    """A group whose gloo is new, and whose store holds what all earlier attempts have left."""

    def __init__(self, rank, number):
        self._gloo = in_own_group(rank, f"attempt {number}").group
        self.store = MortalStore(dist.PrefixStore("job", rank.group.get_group_store()))
        self.get_group_store = lambda: self.store

    def __getattr__(self, name):
        return getattr(self._gloo, name)


def test_the_attempt_after_a_crash_under_torchrun_works():
    job = Path(__file__).with_name("restarts_job.py")
    command = [sys.executable, *TORCHRUN, "--nproc-per-node=2", "--max-restarts=2", job]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert sorted(ended.stdout.splitlines()) == [
        f"rank {rank} met in attempt 1" for rank in (0, 1)
    ], ended.stderr


@pytest.mark.parametrize("seed", range(3))
def test_ranks_meet_after_crashes_at_any_request_and_with_other_numbers_of_ranks(seed):
    chance, store, names = random.Random(seed), dist.HashStore(), set()

    def arrive(view, rank, size, delay):
        time.sleep(delay)
        store_group = rendezvous(view, rank, Progress(size), "meeting", 10)
        return store_group.name, store_group.rendezvous_id, store_group.gather("meeting", rank, 10)

    for _ in range(25):
        for crashes in [True] * chance.randrange(3) + [False]:
            size = chance.choice([2, 3, 3])
            views = [MortalStore(store) for _ in range(size)]
            for view in views if crashes else ():
                view.requests_left = chance.randrange(40)
            with ThreadPoolExecutor(size) as threads:
                ranks = [
                    threads.submit(arrive, view, rank, size, chance.random() * 2e-3)
                    for rank, view in enumerate(views)
                ]
        name, generation, _ = ranks[0].result()
        assert [rank.result() for rank in ranks] == [(name, generation, list(range(size)))] * size
        assert name not in names
        names.add(name)


def test_two_processes_that_claim_one_rank_are_told_so():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        twins = [threads.submit(rendezvous, store, 0, Progress(2), "meeting", 1) for _ in range(2)]
    assert any("act as the same rank" in str(twin.exception()) for twin in twins)


@pytest.mark.parametrize("peers_go_on_to", ["a call", "a barrier", "recover()"])
@on_ranks(3)
def test_a_rank_that_alone_destroys_and_rebuilds_is_refused_at_once(rank, peers_go_on_to):
    buffer, batch = new_buffer(rank), Batch(rank)
    batch.round_trip(buffer)
    if rank.index == 1:
        buffer.destroy()
        with raises_promptly(ep.EPError, "rank 1 has destroyed its last buffer", "goes on"):
            new_buffer(rank)
    elif peers_go_on_to != "a barrier":
        with raises_promptly(ep.PeerTimeout, "has destroyed its buffers") as caught:
            batch.round_trip(buffer) if peers_go_on_to == "a call" else buffer.recover()
        assert caught.value.missing_ranks == [1]
    dist.barrier(rank.group)
    buffer.destroy()
    batch.round_trip(new_buffer(rank))


@on_ranks(3)
def test_ranks_may_rebuild_far_apart(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    batch.round_trip(buffer)
    time.sleep(0.6 * rank.index)
    buffer.destroy()
    batch.round_trip(new_buffer(rank))


@on_ranks(2)
def test_a_buffer_that_was_dropped_does_not_count(rank):
    buffer = new_buffer(rank)
    if rank.index == 1:
        buffer = new_buffer(rank)
    buffer.destroy()
    assert registry.sessions[rank.group].is_released
    Batch(rank).round_trip(new_buffer(rank))


@on_ranks(2)
def test_buffers_leave_no_keys_in_the_store(rank):
    hosted = own_tcp_store(rank)
    own, counts = in_own_group(rank, "own", hosted), []
    for _ in range(3):
        threads = set(threading.enumerate())
        buffer = new_buffer(own)
        Batch(own).round_trip(buffer)
        buffer.recover()
        buffer.destroy()
        eventually(lambda threads=threads: set(threading.enumerate()) <= threads)
        dist.barrier(rank.group)
        counts.append((hosted.num_keys(), hosted.get("deep_ep_fast/groups")))
        dist.barrier(rank.group)
    assert counts == [counts[0]] * 3


def own_tcp_store(rank):
    shared = rank.group.get_group_store()
    if rank.index == 0:
        hosted = loopback.start_store()
        shared.set("port", str(hosted.port))
        return hosted
    return dist.TCPStore(loopback.ADDRESS, int(shared.get("port")))


class History:
    """All ranks draw the same steps. Each step ends in a round trip, which must work."""

    def __init__(self, rank, seed):
        self._first, self._chance, self._attempts = rank, random.Random(seed), 0
        self._restart()

    def play(self, length):
        steps = [self.drop, self.swap, self.spare, self.recover, self.rebuild, self.desert]
        steps += [self.crash]
        for number, step in enumerate(self._chance.sample(2 * steps, length)):
            some = self._chance.sample(range(3), self._chance.randrange(1, 3))
            step(self._first.index in some, self._chance.random())
            Batch(self._rank, seed=number).round_trip(self._buffer)
            meet(self._first, f"step {number}", range(3))

    def drop(self, is_chosen, _):
        if is_chosen:
            self._buffer = new_buffer(self._rank)

    def swap(self, is_chosen, _):
        if is_chosen:
            old, self._buffer = self._buffer, new_buffer(self._rank)
            old.destroy()

    def spare(self, is_chosen, _):
        if is_chosen:
            new_buffer(self._rank).destroy()

    def recover(self, is_late, lot):
        time.sleep(is_late * lot * 0.3)
        self._buffer.recover()

    def rebuild(self, is_late, lot):
        time.sleep(is_late * lot * 0.5)
        self._buffer.destroy()
        self._buffer = new_buffer(self._rank)

    def desert(self, is_chosen, lot):
        """Some ranks rebuild, and the others make a call. Then all build, as they are told to."""
        with pytest.raises(ep.EPError, match="has destroyed its") as caught:
            start = time.monotonic()
            if is_chosen:
                self._buffer.destroy()
            meet(self._first, f"desert {lot}", range(3))
            new_buffer(self._rank) if is_chosen else Batch(self._rank).round_trip(self._buffer)
        assert time.monotonic() - start < 15, caught.value
        del caught
        if lot < 0.5:
            self._buffer.destroy()
        self._buffer = new_buffer(self._rank)

    def crash(self, is_early, lot):
        """All die in a rebuild, each after some number of requests to the store."""
        self._buffer.destroy()
        self._rank.group.store.requests_left = int(lot * 20) + (0 if is_early else 25)
        with suppress(ep.PeerTimeout):
            new_buffer(self._rank).destroy()
        self._rank.group.store.requests_left = 0
        meet(self._first, f"crash {lot}", range(3))
        self._restart()

    def _restart(self):
        self._attempts += 1
        self._rank = replace(self._first, group=Attempt(self._first, self._attempts))
        self._buffer = new_buffer(self._rank)


@pytest.mark.parametrize("seed", [1, 2])
@on_ranks(3)
def test_every_step_of_a_history_works_or_is_refused_at_once(rank, seed):
    History(rank, seed).play(12)
    gc.collect()


@on_ranks(3)
def test_a_collective_of_other_ranks_does_not_refuse_a_rebuild(cpu):
    buffer = new_buffer(cpu)
    pair = subgroup(cpu, [1, 2]) if cpu.index else None
    if cpu.index > 0:  # Sends and receives count among gloo's collectives, most on the middle rank.
        dist.recv(torch.zeros(1), group=cpu.group, group_src=cpu.index - 1)
    if cpu.index < 2:
        dist.send(torch.zeros(1), group=cpu.group, group_dst=cpu.index + 1)
    if cpu.index > 0:
        time.sleep(1.6 * (cpu.index == 2))
        dist.barrier(pair)
        dist.destroy_process_group(pair)
    buffer.destroy()
    Batch(cpu).round_trip(new_buffer(cpu))


def test_a_store_that_stalls_once_does_not_hide_who_is_missing():
    store, stalls = dist.HashStore(), [0, 0, 0, 1.6]

    def check(keys):
        time.sleep(stalls.pop(0) if stalls else 0)
        return store.check(keys)

    with pytest.raises(ep.PeerTimeout) as caught:
        rendezvous(mock.Mock(wraps=store, check=check), 0, Progress(2), "meeting", 1)
    assert caught.value.missing_ranks == [1]
