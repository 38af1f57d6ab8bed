"""data/deepep_v2_4_ranks.json holds digests of what DeepEP V2 returned on 4 ranks.

The inputs follow from its seed, so the order of the draws below is a part of the recording.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from support import assert_same, new, new_elastic_buffer, on_ranks

RECORDING = Path(__file__).parents[1] / "data" / "deepep_v2_4_ranks.json"
HIDDEN, TOPK, EXPERTS, ALIGNMENT = 1024, 6, 64, 16
MODES = [
    (sums_early, is_fp8, syncs, expands)
    for sums_early, is_fp8 in [(True, False), (True, True), (False, False)]
    for syncs in (True, False)
    for expands in (False, True)
]


def digest(value):
    if isinstance(value, torch.Tensor):
        unsigned_zeros = value.cpu().double() + 0.0
        value = [str(value.dtype), list(value.shape), unsigned_zeros.numpy().tobytes().hex()]
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


class Inputs:
    def __init__(self, seed, rank):
        self._random, self._device = np.random.RandomState(4 * seed + rank.index), rank.device
        self.tokens = 40 - 7 * rank.index

    def ints(self, low, high, shape):
        return torch.tensor(self._random.randint(low, high, shape), device=self._device)

    def rows(self, count):
        mantissas = self.ints(-127, 128, (count, HIDDEN))
        return (mantissas * 2 ** self.ints(0, 28, (count, HIDDEN))).bfloat16()

    def fractions(self, shape):
        return self.ints(1, 1024, shape) / 1024

    def ids(self):
        choices = [self._random.permutation(EXPERTS)[:TOPK].tolist() for _ in range(self.tokens)]
        ids = torch.tensor(choices, device=self._device)
        ids[self.ints(0, 5, ids.shape) == 0] = ids[3] = -1
        return ids


def outputs_of(buffer, inputs, sums_early, is_fp8, syncs, expands):
    x, ids = inputs.rows(inputs.tokens), inputs.ids()
    weights = inputs.fractions(ids.shape)
    biases = inputs.rows(inputs.tokens), inputs.rows(inputs.tokens)
    if is_fp8:
        values = inputs.ints(-8, 9, x.shape).to(torch.float8_e4m3fn)
        x = values, inputs.fractions((inputs.tokens, HIDDEN // 128))
    layout = {"num_sms": 4, "do_expand": expands, "do_zero_padding": expands}
    first = {"num_experts": EXPERTS, "expert_alignment": ALIGNMENT, "do_cpu_sync": syncs}
    rows, local_ids, row_weights, handle, _ = buffer.dispatch(
        x, ids, weights, use_tma_aligned_col_major_sf=expands, **first, **layout
    )
    rows, scales = rows if is_fp8 else (rows, None)
    valid = int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
    if expands:
        valid = int(handle.psum_num_recv_tokens_per_expert[-1])
        valid += -valid % ALIGNMENT
    outputs = {
        "shape": list(rows.shape),
        "rows": rows[:valid],
        "weights": row_weights[:valid],
        "ids": None if expands else local_ids[:valid],
        "psum_num_recv_tokens_per_scaleup_rank": handle.psum_num_recv_tokens_per_scaleup_rank,
        "psum_num_recv_tokens_per_expert": handle.psum_num_recv_tokens_per_expert,
        "num_recv_tokens_per_expert_list": handle.num_recv_tokens_per_expert_list,
    }
    if is_fp8:
        return outputs | {"scales": scales[:valid], "strides of scales": list(scales.stride())}

    from_experts = inputs.rows(len(rows))
    returned = None if expands and not sums_early else inputs.fractions(row_weights.shape)
    for count, bias in enumerate((None, biases[0], biases)):
        sums, their_weights, _ = buffer.combine(from_experts, handle, returned, bias)
        outputs[f"combine with {count} biases"] = sums
        outputs[f"combined weights with {count} biases"] = their_weights
    rows, _, row_weights, *_ = buffer.dispatch(
        biases[0], None, weights / 2, handle=handle, **layout
    )
    return outputs | {"cached rows": rows[:valid], "cached weights": row_weights[:valid]}


@pytest.mark.parametrize("name", ["ElasticBuffer", "EPBuffer"])
@on_ranks(4)
def test_every_output_equals_that_of_deepep_v2(anywhere, name):
    rank = anywhere
    recording = json.loads(RECORDING.read_text())
    inputs, digests = Inputs(recording["seed"], rank), {}
    for sums_early, is_fp8, syncs, expands in MODES:
        buffer = new(
            rank,
            name,
            num_max_tokens_per_rank=128,
            hidden=HIDDEN,
            allow_multiple_reduction=sums_early,
        )
        layout, kind = "expanded" if expands else "compact", "fp8" if is_fp8 else "bf16"
        for what, value in outputs_of(buffer, inputs, sums_early, is_fp8, syncs, expands).items():
            digests[f"{layout} {kind} {syncs=} {sums_early=}: {what}"] = digest(value)
    assert digests == {name: each[rank.index] for name, each in recording["digests"].items()}


@on_ranks(2)
def test_a_slots_weight_comes_back_from_the_rank_that_owns_it(rank):
    x = torch.ones(2, 256, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([[0, 1], [-1, 0]], device=rank.device)
    weights = torch.tensor([[0.25, 0.75], [0.5, 0.125]], device=rank.device)
    for sums_early in (True, False):
        buffer = new_elastic_buffer(
            rank, num_max_tokens_per_rank=2, allow_multiple_reduction=sums_early
        )
        for syncs in (True, False):
            rows, _, received, handle, _ = buffer.dispatch(
                x, ids, weights, num_experts=2, do_cpu_sync=syncs
            )
            assert_same(buffer.combine(rows, handle, received)[1], weights * (ids >= 0))
