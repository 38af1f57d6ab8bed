"""Shapes, types and routings that must simply work. Comments name public reports against DeepEP."""

import pytest
import torch

import deep_ep_fast as ep
from deep_ep_conformance import RankPool
from support import Batch, assert_same, new_buffer, on_ranks


@pytest.mark.parametrize("hidden", [1, 7, 1536, 2880, 3584, 8192, 16384, 65536])
@on_ranks(2, fresh=False)
def test_any_hidden_size(rank, hidden):  # DeepEP#506, DeepEP#722
    buffer = new_buffer(rank)
    for tokens, dtype in ((1, torch.bfloat16), (4, torch.float16), (9, torch.float32)):
        Batch(rank, tokens, hidden, dtype=dtype).round_trip(buffer)  # The types: sglang#19468


@pytest.mark.parametrize(("experts", "topk"), [(32, 12), (32, 16), (32, 32), (4096, 64), (4, 0)])
@on_ranks(2, fresh=False)
def test_any_topk(rank, experts, topk):  # DeepEP#731
    Batch(rank, hidden=3584, experts=experts, topk=topk).round_trip(new_buffer(rank))


@on_ranks(2, fresh=False)
def test_both_index_types_in_one_process(rank):  # DeepEP#422
    buffer, batch = new_buffer(rank), Batch(rank)
    wide = batch.dispatch(buffer)
    batch.ids = batch.ids.int()
    narrow = batch.dispatch(buffer)
    assert_same(narrow[0], wide[0])
    assert_same(narrow[1], wide[1].int())
    assert narrow[3] == wide[3]


