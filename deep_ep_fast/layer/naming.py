"""Gives a layer's calls the names that its user knows: method, line, pass and layer."""

import sys
from typing import NamedTuple

from deep_ep_reference import Signature
from deep_ep_reference.interface import CALLED_BY

from ..api.base import BufferBase
from ..api.operation import Operation
from ..cuda import reports
from ..diagnosis.flight_recorder import KnownSite
from ..policy import LABELS, Policy, named

_LIBRARIES = ("deep_ep_fast", "torch")


class LayerStep(NamedTuple):
    """A method of the layer, in one of the two passes."""

    method: str
    is_backward: bool = False


class Names:
    """Opens the operations of one layer, which `layer` describes, as in "layer 'blocks.3'"."""

    def __init__(self, buffer: BufferBase, layer: str, methods: tuple[str, ...]) -> None:
        self._buffer, self._layer = buffer, layer
        self._lines: dict[str, str] = {}
        # Now, since a rank must be able to name a step that only its peer has reached.
        for step in (LayerStep(method, back) for method in methods for back in (False, True)):
            for label in LABELS:
                reports.learn_name(label + CALLED_BY + self._caller(step))

    def operation(self, step: LayerStep, name: str, syncs: bool = False) -> Operation:
        """`name` is that of the buffer's operation."""
        policy = named(self._buffer._policy, self._caller(step))
        # Autograd's threads have no frame of the user's, so the last forward pass lends its line.
        if not step.is_backward:
            self._lines[step.method] = _users_line()
        place = f"{self._lines.get(step.method)}, {self._pass(step)}"
        return _PlacedOperation(self._buffer, name, syncs, policy, place)

    def _pass(self, step: LayerStep) -> str:
        return f"in the {'backward' if step.is_backward else 'forward'} pass of {self._layer}"

    def _caller(self, step: LayerStep) -> str:
        return f"ExpertParallel.{step.method} {self._pass(step)}"


class _PlacedOperation(Operation):
    """The flight recorder gives `place` for it, and not the line that has built it."""

    def __init__(
        self, buffer: BufferBase, name: str, syncs: bool, policy: Policy, place: str
    ) -> None:
        super().__init__(buffer, name, syncs, policy)
        self._place, self._site_key = place, (hash(place), 0)

    def _site(self, signature: Signature) -> KnownSite:
        return self._session.flight_recorder.site(signature, self._place)


def _users_line() -> str:
    """Code that torch generates belongs to one of its modules, or to none."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        if (frame.f_globals.get("__name__") or "torch").partition(".")[0] not in _LIBRARIES:
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
