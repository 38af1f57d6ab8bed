"""The names that trainers import from DeepEP V1's compiled module."""

from deep_ep_fast import Config, EventHandle, topk_idx_t

__all__ = ["Config", "EventHandle", "topk_idx_t"]
