"""What dispatch and combine mean, in plain torch and torch.distributed.

`backend.py` and `low_latency.py` are the specification. Every backend implements `interface.py`.
"""

from .backend import ReferenceBackend
from .errors import (
    ArgumentError,
    BackendUnavailable,
    CapacityError,
    CheckFailed,
    EPError,
    PeerTimeout,
    RankMismatch,
)
from .expert_plan import ExpertPlan, ExpertShape
from .interface import (
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    Backend,
    Call,
    Cast,
    Dispatched,
    ExpertRows,
    Layout,
    Payload,
    Plan,
    Receive,
    Routing,
    Signature,
    Tallies,
    Topology,
    Transport,
)
from .progress import Ledger, Progress
from .rollcall import RollCall

__all__ = [
    "LOW_LATENCY_BARRIER",
    "LOW_LATENCY_COMBINE",
    "LOW_LATENCY_DISPATCH",
    "ArgumentError",
    "Backend",
    "BackendUnavailable",
    "Call",
    "CapacityError",
    "Cast",
    "CheckFailed",
    "Dispatched",
    "EPError",
    "ExpertPlan",
    "ExpertRows",
    "ExpertShape",
    "Layout",
    "Ledger",
    "Payload",
    "PeerTimeout",
    "Plan",
    "Progress",
    "RankMismatch",
    "Receive",
    "ReferenceBackend",
    "RollCall",
    "Routing",
    "Signature",
    "Tallies",
    "Topology",
    "Transport",
]
