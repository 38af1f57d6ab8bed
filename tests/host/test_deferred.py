"""What each half of a deferred call launches, and where. Needs no GPU."""

from unittest import mock

import pytest

import deep_ep_fast as ep
import stub_cuda
from deep_ep_fast.cuda.launcher import Launcher
from faults import meet
from support import Batch, assert_same, logged, on_ranks, raises_promptly

pytestmark = pytest.mark.busy

LATER = {"async_with_compute_stream": True, "defer_epilogue": True}


def launches(call):
    """Each kernel with its stream, and the call's result."""
    gpu = stub_cuda.install()
    gpu.take_events()
    result = call()
    return [(one["name"], one["stream"]) for one in gpu.take_events() if one.get("blocks")], result


def send(buffer, batch, **options):
    return buffer.dispatch(batch.x, **{"topk_idx": batch.ids, "num_experts": 4} | LATER | options)


@pytest.mark.parametrize("cause", ["wait", "another call", "check"])
@on_ranks(2)
def test_a_dispatch_sends_its_counts_at_once_and_its_rows_when_it_must(stub, cause):
    buffer, batch = stub_cuda.EPBuffer(stub.group), Batch(stub)
    comm = buffer._session.stream().stream_id
    with mock.patch.object(Launcher, "await_request", side_effect=AssertionError("it has waited")):
        first, event = launches(lambda: send(buffer, batch))
    assert first == [("plan", comm)]
    causes = {"wait": event.wait, "another call": buffer.barrier, "check": buffer.check}
    second, results = launches(causes[cause])
    assert second[:2] == [("scatter", comm), ("expand", comm)]
    if cause != "wait":
        third, results = launches(event.wait)
        assert third == []
    assert_same(buffer.combine(results[0], results[3])[0], batch.dense())


@on_ranks(2)
def test_the_sum_with_a_bias_runs_where_the_caller_waits_and_follows_no_later_call(stub):
    buffer, batch, gpu = stub_cuda.EPBuffer(stub.group), Batch(stub), stub_cuda.install()
    rows, _, _, handle = send(buffer, batch).wait()
    comm = buffer._session.stream().stream_id
    first, event = launches(lambda: buffer.combine(rows, handle, bias=batch.x, **LATER))
    assert first == [
        (name, comm) for name in ("address_returns", "plan", "scatter", "index_returns")
    ]
    with raises_promptly(ep.ArgumentError):  # It leaves another outcome behind.
        send(buffer, batch, topk_idx=batch.ids + 4).wait()
    later = send(buffer, batch)
    gpu.stream, gpu.recorded = 77, []
    gpu.take_events()
    sums, _ = event.wait()
    steps = [(one["name"], one["stream"]) for one in gpu.take_events()]
    gpu.stream = 0
    assert steps == [("wait", 77), ("wait", 77), ("sum_returns", 77)]
    # The returned rows, their metadata, the table of terms, and the bias.
    kept = {address for address, stream in gpu.recorded if stream == 77}
    assert len(kept) == 4 and batch.x.data_ptr() in kept
    assert_same(sums, batch.dense() + batch.x)
    later.wait()


@on_ranks(2)
def test_another_stream_that_waits_for_a_dispatch_keeps_its_handles_memory(stub):
    gpu, event = stub_cuda.install(), send(stub_cuda.EPBuffer(stub.group), Batch(stub))
    gpu.stream = 77
    handle, gpu.stream = event.wait()[3], 0
    assert (handle._routes.sent.data_ptr(), 77) in gpu.recorded


@on_ranks(2)
def test_a_hybrid_dispatch_that_blocks_is_not_captured(stub):
    buffer, batch = stub_cuda.HybridEPBuffer(stub.group, 2048, 4, 2), Batch(stub)
    given = {"hidden": batch.x, "topk_idx": batch.ids, "num_of_experts": 4}
    for budget in (None, 16):
        with stub_cuda.install().capturing(), raises_promptly(ep.ArgumentError, "non_blocking"):
            buffer.dispatch_with_permute(**given, num_permuted_tokens=budget)


@on_ranks(2)
def test_an_error_is_kept_for_its_own_wait(stub):
    buffer, batch = stub_cuda.EPBuffer(stub.group), Batch(stub)
    bad = send(buffer, batch, topk_idx=batch.ids + 4 * stub.index)
    with logged() as messages:
        rows, _, _, handle = send(buffer, batch).wait()
    assert "its wait will raise" in messages[0]
    assert_same(buffer.combine(rows, handle)[0], batch.dense())
    with raises_promptly(ep.ArgumentError, "on rank 1: topk_idx[0, 0]"):
        bad.wait()


@on_ranks(2)
def test_graphs_keep_out_from_between_the_halves(stub):
    buffer, batch, gpu = stub_cuda.EPBuffer(stub.group), Batch(stub), stub_cuda.install()
    fixed = {"do_cpu_sync": False, "num_max_tokens_per_rank": 600}
    event = send(buffer, batch)
    with gpu.capturing(), raises_promptly(ep.ArgumentError, "Wait for it before capturing"):
        send(buffer, batch, **fixed)
    assert len(event.wait()) == 4
    with gpu.capturing():
        send(buffer, batch, **fixed).wait()
    kernels, event = launches(lambda: send(buffer, batch))
    assert [name for name, _ in kernels] == ["plan", "scatter", "expand"] and event.wait()


@on_ranks(2)
def test_a_rank_that_never_waits_is_named(stub):
    stub_cuda.EPBuffer(stub.group)
    buffer = stub_cuda.EPBuffer(stub.group, timeout=2)
    event = send(buffer, Batch(stub))
    if stub.index == 0:
        with raises_promptly(ep.PeerTimeout, "for rank 1", "inside the call", "defer_epilogue"):
            event.wait(), buffer.check()
    meet(stub, "done", range(2))


@on_ranks(2)
def test_a_wait_after_destroy_says_so(stub):
    buffer, batch = stub_cuda.EPBuffer(stub.group), Batch(stub)
    rows, _, _, handle = send(buffer, batch).wait()
    events = buffer.combine(rows, handle, bias=batch.x, **LATER), send(buffer, batch)
    meet(stub, "sent", range(2))
    buffer.destroy()
    for event in events:
        with raises_promptly(ep.EPError, "destroyed before the wait"):
            event.wait()
