"""Moves experts between their owners and spare slots, as dispatches whose tokens are pieces.

The dispatch is a `Buffer`'s, with a fixed number of rows. That one is routed by marks, so an expert
can go to any number of ranks, and it never reads a token that goes nowhere.
"""

from functools import lru_cache

import torch
from torch import Tensor

from deep_ep_reference import Routing

from ..cuda._native import kinds
from ..interface import Arrival, Request, Result
from . import arguments
from .arguments import MAX_TOKENS, dense, within_limit
from .operation import Operation

_MAX_PIECE_BYTES = 14 << 10  # One bulk copy of a warp moves it.


def send(
    operation: Operation,
    tokens: Tensor,
    routing: Routing,
    num_sms: int,
    inputs: tuple[Tensor, ...] = (),
    compared: int = 0,
) -> Result:
    """Dispatches without a host sync. `inputs` are the caller's. Ranks must agree on `compared`."""
    ids, num_experts = routing.topk_idx, len(routing.slots_per_expert)
    key = "lending", kinds(len(tokens), tokens, ids), num_experts, compared, num_sms
    if operation.checks_for(key, 0, inputs):
        sent = tokens, None, ids, None
        signature, form = arguments.describe(str(operation.name), sent, num_experts)
        operation.prepare(signature._replace(max_tokens=compared), form, num_sms=num_sms)
    return operation.run(Request(tokens, None, ids, None, routing))


def move_experts(
    operation: Operation,
    source: Tensor,
    target: Tensor,
    mapping: Tensor,
    experts_per_rank: int,
    node_size: int,
    adds: bool,
    num_sms: int,
    *,
    error_id: Tensor | None = None,
    inputs: tuple[Tensor, ...] = (),
) -> None:
    """Copies this rank's experts into spare slots, or with `adds` its slots onto their experts.

    `source` and `target` are dense and two-dimensional. `mapping` is as in an `Arrival`. `error_id`
    fails the call on all ranks unless it is -1.
    """
    (num_ranks, num_spares), (count, width) = mapping.shape, source.shape
    rank, piece = operation._buffer.rank, _piece_width(width, source.element_size())
    num_pieces, room = width // piece, num_spares * (node_size if adds else 1)
    what = f"the number of pieces, of {piece * source.element_size()} bytes, in which experts"
    within_limit(f"{what} are sent", count * num_pieces, MAX_TOKENS)
    within_limit(f"{what} can arrive", room * num_pieces, 64 * MAX_TOKENS)

    if adds:
        owners = mapping[rank, :, None] // experts_per_rank
        marks = owners == torch.arange(num_ranks, device=mapping.device)
    else:
        first = rank * experts_per_rank
        ours = torch.arange(first, first + count, device=mapping.device)
        marks = (ours[:, None, None] == mapping).any(2)
    marks = dense(marks[:, None].expand(-1, num_pieces, -1)).flatten(0, 1)
    ids = None if error_id is None else dense(error_id.expand(len(marks), 1))
    routing = Routing(
        marks, mapping.new_zeros(num_ranks * experts_per_rank), ids, room * num_pieces
    )
    pieces = source.view(len(marks), piece)
    result = send(operation, pieces, routing, num_sms, inputs, num_spares * num_pieces)
    arrival = Arrival(result.rows, mapping, experts_per_rank, adds)
    operation.place(arrival, target, num_sms)


@lru_cache(256)
def _piece_width(width: int, element_bytes: int) -> int:
    """The largest that divides `width`. If it can, it keeps the pieces aligned for wide loads."""
    step = 1 if width * element_bytes % 16 else 16 // element_bytes
    largest = min(width, _MAX_PIECE_BYTES // element_bytes)
    return next(size for size in range(largest, 0, -step) if width % size == 0)
