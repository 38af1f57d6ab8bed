"""The two ways in which a GEMM tells a low-latency combine which rows it has written."""

import torch

from deep_ep_reference import ArgumentError, ExpertShape, RowSignals

from .arguments import SUMMED_TYPES, TensorChecks, dense, whole_number

_LARGEST = (1 << 31) - 1
# What the engines leave free of their GEMMs, with a signal for each expert and for each block.
_SMS_BY_EXPERT, _SMS_BY_BLOCK = 32, 3


def checked(
    x: object,
    shape: ExpertShape,
    by_expert: object,
    expert_value: object,
    by_block: object,
    block_value: object,
    block_rows: object,
    num_sms: object,
) -> RowSignals:
    """The arguments are those of `Buffer.low_latency_combine`, with `overlap`."""
    (num_local, capacity, _), checks = shape.rows, TensorChecks(getattr(x, "device", None))
    rows = checks.tensor("x", x, (num_local, capacity, "hidden"), SUMMED_TYPES)
    if not rows.is_contiguous() or dense(rows) is not rows:
        raise ArgumentError(
            "with overlap, x must be contiguous and aligned to 16 bytes, since a copy would be "
            "made before the GEMM has written it."
        )
    if (by_expert is None) == (by_block is None):
        raise ArgumentError("overlap needs either src_signals or comp_signal.")
    if by_block is None:
        name, given, size, sms = "src_signals", by_expert, capacity, _SMS_BY_EXPERT
        value = whole_number("src_signal_expect_value", expert_value, 0, _LARGEST)
    else:
        name, given, sms = "comp_signal", by_block, _SMS_BY_BLOCK
        size = min(whole_number("block_m", block_rows, 1), capacity)
        value = whole_number("threshold", block_value, 0, _LARGEST)
    words = checks.tensor(name, given, getattr(given, "shape", ()), (torch.int32, torch.uint32))
    needed = num_local * -(-capacity // size)
    if not words.is_contiguous() or words.numel() < needed:
        raise ArgumentError(
            f"{name} must be contiguous and have at least {needed} entries, but has the shape "
            f"{list(words.shape)} and the strides {list(words.stride())}."
        )
    return RowSignals(words, value, size, whole_number("num_sms", num_sms or sms, 1, _LARGEST))
