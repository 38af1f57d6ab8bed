"""DeepEP's API for mixture-of-experts dispatch and combine: fast, exact, and it never hangs."""

import torch

from deep_ep_reference import (
    ArgumentError,
    BackendUnavailable,
    CapacityError,
    CheckFailed,
    EPError,
    PeerTimeout,
    RankMismatch,
)

from .alias import install_alias
from .api.buffer import Buffer
from .api.config import Config
from .api.elastic import ElasticBuffer
from .api.elastic_handle import EPHandle
from .api.events import EventHandle, EventOverlap
from .api.handle import Handle, LowLatencyHandle
from .layer.expert_parallel import ExpertParallel, Route

topk_idx_t = torch.int64

__all__ = [
    "ArgumentError",
    "BackendUnavailable",
    "Buffer",
    "CapacityError",
    "CheckFailed",
    "Config",
    "EPError",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "ExpertParallel",
    "Handle",
    "LowLatencyHandle",
    "PeerTimeout",
    "RankMismatch",
    "Route",
    "install_alias",
    "topk_idx_t",
]
