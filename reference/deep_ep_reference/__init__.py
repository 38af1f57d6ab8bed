"""What dispatch and combine mean, in plain torch and torch.distributed.

`backend.py`, `low_latency.py` and `slots.py` are the specification. Every backend implements
`interface.py`.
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
    BARRIER,
    CACHED_ELASTIC_DISPATCH,
    COMPACT_DISPATCH,
    EXPANDED_DISPATCH,
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    Backend,
    Call,
    Cast,
    Delivery,
    Dispatched,
    ExpertRows,
    Layout,
    Payload,
    Receive,
    Routing,
    RowStyle,
    Signature,
    Summary,
    Sums,
    Tallies,
    Transport,
)
from .plan import Plan, SlotForm, SlotPlan, Topology
from .progress import Ledger, Progress
from .rollcall import RollCall

__all__ = [
    "BARRIER",
    "CACHED_ELASTIC_DISPATCH",
    "COMPACT_DISPATCH",
    "EXPANDED_DISPATCH",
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
    "Delivery",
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
    "RowStyle",
    "Signature",
    "SlotForm",
    "SlotPlan",
    "Summary",
    "Sums",
    "Tallies",
    "Topology",
    "Transport",
]
