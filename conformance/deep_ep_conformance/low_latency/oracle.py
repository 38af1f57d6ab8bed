"""Low-latency steps worked out token by token in one process, with no code of the reference."""

import numpy as np
import torch

from ..cases import LOW_LATENCY_DISPATCH, Case, Step
from ..results import Results, bits_of
from ..values import EARLIER_STATISTICS, Inputs
from .inputs import CaseInputs

Arrivals = list[list[tuple[int, int]]]  # For each expert, the (source rank, token) of each row.

# The sizes of FP8's codes 0 to 126, and the points halfway between them.
_FP8 = np.array(
    [m / 512 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)]
)
_HALFWAY = (_FP8[:126] + _FP8[1:127]) / 2


def solve(case: Case) -> list[dict[int, Results]]:
    """The results of every rank, by step."""
    ranks, inputs = range(case.num_ranks), CaseInputs(case)
    arrivals: dict[int, Arrivals] = {}
    results: list[dict[int, Results]] = [{} for _ in ranks]
    for index, step in case.steps_of("low latency"):
        given = [inputs.of(index, rank) for rank in ranks]
        with np.errstate(all="ignore"):
            if step.operation == LOW_LATENCY_DISPATCH:
                arrivals[index] = _arrivals(step, given)
                solved = _dispatch(step, given, arrivals[index])
            else:
                solved = _combine(given, arrivals[step.source])
        for rank in ranks:
            results[rank][index] = solved[rank]
    return results


def _arrivals(step: Step, given: list[Inputs]) -> Arrivals:
    arrivals: Arrivals = [[] for _ in range(len(given) * step.experts_per_rank)]
    for source, inputs in enumerate(given):
        for token, slots in enumerate(np.asarray(inputs.topk_idx).tolist()):
            for expert in set(slots) - {-1}:
                arrivals[expert].append((source, token))
    return arrivals


def _dispatch(step: Step, given: list[Inputs], arrivals: Arrivals) -> list[Results]:
    x = torch.cat([bits_of(inputs.x) for inputs in given]).view(given[0].x.dtype)
    first_token = np.cumsum([0, *step.num_tokens])
    scales = None
    if step.cast != "none":
        codes, words = _cast(x.float().numpy(), step.cast)
        x, scales = torch.from_numpy(codes).view(torch.float8_e4m3fn), torch.from_numpy(words)

    results, ranks = [], range(len(given))
    for rank in ranks:
        experts = arrivals[rank * step.experts_per_rank : (rank + 1) * step.experts_per_rank]
        origins = [origin for rows in experts for origin in rows]
        taken = torch.tensor([first_token[source] + token for source, token in origins]).long()
        counts = torch.tensor([len(rows) for rows in experts], dtype=torch.int32)
        ranges = [
            [
                sum(s < source for s, _ in rows) << 32 | sum(s == source for s, _ in rows)
                for source in ranks
            ]
            for rows in experts
        ]
        results.append(
            {
                "recv_count": counts,
                "shape of recv_x": [len(experts), len(given) * step.max_tokens, step.hidden],
                "recv_x": bits_of(x)[taken].view(x.dtype),
                "scales are transposed": scales is not None,
                "recv_scales": None if scales is None else scales[taken],
                "handle[0]": torch.tensor([token for _, token in origins], dtype=torch.int32),
                "handle[1]": torch.tensor(ranges),
                "statistics": counts + EARLIER_STATISTICS if step.has_statistics else None,
            }
        )
    return results


def _cast(x: np.ndarray, cast: str) -> tuple[np.ndarray, np.ndarray]:
    groups = range(0, x.shape[1], 128)
    codes = np.zeros(x.shape, dtype=np.uint8)
    scales = np.zeros((len(x), len(groups)), dtype=np.float32)
    for group, first in enumerate(groups):
        values = x[:, first : first + 128]
        amax = np.fmax.reduce(np.abs(values), axis=1, keepdims=True, initial=np.float32(1e-4))
        scale = amax * np.float32(1 / 448)
        if cast == "fp8":
            products = values * (np.float32(448) / amax)
        else:
            scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
            products = values / scale
        codes[:, first : first + 128], scales[:, group] = _nearest_codes(products), scale[:, 0]
    if cast != "ue8m0":
        return codes, scales
    exponents = np.zeros((len(x), -(-len(groups) // 4) * 4), dtype=np.uint8)
    exponents[:, : len(groups)] = np.where(np.isinf(scales), 255, np.frexp(scales)[1] + 126)
    return codes, exponents.view("<i4")


def _nearest_codes(values: np.ndarray) -> np.ndarray:
    below, above = (np.searchsorted(_HALFWAY, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) + 128 * np.signbit(values)  # Ties go to even.
    return np.where(np.isnan(values), 0x7F, codes)


def _combine(given: list[Inputs], arrivals: Arrivals) -> list[Results]:
    num_local, _, hidden = given[0].x.shape
    results = []
    for rank, inputs in enumerate(given):
        weights = np.asarray(inputs.weights)
        totals = np.zeros((len(weights), hidden), dtype=np.float32)
        for (token, slot), expert in np.ndenumerate(np.asarray(inputs.topk_idx)):
            if expert != -1:
                place = arrivals[expert].index((rank, token))
                row = given[expert // num_local].x[expert % num_local, place]
                totals[token] += weights[token, slot] * row.float().numpy()
        results.append({"combined_x": torch.from_numpy(totals).to(inputs.x.dtype)})
    return results
