"""The module under test, and its buffers on one rank."""

import importlib
import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any
from unittest import mock

from .cases import Case, Step
from .pool import Rank


@dataclass(frozen=True)
class Target:
    """The module under test, and how to run it."""

    module: str
    device: str = "cpu"
    judge: str = "reference"  # Or "oracle", which is slower and independent of the reference.
    options: dict[str, Any] = field(default_factory=dict)  # Keywords for Buffer().
    # Set while buffers are built. Ranks take the values of each list in turn.
    variables: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


class Buffers:
    """Each is built when a step first needs it, which is at the same point on all ranks."""

    def __init__(self, target: Target, case: Case, rank: Rank) -> None:
        self.module, self._group = importlib.import_module(target.module), rank.group
        self._variables = {
            name: values[rank.index % len(values)] for name, values in target.variables.items()
        }
        node = {"node_id": case.node_of_rank[rank.index]} if len(case.nodes) > 1 else {}
        self._options = target.options | node
        self._built: dict[object, Any] = {}

    def classic(self) -> Any:
        return self._get("Buffer", 1 << 28, 0)

    def elastic(self, dispatch: Step) -> Any:
        return self._get(
            "ElasticBuffer",
            1 << 28,
            deterministic=True,
            allow_hybrid_mode=dispatch.is_hybrid,
            allow_multiple_reduction=dispatch.rounds_partial_sums,
        )

    def check(self) -> None:
        for buffer in self._built.values():
            if hasattr(buffer, "check"):
                buffer.check()

    def _get(self, kind: str, *sizes: int, **options: bool) -> Any:
        key = kind, *options.values()
        if key not in self._built:
            with mock.patch.dict(os.environ, self._variables):
                build = getattr(self.module, kind)
                self._built[key] = build(self._group, *sizes, **options, **self._options)
        return self._built[key]
