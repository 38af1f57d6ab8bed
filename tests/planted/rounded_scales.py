"""FP8 scales lose their last bit."""

import torch

import deep_ep_fast
from deep_ep_fast import Config, ElasticBuffer  # noqa: F401


class Buffer(deep_ep_fast.Buffer):
    def low_latency_dispatch(self, *arguments, use_fp8, **options):
        received, *rest = super().low_latency_dispatch(*arguments, use_fp8=use_fp8, **options)
        if use_fp8:
            received[1].view(torch.int32).bitwise_and_(~1)
        return received, *rest
