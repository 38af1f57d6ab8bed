"""How one buffer runs its calls, and what it does when a wait runs out."""

from dataclasses import dataclass
from functools import lru_cache

from deep_ep_reference.interface import CALLED_BY

from . import settings


@dataclass(frozen=True, eq=False)  # Hashed by identity, which costs a call least.
class Policy:
    backend: str = "auto"
    timeout: float = settings.DEFAULT_TIMEOUT
    on_timeout: str = "raise"
    startup_timeout: float = settings.DEFAULT_STARTUP_TIMEOUT
    # Once all ranks have come, a stage of start-up that takes this long is stuck.
    stage_timeout: float = settings.DEFAULT_TIMEOUT

    @property
    def masks(self) -> bool:
        return self.on_timeout == "mask"

    def label(self, backend: str) -> str:
        """For a call's signature, so that ranks whose protocols differ are told so."""
        if self.on_timeout in ("mask", "fallback"):
            return f"{backend} with on_timeout={self.on_timeout}"
        return backend


@dataclass(frozen=True, eq=False)
class NamedPolicy(Policy):
    """Ranks compare its label, and calls are prepared by its identity, so names cost no word."""

    caller: str = ""

    def label(self, backend: str) -> str:
        return super().label(backend) + CALLED_BY + self.caller


@lru_cache(4096)
def named(policy: Policy, caller: str) -> Policy:
    return NamedPolicy(**vars(policy), caller=caller)


LABELS = {
    Policy(on_timeout=action).label(backend)
    for action in settings.TIMEOUT_ACTIONS
    for backend in settings.BACKENDS
}
