"""DeepEP's API for mixture-of-experts dispatch and combine: fast, exact, and it never hangs."""

from importlib import metadata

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
from .api.allocator import BufferAllocator
from .api.base import BufferBase
from .api.buffer import Buffer
from .api.config import Config
from .api.elastic import ElasticBuffer
from .api.elastic_handle import EPHandle
from .api.ep_buffer import EPBuffer
from .api.events import EventHandle, EventOverlap
from .api.facts import (
    destroy_all_managed_nccl_comm,
    get_logical_domain_size,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
    get_physical_domain_size,
)
from .api.handle import Handle, LowLatencyHandle
from .api.hybrid import HybridEPBuffer
from .api.hybrid_handle import HybridHandle
from .api.routing_maps import indices_to_map
from .layer.data_parallel import clip_grad_norm_, hide_experts_from_ddp, parameter_groups
from .layer.expert_parallel import ExpertParallel
from .layer.moe import MoE
from .layer.overlap import Pending
from .layer.route import Route
from .layer.transformers_plugin import register_with_transformers

__version__ = metadata.version("deep-ep-fast")
topk_idx_t = torch.int64

__all__ = [
    "ArgumentError",
    "BackendUnavailable",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "CapacityError",
    "CheckFailed",
    "Config",
    "EPBuffer",
    "EPError",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "ExpertParallel",
    "Handle",
    "HybridEPBuffer",
    "HybridHandle",
    "LowLatencyHandle",
    "MoE",
    "PeerTimeout",
    "Pending",
    "RankMismatch",
    "Route",
    "clip_grad_norm_",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "hide_experts_from_ddp",
    "indices_to_map",
    "install_alias",
    "parameter_groups",
    "register_with_transformers",
    "topk_idx_t",
]
