"""The library with the fault that PLANTED names, for testing the conformance suite itself."""

import os
import time
from contextlib import suppress

import torch

import deep_ep_fast
from deep_ep_fast import Config  # noqa: F401


class _Planted:
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.fault, self.latest, self.earlier_rows = os.environ["PLANTED"], None, None


class Buffer(_Planted, deep_ep_fast.Buffer):
    def dispatch(self, x, *arguments, **options):
        if self.fault == "a swallowed error":
            with suppress(deep_ep_fast.ArgumentError):
                return super().dispatch(x, *arguments, **options)
            return None
        if self.fault == "counts not aligned":
            options["expert_alignment"] = 1
        if self.fault in ("a hang", "a crash") and self.rank == 0:
            with suppress(FileExistsError):  # Only once.
                os.mkdir(os.environ["PLANTED_MARK"])
                time.sleep(600) if self.fault == "a hang" else os._exit(1)
        received, ids, weights, *rest = super().dispatch(x, *arguments, **options)
        rows = received[0] if isinstance(received, tuple) else received
        bits = rows.view(torch.uint8) if rows.numel() else rows
        if self.fault == "two rows swapped" and len(rows) > 1:
            bits[:2] = bits[:2].flip(0)
        if self.fault == "a wrong scale" and rows is not received and len(rows):
            received[1][-1] = received[1][0]
        if self.fault == "global ids" and ids is not None:
            ids += 4 * self.rank * (ids >= 0)
        if self.fault == "a stale flag":  # The last row has not come yet.
            if self.earlier_rows is not None and self.earlier_rows.shape == bits.shape:
                bits[-1:] = self.earlier_rows[-1:]
            self.earlier_rows = bits.clone()
        return received, ids, weights, *rest

    def combine(self, x, handle, topk_weights=None, bias=None, *arguments, **options):
        if self.fault == "a dropped bias" and isinstance(bias, tuple):
            bias = bias[0]
        if self.fault == "flushed denormals":
            x = x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)
        rows, *rest = super().combine(x, handle, topk_weights, bias, *arguments, **options)
        if self.fault == "a changed input":
            x.zero_()
        if self.fault == "reversed sums" and len(rows) >= 3:
            rows = rows.flip(0)
        return rows, *rest

    def low_latency_dispatch(self, *arguments, **options):
        received, counts, handle, event, hook = super().low_latency_dispatch(*arguments, **options)
        if self.fault == "rounded scales" and isinstance(received, tuple):
            received[1].view(torch.int32).bitwise_and_(~1)
        if self.fault == "another row order":  # No fault, by DeepEP's promises.
            for tensor in (*(received if isinstance(received, tuple) else [received]), handle[0]):
                _reverse_each_source(tensor, handle[1])
        self.latest = handle

        def stale_hook():
            hook()
            if self.fault == "a stale hook" and self.latest is not handle:
                counts.zero_()

        return received, counts, handle, event, hook and stale_hook

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **options):
        if self.fault == "another row order":
            x = x.clone()
            for tensor in (x, self.get_next_low_latency_combine_buffer(handle)):
                _reverse_each_source(tensor, handle[1])
        if self.fault == "weights in BF16":
            topk_weights = topk_weights.bfloat16()
        return super().low_latency_combine(x, topk_idx, topk_weights, handle, **options)


class ElasticBuffer(_Planted, deep_ep_fast.ElasticBuffer):
    def dispatch(self, *arguments, **options):
        if self.fault == "row-major scales":
            options["use_tma_aligned_col_major_sf"] = False
        *received, handle, event = super().dispatch(*arguments, **options)
        if self.fault == "ends for sums":
            counts = handle.num_unaligned_recv_tokens_per_expert
            handle.psum_num_recv_tokens_per_expert = counts.cumsum(0, dtype=torch.int32)
        return *received, handle, event


def _reverse_each_source(tensor, ranges):
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    for rows, own_ranges in zip(bits, ranges.tolist(), strict=True):
        for first, count in (divmod(word, 1 << 32) for word in own_ranges):
            rows[first : first + count] = rows[first : first + count].flip(0)
