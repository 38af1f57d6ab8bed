"""FP4 in low-latency mode against its specification, and what generated cases leave out."""

import pytest
import torch

import deep_ep_fast as ep
from decoding import Decoding
from deep_ep_reference import fp4
from deep_ep_reference.spec import fp4 as spec
from support import assert_same, new, on_ranks, raises_promptly

NVFP4 = {"use_fp8": False, "use_nvfp4": True}


def every_pair_of_value_and_scale(dtype):
    """Each midpoint between FP4 values, and its two neighbours, under each FP8 scale."""
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    groups = (scales[:, None] * torch.cat([midpoints, -midpoints])).to(dtype)
    bits = groups.view(torch.int32 if dtype is torch.float32 else torch.int16)
    return torch.stack([bits, (bits + 1), (bits - 1)]).view(dtype).flatten(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@on_ranks(1, fresh=False)
def test_the_cast_rounds_every_tie_as_specified(anywhere, dtype):
    buffer, x = new(anywhere, "Buffer"), every_pair_of_value_and_scale(dtype)
    ids = torch.zeros(3, 1, dtype=torch.int64, device=anywhere.device)
    for value in (1.0, 0.5, 3.0):
        scale = torch.tensor(value, device=anywhere.device)
        (rows, scales), *_ = buffer.low_latency_dispatch(
            x.to(anywhere.device), ids, 3, 1, x_global_scale=scale, **NVFP4
        )
        wanted_rows, wanted_scales = spec.cast(x, value)
        assert (rows.shape, scales.dtype) == ((3, x.shape[1] // 2, 1), torch.float8_e4m3fn)
        assert_same(rows[:, :, 0].cpu(), wanted_rows)
        assert_same(fp4.by_row(scales, 3)[0, :, :127].cpu(), wanted_scales.view(torch.uint8))


@pytest.mark.parametrize("hidden", [7168, 8256 + 16])
@on_ranks(2, fresh=False)
def test_scales_fill_several_tiles(anywhere, hidden):
    """The two widths lie on either side of what a warp holds at once."""
    buffer, device = new(anywhere, "Buffer"), anywhere.device
    x = torch.randn(2, 70, hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    ids = torch.tensor([[1, 3]], device=device).repeat(70, 1)
    data, scales = spec.cast(x.flatten(0, 1), 100)
    wanted = spec.swizzle(scales[None]).view(torch.uint8)[..., 0]
    is_row = spec.swizzle(torch.ones(1, 140, 4 * wanted.shape[4], dtype=torch.bool))[..., 0]
    own = [one.chunk(2)[anywhere.index].to(device) for one in (x.flatten(0, 1), data, scales)]

    scale = torch.full((2,), 100.0, device=device)  # As vLLM has it, for each expert.
    cast = buffer.low_latency_dispatch(own[0], ids, 70, 4, x_global_scale=scale, **NVFP4)[0]
    moved = buffer.low_latency_dispatch_fp4(*own[1:], ids, 70, 4, swizzle_scales=True)[0]
    assert_same(cast[0][:, :, 1].cpu(), data)
    assert_same(moved[0][1].cpu(), data)
    assert moved[2] is None
    for got in (cast[1], moved[1]):
        assert_same(got.view(torch.uint8)[..., 1].cpu()[is_row], wanted[is_row])


@on_ranks(2)
def test_the_global_scale_is_read_in_each_call_and_only_for_nvfp4(anywhere):
    buffer, batch = new(anywhere, "Buffer"), Decoding(anywhere, hidden=64, experts=2)
    scale = torch.ones((), dtype=torch.float64, device=anywhere.device)
    for value in (1, 8):
        scales = batch.send(buffer, use_nvfp4=True, x_global_scale=scale.fill_(value))[0][1]
        ours = fp4.by_row(scales, 8)[0].chunk(2)[anywhere.index]
        assert_same(ours.cpu(), spec.cast(batch.x.cpu(), value)[1].view(torch.uint8))
    assert batch.send(buffer, x_global_scale="unused")[0].dtype == torch.bfloat16


@on_ranks(2)
def test_one_ranks_mistake_is_named_on_all(anywhere):
    buffer, batch = new(anywhere, "Buffer"), Decoding(anywhere, hidden=64)
    floats, data = batch.weights[:, 0], batch.x.to(torch.uint8)
    cast = {"use_nvfp4": True, "x_global_scale": floats}
    moved = {"x": data, "x_scales": data[:, :8], "per_token_scale": floats, "topk_idx": batch.ids}
    moved |= {"num_max_dispatch_tokens_per_rank": 8, "num_experts": 4}
    batch.send(buffer, **cast)
    for right, wrong, error_class, said in [
        (cast, {"x_global_scale": None}, ep.ArgumentError, "use_nvfp4 needs x_global_scale"),
        (cast, {"x_global_scale": 2.0}, ep.ArgumentError, "x_global_scale must be a dense"),
        (cast, {"use_nvfp4": False}, ep.RankMismatch, "use_nvfp4=True on rank 0"),
        (moved, {"x": batch.x}, ep.ArgumentError, "x must be uint8"),
        (moved, {"x_scales": data[:, :4]}, ep.ArgumentError, "x_scales must have the shape [4, 8]"),
        (moved, {"per_token_scale": None}, ep.RankMismatch, "per_token_scale is float32 on rank 0"),
        (moved, {"swizzle_scales": True}, ep.RankMismatch, "swizzle_scales=True on rank 1"),
    ]:
        given = right | (wrong if anywhere.index else {})
        with raises_promptly(error_class, said):
            batch.send(buffer, **given) if right is cast else buffer.low_latency_dispatch_fp4(
                **given
            )
            buffer.check()
        buffer.recover()
