"""Finds the first place where the fast path's results differ from the reference's."""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import (
    Delivery,
    Dispatched,
    ExpertPlan,
    ExpertRows,
    Layout,
    Payload,
    Plan,
    RowStyle,
    SlotPlan,
    verdict,
)

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RECEIVED = ("recv_x", "recv_x's scales", "recv_topk_idx", "recv_topk_weights")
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


def of_dispatch(got: Dispatched, wanted: Dispatched) -> Difference | None:
    ours, theirs = (torch.tensor(one.slots_per_local_expert) for one in (got, wanted))
    spot = (
        _first("handle[0]", got.plan.rank_prefix, wanted.plan.rank_prefix)
        or _first("the handle's routes", got.plan.send_index, wanted.plan.send_index)
        or _first("num_recv_tokens_per_expert_list", ours, theirs)
    )
    return (
        Difference(spot.text) if spot else of_received(wanted.plan, got.received, wanted.received)
    )


def of_received(plan: Plan, got: Payload, wanted: Payload) -> Difference | None:
    ends = plan.rank_prefix[:, plan.topology.rank].tolist()
    for name, ours, theirs in zip(_RECEIVED, got, wanted, strict=True):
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


def of_delivery(style: RowStyle, got: Delivery, wanted: Delivery) -> Difference | None:
    for name, ours, theirs in zip(_SUMMARY, got.summary, wanted.summary, strict=True):
        if spot := _first(f"handle.{name}", ours, theirs):
            return Difference(spot.text)
    for ours, theirs in zip(got.routes.tensors, wanted.routes.tensors, strict=True):
        if ours is not got.routes.compact.stamp and (spot := _first("a route", ours, theirs)):
            return Difference(spot.text)
    return of_arranged(wanted.routes, style, got.received, wanted.received)


def of_arranged(
    routes: SlotPlan, style: RowStyle, got: Payload, wanted: Payload
) -> Difference | None:
    if not routes.form.is_expanded:
        return of_received(routes.compact, got, wanted)
    is_defined = torch.zeros(routes.num_rows, dtype=torch.bool, device=routes.slots.device)
    is_defined[routes.slots[routes.slots >= 0]] = True
    if style.zeroes_gaps:
        end = int(routes.ends[-1])
        is_defined[: end + -end % routes.form.alignment] = True
    for name, ours, theirs in zip(_RECEIVED, got, wanted, strict=True):
        if spot := _first(name, ours, theirs, rows=is_defined):
            return Difference(spot.text)
    return None


def token_sent(plan: Plan, target: int, place: int) -> int | None:
    tokens = (plan.send_index[:, target] == place).nonzero().flatten().tolist()
    return int(tokens[0]) if tokens else None


def of_combined(plan: Plan, got: Payload, wanted: Payload) -> Difference | None:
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


def of_expert_rows(got: ExpertRows, wanted: ExpertRows) -> Difference | None:
    ranges, tokens = wanted.plan.part("ranges"), wanted.plan.part("source_tokens")
    if spot := _first("recv_count", got.counts, wanted.counts) or _first(
        "handle[1]", got.plan.part("ranges"), ranges
    ):
        return Difference(spot.text)
    fields = {
        "handle[0]": (got.plan.part("source_tokens"), tokens),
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
    terms = f"rows from {verdict.name_ranks(sources)}" if sources else "no rows"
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
