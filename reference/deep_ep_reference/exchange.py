"""The two phases of a reference call: ranks exchange headers, and then move rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from . import validation
from .errors import EPError, PeerTimeout
from .interface import Call
from .plan import Topology
from .progress import HostWait
from .store_group import StoreGroup
from .waiting import wait_until
from .wire import StoreWire, Transfer, Wire, WireBroken

_SURVIVOR_ROUND_SECONDS = 1.5

_Result = TypeVar("_Result")


class _Participants(NamedTuple):
    """The ranks that take part in a call: their store group for headers, and wire for rows."""

    store_group: StoreGroup
    wire: Wire | StoreWire


class _RanksMasked(Exception):
    """A step has masked ranks, and must start again without them."""


class Exchange:
    """One rank's side of the reference's calls, with its masks and its lasting failure.

    A low-latency call leaves out the `masked` ranks, which must be the same on all the others.
    """

    def __init__(
        self, group: dist.ProcessGroup, topology: Topology, store_group: StoreGroup
    ) -> None:
        self.topology, self.progress = topology, store_group.progress
        self.failure: EPError | None = None
        self._start(_Participants(store_group, Wire(group)))

    def restart(self) -> None:
        self._start(self._all._replace(store_group=self._all.store_group.restarted()))

    def run_with_retries(self, step: Callable[[], _Result]) -> _Result:
        """Run `step`, and again whenever it has masked a rank that timed out.

        So `step` must have no effect before its last transfer has ended.
        """
        while True:
            try:
                return step()
            except _RanksMasked:
                continue

    def await_stream(self, call: Call, device: torch.device) -> None:
        """Wait for the current stream with a deadline, which torch's own syncs do not have."""
        if device.type == "cuda":
            earlier = torch.cuda.current_stream(device).record_event()
            if not wait_until(earlier.query, call.timeout):
                raise self.fail(validation.stuck_gpu(self.topology.rank, call.timeout))

    def exchange_headers(
        self, call: Call, plan_id: int = 0, error: EPError | None = None, message: Any = None
    ) -> dict[int, Any]:
        """Check that all ranks make the same call, and return each rank's `message`.

        `plan_id` names the plan that the call follows. If any rank passes an `error`, all raise it.
        """
        store_group = self._participants(call).store_group
        packed = None if error is None else validation.pack_error(error)
        header = validation.Header(validation.describe(call.signature), call.syncs, plan_id, packed)
        try:
            gathered = store_group.gather(call.signature.operation, (header, message), call.timeout)
        except PeerTimeout as timeout:
            raise self._mask_or_fail(call, timeout) from error
        last, waited_ns = self.last_wait = store_group.last_wait
        if last != store_group.rank:
            self.progress.counters.waited_ns[last] += waited_ns
        by_rank = dict(zip(store_group.members, gathered, strict=True))
        headers = {rank: validation.Header(*header) for rank, (header, _) in by_rank.items()}
        if (problem := validation.validate(headers)) is not None:
            raise self.fail(problem) if validation.is_lasting(headers) else problem
        return {rank: message for rank, (_, message) in by_rank.items()}

    def new_plan_id(self, call: Call) -> int:
        """An id from the last header exchange. It is odd, unlike those of the CUDA backend."""
        store_group = self._participants(call).store_group
        return (store_group.rendezvous_id << 40) + (store_group.round << 1 | 1)

    def move(
        self,
        call: Call,
        transfers: Sequence[Transfer],
        sent: Sequence[int],
        received: Sequence[int],
    ) -> None:
        """An all-to-all, right after `exchange_headers`.

        Each tensor's first `sent[0]` rows go to rank 0, the next `sent[1]` to rank 1, and so on.
        """
        operation, (store_group, wire) = call.signature.operation, self._participants(call)

        def show_wait(seconds: float) -> None:
            self.progress.wait = HostWait(operation, [], seconds)

        try:
            wire.all_to_all(transfers, sent, received, call.timeout, show_wait)
            self.progress.wait = None
        except WireBroken as cause:
            silent: list[int] = []
            failed = f"the process group's all-to-all failed ({validation.first_line(cause)})."
            try:
                # One more round finds out who is still alive. A rank whose transfer did finish
                # joins it from its next call, and gets this error there.
                header = validation.Header(
                    validation.describe(call.signature), False, 0, (0, failed)
                )
                store_group.gather(operation, (header, None), _SURVIVOR_ROUND_SECONDS)
            except PeerTimeout as timeout:
                silent = timeout.missing_ranks
            blame = f" No answer since from {validation.name_ranks(silent)}." if silent else ""
            error = validation.unexplained(f"{operation}: {failed}{blame}", silent)
            raise self._mask_or_fail(call, error) from cause

    def count(self, call: Call, sent: Sequence[int], row_bytes: int) -> None:
        if call.is_counted:
            counters = self.progress.counters
            counters.calls[call.signature.operation] += 1
            for peer, rows in enumerate(sent):
                counters.bytes_sent[peer] += rows * row_bytes

    def fail(self, error: EPError) -> EPError:
        self.failure = error
        return error

    def _start(self, everyone: _Participants) -> None:
        self.masked: frozenset[int] = frozenset()
        self.failure = None
        self.progress.wait = None
        self._all, self._by_absent_ranks = everyone, {frozenset[int](): everyone}

    def _mask_or_fail(self, call: Call, error: PeerTimeout) -> Exception:
        silent, rank = set(error.missing_ranks), self.topology.rank
        if not (call.masks and silent):
            return self.fail(error)
        if rank in silent:  # The others have given up on this rank, so it masks them all.
            silent = set(self._participants(call).store_group.members) - {rank}
        self.masked |= silent
        self.progress.wait = None
        self.progress.silenced.append((call.signature.operation, sorted(silent)))
        return _RanksMasked()

    def _participants(self, call: Call) -> _Participants:
        absent = self.masked - {self.topology.rank} if call.is_low_latency else frozenset()
        if absent not in self._by_absent_ranks:
            store_group = self._all.store_group.without(absent)
            self._by_absent_ranks[absent] = _Participants(
                store_group, StoreWire(store_group.store, store_group.name, store_group.rank)
            )
        return self._by_absent_ranks[absent]
