"""A mixture of experts in one process, with which layers on many ranks are compared."""

import torch
from torch.nn.functional import silu

HIDDEN, WIDTH, TOPK = 64, 32, 3


class DenseMoE:
    """Every rank has all weights, and can make every rank's tokens."""

    def __init__(self, rank, dtype=torch.float32, num_experts=None):
        self.rank, self.dtype, self.num_experts = rank, dtype, num_experts or 4 * rank.count
        per_rank = -(-self.num_experts // rank.count)
        self.ours = slice(per_rank * rank.index, per_rank * (rank.index + 1))
        shapes = (
            (HIDDEN, self.num_experts),
            (self.num_experts, HIDDEN, WIDTH),
            (self.num_experts, WIDTH, HIDDEN),
        )
        self.weights = [self._random(seed, shape) / 8 for seed, shape in enumerate(shapes)]

    def leaves(self, counts):
        """This rank's tokens, the router, and its experts' two matrices."""
        router, *experts = self.weights
        tensors = (
            self._tokens(counts)[self.rank.index],
            router,
            *(one[self.ours] for one in experts),
        )
        return [tensor.clone().requires_grad_() for tensor in tensors]

    @staticmethod
    def route(x, router):
        return (x.float() @ router.float()).softmax(1).topk(TOPK)

    def assert_matches(self, counts, y, leaves):
        """Runs the backward pass of `y`, and compares it and all gradients."""
        index, slopes = self.rank.index, self._tokens(counts, seed=1000)
        y.backward(slopes[index])

        tokens = [x.double().requires_grad_() for x in self._tokens(counts)]
        routers = [self.weights[0].double().requires_grad_() for _ in counts]
        up, down = (one.double().requires_grad_() for one in self.weights[1:])
        outputs = []
        for x, router, slope in zip(tokens, routers, slopes, strict=True):
            weights, ids = self.route(x, router)
            rows = torch.einsum(
                "tkw,tkwh->tkh", silu(torch.einsum("th,tkhw->tkw", x, up[ids])), down[ids]
            )
            outputs.append((rows * weights[:, :, None]).sum(1))
            outputs[-1].backward(slope.double())

        wanted = (
            outputs[index],
            tokens[index].grad,
            routers[index].grad,
            up.grad[self.ours],
            down.grad[self.ours],
        )
        # A few roundings of the type. One wrong token or weight is off by far more.
        tolerance = 1e-5 if self.dtype == torch.float32 else 2e-2
        for got, right in zip([y, *(leaf.grad for leaf in leaves)], wanted, strict=True):
            assert got.shape == right.shape
            assert (got - right).norm() <= tolerance * right.norm(), (
                got - right
            ).norm() / right.norm()

    def _tokens(self, counts, seed=100):
        return [self._random(seed + rank, (count, HIDDEN)) for rank, count in enumerate(counts)]

    def _random(self, seed, shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(self.rank.device, self.dtype)


def run_experts(rows, counts, up, down):
    parts = rows.split(counts)
    return torch.cat(
        [silu(part @ first) @ second for part, first, second in zip(parts, up, down, strict=True)]
    )
