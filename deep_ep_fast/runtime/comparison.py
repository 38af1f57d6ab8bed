"""Finds the first place where the fast path's results differ from the reference's."""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import (
    Call,
    ElasticPlan,
    ExpertPlan,
    Layout,
    Plan,
    RowStyle,
    Summary,
    validation,
)

from ..interface import COMBINES, Form, Request, Result
from ..routes import Routes

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RECEIVED = ("recv_x", "recv_x's scales", "recv_topk_idx", "recv_topk_weights")
_ROUTES = (
    *("send_index", "rank_prefix", "sent_ids", "orders", "tokens", "slots", "ends"),
    *("send_rows", "overflowed"),
)
_LAYOUT = (
    "num_tokens_per_rank",
    "num_tokens_per_rdma_rank",
    "num_tokens_per_expert",
    "is_token_in_rank",
)
_SUMMARY = (
    "topk_idx",
    "num_unaligned_recv_tokens_per_expert",
    "psum_num_recv_tokens_per_scaleup_rank",
    "psum_num_recv_tokens_per_expert",
    "recv_src_metadata",
)


class Difference(NamedTuple):
    text: str
    source: int | None = None  # The rank that sent the row, if it has yet to say which token it is.
    place: int = 0  # Of the row, among those from that rank.


class _Spot(NamedTuple):
    place: list[int]
    text: str


def of_layout(got: Layout, wanted: Layout) -> Difference | None:
    for name, ours, theirs in zip(_LAYOUT, got, wanted, strict=True):
        if spot := _first(name, ours, theirs):
            return Difference(spot.text)
    return None


def of_results(
    call: Call, form: Form, request: Request, got: Result, wanted: Result
) -> Difference | None:
    is_combine = call.signature.operation in COMBINES
    if call.is_low_latency and is_combine:
        assert request.topk_idx is not None
        return of_weighted_sums(request.routes, request.topk_idx, got.rows, wanted.rows)
    if call.is_low_latency:
        return of_expert_rows(got, wanted)
    if is_combine:
        return of_combined(request.routes.compact, got, wanted)
    if wanted.routes is not None and (difference := of_routes(got, wanted)):
        return difference
    routes = wanted.routes or request.routes
    if form.elastic is not None and form.elastic.is_expanded:
        return of_expanded(routes.elastic, form.style, got, wanted)
    return of_received(routes.compact, got, wanted)


def of_routes(got: Result, wanted: Result) -> Difference | None:
    parts = {"handle[0]": "rank_prefix", "the handle's routes": "send_index"}
    if wanted.routes.layout.form is not None:
        parts = {
            f"handle.{name}": part for name, part in zip(_SUMMARY, Summary._fields, strict=True)
        }
        kept = wanted.routes.layout.parts
        parts |= {f"the handle's {part}": part for part in _ROUTES if part in kept}
    for name, part in parts.items():
        if spot := _first(name, got.routes.part(part), wanted.routes.part(part)):
            return Difference(spot.text)
    ours, theirs = torch.tensor(got.counts), torch.tensor(wanted.counts)
    spot = _first("num_recv_tokens_per_expert_list", ours, theirs)
    return spot and Difference(spot.text)


def of_received(plan: Plan, got: Result, wanted: Result) -> Difference | None:
    ends = plan.rank_prefix[:, plan.topology.rank].tolist()
    for name, ours, theirs in zip(_RECEIVED, got[:4], wanted[:4], strict=True):
        defined = slice(ends[-1] if name.startswith("recv_x") else None)
        if ours is None or theirs is None:
            continue
        if spot := _first(name, ours[defined], theirs[defined]):
            row = spot.place[0]
            source = sum(end <= row for end in ends)
            if source == len(ends):
                return Difference(f"{spot.text}. That row is padding")
            return Difference(spot.text, source, row - [0, *ends][source])
    return None


