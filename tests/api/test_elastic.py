"""`ElasticBuffer`: what generated cases do not reach."""

import pickle

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding
from support import (
    Batch,
    assert_same,
    is_reachable,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    raises_promptly,
    variables,
    with_id,
)

SYNCED = {}
SMALL = {"do_cpu_sync": False, "num_max_tokens_per_rank": 8}  # One kernel, on the fast path.
LARGE = {"do_cpu_sync": False, "num_max_tokens_per_rank": 600}

each_way = pytest.mark.parametrize("way", [SYNCED, SMALL, LARGE], ids=["synced", "small", "large"])


def send(buffer, batch, **changes):
    given = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
    return buffer.dispatch(**given | {"num_experts": batch.num_experts} | changes)


def round_trip(buffer, batch, **changes):
    rows, _, _, handle, _ = send(buffer, batch, **changes)
    combined = buffer.combine(rows, handle)[0]
    buffer.check()
    assert_same(combined, batch.x * batch.ids.shape[1] if handle.do_expand else batch.dense())


def repeated(batch):
    return with_id(batch, batch.ids[2, 0])


MISTAKES = {
    "an id out of range": (lambda b: {"topk_idx": with_id(b, 6)}, ep.ArgumentError, "[2, 1] is 6"),
    "a repeated expert": (lambda b: {"topk_idx": repeated(b)}, ep.ArgumentError, "only once"),
    "no ids": (lambda _: {"topk_idx": None}, ep.ArgumentError, "topk_idx must be"),
    "no expert count": (lambda _: {"num_experts": None}, ep.ArgumentError, "num_experts must be"),
    "too many tokens": (lambda _: {"num_max_tokens_per_rank": 3}, ep.CapacityError, "4 tokens"),
    "a huge alignment": (lambda _: {"expert_alignment": 1 << 40}, ep.CapacityError, "alignment"),
    "a short tally": (
        lambda b: {"cumulative_local_expert_recv_stats": b.ids.new_zeros(1)},
        ep.ArgumentError,
        "shape [2]",
    ),
    "another layout": (lambda _: {"do_expand": False}, ep.RankMismatch, "called elastic dispatch"),
    "other experts": (lambda _: {"num_experts": 12}, ep.RankMismatch, "12 on rank 1"),
    "no weights": (lambda _: {"topk_weights": None}, ep.RankMismatch, "None on rank 1"),
}


@each_way
@on_ranks(3, fresh=False)
def test_one_ranks_mistake_is_every_ranks_error(rank, way):
    buffer, batch, way = new_elastic_buffer(rank), Batch(rank), way | {"do_expand": True}
    for spoil, error_class, said in MISTAKES.values():
        round_trip(buffer, batch, **way)
        with raises_promptly(error_class, "rank 1", said):
            send(buffer, batch, **way | (spoil(batch) if rank.index == 1 else {}))
            buffer.check()
        if "do_cpu_sync" in way:  # Otherwise the buffer stays usable.
            buffer.recover()
    round_trip(buffer, batch, **way)


@pytest.mark.parametrize("theirs", [9, 600])
@on_ranks(2, fresh=False)
def test_without_a_sync_the_token_limits_must_agree(rank, theirs):
    buffer, batch = new_elastic_buffer(rank), Batch(rank)
    round_trip(buffer, batch, **SMALL)
    with raises_promptly(ep.RankMismatch, "num_max_tokens_per_rank", f"{theirs} on rank 1"):
        send(buffer, batch, do_cpu_sync=False, num_max_tokens_per_rank=[8, theirs][rank.index])
        buffer.check()
    buffer.recover()


@pytest.mark.parametrize("rounds", [True, False])
@each_way
@on_ranks(2, fresh=False)
def test_handles_of_different_dispatches_are_refused(rank, way, rounds):
    buffer, batch = new_elastic_buffer(rank, allow_multiple_reduction=rounds), Batch(rank)
    rows, _, _, handle, _ = [send(buffer, batch, do_expand=True, **way) for _ in "12"][rank.index]
    with raises_promptly(ep.RankMismatch, "handles of different dispatches"):
        sums = buffer.combine(rows, handle)[0]
        assert sums.isnan().all()
        buffer.check()
    buffer.recover()


