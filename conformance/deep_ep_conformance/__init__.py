"""Property tests for any module with DeepEP's API.

`strategies` draws a `Case`, and `playing` makes its calls on the module in a `RankPool`.
`properties` compares the results, bit for bit, with those of a *judge*: the reference backend, or
the *oracle*, which is the specification in `deep_ep_reference.spec`.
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
