"""The implementations that are timed side by side."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep_fast
import timing

Figures = dict[str, float]  # Microseconds by call, unless the name has another unit.

_DEEPEP_BUFFER_BYTES = 2_000_000_000


class Subject(NamedTuple):
    name: str
    module: ModuleType
    options: dict[str, str]
    device: torch.device
    group: dist.ProcessGroup | None = None  # Of its buffers, if not the default one.

    @property
    def is_reference(self) -> bool:
        return self.name == "reference"

    def buffer(self, num_rdma_bytes: int = 0, **keywords: Any) -> Any:
        group, sizes = self.group or dist.group.WORLD, (_DEEPEP_BUFFER_BYTES, num_rdma_bytes)
        return self.module.Buffer(group, *sizes, **keywords, **self.options)

    def elastic_buffer(self, name: str = "ElasticBuffer", **keywords: Any) -> Any:
        return getattr(self.module, name)(dist.group.WORLD, **keywords, **self.options)

    def time(self, calls: dict[str, Callable[[], object]], in_graph: bool = False) -> Figures:
        """The reference cannot be captured."""
        measure = timing.replay_us if in_graph else timing.time_us
        measure = timing.once_us if self.is_reference else measure
        return {name: measure(call) for name, call in calls.items()}

    def check(self, what: str, got: Tensor, wanted: Tensor) -> None:
        if not (got.float() - wanted).norm() <= 1e-2 * wanted.float().norm():
            raise deep_ep_fast.CheckFailed(
                f"{self.name}'s {what} is wrong on rank {dist.get_rank()}."
            )


def find_subjects(device: torch.device) -> list[Subject]:
    reference = Subject("reference", deep_ep_fast, {"backend": "reference"}, device)
    if device.type != "cuda":
        return [reference]
    subjects = [Subject("deep-ep-fast", deep_ep_fast, {"backend": "fast"}, device), reference]
    try:
        theirs = importlib.import_module("deep_ep")
    except ImportError:
        return subjects
    is_our_alias = theirs.Buffer is deep_ep_fast.Buffer
    return subjects if is_our_alias else [*subjects, Subject("DeepEP", theirs, {}, device)]
