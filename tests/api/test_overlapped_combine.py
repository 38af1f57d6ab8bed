"""A low-latency combine that starts before a GEMM has written its rows."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding, captured, masks
from support import SHORT, assert_same, new, on_ranks, raises_promptly

BLOCK, DONE = 3, 5
in_both_forms = pytest.mark.parametrize("form", ["by expert", "by block"])


class SlowGemm:
    """Writes the blocks of rows from the last to the first, and signals those that hold a row."""

    def __init__(self, batch, rows, counts, form):
        self._rows, self.x = batch.experts(rows), torch.full_like(rows, torch.nan)
        self._size = BLOCK if form == "by block" else rows.shape[1]
        firsts = torch.arange(0, rows.shape[1], self._size, device=rows.device)
        self._wanted = (firsts < counts[:, None]).int() * DONE
        self.signals = torch.ones_like(self._wanted)
        self.options = {"overlap": True, "x": self.x}
        if form == "by block":
            self.options |= {"comp_signal": self.signals.flatten(), "packed_recv_count": counts}
            self.options |= {"block_m": BLOCK, "threshold": DONE, "num_sms": 2}
        else:
            self.options["src_signals"] = self.signals[:, 0].view(torch.uint32)
            self.options["src_signal_expect_value"] = DONE

    def run(self, pause):
        for expert in reversed(range(len(self.x))):
            for block in reversed(range(self.signals.shape[1])):
                rows = expert, slice(block * self._size, (block + 1) * self._size)
                pause()
                self.x[rows] = self._rows[rows]
                self.signals[expert, block] = self._wanted[expert, block]


def beside(gemm, combine):
    """Returns what `combine` does, which starts while the GEMM runs."""
    if not gemm.x.is_cuda:
        thread = threading.Thread(target=gemm.run, args=[lambda: time.sleep(0.01)])
        thread.start()
        result = combine()
        thread.join()
        return result
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    gemm.run(lambda: torch.cuda._sleep(2_000_000))
    with torch.cuda.stream(other):
        result = combine()
    torch.cuda.current_stream().wait_stream(other)
    return result


def overlapped_step(buffer, batch, form, has_hook):
    rows, counts, handle, _, _ = batch.send(buffer)
    gemm, given = SlowGemm(batch, rows, counts, form), (batch.ids, batch.weights, handle)
    x = gemm.options.pop("x")
    sums, _, hook = beside(
        gemm,
        lambda: buffer.low_latency_combine(x, *given, return_recv_hook=has_hook, **gemm.options),
    )
    if has_hook:
        hook()
    return sums


@in_both_forms
@pytest.mark.parametrize("nodes", [1, 2])
@on_ranks(3)
def test_rows_are_sent_only_once_they_are_signalled(anywhere, form, nodes):
    buffer = new(anywhere, "Buffer", node_id=anywhere.index % nodes)
    for has_hook in (True, False, True):
        batch = Decoding(anywhere, 2 + anywhere.index, 2304, topk=3, max_tokens=4, seed=has_hook)
        batch.ids[batch.ids == 1] = -1  # An expert without rows gets no signal.
        assert_same(overlapped_step(buffer, batch, form, has_hook), batch.weighted())
    buffer.check()


@in_both_forms
@on_ranks(2)
def test_a_graph_waits_for_each_replays_signals(gpu, form):
    buffer, batch = new(gpu, "Buffer"), Decoding(gpu, 4, max_tokens=4)
    overlapped_step(buffer, batch, form, True)
    graph, sums = captured(lambda: overlapped_step(buffer, batch, form, True))
    for seed in range(1, 4):
        batch.become(Decoding(gpu, 4, max_tokens=4, seed=seed))
        graph.replay()
        assert_same(sums, batch.weighted())


@pytest.mark.parametrize("nodes", [1, 2])
@on_ranks(3)
def test_rows_leave_while_the_gemm_still_runs(gpu, nodes):
    """The first expert's are spoilt before the last expert has its signal."""
    buffer, batch = new(gpu, "Buffer", node_id=gpu.index % nodes), Decoding(gpu, topk=6)
    rows, counts, handle, _, _ = batch.send(buffer)
    gemm = SlowGemm(batch, rows, counts, "by expert")
    x, signals = gemm.options.pop("x").copy_(batch.experts(rows)), gemm.signals
    signals[0] = DONE
    assert counts[0] > 0 and counts[-1] > 0
    dist.barrier(gpu.group)

    def run(pause):
        for _ in range(100):
            pause()
        x[0] = torch.nan
        signals.fill_(DONE)

    gemm.run, options = run, gemm.options | {"num_sms": 1, "return_recv_hook": True}
    given = x, batch.ids, batch.weights, handle
    sums, _, hook = beside(gemm, lambda: buffer.low_latency_combine(*given, **options))
    hook()
    assert_same(sums, batch.weighted())


