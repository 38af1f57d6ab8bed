"""`Buffer.stats()`."""

import threading
import time

import torch
import torch.distributed as dist

from decoding import Decoding, captured
from support import new_buffer, on_ranks


@on_ranks(3)
def test_statistics_find_a_straggler_before_it_times_out(rank):
    buffer, batch = new_buffer(rank), Decoding(rank, tokens=5, topk=6)
    batch.round_trip(buffer)
    batch.decode(buffer)
    before, awaited = buffer.stats(), []
    for step in (batch.round_trip, batch.decode):
        dist.barrier(rank.group)
        onlooker = threading.Timer(0.6, lambda: awaited.append(buffer.stats()["awaited"]))
        onlooker.start()
        time.sleep(rank.index == 2)
        step(buffer)
        onlooker.join()
    after = buffer.stats()
    operations = ("dispatch", "combine", "low_latency_dispatch", "low_latency_combine")
    assert (before["calls"], after["calls"]) == tuple(dict.fromkeys(operations, n) for n in (1, 2))
    # Each token goes to each rank, and to both of its experts.
    row, ids, weights = 2 * 2048, 8 * 6, 4 * 6
    per_peer = 5 * ((row + ids + weights) + (row + weights) + row + 2 * row)
    assert before["bytes_sent"] == [per_peer] * 3 and after["bytes_sent"] == [2 * per_peer] * 3
    waited = torch.tensor(after["seconds_waited"]) - torch.tensor(before["seconds_waited"])
    assert waited[rank.index] == 0
    if rank.index != 2:
        assert awaited == [[2], [2]] and waited[2] > 1.2 > waited[1 - rank.index]
    buffer.recover()
    assert buffer.stats() == after


@on_ranks(2)
def test_statistics_count_replays(gpu):
    buffer, batch = new_buffer(gpu), Decoding(gpu, tokens=3, topk=4)
    batch.send(buffer, use_fp8=True)
    graph, _ = captured(lambda: batch.send(buffer, use_fp8=True))
    for _ in range(6):
        graph.replay()
    buffer.check()
    assert buffer.stats()["calls"] == {"low_latency_dispatch": 7}
    assert buffer.stats()["bytes_sent"] == [7 * 3 * (2048 + 4 * 16)] * 2
