"""Many calls back to back, with ranks out of step. A result that moves is a race."""

import random
import subprocess
import sys
import time
from pathlib import Path
from shutil import which

import pytest
import torch

import deep_ep_fast as ep
from support import Batch, assert_same, dawdle, new_buffer, on_ranks, variables


@on_ranks(4)
def test_delays_change_no_bit(rank):  # DeepEP#560
    buffer, batch, own = new_buffer(rank), Batch(rank, tokens=64, topk=6), random.Random(rank.index)
    batch.x = torch.randn(batch.x.shape, device=rank.device)
    first = None
    for _ in range(20):
        dawdle(own, rank)
        rows, *_, handle, _ = batch.dispatch(buffer)
        time.sleep(own.random() * 2e-3)
        combined = buffer.combine(rows * (1.1 + rank.index), handle)[0]
        first = first or (rows, combined)
        assert_same(rows, first[0])
        assert_same(combined, first[1])


@on_ranks(8, timeout=400)
def test_ten_thousand_round_trips_with_changing_shapes(gpu):
    with variables(arena_bytes=(1 << 30, 8 << 20, 1 << 30, 0)[gpu.index % 4]):
        buffer = new_buffer(gpu)
    reference = new_buffer(gpu, backend="reference")
    common, own = random.Random(0), random.Random(1 + gpu.index)
    cases = []
    for seed in range(41):
        hidden, topk = common.choice([8, 100, 1024, 2880, 7168]), common.choice([1, 2, 8])
        batch = Batch(gpu, own.choice([0, 1, own.randrange(200)]), hidden, 32, topk, seed=seed)
        batch.x = torch.randn(batch.x.shape, device=gpu.device).bfloat16()
        routing = batch.routing(reference)
        rows, ids, weights, _, handle, _ = reference.dispatch(**routing)
        sums = reference.combine(rows * 3, handle, weights)[:2]
        cases.append((routing, (rows, ids, *sums)))

    wrong = torch.zeros((), dtype=torch.int64, device=gpu.device)
    for _ in range(10_000):
        routing, wanted = common.choice(cases)
        worst = common.choice([0, 1600])
        config = ep.Config(own.choice([1, 3, 16]), 6, own.choice([1, 8, 256]))
        dawdle(own, gpu)
        rows, ids, weights, _, handle, _ = buffer.dispatch(
            **routing, num_worst_tokens=worst, config=config
        )
        outputs = rows * 3
        received = rows[: len(wanted[0])].clone()
        if own.random() < 0.5:
            outputs = rows.copy_(outputs)
        dawdle(own, gpu)
        sums = buffer.combine(outputs, handle, weights, config=config)[:2]
        for got, right in zip((received, ids[: len(received)], *sums), wanted, strict=True):
            wrong += (got != right).sum()
    buffer.check()
    assert wrong == 0


@on_ranks(8)
def test_reused_shared_memory_never_leaks_into_a_sum(gpu):  # DeepEP#621
    buffer, batch = new_buffer(gpu), Batch(gpu, 1024, 7168, experts=256, topk=8)
    batch.x = (batch.x > 0).bfloat16()
    batch.ids[::2] = torch.arange(8)
    rows, *_, handle, _ = batch.dispatch(buffer)
    wanted, inputs, wrong = batch.dense(), (rows, rows.clone()), 0
    for repeat in range(1000):
        wrong += (buffer.combine(inputs[repeat % 2], handle)[0] != wanted).sum()
    assert wrong == 0


@pytest.mark.gpu
@pytest.mark.skipif(not which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("caching", [True, False], ids=["arena", "exact allocations"])
def test_memcheck_is_clean(caching, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))  # No daemon there: no MPS.
    if not caching:  # Otherwise an overrun lands in torch's cache, unseen.
        monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    script = Path(__file__).with_name("small_cases.py")
    options = "--tool memcheck --target-processes all --kernel-name kns=deep_ep --error-exitcode 9"
    run = subprocess.run(
        ["compute-sanitizer", *options.split(), sys.executable, script],
        capture_output=True,
        text=True,
        timeout=200,
    )
    output = run.stdout + run.stderr
    assert run.returncode == 0, output[-4000:]
    assert "cases passed" in output and "ERROR SUMMARY: 0 errors" in output
