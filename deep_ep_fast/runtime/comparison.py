"""Finds the first place where the fast path's results differ from the reference's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_reference import Call, Layout, RowStyle, fp4, validation

from ..interface import COMBINES, Form, Request, Result
from ..routes import MAX_DECODE_TOKENS, Routes

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RECEIVED = ("recv_x", "recv_x's scales", "recv_topk_idx", "recv_topk_weights")
_LAYOUT = (
    "num_tokens_per_rank",
    "num_tokens_per_rdma_rank",
    "num_tokens_per_expert",
    "is_token_in_rank",
)
# Parts of `Routes`, and what callers know them as.
_HANDLE = {"rank_prefix": "handle[0]", "send_index": "the handle's routes"}
_ELASTIC_HANDLE = {
    "topk_idx": "handle.topk_idx",
    "counts": "handle.num_unaligned_recv_tokens_per_expert",
    "rank_sums": "handle.psum_num_recv_tokens_per_scaleup_rank",
    "expert_sums": "handle.psum_num_recv_tokens_per_expert",
    "metadata": "handle.recv_src_metadata",
}
_ELASTIC_ROUTES = (
    *("send_index", "rank_prefix", "sent_ids", "orders", "tokens", "slots", "ends"),
    *("send_rows", "overflowed"),
)

Tensors = Iterable[Tensor | None]


class Difference(NamedTuple):
    text: str
    place: Sequence[int] = (0, 0)  # The index of the first element that differs.
    source: int | None = None  # The rank that sent the row, if it has yet to say which token it is.
    number: int = 0  # Of the row, among those from that rank.

    def of_row(self, what: str) -> "Difference":
        return self._replace(text=f"{self.text}. That row is {what}")


def of_layout(got: Layout, wanted: Layout) -> Difference | None:
    return _first(_LAYOUT, got, wanted)


def of_slots(got: Tensors, wanted: Tensors) -> Difference | None:
    return _first(("topk_idx", "topk_weights"), got, wanted)


def of_loans(got: Tensors, wanted: Tensors) -> Difference | None:
    return _first(("the mapping", "the new topk_idx"), got, wanted)


def of_experts(got: Tensor, wanted: Tensor, are_sums: bool) -> Difference | None:
    return _first(["gradients" if are_sums else "slots"], [got], [wanted], is_sum=are_sums)


def of_results(
    call: Call, form: Form, request: Request, got: Result, wanted: Result
) -> Difference | None:
    if call.kind in COMBINES:
        if got.finish is not None and wanted.finish is not None:  # The biases are yet to be made.
            got, wanted = got.finish(()), wanted.finish(())
        return _of_sums(request, got, wanted)
    if call.signature.cast.is_fp4:
        got, wanted = (_with_scales_by_row(one) for one in (got, wanted))
    if call.is_low_latency:
        return _of_expert_rows(got, wanted)
    if wanted.routes is not None and (found := _of_handle(got, wanted)):
        return found
    routes = wanted.routes or request.routes
    if form.elastic is not None and form.elastic.is_expanded:
        return _first(_RECEIVED, got[:4], wanted[:4], _expanded_rows(routes, form.style))
    return _of_compact_rows(routes, got, wanted)


def token_sent(routes: Routes, target: int, number: int) -> int | None:
    tokens = (routes.part("send_index")[:, target] == number).nonzero().flatten().tolist()
    return int(tokens[0]) if tokens else None


def _of_handle(got: Result, wanted: Result) -> Difference | None:
    names, layout = _HANDLE, wanted.routes.layout
    if layout.form is not None:
        kept = {part: f"the handle's {part}" for part in _ELASTIC_ROUTES if part in layout.parts}
        if layout.form.is_fixed and wanted.routes.num_tokens <= MAX_DECODE_TOKENS:
            kept.pop("send_rows", None)  # The decode kernel leaves it unwritten, and none reads it.
        names = _ELASTIC_HANDLE | kept
    ours, theirs = (
        [*map(one.routes.part, names), torch.tensor(one.counts)] for one in (got, wanted)
    )
    return _first([*names.values(), "num_recv_tokens_per_expert_list"], ours, theirs)


def _of_compact_rows(routes: Routes, got: Result, wanted: Result) -> Difference | None:
    ends = routes.part("rank_prefix")[:, routes.layout.topology.rank].tolist()
    has_arrived = torch.arange(len(wanted.rows), device=wanted.rows.device) < ends[-1]
    # Ids and weights are defined in the padding too.
    found = _first(_RECEIVED[:2], got[:2], wanted[:2], has_arrived)
    if (found := found or _first(_RECEIVED[2:], got[2:4], wanted[2:4])) is None:
        return None
    row = found.place[0]
    if (source := sum(end <= row for end in ends)) == len(ends):
        return found.of_row("padding")
    return found._replace(source=source, number=row - [0, *ends][source])


def _expanded_rows(routes: Routes, style: RowStyle) -> Tensor:
    """Marks those whose content is defined."""
    plan = routes.elastic
    is_defined = torch.zeros(plan.num_rows, dtype=torch.bool, device=plan.slots.device)
    is_defined[plan.slots[(plan.slots >= 0) & (plan.slots < plan.num_rows)]] = True
    if style.zeroes_gaps:
        end = int(plan.ends[-1])
        is_defined[: end + -end % plan.form.alignment] = True
    return is_defined


def _with_scales_by_row(result: Result) -> Result:
    assert result.scales is not None
    return result._replace(scales=fp4.by_row(result.scales, result.rows.shape[1]))


def _of_expert_rows(got: Result, wanted: Result) -> Difference | None:
    ranges, tokens = wanted.routes.part("ranges"), wanted.routes.part("source_tokens")
    ours, theirs = ([one.counts, one.routes.part("ranges")] for one in (got, wanted))
    if found := _first(("recv_count", "handle[1]"), ours, theirs):
        return found
    is_filled = torch.arange(tokens.shape[1], device=tokens.device) < wanted.counts[:, None]
    ours, theirs = ([one.routes.part("source_tokens"), *one[:4]] for one in (got, wanted))
    names = "handle[0]", *_RECEIVED[:3], "per_token_scale"
    if (found := _first(names, ours, theirs, is_filled)) is None:
        return None
    expert, row = found.place[:2]
    source = int(((ranges[expert] >> 32) + (ranges[expert] & 0xFFFFFFFF) <= row).sum())
    return found.of_row(f"token {int(tokens[expert, row])} of source rank {source}")


def _of_sums(request: Request, got: Result, wanted: Result) -> Difference | None:
    ours, theirs = ((one.rows, one.topk_weights) for one in (got, wanted))
    if not (found := _first(("combined_x", "combined_topk_weights"), ours, theirs, is_sum=True)):
        return None
    token, routes = found.place[0], request.routes
    if request.topk_idx is None:
        sources = (routes.part("send_index")[token] >= 0).nonzero().flatten().tolist()
    else:  # In low-latency mode.
        experts = [expert for expert in request.topk_idx[token].tolist() if expert >= 0]
        sources = [*{expert // routes.shape.experts_per_rank for expert in experts}]
    terms = f"rows from {validation.name_ranks(sources)}" if sources else "no rows"
    return found.of_row(f"token {token}, a sum of {terms}")


def _first(
    names: Sequence[str],
    got: Tensors,
    wanted: Tensors,
    rows: Tensor | None = None,
    is_sum: bool = False,
) -> Difference | None:
    """Bit for bit, except that in a sum any NaN equals any other. `rows` selects what counts."""
    for name, ours, theirs in zip(names, got, wanted, strict=True):
        if ours is None or theirs is None:
            continue
        if ours.shape != theirs.shape:
            return Difference(_contrast(f"the shape of {name}", [*ours.shape], [*theirs.shape]))
        selected = slice(None) if rows is None else rows
        differs = _bits(ours)[selected] != _bits(theirs)[selected]
        if is_sum:
            differs &= ~(ours.isnan() & theirs.isnan())
        if differs.any():
            flat = differs.flatten().to(torch.uint8).argmax()
            index = [int(part) for part in torch.unravel_index(flat, differs.shape)]
            if rows is not None:
                index[:1] = rows.nonzero()[index[0]].tolist()
            values = _show(ours, index), _show(theirs, index)
            return Difference(_contrast(f"{name}{index}", *values), index)
    return None


def _contrast(what: str, got: object, wanted: object) -> str:
    return f"{what} is {got} on the fast path, but {wanted} on the reference"


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()]) if tensor.element_size() in _BITS else tensor


def _show(tensor: Tensor, index: list[int]) -> str:
    if tensor.element_size() == 1:  # Torch cannot read every such type.
        return f"{int(_bits(tensor)[tuple(index)]):#04x}"
    return str(tensor[tuple(index)].item())
