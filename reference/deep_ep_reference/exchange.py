"""The reference's two ways to talk: ranks agree on a step, and then move its rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from . import verdict
from .errors import EPError, PeerTimeout
from .interface import Call
from .plan import Topology
from .progress import HostWait
from .rollcall import RollCall
from .waiting import wait_until
from .wire import StoreWire, Transfer, Wire, WireBroken

_SURVIVOR_ROLL_SECONDS = 1.5

_Result = TypeVar("_Result")


class _Circle(NamedTuple):
    """The ranks that take part in a call."""

    roll: RollCall
    wire: Wire | StoreWire


class _Silence(Exception):
    """A step has masked ranks, and must start again without them."""


class Exchange:
    """A low-latency call leaves out the `masked` ranks. The others must have masked the same."""

    def __init__(self, group: dist.ProcessGroup, topology: Topology, roll: RollCall) -> None:
        self.topology, self.progress = topology, roll.progress
        self.failure: EPError | None = None
        self._start(_Circle(roll, Wire(group)))

    def restart(self) -> None:
        self._start(self._all._replace(roll=self._all.roll.restarted()))

    def perform(self, step: Callable[[], _Result]) -> _Result:
        """`step` must change nothing before its last exchange."""
        while True:
            try:
                return step()
            except _Silence:
                continue

    def await_stream(self, call: Call, device: torch.device) -> None:
        """Torch's own waits for the GPU, as in `tolist`, have no deadline."""
        if device.type == "cuda":
            earlier = torch.cuda.current_stream(device).record_event()
            if not wait_until(earlier.query, call.timeout):
                raise self.fail(verdict.stuck_gpu(self.topology.rank, call.timeout))

    def agree(
        self, call: Call, stamp: int = 0, refusal: EPError | None = None, note: Any = None
    ) -> dict[int, Any]:
        """Return each rank's note, if all are in this same step and none of them objects to it."""
        roll = self._circle(call).roll
        packed = None if refusal is None else verdict.pack_refusal(refusal)
        ours = verdict.Header(verdict.describe(call.signature), call.syncs, stamp, packed)
        try:
            answers = roll.gather(call.signature.operation, (ours, note), call.timeout)
        except PeerTimeout as error:
            raise self._mask_or_fail(call, error) from refusal
        last, waited_ns = self.last_wait = roll.last_wait
        if last != roll.rank:
            self.progress.ledger.waited_ns[last] += waited_ns
        told = dict(zip(roll.members, answers, strict=True))
        headers = {rank: verdict.Header(*header) for rank, (header, _) in told.items()}
        if (objection := verdict.judge(headers)) is not None:
            raise self.fail(objection) if verdict.is_lasting(headers) else objection
        return {rank: note for rank, (_, note) in told.items()}

    def new_stamp(self, call: Call) -> int:
        """Names the step last agreed on. Odd, unlike the CUDA backend's stamps."""
        roll = self._circle(call).roll
        return (roll.series << 40) + (roll.round << 1 | 1)

    def move(
        self,
        call: Call,
        transfers: Sequence[Transfer],
        sent: Sequence[int],
        received: Sequence[int],
    ) -> None:
        """Right after `agree`. Each tensor's rows go to ranks 0, 1, ... in runs of `sent`."""
        operation, (roll, wire) = call.signature.operation, self._circle(call)

        def show_wait(seconds: float) -> None:
            self.progress.wait = HostWait(operation, [], seconds)

        try:
            wire.all_to_all(transfers, sent, received, call.timeout, show_wait)
            self.progress.wait = None
        except WireBroken as cause:
            silent: list[int] = []
            failed = f"the process group's all-to-all failed ({verdict.first_line(cause)})."
            try:
                # Ranks that got their rows answer from their next call, which this then refuses.
                ours = verdict.Header(verdict.describe(call.signature), False, 0, (0, failed))
                roll.gather(operation, (ours, None), _SURVIVOR_ROLL_SECONDS)
            except PeerTimeout as timeout:
                silent = timeout.missing_ranks
            blame = f" No answer since from {verdict.name_ranks(silent)}." if silent else ""
            error = verdict.unexplained(f"{operation}: {failed}{blame}", silent)
            raise self._mask_or_fail(call, error) from cause

    def count(self, call: Call, sent: Sequence[int], row_bytes: int) -> None:
        if call.is_counted:
            ledger = self.progress.ledger
            ledger.calls[call.signature.operation] += 1
            for peer, rows in enumerate(sent):
                ledger.bytes_sent[peer] += rows * row_bytes

    def fail(self, error: EPError) -> EPError:
        self.failure = error
        return error

    def _start(self, everyone: _Circle) -> None:
        self.masked: frozenset[int] = frozenset()
        self.failure = None
        self.progress.wait = None
        self._all, self._circles = everyone, {frozenset[int](): everyone}

    def _mask_or_fail(self, call: Call, error: PeerTimeout) -> Exception:
        silent, rank = set(error.missing_ranks), self.topology.rank
        if not (call.masks and silent):
            return self.fail(error)
        if rank in silent:  # The others have gone on without this one.
            silent = set(self._circle(call).roll.members) - {rank}
        self.masked |= silent
        self.progress.wait = None
        self.progress.silenced.append((call.signature.operation, sorted(silent)))
        return _Silence()

    def _circle(self, call: Call) -> _Circle:
        absent = self.masked - {self.topology.rank} if call.is_low_latency else frozenset()
        if absent not in self._circles:
            roll = self._all.roll.without(absent)
            self._circles[absent] = _Circle(roll, StoreWire(roll.store, roll.name, roll.rank))
        return self._circles[absent]
