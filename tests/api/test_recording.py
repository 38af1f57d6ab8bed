"""data/deepep_4_ranks.pt holds what DeepEP 1.2.1 was given, and returned, on 4 ranks of an H100."""

from pathlib import Path

import torch

from support import assert_same, new_buffer, on_ranks

RECORDING = Path(__file__).parents[1] / "data" / "deepep_4_ranks.pt"
NUM_EXPERTS, NUM_WORST_TOKENS, ALIGNMENT, MAX_TOKENS = 12, 32, 4, 8


def outputs_of(recorded, part):
    unchecked = {name for name in recorded["outputs"] if name.startswith(part)}

    def expect(**results):
        for name, result in results.items():
            assert_same(result, recorded["outputs"][f"{part}.{name}"])
            unchecked.remove(f"{part}.{name}")

    return expect, unchecked


@on_ranks(4)
def test_throughput_mode_returns_what_deepep_did(rank):
    recorded = torch.load(RECORDING, map_location=rank.device)[rank.index]
    x, ids, weights, scales, first_bias, second_bias = (
        recorded["inputs"][name]
        for name in ("x", "experts", "weights", "scales", "bias_0", "bias_1")
    )
    expect, unchecked = outputs_of(recorded, "normal")
    buffer = new_buffer(rank)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, NUM_EXPERTS)
    expect(per_rank=per_rank, per_expert=per_expert, in_rank=in_rank)

    routing = (None, per_rank, None, in_rank, per_expert, ids, weights)
    rows, local_ids, local_weights, counts, handle, _ = buffer.dispatch(x, *routing, ALIGNMENT)
    expect(rows=rows, ids=local_ids, weights=local_weights, rank_prefix=handle[0][:, rank.index])
    expect(aligned_counts=torch.tensor(counts, device=rank.device))
    expect(cached_rows=buffer.dispatch(first_bias, handle)[0])
    expect(worst_ids=buffer.dispatch(x, *routing, num_worst_tokens=NUM_WORST_TOKENS)[1])
    fp8_rows, fp8_scales = buffer.dispatch((x.to(torch.float8_e4m3fn), scales), *routing)[0]
    expect(fp8_rows=fp8_rows.view(torch.uint8), fp8_scales=fp8_scales)

    outputs = (rows.float() * (0.37 + 1.3 * rank.index)).bfloat16()
    combined, combined_weights, _ = buffer.combine(outputs, handle, local_weights)
    expect(combined=combined, combined_weights=combined_weights)
    expect(one_bias=buffer.combine(outputs, handle, bias=first_bias)[0])
    expect(two_biases=buffer.combine(outputs, handle, bias=(first_bias, second_bias))[0])
    assert not unchecked


def by_content(rows, counts):
    """DeepEP's row order varies, so the recording sorts each expert's rows by their bytes."""
    content = rows.view(torch.uint8).cpu()
    places = [(expert, row) for expert, count in enumerate(counts.tolist()) for row in range(count)]
    places.sort(key=lambda place: (place[0], content[place].tolist()))
    return tuple(map(list, zip(*places, strict=True)))


@on_ranks(4)
def test_low_latency_mode_returns_what_deepep_did(rank):
    recorded = torch.load(RECORDING, map_location=rank.device)[rank.index]
    x, ids, weights = (recorded["inputs"][name] for name in ("wide", "experts", "weights"))
    expect, unchecked = outputs_of(recorded, "decode")
    buffer = new_buffer(rank)

    for name, flags in {
        "fp8": (False, False),
        "pow2": (True, False),
        "ue8m0": (True, True),
    }.items():
        (rows, scales), counts, *_ = buffer.low_latency_dispatch(
            x, ids, MAX_TOKENS, NUM_EXPERTS, None, None, True, *flags
        )
        order, layout = by_content(rows, counts), ids.new_tensor([*scales.shape, *scales.stride()])
        expect(**{f"{name}_rows": rows.view(torch.uint8)[order], f"{name}_scales": scales[order]})
        expect(**{f"{name}_scale_layout": layout})

    rows, counts, handle, *_ = buffer.low_latency_dispatch(
        x, ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=False
    )
    expect(counts=counts, bf16_rows=rows[by_content(rows, counts)])
    gains = 0.37 + 0.61 * (rank.index * len(rows) + torch.arange(len(rows)))
    outputs = (rows.float() * gains.to(rank.device)[:, None, None]).bfloat16()
    expect(weighted_sum=buffer.low_latency_combine(outputs, ids, weights, handle)[0])
    assert not unchecked
