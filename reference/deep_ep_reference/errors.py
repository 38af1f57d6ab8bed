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
    """A wait ran out.

    Args:
        message: What was waited for, and for how long.
        missing_ranks: The ranks that did not arrive, numbered within the group.

    Attributes:
        missing_ranks: Those ranks as a sorted list. It is empty if they are not known.
        needs_inquiry: Whether the message only names those ranks, and the root cause is still to
            be found from the snapshots of the other ranks.
    """

    needs_inquiry = False

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = sorted(missing_ranks)


class BackendUnavailable(EPError):
    """The backend that was asked for cannot start, or cannot run this call."""


class CheckFailed(EPError):
    """Two computations that must agree differ."""