@pytest.mark.parametrize("way", [SMALL, LARGE], ids=["small", "large"])
@on_ranks(2, fresh=False)
def test_a_failed_dispatch_shows_no_rows_and_its_handle_is_refused(gpu, way):
    buffer, batch = new_elastic_buffer(gpu), Batch(gpu)
    round_trip(buffer, batch, **way)
    rows, ids, _, handle, _ = send(buffer, batch, topk_idx=with_id(batch, -2), **way)
    assert (ids == -1).all()
    assert not handle.psum_num_recv_tokens_per_expert.any()
    assert not handle.psum_num_recv_tokens_per_scaleup_rank.any()
    buffer.recover()
    with raises_promptly(ep.ArgumentError, "holds no routes"):
        buffer.combine(rows, handle)
        buffer.check()
    buffer.recover()


@pytest.mark.parametrize("operation", ["dispatch", "cached dispatch", "combine"])
@on_ranks(2)
def test_a_peer_that_fails_after_the_rows_have_moved_spoils_no_result_unseen(gpu, operation):
    """Rank 1 has little to do, and gives up while rank 0's local kernels have yet to finish."""
    buffer = new_elastic_buffer(gpu, allow_multiple_reduction=False)
    buffer._session.fast.max_blocks = 1
    batch = Batch(gpu, (50_000, 1)[gpu.index], hidden=16)
    batch.ids[:] = torch.arange(2)
    # Of cached dispatches, only a compact one has ids.
    rows, _, _, handle, _ = send(buffer, batch, do_expand=operation != "cached dispatch", num_sms=1)
    launcher, num_compared = buffer._session.fast.launcher, 0

    def call():
        if operation == "combine":
            return buffer.combine(rows, handle)[:1]
        if operation == "cached dispatch":
            return buffer.dispatch(batch.x, handle=handle)[:2]
        got, _, weights, fresh, _ = send(buffer, batch, do_expand=True, num_sms=1)
        return got, weights, fresh.psum_num_recv_tokens_per_expert, fresh.recv_src_metadata

    wanted = call()
    for cycles in range(0, 60_000, 5000):
        got = call()
        if gpu.index == 1:
            torch.cuda._sleep(cycles)
            launcher.tell_peers_of_leaving()
        torch.cuda.synchronize()
        if launcher.failure() is None:
            num_compared += 1
            for ours, theirs in zip(got, wanted, strict=True):
                assert_same(ours, theirs)
        dist.barrier(gpu.group)
        buffer.recover()
    assert gpu.index == 1 or num_compared > 0


@pytest.mark.parametrize("do_expand", [False, True])
@each_way
@on_ranks(3, fresh=False)
def test_a_handle_keeps_its_routes_and_serves_either_backend(rank, way, do_expand):
    buffer, batch = new_elastic_buffer(rank), Batch(rank)
    reference, ids = new_elastic_buffer(rank, backend="reference"), batch.ids.clone()
    for first, second in ((buffer, reference), (reference, buffer)):
        rows, local_ids, _, handle, _ = send(first, batch, topk_idx=ids, do_expand=do_expand, **way)
        assert_same(handle.topk_idx, ids)
        assert handle.dst_buffer_slot_idx is not None
        for tensor in (local_ids, *vars(handle).values()):
            if isinstance(tensor, torch.Tensor):
                tensor.fill_(1)
        handle.do_expand, handle.num_experts = not do_expand, 1
        handle = pickle.loads(pickle.dumps(handle))
        again, *_, same, _ = second.dispatch(batch.x, handle=handle)
        assert same is handle
        for received in (rows, again):
            assert_same(
                second.combine(received, handle)[0], batch.x * 2 if do_expand else batch.dense()
            )
    assert send(buffer, batch, topk_idx=ids, do_handle_copy=False)[3].topk_idx is ids


@on_ranks(2, fresh=False)
def test_what_contradicts_a_handle_is_refused(rank):
    buffer, batch = new_elastic_buffer(rank), Batch(rank)
    handle, classic = send(buffer, batch)[3], batch.dispatch(new_buffer(rank))[4]
    for given, said in [
        ({"topk_idx": batch.ids}, "Omit topk_idx"),
        ({"do_expand": True}, "do_expand is True, but the handle's is False"),
        ({"expert_alignment": 8}, "expert_alignment is 8"),
        ({"handle": classic}, "not Handle"),
    ]:
        with raises_promptly(ep.ArgumentError, said):
            buffer.dispatch(batch.x, **{"handle": handle} | given)
        buffer.recover()


