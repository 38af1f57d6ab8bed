"""How the reference backend runs low-latency mode. `spec.low_latency` defines the results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import fp8, validation
from .errors import EPError
from .exchange import Exchange
from .expert_plan import ExpertPlan, ExpertShape, num_words
from .interface import Call, CallerStats, Cast, ExpertRows
from .tensors import RowType, as_bytes


def expert_shape(call: Call, num_ranks: int) -> ExpertShape:
    signature = call.signature
    num_local = signature.num_experts // num_ranks
    return ExpertShape(num_ranks, signature.max_tokens, signature.hidden, num_local, signature.topk)


def dispatch(
    exchange: Exchange, call: Call, x: Tensor, topk_idx: Tensor, stats: CallerStats
) -> ExpertRows:
    rank, device, cast = exchange.topology.rank, x.device, call.signature.cast
    shape = expert_shape(call, exchange.topology.num_ranks)
    num_ranks, _, _, num_local, topk = shape
    capacity = shape.rows[1]
    fields = [x] if cast is Cast.NONE else list(fp8.cast_to_fp8(x, cast))
    rows = RowType(shape.rows[1:], fields[0].dtype).allocate(num_local, device)
    plan = ExpertPlan(shape, len(x), x.new_empty(num_words(shape), dtype=torch.int32))

    # A token travels once to each rank that holds one of its experts, with its number and its ids.
    owners = topk_idx.long().div(num_local, rounding_mode="floor")
    is_sent = (owners == torch.arange(num_ranks, device=device)[:, None, None]).any(2)
    is_sent[sorted(exchange.masked)] = False
    tokens, sent = is_sent.nonzero()[:, 1], is_sent.sum(1).tolist()
    fields.append(torch.cat([torch.arange(len(x), device=device)[:, None], topk_idx.long()], 1))
    outgoing = [as_bytes(field).index_select(0, tokens) for field in fields]
    error = validation.find_bad_id(topk_idx, call.signature.num_experts)
    recv_counts = _exchange_counts(exchange, call, 0, error, sent, stats.waited)
    received = [max(count, 0) for count in recv_counts]
    incoming = [RowType.of(field).allocate(sum(received), device) for field in fields]
    exchange.move(call, list(zip(outgoing, incoming, strict=True)), sent, received)
    exchange.count(call, sent, sum(RowType.of(field).num_bytes for field in fields[:-1]))

    # Arrivals are ordered by source rank, then token. So is each expert's share of them.
    source_tokens, ids = incoming[-1][:, 0], incoming[-1][:, 1:] - rank * num_local
    sources = torch.repeat_interleave(torch.tensor(received, device=device))
    arrival, k = ((ids >= 0) & (ids < num_local)).nonzero().unbind(1)
    pairs, pair_of_slot = (ids[arrival, k] * capacity + arrival).unique(return_inverse=True)
    experts, arrivals = pairs // capacity, pairs % capacity
    counts = torch.bincount(
        experts * num_ranks + sources[arrivals], minlength=num_local * num_ranks
    )
    counts = counts.view(num_local, num_ranks)
    totals = counts.sum(1)
    places = torch.arange(len(pairs), device=device) - (totals.cumsum(0) - totals)[experts]
    row_numbers = experts * capacity + places

    as_bytes(rows.flatten(0, 1))[row_numbers] = as_bytes(incoming[0])[arrivals]
    scales = None
    if cast is not Cast.NONE:
        scales = incoming[1].new_empty(num_local, incoming[1].shape[1], capacity).transpose(1, 2)
        scales[experts, places] = incoming[1][arrivals]

    plan.part("stamp")[0] = exchange.new_plan_id(call)
    plan.part("ranges").copy_((counts.cumsum(1) - counts) << 32 | counts)
    plan.part("source_tokens")[experts, places] = source_tokens[arrivals].int()
    plan.part("sent_ids")[: topk_idx.numel()] = topk_idx.flatten()
    routes = torch.stack([source_tokens[arrival] * topk + k, row_numbers[pair_of_slot]], 1).int()
    num_routes = torch.bincount(sources[arrival], minlength=num_ranks).tolist()
    for source, theirs in enumerate(routes.split(num_routes)):
        plan.part("routes")[source, : len(theirs)] = theirs
        plan.part("num_routes")[source] = len(theirs) if recv_counts[source] >= 0 else -1
        if source == rank:
            plan.part("own_rows")[theirs[:, 0]] = theirs[:, 1]
    if stats.received is not None:
        stats.received.add_(totals.to(stats.received.dtype))
    return ExpertRows(rows, scales, totals.int(), plan)


def combine(
    exchange: Exchange,
    call: Call,
    plan: ExpertPlan,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    out: Tensor,
    stats: CallerStats,
) -> None:
    num_tokens, topk = topk_idx.shape
    plan_id = int(plan.part("stamp"))
    sent = [
        0 if rank in exchange.masked or plan_id == 0 else max(count, 0)
        for rank, count in enumerate(plan.part("num_routes").tolist())
    ]
    routes = torch.cat([plan.part("routes")[rank, :count] for rank, count in enumerate(sent)])
    outgoing = [x.flatten(0, 1).index_select(0, routes[:, 1]), routes[:, 0].contiguous()]

    # The caller may have cleared or moved ids since the dispatch. So each slot looks for a
    # dispatched slot of its token with the same expert, and takes that slot's row.
    sent_ids = plan.part("sent_ids")[: topk_idx.numel()].view_as(topk_idx)
    sent_slot = torch.full_like(topk_idx, -1)
    for k in range(topk):
        sent_slot.masked_fill_((topk_idx == sent_ids[:, k, None]) & (topk_idx >= 0), k)
    unknown = (sent_slot < 0) & (topk_idx != -1)
    error = validation.find_bad_id(topk_idx, call.signature.num_experts, unknown)
    error = error if plan_id != 0 else validation.empty_plan()
    recv_counts = _exchange_counts(exchange, call, plan_id, error, sent, stats.waited)
    received = [max(count, 0) for count in recv_counts]
    rows, slots = (RowType.of(field).allocate(sum(received), x.device) for field in outgoing)
    exchange.move(call, list(zip(outgoing, (rows, slots), strict=True)), sent, received)
    exchange.count(call, sent, RowType.of(rows).num_bytes)

    row_of_slot = slots.new_full((num_tokens, topk), -1)
    row_of_slot.view(-1)[slots] = torch.arange(len(slots), dtype=slots.dtype, device=x.device)
    row_of_slot = row_of_slot.gather(1, sent_slot.long().clamp(min=0)).masked_fill(
        sent_slot < 0, -1
    )
    total = torch.zeros_like(out, dtype=torch.float32)
    for k in range(topk):
        (tokens,) = (row_of_slot[:, k] >= 0).nonzero().unbind(1)
        terms = rows[row_of_slot[tokens, k]].float() * topk_weights[tokens, k, None]
        total[tokens] = total[tokens] + terms
    out.copy_(total)


def finished(device: torch.device) -> Callable[[], None]:
    """The receive hook of a finished call. It only makes the current stream wait."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.current_stream(device).record_event()
    return lambda: torch.cuda.current_stream(device).wait_event(event)


def _exchange_counts(
    exchange: Exchange,
    call: Call,
    plan_id: int,
    error: EPError | None,
    sent: Sequence[int],
    waited: Tensor | None,
) -> list[int]:
    """Exchange headers. Returns the rows that come from each rank, or -1 if it is masked."""
    rank = exchange.topology.rank
    send_counts = exchange.exchange_headers(call, plan_id, error, sent)
    last, waited_ns = exchange.last_wait
    if waited is not None and last != rank:
        waited[last] += waited_ns
    return [-1 if peer in exchange.masked else send_counts[peer][rank] for peer in range(len(sent))]
