"""The DeepEP classes of vLLM and SGLang serve, unedited, and give a dense model's exact results."""

import gc
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
import late_network
from deep_ep_conformance import RankPool
from engines import start_worker, wheels
from faults import eventually
from support import TIMEOUT, on_ranks, variables

pytestmark = pytest.mark.skipif(
    wheels.find() is None,
    reason="`make setup` has not unpacked the engines (they need Python 3.11)",
)

RANKS = 4
VLLM_THROUGHPUT, VLLM_LOW_LATENCY = "vllm deepep_high_throughput", "vllm deepep_low_latency"
VLLM_V2, SGLANG, SGLANG_V2 = "vllm deepep_v2", "sglang deepep", "sglang deepep_v2"
BACKENDS = VLLM_THROUGHPUT, VLLM_LOW_LATENCY, VLLM_V2, SGLANG, SGLANG_V2
DEPLOYMENTS = [
    (VLLM_THROUGHPUT, "bf16", ""),
    (VLLM_THROUGHPUT, "fp8", ""),
    (VLLM_LOW_LATENCY, "bf16", ""),
    (VLLM_LOW_LATENCY, "fp8", ""),
    (VLLM_LOW_LATENCY, "ue8m0", ""),
    (VLLM_LOW_LATENCY, "nvfp4", ""),
    (VLLM_V2, "bf16", "multiple_reduction"),
    (VLLM_V2, "fp8", ""),
    (VLLM_V2, "mxfp8", ""),
    (VLLM_V2, "bf16", "expand"),
    (VLLM_V2, "mxfp8", "expand multiple_reduction"),
    (VLLM_V2, "fp8", "expand cpu_sync"),
    (SGLANG, "bf16", ""),
    (SGLANG, "fp8", ""),
    (SGLANG, "ue8m0", ""),
    (SGLANG, "nvfp4", ""),
    (SGLANG, "nvfp4 per token", ""),
    (SGLANG, "fp8", "overlaps_combine"),  # With a signal for each block of rows.
    (SGLANG, "nvfp4", "overlaps_combine"),  # With one for each expert.
    (SGLANG, "ue8m0", "overlaps_combine"),  # On another stream, but after the GEMM.
    (SGLANG_V2, "bf16", ""),
    (SGLANG_V2, "fp8", ""),
    (SGLANG_V2, "ue8m0", ""),
    (SGLANG_V2, "mxfp8", ""),
]
MASK_SECONDS = 2


def settings(backend):
    return {"DEEP_EP_FAST_BACKEND": backend, "DEEP_EP_FAST_TIMEOUT": str(TIMEOUT)}


@pytest.fixture(scope="module")
def cpu_ranks():
    """Not those of the other tests, since the engines change their process for good."""
    environment = settings("reference") | {"CUDA_VISIBLE_DEVICES": ""}
    with RankPool(RANKS, environment=environment) as pool:
        yield pool


@pytest.fixture(scope="module")
def gpu_ranks(shared_gpu):
    with RankPool(RANKS, "cuda", environment=settings("fast")) as pool:
        yield pool


def serve_and_shut_down(worker):
    worker.start_up()
    worker.serve()
    dist.barrier(worker.rank.group)
    worker.shut_down()


@pytest.mark.busy
@pytest.mark.parametrize(("backend", "payload", "flags"), DEPLOYMENTS)
@on_ranks(RANKS)
def test_an_engine_serves(rank, backend, payload, flags):
    options = dict.fromkeys(flags.split(), True)
    if rank.device.type == "cuda" and payload == "fp8":  # V2 has another way for up to 512 tokens.
        options |= {VLLM_V2: {"graphs": (600, 24)}, SGLANG_V2: {"prefill": 128}}.get(backend, {})
    serve_and_shut_down(start_worker(rank, backend, payload, **options))


