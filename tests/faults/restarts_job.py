"""Under torchrun. In the first attempt, rank 1 dies while rank 0 is inside Buffer()."""

import os
import time

import torch
import torch.distributed as dist

import deep_ep_fast as ep
from deep_ep_fast.runtime.mpi import unregistered_gloo_group

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
# Gloo can trip over the addresses of an earlier attempt, so it alone gets keys of its own.
gloo = unregistered_gloo_group(dist.PrefixStore(attempt, store), rank, size, store.timeout)
group = dist.ProcessGroup(store, rank, size)
cpu = torch.device("cpu")
group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, gloo._get_backend(cpu))
if (attempt, rank) == ("0", 1):
    time.sleep(0.5)
    os._exit(1)
ep.ElasticBuffer(group, timeout=10).barrier()
os.write(1, f"rank {rank} met in attempt {attempt}\n".encode())
