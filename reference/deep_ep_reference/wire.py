"""Moves rows between ranks through the process group's own all-to-all."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import EPError
from .interface import Call
from .progress import HostWait, Progress
from .store_group import STORE_SECONDS, StoreGroup
from .tensors import as_bytes
from .waiting import Overdue, wait_until, within

# Gloo closes the caller's group when its own deadline passes, so that must come long after ours.
_GROUP_GRACE = timedelta(days=1)
_STORE_VALUE_BYTES = 4 << 20  # TCPStore takes up to 8 MiB.

# For each field, the rows that leave, and the tensor whose front the arriving rows fill.
Transfers = Sequence[tuple[Tensor, Tensor]]


class WireBroken(Exception):
    """A transfer that all ranks had agreed on did not finish."""


class Wire:
    """Issues all transfers of a call before it waits for any.

    That keeps the caller's group in step after a timeout: the transfers end once the late rank
    issues its own.
    """

    def __init__(self, group: dist.ProcessGroup, progress: Progress) -> None:
        self._group = weakref.ref(group)  # A buffer must not keep its group alive.
        self._progress = progress
        self._device: torch.device | None = None

    def all_to_all(
        self, transfers: Transfers, sent: list[int], received: list[int], call: Call
    ) -> None:
        group = self._group()
        if group is None:
            raise EPError("the buffer's process group was destroyed.")
        device = self._device = self._device or collective_device(group)
        buffers = []
        for rows, into in transfers:
            source, target = as_bytes(rows).to(device), as_bytes(into)[: sum(received)]
            staged = target if target.device == device else torch.empty_like(target, device=device)
            if source.shape[1] > 0:
                buffers.append((source, staged, target))
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=call.timeout) + _GROUP_GRACE
        try:
            works = [
                group.alltoall_base(staged, source, received, sent, options)
                for source, staged, _ in buffers
            ]
            _wait(call, self._progress, lambda: _have_ended(works))
        except (RuntimeError, WireBroken) as error:
            # The backend is leaked, since its destructor would wait for these transfers at exit.
            backend = group._get_backend(device) if _device_types(group) else group
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
            raise WireBroken(str(error)) from error
        for _, staged, target in buffers:
            if staged is not target:
                target.copy_(staged)


def all_to_all_through_store(
    group: StoreGroup, transfers: Transfers, sent: list[int], received: list[int], call: Call
) -> None:
    """Slow, but it can leave ranks out. Its keys are named after the group's last round."""
    store: Any = group.store
    leaving: dict[str, Tensor] = {}
    arriving: dict[str, Tensor] = {}
    for field, (rows, into) in enumerate(transfers):
        prefix = f"{group.name}/rows/{group.round}/{field}"
        for peer, part in enumerate(as_bytes(rows).cpu().split(sent)):
            leaving |= _pieces(f"{prefix}/{group.rank}/{peer}", part)
        for peer, part in enumerate(as_bytes(into)[: sum(received)].split(received)):
            arriving |= _pieces(f"{prefix}/{peer}/{group.rank}", part)

    def take(key: str) -> bytearray:
        _wait(call, group.progress, lambda: cancel.is_set() or store.check([key]))
        data = b"" if cancel.is_set() else store.get(key)
        store.delete_key(key)
        return bytearray(data)

    cancel = threading.Event()
    bounded = partial(within, call.timeout + STORE_SECONDS, cancel=cancel)
    try:
        for key, piece in leaving.items():
            bounded(partial(store.set, key, piece.numpy().tobytes()))
        for key, piece in arriving.items():
            piece.copy_(torch.frombuffer(bounded(partial(take, key)), dtype=torch.uint8))
    except (dist.DistError, Overdue) as error:
        raise WireBroken(str(error)) from error


def _pieces(prefix: str, rows: Tensor) -> dict[str, Tensor]:
    starts = range(0, rows.numel(), _STORE_VALUE_BYTES)
    return {f"{prefix}/{at}": rows.view(-1)[at : at + _STORE_VALUE_BYTES] for at in starts}


def _wait(call: Call, progress: Progress, is_done: Callable[[], bool]) -> None:
    def show_wait(seconds: float) -> None:
        progress.wait = HostWait(call.signature.title, [], seconds)

    if not wait_until(is_done, call.timeout, show_wait):
        raise WireBroken(f"no end after {call.timeout:g} s")


def _have_ended(works: list[dist.Work]) -> bool:
    """Whether all have ended. Removes those that have, and raises the error of one that failed."""
    while works and works[0].is_completed():
        works.pop(0).wait()
    return not works


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """The device for tensors in the group's collectives. All ranks must call this together.

    It depends on the group and not on a call's tensors, so that all ranks choose the same.
    """
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    if not torch.cuda.is_available():
        return cpu
    current = torch.device("cuda", torch.cuda.current_device())
    if types := _device_types(group):
        if gpu in types and not isinstance(group._get_backend(gpu), dist.ProcessGroupGloo):
            return group.bound_device_id or current
        return cpu
    # A wrapped group hides its backend, so try a CPU tensor: NCCL refuses it before sending.
    try:
        dist.all_gather(list(torch.empty(group.size(), 1)), torch.zeros(1), group, async_op=True)
    except (RuntimeError, ValueError):
        return current
    return cpu


def _device_types(group: dist.ProcessGroup) -> list[torch.device]:
    return list(getattr(group, "_device_types", ()))
