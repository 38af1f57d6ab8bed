"""The exceptions of both backends."""

from collections.abc import Iterable


class EPError(RuntimeError):
    """Base of every error that this library raises."""


class ArgumentError(EPError, ValueError):
    """A wrong shape, type or setting, or an expert id outside -1..E-1."""


class CapacityError(EPError):
    """Too few rows, too little memory, or a limit passed."""


class RankMismatch(EPError):
    """Ranks differ in operation, shape, type or handle."""


class PeerTimeout(EPError):
    """A wait ran out. `missing_ranks` is the sorted list of the group's ranks that were awaited."""

    needs_inquiry = False  # It says only whom a rank awaited, and not yet why.

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class BackendUnavailable(EPError):
    """The backend that was asked for cannot start, or cannot run this call."""


class CheckFailed(EPError):
    """Two computations that must agree differ."""
