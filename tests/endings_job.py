"""A job whose rank 0 hosts the store. Takes a size, a port and an ending; prints exit statuses."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import deep_ep_fast as ep

size, port, ending = int(sys.argv[1]), sys.argv[2], sys.argv[3]


def become_a_rank():
    """Forks share the import of torch, and still end as programs do."""
    children = []
    for rank in range(size):
        children.append(os.fork())
        if children[-1] == 0:
            return rank
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
    os._exit(0)


def start():
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    buffer = ep.Buffer(pairs[rank // 2], backend="reference")
    decode(buffer)
    dist.barrier()
    return buffer


def decode(buffer):
    buffer.low_latency_dispatch(torch.ones(1, 8), torch.zeros(1, 1, dtype=torch.int64), 1, 2)


def load_batch():
    time.sleep(60)


rank = become_a_rank()
buffer = start()
if ending == "starts again":
    for _ in range(2):
        del buffer
        dist.destroy_process_group()
        time.sleep(rank)  # Torch itself needs the old store to be gone first.
        buffer = start()
elif ending == "is interrupted":
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    load_batch() if rank == 1 else decode(buffer)
elif ending == "catches":
    try:
        raise KeyError("no such batch")
    except KeyError:
        buffer.destroy()
elif ending == "exits with 3" and rank == 1:
    if os.fork() == 0:
        buffer.destroy()
        os._exit(0)
    os.wait()
    sys.exit(3)
time.sleep(1.5 * (rank > 0))  # The others outlive the store.
if ending == "raises" and rank == 1:
    raise KeyError("no such batch")
