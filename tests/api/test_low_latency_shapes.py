"""Low-latency mode takes any shape and type, and its handles and results are ordinary values."""

import io

import pytest
import torch

from decoding import Decoding
from deep_ep_reference import Cast, fp8
from support import Batch, assert_same, new_buffer, on_ranks

SHAPES = {
    "width 2880": {"hidden": 2880},  # DeepEP#458
    "width 1536": {"hidden": 1536},
    "width 1": {"hidden": 1},
    "the widest": {"hidden": 65536},
    "top-12": {"experts": 32, "topk": 12, "hidden": 3584},  # DeepEP#731
    "top-16": {"experts": 32, "topk": 16, "hidden": 3584},
    "top-64 of 4096": {"experts": 4096, "topk": 64, "hidden": 16},
    "float16": {"dtype": torch.float16},  # sglang#19468
    "float32": {"dtype": torch.float32},
    "512 tokens": {"tokens": 512, "max_tokens": 512},  # DeepEP#165
    "1024 tokens": {"tokens": 1024, "max_tokens": 1024},
}


@pytest.mark.parametrize("name", SHAPES)
@on_ranks(2, fresh=False)
def test_any_shape_works_on_one_buffer(rank, name):
    Decoding(rank, **SHAPES[name]).decode(new_buffer(rank))


@on_ranks(2, fresh=False)
def test_ranks_may_differ_in_index_type(rank):  # DeepEP#422
    batch = Decoding(rank)
    batch.ids = batch.ids.to((torch.int32, torch.int64)[rank.index])
    batch.decode(new_buffer(rank))


@pytest.mark.parametrize("tokens", [(0, 4), (0, 0), (4, 8)])
@on_ranks(2, fresh=False)
def test_ranks_may_differ_in_tokens_or_have_none(rank, tokens):  # DeepEP#374, DeepEP#208
    buffer, batch = new_buffer(rank), Decoding(rank, tokens[rank.index], topk=4)
    batch.decode(buffer)
    (rows, scales), counts, *_ = batch.send(buffer, use_fp8=True)
    assert (rows.shape, scales.shape) == ((2, 16, 2048), (2, 16, 16))
    assert counts.tolist() == [sum(tokens)] * 2


FORMS = {
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(
        tensor
    ),
    "negated view": lambda tensor: torch._neg_view(-tensor),
    "in autograd": lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
}


@pytest.mark.parametrize("form", FORMS)
@on_ranks(2, fresh=False)
def test_a_repeated_call_may_have_any_one_tensor_in_another_form(rank, form):
    buffer, batch, change = new_buffer(rank), Decoding(rank), FORMS[form]
    batch.decode(buffer)
    for name, tensor in {"x": batch.x, "topk_idx": batch.ids}.items():
        rows, _, handle, _, _ = batch.send(buffer, **{name: change(tensor)})
        assert not rows.requires_grad
        assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())
    given = {"x": batch.experts(rows), "topk_idx": batch.ids, "topk_weights": batch.weights}
    for name, tensor in (given | {"out": torch.zeros_like(batch.x)}).items():
        sums = batch.collect(buffer, rows, handle, **{name: change(tensor)})[0]
        assert_same(sums, batch.weighted())


@on_ranks(2, fresh=False)
def test_a_repeated_expert_gets_one_row(rank):  # verl#7524
    buffer, batch = new_buffer(rank), Decoding(rank, tokens=8)
    batch.ids.zero_()
    assert batch.send(buffer)[1].tolist() == ([16, 0], [0, 0])[rank.index]
    batch.decode(buffer)


@on_ranks(4)
def test_counts_are_exact_when_all_tokens_choose_the_same_experts(rank):  # DeepEP#427
    buffer, batch = new_buffer(rank), Decoding(rank, 2304, 256, max_tokens=2304)
    batch.ids[1:] = torch.tensor([0, 1])
    batch.ids[0] = torch.tensor([-1, 7])
    _, counts, handle, _, _ = batch.send(buffer)
    assert counts.tolist() == ([4 * 2303] * 2, [0, 0], [0, 0], [0, 4])[rank.index]
    if rank.index == 0:
        assert handle[0][1, : 4 * 2303].tolist() == [*range(1, 2304)] * 4
    batch.decode(buffer)


@on_ranks(2, fresh=False)
def test_slots_may_be_reordered_or_cleared_after_dispatch(rank):
    buffer, batch = new_buffer(rank), Decoding(rank, topk=3)
    rows, _, handle, _, _ = batch.send(buffer)
    batch.ids = batch.ids.flip(1)
    batch.ids[::2, 1] = -1
    assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())


@on_ranks(2, fresh=False)
def test_out_may_overlap_the_rows(rank):
    buffer, batch = new_buffer(rank), Decoding(rank, 8, topk=4)
    rows, _, handle, _, _ = batch.send(buffer)
    outputs = batch.experts(rows)
    sums = batch.collect(buffer, rows, handle, x=outputs, out=outputs[0, 3:11])[0]
    assert_same(sums, batch.weighted())


