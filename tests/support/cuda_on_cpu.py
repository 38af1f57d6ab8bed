"""Lets a framework that names CUDA throughout run on the CPU. It changes its process for good."""

from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        if "device" in keywords:
            keywords["device"] = "cpu"
        if function is torch.Tensor.to:
            arguments = ["cpu" if _is_gpu(one) else one for one in arguments]
        result = function(*arguments, **keywords)
        if function is torch.Tensor.type and isinstance(result, str):  # Optimizers check it.
            return result.replace("torch.", "torch.cuda.")
        return result


def _is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Idle:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _name):
        return _Idle


def _nothing(*_, **__):
    pass


def install():
    quiet = "synchronize", "set_stream", "manual_seed", "set_rng_state", "_lazy_init", "_lazy_call"
    mock.patch.multiple(
        torch.cuda,
        **dict.fromkeys(quiet, _nothing),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Idle),
        current_device=lambda: "cpu",
        stream=lambda _: nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    ).start()
    mock.patch.object(torch.cuda.random, "get_rng_state", torch.cuda.get_rng_state).start()
    mock.patch.multiple(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing).start()
    mock.patch.multiple(
        torch.Tensor, cuda=lambda tensor, *_, **__: tensor, record_stream=_nothing
    ).start()

    def all_to_all(output, rows, output_split_sizes=None, input_split_sizes=None, **options):
        """Gloo takes only lists."""
        sizes = [
            one if one is None else [*map(int, one)]
            for one in (output_split_sizes, input_split_sizes)
        ]
        return real(output, rows, *sizes, **options)

    real, dist.all_to_all_single = dist.all_to_all_single, all_to_all
    _OnCpu().__enter__()
