"""Finds the session that a group's buffers share, or starts one."""

import weakref
from contextlib import suppress

import torch.distributed as dist

from deep_ep_reference import ArgumentError, EPError, PeerTimeout, StoreGroup, validation
from deep_ep_reference.rendezvous import rendezvous

from ..diagnosis import report, shutdown
from ..diagnosis.monitor import Monitor
from ..diagnosis.rank_state import RankState
from ..policy import Policy
from . import discovery, stores
from .session import Session, check_not_capturing

sessions = weakref.WeakKeyDictionary[dist.ProcessGroup, Session]()


def join(
    buffer: object,
    group: dist.ProcessGroup,
    policy: Policy,
    node_id: object,
    local_error: EPError | None,
    low_latency_bytes: int,
) -> Session:
    """Adds a buffer to its group's session.

    This is collective for the group's first buffer, and for the first that wants the fast path.
    `local_error` is an error in this rank's arguments. A first buffer raises it on all ranks.
    """
    session = sessions.get(group)
    if session is not None:
        session.release_if_deserted()
    if session is None or session.is_released:
        session = sessions[group] = _begin(group, policy, node_id, local_error, session)
    elif local_error is not None:
        raise local_error
    elif node_id is not None and node_id != session.node_id:
        raise ArgumentError(
            f"node_id is {node_id!r}, but this group's buffers have {session.node_id!r}. "
            "Destroy them on all ranks first, or use another group."
        )
    with session:
        session.admit(buffer)
        try:
            session.provide(policy, low_latency_bytes)
        except BaseException:
            session.leave(buffer)
            raise
        if policy.on_timeout == "abort":
            session.aborting_buffers.add(id(buffer))
        session.monitor.masks |= policy.masks
    return session


def _begin(
    group: dist.ProcessGroup,
    policy: Policy,
    node_id: object,
    local_error: EPError | None,
    earlier: Session | None,
) -> Session:
    name, timeout = discovery.OPERATION, policy.startup_timeout
    try:
        if policy.backend != "reference":
            check_not_capturing()
    except EPError as error:
        if stores.own_store(group) is None:  # Telling the peers would take a collective.
            raise
        local_error = local_error or error
    store = stores.store_for(group, name, timeout)
    shutdown.install_exit_hooks()
    rank_state = RankState(group, uses_gpu=policy.backend != "reference")
    monitor = Monitor(rank_state)

    def while_waiting(attempt: StoreGroup, missing: list[int]) -> None:
        rank_state.name_job(attempt.name)
        if earlier is not None and earlier.has_ended():
            earlier.monitor.rebuild_guard.announce(attempt, missing)

    try:
        with rank_state.flight_recorder.recording(name):
            rank, progress, identity = group.rank(), rank_state.progress, rank_state.identity
            peers = rendezvous(store, rank, progress, name, timeout, while_waiting)
            rank_state.name_job(peers.name)
            meeting = discovery.meet(name, peers, identity, node_id, policy, timeout, local_error)
    except BaseException as error:
        try:
            if isinstance(error, PeerTimeout):
                advised = _with_advice(error, group, earlier)
                raise monitor.settle(advised, policy.on_timeout == "abort") from None
            raise
        finally:
            monitor.close("could not build its Buffer")
    monitor.listen(group, peers, meeting.identities)
    shutdown.install_store_hook(group, peers.store)
    return Session(group, peers, meeting, node_id, monitor)


def _with_advice(
    error: PeerTimeout, group: dist.ProcessGroup, earlier: Session | None
) -> PeerTimeout:
    """Adds the missing ranks' global numbers to a timeout of start-up, and what to do."""
    if not (error.missing_ranks and error.needs_inquiry):
        return error
    said = [str(error)]
    with suppress(RuntimeError, ValueError):  # Torch may not know the group.
        ranks = [dist.get_global_rank(group, rank) for rank in error.missing_ranks]
        said.append(f"That is global {report.some_ranks(ranks)}.")
    if earlier is not None:
        said.append("This rank has destroyed the group's earlier buffers, so all ranks must.")
    said.append("If it is only slow, raise `startup_timeout` or DEEP_EP_FAST_STARTUP_TIMEOUT.")
    return validation.unexplained(" ".join(said), error.missing_ranks)
