"""The calls that vLLM 0.35 and SGLang 1.0 make, in their order and with their arguments.

Neither engine is imported. Expert e multiplies its rows by 1 + e % 3, so every sum is exact.
"""

import weakref

import pytest
import torch

import deep_ep_fast as ep
from decoding import Decoding
from support import Batch, assert_same, on_ranks, options_for, variables

HIDDEN, TOPK, LOCAL, LIMIT = 2048, 4, 8, 32


def tokens(rank, count, seed=0):
    """Weights of 1 and 2 keep the sums exact in BF16."""
    batch = Batch(rank, count, HIDDEN, LOCAL * rank.count, TOPK, seed=seed)
    batch.weights = (1 + batch.ids % 2).float()
    batch.ids[::5, -1] = -1
    return batch


def dense(batch):
    factors = batch.weights * (1 + batch.ids % 3) * (batch.ids >= 0)
    return (batch.x * factors.sum(1, keepdim=True)).bfloat16()


def factor(rank, local_ids):
    return (1 + (local_ids + LOCAL * rank.index) % 3) * (local_ids >= 0)


def compact_experts(rank, rows, local_ids, weights):
    return (rows.float() * (weights * factor(rank, local_ids)).sum(1, keepdim=True)).bfloat16()


def padded_experts(rank, rows):
    experts = torch.arange(LOCAL, device=rank.device)
    return (rows.float() * factor(rank, experts)[:, None, None]).bfloat16()


def quantized(x, scale_type=torch.float32):
    """Small integers need no scaling, so the scales are free to name their tokens' first values."""
    scales = x[:, : HIDDEN // 128].to(scale_type)
    return x.to(torch.float8_e4m3fn), scales


def graphed(rank, step, static):
    """A function of a batch that replays `step(static)`. Without a GPU it calls it."""
    result, graph = step(static), None
    if rank.device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step(static)

    def replay(batch):
        if graph is None:
            return step(batch)
        for name in ("x", "ids", "weights"):
            getattr(static, name).copy_(getattr(batch, name))
        graph.replay()
        return result

    return replay


def assert_replays(rank, replays):
    for seed in range(1, 4):
        for size, replay in replays.items():
            batch = tokens(rank, size, seed)
            assert_same(replay(batch), dense(batch))


def build(rank, kind, *arguments, **keywords):
    with variables(**options_for(rank)):
        return kind(*arguments, **keywords)


@on_ranks(4)
def test_vllm_high_throughput(rank):
    keywords = {"num_rdma_bytes": 0, "low_latency_mode": False, "num_qps_per_rank": 1}
    buffer = build(
        rank,
        ep.Buffer,
        group=rank.group,
        num_nvl_bytes=1 << 30,
        explicitly_destroy=True,
        **keywords,
    )
    assert weakref.ref(buffer)() is buffer
    batches, pending = [tokens(rank, 50 * rank.index, seed) for seed in range(2)], []
    for batch, overlaps in zip(batches, (True, False), strict=True):  # Two micro-batches are live.
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            topk_idx=batch.ids,
            num_experts=batch.num_experts,
            previous_event=buffer.capture(),
            async_finish=False,
            allocate_on_comm_stream=False,
        )
        pending.append(
            buffer.dispatch(
                x=quantized(batch.x),
                handle=None,
                num_tokens_per_rank=per_rank,
                num_tokens_per_rdma_rank=per_node,
                is_token_in_rank=in_rank,
                num_tokens_per_expert=per_expert,
                topk_idx=batch.ids,
                topk_weights=batch.weights,
                expert_alignment=1,
                config=ep.Buffer.get_dispatch_config(rank.count),
                previous_event=buffer.capture(),
                async_finish=overlaps,
                allocate_on_comm_stream=False,
            )
        )
    for batch, ((rows, scales), ids, weights, counts, handle, event) in zip(
        batches, pending, strict=True
    ):
        if event.event is not None:
            event.current_stream_wait()
        assert counts == [int((ids == expert).sum()) for expert in range(LOCAL)]
        assert_same(scales, quantized(rows.float())[1])
        y, _, _ = buffer.combine(
            x=compact_experts(rank, rows, ids, weights),
            handle=handle,
            topk_weights=None,
            config=ep.Buffer.get_combine_config(rank.count),
        )
        assert_same(y, dense(batch))
    buffer.destroy()


