"""The store through which a group's ranks meet: the group's own, or one that its rank 0 hosts."""

import json
import socket
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from deep_ep_reference import PeerTimeout, loopback
from deep_ep_reference.validation import first_line
from deep_ep_reference.waiting import wait_until
from deep_ep_reference.wire import collective_device

from ..diagnosis.processes import host_identity

MESSAGE_BYTES = 1024

Connect = Callable[[], dist.Store]

_hosted = weakref.WeakKeyDictionary[dist.ProcessGroup, Future[Connect]]()


def own_store(group: dist.ProcessGroup) -> dist.Store | None:
    """The group's store, or None for a wrapper that forwards only the collectives."""
    return getattr(group, "get_group_store", lambda: None)()


def store_for(group: dist.ProcessGroup, operation: str, timeout: float) -> dist.Store:
    """Collective, the first time that a group without a store is given."""
    if (store := own_store(group)) is not None:
        return store
    if group not in _hosted:
        # The thread outlasts a timeout. A retry awaits it, and issues no collectives of its own.
        _hosted[group] = _start_agreeing(group, timedelta(seconds=timeout))
    if not wait_until(_hosted[group].done, timeout):
        raise PeerTimeout(
            f"{operation}: rank {group.rank()} waited {timeout:g} s for the group's other ranks. "
            "The group has no store, so it cannot tell which are missing."
        )
    if (error := _hosted[group].exception()) is not None:
        del _hosted[group]
        raise PeerTimeout(
            f"{operation}: the group has no store, and rank {group.rank()} could not agree on one "
            f"through its all-gather ({first_line(error)})."
        ) from error
    try:
        return _hosted[group].result()()
    except dist.DistError as error:  # Another try repeats only this, since the peers may be done.
        raise PeerTimeout(
            f"{operation}: the group has no store, and rank {group.rank()} cannot reach the one "
            f"that rank 0 hosts for it ({first_line(error)})."
        ) from error


def host_store(
    rank: int, all_gather: Callable[[Any], list[Any]], timeout: timedelta
) -> tuple[Connect, bool]:
    """Collective. Starts a store on rank 0, which listens on loopback if all ranks share a host.

    Returns a function that connects to it, and whether they do share one.
    """
    hosts = all_gather(host_identity())
    is_one_host, address = len(set(hosts)) == 1, None
    if rank == 0:
        if is_one_host:
            store = loopback.start_store(timeout=timeout)
        else:
            store = dist.TCPStore("localhost", 0, None, True, timeout, wait_for_workers=False)
        address = socket.gethostname(), store.port
    first_host, port = all_gather(address)[0]
    if rank == 0:
        return lambda: store, is_one_host
    first_host = loopback.ADDRESS if hosts[rank] == hosts[0] else first_host
    return cache(partial(dist.TCPStore, first_host, port, None, False, timeout)), is_one_host


def _start_agreeing(group: dist.ProcessGroup, timeout: timedelta) -> "Future[Connect]":
    result: Future[Connect] = Future()
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1  # Torch ignores -1.

    def agree() -> None:
        try:
            with torch.cuda.device(gpu):
                all_gather = partial(_all_gather, group, collective_device(group))
                result.set_result(host_store(group.rank(), all_gather, timeout)[0])
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=agree, name="deep-ep-fast store", daemon=True).start()
    return result


def _all_gather(group: dist.ProcessGroup, device: torch.device, message: Any) -> list[Any]:
    """Sends JSON, since torch's gather of objects unpickles what it receives."""
    text = json.dumps(message).encode().ljust(MESSAGE_BYTES)
    ours = torch.tensor(list(text), dtype=torch.uint8, device=device)
    texts = [torch.empty_like(ours) for _ in range(group.size())]
    dist.all_gather(texts, ours, group)
    return [json.loads(bytes(one.tolist())) for one in texts]
