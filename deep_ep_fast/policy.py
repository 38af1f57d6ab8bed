"""How one buffer runs its calls, and what it does when a wait runs out."""

from dataclasses import dataclass

from . import settings


@dataclass(frozen=True, eq=False)  # Hashed by identity, which costs a call least.
class Policy:
    backend: str = "auto"
    timeout: float = settings.DEFAULT_TIMEOUT
    on_timeout: str = "raise"

    @property
    def masks(self) -> bool:
        return self.on_timeout == "mask"

    @property
    def is_unsupervised(self) -> bool:
        """Whether calls on the fast path, if there is one, go straight to it."""
        return self.backend in ("auto", "fast") and self.on_timeout != "fallback"

    def label(self, backend: str) -> str:
        """For a call's signature, so that ranks whose protocols differ are told so."""
        if self.on_timeout in ("mask", "fallback"):
            return f"{backend} with on_timeout={self.on_timeout}"
        return backend


LABELS = {
    Policy(on_timeout=action).label(backend)
    for action in settings.TIMEOUT_ACTIONS
    for backend in settings.BACKENDS
}
