"""Low-latency calls that have sent, and have yet to receive."""

from collections import deque
from dataclasses import dataclass

from deep_ep_reference import CapacityError, Receive

from ..cuda._native import RECV_SLOTS

MAX_OUTSTANDING = RECV_SLOTS


@dataclass(slots=True, eq=False)
class PendingReceive:
    operation: str
    receive: Receive | None  # None once it has run.
    is_captured: bool

    def finish(self) -> None:
        receive, self.receive = self.receive, None
        if receive is not None:
            receive()


class HookWindow(deque[PendingReceive | None]):
    """A group's last calls. The next one takes the oldest's receive slot."""

    def __init__(self) -> None:
        super().__init__([None] * MAX_OUTSTANDING, MAX_OUTSTANDING)

    def check_room(self) -> None:
        if (oldest := self[0]) is not None and oldest.receive is not None:
            raise CapacityError(
                f"the hook of the {oldest.operation} made {MAX_OUTSTANDING} calls ago is still "
                f"outstanding, and only those of the last {MAX_OUTSTANDING} calls may be. "
                "Call that hook first."
            )

    def finish_all(self) -> None:
        """Before a restart. A captured call has sent nothing that could be lost."""
        for pending in filter(None, self):
            if pending.is_captured:
                pending.receive = None
            pending.finish()