def of_expanded(
    routes: ElasticPlan, style: RowStyle, got: Result, wanted: Result
) -> Difference | None:
    is_defined = torch.zeros(routes.num_rows, dtype=torch.bool, device=routes.slots.device)
    is_defined[routes.slots[(routes.slots >= 0) & (routes.slots < routes.num_rows)]] = True
    if style.zeroes_gaps:
        end = int(routes.ends[-1])
        is_defined[: end + -end % routes.form.alignment] = True
    for name, ours, theirs in zip(_RECEIVED, got[:4], wanted[:4], strict=True):
        if spot := _first(name, ours, theirs, rows=is_defined):
            return Difference(spot.text)
    return None


def token_sent(routes: Routes, target: int, place: int) -> int | None:
    tokens = (routes.part("send_index")[:, target] == place).nonzero().flatten().tolist()
    return int(tokens[0]) if tokens else None


def of_combined(plan: Plan, got: Result, wanted: Result) -> Difference | None:
    spot = _first("combined_x", got.rows, wanted.rows, is_sum=True) or _first(
        "combined_topk_weights", got.topk_weights, wanted.topk_weights, is_sum=True
    )
    if spot is None:
        return None
    return _of_sum(spot, (plan.send_index[spot.place[0]] >= 0).nonzero().flatten().tolist())


def of_weighted_sums(
    plan: ExpertPlan, topk_idx: Tensor, got: Tensor, wanted: Tensor
) -> Difference | None:
    if (spot := _first("combined_x", got, wanted, is_sum=True)) is None:
        return None
    experts = [expert for expert in topk_idx[spot.place[0]].tolist() if expert >= 0]
    return _of_sum(spot, [*{expert // plan.shape.experts_per_rank for expert in experts}])


def of_expert_rows(got: Result, wanted: Result) -> Difference | None:
    ranges, tokens = wanted.routes.part("ranges"), wanted.routes.part("source_tokens")
    if spot := _first("recv_count", got.counts, wanted.counts) or _first(
        "handle[1]", got.routes.part("ranges"), ranges
    ):
        return Difference(spot.text)
    fields = {
        "handle[0]": (got.routes.part("source_tokens"), tokens),
        "recv_x": (got.rows, wanted.rows),
        "recv_x's scales": (got.scales, wanted.scales),
    }
    is_filled = torch.arange(tokens.shape[1], device=tokens.device) < wanted.counts[:, None]
    for name, (ours, theirs) in fields.items():
        if spot := _first(name, ours, theirs, rows=is_filled):
            expert, row = spot.place[:2]
            source = int(((ranges[expert] >> 32) + (ranges[expert] & 0xFFFFFFFF) <= row).sum())
            token = int(tokens[expert, row])
            return Difference(f"{spot.text}. That row is token {token} of source rank {source}")
    return None


def _of_sum(spot: _Spot, sources: list[int]) -> Difference:
    terms = f"rows from {validation.name_ranks(sources)}" if sources else "no rows"
    return Difference(f"{spot.text}. That row is token {spot.place[0]}, a sum of {terms}")


def _first(
    name: str,
    got: Tensor | None,
    wanted: Tensor | None,
    is_sum: bool = False,
    rows: Tensor | None = None,
) -> _Spot | None:
    """Bit for bit, except that in a sum any NaN equals any other. `rows` selects what counts."""
    if got is None or wanted is None:
        return None
    if got.shape != wanted.shape:
        return _Spot([0, 0], _contrast(f"the shape of {name}", list(got.shape), list(wanted.shape)))
    ours, theirs = (_bits(one) if rows is None else _bits(one)[rows] for one in (got, wanted))
    differs = ours != theirs
    if is_sum:
        differs &= ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return None
    flat = differs.flatten().to(torch.uint8).argmax()
    index = [int(part) for part in torch.unravel_index(flat, differs.shape)]
    if rows is not None:
        index[:1] = rows.nonzero()[index[0]].tolist()
    return _Spot(index, _contrast(f"{name}{index}", _show(got, index), _show(wanted, index)))


def _contrast(what: str, got: object, wanted: object) -> str:
    return f"{what} is {got} on the fast path, but {wanted} on the reference"


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()]) if tensor.element_size() in _BITS else tensor


def _show(tensor: Tensor, index: list[int]) -> str:
    if tensor.element_size() == 1:  # Torch cannot read every such type.
        return f"{int(_bits(tensor)[tuple(index)]):#04x}"
    return str(tensor[tuple(index)].item())