def round_trip_with_default_configs(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    rows, *_, handle, _ = batch.dispatch(buffer, config=buffer.get_dispatch_config(rank.count))
    combined = buffer.combine(rows, handle, config=buffer.get_combine_config(rank.count))[0]
    assert_same(combined, batch.dense())


def test_any_number_of_ranks(pool):  # DeepEP#541
    for num_ranks in (1, 3, 6):
        pool.run(round_trip_with_default_configs, num_ranks=num_ranks)
    with RankPool(12, pool.device) as larger:
        larger.run(round_trip_with_default_configs)


@pytest.mark.parametrize("tokens", [(0, 4), (0, 0)])
@on_ranks(2, fresh=False)
def test_a_rank_without_tokens_takes_part(rank, tokens):  # DeepEP#374
    buffer, batch = new_buffer(rank), Batch(rank, tokens[rank.index])
    batch.round_trip(buffer)
    pair = (batch.x.to(torch.float8_e4m3fn), batch.x[:, :16].float())
    (rows, scales), *_ = batch.dispatch(buffer, x=pair)
    assert_same(rows.float()[:, :16], scales)


@on_ranks(2, fresh=False)
def test_a_rank_that_receives_nothing_gets_typed_empty_results(rank):  # Automodel#3680
    buffer, batch = new_buffer(rank), Batch(rank)
    batch.ids[:] = torch.tensor([0, 1])
    rows, ids, weights, counts, handle, _ = batch.dispatch(buffer)
    gradient = buffer.dispatch(batch.x, handle)[0]
    num_rows = (8, 0)[rank.index]
    assert counts == [num_rows] * 2
    assert (rows.shape, ids.shape, weights.shape) == ((num_rows, 2048), *[(num_rows, 2)] * 2)
    assert (rows.dtype, ids.dtype, weights.dtype) == (torch.bfloat16, torch.int64, torch.float32)
    assert_same(buffer.combine(gradient, handle, weights)[0], batch.x)


@on_ranks(2, fresh=False)
def test_a_repeated_expert_counts_twice_and_travels_once(rank):  # verl#7524
    buffer, batch = new_buffer(rank), Batch(rank, tokens=8)
    batch.ids.zero_()
    rows, ids, _, counts, *_ = batch.dispatch(buffer)
    assert (len(rows), counts) == [(16, [32, 0]), (0, [0, 0])][rank.index]
    assert (ids == 0).all()
    batch.round_trip(buffer)


@on_ranks(2, fresh=False)
def test_unused_rows_name_no_expert_and_reach_no_sum(rank):  # DeepEP#739
    buffer = new_buffer(rank)
    Batch(rank, tokens=8, topk=4).dispatch(buffer, num_worst_tokens=16)  # Leaves its ids behind.
    batch = Batch(rank, tokens=3, topk=4)
    rows, ids, weights, counts, handle, _ = batch.dispatch(buffer, num_worst_tokens=16)
    assert (len(rows), counts) == (16, [])
    assert (ids[6:] == -1).all() and (weights[6:] == 0).all()
    rows[6:] = torch.nan
    assert_same(buffer.combine(rows, handle)[0], batch.dense())
    assert len(buffer.dispatch(batch.x, handle)[0]) == 16


@on_ranks(2)
def test_hints_never_change_a_result(rank):  # DeepEP#114, DeepEP#226
    batch = Batch(rank, tokens=300)
    for num_bytes, num_qps, num_sms in ((0, 12, 20), (1, 10, 7), (1 << 50, 1, 1), (-1, 0, 9999)):
        buffer = new_buffer(rank, num_bytes, num_bytes, num_qps_per_rank=num_qps)
        assert buffer.num_nvl_bytes >= num_bytes <= buffer.num_rdma_bytes
        rows, *_, handle, _ = batch.dispatch(buffer, config=ep.Config(num_sms, 512, 256, 512, 1))
        config = ep.Config(3 + rank.index, 64, 2 - rank.index * 3)
        assert_same(buffer.combine(rows.clone(), handle, config=config)[0], batch.dense())


@on_ranks(2, fresh=False)
def test_wrong_counts_from_the_caller_move_no_row_elsewhere(rank):
    buffer, batch = new_buffer(rank), Batch(rank, tokens=50)
    for wrong in (0, -5, 1 << 30):
        counts = torch.full((4,), wrong, dtype=torch.int32, device=rank.device)
        batch.round_trip(buffer, num_tokens_per_rank=counts[:2], num_tokens_per_expert=counts)


@on_ranks(2, fresh=False)
def test_ordinary_variation_of_types_and_defaults(rank):
    buffer, batch = new_buffer(rank), Batch(rank)
    wanted = batch.dispatch(buffer, topk_weights=batch.weights.bfloat16().float())
    routing = batch.routing(buffer, topk_weights=batch.weights.bfloat16())
    routing["x"] = batch.x.clone().requires_grad_()
    routing["is_token_in_rank"] = routing["is_token_in_rank"].int()
    routing["num_tokens_per_expert"] = routing["num_tokens_per_expert"].long()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode():
            got = buffer.internode_dispatch(**routing)
            combined = buffer.internode_combine(got[0], got[4], bias=(None, batch.x))[0]
    finally:
        torch.set_default_dtype(torch.float32)
    for ours, theirs in zip(got[:3], wanted[:3], strict=True):
        assert_same(ours, theirs)
    assert_same(combined, batch.dense() + batch.x)

    pair = (batch.x.to(torch.float8_e4m3fn), batch.x[:, 0].float())
    rows, flat_scales = buffer.dispatch(pair, wanted[4])[0]
    assert_same(flat_scales, rows.float()[:, 0])


@on_ranks(2, fresh=False)
def test_handles_can_be_reused_in_any_order(rank):  # NVIDIA-NeMo/RL#3108
    buffer = new_buffer(rank)
    batches = [Batch(rank, tokens=4 + 3 * seed, seed=seed) for seed in range(2)]
    wanted = [batch.dense() for batch in batches]
    handles = []
    for batch in batches:
        routing = batch.routing(buffer)
        _, ids, _, _, handle, _ = buffer.dispatch(**routing)
        for tensor in (routing["is_token_in_rank"], batch.ids, ids, handle[0], handle[-4]):
            tensor.zero_()
        handles.append(handle)
    for index in (0, 0, 1, 0):
        rows = buffer.dispatch(batches[index].x, handles[index])[0]
        assert_same(buffer.combine(rows, handles[index])[0], wanted[index])


@on_ranks(3)
def test_either_backend_finishes_what_the_other_began(gpu):
    fast, reference = new_buffer(gpu), new_buffer(gpu, backend="reference")
    batch = Batch(gpu, tokens=40)
    for first, second in ((fast, reference), (reference, fast)):
        rows, *_, handle, _ = batch.dispatch(first)
        assert_same(second.dispatch(batch.x, handle)[0], rows)
        assert_same(second.combine(rows, handle)[0], batch.dense())

    automatic = new_buffer(gpu, backend="auto")
    assert_same(automatic.combine(rows.cpu(), handle)[0], batch.dense().cpu())
    assert automatic.backend == "reference"
    batch.round_trip(automatic)
    assert automatic.backend == "fast"
