"""Dispatch and combine in plain torch: what they mean, and a backend that runs on any group.

`spec` is the specification, as pure functions over the inputs of all ranks. Start there.
`ReferenceBackend` computes the same results with torch.distributed, and shares no code with it.
The other names are the errors, and the types of a backend's arguments and results.
"""

from .backend import ReferenceBackend
from .compat import Backend, Ledger, RollCall, SlotForm, SlotPlan, Tallies, Transport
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
    DEFERRED_BIAS,
    EXPANDED_DISPATCH,
    LOW_LATENCY_BARRIER,
    LOW_LATENCY_COMBINE,
    LOW_LATENCY_DISPATCH,
    Call,
    CallerStats,
    Cast,
    Delivery,
    Dispatched,
    ExpertRows,
    Layout,
    Payload,
    Receive,
    Routing,
    RowSignals,
    RowStyle,
    Signature,
    Summary,
    Sums,
)
from .plan import ElasticForm, ElasticPlan, Plan, Topology
from .progress import Counters, Progress
from .store_group import StoreGroup

__all__ = [
    "BARRIER",
    "CACHED_ELASTIC_DISPATCH",
    "COMPACT_DISPATCH",
    "DEFERRED_BIAS",
    "EXPANDED_DISPATCH",
    "LOW_LATENCY_BARRIER",
    "LOW_LATENCY_COMBINE",
    "LOW_LATENCY_DISPATCH",
    "ArgumentError",
    "Backend",
    "BackendUnavailable",
    "Call",
    "CallerStats",
    "CapacityError",
    "Cast",
    "CheckFailed",
    "Counters",
    "Delivery",
    "Dispatched",
    "EPError",
    "ElasticForm",
    "ElasticPlan",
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
    "RowSignals",
    "RowStyle",
    "Signature",
    "SlotForm",
    "SlotPlan",
    "StoreGroup",
    "Summary",
    "Sums",
    "Tallies",
    "Topology",
    "Transport",
]