@pytest.mark.parametrize("way", [SMALL, LARGE], ids=["small", "large"])
@on_ranks(2, fresh=False)
def test_a_row_budget_drops_the_rows_past_it_and_says_so(rank, way):
    buffer, batch = new_elastic_buffer(rank), Batch(rank)
    batch.ids[:] = torch.tensor([1, 2])  # Expert 1 keeps rank 0's four tokens, and two of rank 1's.
    options = {"num_max_tokens_per_rank": way["num_max_tokens_per_rank"], "do_expand": True}
    for _ in range(3):  # Through the rings at first, and then in place.
        rows, _, weights, handle, _ = send(buffer, batch, max_rows=(6, 8)[rank.index], **options)
        assert len(rows) == len(weights) == handle.num_expanded_tokens == (6, 8)[rank.index]
        assert handle.overflowed.tolist() == [(1, 0)[rank.index]]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == ([0, 6], [8, 8])[rank.index]
        assert_same(buffer.dispatch(batch.x, handle=handle)[0], rows)
        sums, returned, _ = buffer.combine(rows, handle, weights)
        kept = torch.ones_like(batch.ids)
        kept[2:, 0] = rank.index == 0
        assert_same(sums, batch.x * kept.sum(1, keepdim=True))
        assert_same(returned, batch.weights * kept)


@on_ranks(2, fresh=False)
def test_a_row_budget_is_only_for_expanded_rows_without_a_sync(rank):
    buffer, batch = new_elastic_buffer(rank, None, 0, 8), Batch(rank)
    for given, said in [
        ({"max_rows": 8}, "Pass do_expand=True"),
        ({"max_rows": 8, "do_expand": True, "do_cpu_sync": True}, "omit do_cpu_sync"),
        ({"max_rows": 0, "do_expand": True}, "max_rows must be at least 1"),
    ]:
        with raises_promptly(ep.ArgumentError, said):
            send(buffer, batch, **given)
        buffer.recover()


@on_ranks(3)
def test_attributes(cpu):
    buffer = new_elastic_buffer(cpu, None, 0, 64, 2048, 2, node_id=cpu.index % 2)
    flat = ep.ElasticBuffer(cpu.group, 5, allow_hybrid_mode=False, num_gpu_timeout_secs=77)
    node, index, size = [(0, 0, 2), (1, 0, 1), (0, 1, 2)][cpu.index]
    assert buffer.get_physical_domain_size() == buffer.get_logical_domain_size() == (2, size)
    assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == (node, index)
    assert (flat.get_physical_domain_size(), flat.get_logical_domain_size()) == ((2, size), (1, 3))
    assert (flat.scaleup_rank_idx, flat.num_bytes, flat.timeout) == (cpu.index, 5, 77)
    assert buffer.num_bytes == ep.ElasticBuffer.get_buffer_size_hint(cpu.group, 64, 2048)
    with variables(timeout=9):
        assert ep.ElasticBuffer(cpu.group).timeout == 9
    with raises_promptly(ep.ArgumentError, "num_cpu_timeout_secs must be a positive"):
        ep.ElasticBuffer(cpu.group, num_cpu_timeout_secs=0)

    rows, _, _, handle, _ = send(buffer, Batch(cpu), do_expand=True, expert_alignment=4, num_sms=3)
    assert (handle.num_max_tokens_per_rank, handle.num_sms, handle.expert_alignment) == (64, 3, 4)
    assert handle.num_expanded_tokens == len(rows)
    assert handle.num_recv_tokens == len(handle.recv_src_metadata)


@pytest.mark.parametrize("with_cpu_sync", [False, True])
@on_ranks(3, fresh=False)
def test_a_barrier_waits_for_all_ranks(rank, with_cpu_sync):
    new_elastic_buffer(rank).barrier(with_cpu_sync=with_cpu_sync)
    buffer = new_elastic_buffer(rank, timeout=0.5)
    buffer.check()
    if rank.index != 1:
        with raises_promptly(ep.PeerTimeout, "barrier", "rank 1"):
            buffer.barrier(with_cpu_sync=with_cpu_sync)
            buffer.check()
    dist.barrier(rank.group)
    new_elastic_buffer(rank).recover()


@pytest.mark.parametrize("way", [SYNCED, SMALL], ids=["synced", "small"])
@on_ranks(4)
def test_a_token_crosses_once_to_each_rank_and_once_back(rank, way):
    buffer, batch = new_elastic_buffer(rank), Batch(rank, tokens=8, hidden=4096, experts=16, topk=8)
    for _ in range(3):  # The last is written in place.
        before = sum(buffer.stats()["bytes_sent"])
        rows, _, _, handle, _ = send(buffer, batch, topk_weights=None, do_expand=True, **way)
        buffer.check()
    there = sum(buffer.stats()["bytes_sent"]) - before
    buffer.combine(rows, handle)
    buffer.check()
    back, row_bytes = sum(buffer.stats()["bytes_sent"]) - before - there, batch.x[0].nbytes
    assert 0 <= there - int(batch.fan_out().sum()) * row_bytes < 0.01 * there
    assert back == int(handle.psum_num_recv_tokens_per_scaleup_rank[-1]) * row_bytes