def low_latency_step(rank, buffer, batch):
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        batch.x,
        batch.ids,
        LIMIT,
        batch.num_experts,
        use_fp8=False,
        async_finish=False,
        return_recv_hook=True,
    )
    hook()
    out = torch.empty_like(batch.x)
    buffer.low_latency_combine(
        padded_experts(rank, rows),
        batch.ids,
        batch.weights,
        handle,
        async_finish=False,
        zero_copy=False,
        return_recv_hook=True,
        out=out,
    )[-1]()
    return out


@on_ranks(4)
def test_vllm_low_latency(rank):
    hint = ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=LIMIT,
        hidden=HIDDEN,
        num_ranks=rank.count,
        num_experts=LOCAL * rank.count,
    )
    buffer = build(
        rank,
        ep.Buffer,
        group=rank.group,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        enable_shrink=True,
        explicitly_destroy=True,
    )

    def step(batch):
        return low_latency_step(rank, buffer, batch)

    assert_replays(rank, {size: graphed(rank, step, tokens(rank, size)) for size in (32, 8, 1)})
    status = torch.ones(rank.count, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    assert not status.any()
    buffer.destroy()


@pytest.mark.parametrize("allow_multiple_reduction", [False, True])
@on_ranks(4)
def test_vllm_v2(rank, allow_multiple_reduction):
    buffer = build(
        rank,
        ep.ElasticBuffer,
        group=rank.group,
        num_max_tokens_per_rank=1024,
        hidden=HIDDEN,
        num_topk=TOPK,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        num_allocated_qps=0,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=allow_multiple_reduction,
        explicitly_destroy=True,
    )
    num_sms = buffer.get_theoretical_num_sms(num_experts=LOCAL * rank.count, num_topk=TOPK)

    def step(batch):
        limit = min(1 << (len(batch.x) - 1).bit_length(), buffer.num_max_tokens_per_rank)
        (rows, scales), ids, weights, handle, event = buffer.dispatch(
            x=quantized(batch.x, torch.int32),
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_experts=batch.num_experts,
            num_max_tokens_per_rank=limit,
            num_sms=num_sms,
            do_expand=False,
            do_cpu_sync=False,
            async_with_compute_stream=True,
        )
        if event.event is not None:
            event.current_stream_wait()
        assert ids.is_contiguous()
        numbers = torch.arange(len(ids), device=ids.device)
        is_valid = (numbers < handle.psum_num_recv_tokens_per_scaleup_rank[-1])[:, None]
        y = compact_experts(rank, rows, ids, weights)
        y = y.masked_fill(~is_valid | (scales[:, :1] != rows[:, :1].float()), torch.nan)
        ids.copy_(torch.where(ids >= 0, ids + LOCAL * rank.index, batch.num_experts - 1))
        y, _, event = buffer.combine(
            x=y,
            handle=handle,
            topk_weights=None,
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        event.current_stream_wait()
        return y

    assert_replays(rank, {size: graphed(rank, step, tokens(rank, size)) for size in (600, 24, 1)})
    buffer.check()
    buffer.destroy()


@on_ranks(4)
def test_sglang_with_both_modes_on_one_buffer(rank):
    num_experts, config = LOCAL * rank.count, ep.Config(ep.Buffer.num_sms, 6, 256, 6, 128)
    assert config
    sizes = (
        config.get_nvl_buffer_size_hint(2 * HIDDEN, rank.count),
        ep.Buffer.get_low_latency_rdma_size_hint(LIMIT, HIDDEN, rank.count, num_experts),
    )
    buffer = build(
        rank,
        ep.Buffer,
        rank.group,
        *sizes,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_mnnvl=True,
    )
    assert (buffer.group_size, buffer.low_latency_mode) == (rank.count, True)
    replay = graphed(rank, lambda batch: low_latency_step(rank, buffer, batch), tokens(rank, 16))

    for seed in range(2):
        batch = tokens(rank, 100 + rank.index, seed)
        data, scales = quantized(batch.x, torch.int32)
        column_major = (
            scales.new_zeros(scales.shape[1], len(scales) + 3).T[: len(scales)].copy_(scales)
        )
        overlap = {"async_finish": True, "allocate_on_comm_stream": True}
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            batch.ids, num_experts, previous_event=ep.Buffer.capture(), **overlap
        )
        (rows, scales), ids, weights, counts, handle, event = buffer.dispatch(
            (data, column_major),
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            expert_alignment=128,
            config=config,
            **overlap,
        )
        event.current_stream_wait()
        assert type(counts) is list and counts == [128] * LOCAL
        assert_same(scales, quantized(rows.float(), torch.int32)[1])
        y = compact_experts(rank, rows, ids, weights)
        y, _, event = buffer.combine(
            y, handle, previous_event=ep.Buffer.capture(), config=config, **overlap
        )
        event.current_stream_wait()
        assert_same(y, dense(batch))

        buffer.clean_low_latency_buffer(LIMIT, HIDDEN, num_experts)
        assert_replays(rank, {16: replay})
    decoding = Decoding(rank)
    (_, scales), counts, *_, hook = decoding.send(
        buffer, use_fp8=True, round_scale=True, use_ue8m0=True, return_recv_hook=True
    )
    hook()
    assert (scales.dtype, scales.stride(1), counts.dtype) == (torch.int32, 1, torch.int32)


@on_ranks(4)
def test_sglang_v2(rank):
    buffer = build(
        rank,
        ep.ElasticBuffer,
        rank.group,
        num_max_tokens_per_rank=128,
        hidden=HIDDEN,
        num_topk=TOPK,
        use_fp8_dispatch=True,
        allow_hybrid_mode=True,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes > 0

    def step(batch, do_expand=True, do_cpu_sync=False):
        (rows, scales), ids, weights, handle, event = buffer.dispatch(
            quantized(batch.x),
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_experts=batch.num_experts,
            num_max_tokens_per_rank=128,
            expert_alignment=128,
            num_sms=0,
            use_tma_aligned_col_major_sf=True,
            do_expand=do_expand,
            do_cpu_sync=do_cpu_sync,
        )
        assert event.event is None and scales.stride() == (1, len(rows) + -len(rows) % 4)
        sums = handle.psum_num_recv_tokens_per_expert
        if do_expand:
            assert ids is None and weights.shape == (len(rows),)
            numbers = torch.arange(len(rows), device=rows.device, dtype=sums.dtype)
            experts = torch.searchsorted(sums, numbers, right=True)
            y = compact_experts(rank, rows, experts[:, None], weights[:, None])
        else:
            assert sums.tolist() == [128 * (1 + expert) for expert in range(LOCAL)]
            assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == len(rows)
            y = compact_experts(rank, rows, ids, weights)
        y = y.masked_fill(scales[:, -1:] != rows[:, scales.shape[1] - 1, None].float(), torch.nan)
        return buffer.combine(y, handle, topk_weights=weights)[0]

    replays = {size: graphed(rank, step, tokens(rank, size)) for size in (128, 3)}
    for do_expand in (False, True):
        batch = tokens(rank, 100 + rank.index)
        assert_same(step(batch, do_expand, do_cpu_sync=True), dense(batch))
        assert_replays(rank, replays)
    buffer.check()
