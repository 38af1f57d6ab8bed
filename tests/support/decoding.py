"""What the tests of low-latency mode share."""

import torch

from support import Batch, assert_same


class Decoding(Batch):
    """Expert e multiplies by 1 + e % 7, so a row from the wrong expert shows."""

    def __init__(self, rank, tokens=4, *arguments, max_tokens=8, **options):
        super().__init__(rank, tokens, *arguments, **options)
        self.max_tokens, num_local = max_tokens, self.num_experts // rank.count
        experts = rank.index * num_local + torch.arange(num_local, device=rank.device)
        self._gains = (1 + experts % 7).to(self.x.dtype)[:, None, None]

    def send(self, buffer, **changes):
        given = {
            "x": self.x,
            "topk_idx": self.ids,
            "num_max_dispatch_tokens_per_rank": self.max_tokens,
            "num_experts": self.num_experts,
            "use_fp8": False,
        }
        return buffer.low_latency_dispatch(**given | changes)

    def experts(self, rows):
        return rows * self._gains

    def collect(self, buffer, rows, handle, **changes):
        given = {"x": self.experts(rows), "topk_idx": self.ids, "topk_weights": self.weights}
        return buffer.low_latency_combine(**given | {"handle": handle} | changes)

    def step(self, buffer):
        rows, _, handle, _, _ = self.send(buffer)
        return self.collect(buffer, rows, handle)[0]

    def weighted(self, masked=()):
        """What a step gives, without the experts of the `masked` ranks."""
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for ids, weights in zip(self.ids.T, self.weights.T, strict=True):
            counts = ids >= 0
            for rank in masked:
                counts &= ids // (self.num_experts // self.num_ranks) != rank
            total += (self.x.float() * (1 + ids % 7)[:, None]) * (weights * counts)[:, None]
        return total.to(self.x.dtype)

    def decode(self, buffer, masked=()):
        sums = self.step(buffer)
        buffer.check()
        assert_same(sums, self.weighted(masked))

    def become(self, other):
        """In place, as the inputs of a graph change."""
        for name in ("x", "ids", "weights"):
            getattr(self, name).copy_(getattr(other, name))


def captured(function):
    """The graph, and what the function returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, function()
        finally:
            graph.capture_end()


def masks(buffer, rank, dtype=torch.int32):
    status = torch.full((rank.count,), 9, dtype=dtype, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()