@on_ranks(2, fresh=False)
def test_the_zero_copy_buffer_exists_only_once_asked_for(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    rows, _, handle, _, _ = batch.send(buffer)
    batch.collect(buffer, rows, handle)
    assert handle.combine_buffer is None
    target = buffer.get_next_low_latency_combine_buffer(handle)
    assert target is buffer.get_next_low_latency_combine_buffer(handle)
    target.copy_(batch.experts(rows))
    assert_same(batch.collect(buffer, rows * 0, handle, zero_copy=True)[0], batch.weighted())


@on_ranks(2)
def test_a_handle_outlives_edits_its_buffer_and_its_backend(rank):
    batch = Decoding(rank)
    for first, second in (("auto", "reference"), ("reference", "auto")):
        buffer = new_buffer(rank, backend=first)
        rows, counts, handle, _, _ = batch.send(buffer)
        assert handle[2:] == (8, 2048, 4)
        saved = io.BytesIO()
        torch.save(handle[1], saved)
        assert_same(torch.load(io.BytesIO(saved.getvalue())), handle[1])
        for tensor in (counts, handle[0], handle[1]):
            tensor.fill_(-5)
        for seed in range(5):
            Decoding(rank, seed=1 + seed).decode(buffer)
        backends = {buffer.backend}
        buffer.destroy()

        buffer = new_buffer(rank, backend=second)
        for _ in range(2):
            assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())
        assert ("fast" in backends | {buffer.backend}) == (rank.device.type == "cuda")
        buffer.destroy()


@on_ranks(2, fresh=False)
def test_modes_alternate_with_or_without_cleaning(rank):  # sglang#11666
    buffer = new_buffer(rank)
    for seed in range(6):
        Batch(rank, seed=seed).round_trip(buffer)
        if seed % 2 == rank.index:
            buffer.clean_low_latency_buffer(8, 2048, 4)
        Decoding(rank, seed=seed).decode(buffer)


@on_ranks(1)
def test_torchs_defaults_change_nothing(rank):
    buffer, batch = new_buffer(rank), Decoding(rank)
    batch.ids[:] = torch.tensor([0, 1])
    wanted = batch.send(buffer, use_fp8=True)[0][1][:, :4]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            scales, sums = batch.send(buffer, use_fp8=True)[0][1], batch.step(buffer)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(scales[:, :4], wanted)
    assert_same(sums, batch.weighted())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("hidden", [1024, 1023], ids=["by instruction", "in software"])
@on_ranks(1, fresh=False)
def test_every_16_bit_value_is_cast_as_on_the_cpu(gpu, dtype, hidden):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    # In order, strided, and beside 448, which leaves a group's smaller values unscaled.
    beside = torch.stack([patterns, torch.full_like(patterns, 448)], 1)
    x = torch.cat([patterns, patterns.view(128, -1).T.flatten(), beside.flatten()])
    x = torch.cat([x, x[: -len(x) % hidden]]).view(-1, hidden)
    ids, buffer = torch.zeros(len(x), 1, dtype=torch.int64, device=gpu.device), new_buffer(gpu)
    for cast in (Cast.FP8, Cast.POWER_OF_TWO, Cast.UE8M0):
        flags = {"round_scale": cast is not Cast.FP8, "use_ue8m0": cast is Cast.UE8M0}
        rows, scales = buffer.low_latency_dispatch(x.to(gpu.device), ids, len(x), 1, **flags)[0]
        wanted_rows, wanted_scales = fp8.cast_to_fp8(x, cast)
        assert_same(rows[0].cpu().view(torch.uint8), wanted_rows.view(torch.uint8))
        assert_same(scales[0].cpu(), wanted_scales)


@on_ranks(2)
def test_rows_lie_more_than_4_gib_into_the_result(gpu):  # DeepEP#489
    buffer, batch = new_buffer(gpu), Decoding(gpu, 1024, 7168, 320, 8, max_tokens=1024)
    batch.ids[:, 0] = 159
    rows, _, handle, _, _ = batch.send(buffer)
    assert rows[:159].nbytes > 4 << 30
    assert_same(batch.collect(buffer, rows, handle)[0], batch.weighted())
    del rows
    torch.cuda.empty_cache()


@on_ranks(2, fresh=False)
def test_a_combine_has_the_width_of_its_own_rows(rank):  # NVIDIA/TensorRT-LLM#5881
    buffer, batch = new_buffer(rank), Decoding(rank, hidden=2048)
    rows, _, handle, _, _ = batch.send(buffer)
    for hidden in (4096, 2048, 7):
        sums = batch.collect(buffer, rows.repeat(1, 1, 2)[..., :hidden], handle)[0]
        assert_same(sums, batch.weighted().repeat(1, 2)[:, :hidden])