@on_ranks(2, fresh=False)
def test_a_warp_may_have_more_rows_than_it_can_watch(anywhere):
    buffer, batch = new(anywhere, "Buffer"), Decoding(anywhere, 300, 16, topk=4, max_tokens=300)
    rows, counts, handle, _, _ = batch.send(buffer)
    signals = {"src_signals": torch.ones_like(counts), "src_signal_expect_value": 1}
    sums = batch.collect(buffer, rows, handle, overlap=True, num_sms=1, **signals)[0]
    assert_same(sums, batch.weighted())


def combine_without_a_signal(rank, buffer, batch):
    rows, counts, handle, _, _ = batch.send(buffer)
    signals = torch.ones_like(counts)
    signals[1] += rank.index == 1
    options = {"overlap": True, "src_signals": signals, "src_signal_expect_value": 1}
    sums = batch.collect(buffer, rows, handle, **options)[0]
    buffer.check()
    return sums


@on_ranks(3)
def test_a_signal_that_never_comes_ends_in_a_report(anywhere):
    patient, batch = new(anywhere, "Buffer"), Decoding(anywhere, topk=6)
    batch.decode(patient)
    buffer = new(anywhere, "Buffer", timeout=SHORT if anywhere.index == 1 else 2 * SHORT)
    with raises_promptly(ep.PeerTimeout, "its GEMM has not signalled all rows") as caught:
        combine_without_a_signal(anywhere, buffer, batch)
    assert caught.value.missing_ranks == [1]
    dist.barrier(anywhere.group)
    patient.recover()
    batch.decode(patient)


@on_ranks(3)
def test_peers_that_mask_go_on_without_that_rank(rank):
    batch = Decoding(rank, topk=6)
    batch.decode(new(rank, "Buffer", on_timeout="mask"))
    buffer = new(rank, "Buffer", on_timeout="mask", timeout=SHORT / 2)
    if rank.index == 1:
        with raises_promptly(ep.PeerTimeout, "its GEMM has not signalled all rows"):
            combine_without_a_signal(rank, buffer, batch)
    else:
        assert_same(combine_without_a_signal(rank, buffer, batch), batch.weighted(masked=[1]))
        assert masks(buffer, rank) == [0, 1, 0]


@on_ranks(2)
def test_without_overlap_the_other_arguments_are_ignored_and_with_it_checked(rank):
    buffer, batch = new(rank, "Buffer"), Decoding(rank)
    rows, counts, handle, _, _ = batch.send(buffer)
    unused = {"overlap": False, "src_signals": None, "src_signal_expect_value": 0, "block_m": 0}
    assert_same(batch.collect(buffer, rows, handle, **unused)[0], batch.weighted())
    for wrong, said in [
        ({}, "either src_signals or comp_signal"),
        ({"src_signals": counts.long()}, "src_signals must be int32 or uint32"),
        (
            {"comp_signal": counts, "block_m": 4},
            "comp_signal must be contiguous and have at least 8",
        ),
        ({"comp_signal": counts, "block_m": 0}, "block_m must be at least 1"),
        ({"src_signals": counts, "x": rows.mT.contiguous().mT}, "before the GEMM has written it"),
    ]:
        with raises_promptly(ep.ArgumentError, said):
            batch.collect(buffer, rows, handle, overlap=True, **wrong)
