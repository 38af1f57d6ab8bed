"""What Megatron looks for in HybridEP's compiled module."""


class HybridEpConfigInstance:
    """Having `topk` says that a dispatch takes expert ids, which are faster than a routing map."""

    topk = 0
