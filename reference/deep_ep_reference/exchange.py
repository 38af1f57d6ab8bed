"""The two phases of a reference call: ranks exchange headers, and then move rows."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import validation
from .errors import EPError, PeerTimeout
from .interface import Call
from .plan import Topology
from .store_group import StoreGroup
from .tensors import as_bytes
from .validation import Header, describe
from .waiting import wait_until
from .wire import Transfers, Wire, WireBroken, all_to_all_through_store

_SURVIVOR_ROUND_SECONDS = 1.5

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _RanksMasked(Exception):
    """A call has masked ranks, and must start again without them."""


def retried(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Run `method` again whenever it has masked a rank that timed out.

    So it must have no effect before its last transfer has ended.
    """

    @wraps(method)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        while True:
            with suppress(_RanksMasked):
                return method(*arguments, **keywords)

    return run


class Exchange:
    """What all modes share: one rank's headers and transfers, its masks and its lasting failure.

    A call that `heeds_masks` leaves out the masked ranks, which must be the same on all others.
    """

    def __init__(self, group: dist.ProcessGroup, topology: Topology, roll: StoreGroup) -> None:
        self._topology, self._progress = topology, roll.progress
        self._wire = Wire(group, roll.progress)
        self._start(roll)

    def _start(self, everyone: StoreGroup) -> None:
        self._masked: frozenset[int] = frozenset()
        self._failure: EPError | None = None
        self._progress.wait = None
        self._everyone, self._by_absent_ranks = everyone, {frozenset[int](): everyone}

    def set_masked(self, rank: int, is_masked: bool) -> None:
        """Leave `rank` out of low-latency calls if `is_masked`, or else take it back.

        This is local. The ranks that go on must all mask the same ranks.
        """
        self._masked = self._masked | {rank} if is_masked else self._masked - {rank}

    def query_masked(self, status: Tensor) -> None:
        """Fill `status`, int32 [R], with 1 for each masked rank and 0 for the others."""
        status.zero_()[sorted(self._masked)] = 1

    def restart(self) -> None:
        """Clear the masks and any failure, without waiting for a peer.

        Ranks that have restarted equally often are in step, even if some have missed calls.
        """
        self._start(self._everyone.restarted())

    @retried
    def announce(self, call: Call, refusal: EPError | None) -> None:
        """Exchange headers and no rows: a barrier, or the way to tell the peers of a local error.

        Args:
            call: The call that the peers are making.
            refusal: The error that keeps this rank from making it, or None.

        Raises:
            EPError: On all ranks, with the class and text of the lowest rank's error, if any.
        """
        self._exchange_headers(call, error=refusal)

    @retried
    def poll(self, call: Call, note: Any) -> dict[int, Any]:
        """Exchange headers, and all-gather a small message with them.

        Args:
            call: The signature and timeout.
            note: This rank's message: any value that JSON can carry.

        Returns:
            The message of each rank that takes part, by rank.
        """
        return self._exchange_headers(call, message=note)

    def abandon(self, error: EPError) -> None:
        """Give up the current call, and keep `error` as the `failure()`. This does not wait."""
        self._fail(error)

    def failure(self) -> EPError | None:
        """The error that has made this backend unusable until `restart`, or None."""
        return self._failure

    def _participants(self, call: Call) -> StoreGroup:
        absent = self._masked - {self._topology.rank} if call.heeds_masks else frozenset()
        if absent not in self._by_absent_ranks:
            self._by_absent_ranks[absent] = self._everyone.without(absent)
        return self._by_absent_ranks[absent]

    def _await_stream(self, call: Call, device: torch.device) -> None:
        """Wait for the current stream with a deadline, which torch's own syncs do not have."""
        if device.type == "cuda":
            earlier = torch.cuda.current_stream(device).record_event()
            if not wait_until(earlier.query, call.timeout):
                raise self._fail(validation.stuck_gpu(self._topology.rank, call.timeout))

    def _exchange_headers(
        self, call: Call, plan_id: int = 0, error: EPError | None = None, message: Any = None
    ) -> dict[int, Any]:
        """Check that all ranks make the same call, and return each rank's `message`.

        `plan_id` names the plan that the call follows. If any rank passes an `error`, all raise it.
        """
        store_group = self._participants(call)
        packed = None if error is None else validation.pack_error(error)
        header = Header(describe(call.signature), call.syncs, plan_id, packed)
        try:
            gathered = store_group.gather(call.signature.title, (header, message), call.timeout)
        except PeerTimeout as timeout:
            raise self._mask_or_fail(call, timeout) from error
        last, waited_ns = store_group.last_wait
        if last != store_group.rank:
            self._progress.counters.waited_ns[last] += waited_ns
        by_rank = dict(zip(store_group.members, gathered, strict=True))
        headers = {rank: Header(*header) for rank, (header, _) in by_rank.items()}
        if (problem := validation.validate(headers)) is not None:
            # A bad call fails the buffer if some rank's host does not wait for it.
            raise problem if all(one.syncs for one in headers.values()) else self._fail(problem)
        return {rank: message for rank, (_, message) in by_rank.items()}

    def _new_plan_id(self, call: Call) -> int:
        """An id from the last header exchange. It is odd, unlike those of the CUDA backend."""
        store_group = self._participants(call)
        return (store_group.rendezvous_id << 40) + (store_group.round << 1 | 1)

    def _move(self, call: Call, transfers: Transfers, sent: list[int], received: list[int]) -> None:
        """An all-to-all, right after `_exchange_headers`.

        Each tensor's first `sent[0]` rows go to rank 0, the next `sent[1]` to rank 1, and so on.
        Rows for a masked rank stay here, and those from one are zero.
        """
        if not (call.heeds_masks and any(sent[one] or received[one] for one in self._masked)):
            return self._all_to_all(call, transfers, sent, received)
        is_live = torch.tensor([rank not in self._masked for rank in range(len(sent))])
        leaves, arrives = (is_live.repeat_interleave(torch.tensor(n)) for n in (sent, received))
        pairs = [(as_bytes(rows), as_bytes(into)[: len(arrives)]) for rows, into in transfers]
        live = [(rows[: len(leaves)][leaves], into[arrives]) for rows, into in pairs]
        self._all_to_all(call, live, self._of_live(call, sent), self._of_live(call, received))
        for (_, into), (_, arrived) in zip(pairs, live, strict=True):
            into.zero_()[arrives] = arrived

    def _of_live(self, call: Call, counts: list[int]) -> list[int]:
        absent = self._masked if call.heeds_masks else ()
        return [0 if rank in absent else count for rank, count in enumerate(counts)]

    def _all_to_all(
        self, call: Call, transfers: Transfers, sent: list[int], received: list[int]
    ) -> None:
        operation, store_group = call.signature.title, self._participants(call)
        try:
            if store_group is self._everyone:
                self._wire.all_to_all(transfers, sent, received, call)
            else:
                all_to_all_through_store(store_group, transfers, sent, received, call)
            self._progress.wait = None
        except WireBroken as cause:
            silent: list[int] = []
            failed = f"the process group's all-to-all failed ({validation.first_line(cause)})."
            try:
                # One more round finds out who is still alive. A rank whose transfer did finish
                # joins it from its next call, and gets this error there.
                header = Header(describe(call.signature), syncs=False, error=(0, failed))
                store_group.gather(operation, (header, None), _SURVIVOR_ROUND_SECONDS)
            except PeerTimeout as timeout:
                silent = timeout.missing_ranks
            blame = f" No answer since from {validation.name_ranks(silent)}." if silent else ""
            error = validation.unexplained(f"{operation}: {failed}{blame}", silent)
            raise self._mask_or_fail(call, error) from cause

    def _count(self, call: Call, sent: list[int], row_bytes: int) -> None:
        if call.is_counted:
            counters = self._progress.counters
            counters.calls[call.kind] += 1
            for peer, rows in enumerate(self._of_live(call, sent)):
                counters.bytes_sent[peer] += rows * row_bytes

    def _fail(self, error: EPError) -> EPError:
        # A raised error holds its frames, and so the buffer and the group, which could never end.
        self._failure = copy.copy(error)
        return error

    def _mask_or_fail(self, call: Call, error: PeerTimeout) -> Exception:
        silent, rank = set(error.missing_ranks), self._topology.rank
        if not (call.masks and silent):
            return self._fail(error)
        if rank in silent:  # The others have given up on this rank, so it masks them all.
            silent = set(self._participants(call).members) - {rank}
        self._masked |= silent
        self._progress.wait = None
        self._progress.silenced.append((call.signature.operation, sorted(silent)))
        return _RanksMasked()
