"""A handle as one tensor, which autograd, checkpointing and compiled graphs can all carry."""

import torch
from torch import Tensor

from deep_ep_reference import Plan, SlotForm, SlotPlan, Topology


def pack(routes: SlotPlan) -> Tensor:
    send_index, rank_prefix, stamp, *others = routes.tensors
    parts = stamp.view(torch.int32), send_index, rank_prefix, *others  # The int64 stays aligned.
    return torch.cat([part.flatten() for part in parts])


def length(form: SlotForm, num_ranks: int, num_tokens: int, num_compact: int) -> int:
    sent = (num_tokens + num_ranks) * num_ranks + 3 * num_tokens * form.topk
    return 2 + sent + num_compact * (1 + form.topk) + form.num_experts // num_ranks


def unpack(
    words: Tensor, topology: Topology, form: SlotForm, num_tokens: int, num_rows: int
) -> SlotPlan:
    num_ranks, topk = topology.num_ranks, form.topk
    num_compact = (len(words) - length(form, num_ranks, num_tokens, 0)) // (1 + topk)
    shapes = [
        (2,),
        (num_tokens, num_ranks),
        (num_ranks, num_ranks),
        (num_tokens, topk),
        (2, num_tokens, topk),
        (num_compact,),
        (num_compact, topk),
        (form.num_experts // num_ranks,),
    ]
    parts = words.split([torch.Size(shape).numel() for shape in shapes])
    stamp, send_index, rank_prefix, *others = (
        part.view(shape) for part, shape in zip(parts, shapes, strict=True)
    )
    compact = Plan(topology, num_compact, send_index, rank_prefix, stamp.view(torch.int64))
    return SlotPlan(compact, form, num_rows, *others)
