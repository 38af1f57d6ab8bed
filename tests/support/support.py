"""What tests share. Most of them run a function, named for what it does, on each rank of a pool."""

import functools
import inspect
import logging
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep_fast as ep
import stub_cuda
from deep_ep_fast import routes
from deep_ep_fast.cuda import decode, stages, throughput
from deep_ep_fast.runtime import comparison

TIMEOUT, SHORT = 30, 1
SHARED_GROUP = "shared"
_POOLS = {  # By the name of a test's first parameter.
    "rank": "pool",
    "anywhere": "any_pool",
    "gpu": "gpu_pool",
    "cpu": "cpu_pool",
    "stub": "stub_ranks",
    "world": "world_pool",
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def on_ranks(num_ranks, fresh=True, timeout=120):
    """Turns `test(rank, ...)` into a test that runs it on each rank of `pool` (or `gpu_pool`).

    Ranks find the function by name, as they do any other.
    """

    def decorate(body):
        pool_name, *others = inspect.signature(body).parameters
        pool_name = _POOLS[pool_name]

        @functools.wraps(body)
        def test(**fixtures):
            arguments = [fixtures[name] for name in others]
            key = None if fresh else SHARED_GROUP
            fixtures[pool_name].run(
                _call_body, test, *arguments, num_ranks=num_ranks, group_key=key, timeout=timeout
            )

        kind = inspect.Parameter.KEYWORD_ONLY
        names = [pool_name, *others]
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return pytest.mark.gpu(test) if pool_name == "gpu_pool" else test

    return decorate


def _call_body(rank, test, *arguments):
    test.__wrapped__(rank, *arguments)


def subgroup(rank, indices):
    """A gloo group of those ranks of `rank.group`. Only they call this."""
    ranks = dist.get_process_group_ranks(rank.group)
    # torch would name it by the number of groups that a process has, which differs in a pool.
    name = f"{rank.group.group_name}/{indices}"
    with mock.patch.object(dist.distributed_c10d, "_hash_ranks_to_str", return_value=name):
        members = [ranks[index] for index in indices]
        return dist.new_group(members, backend="gloo", use_local_synchronization=True)


def options_for(rank):
    """On a GPU these demand the fast path, so that a fallback cannot pass for it."""
    return {"backend": "fast" if rank.device.type == "cuda" else "reference", "timeout": TIMEOUT}


def new(rank, name, *arguments, **options):
    """A buffer of that class, also on the stub driver."""
    if "STUB_DRIVER" in os.environ:
        return getattr(stub_cuda, name)(rank.group, *arguments, **options)
    return getattr(ep, name)(rank.group, *arguments, **options_for(rank) | options)


def new_buffer(rank, *arguments, **options):
    return ep.Buffer(rank.group, *arguments, **options_for(rank) | options)


def new_elastic_buffer(rank, *arguments, **options):
    return ep.ElasticBuffer(rank.group, *arguments, **options_for(rank) | options)


class Batch:
    """One rank's tokens. Small integers, so that every sum is exact in every type."""

    def __init__(
        self, rank, tokens=4, hidden=2048, experts=None, topk=2, dtype=torch.bfloat16, seed=0
    ):
        generator = torch.Generator(rank.device).manual_seed(1000 * seed + rank.index)
        drawn = {"generator": generator, "device": rank.device}
        self.num_ranks, self.num_experts = rank.count, experts or 2 * rank.count
        self.x = torch.randint(-8, 9, (tokens, hidden), dtype=torch.int8, **drawn).to(dtype)
        self.weights, self.ids = torch.rand(tokens, self.num_experts, **drawn).topk(topk)

    def routing(self, buffer, **changes):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(self.ids, self.num_experts)
        return {
            "x": self.x,
            "num_tokens_per_rank": per_rank,
            "is_token_in_rank": in_rank,
            "num_tokens_per_expert": per_expert,
            "topk_idx": self.ids,
            "topk_weights": self.weights,
            **changes,
        }

    def dispatch(self, buffer, **changes):
        return buffer.dispatch(**self.routing(buffer, **changes))

    def fan_out(self):
        """[T, 1]: how many ranks get each token."""
        owners = self.ids // (self.num_experts // self.num_ranks)
        ranks = torch.arange(self.num_ranks, device=owners.device)
        return (owners[:, :, None] == ranks).any(1).sum(1, keepdim=True)

    def dense(self):
        """What identity experts combine to."""
        return self.x * self.fan_out()

    def round_trip(self, buffer, **changes):
        rows, _, weights, _, handle, _ = self.dispatch(buffer, **changes)
        combined, combined_weights, _ = buffer.combine(rows, handle, weights)
        buffer.check()
        assert_same(combined, self.dense())
        assert_same(combined_weights, self.weights * (self.ids >= 0))


class Ops(TorchDispatchMode):
    """Records the torch operators that run inside."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        self.seen.append(operator)
        return operator(*arguments, **keywords or {})


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (got.shape, wanted.shape)
    assert torch.equal(got, wanted), f"{int((got != wanted).sum())} of {got.numel()} differ"


def assert_can_still_compute(rank):
    ones = torch.ones(8, 8, device=rank.device)
    assert (ones @ ones).sum() == 512


@contextmanager
def raises_promptly(error_class, *fragments, within=TIMEOUT / 2):
    """The error must name its cause, and come without waiting for the timeout."""
    start = time.monotonic()
    with pytest.raises(error_class) as caught:
        yield caught
    assert type(caught.value) is error_class, repr(caught.value)
    for fragment in fragments:
        assert fragment in str(caught.value), f"{fragment!r} is not in: {caught.value}"
    assert time.monotonic() - start < within


@contextmanager
def logged(level=logging.WARNING):
    """Collects the library's messages."""
    messages, handler = [], logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("deep_ep_fast").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("deep_ep_fast").removeHandler(handler)


def impatient_buffer(rank):
    """Only the first buffer has to wait for start-up."""
    new_buffer(rank)
    return new_buffer(rank, timeout=SHORT)


def times_out(*fragments):
    return raises_promptly(ep.PeerTimeout, *fragments, within=SHORT + 5)


def dawdle(chance, rank):
    if chance.random() < 0.05:
        time.sleep(chance.random() * 1e-3)
    if rank.device.type == "cuda" and chance.random() < 0.2:
        torch.cuda._sleep(chance.randrange(400_000))


def with_id(batch, value):
    ids = batch.ids.clone()
    ids[2, 1] = value
    return ids


def wide(tensor, *shape):
    """Of any size, without taking memory."""
    return tensor.new_zeros(()).expand(shape)


def variables(**values):
    named = {f"DEEP_EP_FAST_{name.upper()}": str(value) for name, value in values.items()}
    return mock.patch.dict(os.environ, named)


def is_reachable(buffer, tensor):
    """Whether peers read and write this tensor in place."""
    return buffer._session.fast.launcher.endpoint.is_reachable(tensor.data_ptr(), tensor.nbytes)


def settle_arena(buffer, batch):
    """Peers map a new segment in the call after it appears, and confirm it in the next."""
    for _ in range(3):
        batch.round_trip(buffer)


@contextmanager
def few_decode_tokens(pool, count):
    """Small generated cases then have a large M, and often too many tokens on some rank."""
    before = routes.MAX_DECODE_TOKENS
    pool.run(_set_decode_tokens, count)
    try:
        yield
    finally:
        pool.run(_set_decode_tokens, before)


def _set_decode_tokens(_rank, count):
    for module in (routes, decode, throughput, comparison):
        module.MAX_DECODE_TOKENS = count
    routes.layout_for.cache_clear()


@contextmanager
def without_peer_atomics(pool):
    """New groups then get the kernels for PCIe."""
    pool.run(_set_peer_atomics, False)
    try:
        yield
    finally:
        pool.run(_set_peer_atomics, True)


def _set_peer_atomics(_rank, has_atomics, real=stages.Stages.has_atomics):
    stages.Stages.has_atomics = real if has_atomics else lambda _: False
