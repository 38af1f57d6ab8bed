"""Finds a group's session, or begins it."""

import uuid
import weakref
from contextlib import suppress
from functools import partial

import torch.distributed as dist

from deep_ep_reference import ArgumentError, EPError, PeerTimeout, RollCall, Signature, verdict

from ..diagnosis import report
from ..diagnosis.monitor import Monitor
from ..diagnosis.recorder import Recorder
from ..diagnosis.records import State
from ..policy import Policy
from . import discovery
from .session import Session

sessions: "weakref.WeakKeyDictionary[dist.ProcessGroup, Session]" = weakref.WeakKeyDictionary()


def join(
    group: dist.ProcessGroup,
    policy: Policy,
    node_id: object,
    refusal: EPError | None,
    low_latency_bytes: int,
) -> Session:
    """Collective for a group's first buffer, and for the first that wants the fast path."""
    session = sessions.get(group)
    if session is None or session.is_released:
        session = sessions[group] = _begin(group, policy, node_id, refusal)
    elif refusal is not None:
        raise refusal
    elif node_id is not None and node_id != session.node_id:
        raise ArgumentError(
            f"node_id is {node_id!r}, but this group's buffers have {session.node_id!r}. "
            "Destroy them on all ranks first, or use another group."
        )
    with session:
        session.num_buffers += 1
        try:
            session.provide(group, policy, low_latency_bytes)
        except BaseException:
            session.leave()
            raise
        session.aborts |= policy.on_timeout == "abort"
    return session


def _begin(
    group: dist.ProcessGroup, policy: Policy, node_id: object, refusal: EPError | None
) -> Session:
    name, recorder = discovery.OPERATION, Recorder(group, uses_gpu=policy.backend != "reference")
    monitor, journal = Monitor(recorder), recorder.journal
    journal.write(1, journal.site(Signature(name, "")), -1, State.ENTERED)
    try:
        roll = RollCall(group, name, policy.timeout, recorder.progress)
        propose = partial(roll.store.compare_set, f"{roll.name}/job", "", uuid.uuid4().hex)
        recorder.name_job(roll.ask_store(name, policy.timeout, propose).decode())
        meeting = discovery.meet(name, roll, recorder.identity, node_id, policy, refusal)
    except BaseException as error:
        journal.set_state(1, State.RAISED)
        try:
            if isinstance(error, PeerTimeout):
                raise monitor.settle(
                    _with_global_ranks(error, group), policy.on_timeout == "abort"
                ) from None
            raise
        finally:
            monitor.close("could not build its Buffer")
    journal.set_state(1, State.FINISHED)
    monitor.listen(group, meeting.members)
    return Session(group, roll, meeting, node_id, monitor)


def _with_global_ranks(error: PeerTimeout, group: dist.ProcessGroup) -> PeerTimeout:
    """All that is known of ranks that have not come."""
    with suppress(RuntimeError, ValueError):  # Torch may not know the group.
        if ranks := [dist.get_global_rank(group, rank) for rank in error.missing_ranks]:
            said = f"{error} That is global {report.some_ranks(ranks)}."
            return verdict.unexplained(said, error.missing_ranks)
    return error
