"""Groups that span nodes: what crosses between them, and what happens when nothing does."""

import pytest
import torch
import torch.distributed as dist

import deep_ep_fast as ep
from decoding import Decoding, captured, masks
from faults import from_all
from support import (
    Batch,
    assert_can_still_compute,
    assert_same,
    logged,
    new_buffer,
    new_elastic_buffer,
    on_ranks,
    raises_promptly,
    times_out,
    variables,
    with_id,
)


def across(rank, nodes, **options):
    """Over the test transport. `nodes` has a letter for each rank."""
    import late_network

    with late_network.in_place():
        new_buffer(rank, node_id=nodes[rank.index], **options | {"timeout": 30})
    return new_buffer(rank, **options)


def network_of(buffer):
    return buffer._session.fast.network


@pytest.mark.parametrize("nodes", ["AAAABBBB", "ABCABCAD"])
@on_ranks(8)
def test_a_token_crosses_once_to_each_node(gpu, nodes):
    import late_network

    buffer = across(gpu, nodes)
    batch = Decoding(gpu, 512, 7168, 64, 8, max_tokens=512)
    batch.x.view(torch.int32).fill_(late_network.PAYLOAD_WORD)
    owners = (batch.ids // 8).tolist()

    def settle():
        buffer._session.fast.launcher.drain_network(10)
        buffer.check()
        dist.barrier(gpu.group)

    def crossing(call):
        """The rows and the other bytes that all ranks send between nodes meanwhile."""
        settle()
        before = network_of(buffer).counts()
        result = call()
        settle()
        after = network_of(buffer).counts()
        sent = {
            name: [new - old for new, old in zip(after[name], before[name], strict=True)]
            for name in after
        }
        assert not any(sent["refused"])
        assert not any(
            count
            for count, node in zip(sent["bytes"], nodes, strict=True)
            if node == nodes[gpu.index]
        )
        payload, total, puts = (
            sum(from_all(gpu, sum(sent[name]))) for name in ("payload_bytes", "bytes", "puts")
        )
        return result, payload, total, puts

    def fewest(destination):
        ours = sum(
            len({destination(rank) for rank in ranks if nodes[rank] != nodes[gpu.index]})
            for ranks in owners
        )
        return 2 * 7168 * sum(from_all(gpu, ours))

    by_node = fewest(lambda rank: nodes[rank])
    (rows, *_, handle, _), payload, total, puts = crossing(lambda: batch.dispatch(buffer))
    assert payload == by_node and total < 1.03 * payload and payload / puts > 64 << 10
    _, _, total, _ = crossing(lambda: buffer.combine(rows, handle))  # Sums hold other bytes.
    assert by_node <= total < 1.03 * by_node
    crossing(lambda: batch.send(buffer))  # The first call also allocates.
    _, payload, total, puts = crossing(lambda: batch.send(buffer))
    by_rank = fewest(lambda rank: rank)
    assert payload == by_rank and total < 1.03 * payload, (payload, by_rank, total)
    # A header, the routes, and at most a put of rows for each block.
    pairs = sum(ours != theirs for ours in nodes for theirs in nodes)
    most_rows = gpu.count * max(buffer._session.fast.max_blocks, gpu.count)
    assert 3 * pairs <= puts <= 2 * pairs + most_rows, puts


@pytest.mark.parametrize("num_sms", [1, 2, 16])
@on_ranks(5)
def test_many_laps_of_the_staging_at_any_sm_count(gpu, num_sms):  # DeepEP#158, DeepEP#226
    buffer = across(gpu, "ABABA", num_qps_per_rank=num_sms)
    batch = Batch(gpu, 1500 + 300 * gpu.index, 7168, topk=3)
    config = ep.Config(num_sms + gpu.index % 2)
    rows, *_, handle, _ = batch.dispatch(buffer, config=config, num_worst_tokens=11_000)
    assert_same(buffer.combine(rows, handle, config=config)[0], batch.dense())
    buffer.check()


@pytest.mark.parametrize("step", ["round_trip", "decode"])
@on_ranks(4)
def test_a_cut_link_is_named(gpu, step):  # DeepEP#158
    buffer, batch = across(gpu, "AABB", timeout=0.5), Decoding(gpu, topk=6)
    patient = new_buffer(gpu)
    getattr(batch, step)(patient)
    dist.barrier(gpu.group)
    network_of(buffer).set_cut(0, gpu.index == 2)
    said = "rank 2 (global", "its data did not arrive at rank 0 (global"
    with times_out(*said) as caught:
        getattr(batch, step)(buffer)
    assert caught.value.missing_ranks == [2]
    assert_can_still_compute(gpu)
    network_of(buffer).set_cut(0, False)
    patient.recover()
    getattr(batch, step)(patient)


@on_ranks(4)
def test_fallback_finishes_the_step_over_a_cut_link(gpu):  # DeepEP#158
    buffer, batch = across(gpu, "ABAB", timeout=0.5, on_timeout="fallback"), Batch(gpu, topk=6)
    rows, *_, handle, _ = batch.dispatch(new_buffer(gpu, on_timeout="fallback"))
    network_of(buffer).set_cut(0, gpu.index == 3)
    with logged() as messages:
        assert_same(buffer.combine(rows, handle)[0], batch.dense())
    assert buffer.backend == "reference" and "did not arrive at rank 0" in messages[0], messages


@on_ranks(3)
def test_one_ranks_mistake_is_every_ranks_error(gpu):
    buffer, batch = across(gpu, "AAB"), Decoding(gpu)
    batch.decode(buffer)
    for call in (batch.dispatch, batch.send):
        for bad, error_class, said in (
            ({"topk_idx": with_id(batch, 6)}, ep.ArgumentError, "rank 2: topk_idx[2, 1] is 6"),
            ({"x": None}, ep.ArgumentError, "rank 2: x must be"),
            ({"x": batch.x[:, :1024]}, ep.RankMismatch, "but 1024 on rank 2"),
        ):
            with raises_promptly(error_class, said):
                call(buffer, **bad if gpu.index == 2 else {})
                buffer.check()
            buffer.recover()
    with raises_promptly(ep.RankMismatch, "but rank 2 called dispatch"):
        (batch.dispatch if gpu.index == 2 else batch.send)(buffer)
        buffer.check()
    buffer.recover()
    with raises_promptly(ep.CapacityError, "num_worst_tokens is 1"):
        batch.dispatch(buffer, num_worst_tokens=1)
        buffer.check()
    buffer.recover()
    batch.round_trip(buffer)
    batch.decode(buffer)


@pytest.mark.parametrize("way_back", ["recover", "low_latency_clean_mask_buffer"])
@on_ranks(4)
def test_a_silent_rank_is_masked_in_a_replay_and_readmitted(gpu, way_back):
    buffer, batch = across(gpu, "AABB", timeout=0.5, enable_shrink=True), Decoding(gpu, topk=4)
    patient = new_buffer(gpu, enable_shrink=True)
    batch.decode(patient)
    graph, sums = captured(lambda: batch.step(buffer))
    dist.barrier(gpu.group)
    if gpu.index != 3:
        for _ in range(5):
            graph.replay()
            assert_same(sums, batch.weighted(masked=[3]))
        assert masks(buffer, gpu) == [0, 0, 0, 1]
    dist.barrier(gpu.group)
    getattr(patient, way_back)()
    batch.decode(patient)
    batch.round_trip(patient)
    assert patient.stats()["calls"]["combine"] == 1


@on_ranks(3)
def test_a_handle_serves_as_the_first_call_after_a_restart(gpu):
    buffer, batch = across(gpu, "ABA"), Batch(gpu, 40)
    rows, *_, handle, _ = batch.dispatch(buffer)
    for start_afresh in (buffer.low_latency_clean_mask_buffer, buffer.recover):
        start_afresh()
        assert_same(buffer.combine(rows, handle)[0], batch.dense())
        assert_same(buffer.dispatch(batch.x, handle)[0], rows)


@on_ranks(4)
def test_throughput_calls_can_be_captured(gpu):
    buffer, batch = across(gpu, "ABBA"), Batch(gpu, 40)

    def step():
        rows, *_, handle, _ = batch.dispatch(buffer, num_worst_tokens=160)
        return buffer.combine(rows, handle)[0]

    graph, sums = captured(step)
    for seed in range(3):
        Decoding.become(batch, Batch(gpu, 40, seed=seed))
        graph.replay()
        assert_same(sums, batch.dense())


@on_ranks(4)
def test_the_size_hint_is_reserved_and_is_all_that_decoding_takes(gpu):
    import late_network

    with variables(ranks_per_node=2), late_network.in_place():
        hint = ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 4, 32)
        buffer = new_buffer(gpu, 0, hint, low_latency_mode=True)
    held, batch = buffer.stats()["bytes_held"], Decoding(gpu, 128, 7168, 32, 8, max_tokens=128)
    assert 0.9 * hint < sum(held.values()) <= hint
    graph, sums = captured(lambda: batch.step(buffer))
    graph.replay()
    assert_same(sums, batch.weighted())
    assert buffer.stats()["bytes_held"] == held


@pytest.mark.parametrize("warms_up", [True, False])
@on_ranks(4)
def test_an_elastic_buffer_is_captured_with_or_without_a_warm_up(gpu, warms_up):
    first = across(gpu, "AABB")
    buffer, batch = new_elastic_buffer(gpu), Batch(gpu, 6)

    def step():
        rows, _, _, handle, _ = buffer.dispatch(
            batch.x, batch.ids, None, None, 8, num_max_tokens_per_rank=8, do_cpu_sync=False
        )
        return buffer.combine(rows, handle)[0]

    if warms_up:
        step()
    graph, sums = captured(step)
    for eager_rank in range(2):
        graph.replay() if gpu.index != eager_rank else sums.copy_(step())
        assert_same(sums, batch.dense())
    assert bool(first.stats()["bytes_held"]["receive buffers"]) == warms_up
