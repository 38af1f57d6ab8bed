"""Moves rows between ranks through the process group's own all-to-all."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import EPError
from .store_group import STORE_SECONDS
from .tensors import as_bytes
from .waiting import Overdue, wait_until, within

# Gloo closes the caller's group when its own deadline passes, so that must come long after ours.
_GROUP_GRACE = timedelta(days=1)
_STORE_VALUE_BYTES = 4 << 20  # TCPStore takes up to 8 MiB.

Transfer = tuple[Tensor, Tensor]  # The rows that leave, and the tensor whose front they fill.


class WireBroken(Exception):
    """A transfer that all ranks had agreed on did not finish."""


class Wire:
    """Issues all transfers of a call before it waits for any.

    That keeps the caller's group in step after a timeout: the transfers end once the late rank
    issues its own.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)  # A buffer must not keep its group alive.
        self._device: torch.device | None = None

    def all_to_all(
        self,
        transfers: Sequence[Transfer],
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        timeout: float,
        meanwhile: Callable[[float], None],
    ) -> None:
        group = self._group()
        if group is None:
            raise EPError("the buffer's process group was destroyed.")
        device = self._device = self._device or collective_device(group)
        buffers = []
        for sent, into in transfers:
            source, target = as_bytes(sent).to(device), as_bytes(into)[: sum(recv_counts)]
            recv_buffer = (
                target if target.device == device else torch.empty_like(target, device=device)
            )
            if source.shape[1] > 0:
                buffers.append((source, recv_buffer, target))
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=timeout) + _GROUP_GRACE
        try:
            works = [
                group.alltoall_base(
                    recv_buffer, source, list(recv_counts), list(send_counts), options
                )
                for source, recv_buffer, _ in buffers
            ]
            if not wait_until(lambda: _have_ended(works), timeout, meanwhile):
                raise WireBroken(f"no end after {timeout:g} s")
        except (RuntimeError, WireBroken) as error:
            # The backend is leaked, since its destructor would wait for these transfers at exit.
            backend = group._get_backend(device) if _device_types(group) else group
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
            raise WireBroken(str(error)) from error
        for _, recv_buffer, target in buffers:
            if recv_buffer is not target:
                target.copy_(recv_buffer)


class StoreWire:
    """A slow all-to-all through the store, for calls that leave out some of the group's ranks."""

    def __init__(self, store: dist.Store, name: str, rank: int) -> None:
        self._store, self._name, self._rank = store, name, rank
        self._steps = 0

    def all_to_all(
        self,
        transfers: Sequence[Transfer],
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        timeout: float,
        meanwhile: Callable[[float], None],
    ) -> None:
        self._steps += 1
        store, cancel = self._store, threading.Event()
        leaving: dict[str, Tensor] = {}
        arriving: dict[str, Tensor] = {}
        for field, (sent, into) in enumerate(transfers):
            for peer, rows in enumerate(as_bytes(sent).cpu().split(list(send_counts))):
                leaving.update(self._pieces(field, self._rank, peer, rows))
            for peer, rows in enumerate(as_bytes(into).split(list(recv_counts))):
                arriving.update(self._pieces(field, peer, self._rank, rows))

        def take(key: str) -> bytes:
            if not wait_until(lambda: cancel.is_set() or store.check([key]), timeout, meanwhile):
                raise WireBroken(f"no end after {timeout:g} s")
            data = b"" if cancel.is_set() else store.get(key)
            store.delete_key(key)
            return data

        bounded = partial(within, timeout + STORE_SECONDS, cancel=cancel)
        try:
            for key, piece in leaving.items():
                value: Any = piece.numpy().tobytes()
                bounded(partial(store.set, key, value))
            for key, piece in arriving.items():
                data = bytearray(bounded(partial(take, key)))
                piece.copy_(torch.frombuffer(data, dtype=torch.uint8))
        except (dist.DistError, Overdue) as error:
            raise WireBroken(str(error)) from error

    def _pieces(
        self, field: int, source: int, target: int, rows: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        for start in range(0, rows.numel(), _STORE_VALUE_BYTES):
            key = f"{self._name}/rows/{self._steps}/{field}/{source}/{target}/{start}"
            yield key, rows.view(-1)[start : start + _STORE_VALUE_BYTES]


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
