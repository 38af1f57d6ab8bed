"""The routes of a low-latency dispatch, in a form that either backend can write and follow."""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class ExpertShape(NamedTuple):
    """The sizes of a low-latency dispatch.

    Attributes:
        num_ranks: R.
        max_tokens: M, the most tokens that a rank may send.
        hidden: H.
        experts_per_rank: L.
        topk: K.
    """

    num_ranks: int
    max_tokens: int
    hidden: int
    experts_per_rank: int
    topk: int

    @property
    def rows(self) -> tuple[int, int, int]:
        """The shape of the received rows: (L, R * M, H)."""
        return self.experts_per_rank, self.num_ranks * self.max_tokens, self.hidden


class ExpertPlan(NamedTuple):
    """The routes of a low-latency dispatch, which a handle holds.

    Attributes:
        shape: The sizes of the dispatch.
        num_tokens: T, the tokens that this rank sent.
        words: int32 [`num_words(shape)`], which `part` divides into views. It is one tensor because
            each allocation costs a call microseconds.
    """

    shape: ExpertShape
    num_tokens: int
    words: Tensor

    def part(self, name: str) -> Tensor:
        """A view of `words`, such as "source_tokens", which is int32 [L, R * M].

        `expert_plan.parts` lists the names, shapes and types. Any other name raises `KeyError`.
        """
        start, size, dtype = parts(self.shape)[name]
        length = math.prod(size) * dtype.itemsize // 4
        return self.words[start : start + length].view(dtype).view(size)


class Part(NamedTuple):
    start: int
    size: tuple[int, ...]
    dtype: torch.dtype


@cache
def parts(shape: ExpertShape) -> dict[str, Part]:
    """Where each part of a plan lies in its words.

    Slots are numbered token * K + k, and rows are numbered through all L * R * M.
    """
    num_ranks, max_tokens, _, num_local, topk = shape
    num_slots = max_tokens * topk
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        # The plan id, as in `Plan`.
        "stamp": ((1,), torch.int64),
        # first row << 32 | count, of each expert's rows from each rank.
        "ranges": ((num_local, num_ranks), torch.int64),
        # (slot, row) for each slot of each rank that names a local expert, in any order.
        "routes": ((num_ranks, num_slots, 2), torch.int32),
        "num_routes": ((num_ranks,), torch.int32),  # -1 for a masked rank.
        "source_tokens": ((num_local, num_ranks * max_tokens), torch.int32),
        "sent_ids": ((num_slots,), torch.int32),  # This rank's topk_idx.
        "own_rows": ((num_slots,), torch.int32),  # The local row of each of this rank's slots.
        # Between nodes a combine packs each rank's rows in the order of its routes, and only the
        # first of a token's slots for an expert has a route. These are each own slot's index among
        # the routes on its expert's rank; where each rank's rows begin here; and ours on each rank.
        "sent_routes": ((num_slots,), torch.int32),
        "sent_starts": ((num_ranks,), torch.int32),
        "return_starts": ((num_ranks,), torch.int32),
        "end": ((0,), torch.int32),
    }
    lengths = (math.prod(size) * dtype.itemsize // 4 for size, dtype in layout.values())
    starts = itertools.accumulate(lengths, initial=0)
    return {name: Part(start, *layout[name]) for name, start in zip(layout, starts, strict=False)}


def num_words(shape: ExpertShape) -> int:
    """A plan's size. If it were odd, torch could not load a saved view of an int64 part."""
    end = parts(shape)["end"].start
    return end + end % 2
