"""The module under test, and its buffers on one rank."""

import importlib
import inspect
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any
from unittest import mock

import torch.distributed as dist

from .cases import Case, Step
from .pool import Rank

OWN_BACKEND = "its own"  # Of a module whose buffers name none.

_BYTES, _HIDDEN = 1 << 28, 2048
_QUEUED_ROWS = 10 * 256  # For each peer, in DeepEP's default configuration of one node.
_LARGE_ELEMENTS = 1 << 21  # Tokens times hidden size. No generated case has so many.


@dataclass(frozen=True)
class Target:
    """The module under test, and how to run it.

    Attributes:
        module: The name to import, such as "deep_ep_fast" or "deep_ep".
        device: "cpu" or "cuda". It must be the pool's.
        judge: What computes the expected results: "reference" for the reference backend, or
            "oracle" for the specification, which is slower but can check the reference too.
        options: Keyword arguments for the constructors of the buffers.
        variables: Environment variables that are set while buffers are built. Rank r takes entry
            r of each list, modulo the list's length.
    """

    module: str
    device: str = "cpu"
    judge: str = "reference"
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> str:
        """A JSON object from which `Target(**json.loads(text))` restores this target."""
        return json.dumps(asdict(self))


class Buffers:
    """One rank's buffers. Each is built when a step first needs it, so all ranks build together."""

    def __init__(self, target: Target, case: Case, rank: Rank) -> None:
        self.module, self._group = importlib.import_module(target.module), rank.group
        self._variables = {
            name: values[rank.index % len(values)] for name, values in target.variables.items()
        }
        self._options, self._has_nodes = target.options, len(case.nodes) > 1
        self._node_id = case.node_of_rank[rank.index]
        self._built: dict[object, Any] = {}

    def classic(self, case: Case) -> Any:
        """The `Buffer` for a case. A plain low-latency case gets one built as DeepEP asks."""
        if not (case.is_plain and (steps := case.steps_of("low latency"))):
            return self._get("Buffer", _staging_bytes(case), _BYTES if self._has_nodes else 0)
        step, num_ranks = steps[0][1], case.num_ranks
        hint = self.module.Buffer.get_low_latency_rdma_size_hint(
            step.max_tokens, step.hidden, num_ranks, num_ranks * step.experts_per_rank
        )
        return self._get(
            "Buffer", 0, hint, low_latency_mode=True, num_qps_per_rank=step.experts_per_rank
        )

    def elastic(self, dispatch: Step) -> Any:
        if dispatch.front == "HybridEPBuffer":  # Rounded up, so that a few buffers serve all cases.
            limit = 0 if dispatch.syncs else 1 << dispatch.token_limits[0].bit_length()
            return self._get(dispatch.front, _HIDDEN, limit, 1)
        return self._get(
            dispatch.front,
            self._elastic_bytes(dispatch),
            deterministic=True,
            allow_hybrid_mode=dispatch.is_hybrid,
            allow_multiple_reduction=dispatch.rounds_partial_sums,
        )

    def check(self) -> None:
        for buffer in self._built.values():
            if hasattr(buffer, "check"):
                buffer.check()

    def destroy(self) -> None:
        for buffer in self._built.values():
            buffer.destroy()

    def backends(self) -> set[str]:
        return {getattr(buffer, "backend", OWN_BACKEND) for buffer in self._built.values()}

    def _elastic_bytes(self, dispatch: Step) -> int:
        """DeepEP's buffer does not grow, so a large call gets the size that the module asks for."""
        max_tokens = max(dispatch.token_limits, default=0)
        hint = getattr(getattr(self.module, dispatch.front), "get_buffer_size_hint", None)
        if hint is None or max_tokens * dispatch.hidden < _LARGE_ELEMENTS:
            return _BYTES
        sizes = max_tokens, dispatch.hidden, dispatch.topk
        sums = dispatch.is_hybrid, dispatch.rounds_partial_sums
        return max(_BYTES, hint(self._group, *sizes, False, *sums))

    def _get(self, name: str, *sizes: int, **options: int) -> Any:
        key = name, *sizes, *options.values()
        if key not in self._built:
            kind = getattr(self.module, name)
            if self._has_nodes and takes(kind, "node_id"):  # Other modules discover their nodes.
                options["node_id"] = self._node_id
            with mock.patch.dict(os.environ, self._variables):
                self._built[key] = kind(self._group, *sizes, **options, **self._options)
            # DeepEP V2 does not wait for its own barrier, which with gloo has then not ended.
            dist.barrier(self._group)
        return self._built[key]


def _staging_bytes(case: Case) -> int:
    """DeepEP's buffer does not grow. With eight ranks, its queues of wide rows outgrow `_BYTES`."""
    widest = max((step.hidden for step in case.steps), default=0) if case.is_plain else 0
    row_bytes = 2 * widest + 1024  # With ids, weights and scales.
    queues = _QUEUED_ROWS * max(map(len, case.nodes)) * row_bytes
    return -(-queues // _BYTES) * _BYTES


def takes(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(one.name == keyword or one.kind is one.VAR_KEYWORD for one in parameters)
