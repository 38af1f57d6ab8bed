"""A grouped GEMM that signals each block of rows, as those of the serving engines do."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_ROWS, BLOCK_COLUMNS = 128, 256


def multiply(
    rows: Tensor, weights: Tensor, counts: Tensor, out: Tensor, signals: Tensor, num_sms: int
) -> None:
    """`out[e] = rows[e] @ weights[e].T`. Each tile adds 1 to the signal of its rows."""
    sizes = *rows.shape, out.shape[2], BLOCK_ROWS, BLOCK_COLUMNS, 64
    _multiply[num_sms,](rows, weights, counts, out, signals, *sizes, num_warps=8, num_stages=4)


@triton.jit
def _multiply(
    rows: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    signals: tl.tensor,
    experts: tl.constexpr,
    capacity: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    across, down = tl.cdiv(width, block_columns), tl.cdiv(capacity, block_rows)
    tile = tl.program_id(0)  # Counts the tiles that hold a row, from the expert's first.
    for expert in range(experts):
        num_tiles = tl.cdiv(tl.load(counts + expert), block_rows) * across
        while tile < num_tiles:
            row = tile // across * block_rows + tl.arange(0, block_rows)
            column = tile % across * block_columns + tl.arange(0, block_columns)
            left = rows + (expert * capacity + row % capacity)[:, None] * depth
            right = weights + (expert * width + column % width)[None, :] * depth
            total = tl.zeros((block_rows, block_columns), tl.float32)
            for first in range(0, depth, block_depth):
                k = first + tl.arange(0, block_depth)
                total = tl.dot(tl.load(left + k[None, :]), tl.load(right + k[:, None]), total)
            target = out + (expert * capacity + row)[:, None] * width + column[None, :]
            exists = (row < capacity)[:, None] & (column < width)[None, :]
            tl.store(target, total.to(out.dtype.element_ty), exists)
            tl.debug_barrier()
            tl.atomic_add(signals + expert * down + tile // across, 1, sem="release")
            tile += tl.num_programs(0)
        tile -= num_tiles