@on_ranks(2)
def test_calls_without_a_sync_count_among_the_last_four(rank):
    classic, buffer, batch = new_buffer(rank), new_elastic_buffer(rank), Decoding(rank)
    hook = batch.send(classic, return_recv_hook=True)[-1]
    for _ in range(3):
        send(buffer, batch, do_cpu_sync=False, num_max_tokens_per_rank=64)
    with raises_promptly(ep.CapacityError, "Call that hook first"):
        send(buffer, batch, do_cpu_sync=False, num_max_tokens_per_rank=64)
    buffer.recover()
    hook()


@on_ranks(2)
def test_a_small_call_does_not_leave_out_masked_ranks(gpu):
    classic, buffer, batch = new_buffer(gpu), new_elastic_buffer(gpu), Batch(gpu)
    round_trip(buffer, batch, **SMALL)
    classic.low_latency_update_mask_buffer(1 - gpu.index, True)
    with raises_promptly(ep.ArgumentError, "has masked ranks"):
        round_trip(buffer, batch, **SMALL)
    buffer.recover()
    round_trip(buffer, batch, **SMALL)


@on_ranks(2)
def test_what_cannot_be_captured_says_what_to_do(gpu):
    buffer, batch = new_elastic_buffer(gpu), Batch(gpu)
    for way, error_class, said in [
        (SYNCED, ep.ArgumentError, "do_cpu_sync=False"),
        (SMALL, ep.CapacityError, "once on all ranks before capturing"),
    ]:
        with raises_promptly(error_class, said), torch.cuda.graph(torch.cuda.CUDAGraph()):
            send(buffer, batch, **way)
    round_trip(buffer, batch, **SMALL)


@on_ranks(2)
def test_a_handle_is_whole_before_a_call_that_waits_only_for_an_earlier_event(gpu):
    buffer, batch = new_elastic_buffer(gpu), Batch(gpu, tokens=600)
    rows = send(buffer, batch, do_expand=True, **LARGE)[0].clone()
    earlier = buffer.capture()
    torch.cuda._sleep(50_000_000)
    handle = send(buffer, batch, do_expand=True, **LARGE)[3]
    assert_same(buffer.combine(rows, handle, previous_event=earlier)[0], batch.x * 2)


@pytest.mark.parametrize("combine", ["pull", "push"])
@on_ranks(4)
def test_many_wide_expanded_rows_give_the_references_bits_on_every_path(gpu, combine):
    with variables(combine=combine):
        buffer, reference = new_elastic_buffer(gpu), new_elastic_buffer(gpu, backend="reference")
    batch = Batch(gpu, 1500, 4096, experts=32, topk=8)
    batch.x = torch.randn_like(batch.x)
    rows, _, weights, handle, _ = send(reference, batch, do_expand=True)
    outputs = rows * weights[:, None].bfloat16()
    wanted = reference.combine(outputs, handle, weights)
    for num_sms in (2, 8, 20) * 5:  # The first dispatches take the rings.
        got, *_, handle, _ = send(buffer, batch, do_expand=True, num_sms=num_sms)
        assert_same(got, rows)
        assert_same(buffer.dispatch(batch.x, handle=handle)[0], rows)
        sums = buffer.combine(outputs, handle, weights)
        assert_same(sums[0], wanted[0]), assert_same(sums[1], wanted[1])
    assert is_reachable(buffer, got)


@on_ranks(2, fresh=False)
def test_many_rows_for_each_expert(rank):
    """A block numbers them in several tiles."""
    buffer, batch = new_elastic_buffer(rank), Batch(rank, tokens=3000, hidden=8, experts=6, topk=3)
    got = send(buffer, batch, do_expand=True, num_sms=2, async_with_compute_stream=True)
    got[-1].current_stream_wait()
    wanted = send(new_elastic_buffer(rank, backend="reference"), batch, do_expand=True)
    assert_same(got[0], wanted[0])
    assert_same(got[3].recv_src_metadata, wanted[3].recv_src_metadata)


@on_ranks(2)
def test_the_references_barrier_waits_for_the_stream(gpu):
    buffer = new_elastic_buffer(gpu, backend="reference")
    torch.cuda._sleep(200_000_000)
    earlier = torch.cuda.current_stream().record_event()
    buffer.barrier()
    assert earlier.query()