@pytest.mark.busy
@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(RANKS)
def test_an_engine_serves_on_two_nodes(rank, backend):
    network = late_network.in_place() if rank.device.type == "cuda" else nullcontext()
    with variables(ranks_per_node=RANKS // 2), network:
        worker = start_worker(rank, backend)
        assert ep.get_physical_domain_size(rank.group) == (2, 2)
        serve_and_shut_down(worker)


@pytest.mark.busy
@pytest.mark.parametrize("backend", [VLLM_LOW_LATENCY, SGLANG_V2])
@on_ranks(RANKS)
def test_an_engine_grows_and_shrinks(rank, backend):
    """Each new buffer is built while the old one lives. vLLM then destroys it; SGLang drops it."""
    worker, groups = None, []
    for members in ([0, 1], [0, 1, 2, 3], [1, 2, 3]):
        groups.append(dist.new_group(members))
        old, worker = worker, None
        if rank.index in members:
            place = {"index": members.index(rank.index), "count": len(members), "group": groups[-1]}
            worker = start_worker(replace(rank, **place), backend)
        if old and backend == VLLM_LOW_LATENCY:
            old.shut_down()
        del old
        if worker:
            worker.start_up()
            worker.step([3] * len(members))
            worker.replay(worker.sizes.graphs[0])
    if worker:
        worker.shut_down()
    dist.barrier(rank.group)
    for group in groups:
        dist.destroy_process_group(group)


def start_impatient_worker(rank, backend, **options):
    with variables(timeout=MASK_SECONDS, startup_timeout=TIMEOUT):
        worker = start_worker(rank, backend, graphs=(8,), **options)
    dist.barrier(rank.group)
    worker.start_up()
    return worker


@on_ranks(RANKS)
def test_vllm_readmits_a_late_rank_and_goes_on_without_a_dead_one(rank):
    worker, last = start_impatient_worker(rank, VLLM_LOW_LATENCY, fault_tolerance=True), RANKS - 1
    manager = worker.manager

    def miss_the_last_rank():
        assert not manager.query_fault()
        if rank.index != last:
            worker.replay(8, without_rank=last)
            assert manager.query_fault() and worker.masked_ranks() == [last]
        dist.barrier(rank.group)

    miss_the_last_rank()
    worker.retry(1)
    assert worker.masked_ranks() == []
    worker.replay(8)
    worker.step([5, 6, 7, 8], in_halves=True)

    miss_the_last_rank()
    if rank.index != last:
        worker.retry(2, dead_ranks=[last])
        for in_halves in (False, True):
            worker.replay(8, in_halves, without_rank=last)
            worker.step([9, 0, 4, 0], in_halves=in_halves, without_rank=last)
        assert not manager.query_fault() and worker.masked_ranks() == [last]
        worker.buffer.check()
    dist.barrier(rank.group)
    worker.shut_down()


@pytest.mark.parametrize("backend", [SGLANG, SGLANG_V2])
@on_ranks(RANKS)
def test_sglang_decodes_on_without_a_silent_rank(rank, backend):
    """SGLang has no masks for these backends, so the library's variable turns them on."""
    with variables(on_timeout="mask"):
        worker, silent = start_impatient_worker(rank, backend, prefill=40), 2
    worker.replay(8)
    if rank.index != silent:
        for _ in range(2):
            worker.replay(8, without_rank=silent)
            worker.step([9, 0, 0, 4], without_rank=silent)
        worker.buffer.check()
    dist.barrier(rank.group)
    worker.shut_down()


def allocation_at(address):
    """Its start and size as the driver knows them, or None if this process has none there."""
    from cuda.bindings import driver

    status, start, size = driver.cuMemGetAddressRange(address)
    return (int(start), int(size)) if status == driver.CUresult.CUDA_SUCCESS else None


def pooled_segments():
    """The pool of each segment that torch keeps in a pool of its own, by address."""
    gc.collect()
    torch.cuda.empty_cache()
    pools = {one["address"]: tuple(one["segment_pool_id"]) for one in torch.cuda.memory_snapshot()}
    return {address: pool for address, pool in pools.items() if any(pool)}


def allocations_of(worker, other_pools):
    """The library's. The card's free memory would also count what other processes do."""
    fast, index = worker.buffer._session.fast, worker.rank.index
    addresses = [fast.launcher.endpoint.staging()[index]]
    addresses += [one.addresses[index] for one in fast.low_latency.recv_buffers._buffers]
    addresses += [address for address, pool in pooled_segments().items() if pool not in other_pools]
    return dict(map(allocation_at, addresses))


@pytest.mark.parametrize(
    ("backend", "is_skewed"), [*((one, one != SGLANG_V2) for one in BACKENDS), (SGLANG_V2, True)]
)
@on_ranks(RANKS)
def test_memory_stays_as_after_start_up_and_all_comes_back(gpu, backend, is_skewed):
    """Skew brings a rank more expanded rows than the profile run did. That takes a fixed arena."""
    fixed = (
        {"arena_fixed": 1, "arena_bytes": 400 << 20} if is_skewed and backend == SGLANG_V2 else {}
    )
    with variables(**fixed):
        serve_after_a_profile_run(gpu, backend, is_skewed)


def serve_after_a_profile_run(gpu, backend, is_skewed):
    earlier_pools = [*pooled_segments().values()]
    sizes = {"prefill": 512 if backend == SGLANG_V2 else 4096}  # Its decode has room for a prefill.
    worker = start_worker(gpu, backend, graphs=(512 if backend == VLLM_V2 else 128, 8), **sizes)
    most = worker.sizes.prefill
    worker.step([most] * RANKS, is_prefill=True)  # A profile run has more than two layers.
    worker.start_up()
    torch.cuda.empty_cache()  # As the engines do before they measure what is left.
    held = worker.buffer.stats()["bytes_held"]
    worker.serve()
    for share in (0.7, 1, 0.1, 0.4, 1, 0.05, 0.95):
        counts = [int(share * most) - other for other in range(RANKS)]
        worker.step(counts, is_prefill=True, is_skewed=is_skewed)
    now = worker.buffer.stats()["bytes_held"]
    assert now == held, f"{held} has grown to {now}"

    allocations = allocations_of(worker, [*earlier_pools, tuple(worker.graph_pool)])
    assert sum(allocations.values()) >= sum(held.values()) > 0, (allocations, held)
    worker.shut_down()
    del worker  # Its layers keep their last handles.
    gc.collect()
    torch.cuda.empty_cache()
    eventually(lambda: not any(map(allocation_at, allocations)))
    dist.barrier(gpu.group)
