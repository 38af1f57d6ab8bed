"""Property tests for any module with DeepEP's API.

`strategies` draws a `Case`, `playing` plays it on the module in a `RankPool`, and `properties`
compares the results, bit for bit, with the reference's or the oracle's.
"""

from .buffers import Target
from .cases import Case
from .pool import Rank, RankFailure, RankPool
from .properties import Mismatch, check_case, check_random_cases

__all__ = [
    "Case",
    "Mismatch",
    "Rank",
    "RankFailure",
    "RankPool",
    "Target",
    "check_case",
    "check_random_cases",
]
